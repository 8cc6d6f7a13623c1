//! The doorbell under loom, with one word for the record that a sender publishes.

#[path = "state.rs"]
#[allow(clippy::duplicate_mod, reason = "this copy runs on loom's atomics")]
mod state;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use loom::sync::Arc;
use loom::sync::atomic::{AtomicU32, fence};
use loom::thread;

use state::Doorbell;

fn wake_listener(_: &AtomicU32) {}

/// Runs `other` beside an owner that has slept before, and that falls asleep again. It must see
/// what `other` did, or hear the bell.
fn never_sleeps_through(other: fn(&Doorbell, &AtomicU32)) {
    loom::model(move || {
        let shared = Arc::new((Doorbell::default(), AtomicU32::new(0)));
        let (doorbell, record) = &*shared;
        assert!(!doorbell.fall_asleep(), "the first sleep after polling has to be short");
        doorbell.wake();
        let (heard, theirs) = (doorbell.bell.load(Acquire), shared.clone());
        let other = thread::spawn(move || other(&theirs.0, &theirs.1));
        let sleeps = doorbell.fall_asleep() && record.load(Acquire) == 0;
        other.join().unwrap();
        assert!(!sleeps || doorbell.bell.load(Relaxed) != heard, "a wake-up was lost");
    });
}

#[test]
fn a_record_is_seen_or_rings_the_bell() {
    never_sleeps_through(|doorbell, record| {
        record.store(1, Release);
        doorbell.wake();
    });
}

#[test]
fn two_senders_ring_once() {
    loom::model(|| {
        let doorbell = Arc::new(Doorbell::default());
        doorbell.fall_asleep();
        let senders =
            [doorbell.clone(), doorbell.clone()].map(|it| thread::spawn(move || it.wake()));
        senders.into_iter().for_each(|sender| sender.join().unwrap());
        assert_eq!(doorbell.bell.load(Relaxed), 1);
    });
}

#[test]
fn an_owner_that_goes_back_to_polling_is_told_that_its_next_sleep_is_short() {
    loom::model(|| {
        let doorbell = Arc::new(Doorbell::default());
        doorbell.fall_asleep();
        let theirs = doorbell.clone();
        let sender = thread::spawn(move || theirs.wake());
        doorbell.resume_polling();
        sender.join().unwrap();
        // It cannot have left the sleeping state without the ring that it was owed.
        assert_eq!(doorbell.bell.load(Relaxed), 1);
        doorbell.resume_polling();
        assert!(!doorbell.fall_asleep());
        doorbell.close();
        assert!(doorbell.is_closed());
    });
}
