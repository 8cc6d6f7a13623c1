//! The receiving half of a stream: ordering, reassembly, credits and acknowledgements.
//!
//! A frame that is whole, in order and awaited by a polling application is lent straight from the
//! receive buffer. Anything else is copied, so that the buffer can always go back at once.

use platform::heap;
use transport::{Fault, Flow, MAX_FRAME, Peer, Sink};

use super::send::MAX_WINDOW;
use super::store::{self, List, NONE, Store};
use super::{Event, Full, Protocol, State, Wire, before};
use crate::packet::{Body, FIRST_SEQUENCE, Header, Packet, Probe, flag};

/// Credits stop when this much from one peer waits for the application.
const BACKLOG: u32 = 1 << 20;
/// What a waiting frame counts for, besides its bytes.
const FRAME_COST: u32 = 64;
/// How far ahead a segment may lie: a window, and a frame that RC began at the end of it.
const HORIZON: u32 = 3 * MAX_WINDOW as u32;

pub struct Inbound {
    pub expected: u32,
    /// The end of the last frame that the application saw.
    processed: u32,
    /// Segments that came ahead of `expected`, in order.
    early: List,
    /// The start of a frame.
    partial: store::Id,
    /// The cost of the frames that wait for the application.
    backlog: u32,
    /// The round in which it was last counted as a sender.
    round: u16,
    /// Packets since the last report.
    pub owed: u8,
    /// An acknowledgement goes at the next flush.
    pub prompt: bool,
    /// It is on the list for a delayed acknowledgement.
    pub listed: bool,
    /// The application knows who this is.
    pub met: bool,
}

/// Shares the receive queue among those who have sent lately.
pub struct Credits {
    /// A quarter of the queue is held back for newcomers and acknowledgements.
    buffers: u32,
    round: u16,
    /// Packets until the next round.
    left: u32,
    senders: u32,
    share: u8,
    /// What may wait for the application, from each peer.
    backlog: u32,
}

impl Credits {
    pub fn new(receive_buffers: usize) -> Self {
        let buffers = (receive_buffers * 3 / 4).max(1) as u32;
        let mut credits =
            Self { buffers, round: 0, left: 0, senders: 0, share: 0, backlog: BACKLOG };
        credits.next_round();
        credits
    }

    #[inline(always)]
    fn count(&mut self, round: &mut u16) {
        if *round != self.round {
            *round = self.round;
            self.senders += 1;
            self.share = self.share.min(self.fair_share());
        }
        self.left -= 1;
        if self.left == 0 {
            self.next_round();
        }
    }

    fn fair_share(&self) -> u8 {
        (self.buffers / self.senders.max(1)).clamp(1, MAX_WINDOW.into()) as u8
    }

    #[cold]
    fn next_round(&mut self) {
        self.share = self.fair_share();
        (self.round, self.left, self.senders) = (self.round.wrapping_add(1), 4 * self.buffers, 0);
    }
}

impl Inbound {
    pub const NEW: Self = Self {
        expected: FIRST_SEQUENCE,
        processed: FIRST_SEQUENCE,
        early: List::EMPTY,
        partial: NONE,
        backlog: 0,
        round: 0,
        owed: 0,
        prompt: false,
        listed: false,
        met: false,
    };

    #[inline(always)]
    pub fn credit(&self, credits: &Credits, segment: u16) -> u8 {
        if self.backlog == 0 {
            return credits.share;
        }
        let room = credits.backlog.saturating_sub(self.backlog) / (u32::from(segment) + FRAME_COST);
        room.min(credits.share.into()) as u8
    }

    #[inline(always)]
    pub fn lag(&self) -> u16 {
        self.expected.wrapping_sub(self.processed).try_into().unwrap_or(u16::MAX)
    }

    /// A header has gone out. Only a full acknowledgement tells of gaps.
    #[inline(always)]
    pub fn reported(&mut self) {
        self.owed = 0;
        if self.prompt {
            self.prompt = !self.early.is_empty();
        }
    }

    /// Drops what can no longer become a frame.
    pub fn abandon(&mut self, store: &mut Store) {
        store.clear(&mut self.early);
        if self.partial != NONE {
            store.release(std::mem::replace(&mut self.partial, NONE));
        }
        (self.owed, self.prompt) = (0, false);
    }
}

impl Protocol {
    /// While the heap is short, peers whose frames are waiting get no more credit.
    pub fn set_short_of_memory(&mut self, short: bool) {
        self.credits.backlog = if short { 0 } else { BACKLOG };
    }

    /// Takes in a packet from either carrier. With no `sink`, frames are kept for
    /// [`deliver`](Self::deliver). Flush after a batch.
    #[inline(always)]
    pub fn receive(&mut self, bytes: &[u8], wire: &mut impl Wire, sink: Option<&mut impl Sink>) {
        let Ok(packet) = Packet::parse(bytes) else { return self.drop_packet() };
        let Some(peer) = self.sender_of(&packet, wire) else { return self.drop_packet() };
        let header = packet.header;
        if let Body::Reset(why) = packet.body {
            return self.on_reset(peer, why, wire);
        }
        let remote = &mut self.peers[peer.index()];
        remote.timer.hear();
        let same_epoch = header.epoch == remote.promotion.epoch;
        let current = self.on_report(peer, header);
        if !same_epoch {
            self.on_epoch(peer, header.epoch.get(), wire);
        }
        match packet.body {
            Body::Data(data) => self.on_data(peer, header, data, wire, sink),
            _ => self.on_control(peer, &packet, current, wire),
        }
    }

    #[cold]
    fn drop_packet(&mut self) {
        self.counters.packets_dropped += 1;
    }

    fn on_control(&mut self, peer: Peer, packet: &Packet, current: bool, wire: &mut impl Wire) {
        match packet.body {
            Body::Ack { early, answers } if current => {
                if early != 0 || answers.is_some() {
                    self.on_gaps(peer, early, answers);
                }
                if let Some(probe) = answers {
                    self.peers[peer.index()].timer.measure(probe.time.get(), self.now);
                    self.check_conn(peer, probe, wire);
                }
            }
            Body::Probe(probe) => {
                // With no room for the answer, the peer will ask again.
                let _ = self.acknowledge(peer, Some(probe), wire);
            }
            Body::Offer(stage, end) => {
                self.on_offer(peer, packet.header.epoch.get(), stage, end, wire);
            }
            Body::Bye => self.on_bye(peer, wire),
            Body::Ack { .. } | Body::Data(_) | Body::Reset(_) => {}
        }
    }

    #[inline(always)]
    fn on_data(
        &mut self,
        peer: Peer,
        header: &Header,
        data: &[u8],
        wire: &mut impl Wire,
        sink: Option<&mut impl Sink>,
    ) {
        // A reply must not overtake the completion of what it answers: if it does, Intel MPI
        // hangs in `MPI_Win_free` on a dynamic window.
        let sink = sink.and_then(|sink| {
            while let Some(&Event::Done(token)) = self.events.front() {
                self.events.pop_front();
                sink.done(token);
            }
            self.events.is_empty().then_some(sink)
        });
        let remote = &mut self.peers[peer.index()];
        let segments = remote.segments(data.len());
        let inbound = &mut remote.inbound;
        remote.promotion.active_at = self.now;
        self.credits.count(&mut inbound.round);
        inbound.owed = inbound.owed.saturating_add(1);
        let direct = header.sequence == inbound.expected
            && header.flags & flag::LAST != 0
            // Nothing is half assembled, and nothing waits for the application.
            && inbound.processed == inbound.expected
            && inbound.early.is_empty()
            && inbound.met;
        let mut prompt = header.flags & flag::PROMPT != 0 || inbound.owed >= self.credits.share;
        let is_taken = direct && sink.is_some_and(|sink| sink.frame(peer, data) != Flow::Decline);
        let remote = match is_taken {
            true => {
                inbound.expected = inbound.expected.wrapping_add(segments);
                inbound.processed = inbound.expected;
                remote
            }
            false => {
                match self.keep(peer, header, data) {
                    Ok(in_order) => prompt |= !in_order,
                    Err(cause) => return self.give_up(peer, cause, wire),
                }
                &mut self.peers[peer.index()]
            }
        };
        if prompt {
            remote.inbound.prompt = true;
            remote.make_ready(peer, &mut self.ready);
        } else if !remote.inbound.listed {
            remote.inbound.listed = true;
            self.timers.owing.push(peer);
        }
    }

    /// Copies a packet's segments. False if the sender should hear of a gap or a repeat.
    fn keep(&mut self, peer: Peer, header: &Header, data: &[u8]) -> Result<bool, Fault> {
        let remote = &self.peers[peer.index()];
        let (segment, segments) = (usize::from(remote.segment), remote.segments(data.len()));
        if header.flags & flag::LAST == 0 && data.len() != segment {
            return Err(Fault::Protocol);
        }
        let in_order =
            header.sequence == remote.inbound.expected && remote.inbound.early.is_empty();
        for (place, bytes) in (0..).zip(data.chunks(segment)) {
            let sequence = header.sequence.get().wrapping_add(place);
            let flags = if place + 1 == segments { header.flags } else { 0 };
            let has_memory = self.reserve_segment(peer, bytes.len());
            let inbound = &mut self.peers[peer.index()].inbound;
            if before(sequence, inbound.expected) {
                continue;
            }
            if sequence.wrapping_sub(inbound.expected) >= HORIZON
                || inbound.backlog > 2 * BACKLOG
                || !has_memory
            {
                self.drop_packet();
                return Ok(false);
            }
            if sequence == inbound.expected {
                self.assemble(peer, bytes, flags)?;
                self.assemble_early(peer)?;
            } else if self.store.iter(inbound.early).all(|held| held.start != sequence) {
                let (id, buffer) = self.store.take();
                buffer.bytes.extend_from_slice(bytes);
                (buffer.start, buffer.flags) = (sequence, flags);
                self.store.insert(&mut inbound.early, id, |held| before(sequence, held.start));
            }
        }
        Ok(in_order)
    }

    /// Whether there is memory to keep a segment, and to assemble those that came early.
    fn reserve_segment(&mut self, peer: Peer, len: usize) -> bool {
        let Inbound { partial, early, .. } = self.peers[peer.index()].inbound;
        (partial == NONE || self.store[partial].bytes.try_reserve(len).is_ok())
            && self.store.reserve(len)
            && self.reserve_event()
            && (early.is_empty() || heap::has_room())
    }

    fn assemble_early(&mut self, peer: Peer) -> Result<(), Fault> {
        loop {
            let Inbound { early, expected, .. } = &mut self.peers[peer.index()].inbound;
            let Some(id) = self.store.pop_if(early, |held| held.start == *expected) else {
                return Ok(());
            };
            let bytes = std::mem::take(&mut self.store[id].bytes);
            let outcome = self.assemble(peer, &bytes, self.store[id].flags);
            self.store[id].bytes = bytes;
            self.store.release(id);
            outcome?;
        }
    }

    /// Adds the expected segment to its frame.
    fn assemble(&mut self, peer: Peer, bytes: &[u8], flags: u8) -> Result<(), Fault> {
        let inbound = &mut self.peers[peer.index()].inbound;
        inbound.expected = inbound.expected.wrapping_add(1);
        if self.closing {
            // Nobody will look, and a peer that is closing too must not wait for room.
            return Ok(());
        }
        if inbound.partial == NONE {
            inbound.partial = self.store.take().0;
        }
        let frame = &mut self.store[inbound.partial];
        if frame.bytes.len() + bytes.len() > MAX_FRAME {
            return Err(Fault::Protocol);
        }
        frame.bytes.extend_from_slice(bytes);
        if flags & flag::LAST != 0 {
            (frame.end, frame.flags) = (inbound.expected, flags);
            inbound.backlog += frame.bytes.len() as u32 + FRAME_COST;
            let frame = std::mem::replace(&mut inbound.partial, NONE);
            self.events.push_back(Event::Frame(peer, frame));
        }
        Ok(())
    }

    pub(super) fn deliver_kept(&mut self, peer: Peer, id: store::Id, sink: &mut impl Sink) -> Flow {
        let (remote, frame) = (&mut self.peers[peer.index()], &self.store[id]);
        let flow = sink.frame(peer, &frame.bytes);
        if flow == Flow::Decline {
            return flow;
        }
        let inbound = &mut remote.inbound;
        let throttled = inbound.backlog > self.credits.backlog / 2;
        inbound.backlog -= frame.bytes.len() as u32 + FRAME_COST;
        inbound.processed = frame.end;
        if (throttled || frame.flags & flag::PROMPT != 0) && remote.state != State::Lost {
            inbound.prompt = true;
            remote.make_ready(peer, &mut self.ready);
        }
        self.store.release(id);
        flow
    }

    /// Drops all that waits for an application that has closed, which opens every window.
    pub(super) fn drop_backlog(&mut self) {
        while let Some(event) = self.events.pop_front() {
            if let Event::Frame(peer, id) = event {
                self.store.release(id);
                self.peers[peer.index()].inbound.backlog = 0;
            }
        }
    }

    pub(super) fn acknowledge(
        &mut self,
        peer: Peer,
        answers: Option<&Probe>,
        wire: &mut impl Wire,
    ) -> Result<(), Full> {
        let inbound = &self.peers[peer.index()].inbound;
        let places = self.store.iter(inbound.early).map(|p| p.start.wrapping_sub(inbound.expected));
        let early = places.fold(0, |bits, place| bits | 1u64.unbounded_shl(place));
        self.control(peer, Body::Ack { early, answers }, wire)?;
        self.peers[peer.index()].inbound.prompt = false;
        self.counters.ud_acks += 1;
        Ok(())
    }
}
