//! A lock that costs nothing where the application serialises its own calls.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Whether a [`Lock`] has to exclude other threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Threading {
    shared: bool,
}

impl Threading {
    pub const SHARED: Self = Self { shared: true };

    /// # Safety
    /// No two threads may use a lock made with this at the same time.
    pub const unsafe fn serialised() -> Self {
        Self { shared: false }
    }

    /// Puts `value` behind a lock.
    pub const fn protect<T, const POISONS: bool>(self, value: T) -> Lock<T, POISONS> {
        Lock::from_raw(RawLock { state: AtomicU8::new(FREE), threading: self }, value)
    }
}

/// What a [`Lock`] unwinds with if it notices that calls were not serialised as promised.
pub struct Overlap;

/// What a [`Poisonable`] unwinds with if an earlier holder did.
pub struct Poisoned;

const FREE: u8 = 0;
const HELD: u8 = 1;
const POISONED: u8 = 2;

pub type Lock<T, const POISONS: bool = false> = lock_api::Mutex<RawLock<POISONS>, T>;
pub type Guard<'a, T> = lock_api::MutexGuard<'a, RawLock<false>, T>;

/// A lock on a value that a panic can leave half changed, and that nobody may use after one.
pub type Poisonable<T> = Lock<T, true>;

/// Holders never sleep, so waiters yield the CPU instead of parking. That makes unlocking a plain
/// store, which need not wait for a message's stores to reach the peer as an exchange would.
pub struct RawLock<const POISONS: bool> {
    state: AtomicU8,
    threading: Threading,
}

// SAFETY: `state` admits one holder at a time, or `Threading::serialised` was promised as much.
unsafe impl<const POISONS: bool> lock_api::RawMutex for RawLock<POISONS> {
    const INIT: Self = Self { state: AtomicU8::new(FREE), threading: Threading::SHARED };
    type GuardMarker = lock_api::GuardSend;

    #[inline(always)]
    fn try_lock(&self) -> bool {
        match self.state.load(Relaxed) {
            // Acquire: pairs with the Release in `unlock`.
            FREE if self.threading.shared => {
                self.state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
            }
            FREE => {
                self.state.store(HELD, Relaxed);
                true
            }
            POISONED if POISONS => std::panic::resume_unwind(Box::new(Poisoned)),
            _ => false,
        }
    }

    #[inline(always)]
    fn lock(&self) {
        if !self.try_lock() {
            wait(self.threading, self);
        }
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        let state = if POISONS && std::thread::panicking() { POISONED } else { FREE };
        self.state.store(state, Release);
    }
}

/// Calls `then` under `lock` if that is free. Unlike a guard, it need not ask afterwards whether
/// the thread is panicking.
#[inline(always)]
pub fn try_with<T, R>(lock: &Poisonable<T>, then: impl FnOnce(&mut T) -> R) -> Option<R> {
    let mut guard = lock.try_lock()?;
    let result = then(&mut guard);
    std::mem::forget(guard);
    // SAFETY: this ends the hold of the forgotten guard.
    unsafe { lock.raw() }.state.store(FREE, Release);
    Some(result)
}

#[cold]
fn wait(threading: Threading, lock: &impl lock_api::RawMutex) {
    if !threading.shared {
        std::panic::resume_unwind(Box::new(Overlap));
    }
    loop {
        for _ in 0..32 {
            if lock.try_lock() {
                return;
            }
            std::hint::spin_loop();
        }
        // The holder may be waiting for this very core.
        std::thread::yield_now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_use_of_a_serialised_lock_is_told_from_a_bug() {
        // SAFETY: there is one thread.
        let lock: Lock<_> = unsafe { Threading::serialised() }.protect(());
        let _held = lock.lock();
        let again = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(lock.lock())));
        assert!(again.unwrap_err().is::<Overlap>());
    }

    #[test]
    fn what_a_panic_has_left_half_changed_is_never_used_again() {
        let lock = Poisonable::new(0);
        let add = |more| {
            let attempt = || lock.try_lock().map(|mut total| *total += 1 / more);
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(attempt))
        };
        assert!(add(1).is_ok() && add(0).is_err());
        assert!(add(1).unwrap_err().is::<Poisoned>());
    }

    #[test]
    fn threads_lose_no_update() {
        let (total, each) = (Lock::<_>::new(0), if cfg!(miri) { 200 } else { 50_000 });
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..each).for_each(|_| *total.lock() += 1));
            }
        });
        assert_eq!(*total.lock(), 4 * each);
    }
}
