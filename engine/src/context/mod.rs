//! One transport, and all that is under way on it: the unit of locking and progress.

mod absence;
mod access;
mod collectives;
mod connections;
mod datagrams;
mod post;
mod progress;
mod routing;
mod snapshot;
mod timers;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use platform::Lock;
use transport::{Address, Fault, Identity, Path, Peer, RemoteKey, Transport};

use crate::av::AddressVector;
use crate::collective::Collectives;
use crate::eager::Eager;
use crate::error::Error;
use crate::matching::Receives;
use crate::region::Regions;
use crate::request::Request;
use crate::state::{Config, State};
use crate::table::Table;
use crate::{atomic, rendezvous, rma};
pub use absence::Turn;
pub use access::ShortAccess;
use timers::Timers;

pub struct Context<T> {
    transport: T,
    state: State,
    own_receives: Arc<Lock<Receives>>,
    protocols: Protocols,
    collectives: Collectives,
    timers: Timers,
    /// The number of pending eager sends at which the next send polls first.
    poll_mark: usize,
}

#[derive(Default)]
struct Protocols {
    eager: Eager,
    sender: rendezvous::Sender,
    receiver: rendezvous::Receiver,
    initiator: rma::Initiator,
    target: rma::Target,
    direct: rma::DirectAccess,
    grants: rma::Grants,
    atomics: atomic::Initiator,
    /// The operations that have not started, because their peer had no room.
    backlog: Table<Queued>,
}

struct Queued {
    peer: Peer,
    request: Request,
    /// From an earlier attempt, so that the next need not register the buffer again.
    key: Option<RemoteKey>,
}

impl Queued {
    fn fail(self, state: &mut State, error: Error) {
        state.close(self.peer);
        state.release_key(self.peer, self.key);
        state.reporter.finished(self.request.context, self.request.flags, Err(error));
    }
}

impl Protocols {
    /// Ends every operation with `peer`. It allocates nothing.
    fn fail(&mut self, state: &mut State, peer: Peer, error: Error) {
        self.direct.on_lost(state, peer, error);
        self.grants.on_lost(peer);
        if state.peers[peer].entries == 0 {
            return;
        }
        self.eager.on_lost(state, peer, error);
        self.sender.on_lost(state, peer, error);
        self.receiver.on_lost(state, peer, error);
        self.initiator.on_lost(state, peer, error);
        self.target.on_lost(state, peer);
        self.atomics.on_lost(state, peer, error);
        self.backlog.extract(|it| it.peer == peer).for_each(|it| it.fail(state, error));
    }
}

impl<T: Transport> Context<T> {
    pub fn new(
        who: Identity,
        transport: T,
        config: Config,
        regions: Arc<Regions>,
        receives: Arc<Lock<Receives>>,
    ) -> Self {
        let mut address = Address::new(who);
        transport.describe(&mut address);
        address.set_origin();
        Self {
            transport,
            state: State::new(address, config, regions, receives.clone()),
            own_receives: receives,
            protocols: Protocols::default(),
            collectives: Collectives::default(),
            timers: Timers::new(),
            poll_mark: post::SENDS_PER_POLL,
        }
    }

    pub fn address(&self) -> Address {
        self.state.address
    }

    pub fn av(&self) -> &Arc<AddressVector> {
        &self.state.av
    }

    pub fn bind_av(&mut self, av: Arc<AddressVector>) {
        self.state.av = av;
        self.state.routes.forget();
    }

    /// Matches against a queue that other contexts share, as the member with that number, or else
    /// against its own again.
    pub fn share_receives(&mut self, shared: Option<(Arc<Lock<Receives>>, u32)>) {
        (self.state.receives, self.state.member) = shared.unwrap_or((self.own_receives.clone(), 0));
    }

    /// Tells each peer that we contact that `name` is the endpoint at `socket`.
    pub fn announce(&mut self, socket: SocketAddr, name: Address) {
        self.state.routes.alias = Some((socket, name));
    }

    /// Answers for a scalable endpoint whose receive contexts have these addresses.
    pub fn serve_directory(&mut self, contexts: Vec<Address>) {
        self.state.routes.directory = contexts;
    }

    /// Ends direct access to the regions that have closed, or whose accesses are now counted.
    pub fn revoke_grants(&mut self) {
        self.protocols.grants.revoke_withdrawn(&mut self.state, &mut self.transport);
        self.transmit();
    }

    /// Sends what is still queued or awaits its receive, giving up at `deadline`. Nothing more is
    /// reported, and afterwards the application's memory is not touched again.
    pub fn close(&mut self, deadline: Instant) {
        self.state.reporter.unbind();
        // They take no further step, but the transport may use their memory until it has closed.
        let (_abandoned, closed) = (std::mem::take(&mut self.collectives), Fault::Closed.into());
        while !self.state.peers.ready.is_empty()
            || self.protocols.sender.has_unsent_data()
            || self.protocols.initiator.has_unsent_data()
            || self.protocols.direct.has_unsent_data()
        {
            if Instant::now() >= deadline {
                log::warn!(
                    "{} closes with messages that their peers have not taken: if those are only \
                     late, raise FI_RSMLX_CLOSE_TIMEOUT",
                    self.state.address
                );
                break;
            }
            // Their senders may be closing and waiting as we are.
            self.protocols.receiver.refuse_unmatched(&mut self.state, closed);
            if !self.progress() {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        // The transport may be copying to or from a region until it has closed.
        let target = std::mem::take(&mut self.protocols.target);
        for peer in self.state.peers.handles() {
            self.protocols.fail(&mut self.state, peer, closed);
        }
        self.state.deregister_unused(&mut self.transport);
        self.protocols.grants.revoke_all(&mut self.transport);
        self.transport.close(deadline);
        drop(target);
    }

    pub fn has_had_peers(&self) -> bool {
        self.state.peers.get(Peer(0)).is_some()
    }

    /// Reports each statistic by name.
    pub fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let stats = &self.state.stats;
        Path::COUNTERS.into_iter().zip(stats.sent).for_each(|(name, sent)| report(name, sent));
        report("unexpected", stats.unexpected);
        report("peers_lost", stats.peers_lost);
        report("frames_malformed", stats.malformed);
        report("heap_stalls", stats.heap_stalls);
        self.transport.counters(report);
        report("injects_dropped", stats.injects_dropped);
        report("helper_turns", stats.helper_turns);
        report("rma_direct", stats.direct);
        self.state.service.counter().into_iter().for_each(|(name, count)| report(name, count));
        Path::BYTE_COUNTERS.into_iter().zip(stats.bytes).for_each(|(name, len)| report(name, len));
    }
}
