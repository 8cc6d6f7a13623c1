//! A lock that costs nothing where the application serialises its own calls.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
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
}

/// What a [`Lock`] unwinds with if it notices that calls were not serialised as promised.
pub struct Overlap;

/// What a [`Poisonable`] unwinds with if an earlier holder did.
pub struct Poisoned;

const FREE: u8 = 0;
const HELD: u8 = 1;
const POISONED: u8 = 2;

/// A lock on a value that a panic can leave half changed, and that nobody may use after one.
pub type Poisonable<T> = Lock<T, true>;

/// Holders never sleep, so waiters yield the CPU instead of parking. That makes unlocking a plain
/// store, which need not wait for a message's stores to reach the peer as an exchange would.
pub struct Lock<T, const POISONS: bool = false> {
    state: AtomicU8,
    threading: Threading,
    value: UnsafeCell<T>,
}

// SAFETY: `state` admits one guard at a time, or `Threading::serialised` was promised as much.
unsafe impl<T: Send, const POISONS: bool> Sync for Lock<T, POISONS> {}

impl<T, const POISONS: bool> Lock<T, POISONS> {
    pub const fn new(threading: Threading, value: T) -> Self {
        Self { state: AtomicU8::new(FREE), threading, value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T, POISONS>> {
        match self.state.load(Relaxed) {
            FREE if self.threading.shared => self.try_seize(),
            FREE => {
                self.state.store(HELD, Relaxed);
                Some(Guard { lock: self, borrow: PhantomData })
            }
            POISONED if POISONS => std::panic::resume_unwind(Box::new(Poisoned)),
            _ => None,
        }
    }

    /// [`try_lock`](Self::try_lock) with no tests first, for a lock that is shared but seldom held.
    #[inline(always)]
    pub fn try_seize(&self) -> Option<Guard<'_, T, POISONS>> {
        // Acquire: pairs with the Release in `Guard::drop`.
        let seized = self.state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok();
        seized.then(|| Guard { lock: self, borrow: PhantomData })
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T, POISONS> {
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    /// Calls `then` under the lock if it is free. Unlike a guard, it need not ask afterwards
    /// whether the thread is panicking.
    #[inline(always)]
    pub fn try_with<R>(&self, then: impl FnOnce(&mut T) -> R) -> Option<R> {
        let mut guard = self.try_lock()?;
        let result = then(&mut guard);
        std::mem::forget(guard);
        self.state.store(FREE, Release);
        Some(result)
    }

    #[cold]
    fn wait(&self) -> Guard<'_, T, POISONS> {
        if !self.threading.shared {
            std::panic::resume_unwind(Box::new(Overlap));
        }
        loop {
            for _ in 0..32 {
                if let Some(guard) = self.try_lock() {
                    return guard;
                }
                std::hint::spin_loop();
            }
            // The holder may be waiting for this very core.
            std::thread::yield_now();
        }
    }
}

pub struct Guard<'a, T, const POISONS: bool = false> {
    lock: &'a Lock<T, POISONS>,
    borrow: PhantomData<&'a mut T>,
}

impl<T, const POISONS: bool> Deref for Guard<'_, T, POISONS> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T, const POISONS: bool> DerefMut for Guard<'_, T, POISONS> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T, const POISONS: bool> Drop for Guard<'_, T, POISONS> {
    #[inline(always)]
    fn drop(&mut self) {
        let state = if POISONS && std::thread::panicking() { POISONED } else { FREE };
        self.lock.state.store(state, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_use_of_a_serialised_lock_is_told_from_a_bug() {
        // SAFETY: there is one thread.
        let lock = Lock::<_>::new(unsafe { Threading::serialised() }, ());
        let _held = lock.lock();
        let again = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(lock.lock())));
        assert!(again.unwrap_err().is::<Overlap>());
    }

    #[test]
    fn what_a_panic_has_left_half_changed_is_never_used_again() {
        let lock = Poisonable::new(Threading::SHARED, 0);
        let add = |more| {
            let attempt = || lock.try_lock().map(|mut total| *total += 1 / more);
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(attempt))
        };
        assert!(add(1).is_ok() && add(0).is_err());
        assert!(add(1).unwrap_err().is::<Poisoned>());
    }

    #[test]
    fn threads_lose_no_update() {
        let total = Lock::<_>::new(Threading::SHARED, 0);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..50_000).for_each(|_| *total.lock() += 1));
            }
        });
        assert_eq!(*total.lock(), 200_000);
    }
}
