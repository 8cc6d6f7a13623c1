//! A lock that costs nothing where the application serialises its own calls.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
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

/// Holders never sleep, so waiters yield the CPU instead of parking. That makes unlocking a plain
/// store, which need not wait for a message's stores to reach the peer as an exchange would.
pub struct Lock<T> {
    held: AtomicBool,
    threading: Threading,
    value: UnsafeCell<T>,
}

// SAFETY: `held` admits one guard at a time, or `Threading::serialised` was promised as much.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub const fn new(threading: Threading, value: T) -> Self {
        Self { held: AtomicBool::new(false), threading, value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        if self.held.load(Relaxed) {
            return None;
        }
        if !self.threading.shared {
            self.held.store(true, Relaxed);
        // Acquire: pairs with the Release in `Guard::drop`.
        } else if self.held.swap(true, Acquire) {
            return None;
        }
        Some(Guard { lock: self, borrow: PhantomData })
    }

    /// [`try_lock`](Self::try_lock) with no tests first, for a lock that is shared but seldom held.
    #[inline(always)]
    pub fn try_seize(&self) -> Option<Guard<'_, T>> {
        // Acquire: pairs with the Release in `Guard::drop`.
        (!self.held.swap(true, Acquire)).then(|| Guard { lock: self, borrow: PhantomData })
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> Guard<'_, T> {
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

pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    borrow: PhantomData<&'a mut T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.lock.held.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_use_of_a_serialised_lock_is_told_from_a_bug() {
        // SAFETY: there is one thread.
        let lock = Lock::new(unsafe { Threading::serialised() }, ());
        let _held = lock.lock();
        let again = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(lock.lock())));
        assert!(again.unwrap_err().is::<Overlap>());
    }

    #[test]
    fn threads_lose_no_update() {
        let total = Lock::new(Threading::SHARED, 0);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..50_000).for_each(|_| *total.lock() += 1));
            }
        });
        assert_eq!(*total.lock(), 200_000);
    }
}
