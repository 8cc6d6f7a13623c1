//! What a context knows of each local peer, from its first message until it is lost.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Instant;

use rustc_hash::FxHashMap;
use slab::Slab;
use transport::{Fault, Identity, Peer, Sink, Token};
use zerocopy::FromBytes;

use crate::cells::Ticket;
use crate::ring::{Memory, Producer, Word};
use crate::segment::{Claim, Segment};
use crate::shuttle::Shuttle;
use crate::{life, sysv};

pub struct Link {
    pub who: Identity,
    segment_id: sysv::Id,
    /// Attached once there is something to send or to ask.
    pub segment: Option<Arc<Segment>>,
    /// The sequence numbers of the next record out and in.
    pub sent: u16,
    pub received: u16,
    /// We have sent a record, from which the peer knows of us.
    pub has_begun: bool,
    /// The ring that we hold in the peer's segment.
    pub ring_out: Option<(Claim, Producer)>,
    /// The ring that the peer holds in ours.
    pub ring_in: Option<u8>,
    pub shuttle: Shuttle,
    /// Frames put in `ring_out` since the last one came in.
    pub unanswered: u8,
    /// Short frames that went to the inbox for want of a ring.
    pub heat: u8,
    /// `sent` at the last tick, to tell whether `ring_out` is idle.
    pub sent_at_tick: u16,
    /// Frames whose processing the engine wants to hear of, oldest first.
    pub awaited: VecDeque<Awaited>,
    /// It is in `Shm::awaiting`.
    pub listed: bool,
    /// The engine has been told who this is.
    pub introduced: bool,
    pub cma_failed: bool,
    /// Why we can never send to it, although it lives.
    pub barred: Option<Fault>,
    /// Since when attaching has failed for lack of resources.
    starved_since: Option<Instant>,
}

pub struct Awaited {
    /// The ring that the frame is in, or `None` for the inbox.
    pub ring: Option<u8>,
    pub end: u64,
    pub token: Token,
}

impl Link {
    /// The peer's segment, or `None` while a shortage of mappings may yet pass.
    pub fn reach(&mut self) -> Result<Option<&Arc<Segment>>, Fault> {
        if self.segment.is_none() {
            match Segment::attach(self.segment_id, self.who) {
                Ok(segment) => self.segment = Some(segment),
                Err(Fault::Exhausted) => {
                    if self.starved_since.get_or_insert_with(Instant::now).elapsed().as_secs() > 0 {
                        self.starved_since = None;
                        log::error!(
                            "cannot map the shared memory of peer {}: raise vm.max_map_count or \
                             `ulimit -v`",
                            self.who
                        );
                        return Err(Fault::Exhausted);
                    }
                }
                // It was on this host when we learnt of it.
                Err(Fault::Unreachable) => return Err(Fault::Gone),
                Err(cause) => return Err(cause),
            }
        }
        Ok(self.segment.as_ref())
    }

    /// Reports the awaited frames that the peer has moved past. True if there were any.
    #[inline(always)]
    pub fn report_processed(&mut self, sink: &mut impl Sink) -> bool {
        report_processed(&mut self.awaited, self.segment.as_deref(), sink)
    }

    /// Passes a frame from the peer on, after the news of ours that it may be the answer to.
    #[inline(always)]
    pub fn deliver(&mut self, peer: Peer, frame: &[u8], sink: &mut impl Sink) {
        if !self.awaited.is_empty() {
            self.report_processed(sink);
        }
        self.unanswered = 0;
        sink.frame(peer, frame);
    }

    /// [`deliver`](Self::deliver) for the frame in a cell. `None` if `ticket` names none.
    #[inline(never)]
    pub fn redeem(
        &mut self,
        peer: Peer,
        ticket: &[u8],
        ours: &Segment,
        sink: &mut impl Sink,
    ) -> Option<()> {
        let ticket = Ticket::read_from_bytes(ticket).ok()?;
        let theirs = self.segment.as_deref();
        let cell = self.shuttle.find(ours, theirs, ticket)?;
        let frame = cell.frame(ticket);
        if !self.awaited.is_empty() {
            report_processed(&mut self.awaited, theirs, sink);
        }
        self.unanswered = 0;
        sink.frame(peer, frame);
        cell.free();
        Some(())
    }

    /// Asks the kernel whether the peer is still there.
    pub fn check(&mut self) -> Result<(), Fault> {
        let segment = match self.reach() {
            Ok(Some(segment)) => segment,
            // Its segment is there, and it may still send to us.
            Ok(None) | Err(Fault::OtherUser) => return Ok(()),
            Err(cause) => return Err(cause),
        };
        // In this order, so that a peer that closes and then exits is not said to have died.
        let alive = life::is_alive(segment.header().life.load(Relaxed));
        match (segment.header().is_closed(), alive) {
            (true, _) => Err(Fault::Closed),
            (false, false) => Err(Fault::Died),
            (false, true) => Ok(()),
        }
    }
}

#[inline(never)]
fn report_processed(
    awaited: &mut VecDeque<Awaited>,
    segment: Option<&Segment>,
    sink: &mut impl Sink,
) -> bool {
    let (Some(segment), before) = (segment, awaited.len()) else { return false };
    let head = |ring| match ring {
        Some(index) => segment.ring(index).load(Word::Head, Acquire),
        None => segment.inbox().load(Word::Head, Acquire),
    };
    while let Some(frame) = awaited.pop_front_if(|frame| head(frame.ring) >= frame.end) {
        sink.done(frame.token);
    }
    awaited.len() != before
}

#[derive(Default)]
pub struct Links {
    slots: Slab<Link>,
    by_identity: FxHashMap<Identity, Peer>,
}

impl Links {
    #[inline]
    pub fn find(&self, who: Identity) -> Option<Peer> {
        self.by_identity.get(&who).copied()
    }

    #[cold]
    pub fn add(&mut self, who: Identity, segment_id: sysv::Id) -> Peer {
        let peer = Peer(self.slots.insert(Link {
            who,
            segment_id,
            segment: None,
            sent: 0,
            received: 0,
            has_begun: false,
            ring_out: None,
            ring_in: None,
            shuttle: Shuttle::default(),
            unanswered: 0,
            heat: 0,
            sent_at_tick: 0,
            awaited: VecDeque::new(),
            listed: false,
            introduced: false,
            cma_failed: false,
            barred: None,
            starved_since: None,
        }) as u32);
        self.by_identity.insert(who, peer);
        peer
    }

    pub fn remove(&mut self, peer: Peer) {
        self.by_identity.remove(&self.slots.remove(peer.index()).who);
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: Peer) -> Option<&mut Link> {
        self.slots.get_mut(peer.index())
    }

    pub fn iter(&self) -> impl Iterator<Item = (Peer, &Link)> {
        self.slots.iter().map(|(index, link)| (Peer(index as u32), link))
    }

    pub fn contains(&self, peer: Peer) -> bool {
        self.slots.contains(peer.index())
    }

    /// Every handle is below this.
    pub fn bound(&self) -> u32 {
        self.slots.capacity() as u32
    }
}

impl Index<Peer> for Links {
    type Output = Link;

    #[inline(always)]
    fn index(&self, peer: Peer) -> &Link {
        &self.slots[peer.index()]
    }
}

impl IndexMut<Peer> for Links {
    #[inline(always)]
    fn index_mut(&mut self, peer: Peer) -> &mut Link {
        &mut self.slots[peer.index()]
    }
}
