//! Telling a forked child from its parent. A child neither uses nor cleans up what it inherited.

use std::sync::Once;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Remembers which process made an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner(u32);

impl Owner {
    pub fn this_process() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
        }
        static WATCH: Once = Once::new();
        WATCH.call_once(|| {
            // SAFETY: the handler is async-signal-safe, and our code is never unmapped.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        });
        Self(FORKS.load(Relaxed))
    }

    #[inline(always)]
    pub fn is_this_process(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

/// A `static` that starts afresh in a forked child, where the parent's value may be locked for
/// ever or name resources that the child lacks. Values are never dropped.
pub struct PerProcess<T>(AtomicPtr<(Owner, T)>);

impl<T: Default + Sync> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "only ever a static")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&'static self) -> &'static T {
        loop {
            let current = self.0.load(Acquire);
            // SAFETY: the pointer is null or comes from a box that is never freed.
            match unsafe { current.as_ref() } {
                Some((owner, value)) if owner.is_this_process() => return value,
                _ => {
                    let fresh = Box::into_raw(Box::new((Owner::this_process(), T::default())));
                    if self.0.compare_exchange(current, fresh, AcqRel, Acquire).is_err() {
                        // SAFETY: another thread won, so nobody else has seen `fresh`.
                        drop(unsafe { Box::from_raw(fresh) });
                    }
                }
            }
        }
    }
}
