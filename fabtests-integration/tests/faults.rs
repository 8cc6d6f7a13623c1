//! Containers, dead peers, floods, forks and exhaustion, on one host. `docs/faults.md` is the index.

mod api_cases;

use std::env;

use api_cases::{case, cases};
use fabtests_integration::{Job, Mpi, installed};

cases! {
    containers {
        large_messages_arrive_with_cma_denied,
        large_messages_arrive_when_cma_is_denied_mid_run,
        ranks_that_are_all_process_one_get_each_others_bytes,
        ranks_with_their_own_user_namespace_and_host_name_share_memory,
        ranks_with_no_path_between_them_are_told_so,
        hosts_with_no_adapter_are_both_named,
        a_tiny_or_full_dev_shm_changes_nothing,
        an_ordinary_user_needs_no_privilege,
        another_user_cannot_attach_a_segment,
        after_setuid_attached_peers_go_on_and_new_ones_are_refused_by_that_name,
        ranks_with_different_settings_understand_each_other,
        two_hundred_jobs_start_raggedly_without_a_hang,
    }
    buffers {
        four_gib_and_one_byte_arrive_by_cma,
        four_gib_and_one_byte_arrive_without_cma,
        #[ignore = "moves 8 GiB"]
        a_byte_either_side_of_two_gib_arrives,
        untouched_read_only_and_file_backed_pages_can_be_sent,
        replaced_pages_are_never_sent_or_filled_stale,
        a_region_that_is_registered_again_has_the_new_pages,
        a_heap_that_shrank_and_grew_is_never_sent_stale,
    }
    deaths {
        every_operation_with_a_dead_peer_ends_in_an_error,
        a_receive_from_a_peer_that_died_unheard_fails,
        injects_into_a_dead_peers_full_queue_stop_being_retried,
        injected_messages_outlive_their_sender,
        an_orderly_close_fails_sends_but_leaves_posted_receives,
        closing_mid_transfer_gives_the_buffers_back,
        a_stopped_peer_is_not_declared_dead,
        writers_killed_mid_write_block_nobody,
        writers_stopped_mid_write_lose_nothing,
        random_kills_leave_no_hang_no_wrong_data_and_no_litter,
        killed_jobs_leave_nothing_and_spare_a_live_one,
        jobs_that_close_right_after_a_barrier_never_hang,
    }
    guest {
        fork_and_system_mid_transfer_harm_neither_side,
        a_program_that_is_executed_inherits_no_descriptor,
        a_surviving_child_does_not_hide_its_parents_death,
        an_endpoint_outlives_the_thread_that_opened_it,
        no_signal_action_changes_and_nothing_is_left_after_close,
        a_fast_timer_signal_disturbs_nothing,
    }
    floods {
        a_million_unexpected_messages_cost_128_bytes_each_and_come_back_last_first,
        half_a_million_receives_match_in_reverse_beside_wildcards,
        a_flood_past_the_unexpected_limit_waits_at_the_sender_without_deadlock,
        many_ranks_can_rush_one_that_sleeps,
        peers_that_come_and_go_leave_nothing_behind,
        a_sender_that_polls_only_when_it_is_refused_keeps_its_memory_flat,
        more_reads_than_may_be_in_flight_wait_their_turn_and_all_complete,
    }
    departures {
        a_directed_receive_gets_the_message_of_a_peer_that_sent_it_and_closed,
        peers_that_only_received_are_let_go_even_by_a_sender_that_never_polls,
        removing_the_address_of_a_peer_that_has_closed_lets_it_go_at_once,
        an_inject_to_a_peer_that_has_closed_is_dropped_and_counted,
        so_is_one_to_a_peer_that_closed_before_first_contact,
        a_close_waits_for_a_long_send_to_be_received,
        ranks_that_all_close_with_unreceived_sends_do_not_wait_for_each_other,
        a_close_gives_up_on_a_send_that_nobody_receives,
    }
    services {
        a_server_that_restarts_on_its_port_is_reached_by_the_second_try,
        a_server_that_starts_late_costs_one_line_of_log_and_is_then_reached,
        any_error_that_is_retried_in_a_loop_is_logged_once,
        a_name_that_cannot_be_had_leaves_the_present_one,
    }
    waits {
        a_counter_that_moved_since_it_was_read_is_not_slept_on,
    }
    triggers {
        a_forked_child_is_refused_by_every_object_and_fires_no_trigger,
        a_trigger_that_waits_for_a_look_up_holds_up_no_other_thread,
        triggers_are_bounded_and_cancelled_from_anywhere_among_a_million,
    }
    tables {
        an_address_is_inserted_used_and_removed_beside_a_million,
        an_address_that_is_there_a_million_times_is_removed_one_by_one,
        receives_are_cancelled_from_anywhere_among_a_million,
        peers_come_and_go_beside_a_million_sends_that_wait,
    }
    exhaustion {
        shared_memory_needs_no_free_descriptor,
        running_out_of_segments_names_the_limit,
        running_out_of_mappings_fails_new_peers_only_while_it_lasts,
        an_address_vector_that_cannot_grow_refuses_and_keeps_what_it_has,
        receives_that_cannot_be_stored_are_refused,
        a_flood_that_exhausts_the_heap_is_held_back_and_nothing_is_lost,
        a_completion_queue_that_cannot_grow_loses_no_entry,
        a_heap_that_the_application_has_used_up_causes_no_abort,
    }
    soak {
        mixed_traffic_stays_correct_and_memory_stays_flat,
        the_last_injects_before_close_always_arrive,
    }
}

#[test]
fn intel_mpi_runs_with_a_process_namespace_for_each_rank() {
    let job = Job::mpi_command(Mpi::Intel, 3, "unshare").args(["--pid", "--fork"]);
    job.arg(Mpi::Intel.program("p2p")).run().assert_passed().assert_counted("shm_sent");
}

#[test]
#[ignore = "takes minutes"]
fn a_thousand_random_kills_leave_no_hang_no_wrong_data_and_no_litter() {
    let job = case("deaths", "random_kills_leave_no_hang_no_wrong_data_and_no_litter");
    let outcome = job.env("RSMLX_TEST_KILLS", "1000").time_limit(1800).run();
    print!("{}", outcome.assert_passed().assert_printed("1000 kills").stdout);
}

#[test]
#[ignore = "starts 4,000 processes"]
fn a_thousand_jobs_that_close_right_after_a_barrier_never_hang() {
    let job = case("deaths", "jobs_that_close_right_after_a_barrier_never_hang");
    job.env("RSMLX_TEST_JOBS", "1000").run().assert_passed();
}

#[test]
#[ignore = "needs 4 GiB of memory"]
fn every_byte_of_four_gib_and_one_is_right_in_real_memory() {
    for name in ["four_gib_and_one_byte_arrive_by_cma", "four_gib_and_one_byte_arrive_without_cma"]
    {
        let job = case("buffers", name).env("RSMLX_TEST_REAL_MEMORY", "1");
        job.env("RSMLX_TEST_PATIENCE", "280").run().assert_passed();
    }
}

#[test]
#[ignore = "takes ten minutes, or RSMLX_TEST_SECONDS"]
fn a_long_soak_on_shared_memory_ends_with_flat_memory() {
    let seconds = env::var("RSMLX_TEST_SECONDS").map_or(600, |it| it.parse().expect("a number"));
    let job = case("soak", "mixed_traffic_stays_correct_and_memory_stays_flat");
    let outcome =
        job.env("RSMLX_TEST_SECONDS", seconds.to_string()).time_limit(seconds + 300).run();
    print!("{}", outcome.assert_passed().assert_counted("shm_sent").stdout);
}

#[test]
#[ignore = "starts 260 ranks"]
fn intel_mpi_runs_260_ranks_with_a_64_mb_dev_shm() {
    let shrink = r#"mount -o remount,size=64m /dev/shm && exec "$@""#;
    let job = Job::mpi(Mpi::Intel, 260, "all_pairs").under(["bash", "-c", shrink, "job"]);
    let outcome = job.time_limit(900).run();
    assert_eq!(outcome.assert_passed().assert_counted("shm_sent").stats().endpoints(), 260);
}

#[test]
#[ignore = "valgrind is slow"]
fn valgrind_finds_no_error_or_leak_under_fabtests() {
    let both_ends = r#"
        checked=(valgrind --error-exitcode=99 --leak-check=full --show-leak-kinds=definite,indirect
                 --errors-for-leak-kinds=definite,indirect "$@" -p rsmlx -s 127.0.0.1)
        "${checked[@]}" &
        until [[ -n $(ss -Hlntu) || ! -e /proc/$! ]]; do sleep 0.1; done
        "${checked[@]}" 127.0.0.1
        wait $!"#;
    let programs = installed("fabtests").join("bin");
    // Several of the others pass uninitialised bytes themselves, to a socket or to libfabric.
    // fi_rma_bw does so too unless it has -v, which makes a program fill its buffers.
    for (program, options) in [
        ("fi_rdm", ""),
        ("fi_rdm_tagged_pingpong", "-I 2 -v"),
        ("fi_rma_bw", "-e rdm -o writedata -I 2 -v"),
        ("fi_rma_bw", "-e rdm -o read -I 2 -v"),
        ("fi_rdm_atomic", "-I 2 -o sum -v"),
    ] {
        let job = Job::shell(both_ends).arg(programs.join(program));
        let outcome = job.args(options.split_whitespace()).time_limit(600).run();
        outcome.assert_passed().assert_counted("shm_sent");
        assert_eq!(outcome.stderr.matches("ERROR SUMMARY: 0 errors").count(), 2, "{outcome}");
    }
}

#[test]
fn mpich_may_send_a_short_message_to_a_rank_that_has_finalized() {
    let outcome = Job::mpi(Mpi::Mpich, 2, "leaving").args(["--case", "stray"]).run();
    outcome.assert_passed().assert_printed("PASS leaving");
    assert!(outcome.stats().sum("injects_dropped") > Some(0), "{outcome}");
}

#[test]
fn mpich_may_finalize_with_a_long_send_whose_request_was_freed() {
    let outcome = Job::mpi(Mpi::Mpich, 2, "leaving").args(["--case", "freed"]).run();
    outcome.assert_passed().assert_printed("PASS leaving").assert_counted("shm_sent");
}

#[test]
fn mpich_pipelines_long_messages_with_match_complete() {
    let job = Job::mpi(Mpi::Mpich, 2, "p2p").env("MPIR_CVAR_CH4_OFI_EAGER_THRESHOLD", "16384");
    // With these settings MPICH hangs in receives from any source, on libfabric's tcp as well.
    let job = job.env("MPIR_CVAR_CH4_OFI_RNDV_PROTOCOL", "pipeline");
    let outcome = job.args(["--only", "every_length"]).time_limit(60).run();
    outcome.assert_passed().assert_printed("PASS p2p").assert_counted("shm_sent");
}

#[test]
fn a_thread_that_starts_late_does_not_find_the_heap_used_up() {
    // That is each new thread's first system call.
    let delay = "inject=set_robust_list:delay_enter=400000";
    let strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=set_robust_list", "-e", delay];
    let job = Job::api("exhaustion").arg("a_heap_that_the_application_has_used_up_causes_no_abort");
    job.under(strace).run().assert_passed();
}
