//! Putting records into a peer's segment.
//!
//! A short frame goes into our private ring there, if we hold one and it has room. So does the
//! ticket of a long frame that has found a cell. Everything else goes into the inbox. One sequence
//! counts both, which lets the receiver restore the order.

use std::sync::atomic::Ordering::{Relaxed, Release};

use transport::{Again, Fault, MAX_FRAME, Notify, Path, Peer, Sent, Sink, crowd};
use zerocopy::IntoBytes;

use crate::cells::Ends;
use crate::envelope::{Content, Envelope};
use crate::link::{Awaited, Link};
use crate::ring::{Intent, Kind, Memory, Producer, Turn, Word};
use crate::segment::{Claim, Inbox, RINGS, Ring};
use crate::{Shm, life};

/// Short frames to one peer after which we look for a free ring there.
const BUSY: u8 = 16;

/// After this many frames with none coming back, we take lines from the receiver ahead of need.
/// In an exchange of single messages that would only put a miss in the receiver's way.
const BURST: u8 = 2;
const WRITE_AHEAD: u64 = 2;

/// Tries for the inbox before giving up for now. A holder that is running needs far less.
const TURN_SPINS: u32 = 256;

impl Link {
    /// Has the next `lines` of our ring cross while the frame for them is still being made.
    #[inline(always)]
    pub fn prepare_ring(&self, lines: u64) {
        if let Some((claim, producer)) = &self.ring_out {
            producer.prepare(claim.ring(), lines);
        }
    }

    /// Returns the ring, and the position at which the frame ends.
    #[inline(always)]
    pub fn push_to_ring(&mut self, kind: Kind, head: &[u8], body: &[u8]) -> Option<(u8, u64)> {
        let (claim, producer) = self.ring_out.as_mut()?;
        let (ring, header) = (claim.ring(), claim.header());
        if head.len() + body.len() > Ring::LONGEST || header.is_closed() {
            return None;
        }
        let end = producer.push(ring, self.sent, kind, [&[], head, body])?;
        self.sent = self.sent.wrapping_add(1);
        if self.unanswered < BURST {
            self.unanswered += 1;
        } else {
            ring.prefetch(end.wrapping_add(WRITE_AHEAD), 1, Intent::Write);
        }
        header.wake();
        Some((claim.index, end))
    }
}

impl Shm {
    #[inline(always)]
    pub(crate) fn send_frame(
        &mut self,
        to: Peer,
        head: &[u8],
        body: &[u8],
        notify: Notify,
    ) -> Result<Sent, Again> {
        let (ring, end) = match self.links[to].push_to_ring(Kind::Inline, head, body) {
            Some((ring, end)) => (Some(ring), end),
            None => self.send_past_ring(to, head, body)?,
        };
        let Notify::Processed(token) = notify else {
            return Ok(Sent { path: Path::Shm, pending: false });
        };
        let link = &mut self.links[to];
        if !std::mem::replace(&mut link.listed, true) {
            self.awaiting.push(to);
        }
        link.awaited.push_back(Awaited { ring, end, token });
        self.nap = crate::SHORTEST_NAP;
        Ok(Sent { path: Path::Shm, pending: true })
    }

    /// Returns the ring that took the record, or `None` for the inbox, and where the record ends.
    #[inline(never)]
    fn send_past_ring(
        &mut self,
        to: Peer,
        head: &[u8],
        body: &[u8],
    ) -> Result<(Option<u8>, u64), Again> {
        let (link, len) = (&mut self.links[to], head.len() + body.len());
        link.prepare_ring(1);
        // A peer that knows of us frees our cells if we die.
        let theirs = link.segment.as_deref().filter(|_| link.has_begun && len > Ring::LONGEST);
        let ends =
            theirs.map(|theirs| Ends { us: (self.who, &self.segment), them: (link.who, theirs) });
        let ticket = ends.and_then(|ends| link.shuttle.load(ends, link.introduced, head, body));
        let Some(ticket) = ticket else {
            // The inbox is the slower way, so a long stream waits for the cells that it has.
            if len > MAX_FRAME && ends.is_some_and(Ends::use_any) {
                self.blocked_on = Some(to);
                return Err(Again);
            }
            return Ok((None, self.send_by_inbox(to, Kind::Inline, head, body)?));
        };
        if let Some((ring, end)) = link.push_to_ring(Kind::Ticket, ticket.as_bytes(), &[]) {
            self.nap = crate::SHORTEST_NAP;
            return Ok((Some(ring), end));
        }
        let sent = self.send_by_inbox(to, Kind::Ticket, ticket.as_bytes(), &[]);
        if let (Err(Again), Link { who, segment: Some(theirs), .. }) = (sent, &self.links[to]) {
            Ends { us: (self.who, &self.segment), them: (*who, theirs) }.withdraw(ticket);
        }
        Ok((None, sent?))
    }

    #[inline(never)]
    fn send_by_inbox(
        &mut self,
        to: Peer,
        kind: Kind,
        head: &[u8],
        body: &[u8],
    ) -> Result<u64, Again> {
        let Some(end) = self.push_to_inbox(to, Content::Frame, kind, head, body) else {
            self.blocked_on = Some(to);
            return Err(Again);
        };
        self.nap = crate::SHORTEST_NAP;
        let link = &mut self.links[to];
        if link.ring_out.is_none() && head.len() + body.len() <= Ring::LONGEST {
            link.heat += 1;
            if link.heat == BUSY {
                link.heat = 0;
                self.claim_ring(to);
            }
        }
        Ok(end)
    }

    #[inline]
    pub(crate) fn push_to_inbox(
        &mut self,
        to: Peer,
        content: Content,
        kind: Kind,
        head: &[u8],
        body: &[u8],
    ) -> Option<u64> {
        let envelope = Envelope::new(self.who, self.segment.id(), content);
        let link = &mut self.links[to];
        let reached = link.reach().and_then(|segment| match segment {
            Some(segment) if segment.header().is_closed() => Err(Fault::Closed),
            _ => Ok(()),
        });
        reached.map_err(|cause| self.doomed.entry(to).or_insert(cause)).ok()?;
        let (segment, sequence) = (link.segment.as_ref()?, link.sent);
        let mut turn = take_turn(segment.inbox(), self.life.name())?;
        let end = turn.producer.push(
            segment.inbox(),
            sequence,
            kind,
            [envelope.as_bytes(), head, body],
        )?;
        drop(turn);
        segment.header().wake();
        (link.sent, link.has_begun) = (sequence.wrapping_add(1), true);
        Some(end)
    }

    #[cold]
    fn claim_ring(&mut self, to: Peer) {
        let Some(segment) = self.links[to].segment.clone() else { return };
        let claim = |&index: &u8| {
            let ring = segment.ring(index);
            ring.load(Word::Holder, Relaxed) == 0
                && ring.exchange_holder(0, self.life.name()).is_ok()
        };
        let Some(index) = (0..RINGS as u8).find(claim) else { return };
        if self.push_to_inbox(to, Content::Claimed(index), Kind::Inline, &[], &[]).is_none() {
            return segment.ring(index).store(Word::Holder, 0, Release);
        }
        let producer = Producer::resume(segment.ring(index));
        self.links[to].ring_out = Some((Claim::new(segment, index), producer));
        self.holding.push(to);
        self.stats.rings_claimed += 1;
    }

    /// Gives back each ring that has carried nothing since the last call, for a busier sender.
    pub(crate) fn return_idle_rings(&mut self) {
        let mut holding = std::mem::take(&mut self.holding);
        holding.retain(|&peer| {
            let link = &mut self.links[peer];
            let idle = std::mem::replace(&mut link.sent_at_tick, link.sent) == link.sent;
            if idle
                && link.awaited.is_empty()
                && link.push_to_ring(Kind::Inline, &[], &[]).is_some()
            {
                link.ring_out = None;
            }
            link.ring_out.is_some()
        });
        self.holding = holding;
    }

    /// Reports the frames that receivers have moved past. They do nothing to tell us, so the news
    /// can be neither blocked nor forgotten.
    #[inline(never)]
    pub(crate) fn report_processed(&mut self, sink: &mut impl Sink) -> bool {
        let mut any = false;
        self.awaiting.retain(|&peer| {
            let link = &mut self.links[peer];
            any |= link.report_processed(sink);
            link.listed = !link.awaited.is_empty();
            link.listed
        });
        any
    }
}

#[inline(always)]
fn take_turn(inbox: Inbox<'_>, me: u64) -> Option<Turn<Inbox<'_>>> {
    Turn::take(inbox, me).ok().or_else(|| wait_for_turn(inbox, me))
}

#[cold]
fn wait_for_turn(inbox: Inbox<'_>, me: u64) -> Option<Turn<Inbox<'_>>> {
    for _ in 0..if crowd::is_crowded() { TURN_SPINS / 8 } else { TURN_SPINS } {
        std::hint::spin_loop();
        if inbox.load(Word::Holder, Relaxed) == 0
            && let Ok(turn) = Turn::take(inbox, me)
        {
            return Some(turn);
        }
    }
    match Turn::take(inbox, me) {
        Ok(turn) => Some(turn),
        Err(holder) if life::is_alive(holder) => None,
        Err(dead) => Turn::inherit(inbox, dead, me).ok(),
    }
}
