//! Waking a receiver that sleeps, at no cost to those that only poll.
//!
//! The bell is a futex in the segment, so it rings across every kind of namespace. A futex cannot
//! be polled, so a context that sleeps gets a thread that passes each ring on to a [`Waker`].

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{compiler_fence, fence};
use std::task::Waker;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use rustix::thread::futex;

use crate::segment::{Header, Segment};

/// The owner has not slept lately, and senders skip the fence that a sleeper needs.
const POLLING: u32 = 0;
const AWAKE: u32 = 1;
const ASLEEP: u32 = 2;
const CLOSED: u32 = 3;

impl Header {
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
        // This fails only for a bad address.
        let _ = futex::wake(&self.bell, futex::Flags::empty(), 1);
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

/// The thread that listens to the bell until the segment closes.
pub struct Relay {
    waker: Arc<Mutex<Waker>>,
    thread: JoinHandle<()>,
}

impl Relay {
    pub fn start(segment: Arc<Segment>) -> io::Result<Self> {
        let waker = Arc::new(Mutex::new(Waker::noop().clone()));
        let target = waker.clone();
        let mut heard = segment.header().bell.load(Acquire);
        let thread = transport::thread::spawn("rsmlx-bell", move || {
            let header = segment.header();
            while !header.is_closed() {
                // Every outcome means the same: look again.
                let _ = futex::wait(&header.bell, futex::Flags::empty(), heard, None);
                heard = header.bell.load(Acquire);
                target.lock().wake_by_ref();
            }
        })?;
        Ok(Self { waker, thread })
    }

    pub fn aim(&self, waker: &Waker) {
        self.waker.lock().clone_from(waker);
    }

    /// Waits for the thread, after [`Header::close`].
    pub fn join(self) {
        // A panic there has been printed already, and changes nothing now.
        let _ = self.thread.join();
    }
}
