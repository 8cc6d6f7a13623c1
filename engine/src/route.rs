//! From an index of the address vector to a peer of the transport, worked out on first use.

use std::net::SocketAddr;

use rustc_hash::FxHashMap;
use transport::{Address, Fault, Identity, Notify, Peer, Transport};
use zerocopy::IntoBytes;

use crate::context::Core;
use crate::flags::Space;
use crate::room::Container;
use crate::wire::Frame;
use crate::{Context, Error, Name, Pattern};

/// The context number in the address of a scalable endpoint. That context only says where the
/// others are, since one address has no room for them all.
pub const DIRECTORY: u16 = u16::MAX;

/// Past this many, causes are forgotten, and the transport has to find them out again.
const DEPARTED_LIMIT: usize = 1 << 12;

/// A sender that never polls has the transport polled for it after this many new routes, so that
/// the peers that have gone are let go.
const ROUTES_PER_POLL: u64 = 64;

#[derive(Clone, Copy, Default)]
struct Route {
    /// 0 if unknown.
    endpoint: u64,
    peer: Option<Peer>,
}

#[derive(Default)]
pub(crate) struct Routes {
    by_index: Vec<Route>,
    /// The indices of `by_index` that hold anything, so that forgetting does not visit the rest.
    filled: Vec<usize>,
    /// The endpoint that receives from each socket name were last directed at.
    socket_sources: FxHashMap<u64, u64>,
    /// How many routes have been worked out.
    found: u64,
    /// For destinations that name a receive context other than the first.
    scalable: FxHashMap<u64, Peer>,
    /// The address vector's epoch when these were worked out.
    epoch: u32,
    /// Peers that stay lost until the application removes an address or they speak again.
    departed: FxHashMap<Identity, Fault>,
    /// The answers of directories; `None` while the question is out.
    located: FxHashMap<Identity, Option<Result<Address, Error>>>,
    pub alias: Option<(SocketAddr, Address)>,
    pub directory: Vec<Address>,
}

impl Routes {
    pub fn forget(&mut self) {
        self.filled.drain(..).for_each(|index| self.by_index[index] = Route::default());
        self.scalable = FxHashMap::default();
    }

    pub fn depart(&mut self, who: Identity, cause: Fault) {
        self.forget();
        if self.departed.len() >= DEPARTED_LIMIT {
            self.departed.clear();
        }
        self.departed.insert(who, cause);
        if who.context == DIRECTORY {
            self.located.retain(|context, _| context.endpoint != who.endpoint);
        }
    }

    pub fn welcome(&mut self, who: Identity) {
        self.departed.remove(&who);
    }

    pub fn cause_of_loss(&self, who: Identity) -> Option<Fault> {
        self.departed.get(&who).copied()
    }

    pub fn locate(&mut self, who: Identity, answer: &[u8]) {
        if let Some(asked) = self.located.get_mut(&who) {
            *asked = Some(Address::parse(answer).map_err(|_| Error::UnknownAddress));
        }
    }

    fn entry(&mut self, index: usize) -> Result<&mut Route, Error> {
        if let Some(missing) = (index + 1).checked_sub(self.by_index.len()) {
            self.by_index.fit(missing)?;
            self.by_index.resize(index + 1, Route::default());
        }
        if let Route { endpoint: 0, peer: None } = self.by_index[index] {
            self.filled.fit(1)?;
            self.filled.push(index);
        }
        Ok(&mut self.by_index[index])
    }
}

impl Core {
    #[inline(always)]
    fn cached_route(&self, destination: u64) -> Option<&Route> {
        self.routes
            .by_index
            .get(destination as usize)
            .filter(|_| self.routes.epoch == self.av.epoch())
    }

    fn refresh_routes(&mut self) {
        let epoch = self.av.settled_epoch();
        if std::mem::replace(&mut self.routes.epoch, epoch) != epoch {
            self.routes.forget();
            self.routes.departed = FxHashMap::default();
        }
    }

    /// The endpoint id that messages from `source` carry, if it has been worked out, or else 0.
    #[inline(always)]
    pub fn known_endpoint(&self, source: u64) -> u64 {
        self.cached_route(source).map_or(0, |route| route.endpoint)
    }

    #[inline(always)]
    pub fn known_peer(&self, destination: u64) -> Option<Peer> {
        self.cached_route(destination)?.peer
    }
}

impl<T: Transport> Context<T> {
    /// The endpoint id that messages from `source` carry. It connects to nothing.
    #[inline(always)]
    pub(crate) fn endpoint_of(&mut self, source: u64) -> Result<u64, Error> {
        match self.core.known_endpoint(source) {
            0 => self.look_up_endpoint(source),
            endpoint => Ok(endpoint),
        }
    }

    #[cold]
    fn look_up_endpoint(&mut self, source: u64) -> Result<u64, Error> {
        let core = &mut self.core;
        core.refresh_routes();
        let endpoint = core.av.address(source)?.identity().endpoint;
        core.routes.entry(core.av.split(source).0)?.endpoint = endpoint;
        if let Name::Socket(_) = core.av.name(source)?
            && let Some(before) = core.routes.socket_sources.insert(source, endpoint)
            && before != endpoint
        {
            self.redirect_receives(before, endpoint);
        }
        Ok(endpoint)
    }

    /// A server has restarted, and what was posted for its socket is for its successor.
    fn redirect_receives(&mut self, from: u64, to: u64) {
        loop {
            let withdrawn = self.core.receives.lock().withdraw_from(from, Space::Untagged);
            let Some((pattern, receive)) = withdrawn else { return };
            let (context, flags) = (receive.context, receive.flags);
            if let Err(error) = self.post(Pattern { source: to, ..pattern }, receive) {
                self.core.reporter.finished(context, flags, Err(error));
            }
        }
    }

    /// The application is about to remove `destination`: lets go of the peer if it has gone.
    pub fn release_address(&mut self, destination: u64) {
        self.core.routes.socket_sources.remove(&destination);
        let address = self.core.av.address(destination).ok();
        if let Some(peer) = address.and_then(|address| self.core.links.find(address.identity())) {
            self.transport.watch(peer);
            _ = self.require_room().map(|()| self.poll_transport());
        }
    }

    #[inline(always)]
    pub(crate) fn route(&mut self, destination: u64) -> Result<Peer, Error> {
        self.core.known_peer(destination).map_or_else(|| self.find_route(destination), Ok)
    }

    #[cold]
    fn find_route(&mut self, destination: u64) -> Result<Peer, Error> {
        self.core.refresh_routes();
        if let Some(&Route { peer: Some(peer), .. }) =
            self.core.routes.by_index.get(destination as usize)
        {
            return Ok(peer);
        }
        if let Some(&peer) = self.core.routes.scalable.get(&destination) {
            return Ok(peer);
        }
        self.core.routes.found += 1;
        if self.core.routes.found.is_multiple_of(ROUTES_PER_POLL) {
            self.poll_transport();
        }
        let (index, context) = self.core.av.split(destination);
        let mut address = self.core.av.address(destination)?;
        if address.identity().context == DIRECTORY {
            address = self.ask_directory(&address, context)?;
        } else if context != 0 {
            return Err(Error::UnknownAddress);
        }
        let peer = self.connect(&address)?;
        self.core.links[peer].is_addressed = true;
        if let Some((socket, name)) = self.core.routes.alias
            && !self.core.links[peer].aliased
        {
            self.emit(peer, &Frame::Alias(socket), name.as_bytes(), Notify::No)?;
            self.core.links[peer].aliased = true;
        }
        match context {
            0 => self.core.routes.entry(index)?.peer = Some(peer),
            _ => _ = self.core.routes.scalable.insert(destination, peer),
        }
        Ok(peer)
    }

    pub(crate) fn connect(&mut self, address: &Address) -> Result<Peer, Fault> {
        let who = address.identity();
        if let Some(cause) = self.core.routes.cause_of_loss(who) {
            return Err(cause);
        }
        let peer = self.transport.connect(address).map_err(|cause| {
            let ours = &self.core.address;
            let cause = ours.diagnose(address, cause);
            if cause != Fault::Closed {
                let why = ours.explain(address, cause);
                log::error!("{} cannot reach {}: {why}", ours.describe(), address.describe());
            }
            self.core.routes.depart(who, cause);
            cause
        })?;
        self.core.links.introduce(peer, who);
        Ok(peer)
    }

    /// Finds out whether the directory that `destination` waits for still lives.
    pub fn watch_directory(&mut self, destination: u64) {
        if let Ok(Ok(peer)) =
            self.core.av.address(destination).map(|address| self.connect(&address))
        {
            self.transport.watch(peer);
        }
    }

    fn ask_directory(&mut self, directory: &Address, context: u16) -> Result<Address, Error> {
        let wanted = Identity { context, ..directory.identity() };
        if let Some(&Some(answer)) = self.core.routes.located.get(&wanted) {
            return answer;
        }
        let peer = self.connect(directory)?;
        if !self.core.routes.located.contains_key(&wanted) {
            self.emit(peer, &Frame::Locate(context), &[], Notify::No)?;
            self.core.routes.located.insert(wanted, None);
        }
        Err(Error::Unresolved)
    }
}
