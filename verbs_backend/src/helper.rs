//! The thread that keeps the protocol going while the application computes or sleeps.
//!
//! While the application polls, the thread only checks that it does, and asks for no interrupt but
//! those of urgent packets, which a peer sends when we have kept it waiting, and of idle rails.
//! Once an interval passes without a poll, the thread takes over, and every completion wakes it.
//! With no timer running and no rail for the application to poll, it makes no checks.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Waker;
use std::time::Duration;

use arrayvec::ArrayVec;
use platform::Lock;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use verbs_device::Wake;

use crate::driver::Driver;
use crate::rails::Watched;

/// Intervals start short, for an application that computes often, and double while it keeps
/// polling.
const SHORTEST_CHECK: Duration = Duration::from_millis(4);
const LONGEST_CHECK: Duration = Duration::from_millis(32);
/// While there are timers, a send starts others without telling the thread, which finds them within
/// this time.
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
    doorbell: Arc<Doorbell>,
}

/// Makes the thread look again.
pub struct Doorbell(OwnedFd);

impl Doorbell {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    fn ring(&self) {
        // It fails only if it is ringing already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl std::task::Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

/// What ended a sleep.
#[derive(Clone, Copy, Default)]
pub struct Woken {
    by_anything: bool,
    pub by_event: bool,
}

impl Helper {
    pub fn new(driver: Driver, doorbell: Arc<Doorbell>) -> Self {
        Self {
            driver: Lock::new(driver),
            has_peers: false.into(),
            polled: false.into(),
            awaited: false.into(),
            stopping: false.into(),
            doorbell,
        }
    }

    pub fn ring(&self) {
        self.doorbell.ring();
    }

    /// Sleeps until the doorbell or a rail has news, or the time is up.
    pub fn sleep(&self, limit: Option<Duration>, watched: &Watched) -> Woken {
        let all =
            [self.doorbell.0.as_fd()].into_iter().chain(watched.packets()).chain(watched.events());
        let mut fds: ArrayVec<_, { Watched::MOST + 1 }> =
            all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let _ = poll(&mut fds, limit.as_ref());
        let is_ready = |fd: &PollFd| !fd.revents().is_empty();
        if is_ready(&fds[0]) {
            let _ = rustix::io::read(&self.doorbell.0, &mut [0; 8]);
        }
        let by_event = fds.iter().rev().take(watched.events().count()).any(is_ready);
        Woken { by_anything: fds.iter().any(is_ready), by_event }
    }

    /// The caller may have started a timer.
    #[inline(always)]
    pub fn unpark(&self, driver: &mut Driver) {
        if driver.is_parked {
            driver.is_parked = false;
            self.ring();
        }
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
        platform::thread::run_promptly();
        let (mut interval, mut woken, mut watched) =
            (SHORTEST_CHECK, Woken::default(), Watched::default());
        let mut is_in_charge = true;
        while !self.stopping.load(SeqCst) {
            let was_in_charge = is_in_charge;
            is_in_charge = !self.polled.swap(false, Relaxed) || self.awaited.load(Relaxed);
            let mut limit = Some(interval);
            if is_in_charge || was_in_charge || woken.by_anything {
                let mut driver = self.driver.lock();
                if woken.by_event {
                    driver.take_events();
                }
                let wake = if is_in_charge { Wake::Any } else { Wake::Solicited };
                limit = self.serve(&mut driver, wake);
                (interval, watched) = (SHORTEST_CHECK, driver.ports.rails.watched(wake));
            }
            interval = (2 * interval).min(LONGEST_CHECK);
            woken = self.sleep(limit, &watched);
        }
    }

    /// Returns how long to sleep.
    fn serve(&self, driver: &mut Driver, wake: Wake) -> Option<Duration> {
        let (limit, is_in_charge) = (driver.work_before_sleep(wake), wake == Wake::Any);
        let has_news = driver.protocol.has_news();
        if driver.protocol.peers() != 0 {
            self.has_peers.store(true, Relaxed);
        }
        if has_news && driver.sleeper.is_some() {
            self.wake_sleeper(driver);
        }
        if has_news && is_in_charge {
            driver.standby.iter().for_each(Waker::wake_by_ref);
        }
        driver.is_parked = limit.is_none()
            && (is_in_charge || (!has_news && driver.ports.rails.in_use.polled == 0));
        match limit {
            _ if driver.is_parked => None,
            // Work that is left on a rail that nobody polls would wake nobody.
            Some(limit) if is_in_charge || limit.is_zero() => Some(limit.min(LONGEST_SLEEP)),
            _ => Some(SHORTEST_CHECK),
        }
    }
}
