//! Polling the transport, passing each frame to its protocol, and sending what waits.
//!
//! Nothing can be sent during a poll, so answers go into their peer's queues and leave after it.
//!
//! One rule says when a poll stops: as soon as somebody else should act first. That is the
//! application, once its array of entries is full or its last posted receive has completed, since a
//! further message would be copied twice. Or it is a sender whose stream waits for our CTS.

use transport::{Again, Fault, Flow, Frames, Identity, Notify, Peer, Sink, Token, Transport};

use super::{Context, Protocols, Queued, connections, datagrams, routing};
use crate::completion::{CqRead, wake};
use crate::error::Error;
use crate::flags::Flags;
use crate::peer::Step;
use crate::state::{Service, State};
use crate::table::Owner;
use crate::wire::{Frame, kind};
use crate::{atomic, connection, eager};

/// What a context lends to its transport for one poll.
struct Handler<'a, 'r> {
    state: &'a mut State,
    protocols: &'a mut Protocols,
    read: &'a mut CqRead<'r>,
    stops: bool,
}

impl Protocols {
    /// The general path of receiving.
    #[inline(never)]
    fn on_frame(&mut self, state: &mut State, read: &mut CqRead, from: Peer, bytes: &[u8]) -> Flow {
        if let Some(flow) = connections::try_deliver(state, read, from, bytes) {
            return flow;
        }
        let answers = state.peers[from].control.len();
        state.has_traffic = true;
        match self.dispatch(state, read, from, bytes) {
            Ok(()) => {}
            Err(Error::NoMemory) => {
                state.note_shortage();
                return Flow::Decline;
            }
            Err(_) => note_malformed(state, from),
        }
        let stops =
            std::mem::take(&mut state.has_run_dry) || state.peers[from].control.len() > answers;
        if stops { Flow::Stop } else { Flow::Continue }
    }

    /// An error has changed nothing.
    #[inline(always)]
    fn dispatch(
        &mut self,
        state: &mut State,
        read: &mut CqRead,
        from: Peer,
        bytes: &[u8],
    ) -> Result<(), Error> {
        let frame = Frame::new(bytes)?;
        let is_taken = match state.service {
            Service::Reliable => false,
            Service::Datagrams { .. } => datagrams::screen(state, &frame),
            Service::Connections(_) => self.screen_for_connections(state, from, frame)?,
        };
        if is_taken {
            return Ok(());
        }
        match frame.kind {
            kind::EAGER => eager::on_message(state, from, frame)?,
            kind::RTS => self.receiver.on_rts(state, from, frame)?,
            kind::PREFIX => self.receiver.on_prefix(state, from, frame.body)?,
            kind::CTS => self.sender.on_cts(state, from, frame)?,
            kind::DATA => self.receiver.on_data(state, from, frame)?,
            kind::OFFER => self.sender.on_offer(from, frame)?,
            kind::WRITTEN => self.receiver.on_written(state, from, frame)?,
            kind::FIN => self.sender.on_fin(state, from, frame),
            kind::WRITE | kind::READ => self.target.on_request(state, from, bytes)?,
            kind::READ_DATA => self.initiator.on_read_data(state, read, from, frame)?,
            kind::ACK => self.initiator.on_ack(state, read, from, frame)?,
            kind::ATOMIC => atomic::on_request(state, from, bytes)?,
            kind::ATOMIC_REPLY => self.atomics.on_reply(state, read, from, frame)?,
            kind::ASK => self.grants.on_ask(state, from, frame)?,
            kind::GRANT => self.direct.on_grant(from, frame)?,
            kind::THROTTLE => state.peers[from].throttled = frame.flags != 0,
            _ => routing::on_frame(state, from, frame)?,
        }
        Ok(())
    }
}

#[cold]
fn note_malformed(state: &mut State, from: Peer) {
    if state.stats.malformed == 0 {
        let (us, them) = (state.address, state.peers[from].who);
        log::error!(
            "{us} drops a malformed frame from {them}: use one build of rsmlx for the whole job"
        );
    }
    state.stats.malformed += 1;
}

impl Handler<'_, '_> {
    #[inline(never)]
    fn on_token(&mut self, token: Token, is_done: bool) {
        let Self { state, protocols, .. } = self;
        state.has_traffic = true;
        match Owner::of(token) {
            (Owner::Eager, id) => protocols.eager.on_done(state, id),
            (Owner::Send, id) => protocols.sender.finish(state, id, Ok(())),
            (Owner::Receive, id) => protocols.receiver.on_copied(state, id, is_done),
            (Owner::Target, id) => protocols.target.on_copied(state, id, is_done),
            (Owner::Direct, id) if is_done => protocols.direct.on_done(state, id),
            (Owner::Direct, id) => protocols.restart(state, id),
            (Owner::Initiator | Owner::Backlog, _) => {}
        }
    }
}

impl Sink for Handler<'_, '_> {
    fn met(&mut self, peer: Peer, who: Identity) -> Result<(), Again> {
        self.state.routes.departed.remove(&who);
        self.state
            .peers
            .introduce(peer, who)
            .inspect_err(|_| self.state.note_shortage())
            .or(Err(Again))
    }

    #[inline(always)]
    fn frames(&mut self, from: Peer, frames: &mut impl Frames) -> Flow {
        let Self { state, protocols, read, stops } = self;
        // After a stop, each of the transport's other queues gives just one frame.
        let mut flow =
            if *stops { Flow::Decline } else { eager::try_deliver(state, read, from, frames) };
        if flow == Flow::Decline {
            flow = frames.lend(|frame| match protocols.on_frame(state, read, from, frame) {
                Flow::Continue if *stops || read.is_full() => Flow::Stop,
                flow => flow,
            });
        }
        *stops |= flow == Flow::Stop;
        flow
    }

    fn done(&mut self, token: Token) {
        self.on_token(token, true);
    }

    fn refused(&mut self, token: Token) {
        self.on_token(token, false);
    }

    #[cold]
    fn lost(&mut self, peer: Peer, cause: Fault) {
        if self.state.peers.get(peer).is_some_and(|peer| peer.who.endpoint != 0) {
            let failures = self.state.reporter.failures;
            self.protocols.fail(self.state, peer, cause.into());
            self.protocols.lose_connections(self.state, peer, cause);
            routing::on_lost(self.state, peer, cause, failures);
        }
    }
}

impl<T: Transport> Context<T> {
    /// Takes in what has arrived and sends what can go. True if anything moved.
    #[inline(never)]
    pub fn progress(&mut self) -> bool {
        self.progress_into(&mut CqRead::default())
    }

    /// [`progress`](Self::progress) for a read of a completion queue.
    #[inline(always)]
    pub fn progress_into(&mut self, read: &mut CqRead) -> bool {
        let Self { state, protocols, transport, timers, .. } = self;
        // The rule for stopping also holds if the last receive completed as it was posted.
        let is_stopped = state.has_run_dry && timers.may_skip_poll(state, read);
        let mut moved =
            !is_stopped && transport.poll(&mut Handler { state, protocols, read, stops: false });
        if !self.state.peers.ready.is_empty() {
            moved |= self.transmit();
        }
        self.timers.has_moved |= moved;
        if self.timers.is_due() {
            moved |= self.run_timers(moved);
        }
        if !self.state.reporter.internal.is_empty() {
            moved |= self.advance_collectives();
        }
        moved
    }

    /// Takes in what has arrived, and leaves all sending to the next progress. True if anything
    /// had.
    #[cold]
    pub(super) fn poll_transport(&mut self) -> bool {
        let (state, protocols, read) =
            (&mut self.state, &mut self.protocols, &mut CqRead::default());
        let moved = self.transport.poll(&mut Handler { state, protocols, read, stops: false });
        wake(&mut self.state.sleeper);
        self.note_work();
        moved
    }

    /// Sends what waits in the peers' queues. True if anything went.
    #[inline(never)]
    pub(super) fn transmit(&mut self) -> bool {
        let (mut moved, mut position) = (false, 0);
        if self.protocols.grants.are_awaited() {
            self.protocols.grants.answer(&mut self.state, &mut self.transport);
        }
        while let Some(&peer) = self.state.peers.ready.get(position) {
            if self.transmit_answers(peer, &mut moved).is_ok() {
                while let Some(&token) = self.state.peers[peer].backlog.front()
                    && self.step(peer, token, &mut moved)
                {
                    self.state.peers[peer].backlog.pop_front();
                }
                while let Some(&token) = self.state.peers[peer].streams.front()
                    && self.step(peer, token, &mut moved)
                {
                    self.state.peers[peer].streams.pop_front();
                }
            }
            position += 1;
        }
        self.state.has_traffic |= moved;
        self.state.peers.retain_ready();
        self.note_work();
        self.state.deregister_unused(&mut self.transport);
        moved
    }

    #[inline(always)]
    fn transmit_answers(&mut self, peer: Peer, moved: &mut bool) -> Result<(), Again> {
        let Self { state, transport, protocols, .. } = self;
        while let Some(reply) = state.peers[peer].replies.front() {
            transport.send(peer, &reply.first, &reply.body, Notify::No)?;
            state.peers[peer].replies.pop_front();
            *moved = true;
        }
        while let Some(&token) = state.peers[peer].control.front() {
            match Owner::of(token) {
                (Owner::Receive, id) => protocols.receiver.step(state, transport, id)?,
                (_, id) => protocols.target.step(state, transport, id)?,
            }
            state.peers[peer].control.pop_front();
            *moved = true;
        }
        Ok(())
    }

    /// Sends frames of the operation at the front of a queue. True if it has left the queue.
    #[inline(never)]
    fn step(&mut self, peer: Peer, token: Token, moved: &mut bool) -> bool {
        let Self { state, transport, protocols, .. } = self;
        let step = match Owner::of(token) {
            (Owner::Send, id) => protocols.sender.step(state, transport, id),
            (Owner::Initiator, id) => {
                // Another connection's frames may have gone since this write's last.
                let flags = protocols.initiator.flags(id);
                match flags.contains(Flags::CONNECTED)
                    && connection::select_for(state, transport, peer, flags).is_err()
                {
                    true => Step::Blocked,
                    false => protocols.initiator.step(transport, id),
                }
            }
            (Owner::Target, id) => protocols.target.stream(state, transport, id),
            (_, id) => protocols.start_queued(state, transport, peer, id),
        };
        *moved |= step != Step::Blocked;
        step == Step::Leave
    }
}

impl Protocols {
    /// Has a direct access that failed go as an ordinary request, ahead of those that have not started.
    #[cold]
    fn restart(&mut self, state: &mut State, id: u64) {
        let Some((peer, request)) = self.direct.on_refused(state, id) else { return };
        let reserved = state.peers[peer].reserve_tokens().and_then(|()| self.backlog.reserve());
        let Ok(id) = reserved else {
            return state.reporter.finished(request.context, request.flags, Err(Error::NoMemory));
        };
        self.backlog.insert(Queued { peer, request, key: None });
        state.open(peer);
        let backlog = &mut state.peers.schedule(peer).backlog;
        let started =
            backlog.iter().take_while(|&&token| Owner::of(token).0 != Owner::Backlog).count();
        backlog.insert(started, Owner::Backlog.token(id));
    }

    /// Starts the operation at the front of a peer's backlog.
    fn start_queued(
        &mut self,
        state: &mut State,
        transport: &mut impl Transport,
        peer: Peer,
        id: u64,
    ) -> Step {
        let Some(queued) = self.backlog.get(id) else { return Step::Leave };
        if !state.peers[peer].admits(queued.request.flags) {
            return Step::Blocked;
        }
        let (mut request, mut key) = (queued.request.take(), queued.key.take());
        let Ok(token) = self.start(state, transport, peer, &mut request, &mut key) else {
            self.backlog
                .get(id)
                .into_iter()
                .for_each(|it| (it.request, it.key) = (request.take(), key));
            return Step::Blocked;
        };
        self.backlog.remove(id);
        state.close(peer);
        // The limits may have changed since the attempt that registered it.
        state.release_key(peer, key);
        // The rest of its frames keep its place.
        token.into_iter().for_each(|token| state.peers[peer].backlog.insert(1, token));
        Step::Leave
    }
}
