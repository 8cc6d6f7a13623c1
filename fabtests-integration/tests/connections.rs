//! Connected and datagram endpoints, through the built plugin.

mod api_cases;

use api_cases::cases;
use fabtests_integration::{Job, lab};

cases! {
    connections {
        data_goes_with_a_request_its_acceptance_and_its_rejection,
        a_request_that_nobody_will_answer_is_refused,
        connections_between_two_domains_keep_their_messages_apart,
        an_untagged_message_is_reported_alike_on_the_fast_and_the_general_path,
        an_access_is_reported_to_the_connection_that_it_came_through,
        a_shutdown_ends_all_that_is_outstanding_and_spares_other_connections,
        a_closed_endpoint_leaves_no_event_and_no_completion,
        shared_receives_take_messages_from_any_connection_and_outlast_each,
        a_client_that_is_killed_at_any_step_harms_no_other,
        a_server_that_only_sleeps_on_its_events_hears_of_a_death,
        another_thread_may_wait_for_events_while_a_serialised_domain_works,
        garbage_and_silence_on_the_listening_port_harm_nobody,
        a_connection_has_no_segment_descriptor_or_thread_of_its_own,
    }
    datagrams {
        a_datagram_of_the_stated_size_arrives_and_nothing_else_is_sent,
        a_receiver_that_takes_nothing_never_holds_up_a_sender,
        unexpected_datagrams_are_dropped_past_the_limit,
        a_datagram_to_an_endpoint_that_has_closed_is_lost_in_silence,
        an_unknown_sender_is_reported_with_an_address_that_can_be_answered,
        without_source_errors_an_unknown_sender_has_no_address,
    }
}

/// The cases of both programs that suit a network.
fn portable(transports: &str) -> [Job; 2] {
    ["connections", "datagrams"].map(|program| Job::scaled_down(program, "--lab", transports))
}

#[test]
#[ignore = "waits for the timeouts of dead peers"]
fn the_cases_hold_on_tcp() {
    for job in portable("tcp") {
        job.run().assert_passed().assert_zero("shm_sent").assert_counted("tcp_sent");
    }
}

#[test]
#[ignore = "takes minutes under emulation"]
fn the_cases_hold_on_soft_roce() {
    for outcome in lab::run_passing("connections", &portable("ud,rc")) {
        outcome.assert_zero("shm_sent").assert_counted("ud_sent");
    }
}
