//! Which mailboxes a receiver polls: meeting their holders, parking quiet ones, and taking them back.
//!
//! A poll then costs as much as there are recent senders. A parked mailbox stays its holder's, who
//! rings the bell with its next record.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use transport::{Peer, Sink};
use zerocopy::FromBytes;

use crate::channel::Channel;
use crate::inbound::{Inbound, POLLS_PER_REVIEW, Source};
use crate::liveness;
use crate::mailbox::{Hello, KEEPABLE, MAILBOXES};
use crate::peer::LocalPeers;
use crate::ring::{Consumer, Kind, Memory, Word};
use crate::segment::Segment;

/// Reads the first record of a mailbox's holder, if there is one yet. The consumer is past it.
fn read_hello(segment: &Segment, index: usize) -> Option<(Consumer, Option<Hello>)> {
    let fifo = segment.mailbox(index);
    let mut consumer = Consumer::resume(fifo);
    let record = consumer.peek(fifo)?;
    let hello = consumer.read(fifo, record, |bytes| Hello::read_from_bytes(bytes).ok());
    consumer.advance(record);
    Some((consumer, hello.filter(|_| record.kind == Kind::Hello)))
}

impl Inbound {
    #[cold]
    pub fn answer_bell(
        &mut self,
        segment: &Arc<Segment>,
        peers: &mut LocalPeers,
        sink: &mut impl Sink,
    ) {
        let mailboxes = &segment.header().mailboxes;
        self.take_back(peers);
        for index in mailboxes.answer() {
            if let Some(peer) = self.holders[index] {
                self.polled.extend(peers[peer].parked.take());
            } else if self.meet(index, segment, peers, sink).is_none() {
                mailboxes.ring(index);
            }
        }
        self.publish_sharing(segment);
    }

    /// `None` if it has to be tried again, for lack of memory or after a malformed record.
    fn meet(
        &mut self,
        index: usize,
        segment: &Arc<Segment>,
        peers: &mut LocalPeers,
        sink: &mut impl Sink,
    ) -> Option<()> {
        let Some((consumer, hello)) = read_hello(segment, index) else { return Some(()) };
        let known = hello.and_then(|hello| peers.find(hello.sender()));
        let Some(hello) = hello.filter(|_| known.is_none_or(|peer| peers[peer].mailbox.is_none()))
        else {
            self.malformed += 1;
            consumer.release(segment.mailbox(index));
            return None;
        };
        self.polled.try_reserve(self.held + 1 - self.polled.len()).ok()?;
        let peer = known.or_else(|| peers.add(hello.sender(), hello.segment))?;
        let state = &mut peers[peer];
        if !state.introduced {
            sink.met(peer, state.who).ok()?;
        }
        // If that fails, the peer keeps to our segment, and a later check finds the cause.
        let has_attached = state.attach().is_ok();
        (state.introduced, state.mailbox) = (true, Some(index));
        let channel = Channel::new(segment.clone(), index);
        channel.fifo().store(Word::Attached, has_attached.into(), Relaxed);
        consumer.release(channel.fifo());
        self.polled.push(Source { channel, consumer, peer, at_review: u64::MAX });
        (self.holders[index], self.held) = (Some(peer), self.held + 1);
        Some(())
    }

    /// Parks the mailboxes that have been quiet since the last review. Each is still polled until the
    /// next, by when a record whose sender missed the signal has long arrived.
    #[cold]
    pub fn review(&mut self, segment: &Segment, peers: &mut LocalPeers) {
        self.polls_left = POLLS_PER_REVIEW;
        let is_done = |source: &mut Source| {
            let (position, signal) = (source.consumer.position(), source.channel.signal());
            let is_quiet = std::mem::replace(&mut source.at_review, position) == position
                && !source.has_more();
            let was_parked = signal.is_parked();
            match (is_quiet, was_parked) {
                (true, false) => signal.park(),
                (false, true) => signal.unpark(),
                _ => {}
            }
            is_quiet && was_parked
        };
        for source in self.polled.extract_if(.., is_done) {
            let state = &mut peers[source.peer];
            state.parked = Some(source);
        }
        self.publish_sharing(segment);
    }

    fn publish_sharing(&self, segment: &Segment) {
        let (word, is_shared) = (&segment.header().is_shared, (self.polled.len() > 1).into());
        if word.load(Relaxed) != is_shared {
            word.store(is_shared, Relaxed);
        }
    }

    /// Takes back all that can be taken once mailboxes run short, and otherwise those that a holder
    /// may not keep.
    fn take_back(&mut self, peers: &mut LocalPeers) {
        let first = if self.held >= KEEPABLE { 0 } else { KEEPABLE };
        let is_taken = |source: &mut Source| {
            source.channel.mailbox >= first
                && source.channel.holder().take_back(source.consumer.position())
        };
        let mut taken = [false; MAILBOXES];
        self.polled.extract_if(.., is_taken).for_each(|it| taken[it.channel.mailbox] = true);
        for (holder, is_out) in self.holders.iter_mut().zip(taken).skip(first) {
            if let Some(peer) =
                holder.take_if(|peer| is_out || peers[*peer].parked.take_if(is_taken).is_some())
            {
                (peers[peer].mailbox, self.held) = (None, self.held - 1);
            }
        }
    }

    /// The mailboxes that are held by senders whom we have not met.
    fn strangers<'a>(&'a self, segment: &'a Segment) -> impl Iterator<Item = (usize, u64)> + 'a {
        let holders = segment.header().mailboxes.holders.iter().zip(&*self.holders).enumerate();
        holders
            .filter(|(_, (_, met))| met.is_none())
            .filter_map(|(at, (it, _))| Some((at, it.token()?)))
    }

    /// Rings for the records that no poll would find, since their senders missed the signal or died.
    pub fn ring_missed(&self, segment: &Segment, peers: &LocalPeers) {
        let mailboxes = &segment.header().mailboxes;
        let parked = self.holders.iter().filter_map(|&peer| peers[peer?].parked.as_ref());
        let parked = parked.filter(|source| source.has_more()).map(|it| it.channel.mailbox);
        let strangers = self.strangers(segment).map(|(index, _)| index);
        let strangers = strangers.filter(|&index| read_hello(segment, index).is_some());
        parked.chain(strangers).for_each(|index| mailboxes.ring(index));
    }

    /// Whether a poll would find a record.
    pub fn has_more(&self, segment: &Segment) -> bool {
        segment.header().mailboxes.is_rung() || self.polled.iter().any(Source::has_more)
    }

    /// Whether `peer` has a record left. If so, the next poll finds it.
    pub fn has_more_from(&self, peer: Peer, segment: &Segment, peers: &LocalPeers) -> bool {
        let state = &peers[peer];
        let is_theirs = |&index: &usize| {
            let hello = read_hello(segment, index).and_then(|(_, hello)| hello);
            hello.is_some_and(|hello| hello.sender() == state.who)
        };
        let unread = match state.mailbox {
            Some(index) => {
                let source = state.parked.iter().chain(&self.polled).find(|it| it.peer == peer);
                source.is_some_and(Source::has_more).then_some(index)
            }
            None => self.strangers(segment).map(|(index, _)| index).find(is_theirs),
        };
        unread.inspect(|&index| segment.header().mailboxes.ring(index)).is_some()
    }

    /// Frees the mailboxes whose holders died before their first record.
    pub fn free_abandoned(&self, segment: &Segment) {
        for (index, token) in self.strangers(segment) {
            if !liveness::is_alive(token) && read_hello(segment, index).is_none() {
                segment.header().mailboxes.holders[index].free();
            }
        }
    }

    /// Frees the mailbox of a peer that has gone.
    pub fn forget(&mut self, peer: Peer, segment: &Segment, peers: &mut LocalPeers) {
        let Some(index) = peers[peer].mailbox.take() else { return };
        self.polled.retain(|source| source.peer != peer);
        (peers[peer].parked, self.holders[index], self.held) = (None, None, self.held - 1);
        // If the peer ended in a ring, an old payload may lie where the next hello comes.
        let fifo = segment.mailbox(index);
        fifo.store(Word::Line(fifo.load(Word::Head, Relaxed)), 0, Relaxed);
        segment.header().mailboxes.holders[index].free();
    }
}
