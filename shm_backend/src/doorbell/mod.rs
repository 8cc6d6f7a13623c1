//! Waking a receiver that sleeps, at no cost to those that only poll.
//!
//! The bell is a futex in the segment, so it rings across every kind of namespace. A futex cannot
//! be polled, so a context that sleeps gets a thread that passes each ring on to a [`Waker`].

mod state;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicU32, fence};
use std::task::Waker;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use rustix::thread::futex;

pub use state::Doorbell;

use crate::segment::Segment;

fn wake_listener(bell: &AtomicU32) {
    // This fails only for a bad address.
    let _ = futex::wake(bell, futex::Flags::empty(), 1);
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
        let mut heard = segment.header().doorbell.bell.load(Acquire);
        let thread = platform::thread::spawn("rsmlx-bell", move || {
            let doorbell = &segment.header().doorbell;
            while !doorbell.is_closed() {
                // Every outcome means the same: look again.
                let _ = futex::wait(&doorbell.bell, futex::Flags::empty(), heard, None);
                heard = doorbell.bell.load(Acquire);
                target.lock().wake_by_ref();
            }
        })?;
        Ok(Self { waker, thread })
    }

    pub fn aim(&self, waker: &Waker) {
        self.waker.lock().clone_from(waker);
    }

    /// Waits for the thread, after [`Doorbell::close`].
    pub fn join(self) {
        // A panic there has been printed already, and changes nothing now.
        let _ = self.thread.join();
    }
}
