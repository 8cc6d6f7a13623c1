//! The address vector: a table of names, and nothing else until a peer is first used.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use transport::{Address, Guard, Lock, Threading};

use crate::Error;
use crate::room::Container;

/// How an application names a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Name {
    Native(Address),
    /// A node and service, at which the peer tells its [`Address`].
    Socket(SocketAddr),
}

/// Names that are kept where other processes read and change them too.
pub trait SharedNames: Send + Sync {
    /// Returns the lowest index that was free.
    fn insert(&self, name: Name) -> Result<usize, Error>;
    fn remove(&self, index: usize) -> Result<(), Error>;
    fn get(&self, index: usize) -> Option<Name>;
    /// No index from this on is in use.
    fn extent(&self) -> usize;
    /// Counts of insertions and of removals, by anybody.
    fn changes(&self) -> [u32; 2];
}

/// Set in the epoch of a shared vector and in none that a context remembers. So every use of such
/// a vector asks whether it has changed, and no other vector pays for that.
const SHARED: u32 = 1 << 31;

pub struct AddressVector {
    /// Stands in for `Table::names`.
    shared: Option<Box<dyn SharedNames>>,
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
    indices: Option<Indices>,
    /// The changes to shared names that the rest of this allows for.
    changes: [u32; 2],
}

/// For each name, one of the indices that hold it, and how many do.
type Indices = FxHashMap<Key, (usize, usize)>;

/// `None` if there is no memory for it.
fn enter(mut indices: Indices, name: &Name, index: usize) -> Option<Indices> {
    indices.fit(1).ok()?;
    indices.entry(name.into()).or_insert((index, 0)).1 += 1;
    Some(indices)
}

impl Table {
    fn unlink(&mut self, socket: SocketAddr) -> Option<()> {
        let endpoint = self.resolved.remove(&socket)?.identity().endpoint;
        let sockets = self.aliases.get_mut(&endpoint)?;
        sockets.retain(|other| *other != socket);
        if sockets.is_empty() {
            self.aliases.remove(&endpoint);
        }
        Some(())
    }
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
        Self { shared: None, table, epoch: AtomicU32::new(0), context_bits }
    }

    pub fn shared(threading: Threading, context_bits: u32, names: Box<dyn SharedNames>) -> Self {
        Self { shared: Some(names), epoch: SHARED.into(), ..Self::new(threading, context_bits) }
    }

    /// Returns the lowest index that is free: MPICH relies on equal orders giving equal values.
    pub fn insert(&self, name: Name) -> Result<u64, Error> {
        if let Some(shared) = &self.shared {
            return shared.insert(name).map(|index| index as u64);
        }
        let mut table = self.table.lock();
        let index = match table.vacant.pop() {
            Some(Reverse(index)) => index,
            None => {
                table.names.fit(1)?;
                table.names.push(None);
                table.names.len() - 1
            }
        };
        table.names[index] = Some(name);
        table.indices = table.indices.take().and_then(|indices| enter(indices, &name, index));
        Ok(index as u64)
    }

    pub fn remove(&self, destination: u64) -> Result<(), Error> {
        if let Some(shared) = &self.shared {
            return shared.remove(self.split(destination).0);
        }
        let (index, mut table) = (self.split(destination).0, self.table.lock());
        table.vacant.fit(1)?;
        let name = table.names.get_mut(index).and_then(Option::take);
        let name = name.ok_or(Error::UnknownAddress)?;
        table.vacant.push(Reverse(index));
        let key = Key::from(&name);
        if let Some((_, count @ 2..)) = table.indices.as_mut().and_then(|all| all.remove(&key)) {
            let twin = self.search(&table, key).map(|twin| (key, (twin, count - 1)));
            table.indices.iter_mut().for_each(|all| all.extend(twin));
        }
        // Whoever is at that socket when it is inserted again may be somebody else.
        if let Name::Socket(socket) = name {
            table.unlink(socket);
        }
        self.epoch.fetch_add(1, Relaxed);
        Ok(())
    }

    pub fn name(&self, destination: u64) -> Result<Name, Error> {
        self.name_in(&self.table(), self.split(destination).0).ok_or(Error::UnknownAddress)
    }

    /// The table, without what has gone stale through changes to shared names.
    fn table(&self) -> Guard<'_, Table> {
        let mut table = self.table.lock();
        let changes = self.shared.as_ref().map_or(table.changes, |shared| shared.changes());
        let before = std::mem::replace(&mut table.changes, changes);
        if before != changes {
            table.indices = None;
        }
        if before[1] != changes[1] {
            table.resolved.clear();
            table.aliases.clear();
            self.epoch.fetch_add(1, Relaxed);
        }
        table
    }

    fn name_in(&self, table: &Table, index: usize) -> Option<Name> {
        self.shared.as_ref().map_or_else(|| *table.names.get(index)?, |shared| shared.get(index))
    }

    fn names(&self, table: &Table) -> impl Iterator<Item = (usize, Name)> {
        let extent = self.shared.as_ref().map_or(table.names.len(), |shared| shared.extent());
        (0..extent).filter_map(|index| Some((index, self.name_in(table, index)?)))
    }

    fn search(&self, table: &Table, key: Key) -> Option<usize> {
        self.names(table).find(|(_, name)| key == name.into()).map(|(index, _)| index)
    }

    /// The indices in use, in order.
    pub fn indices(&self) -> Vec<u64> {
        self.names(&self.table()).map(|(index, _)| index as u64).collect()
    }

    /// Records that the endpoint at `socket` is `address`.
    pub fn link(&self, socket: SocketAddr, address: Address) {
        let mut table = self.table();
        if table.resolved.get(&socket) == Some(&address) {
            return;
        }
        if table.unlink(socket).is_some() {
            self.epoch.fetch_add(1, Relaxed);
        }
        table.resolved.insert(socket, address);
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
        let table = &mut *self.table();
        if table.indices.is_none() {
            let enter = |indices, (index, name)| enter(indices, &name, index);
            let indices = self.names(table).try_fold(Indices::default(), enter);
            table.indices = indices;
        }
        let sockets = table.aliases.get(&endpoint).into_iter().flatten().map(|&at| Key::Socket(at));
        let mut keys = [Key::Endpoint(endpoint)].into_iter().chain(sockets);
        let index = keys.find_map(|key| match &table.indices {
            Some(indices) => indices.get(&key).map(|&(index, _)| index),
            None => self.search(table, key),
        });
        index.map(|index| index as u64)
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

    /// The epoch to remember, which allows for what other processes have removed.
    pub(crate) fn settled_epoch(&self) -> u32 {
        if self.shared.is_some() {
            drop(self.table());
        }
        self.epoch() & !SHARED
    }
}
