//! What a context does when the heap runs short: it loses nothing, and begins nothing.
//!
//! A frame cannot be refused once a poll has brought it. Small allocations for it fall back on the
//! reserve of [`heap`]. Containers too large for that grow early, so that a failure leaves them
//! room for the rest of the poll. Either way the context then takes no more frames, and refuses
//! new work, until there is room again. Receives of waiting messages go on, since they free memory.

use std::collections::{BinaryHeap, TryReserveError, VecDeque};
use std::hash::Hash;

use rustc_hash::FxHashMap;
use transport::{Transport, heap};

use crate::context::Core;
use crate::{Context, Error};

/// More entries than one poll adds. A container with fewer can double within the reserve.
const HEADROOM: usize = 8192;

pub(crate) trait Container {
    fn used(&self) -> usize;
    fn spare(&self) -> usize;
    fn try_grow(&mut self, more: usize) -> Result<(), TryReserveError>;

    /// Makes room for `more` entries, where the caller can do without.
    #[inline]
    fn fit(&mut self, more: usize) -> Result<(), Error> {
        let fits = self.spare() >= more || heap::attempt(|| self.try_grow(more));
        if fits { Ok(()) } else { Err(Error::NoMemory) }
    }

    /// Makes room for what a poll may add.
    fn fit_a_poll(&mut self) -> Result<(), Error> {
        if self.used() < HEADROOM { Ok(()) } else { self.fit(HEADROOM) }
    }

    /// Goes with each insertion that cannot be refused.
    #[inline(always)]
    fn grow_early(&mut self) {
        #[cold]
        fn large(container: &mut (impl Container + ?Sized)) {
            container.fit_a_poll().unwrap_or_else(|_| heap::note_shortage());
        }
        if self.used() >= HEADROOM {
            large(self);
        }
    }
}

macro_rules! containers {
    ($([$($generics:tt)*] $type:ty;)*) => {$(
        impl<$($generics)*> Container for $type {
            #[inline(always)]
            fn used(&self) -> usize {
                self.len()
            }

            #[inline(always)]
            fn spare(&self) -> usize {
                self.capacity() - self.len()
            }

            fn try_grow(&mut self, more: usize) -> Result<(), TryReserveError> {
                self.try_reserve(more)
            }
        }
    )*};
}
containers! {
    [T] Vec<T>;
    [T] VecDeque<T>;
    [T: Ord] BinaryHeap<T>;
    [K: Eq + Hash, V] FxHashMap<K, V>;
}

/// Comes before a small allocation that the application could ask for again and again.
pub(crate) fn require_reserve() -> Result<(), Error> {
    if heap::replenish() { Ok(()) } else { Err(Error::NoMemory) }
}

#[derive(Default)]
pub(crate) struct Shortage {
    /// [`heap::shortages`] when this context last had all the room that it needs.
    overcome: u32,
    is_stalled: bool,
}

impl Core {
    #[inline(always)]
    pub fn is_short(&self) -> bool {
        self.shortage.overcome != heap::shortages()
    }

    /// Makes room for the transfers under way to go on and to end.
    pub fn fit_transfers(&mut self) -> Result<(), Error> {
        let queues = [&self.reporter.transmit.queue, &self.reporter.receive.queue];
        queues.into_iter().flatten().try_for_each(|queue| queue.fit_a_poll())?;
        self.links.fit_a_poll()?;
        self.pulled.fit_a_poll()?;
        self.incoming.fit_a_poll()
    }
}

impl<T: Transport> Context<T> {
    /// Comes before a poll, and before any operation that this context begins.
    #[inline(always)]
    pub(crate) fn require_room(&mut self) -> Result<(), Error> {
        if self.core.is_short() && !self.make_room() { Err(Error::NoMemory) } else { Ok(()) }
    }

    #[cold]
    fn make_room(&mut self) -> bool {
        let (core, shortages) = (&mut self.core, heap::shortages());
        let made = require_reserve()
            .and_then(|()| core.fit_transfers())
            .and_then(|()| core.receipts.fit_a_poll())
            .and_then(|()| core.outgoing.fit_a_poll())
            .and_then(|()| core.receives.lock().fit_a_poll())
            .is_ok();
        let was_stalled = std::mem::replace(&mut core.shortage.is_stalled, !made);
        if made {
            core.shortage.overcome = shortages;
        } else if !was_stalled {
            core.stats.heap_stalls += 1;
            // A context that hovers at the limit stalls often.
            if core.stats.heap_stalls.is_power_of_two() {
                log::error!(
                    "{} is out of memory, and neither sends nor takes in messages until some is \
                     free: receive those that wait, read the completion queue, or raise `ulimit -v`",
                    core.address
                );
            }
        }
        made
    }
}
