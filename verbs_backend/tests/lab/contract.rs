//! The contract of every transport, on each choice of carriers.

use verbs_backend::Verbs;

use crate::end::settings;

macro_rules! clauses {
    ($($clause:ident,)*) => {$(
        #[test]
        #[ignore = "needs an RDMA device"]
        fn $clause() {
            for transports in ["all", "ud", "rc"] {
                println!("on {transports}");
                let settings = settings(&format!("TRANSPORTS={transports}"));
                transport::contract::$clause(|who| Verbs::open(who, &settings).unwrap());
            }
        }
    )*};
}

clauses! {
    frames_of_every_length_arrive_whole_and_in_order,
    senders_keep_their_own_order,
    a_context_reaches_itself,
    a_peer_has_one_handle,
    arrival_is_reported_while_the_receiver_does_not_poll,
    processing_is_reported_after_the_frame_and_with_no_more_polling,
    a_full_queue_refuses_and_loses_nothing,
    a_copy_moves_the_right_bytes_or_is_refused,
    a_close_is_reported_after_every_frame,
    a_sleeper_is_woken_by_a_frame,
}
