//! Taking records out of our own segment, in the order in which each sender wrote them.
//!
//! A ring record whose turn has not come waits for the inbox to catch up. An inbox record whose
//! turn has not come follows records that its sender's ring must already show. Those are taken
//! at once, unless the sink wants only one: then the inbox waits while they go one to a poll.

use std::sync::atomic::Ordering::{Relaxed, Release};

use transport::bulk::BULK;
use transport::{Fault, Peer, Run, Sink};
use zerocopy::FromBytes;

use crate::envelope::{Content, Envelope};
use crate::life;
use crate::link::{Link, Links};
use crate::ring::{Consumer, Intent, Kind, Memory, Word};
use crate::segment::{Inbox, RINGS, Ring, Segment};

/// The lines taken from one lane in one poll: enough to stream, few enough to be fair.
const RING_BATCH: u64 = 64;
pub const INBOX_BATCH: u64 = Inbox::LINES / 2;

/// The same in long frames.
const LONG_BATCH: u32 = 6;

/// Once a ring shows a backlog, we fetch this many lines ahead, so that the misses overlap.
const BACKLOG_AHEAD: u64 = 16;

#[derive(Default)]
pub struct Inbound {
    inbox: Consumer,
    rings: [Consumer; RINGS],
    senders: [Peer; RINGS],
    /// A bit for each ring that has a sender. Only those are polled.
    active: u32,
    partner: Partner,
    pub malformed: u64,
}

/// The ring that we last took from.
#[derive(Default)]
struct Partner(u8);

impl Partner {
    /// Notes that ring `index` has something from `link`. True if the two of us trade single frames
    /// and nobody came between, so that ours is likely to be next, and as long as theirs.
    #[inline(always)]
    fn takes_turns(&mut self, index: u8, link: &Link) -> bool {
        std::mem::replace(&mut self.0, index) == index && link.unanswered == 1
    }
}

impl Inbound {
    #[inline(always)]
    pub fn poll_rings(
        &mut self,
        segment: &Segment,
        links: &mut Links,
        sink: &mut impl Sink,
    ) -> bool {
        let mut any = false;
        for index in bits(self.active) {
            if let Some(record) = self.rings[usize::from(index)].watch(segment.ring(index)) {
                any |= record.is_line() && self.offer_run(index, segment, links, sink)
                    || self.drain_ring(index, RING_BATCH, segment, links, sink);
            }
        }
        any
    }

    #[inline(always)]
    pub fn inbox_has_more(&self, segment: &Segment) -> bool {
        self.inbox.peek(segment.inbox()).is_some()
    }

    pub fn has_more(&self, segment: &Segment) -> bool {
        self.inbox_has_more(segment)
            || bits(self.active).any(|i| self.rings[usize::from(i)].peek(segment.ring(i)).is_some())
    }

    /// True if the sink took any.
    #[inline(never)]
    fn offer_run(
        &mut self,
        index: u8,
        segment: &Segment,
        links: &mut Links,
        sink: &mut impl Sink,
    ) -> bool {
        let (ring, peer) = (segment.ring(index), self.senders[usize::from(index)]);
        // The news of frames that the peer has processed must come first.
        let Some(link) = links.get_mut(peer).filter(|link| link.awaited.is_empty()) else {
            return false;
        };
        let consumer = &mut self.rings[usize::from(index)];
        let mut run = Lines { ring, consumer: *consumer, sequence: link.received };
        sink.run(peer, &mut run);
        let taken = run.consumer.position() - consumer.position();
        if taken != 0 {
            if self.partner.takes_turns(index, link) {
                link.prepare_ring(1);
            }
            (*consumer, link.received, link.unanswered) = (run.consumer, run.sequence, 0);
            consumer.release(ring);
        }
        if taken > 1 {
            fetch_backlog(ring, consumer);
        }
        taken != 0
    }

    #[inline(never)]
    fn drain_ring(
        &mut self,
        index: u8,
        lines: u64,
        segment: &Segment,
        links: &mut Links,
        sink: &mut impl Sink,
    ) -> bool {
        let (ring, peer) = (segment.ring(index), self.senders[usize::from(index)]);
        let (consumer, link) = (&mut self.rings[usize::from(index)], &mut links[peer]);
        let (start, mut long) = (consumer.position(), 0);
        let answer_is_likely = self.partner.takes_turns(index, link);
        while consumer.position() - start < lines
            && let Some(record) = consumer.peek(ring)
            && record.sequence == link.received
        {
            link.received = link.received.wrapping_add(1);
            if record.len == 0 {
                consumer.take(ring, record, |_| ());
                link.ring_in = None;
                self.free_ring(index, segment);
                return true;
            }
            let is_long = record.kind == Kind::Ticket;
            if is_long {
                // The next ticket then crosses during this frame's copy.
                ring.prefetch(consumer.position() + 1, 1, Intent::Read);
                let redeem = |ticket: &[u8]| link.redeem(peer, ticket, segment, sink);
                self.malformed += u64::from(consumer.take(ring, record, redeem).is_none());
            } else {
                if (consumer.position() - start) % (BACKLOG_AHEAD / 2) == 1 {
                    fetch_backlog(ring, consumer);
                }
                consumer.take(ring, record, |frame| link.deliver(peer, frame, sink));
            }
            if lines == RING_BATCH && ends_batch(is_long, &mut long, sink) {
                break;
            }
        }
        if answer_is_likely {
            // After one line, the application's next frame is too far off, but the engine's is not.
            link.prepare_ring(consumer.watched.max(sink.has_answers().into()));
        }
        consumer.release(ring);
        consumer.position() != start
    }

    fn ring_is_next(&self, link: &Link, segment: &Segment) -> bool {
        let head = |index| self.rings[usize::from(index)].peek(segment.ring(index));
        link.ring_in.and_then(head).is_some_and(|record| record.sequence == link.received)
    }

    /// Takes all that `peer` has left in its ring.
    pub fn catch_up(
        &mut self,
        peer: Peer,
        segment: &Segment,
        links: &mut Links,
        sink: &mut impl Sink,
    ) {
        if let Some(index) = links[peer].ring_in {
            self.drain_ring(index, Ring::LINES, segment, links, sink);
        }
    }

    pub fn free_ring(&mut self, index: u8, segment: &Segment) {
        self.active &= !(1 << index);
        self.rings[usize::from(index)].release(segment.ring(index));
        // Release: pairs with the Acquire of the next claim, which then reads the head.
        segment.ring(index).store(Word::Holder, 0, Release);
    }

    /// Frees the rings whose senders died between claiming them and saying so. The inbox must have
    /// been drained since the claims were made, or one of them might still be announced.
    pub fn free_abandoned_rings(&mut self, segment: &Segment) {
        for index in bits(!self.active & ((1 << RINGS) - 1)) {
            let holder = segment.ring(index).load(Word::Holder, Relaxed);
            if holder != 0 && !life::is_alive(holder) && !self.inbox_has_more(segment) {
                self.free_ring(index, segment);
            }
        }
    }

    /// Takes up to `lines` from the inbox, and calls `gone` for each sender that says goodbye.
    #[inline(never)]
    pub fn drain_inbox(
        &mut self,
        lines: u64,
        segment: &Segment,
        links: &mut Links,
        sink: &mut impl Sink,
        mut gone: impl FnMut(Peer, Fault),
    ) {
        let (inbox, mut consumer) = (segment.inbox(), self.inbox);
        let (start, mut long) = (consumer.position(), 0);
        while consumer.position() - start < lines
            && let Some(record) = consumer.peek(inbox)
        {
            let (before, mut is_early) = (consumer, false);
            consumer.take(inbox, record, |bytes| {
                let Ok((envelope, frame)) = Envelope::read_from_prefix(bytes) else {
                    return self.malformed += 1;
                };
                let who = envelope.sender();
                let peer = links.find(who).unwrap_or_else(|| links.add(who, envelope.segment));
                if record.sequence != links[peer].received {
                    // An ordinary poll goes on to the rings, and takes no more there than is wanted.
                    is_early = lines == INBOX_BATCH
                        && sink.wants_one()
                        && self.ring_is_next(&links[peer], segment);
                    if is_early {
                        return;
                    }
                    self.catch_up(peer, segment, links, sink);
                }
                let link = &mut links[peer];
                link.received = record.sequence.wrapping_add(1);
                if !std::mem::replace(&mut link.introduced, true) {
                    sink.met(peer, who);
                }
                match envelope.content() {
                    Some(Content::Frame) if record.kind == Kind::Ticket => {
                        let redeemed = link.redeem(peer, frame, segment, sink);
                        self.malformed += u64::from(redeemed.is_none());
                    }
                    Some(Content::Frame) => link.deliver(peer, frame, sink),
                    Some(Content::Goodbye) => gone(peer, Fault::Closed),
                    Some(Content::Claimed(index))
                        if link.ring_in.is_none() && self.active & 1 << index == 0 =>
                    {
                        link.ring_in = Some(index);
                        self.senders[usize::from(index)] = peer;
                        self.active |= 1 << index;
                    }
                    _ => self.malformed += 1,
                }
            });
            if is_early {
                consumer = before;
                break;
            }
            // At once, so that the sender fills this space while we copy the next record out.
            consumer.release(inbox);
            let is_long = record.kind == Kind::Ticket || record.len >= BULK;
            if lines == INBOX_BATCH && ends_batch(is_long, &mut long, sink) {
                break;
            }
        }
        self.inbox = consumer;
    }
}

/// Counts a frame that `is_long`, and says whether the lane's turn should end with it. A request
/// for the rest of a long message has to be out before its first part runs dry.
#[inline(always)]
fn ends_batch(is_long: bool, long: &mut u32, sink: &impl Sink) -> bool {
    *long += u32::from(is_long);
    sink.has_enough() || is_long && (*long == LONG_BATCH || sink.has_answers())
}

/// The records of one line each at the head of a ring.
struct Lines<'a> {
    ring: Ring<'a>,
    consumer: Consumer,
    sequence: u16,
}

impl Run for Lines<'_> {
    #[inline(always)]
    fn offer(&mut self, take: impl FnOnce(&[u8]) -> Option<()>) -> Option<()> {
        self.consumer.take_line(self.ring, self.sequence, take)?;
        self.sequence = self.sequence.wrapping_add(1);
        Some(())
    }
}

#[inline(always)]
fn fetch_backlog(ring: Ring, consumer: &Consumer) {
    // In two halves, so that few are missed where the ring wraps.
    for ahead in [0, BACKLOG_AHEAD / 2] {
        ring.prefetch(consumer.position() + ahead, BACKLOG_AHEAD / 2, Intent::Read);
    }
}

#[inline(always)]
fn bits(mut set: u32) -> impl Iterator<Item = u8> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as u8);
        set &= set.wrapping_sub(1);
        lowest
    })
}
