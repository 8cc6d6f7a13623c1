//! Collectives, through the built plugin on shared memory.

mod api_cases;

use api_cases::cases;

cases! {
    collectives {
        every_collective_is_right_at_every_length_and_group_size,
        groups_with_the_same_members_and_their_operations_do_not_mix,
        a_barrier_waits_for_every_member,
        set_operations_decide_the_members_and_their_order,
        every_member_gets_the_same_bits_from_a_reduction,
        members_may_be_known_by_socket_address,
        a_dead_member_gives_errors_and_the_rest_can_regroup,
        queries_say_what_can_be_done,
        bad_arguments_are_refused_and_completions_follow_the_binding,
    }
}
