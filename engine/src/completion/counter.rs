//! Counters of operations that have ended.

use std::task::Waker;

use platform::{Lock, Threading};

use super::wake;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub successes: u64,
    pub errors: u64,
}

pub struct Counter(Lock<(Counts, Option<Waker>)>);

impl Counter {
    pub fn new(threading: Threading) -> Self {
        Self(threading.protect(Default::default()))
    }

    pub fn get(&self) -> Counts {
        self.0.lock().0
    }

    pub fn update(&self, change: impl FnOnce(&mut Counts)) {
        let (counts, sleeper) = &mut *self.0.lock();
        change(counts);
        wake(sleeper);
    }

    /// Asks for `waker` to be woken by the next change, and returns the counts before it.
    pub fn arm(&self, waker: &Waker) -> Counts {
        let (counts, sleeper) = &mut *self.0.lock();
        *sleeper = Some(waker.clone());
        *counts
    }

    #[inline(never)]
    pub fn count(&self, success: bool) {
        self.update(|counts| {
            let count = if success { &mut counts.successes } else { &mut counts.errors };
            *count = count.wrapping_add(1);
        });
    }
}
