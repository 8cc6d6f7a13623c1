//! The libfabric API, as its man pages describe it, through the built plugin on shared memory.

mod api_cases;

use api_cases::cases;

cases! {
    discovery {
        no_hints_give_unlayered_entries_and_rdm_first_under_every_api_version,
        the_limits_are_those_that_mpis_need,
        only_the_primary_capabilities_asked_for_are_granted,
        what_cannot_be_done_is_refused,
        choices_in_the_hints_are_echoed,
        no_mode_is_demanded_that_the_caller_did_not_offer,
        the_answer_to_chapel_lets_one_region_cover_all_memory,
        an_answer_is_accepted_as_hints,
        settings_are_listed_among_the_parameters,
        an_event_queue_returns_what_was_written_in_order,
        getname_reports_the_room_that_it_needs,
    }
    av {
        tables_and_maps_number_addresses_densely,
        a_table_needs_no_array_for_the_results,
        a_removed_address_is_refused_and_its_index_is_used_again,
        a_peer_can_be_removed_and_inserted_again_without_losing_order,
        lookup_and_straddr_truncate_and_report_the_whole_length,
        bad_addresses_fail_one_by_one,
        an_address_of_another_version_is_refused_in_so_many_words,
        a_send_to_an_endpoint_that_never_was_fails,
        damaged_addresses_are_refused_or_fail_or_reach_their_owner,
        a_message_may_arrive_before_its_sender_is_inserted,
        a_million_addresses_cost_under_96_bytes_each_and_no_mapping,
        an_id_given_at_insertion_names_the_source_until_the_address_is_removed,
        a_vector_opened_for_ids_names_no_source_until_it_is_given_one,
    }
    completions {
        each_format_fills_its_own_fields_and_no_more,
        a_queue_grows_past_the_size_asked_for_and_keeps_order,
        bursts_of_short_messages_are_reported_in_order_and_only_as_asked,
        an_error_blocks_the_queue_until_it_is_read_and_loses_nothing,
        an_error_entry_is_no_longer_than_the_callers_api_version_says,
        error_data_stays_inside_the_callers_buffer_and_can_be_printed,
        selective_completion_reports_only_what_is_asked_for_and_errors,
        short_forms_follow_op_flags_and_msg_forms_their_own,
        sends_and_receives_may_have_queues_of_their_own,
        counters_can_be_set_added_to_and_waited_for,
        a_counter_bound_to_an_enabled_endpoint_counts_and_drives_it,
        each_operation_counts_once_on_its_own_counter,
        waiting_on_a_counter_drives_progress_and_ends_on_an_error,
        a_buffer_may_be_overwritten_once_its_send_completes,
        transmit_complete_does_not_wait_for_the_receiver_to_poll,
        delivery_complete_means_that_the_data_is_in_the_posted_buffer,
        delivery_complete_needs_no_further_poll_by_the_receiver,
        match_complete_waits_for_a_receive_at_every_size,
        match_complete_holds_for_injected_claimed_truncated_and_discarded_messages,
        a_completion_level_that_cannot_be_met_is_refused,
    }
    progress {
        accesses_complete_while_their_target_sleeps,
        accesses_complete_while_their_target_spins,
        accesses_complete_under_locks_too,
        automatic_progress_does_not_depend_on_the_setting,
        with_the_setting_off_an_access_waits_for_its_target,
        accesses_land_while_both_ends_are_away,
        delivery_completes_while_the_receiver_is_away,
        a_long_message_moves_while_either_end_is_away,
        sends_that_wait_for_room_leave_while_their_sender_is_away,
        injects_are_taken_in_while_their_receiver_is_away,
        a_triggered_send_starts_while_its_rank_is_away,
        one_thread_serves_every_endpoint_of_a_domain_even_once_the_first_has_closed,
        an_idle_endpoint_wakes_no_thread_whether_it_is_polled_or_not,
        the_application_and_its_helper_take_turns,
    }
    messages {
        every_tagged_form_carries_every_size,
        every_untagged_form_carries_every_size,
        every_form_can_send_to_itself,
        every_form_works_with_locks,
        every_form_works_without_cma,
        every_length_to_beyond_a_packet_arrives_whole,
        no_iovs_at_all_make_an_empty_message,
        scattered_pieces_leave_the_gaps_between_them_alone,
        tagged_and_untagged_messages_never_match_each_other,
        only_ignored_tag_bits_may_differ,
        a_directed_receive_takes_only_its_peers_messages,
        the_oldest_matching_receive_wins_whatever_its_wildcards,
        expected_messages_match_in_order_across_sizes,
        unexpected_messages_match_in_order_across_sizes,
        a_full_peer_refuses_injects_but_queues_sends_in_order,
        truncation_fills_the_buffer_reports_the_rest_and_spares_the_sender,
        a_cancelled_receive_fails_and_takes_no_message,
        cancelling_too_late_leaves_the_one_completion,
    }
    probe {
        a_peek_that_misses_leaves_no_receive_behind,
        a_peek_describes_the_message_and_leaves_it,
        a_peek_honours_source_and_wildcards,
        a_claimed_message_goes_only_to_its_claimant,
        a_claimed_message_can_be_truncated,
        a_discarded_message_is_gone_and_its_send_completes,
    }
    multi_recv {
        multi_recv_packs_messages_and_releases_full_buffers,
        multi_recv_takes_messages_that_were_waiting,
        multi_recv_is_released_only_after_its_large_messages_land,
        multi_recv_reports_its_release_under_selective_completion,
        multi_recv_can_be_cancelled_when_partly_used,
    }
    rma {
        every_form_reads_and_writes_every_size,
        an_endpoint_can_read_and_write_its_own_regions,
        one_operation_spans_several_regions,
        cq_data_reaches_the_target_after_the_written_bytes,
        a_fenced_operation_sees_all_that_went_before,
        a_wrong_or_closed_key_fails_and_changes_nothing,
        a_range_outside_the_region_fails_and_changes_nothing,
        a_missing_access_right_fails_and_changes_nothing,
        one_bad_piece_fails_the_whole_write,
        a_refused_write_is_reported_even_if_no_completion_was_wanted,
        a_region_closed_during_a_transfer_is_not_touched_again,
        a_key_tells_nothing_about_the_next,
        regv_and_regattr_register_like_reg,
    }
    atomics {
        every_datatype_and_operation_agrees_with_plain_c,
        vector_and_message_forms_gather_and_scatter_elements,
        counts_run_from_zero_to_the_stated_limit,
        atomics_from_one_origin_apply_in_order,
        a_wrong_key_range_or_right_fails_and_changes_nothing,
        fetch_and_add_from_eight_processes_is_exact,
    }
    misuse {
        null_arguments_to_control_calls_are_invalid,
        null_arguments_to_data_calls_are_invalid,
        reading_completions_into_nothing_loses_none,
        an_endpoint_cannot_be_enabled_until_it_is_bound,
        a_disabled_endpoint_moves_no_data,
        wrong_bindings_are_refused,
        objects_in_use_refuse_to_close,
        an_unknown_fi_addr_is_invalid,
        too_many_iovs_are_invalid,
        lengths_that_overflow_or_disagree_are_refused,
        an_oversize_inject_is_refused,
        a_claim_without_a_peek_is_invalid,
        unknown_options_and_kinds_are_refused,
        a_bad_setting_names_the_variable_the_value_and_what_is_allowed,
        settings_work_as_people_type_them,
    }
    scale {
        threads_share_a_thread_safe_endpoint,
        threads_bound_to_one_core_all_finish,
        threads_with_a_domain_each_need_no_lock,
        a_thousand_endpoints_in_one_process_all_reach_each_other,
        #[ignore = "touches gigabytes of fresh memory"]
        four_thousand_endpoints_in_eight_processes_reach_each_other,
        more_than_256_processes_all_reach_each_other,
        #[ignore = "makes a quarter of a million attachments"]
        more_than_512_processes_all_reach_each_other,
        no_table_limits_regions_or_counters,
    }
}
