//! Whether a segment's owner polls, sleeps or has closed. It is also compiled on loom's atomics.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use super::{AtomicU32, fence, wake_listener};

/// The owner has not slept lately, and senders skip the fence that a sleeper needs.
const POLLING: u32 = 0;
const AWAKE: u32 = 1;
const ASLEEP: u32 = 2;
const CLOSED: u32 = 3;

#[derive(Default)]
#[repr(C)]
pub struct Doorbell {
    state: AtomicU32,
    /// Counts the rings.
    pub bell: AtomicU32,
}

impl Doorbell {
    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        // Acquire: pairs with the Release in `close`.
        self.state.load(Acquire) == CLOSED
    }

    pub fn close(&self) {
        self.state.store(CLOSED, Release);
        self.ring();
    }

    /// Called by a sender after it has published a record.
    #[inline(always)]
    pub fn wake(&self) {
        compiler_fence(SeqCst);
        if self.state.load(Relaxed) != POLLING {
            self.wake_sleeper();
        }
    }

    #[cold]
    fn wake_sleeper(&self) {
        // Pairs with the fence in `fall_asleep`: we see the state, or the owner sees the record.
        fence(SeqCst);
        if self.state.compare_exchange(ASLEEP, AWAKE, Relaxed, Relaxed).is_ok() {
            self.ring();
        }
    }

    fn ring(&self) {
        self.bell.fetch_add(1, Release);
        wake_listener(&self.bell);
    }

    /// Spares senders their fence again, unless a thread may still be asleep.
    pub fn resume_polling(&self) {
        _ = self.state.compare_exchange(AWAKE, POLLING, Relaxed, Relaxed);
    }

    /// Called by the owner before its last look at the rings. False after a time of polling, when
    /// a sender may still have skipped its fence, so that this sleep has to be short.
    pub fn fall_asleep(&self) -> bool {
        let before = self.state.swap(ASLEEP, Relaxed);
        fence(SeqCst);
        before != POLLING
    }
}
