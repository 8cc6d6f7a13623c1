//! A context that carries connections: opening and ending them, and their operations and frames.

use std::sync::Arc;

use platform::{Destination, Lock, Source};
use transport::{Address, Fault, Flow, Peer, Transport};

use super::{Context, Protocols, Queued};
use crate::completion::{CqRead, Reporter, wake};
use crate::connection::{self, stage_with};
use crate::eager::{self, fits_a_frame};
use crate::error::Error;
use crate::flags::{Flags, Space};
use crate::iov::Destinations;
use crate::matching::{ANY_SOURCE, Fate, Pattern, Receive, Receives};
use crate::request::Request;
use crate::state::{Config, Connection, ConnectionId, Observer, Operation, Service, Stage, State};
use crate::wire::{Envelope, Frame, HAS_DATA, kind};

/// The fast path of receiving, as [`eager::try_deliver`] is for other contexts. It takes untagged
/// messages too, which are what most programs send on a connection.
#[inline(always)]
pub fn try_deliver(state: &mut State, read: &mut CqRead, from: Peer, bytes: &[u8]) -> Option<Flow> {
    state.service.connections()?;
    let frame = Frame::new(bytes).ok()?;
    let is_in = |space| (frame.kind, frame.flags & !HAS_DATA) == (kind::EAGER, space as u8);
    if is_in(Space::Tagged) {
        return deliver(state, read, Flags::TAGGED, from, bytes);
    }
    is_in(Space::Untagged).then(|| deliver(state, read, Flags::MESSAGE, from, bytes))?
}

#[inline(always)]
fn deliver(
    state: &mut State,
    read: &mut CqRead,
    class: Flags,
    from: Peer,
    bytes: &[u8],
) -> Option<Flow> {
    let source = state.peers[from].source;
    let connection = state.service.connection(ConnectionId::of_source(source)).ok()?;
    (connection.stage == Stage::Established && connection.remote?.0 == from).then_some(())?;
    let needed = state.reporter.connections[connection.id.index()].direct(read)?;
    let mut receives = connection.receives.lock();
    let is_full = read.push(eager::deliver(&mut receives, class, source, bytes, needed)?);
    Some(if is_full || !receives.has_posted(Space::of(class)) {
        Flow::Stop
    } else {
        Flow::Continue
    })
}

impl Protocols {
    /// Takes the frames that are about connections. False for one that is its protocol's.
    #[inline(always)]
    pub(super) fn screen_for_connections(
        &mut self,
        state: &mut State,
        from: Peer,
        frame: Frame,
    ) -> Result<bool, Error> {
        match frame.kind {
            kind::EAGER | kind::RTS | kind::WRITE | kind::READ | kind::ATOMIC => {
                return connection::admits(state, from, &frame).map(|admitted| !admitted);
            }
            kind::ACCEPT => connection::on_accept(state, from, frame)?,
            kind::READY | kind::SELECT => connection::on_ready_or_select(state, from, frame)?,
            kind::SHUTDOWN => self.on_shutdown(state, from, ConnectionId(frame.id))?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Each end sends one SHUTDOWN, so the end that began hears of it too.
    #[cold]
    fn on_shutdown(
        &mut self,
        state: &mut State,
        from: Peer,
        id: ConnectionId,
    ) -> Result<(), Error> {
        if stage_with(state, id, from).is_some() {
            state.require_heap()?;
            self.end_connection(state, id, Error::Canceled)?;
            report_end(state, id, Fault::Closed);
        }
        Ok(())
    }

    /// Follows [`fail`](Self::fail).
    #[cold]
    pub(super) fn lose_connections(&mut self, state: &mut State, peer: Peer, cause: Fault) {
        let all = state.service.connections().filter(|all| all.peers.contains_key(&peer));
        for index in 0..all.map_or(0, |all| all.table.bound()) {
            let id = state.service.connection_of(Flags::on_connection(index)).map(|it| it.id);
            if let Some(id) = id.filter(|&id| stage_with(state, id, peer).is_some()) {
                // In this order there is no SHUTDOWN to send, and so nothing that could fail.
                _ = connection::advance(state, id, Stage::Ended);
                _ = self.end_connection(state, id, cause.into());
                report_end(state, id, cause);
            }
        }
    }

    /// Fails what has not begun to move, and tells the other end. Its answers end the rest.
    fn end_connection(
        &mut self,
        state: &mut State,
        id: ConnectionId,
        error: Error,
    ) -> Result<(), Error> {
        let Connection { stage, remote, .. } = *state.service.connection(id)?;
        if let Some(remote) = remote.filter(|_| stage != Stage::Ended) {
            connection::send_shutdown(state, remote)?;
        }
        connection::advance(state, id, Stage::Ended)?;
        connection::fail_receives(state, id, error);
        self.receiver.refuse_from(state, id.source());
        if state.reporter.of(id.mark()).open != 0 {
            let is_ours = |it: &mut Queued| it.request.flags.connection() == Some(id.index());
            self.backlog.extract(is_ours).for_each(|it| it.fail(state, error));
        }
        Ok(())
    }
}

fn report_end(state: &mut State, id: ConnectionId, cause: Fault) {
    if connection::detach(state, id) {
        state.service.connection(id).into_iter().for_each(|it| it.observer.on_ended(cause.into()));
    }
}

impl<T: Transport> Context<T> {
    /// Makes an end that is not connected yet. From the first call on, the context carries nothing
    /// but connections, and it keeps the strictest order that any of them has asked for.
    pub fn open_connection(
        &mut self,
        config: Config,
        receives: Arc<Lock<Receives>>,
        observer: Arc<dyn Observer>,
    ) -> Result<ConnectionId, Error> {
        let State { service, reporter, config: ours, .. } = &mut self.state;
        if service.connections().is_none() {
            *service = Service::Connections(Box::default());
        }
        let table = &mut service.connections().ok_or(Error::Invalid)?.table;
        let id = ConnectionId(table.reserve()?);
        if id.mark().connection() != Some(id.index()) {
            return Err(Error::NoMemory);
        }
        reporter.connections.try_reserve(1)?;
        reporter.connections.resize_with(table.bound(), Reporter::default);
        let (stage, remote, is_sharing) = (Stage::Unconnected, None, false);
        table.insert(Connection { id, stage, remote, receives, is_sharing, observer });
        (ours.ordered, ours.backlog) =
            (ours.ordered | config.ordered, ours.backlog.max(config.backlog));
        Ok(id)
    }

    /// The reporter of a connection, or else the context's own.
    pub fn reporter_of(&mut self, id: Option<ConnectionId>) -> &mut Reporter {
        self.state.reporter.of(id.map_or(Flags::empty(), ConnectionId::mark))
    }

    /// The same for the receive queues.
    pub fn receives_of(&mut self, id: Option<ConnectionId>) -> &Arc<Lock<Receives>> {
        let connection = id.and_then(|id| self.state.service.connection(id).ok());
        connection.map_or(&self.state.receives, |it| &it.receives)
    }

    /// Has a connection match against queues that others use too.
    pub fn share_receives_on(&mut self, id: ConnectionId, receives: Arc<Lock<Receives>>) {
        if let Ok(connection) = self.state.service.connection(id) {
            (connection.receives, connection.is_sharing) = (receives, true);
        }
    }

    /// A connection counts remote accesses, so none may go past the context any more.
    pub fn stop_granting(&mut self) {
        self.state.service.connections().into_iter().for_each(|all| all.counts_accesses = true);
        self.revoke_grants();
    }

    /// Connects to the end that the context at `address` calls `theirs`, which has asked for it.
    pub fn accept(
        &mut self,
        id: ConnectionId,
        (address, theirs): (&Address, ConnectionId),
        data: &[u8],
    ) -> Result<(), Error> {
        // Its request shows that it is back.
        self.state.routes.departed.remove(&address.identity());
        let peer = self.connect(address)?;
        connection::accept(&mut self.state, id, (peer, theirs), data)?;
        wake(&mut self.state.sleeper);
        self.transmit();
        Ok(())
    }

    /// Operations that have begun to move go on until [`is_quiet`](Self::is_quiet).
    pub fn shut_down(&mut self, id: ConnectionId) -> Result<(), Error> {
        self.protocols.end_connection(&mut self.state, id, Error::Canceled)?;
        wake(&mut self.state.sleeper);
        self.transmit();
        Ok(())
    }

    /// Whether a connection has no operation under way.
    pub fn is_quiet(&mut self, id: ConnectionId) -> bool {
        self.state.reporter.of(id.mark()).open == 0
    }

    /// Forgets a connection that has shut down and is quiet, and its unexpected messages.
    pub fn remove_connection(&mut self, id: ConnectionId) {
        connection::detach(&mut self.state, id);
        let all = self.state.service.connections();
        if let Some(connection) = all.and_then(|all| all.table.remove(id.0)) {
            connection.receives.lock().forget_from(id.source());
            *self.state.reporter.of(id.mark()) = Reporter::default();
        }
    }

    /// The end of a peer is an event of its connections, so they are watched even while idle.
    pub(super) fn watch_connections(&mut self) {
        let peers = self.state.service.connections().into_iter().flat_map(|all| all.peers.keys());
        peers.for_each(|&peer| self.transport.watch(peer));
    }

    /// [`try_send`](Self::try_send) on a connection.
    #[inline(always)]
    pub fn try_send_on(
        &mut self,
        id: ConnectionId,
        body: Source,
        (tag, data): (u64, u64),
        mut flags: Flags,
        context: usize,
    ) -> bool {
        let Self { state, transport, protocols: Protocols { eager, .. }, .. } = self;
        let Ok(&mut Connection { stage: Stage::Established, remote: Some(remote), .. }) =
            state.service.connection(id)
        else {
            return false;
        };
        let peer = remote.0;
        if flags.contains(Flags::MATCH_COMPLETE)
            || !(flags.contains(Flags::SILENT) || eager.pending.len() < self.poll_mark)
            || !state.peers[peer].is_clear(flags)
            || !fits_a_frame(state, transport, peer, body.len(), flags)
            || connection::select(state, transport, remote).is_err()
        {
            return false;
        }
        let own = &mut state.reporter.connections[id.index()];
        if own.hears_of_send(flags) {
            let Ok(()) = own.reserve_own() else { return false };
            own.open += 1;
            flags |= id.mark();
        }
        let (op, envelope) = (Operation { peer, context, flags }, Envelope::new(flags, tag, data));
        let is_sent = eager.send(state, transport, op, envelope, body.bytes()).is_ok();
        if !is_sent && flags.contains(Flags::CONNECTED) {
            state.reporter.of(flags).open -= 1;
        }
        is_sent
    }

    /// [`submit`](Self::submit) on a connection.
    pub fn submit_on(&mut self, id: ConnectionId, request: &mut Request) -> Result<(), Error> {
        self.state.service.connection(id)?;
        let (plain, own) = (request.flags, self.state.reporter.of(id.mark()));
        own.reserve_own()?;
        own.open += 1;
        request.flags |= id.mark();
        self.submit(request).inspect_err(|_| {
            self.state.reporter.of(id.mark()).open -= 1;
            request.flags = plain;
        })
    }

    /// The peer for an operation on a connection.
    pub(super) fn route_on(&mut self, flags: Flags) -> Result<Peer, Error> {
        let connection = self.state.service.connection_of(flags);
        let remote =
            connection.filter(|it| it.stage == Stage::Established).and_then(|it| it.remote);
        remote.map(|(peer, _)| peer).ok_or(Error::NotConnected)
    }

    /// [`try_receive`](Self::try_receive) on a connection.
    #[inline(always)]
    pub fn try_receive_on(
        &mut self,
        id: ConnectionId,
        buffer: Destination<'static>,
        (tag, ignore): (u64, u64),
        flags: Flags,
        context: usize,
    ) -> bool {
        let connection = self.state.service.connection(id).ok();
        let connection = connection.filter(|it| it.stage != Stage::Ended && !it.is_sharing);
        let receives = connection.and_then(|it| it.receives.try_lock());
        let Some(mut receives) = receives.filter(|it| it.is_clear()) else { return false };
        let receive = Receive::new(ANY_SOURCE, Destinations::One(buffer), flags, context);
        receives.push_tagged(Pattern { source: 0, tag, ignore }, receive);
        true
    }

    /// [`receive`](Self::receive) on a connection, or if `is_shared`, on the queues that it shares.
    /// Once it has ended, the messages that came before can still be received.
    pub fn receive_on(
        &mut self,
        (id, is_shared): (ConnectionId, bool),
        (tag, ignore): (u64, u64),
        receive: &mut Receive,
    ) -> Result<(), Error> {
        loop {
            let connection = self.state.service.connection(id)?;
            if connection.is_sharing != is_shared {
                return Err(Error::Invalid);
            }
            self.state.reporter.of(id.mark()).reserve_own()?;
            let outcome = connection.receives.lock().post(0, tag, ignore, receive)?;
            let Some(mut outcome) = outcome else {
                if connection.stage == Stage::Ended {
                    connection::fail_receives(&mut self.state, id, Error::Canceled);
                }
                return Ok(());
            };
            let owner = match &outcome.fate {
                Fate::Matched(it, _) | Fate::Seen(it) => ConnectionId::of_source(it.label.source),
                Fate::Released | Fate::Failed(_) => id,
            };
            outcome.receive.flags |= owner.mark();
            let own = self.state.reporter.of(owner.mark());
            // It is too late to refuse, as in `settle`.
            _ = own.reserve_own();
            own.open += usize::from(matches!(outcome.fate, Fate::Matched(..)));
            if !self.settle(outcome) {
                return Ok(());
            }
        }
    }
}
