//! The address vector: a table of names, and nothing else until a peer is first used.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use transport::{Address, Lock, Threading};

use crate::Error;

/// How an application names a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Name {
    Native(Address),
    /// A node and service, at which the peer tells its [`Address`].
    Socket(SocketAddr),
}

pub struct AddressVector {
    table: Lock<Table>,
    /// Changes whenever an index stops meaning what it did, so that contexts can cache routes.
    epoch: AtomicU32,
    /// The top bits of a destination that choose a receive context of a scalable endpoint.
    context_bits: u32,
}

#[derive(Default)]
struct Table {
    names: Vec<Option<Name>>,
    vacant: BinaryHeap<Reverse<usize>>,
    resolved: FxHashMap<SocketAddr, Address>,
    /// The sockets that have resolved to each endpoint id.
    aliases: FxHashMap<u64, SmallVec<[SocketAddr; 1]>>,
    /// Built when the first completion asks for its source.
    indices: Option<FxHashMap<Key, usize>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Endpoint(u64),
    Socket(SocketAddr),
}

impl From<&Name> for Key {
    fn from(name: &Name) -> Self {
        match name {
            Name::Native(address) => Self::Endpoint(address.identity().endpoint),
            Name::Socket(socket) => Self::Socket(*socket),
        }
    }
}

impl AddressVector {
    pub fn new(threading: Threading, context_bits: u32) -> Self {
        let table = Lock::new(threading, Table::default());
        Self { table, epoch: AtomicU32::new(0), context_bits }
    }

    /// Returns the lowest index that is free: MPICH relies on equal orders giving equal values.
    pub fn insert(&self, name: Name) -> Result<u64, Error> {
        let mut table = self.table.lock();
        let index = match table.vacant.pop() {
            Some(Reverse(index)) => index,
            None => {
                table.names.try_reserve(1).map_err(|_| Error::NoMemory)?;
                table.names.push(None);
                table.names.len() - 1
            }
        };
        table.names[index] = Some(name);
        if let Some(indices) = &mut table.indices {
            indices.entry(Key::from(&name)).or_insert(index);
        }
        Ok(index as u64)
    }

    pub fn remove(&self, destination: u64) -> Result<(), Error> {
        let (index, mut table) = (self.split(destination).0, self.table.lock());
        let name = table.names.get_mut(index).and_then(Option::take);
        let name = name.ok_or(Error::UnknownAddress)?;
        table.vacant.push(Reverse(index));
        if let Some(indices) = &mut table.indices
            && indices.get(&Key::from(&name)) == Some(&index)
        {
            indices.remove(&Key::from(&name));
        }
        // Whoever is at that socket when it is inserted again may be somebody else.
        if let Name::Socket(socket) = name
            && let Some(address) = table.resolved.remove(&socket)
        {
            table.aliases.remove(&address.identity().endpoint);
        }
        self.epoch.fetch_add(1, Relaxed);
        Ok(())
    }

    pub fn name(&self, destination: u64) -> Result<Name, Error> {
        let table = self.table.lock();
        table.names.get(self.split(destination).0).copied().flatten().ok_or(Error::UnknownAddress)
    }

    /// The indices in use, in order.
    pub fn indices(&self) -> Vec<u64> {
        (0..).zip(&self.table.lock().names).filter_map(|(i, name)| name.map(|_| i)).collect()
    }

    /// Records that the endpoint at `socket` is `address`.
    pub fn link(&self, socket: SocketAddr, address: Address) {
        let mut table = self.table.lock();
        match table.resolved.insert(socket, address) {
            Some(before) if before == address => return,
            Some(restarted) => {
                table.aliases.remove(&restarted.identity().endpoint);
                self.epoch.fetch_add(1, Relaxed);
            }
            None => {}
        }
        table.aliases.entry(address.identity().endpoint).or_default().push(socket);
    }

    /// The address behind `destination`, or [`Error::Unresolved`] for a socket not yet linked.
    pub fn address(&self, destination: u64) -> Result<Address, Error> {
        match self.name(destination)? {
            Name::Native(address) => Ok(address),
            Name::Socket(at) => {
                self.table.lock().resolved.get(&at).copied().ok_or(Error::Unresolved)
            }
        }
    }

    /// The index under which the application knows an endpoint id.
    pub fn index_of(&self, endpoint: u64) -> Option<u64> {
        let Table { names, aliases, indices, .. } = &mut *self.table.lock();
        let indices = indices.get_or_insert_with(|| {
            // Backwards, so that the first of two equal names is the one that stays.
            let named = names.iter().enumerate().rev();
            named.filter_map(|(index, name)| Some((Key::from(name.as_ref()?), index))).collect()
        });
        let sockets = aliases.get(&endpoint).into_iter().flatten().map(|&at| Key::Socket(at));
        let mut keys = [Key::Endpoint(endpoint)].into_iter().chain(sockets);
        keys.find_map(|key| indices.get(&key)).map(|&index| index as u64)
    }

    /// A destination's index and receive context.
    pub(crate) fn split(&self, destination: u64) -> (usize, u16) {
        let context = destination.checked_shr(64 - self.context_bits).unwrap_or(0);
        ((destination & u64::MAX >> self.context_bits) as usize, context as u16)
    }

    #[inline(always)]
    pub(crate) fn epoch(&self) -> u32 {
        self.epoch.load(Relaxed)
    }
}
