//! Operations that wait for a counter to reach a threshold.
//!
//! They start during a read of any queue or counter of the domain, outside every context's lock,
//! since the counter and the operation may belong to different endpoints.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use engine::Error;
use libfabric_sys::*;
use rustc_hash::FxHashMap;
use transport::{Lock, Threading};

use crate::cntr::Counter;
use crate::endpoint::{Operation, Port};
use crate::handle::{Object, Result, argument, require};

/// Another thread or endpoint may move the counter while a waiter sleeps.
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

pub struct Triggers {
    any: AtomicBool,
    waiting: Lock<Waiting>,
}

#[derive(Default)]
struct Waiting {
    /// By the counter's address.
    by_counter: FxHashMap<usize, Deferred>,
    submitted: u64,
}

struct Deferred {
    counter: Arc<Counter>,
    /// By threshold, and then by order of submission.
    operations: BTreeMap<(u64, u64), (Arc<Port>, Operation)>,
}

impl Triggers {
    pub fn new(threading: Threading) -> Self {
        Self { any: AtomicBool::new(false), waiting: Lock::new(threading, Waiting::default()) }
    }

    /// # Safety
    /// The operation's context is null or a `fi_triggered_context`.
    pub unsafe fn defer(&self, port: &Arc<Port>, operation: Operation) -> Result {
        // SAFETY: the caller's promise, and the event type says which member of the union holds.
        let (counter, threshold) = unsafe {
            let context = argument(operation.context() as *const fi_triggered_context)?;
            require(context.event_type == FI_TRIGGER_THRESHOLD, FI_ENOSYS)?;
            let trigger = context.trigger.threshold;
            (Arc::<Counter>::cast(trigger.cntr.cast()).ok_or(-FI_EINVAL)?, trigger.threshold as u64)
        };
        require(Arc::ptr_eq(&counter.domain, &port.domain), FI_EDOMAIN)?;
        let mut waiting = self.waiting.lock();
        waiting.submitted += 1;
        let order = waiting.submitted;
        let deferred = waiting.by_counter.entry(Arc::as_ptr(counter).addr());
        let deferred = deferred
            .or_insert_with(|| Deferred { counter: counter.clone(), operations: BTreeMap::new() });
        deferred.operations.insert((threshold, order), (port.clone(), operation));
        self.any.store(true, Relaxed);
        drop(waiting);
        self.fire();
        Ok(())
    }

    /// Starts the operations that are due. True if there were any.
    #[inline(always)]
    pub fn fire(&self) -> bool {
        self.any.load(Relaxed) && self.fire_due()
    }

    #[cold]
    fn fire_due(&self) -> bool {
        let (mut waiting, mut fired) = (self.waiting.lock(), false);
        waiting.by_counter.retain(|_, Deferred { counter, operations }| {
            while let Some(next) = operations.first_entry()
                && next.key().0 <= counter.counts.get().successes
            {
                let (port, operation) = next.get();
                match port.start(operation) {
                    Err(Error::Again) => break,
                    Err(error) => port.report_failure(operation, error),
                    Ok(()) => {}
                }
                next.remove();
                fired = true;
            }
            !operations.is_empty()
        });
        self.any.store(!waiting.by_counter.is_empty(), Relaxed);
        fired
    }

    /// Takes back the operations of `port` that `unwanted` picks.
    pub fn withdraw(
        &self,
        port: &Arc<Port>,
        unwanted: impl Fn(&Operation) -> bool,
    ) -> Vec<Operation> {
        let mut withdrawn = Vec::new();
        self.waiting.lock().by_counter.retain(|_, Deferred { operations, .. }| {
            let picked = operations.extract_if(.., |_, (owner, operation)| {
                Arc::ptr_eq(owner, port) && unwanted(operation)
            });
            withdrawn.extend(picked.map(|(_, (_, operation))| operation));
            !operations.is_empty()
        });
        withdrawn
    }

    pub fn longest_sleep(&self) -> Duration {
        if self.any.load(Relaxed) { LONGEST_SLEEP } else { Duration::MAX }
    }
}
