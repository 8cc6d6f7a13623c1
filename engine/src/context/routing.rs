//! Reaching a peer on first use, the frames that help with that, and losing a peer.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use transport::{Address, Fault, Identity, Notify, Peer, Transport};
use zerocopy::IntoBytes;

use super::Context;
use crate::av::Name;
use crate::error::Error;
use crate::flags::{Flags, Space};
use crate::peer::{Body, DIRECTORY};
use crate::state::{Service, State};
use crate::wire::{Frame, first_word, kind};

/// A sender that never polls has the transport polled for it after this many new routes, so that
/// the peers that have gone are let go.
const ROUTES_PER_POLL: u64 = 64;

#[cold]
pub fn on_frame(state: &mut State, from: Peer, mut frame: Frame) -> Result<(), Error> {
    let number = frame.id as u16;
    match frame.kind {
        kind::ALIAS => {
            let ip =
                Ipv6Addr::from_bits(u128::from(frame.word()?) | u128::from(frame.word()?) << 64);
            let address = Address::parse(frame.body)?;
            match number {
                0 => state.av.introduce(address),
                port => state.av.bind_socket(SocketAddr::new(ip.to_canonical(), port), address),
            }
        }
        kind::LOCATE => {
            state.require_heap()?;
            let address = state.routes.directory.get(usize::from(number)).copied();
            let body = Body::from_slice(address.as_slice().as_bytes());
            state.peers.reply(from, first_word(kind::LOCATED, 0, number.into()), body)
        }
        kind::LOCATED => {
            let who = Identity { context: number, ..state.peers[from].who };
            let answer = Address::parse(frame.body).or(Err(Error::UnknownAddress));
            state.routes.located.entry(who).and_modify(|asked| *asked = Some(answer));
            Ok(())
        }
        _ => Err(Error::MALFORMED),
    }
}

/// Follows the end of the peer's operations, before which `failures` had been reported.
pub fn on_lost(state: &mut State, peer: Peer, cause: Fault, failures: u64) {
    let lost = state.peers.retire(peer);
    if cause != Fault::Closed {
        state.stats.peers_lost += 1;
        log_loss(state, lost.who, cause);
    }
    state.routes.depart(lost.who, cause);
    state.av.retire(lost.who.endpoint);
    state.fail_receives_from(lost.who.endpoint, cause);
    // A launcher sees a process end, but not a path. If injects were all that was lost, an MPI
    // that waits in a receive from any source would hear nothing.
    let lives = !matches!(cause, Fault::Closed | Fault::Died | Fault::Gone);
    if lives
        && matches!(state.service, Service::Reliable)
        && lost.is_addressed
        && state.reporter.failures == failures
        && state.reserve_transmit().is_ok()
    {
        state.reporter.finished(0, Flags::SEND, Err(cause.into()));
    }
}

fn log_loss(State { address, av, service, .. }: &State, who: Identity, cause: Fault) {
    let ours = address.describe();
    match av.index_of(who.endpoint).and_then(|index| av.address(index).ok()) {
        Some(theirs) => {
            log::error!("{ours} lost {}: {}", theirs.describe(), address.explain(&theirs, cause))
        }
        None if !matches!(service, Service::Reliable) => log::warn!("{ours} lost {who}: {cause}"),
        None => log::error!("{ours} lost {who}, which is not in its address vector: {cause}"),
    }
}

impl<T: Transport> Context<T> {
    /// The endpoint id that messages from `source` carry. It connects to nothing.
    #[inline(always)]
    pub(super) fn endpoint_of(&mut self, source: u64) -> Result<u64, Error> {
        match self.state.routes.cached(&self.state.av, source) {
            Some(route) if route.endpoint != 0 => Ok(route.endpoint),
            _ => self.look_up_endpoint(source),
        }
    }

    #[cold]
    fn look_up_endpoint(&mut self, source: u64) -> Result<u64, Error> {
        let State { routes, av, .. } = &mut self.state;
        routes.refresh(av);
        routes.socket_sources.try_reserve(1)?;
        let endpoint = av.address(source)?.identity().endpoint;
        routes.entry(source)?.endpoint = endpoint;
        if let Name::Socket(_) = av.name(source)?
            && let Some(before) = routes.socket_sources.insert(source, endpoint)
            && before != endpoint
        {
            self.redirect_receives(before);
        }
        Ok(endpoint)
    }

    /// A server has restarted, and what was posted for its socket is for its successor.
    fn redirect_receives(&mut self, from: u64) {
        let mut receives = Vec::new();
        while receives.try_reserve(1).is_ok()
            && let Some(withdrawn) = self.state.receives.lock().withdraw_from(from, Space::Untagged)
        {
            receives.push(withdrawn);
        }
        for (pattern, mut receive) in receives {
            if let Err(error) = self.receive(pattern.tag, pattern.ignore, &mut receive) {
                _ = self.report_failure_on(None, receive.context, receive.flags, error);
            }
        }
    }

    /// The application is about to remove `destination`: lets go of the peer if it has gone.
    pub fn release_address(&mut self, destination: u64) {
        self.state.routes.socket_sources.remove(&destination);
        let address = self.state.av.address(destination).ok();
        if let Some(peer) = address.and_then(|address| self.state.peers.find(address.identity())) {
            self.transport.watch(peer);
            self.poll_transport();
        }
    }

    #[inline(always)]
    pub(super) fn route(&mut self, destination: u64) -> Result<Peer, Error> {
        let known =
            self.state.routes.cached(&self.state.av, destination).and_then(|route| route.peer);
        known.map_or_else(|| self.find_route(destination), Ok)
    }

    #[cold]
    fn find_route(&mut self, destination: u64) -> Result<Peer, Error> {
        let routes = &mut self.state.routes;
        routes.refresh(&self.state.av);
        if let Some(peer) = routes.get(destination).and_then(|route| route.peer) {
            return Ok(peer);
        }
        routes.found += 1;
        if routes.found.is_multiple_of(ROUTES_PER_POLL) {
            self.poll_transport();
        }
        let (_, context) = self.state.av.split(destination);
        let mut address = self.state.av.address(destination)?;
        if address.identity().context == DIRECTORY {
            address = self.ask_directory(&address, context)?;
        } else if context != 0 {
            return Err(Error::UnknownAddress);
        }
        let peer = self.connect(&address)?;
        self.state.peers[peer].is_addressed = true;
        self.send_alias(peer)?;
        self.state.routes.entry(destination)?.peer = Some(peer);
        Ok(peer)
    }

    fn send_alias(&mut self, peer: Peer) -> Result<(), Error> {
        let Some((socket, name)) =
            self.state.routes.alias.filter(|_| !self.state.peers[peer].aliased)
        else {
            return Ok(());
        };
        let ip = match socket.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        let first = first_word(kind::ALIAS, 0, socket.port().into());
        let head = [first, (ip as u64).into(), ((ip >> 64) as u64).into()];
        self.transport.send(peer, &head[..], name.as_bytes(), Notify::No)?;
        self.state.peers[peer].aliased = true;
        Ok(())
    }

    pub(super) fn connect(&mut self, address: &Address) -> Result<Peer, Error> {
        let who = address.identity();
        if let Some(&cause) = self.state.routes.departed.get(&who) {
            return Err(cause.into());
        }
        self.state.require_heap()?;
        let peer = self.transport.connect(address).map_err(|cause| {
            let ours = &self.state.address;
            let cause = ours.diagnose(address, cause);
            if cause != Fault::Closed {
                let why = ours.explain(address, cause);
                log::error!("{} cannot reach {}: {why}", ours.describe(), address.describe());
            }
            self.state.routes.depart(who, cause);
            cause
        })?;
        self.state.peers.introduce(peer, who).map(|()| peer)
    }

    /// Finds out whether the directory that `destination` waits for still lives.
    pub fn watch_directory(&mut self, destination: u64) {
        if let Ok(peer) =
            self.state.av.address(destination).and_then(|address| self.connect(&address))
        {
            self.transport.watch(peer);
        }
    }

    fn ask_directory(&mut self, directory: &Address, context: u16) -> Result<Address, Error> {
        let wanted = Identity { context, ..directory.identity() };
        if let Some(&Some(answer)) = self.state.routes.located.get(&wanted) {
            return answer;
        }
        let peer = self.connect(directory)?;
        if !self.state.routes.located.contains_key(&wanted) {
            self.state.routes.located.try_reserve(1)?;
            self.transport.send(
                peer,
                &first_word(kind::LOCATE, 0, context.into()),
                &[],
                Notify::No,
            )?;
            self.state.routes.located.insert(wanted, None);
        }
        Err(Error::Unresolved)
    }
}
