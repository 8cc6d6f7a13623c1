//! Memory regions: what peers may reach, under which key.
//!
//! A region pins nothing. The target checks each request against it and moves the data itself.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use transport::{Buffer, Guard, Lock, Threading};

use crate::room::{Container, require_reserve};
use crate::{Counter, Error, Flags};

/// A range of a peer's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub address: u64,
    pub len: u64,
    pub key: u64,
}

/// The regions of a domain.
pub struct Regions {
    threading: Threading,
    by_key: Lock<FxHashMap<u64, Arc<Region>>>,
    atomics: Lock<()>,
}

pub struct Region {
    pub key: u64,
    memory: Buffer,
    /// What peers call its first byte.
    base: u64,
    /// [`Flags::REMOTE_READ`] and [`Flags::REMOTE_WRITE`].
    access: Flags,
    state: Lock<State>,
}

struct State {
    open: bool,
    /// The copies that are touching the memory now.
    users: usize,
    counters: Vec<Arc<Counter>>,
}

impl Regions {
    pub fn new(threading: Threading) -> Self {
        let by_key = Lock::new(threading, FxHashMap::default());
        Self { threading, by_key, atomics: Lock::new(threading, ()) }
    }

    /// Opens a region under `key`, or else under a random one.
    pub fn open(
        &self,
        memory: Buffer,
        base: u64,
        access: Flags,
        key: Option<u64>,
    ) -> Result<Arc<Region>, Error> {
        let key = key.unwrap_or_else(transport::random);
        let mut by_key = self.by_key.lock();
        require_reserve()?;
        by_key.fit(1)?;
        let Entry::Vacant(entry) = by_key.entry(key) else { return Err(Error::KeyInUse) };
        let state = Lock::new(self.threading, State { open: true, users: 0, counters: Vec::new() });
        Ok(entry.insert(Arc::new(Region { key, memory, base, access, state })).clone())
    }

    /// Refuses all further access. The memory is free once [`Region::is_idle`].
    pub fn close(&self, region: &Region) {
        self.by_key.lock().remove(&region.key);
        region.state.lock().open = false;
    }

    pub(crate) fn find(&self, key: u64) -> Option<Arc<Region>> {
        self.by_key.lock().get(&key).cloned()
    }

    /// Held for each atomic operation. It is the domain's because regions may overlap.
    pub(crate) fn exclude_atomics(&self) -> Guard<'_, ()> {
        self.atomics.lock()
    }
}

impl Region {
    /// Counts each write to the region on `counter`.
    pub fn bind(&self, counter: Arc<Counter>) {
        self.state.lock().counters.push(counter);
    }

    pub fn is_idle(&self) -> bool {
        self.state.lock().users == 0
    }

    pub(crate) fn is_open(&self) -> bool {
        self.state.lock().open
    }

    /// The bytes that `span` names, if the region holds them all and allows `access`.
    pub(crate) fn admit(&self, span: &Span, access: Flags) -> Result<Buffer, Error> {
        if !self.access.contains(access) {
            return Err(Error::Forbidden);
        }
        let offset = span.address.checked_sub(self.base).ok_or(Error::OutOfRange)?;
        match offset.checked_add(span.len) {
            Some(end) if end <= self.memory.len() as u64 => {
                Ok(self.memory.part(offset as usize, span.len as usize))
            }
            _ => Err(Error::OutOfRange),
        }
    }

    /// Keeps the memory valid until [`leave`](Self::leave). Fails once the region has closed.
    pub(crate) fn enter(&self) -> Result<(), Error> {
        let mut state = self.state.lock();
        state.users += usize::from(state.open);
        if state.open { Ok(()) } else { Err(Error::BadKey) }
    }

    pub(crate) fn leave(&self) {
        self.state.lock().users -= 1;
    }

    pub(crate) fn count_write(&self) {
        self.state.lock().counters.iter().for_each(|counter| counter.count(true));
    }
}
