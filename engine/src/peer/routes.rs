//! What a context remembers of the way from an index of the address vector to a peer.

use std::net::SocketAddr;

use rustc_hash::FxHashMap;
use transport::{Address, Fault, Identity, Peer};

use crate::av::AddressVector;
use crate::error::Error;

/// The context number in the address of a scalable endpoint. That context only says where the
/// others are, since one address has no room for them all.
pub const DIRECTORY: u16 = u16::MAX;

/// Past this many, causes are forgotten, and the transport has to find them out again.
const DEPARTED_LIMIT: usize = 1 << 12;

/// Routes for indices below this are in an array. It would otherwise grow with the address vector,
/// however few of its addresses are used.
const DENSE: u64 = 4096;

#[derive(Clone, Copy, Default)]
pub struct Route {
    /// The id that its messages carry, or 0 if that is unknown.
    pub endpoint: u64,
    pub peer: Option<Peer>,
}

#[derive(Default)]
pub struct Routes {
    dense: Vec<Route>,
    /// The indices of `dense` that hold anything, so that forgetting does not visit the rest.
    filled: Vec<usize>,
    /// For higher indices, and for destinations that name a receive context other than the first.
    sparse: FxHashMap<u64, Route>,
    /// The address vector's epoch when these were worked out.
    epoch: u32,
    /// How many have been.
    pub found: u64,
    /// The endpoint that receives from each socket name were last directed at.
    pub socket_sources: FxHashMap<u64, u64>,
    /// Peers that stay lost until the application removes an address or they speak again.
    pub departed: FxHashMap<Identity, Fault>,
    /// The answers of directories; `None` while the question is out.
    pub located: FxHashMap<Identity, Option<Result<Address, Error>>>,
    pub alias: Option<(SocketAddr, Address)>,
    pub directory: Vec<Address>,
}

impl Routes {
    #[inline(always)]
    pub fn cached(&self, av: &AddressVector, destination: u64) -> Option<&Route> {
        self.get(destination).filter(|_| self.epoch == av.epoch())
    }

    /// The same after a [`refresh`](Self::refresh).
    #[inline(always)]
    pub fn get(&self, destination: u64) -> Option<&Route> {
        self.dense.get(destination as usize).or_else(|| self.sparse(destination))
    }

    #[cold]
    fn sparse(&self, destination: u64) -> Option<&Route> {
        self.sparse.get(&destination)
    }

    /// Forgets what the removal of addresses may have outdated.
    pub fn refresh(&mut self, av: &AddressVector) {
        let epoch = av.settled_epoch();
        if std::mem::replace(&mut self.epoch, epoch) != epoch {
            self.forget();
            self.departed = FxHashMap::default();
        }
    }

    pub fn forget(&mut self) {
        self.filled.drain(..).for_each(|index| self.dense[index] = Route::default());
        self.sparse = FxHashMap::default();
    }

    pub fn depart(&mut self, who: Identity, cause: Fault) {
        self.forget();
        if self.departed.len() >= DEPARTED_LIMIT {
            self.departed.clear();
        }
        if self.departed.try_reserve(1).is_ok() {
            self.departed.insert(who, cause);
        }
        if who.context == DIRECTORY {
            self.located.retain(|context, _| context.endpoint != who.endpoint);
        }
    }

    pub fn entry(&mut self, destination: u64) -> Result<&mut Route, Error> {
        if destination >= DENSE {
            self.sparse.try_reserve(1)?;
            return Ok(self.sparse.entry(destination).or_default());
        }
        let index = destination as usize;
        if let Some(missing) = (index + 1).checked_sub(self.dense.len()) {
            self.dense.try_reserve(missing)?;
            self.dense.resize(index + 1, Route::default());
        }
        if let Route { endpoint: 0, peer: None } = self.dense[index] {
            self.filled.try_reserve(1)?;
            self.filled.push(index);
        }
        Ok(&mut self.dense[index])
    }
}
