//! The thread that keeps the protocol going while the application computes or sleeps.
//!
//! While the application polls, the thread only checks that it does: it takes no lock and asks for
//! no interrupt. Once an interval passes without a poll it takes over, and sleeps on the completion
//! queue.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use platform::Lock;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::driver::Driver;

/// Intervals start short, for an application that computes often, and double while it keeps
/// polling.
const SHORTEST_CHECK: Duration = Duration::from_millis(4);
const LONGEST_CHECK: Duration = Duration::from_millis(32);
/// A send starts timers without telling the thread, which finds them within this time.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

pub struct Helper {
    pub driver: Lock<Driver>,
    /// Some peer is known, so a poll has to look. Written under the lock.
    pub has_peers: AtomicBool,
    /// The application has polled since the thread last looked.
    pub polled: AtomicBool,
    /// The driver has a sleeper. Written under the lock.
    pub awaited: AtomicBool,
    stopping: AtomicBool,
    doorbell: OwnedFd,
}

/// Sleeps until a descriptor is readable or the time is up. A signal may end it early.
pub fn sleep<const N: usize>(on: [BorrowedFd; N], limit: Option<Duration>) -> [bool; N] {
    let mut fds = on.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let _ = poll(&mut fds, limit.and_then(|limit| Timespec::try_from(limit).ok()).as_ref());
    fds.map(|fd| !fd.revents().is_empty())
}

impl Helper {
    pub fn new(driver: Driver) -> io::Result<Self> {
        Ok(Self {
            driver: Lock::new(driver),
            has_peers: false.into(),
            polled: false.into(),
            awaited: false.into(),
            stopping: false.into(),
            doorbell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    /// Makes the thread look again.
    pub fn ring(&self) {
        // It fails only if it is ringing already.
        let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
    }

    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.ring();
    }

    #[cold]
    pub fn wake_sleeper(&self, driver: &mut Driver) {
        self.awaited.store(false, Relaxed);
        if let Some(sleeper) = driver.sleeper.take() {
            sleeper.wake();
        }
    }

    /// The thread's body.
    pub fn help(&self) {
        let cq = self.driver.lock().adapter.cq().clone();
        let mut interval = SHORTEST_CHECK;
        while !self.stopping.load(SeqCst) {
            let rung = if self.polled.swap(false, Relaxed) && !self.awaited.load(Relaxed) {
                let [rung] = sleep([self.doorbell.as_fd()], Some(interval));
                interval = (2 * interval).min(LONGEST_CHECK);
                rung
            } else {
                interval = SHORTEST_CHECK;
                sleep([self.doorbell.as_fd(), cq.fd()], self.take_over())[0]
            };
            if rung {
                let _ = rustix::io::read(&self.doorbell, &mut [0; 8]);
            }
        }
    }

    fn take_over(&self) -> Option<Duration> {
        let mut driver = self.driver.lock();
        let limit = driver.work_before_sleep();
        if driver.protocol.peers() == 0 {
            return limit;
        }
        self.has_peers.store(true, Relaxed);
        if driver.protocol.has_news() {
            self.wake_sleeper(&mut driver);
        }
        Some(limit.map_or(LONGEST_SLEEP, |limit| limit.min(LONGEST_SLEEP)))
    }
}
