//! Operations that this context begins and that need state: long messages, RMA and atomics.
//!
//! Each starts with one frame, in the order of submission. The bytes that go ahead unasked follow
//! at once. The rest waits until the peer asks for it, or takes it through a window.

use atomics::{Datatype, Op};
use transport::{Access, Again, Buffer, Limits, Notify, Peer, Sent, Transport, Window};
use zerocopy::little_endian::U64;

use crate::completion::wake;
use crate::context::{Core, Waiter};
use crate::link::{Captured, Stream};
use crate::pump::BURST;
use crate::send::{SHORT, level};
use crate::table::Id;
use crate::wire::{self, Envelope, Frame, MAX_AHEAD, Offer};
use crate::{Buffers, Context, Error, Flags, MAX_ATOMIC, MAX_INJECT, MAX_SPANS, Span, Spans};

/// An operation as the application describes it.
#[derive(Clone, Debug)]
pub struct Request {
    /// An index of the address vector.
    pub to: u64,
    /// The bytes to send, or for a read the place for them.
    pub local: Buffers,
    pub action: Action,
    pub data: u64,
    /// What the completion will show, and the options.
    pub flags: Flags,
    pub context: usize,
}

#[derive(Clone, Debug)]
pub enum Action {
    Send { tag: u64 },
    Write(Spans),
    Read(Spans),
    Atomic(Spans, Atomic),
}

#[derive(Clone, Debug)]
pub struct Atomic {
    pub op: Op,
    pub datatype: Datatype,
    /// Empty unless the operation compares.
    pub compare: Buffers,
    /// The place for the old values, if they are wanted.
    pub result: Option<Buffers>,
}

impl Request {
    /// Checks that the local and remote lengths agree and are within the limits.
    pub fn validate(&self) -> Result<(), Error> {
        let len = self.local.len();
        let covers = |spans: &Spans, len: usize| {
            let total = spans.iter().try_fold(0u64, |sum, span| sum.checked_add(span.len));
            spans.len() <= MAX_SPANS && total.is_some_and(|total| total >= len as u64)
        };
        let valid = match &self.action {
            Action::Send { .. } => true,
            Action::Write(spans) | Action::Read(spans) => covers(spans, len),
            Action::Atomic(spans, atomic) => {
                let touched = atomic.result.as_ref().map_or(len, Buffers::len);
                covers(spans, touched)
                    && touched <= MAX_ATOMIC
                    && len == if atomic.op == Op::Read { 0 } else { touched }
                    && [0, touched].contains(&atomic.compare.len())
            }
        };
        let injectable = !self.flags.contains(Flags::INJECT) || len <= MAX_INJECT;
        (valid && injectable && isize::try_from(len).is_ok()).then_some(()).ok_or(Error::Invalid)
    }
}

pub(crate) struct Outgoing {
    pub peer: Peer,
    context: usize,
    flags: Flags,
    /// What we send from, or for a read or a fetch what we fill.
    local: Buffers,
    /// Kept only until the first frame has gone.
    unstarted: Option<Box<Request>>,
    /// The next byte to send or fill.
    cursor: usize,
    /// How many bytes go unasked.
    ahead: usize,
    /// The peer's name for the transfer, and the end of what it asks for.
    pull: Option<(Id, usize)>,
    pub window: Option<Window>,
    is_barrier: bool,
}

/// How far a step took an operation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    /// It has more frames to send.
    Continue,
    /// It has left the queue that it was in.
    Leave,
}

impl Outgoing {
    fn new(peer: Peer, request: &Request) -> Self {
        let local = match &request.action {
            Action::Atomic(_, atomic) => atomic.result.clone().unwrap_or_default(),
            _ => request.local.clone(),
        };
        Self::of(peer, request.context, request.flags, local)
    }

    #[inline]
    fn of(peer: Peer, context: usize, flags: Flags, local: Buffers) -> Self {
        Self {
            peer,
            context,
            flags,
            local,
            unstarted: None,
            cursor: 0,
            ahead: 0,
            pull: None,
            window: None,
            is_barrier: false,
        }
    }

    /// Sends frames of the bytes before `end`, with as little as can be between them: the sender's
    /// copying sets the pace of a stream. The last frame is left to a step. Returns how many went.
    #[inline(always)]
    fn rush<const WORDS: usize>(
        &mut self,
        transport: &mut impl Transport,
        end: usize,
        head: impl Fn(usize) -> [U64; WORDS],
    ) -> usize {
        let limits = transport.limits(self.peer);
        let mut rest = self.local.run(self.cursor, end - self.cursor);
        let mut frames = 0;
        while frames + 1 < BURST {
            let body = rest.part(0, limits.next_chunk(end - self.cursor));
            if body.len() == rest.len()
                || transport.send(self.peer, &head(self.cursor), body.bytes(), Notify::No).is_err()
            {
                break;
            }
            (self.cursor, rest) = (self.cursor + body.len(), rest.part(body.len(), usize::MAX));
            frames += 1;
        }
        frames
    }

    /// Whether it is over once its last frame has met its completion level.
    fn ends_with_its_data(&self) -> bool {
        self.flags & (Flags::SEND | Flags::MATCH_COMPLETE) == Flags::SEND
    }

    /// Whether the peer may yet need the application's buffer.
    pub fn has_unsent_data(&self) -> bool {
        let end = self.pull.map_or(self.local.len(), |(_, end)| end);
        self.flags.intersects(Flags::SEND | Flags::WRITE)
            && !self.flags.contains(Flags::COLLECTIVE)
            && self.cursor < end
    }
}

/// The spans cut down to `len` bytes, so that the target checks only what is touched.
fn trimmed(spans: &Spans, len: usize) -> Spans {
    let (mut spans, mut left) = (Spans::from_slice(spans), len as u64);
    for span in &mut spans {
        span.len = span.len.min(left);
        left -= span.len;
    }
    spans
}

impl<T: Transport> Context<T> {
    /// [`submit`](Self::submit) for a write of `body` to `address` under `key`, if that is short,
    /// carries no data word and finds the way clear.
    #[inline]
    pub fn try_write(
        &mut self,
        to: u64,
        body: Buffer,
        (address, key): (u64, u64),
        flags: Flags,
        context: usize,
    ) -> bool {
        let (core, len) = (&mut self.core, body.len());
        let Some(peer) = core.known_peer(to) else { return false };
        if len > SHORT || flags.contains(Flags::DATA) {
            return false;
        }
        if core.is_short() || !core.links[peer].is_clear(flags) {
            return false;
        }
        let span = Span { address, len: len as u64, key };
        let head = Frame::plain_write(core.outgoing.next_id(), span);
        let Ok(sent) = self.transport.send(peer, &head, body.bytes(), Notify::No) else {
            return false;
        };
        core.stats.sent[sent.path as usize] += 1;
        core.links[peer].open += 1;
        core.links[peer].accesses += 1;
        core.outgoing.insert(Outgoing::of(peer, context, flags, Buffers::default()));
        wake(&mut core.sleeper);
        true
    }

    /// Starts an operation, or queues it if the peer has no room. An inject is never queued: once
    /// accepted it must not depend on the application's polling.
    pub fn submit(&mut self, request: &Request) -> Result<(), Error> {
        request.validate()?;
        self.require_room()?;
        self.collect_receipts();
        let peer = self.route(request.to)?;
        wake(&mut self.core.sleeper);
        let id = self.core.outgoing.next_id();
        let mut outgoing = Outgoing::new(peer, request);
        let started = match self.core.links[peer].is_clear(request.flags) {
            true => self.start(id, &mut outgoing, request),
            false => Err(Again),
        };
        let queued = match started {
            Ok(None) => return Ok(()),
            Ok(Some(step)) => step == Step::Continue,
            Err(Again) => {
                let full = self.core.links[peer].held >= self.core.config.backlog;
                if full || request.flags.contains(Flags::INJECT) {
                    if let Some(window) = outgoing.window {
                        self.transport.conceal(peer, window);
                    }
                    return Err(Error::Again);
                }
                outgoing.unstarted = Some(Box::new(request.clone()));
                true
            }
        };
        self.enter(id, outgoing, queued);
        Ok(())
    }

    /// [`submit`](Self::submit) for a message that does not go whole, to a peer whose way is clear,
    /// if its first frame goes at once.
    #[inline(never)]
    pub(crate) fn try_start(
        &mut self,
        peer: Peer,
        envelope: Envelope,
        body: Buffer,
        flags: Flags,
        context: usize,
    ) -> bool {
        let (id, limits) = (self.core.outgoing.next_id(), self.transport.limits(peer));
        if flags.intersects(Flags::INJECT | Flags::MATCH_COMPLETE) {
            return false;
        }
        let mut out = Outgoing::of(peer, context, flags, Buffers::One(body));
        let Ok(sent) = self.start_message(id, &mut out, envelope, limits) else {
            out.window.into_iter().for_each(|window| self.transport.conceal(peer, window));
            return false;
        };
        let step = self.core.note_start(&out, sent);
        wake(&mut self.core.sleeper);
        self.enter(id, out, step == Step::Continue);
        true
    }

    /// Takes an operation in, and sends what can go of one that is `queued` with more to send.
    #[inline(always)]
    fn enter(&mut self, id: Id, mut out: Outgoing, queued: bool) {
        let peer = out.peer;
        if queued && out.unstarted.is_none() {
            out.rush(&mut self.transport, out.ahead, |_| Frame::more());
        }
        self.core.outgoing.insert(out);
        if queued {
            self.core.links[peer].held += 1;
            self.core.links.request(peer, id);
            self.pump();
        }
    }

    /// Sends the first frame. `None` if the operation needs no state after all.
    fn start(
        &mut self,
        id: Id,
        out: &mut Outgoing,
        request: &Request,
    ) -> Result<Option<Step>, Again> {
        let (peer, flags, len) = (out.peer, request.flags, request.local.len());
        let limits = self.transport.limits(peer);
        let whole = [request.local.as_slice(), &[]];
        let data = flags.contains(Flags::DATA).then_some(request.data);
        let access =
            |spans, len, window| wire::Access { id, spans: trimmed(spans, len), data, window };
        let worth_a_window =
            limits.prefer_copy && len > limits.eager && !flags.contains(Flags::INJECT);
        let sent = match &request.action {
            &Action::Send { tag } => {
                let envelope = Envelope::new(flags, tag, request.data);
                if self.goes_whole(peer, len, flags) {
                    let send = |this: &mut Self, body: &[u8]| {
                        this.send_whole(peer, envelope, body, flags, request.context)
                    };
                    return self.gathered(whole, send).map(|()| None);
                }
                // Only a message that waits for its match is this short and does not go whole.
                if len <= SHORT || flags.contains(Flags::INJECT) {
                    (out.ahead, out.cursor) = (len, len);
                    let offer = Offer { id, len, ahead: len, window: None, confirm: true };
                    let frame = Frame::Start(envelope, offer);
                    self.gathered(whole, |this, body| this.emit(peer, &frame, body, Notify::No))
                } else {
                    self.start_message(id, out, envelope, limits)
                }
            }
            Action::Write(spans) if flags.contains(Flags::INJECT) || len <= limits.chunk => {
                // Nothing is left to ask for, and an injected buffer is not ours for long.
                (out.ahead, out.cursor) = (len, len);
                let frame = Frame::Write(access(spans, len, None));
                self.gathered(whole, |this, body| this.emit(peer, &frame, body, Notify::No))
            }
            Action::Write(spans) => {
                if worth_a_window {
                    self.expose(out, Access::Read);
                }
                out.ahead = if out.window.is_some() { 0 } else { len };
                out.is_barrier = self.core.config.ordered && out.window.is_some();
                let body = out.local.run(0, limits.chunk.min(out.ahead));
                out.cursor = body.len();
                self.emit(
                    peer,
                    &Frame::Write(access(spans, len, out.window)),
                    body.bytes(),
                    Notify::No,
                )
            }
            Action::Read(spans) => {
                if worth_a_window {
                    self.expose(out, Access::Write);
                }
                out.is_barrier = self.core.config.ordered && len > Captured::new().inline_size();
                self.emit(peer, &Frame::Read(access(spans, len, out.window)), &[], Notify::No)
            }
            Action::Atomic(spans, atomic) => {
                let frame = Frame::Atomic {
                    access: access(spans, len.max(out.local.len()), None),
                    op: atomic.op as u8,
                    datatype: atomic.datatype as u8,
                    fetches: atomic.result.is_some(),
                };
                let compare =
                    if atomic.compare.len() == 0 { &[] } else { atomic.compare.as_slice() };
                let operands = [request.local.as_slice(), compare];
                self.gathered(operands, |this, body| this.emit(peer, &frame, body, Notify::No))
            }
        }?;
        Ok(Some(self.core.note_start(out, sent)))
    }

    /// Sends the first frame of a message that does not go whole.
    #[inline(always)]
    fn start_message(
        &mut self,
        id: Id,
        out: &mut Outgoing,
        envelope: Envelope,
        limits: Limits,
    ) -> Result<Sent, Again> {
        let len = out.local.len();
        out.ahead = match self.core.links[out.peer].throttled {
            true => 0,
            false if len <= limits.eager => len,
            false => limits.prefix.min(len),
        }
        .min(MAX_AHEAD);
        if len > limits.eager.max(out.ahead) {
            self.expose(out, Access::Read);
        }
        // The last frame asks for the completion, and only `More` frames do that.
        let body = out.local.run(0, limits.chunk.min(out.ahead).min(len - 1));
        out.cursor = body.len();
        let confirm = out.flags.contains(Flags::MATCH_COMPLETE);
        let offer = Offer { id, len, ahead: out.ahead, window: out.window, confirm };
        self.emit(out.peer, &Frame::Start(envelope, offer), body.bytes(), Notify::No)
    }

    fn expose(&mut self, out: &mut Outgoing, access: Access) {
        if let (None, Buffers::One(buffer)) = (out.window, &out.local) {
            out.window = self.transport.expose(out.peer, *buffer, access);
        }
    }

    /// Sends the next frame of the request at the front of a peer's queue.
    pub(crate) fn step_request(&mut self, id: Id) -> Result<Step, Again> {
        let Some(out) = self.core.outgoing.get(id) else { return Ok(Step::Leave) };
        let (peer, flags) = (out.peer, out.flags);
        if out.unstarted.is_some() {
            return match self.core.links[peer].admits(flags) {
                true => self.start_queued(id),
                false => Err(Again),
            };
        }
        let body = out
            .local
            .run(out.cursor, self.transport.limits(peer).next_chunk(out.ahead - out.cursor));
        let (cursor, ahead, pulled) = (out.cursor + body.len(), out.ahead, out.pull.is_some());
        let ends_message = out.ends_with_its_data() && cursor == out.local.len();
        let notify =
            if ends_message { level(flags, Waiter::Outgoing(id).into()) } else { Notify::No };
        let sent = self.emit(peer, &Frame::More, body.bytes(), notify)?;
        self.core.advance_outgoing(id, cursor, ends_message && !sent.pending);
        if cursor < ahead {
            return Ok(Step::Continue);
        }
        if pulled {
            self.core.links.stream(peer, Stream::Outgoing(id));
        }
        Ok(Step::Leave)
    }

    fn start_queued(&mut self, id: Id) -> Result<Step, Again> {
        let Some(slot) = self.core.outgoing.get(id) else { return Ok(Step::Leave) };
        let Some(request) = slot.unstarted.take() else { return Ok(Step::Continue) };
        let mut out = Outgoing { window: slot.window, ..Outgoing::new(slot.peer, &request) };
        let started = self.start(id, &mut out, &request);
        if started.is_err() {
            out.unstarted = Some(request);
        }
        if started == Ok(None) {
            self.core.outgoing.remove(id);
            // The limits have changed since the attempt that opened it.
            self.core.spent_windows.extend(out.window.map(|window| (out.peer, window)));
        } else if let Some(slot) = self.core.outgoing.get(id) {
            *slot = out;
        }
        started.map(|step| step.unwrap_or(Step::Leave))
    }

    /// [`Outgoing::rush`] for what the peer has asked for.
    pub(crate) fn rush_pulled(&mut self, id: Id) -> usize {
        match self.core.outgoing.get(id) {
            Some(out @ &mut Outgoing { pull: Some((answer, end)), .. }) => {
                out.rush(&mut self.transport, end, |offset| Frame::data(answer, offset))
            }
            _ => 0,
        }
    }

    /// Sends the next frame of what the peer has asked for.
    pub(crate) fn step_pulled(&mut self, id: Id) -> Result<Step, Again> {
        let Some(out @ &mut Outgoing { pull: Some((answer, end)), .. }) =
            self.core.outgoing.get(id)
        else {
            return Ok(Step::Leave);
        };
        let (peer, offset) = (out.peer, out.cursor);
        let body = out.local.run(offset, self.transport.limits(peer).next_chunk(end - offset));
        let cursor = offset + body.len();
        let (ends_message, token) =
            (out.ends_with_its_data() && cursor == end, Waiter::Outgoing(id).into());
        let notify = match (ends_message, out.window) {
            (false, _) => Notify::No,
            // Until it has seen this frame, the receiver may decide to read the window instead.
            (true, Some(_)) => Notify::Processed(token),
            (true, None) => level(out.flags, token),
        };
        let sent = self.emit(peer, &Frame::Data { id: answer, offset }, body.bytes(), notify)?;
        self.core.advance_outgoing(id, cursor, ends_message && !sent.pending);
        Ok(if cursor < end { Step::Continue } else { Step::Leave })
    }
}

impl Core {
    #[inline(always)]
    fn note_start(&mut self, out: &Outgoing, sent: Sent) -> Step {
        self.stats.sent[sent.path as usize] += 1;
        let link = &mut self.links[out.peer];
        link.open += 1;
        link.accesses += u32::from(out.flags.intersects(Flags::ACCESS));
        link.barriers += u32::from(out.is_barrier);
        link.held += u32::from(out.is_barrier);
        if out.cursor < out.ahead { Step::Continue } else { Step::Leave }
    }

    fn advance_outgoing(&mut self, id: Id, cursor: usize, finished: bool) {
        if finished {
            self.finish_outgoing(id, Ok(()));
        } else if let Some(out) = self.outgoing.get(id) {
            out.cursor = cursor;
        }
    }

    /// The operation that `from` may speak of as `id`.
    fn started(&mut self, from: Peer, id: Id) -> Option<&mut Outgoing> {
        self.outgoing.get(id).filter(|out| out.peer == from && out.unstarted.is_none())
    }

    pub fn on_pull(
        &mut self,
        from: Peer,
        id: Id,
        answer: Id,
        offset: usize,
        end: usize,
    ) -> Option<()> {
        let out = self.started(from, id)?;
        let sends = out.flags.intersects(Flags::SEND | Flags::WRITE);
        if !sends
            || out.pull.is_some()
            || offset < out.ahead
            || offset >= end
            || end > out.local.len()
        {
            return None;
        }
        out.pull = Some((answer, end));
        if out.cursor >= out.ahead {
            out.cursor = offset;
            self.links.stream(from, Stream::Outgoing(id));
        }
        Some(())
    }

    pub fn on_reply(&mut self, from: Peer, id: Id, offset: usize, bytes: &[u8]) -> Option<()> {
        let out = self.started(from, id).filter(|out| out.flags.contains(Flags::READ))?;
        out.local.place(offset, bytes);
        if offset + bytes.len() >= out.local.len() {
            self.finish_outgoing(id, Ok(()));
        }
        Some(())
    }

    /// A message may have completed already, if its receiver both asked for it and read it.
    pub fn on_done(&mut self, from: Peer, id: Id, status: u8) {
        if self.started(from, id).is_some() {
            self.finish_outgoing(id, Error::decode(status));
        }
    }

    pub fn finish_outgoing(&mut self, id: Id, result: Result<(), Error>) {
        let Some(out) = self.outgoing.remove(id) else { return };
        if out.unstarted.is_none() {
            let link = &mut self.links[out.peer];
            link.open -= 1;
            link.accesses -= u32::from(out.flags.intersects(Flags::ACCESS));
            link.barriers -= u32::from(out.is_barrier);
            link.held -= u32::from(out.is_barrier);
        }
        if let Some(window) = out.window {
            self.spent_windows.push((out.peer, window));
            // Only to bring the next `pump` about.
            self.links.queues(out.peer);
        }
        self.reporter.finished(out.context, out.flags, result);
    }
}
