//! Posting operations.
//!
//! Each direction has a fast path, which either does all of an ordinary tagged operation or changes
//! nothing, and a general path for everything.

use platform::{Destination, Source};
use transport::{Fault, Peer, RemoteKey, Token, Transport};

use super::{Context, Protocols, Queued};
use crate::completion::wake;
use crate::connection;
use crate::eager::fits_a_frame;
use crate::error::Error;
use crate::flags::Flags;
use crate::iov::{Destinations, gather, total_len};
use crate::matching::{ANY_SOURCE, Fate, Outcome, Pattern, Payload, Receive};
use crate::request::{Action, Request};
use crate::state::{ConnectionId, Operation, State};
use crate::table::Owner;
use crate::wire::Envelope;

/// A sender that never polls has the transport polled for it after this many more pending sends.
pub const SENDS_PER_POLL: usize = 1024;

impl Protocols {
    /// Sends an operation's first frame, and returns the token for those that must follow at once.
    /// It takes from `request` and `key` only if it succeeds.
    #[inline(always)]
    pub(super) fn start(
        &mut self,
        state: &mut State,
        transport: &mut impl Transport,
        peer: Peer,
        request: &mut Request,
        key: &mut Option<RemoteKey>,
    ) -> Result<Option<Token>, Error> {
        if request.flags.contains(Flags::CONNECTED) {
            connection::select_for(state, transport, peer, request.flags)?;
        }
        if request.flags.contains(Flags::RMA)
            && transport.offers_direct(peer)
            && self.direct.try_start(state, transport, peer, request)
        {
            return Ok(None);
        }
        let (flags, data, local) = (request.flags, request.remote_data(), &request.local);
        let op = Operation { peer, context: request.context, flags };
        match &mut request.action {
            &mut Action::Send { tag } => {
                let envelope = Envelope::new(flags, tag, request.data);
                if !fits_a_frame(state, transport, peer, total_len(local), flags) {
                    return self.sender.start(state, transport, (op, envelope), (local, None), key);
                }
                let mut space = std::mem::take(&mut state.gathered);
                let started = gather([local, &[]], &mut space).and_then(|body| {
                    match flags.contains(Flags::MATCH_COMPLETE) {
                        true => self.sender.start(
                            state,
                            transport,
                            (op, envelope),
                            (local, Some(body)),
                            &mut None,
                        ),
                        false => {
                            self.eager.send(state, transport, op, envelope, body).map(|()| None)
                        }
                    }
                });
                state.gathered = space;
                started
            }
            Action::Write(spans) => {
                self.initiator.write(state, transport, op, (local, spans, data), key)
            }
            Action::Read(spans, into) => {
                self.initiator.read(state, transport, op, (spans, into), key).map(|()| None)
            }
            Action::Atomic(spans, atomic) => self
                .atomics
                .start(state, transport, op, (local, spans, data), atomic)
                .map(|()| None),
        }
    }
}

impl<T: Transport> Context<T> {
    /// The fast path of sending: an eager message to a peer in use, if nothing is in its way.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        to: u64,
        body: Source,
        tag: u64,
        data: u64,
        flags: Flags,
        context: usize,
    ) -> bool {
        let Self { state, transport, protocols: Protocols { eager, .. }, .. } = self;
        let route = state.routes.cached(&state.av, to);
        let Some(peer) = route.and_then(|route| route.peer) else { return false };
        let (op, envelope) = (Operation { peer, context, flags }, Envelope::new(flags, tag, data));
        !flags.contains(Flags::MATCH_COMPLETE)
            && (flags.contains(Flags::SILENT) || eager.pending.len() < self.poll_mark)
            && state.peers.get(peer).is_some_and(|peer| peer.is_clear(flags))
            && fits_a_frame(state, transport, peer, body.len(), flags)
            && eager.send(state, transport, op, envelope, body.bytes()).is_ok()
    }

    /// The general path. It starts an operation, or queues it if the peer has no room. An inject is
    /// never queued: once accepted, it must not depend on the application's polling. After an
    /// error, `request` can be submitted again.
    pub fn submit(&mut self, request: &mut Request) -> Result<(), Error> {
        request.validate()?;
        if self.state.is_short_of_memory {
            self.state.require_heap()?;
        }
        if self.protocols.eager.pending.len() >= self.poll_mark {
            self.poll_transport();
            self.poll_mark = self.protocols.eager.pending.len() + SENDS_PER_POLL;
        }
        let peer = match request.flags.contains(Flags::CONNECTED) {
            true => self.route_on(request.flags)?,
            false => self.route(request.to)?,
        };
        let (Self { state, transport, protocols, .. }, mut key) = (&mut *self, None);
        state.reserve_transmit()?;
        wake(&mut state.sleeper);
        let started = match state.peers[peer].is_clear(request.flags) {
            true => protocols.start(state, transport, peer, request, &mut key),
            false => Err(Error::Again),
        };
        let token = match started {
            Err(Error::Again) => self.enqueue(peer, request, &mut key).map(Some),
            started => started,
        };
        self.state.release_key(peer, key);
        if let Some(token) = token? {
            self.state.peers.schedule(peer).backlog.push_back(token);
            self.transmit();
        }
        Ok(())
    }

    #[inline(never)]
    fn enqueue(
        &mut self,
        peer: Peer,
        request: &mut Request,
        key: &mut Option<RemoteKey>,
    ) -> Result<Token, Error> {
        let waiting = &mut self.state.peers[peer];
        let is_full = waiting.backlog.len() as u32 + waiting.barriers >= self.state.config.backlog;
        if is_full || request.flags.contains(Flags::INJECT) {
            self.state.refused = Some(peer);
            return Err(Error::Again);
        }
        waiting.backlog.try_reserve(1)?;
        let id = self.protocols.backlog.reserve()?;
        self.protocols.backlog.insert(Queued { peer, request: request.take(), key: key.take() });
        self.state.open(peer);
        Ok(Owner::Backlog.token(id))
    }

    /// Counts an inject to a peer that has closed. Nobody could receive it, and nothing waits for
    /// it.
    pub fn drop_inject(&mut self, flags: Flags) {
        self.state.stats.injects_dropped += 1;
        self.state.reporter.count(flags, true);
    }

    /// Gives an error completion to an operation that never started, if there is memory for one.
    /// It goes to the connection `id`, if one is named.
    pub fn report_failure_on(
        &mut self,
        id: Option<ConnectionId>,
        context: usize,
        flags: Flags,
        error: Error,
    ) -> Result<(), Error> {
        self.state.reserve_transmit().and(self.state.reserve_receive())?;
        self.reporter_of(id).reserve_own()?;
        self.reporter_of(id).finished(context, flags, Err(error));
        Ok(())
    }

    /// The fast path of posting a receive: a tagged one with no options, if no message waits.
    #[inline(always)]
    pub fn try_receive(
        &mut self,
        source: u64,
        buffer: Destination<'static>,
        (tag, ignore): (u64, u64),
        flags: Flags,
        context: usize,
    ) -> bool {
        let sender = match self.state.routes.cached(&self.state.av, source) {
            Some(route) if route.endpoint != 0 => route.endpoint,
            _ if source == ANY_SOURCE => 0,
            _ => return false,
        };
        let Some(mut receives) = self.state.receives.try_lock().filter(|it| it.is_clear()) else {
            return false;
        };
        let receive = Receive::new(source, Destinations::One(buffer), flags, context);
        receives.push_tagged(Pattern { source: sender, tag, ignore }, receive);
        true
    }

    /// The general path, which also peeks and claims. After an error, `receive` can be posted
    /// again.
    pub fn receive(&mut self, tag: u64, ignore: u64, receive: &mut Receive) -> Result<(), Error> {
        let sender =
            if receive.source == ANY_SOURCE { 0 } else { self.endpoint_of(receive.source)? };
        self.state.reserve_receive()?;
        loop {
            let outcome = self.state.receives.lock().post(sender, tag, ignore, receive)?;
            if !outcome.is_some_and(|outcome| self.settle(outcome)) {
                return Ok(());
            }
        }
    }

    /// Acts on an outcome. True if what is left of a multi-receive buffer has to be posted again.
    pub fn settle(&mut self, Outcome { mut receive, fate, member, has_rest }: Outcome) -> bool {
        let state = &mut self.state;
        // A shared queue and a multi-receive buffer settle without the check in `receive`, and it
        // is too late to refuse. The credits in hand cover a shortage.
        _ = state.reserve_receive();
        if receive.flags.contains(Flags::DISCARD) {
            receive.buffers = Destinations::default();
        }
        match fate {
            Fate::Matched(summary, Payload::Deferred { id, .. })
                if member == Some(state.member) =>
            {
                self.protocols.receiver.on_match(state, id, receive, &summary);
                wake(&mut state.sleeper);
                self.transmit();
            }
            Fate::Matched(summary, Payload::Deferred { .. }) => {
                state.finish_receive(receive, &summary, Err(Fault::Closed.into()));
            }
            Fate::Matched(summary, payload) => {
                receive.buffers.place(0, payload.bytes());
                state.finish_receive(receive, &summary, Ok(()));
            }
            Fate::Seen(summary) => {
                let entry = summary.entry(receive.context, receive.flags);
                let completion = state.completion(entry, summary.label.source);
                state.reporter.of(receive.flags).receive.push(completion);
            }
            Fate::Released => state.reporter.of(receive.flags).released(receive),
            Fate::Failed(error) => state.fail_receive(receive, error),
        }
        has_rest
    }

    /// Cancels the receive that was posted with `context`, on the connection `id` if one is named.
    /// One that has matched runs on.
    pub fn cancel_on(&mut self, id: Option<ConnectionId>, context: usize) -> Result<(), Error> {
        self.state.reserve_receive().and(self.reporter_of(id).reserve_own())?;
        let Some(mut receive) = self.receives_of(id).lock().cancel(context) else { return Ok(()) };
        receive.flags |= id.map_or(Flags::empty(), ConnectionId::mark);
        self.state.fail_receive(receive, Error::Canceled);
        Ok(())
    }
}
