//! What happens to each frame that comes in, and the receiving of messages.
//!
//! Nothing here can send, because the transport is in the middle of a poll: answers go into the
//! peer's queues. Unexpected data always moves to the heap, so that the transport can drain.

use transport::{Address, Buffer, Fault, Identity, Peer, Transport};

use crate::completion::wake;
use crate::context::Core;
use crate::express::{Express, Landing, Plain};
use crate::link::Answer;
use crate::receives::{Fate, Offered, Payload, Summary};
use crate::room::Container;
use crate::table::Id;
use crate::wire::{Envelope, Frame, Offer};
use crate::{
    ANY_SOURCE, Completion, Context, Error, Failure, Flags, NO_SOURCE, Outcome, Pattern, Receive,
    Reporter,
};

/// Where the next `More` frame of a peer belongs.
#[derive(Default)]
pub(crate) enum Arriving {
    /// Its transfer was refused or is over.
    #[default]
    Nowhere,
    Into(Id),
    /// A message with no receive yet. It stays out of the unexpected queue until all that comes
    /// unasked is here; nothing from its sender can overtake it meanwhile.
    Unmatched(Box<(Envelope, Offered)>),
}

impl Core {
    #[inline(never)]
    pub fn on_frame(&mut self, from: Peer, bytes: &[u8]) {
        if self.take_plain_write(from, bytes).is_some() {
            return;
        }
        if Frame::decode(bytes).and_then(|(frame, body)| self.dispatch(from, frame, body)).is_none()
        {
            if self.stats.malformed == 0 {
                let (us, them) = (self.address, self.links[from].who);
                log::error!(
                    "{us} drops a malformed frame from {them}: use one build of rsmlx for the whole job"
                );
            }
            self.stats.malformed += 1;
        }
    }

    /// `None` if the frame makes no sense.
    #[inline(always)]
    fn dispatch(&mut self, from: Peer, frame: Frame, body: &[u8]) -> Option<()> {
        match frame {
            Frame::Whole(envelope) => self.on_whole(from, envelope, body),
            Frame::Start(envelope, offer) => self.on_start(from, envelope, offer, body),
            Frame::More => self.on_more(from, body)?,
            Frame::Pull { id, answer, offset, end } => {
                self.on_pull(from, id, answer, offset, end)?
            }
            Frame::Data { id, offset } => self.on_data(from, id, Some(offset), body)?,
            Frame::Reply { id, offset } => self.on_reply(from, id, offset, body)?,
            Frame::Done { id, status } => self.on_done(from, id, status),
            Frame::Write(access) => self.on_write(from, &access, body),
            Frame::Read(access) => self.on_read(from, &access),
            Frame::Atomic { access, op, datatype, fetches } => {
                self.on_atomic(from, &access, op, datatype, fetches, body);
            }
            Frame::Throttle(on) => self.links[from].throttled = on,
            Frame::Alias(socket) => self.av.link(socket, Address::parse(body).ok()?),
            Frame::Locate(context) => self.links.answer(from, Answer::Located(context)),
            Frame::Located(context) => {
                self.routes.locate(Identity { context, ..self.links[from].who }, body)
            }
        }
        Some(())
    }

    #[inline(always)]
    fn on_whole(&mut self, from: Peer, envelope: Envelope, body: &[u8]) {
        let summary = Summary::new(self.links[from].who.endpoint, envelope, body.len());
        let mut receives = self.receives.lock();
        if let Some(receive) =
            receives.take(envelope.space, &summary, |full| self.reporter.released(full))
        {
            drop(receives);
            receive.buffers.place(0, body);
            return self.finish_receive(receive, &summary, Ok(()));
        }
        // Under the same lock, or a receive posted to a shared queue could slip in between.
        receives.keep(envelope.space, &summary, Payload::copy(body), self.member);
        let total = receives.kept;
        drop(receives);
        self.after_keeping(from, total);
    }

    #[inline(never)]
    fn after_keeping(&mut self, from: Peer, total: usize) {
        self.stats.unexpected += 1;
        let over = total > self.config.unexpected_limit;
        if over && !std::mem::replace(&mut self.links[from].throttling, true) {
            self.throttling.push(from);
            self.links.answer(from, Answer::Throttle(true));
        }
    }

    fn on_start(&mut self, from: Peer, envelope: Envelope, offer: Offer, body: &[u8]) {
        let link = &mut self.links[from];
        link.arriving = Arriving::Nowhere;
        let (summary, generation) =
            (Summary::new(link.who.endpoint, envelope, offer.len), link.generation);
        let taken = self
            .receives
            .lock()
            .take(envelope.space, &summary, |full| self.reporter.released(full));
        match taken {
            Some(receive) => self.begin_receive(from, receive, summary, offer, body),
            None => {
                let offered = Offered {
                    member: self.member,
                    peer: from,
                    generation,
                    offer,
                    bytes: Vec::new(),
                };
                self.extend_unmatched(Box::new((envelope, offered)), body);
            }
        }
    }

    fn on_more(&mut self, from: Peer, body: &[u8]) -> Option<()> {
        if let Arriving::Into(id) = self.links[from].arriving {
            return self.on_data(from, id, None, body);
        }
        if let Arriving::Unmatched(unmatched) = std::mem::take(&mut self.links[from].arriving) {
            let Offered { offer, bytes, .. } = &unmatched.1;
            (bytes.len() + body.len() <= offer.ahead)
                .then(|| self.extend_unmatched(unmatched, body))?;
        }
        Some(())
    }

    fn extend_unmatched(&mut self, mut unmatched: Box<(Envelope, Offered)>, body: &[u8]) {
        let (envelope, offered) = &mut *unmatched;
        let (from, offer, space) = (offered.peer, offered.offer, envelope.space);
        let summary = Summary::new(self.links[from].who.endpoint, *envelope, offer.len);
        let mut receives = self.receives.lock();
        if let Some(receive) = receives.take(space, &summary, |full| self.reporter.released(full)) {
            drop(receives);
            self.begin_receive(from, receive, summary, offer, &offered.bytes);
            if !body.is_empty() {
                self.on_more(from, body);
            }
            return;
        }
        // Failing this it grows with each frame, which the reserve covers.
        _ = offered.bytes.fit(offer.ahead - offered.bytes.len());
        offered.bytes.extend_from_slice(body);
        if offered.bytes.len() < offer.ahead {
            self.links[from].arriving = Arriving::Unmatched(unmatched);
            return;
        }
        let payload = match offer.ahead == offer.len && !offer.confirm {
            true => Payload::Heap(unmatched.1.bytes.into()),
            false => Payload::Offered(Box::new(unmatched.1)),
        };
        receives.keep(space, &summary, payload, self.member);
        let total = receives.kept;
        drop(receives);
        self.after_keeping(from, total);
    }

    /// The sender of a message from `endpoint`, if completions are to name it.
    #[inline(always)]
    pub fn source_of(&self, endpoint: u64) -> u64 {
        match self.config.report_source {
            true => self.av.source_of(endpoint),
            false => NO_SOURCE,
        }
    }

    #[inline(always)]
    pub fn describe(&self, context: usize, flags: Flags, summary: &Summary) -> Completion {
        let has_data = if summary.data.is_some() { Flags::DATA } else { Flags::empty() };
        Completion {
            len: summary.len,
            data: summary.data.unwrap_or(0),
            tag: summary.label.tag,
            source: self.source_of(summary.label.source),
            ..Completion::new(context, flags.shown() | has_data)
        }
    }

    #[inline(always)]
    pub fn finish_receive(
        &mut self,
        receive: Receive,
        summary: &Summary,
        result: Result<(), Error>,
    ) {
        let special = receive.flags.intersects(Flags::MULTI_RECEIVE | Flags::DISCARD);
        if special || result.is_err() || summary.len > receive.buffers.len() {
            return self.finish_unusual_receive(receive, *summary, result);
        }
        self.reporter
            .received(self.describe(receive.context, receive.flags, summary), receive.flags);
    }

    #[inline(never)]
    fn finish_unusual_receive(
        &mut self,
        mut receive: Receive,
        summary: Summary,
        result: Result<(), Error>,
    ) {
        let (mut completion, mut asked) =
            (self.describe(receive.context, receive.flags, &summary), receive.flags);
        if asked.contains(Flags::DISCARD) {
            return self.reporter.note(Ok(completion));
        }
        if asked.contains(Flags::MULTI_RECEIVE) {
            completion.buffer = receive.buffers.as_slice()[0].address();
            completion.flags |= receive.release();
            if completion.flags.contains(Flags::MULTI_RECEIVE) {
                asked |= Flags::COMPLETION;
            }
        }
        completion.len = summary.len.min(receive.buffers.len());
        match (result, summary.len - completion.len) {
            (Ok(()), 0) => self.reporter.received(completion, asked),
            (Ok(()), overflow) => self.reporter.failed(completion, Error::Truncated, overflow),
            (Err(error), _) => self.reporter.failed(Completion { len: 0, ..completion }, error, 0),
        }
    }

    /// Ends a receive that got no message.
    pub fn fail_receive(&mut self, mut receive: Receive, error: Error) {
        let completion =
            Completion::new(receive.context, receive.flags.shown() | receive.release());
        match error {
            Error::NoMessage => self.reporter.note(Err(Failure { completion, error, overflow: 0 })),
            _ => self.reporter.failed(completion, error, 0),
        }
    }
}

impl Reporter {
    /// Reports the release of a multi-receive buffer, unless a part of it is still being filled.
    fn released(&self, mut receive: Receive) {
        let flags = receive.release();
        if !flags.is_empty() {
            self.note(Ok(Completion::new(receive.context, flags)));
        }
    }
}

impl<T: Transport> Context<T> {
    /// Posts a receive, or peeks or claims. `flags` is as for [`Receive::new`].
    pub fn receive(
        &mut self,
        source: u64,
        buffers: &[Buffer],
        tag: u64,
        ignore: u64,
        flags: Flags,
        context: usize,
    ) -> Result<(), Error> {
        if let &[buffer] = buffers
            && self.try_receive(source, buffer, tag, ignore, flags, context)
        {
            return Ok(());
        }
        let endpoint = if source == ANY_SOURCE { 0 } else { self.endpoint_of(source)? };
        let pattern = Pattern { source: endpoint, tag, ignore };
        self.post(pattern, Receive::new(buffers.into(), source, flags, context))
    }

    /// [`receive`](Self::receive), if that takes no more than an entry in the express lane.
    #[inline(always)]
    pub fn try_receive(
        &mut self,
        source: u64,
        buffer: Buffer,
        tag: u64,
        ignore: u64,
        flags: Flags,
        context: usize,
    ) -> bool {
        let endpoint = if source == ANY_SOURCE { 0 } else { self.core.known_endpoint(source) };
        if endpoint == 0 && source != ANY_SOURCE || !Express::suits(flags) {
            return false;
        }
        let pattern = Pattern { source: endpoint, tag, ignore };
        let landing = Landing { buffer, context, flags };
        let Some(mut receives) = self.core.receives.try_lock() else { return false };
        receives.post_plain(Plain { pattern, landing, source })
    }

    pub(crate) fn post(&mut self, pattern: Pattern, mut receive: Receive) -> Result<(), Error> {
        if self.core.is_short() {
            self.core.fit_transfers()?;
        }
        loop {
            let outcome = self.core.receives.lock().post(pattern, receive)?;
            match outcome.and_then(|outcome| self.settle(outcome)) {
                Some(rest) => receive = rest,
                None => return Ok(()),
            }
        }
    }

    /// Acts on an outcome, and returns what is left to post of a multi-receive buffer.
    pub fn settle(&mut self, outcome: Outcome) -> Option<Receive> {
        let (core, mut receive) = (&mut self.core, outcome.receive);
        if receive.flags.contains(Flags::DISCARD) {
            receive.buffers = Default::default();
        }
        self.upkeep.is_behind |= matches!(outcome.fate, Fate::Matched(..));
        match outcome.fate {
            Fate::Matched(summary, Payload::Offered(offered)) => {
                let Offered { member, peer, generation, offer, bytes } = *offered;
                if member == core.member && core.links[peer].generation == generation {
                    core.begin_receive(peer, receive, summary, offer, &bytes);
                    wake(&mut core.sleeper);
                    self.pump();
                } else if bytes.len() == offer.len {
                    receive.buffers.place(0, &bytes);
                    core.finish_receive(receive, &summary, Ok(()));
                } else {
                    let who = Identity { endpoint: summary.label.source, context: 0 };
                    let cause = core.routes.cause_of_loss(who).unwrap_or(Fault::Unreachable);
                    core.finish_receive(receive, &summary, Err(cause.into()));
                }
            }
            Fate::Matched(summary, payload) => {
                receive.buffers.place(0, payload.bytes());
                core.finish_receive(receive, &summary, Ok(()));
            }
            Fate::Seen(summary) => {
                core.reporter.note(Ok(core.describe(receive.context, receive.flags, &summary)))
            }
            Fate::Released => core.reporter.released(receive),
            Fate::Failed(error) => core.fail_receive(receive, error),
        }
        outcome.rest
    }

    /// Cancels the receive that was posted with `context`. One that has matched runs on.
    pub fn cancel(&mut self, context: usize) {
        let outcome = self.core.receives.lock().cancel(context);
        outcome.and_then(|outcome| self.settle(outcome));
    }
}
