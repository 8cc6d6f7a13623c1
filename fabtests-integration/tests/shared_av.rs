//! Named address vectors, through the built plugin on shared memory.

mod api_cases;

use api_cases::cases;

cases! {
    shared_av {
        a_reader_sees_insertions_and_removals_at_once,
        processes_that_create_one_name_at_once_get_one_vector,
        a_vector_outlives_its_creator_and_no_more_than_its_last_holder,
        other_names_and_other_users_have_vectors_of_their_own,
        a_missing_or_overlong_name_is_refused,
    }
}
