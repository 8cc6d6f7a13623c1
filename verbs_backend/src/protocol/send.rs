//! The sending half of a stream: queueing, windows, and what the peer has acknowledged.
//!
//! In flight, whatever went by UD comes before whatever went by RC. Each has its own credit, which
//! counts packets.

use platform::copy;
use transport::{Again, MAX_HEAD, Notify, Path, Peer};
use zerocopy::{Immutable, IntoBytes};

use super::credits::{CROWDED, FIRST_CREDIT};
use super::repair::Repair;
use super::store::{self, List, NONE};
use super::{Carrier, Event, Full, Protocol, Remote, State, TINY_PACKET, Wire, before, path};
use crate::packet::{FIRST_SEQUENCE, Header, flag, kind};

/// The most datagrams that a receiver allows, which is what one acknowledgement can describe.
pub const MAX_WINDOW: u8 = 64;
/// A peer's queue takes no more frames once this many segments wait for credit.
const QUEUE_SEGMENTS: u32 = 128;
/// Past this many unacknowledged bytes in all, only empty queues take a frame.
const QUEUE_BYTES: usize = 8 << 20;
/// An adapter acknowledges each RC send with a packet of its own, and each takes one of few, large
/// receive buffers. That doubles what a message of up to this length costs.
const SHORT: usize = 256 + MAX_HEAD;
/// The longest frame that `send_tiny` takes.
const TINY: usize = TINY_PACKET - size_of::<Header>();

/// `acked <= rc_from <= sent <= next`, in the order of sequence numbers.
pub struct Outbound {
    pub acked: u32,
    /// The segments in flight from here on went by RC, and earlier ones by UD.
    pub rc_from: u32,
    pub sent: u32,
    next: u32,
    /// The end of the latest frame whose completion waits for an acknowledgement.
    awaited: u32,
    /// The frames that reach into `acked..next`.
    pub frames: List,
    /// The one that holds `sent`.
    unsent: store::Id,
    /// Frames that have arrived, and whose senders want to hear that they were processed.
    unprocessed: List,
    pub repair: Repair,
    credit: u8,
    rc_credit: u8,
    /// The RC packets in flight.
    rc_flight: u8,
    refused: bool,
}

/// What a packet that makes `flight` of its `window` says to the receiver.
#[inline(always)]
fn pressure(flight: u32, window: u32, has_waited: bool) -> u8 {
    if 2 * flight <= window {
        return 0;
    }
    let more = if flight > 1 || has_waited { flag::MORE } else { 0 };
    more | if flight >= window { flag::PROMPT } else { 0 }
}

impl Outbound {
    pub const NEW: Self = Self {
        acked: FIRST_SEQUENCE,
        rc_from: FIRST_SEQUENCE,
        sent: FIRST_SEQUENCE,
        next: FIRST_SEQUENCE,
        awaited: FIRST_SEQUENCE,
        frames: List::EMPTY,
        unsent: NONE,
        unprocessed: List::EMPTY,
        repair: Repair::NEW,
        credit: FIRST_CREDIT,
        rc_credit: FIRST_CREDIT,
        rc_flight: 0,
        refused: false,
    };

    /// Whether every frame has arrived.
    pub fn is_delivered(&self) -> bool {
        self.frames.is_empty()
    }

    /// Whether there is nothing more to hear about any frame.
    pub fn is_settled(&self) -> bool {
        self.frames.is_empty() && self.unprocessed.is_empty()
    }

    /// Whether a frame or a completion waits for an acknowledgement, which the peer's helper thread
    /// can give.
    pub fn is_held_up(&self) -> bool {
        self.unsent != NONE || before(self.acked, self.awaited)
    }

    /// Whether the peer's UD queue may have no room for more than our credit.
    pub fn is_crowded(&self) -> bool {
        self.credit < CROWDED
    }

    /// The credit of the carrier that the latest segment took.
    pub fn credit_in_use(&self) -> u8 {
        if self.rc_is_empty() { self.credit } else { self.rc_credit }
    }

    /// Whether nothing is in flight on RC, so that a short frame can go by UD and overtake nothing.
    #[inline(always)]
    pub fn rc_is_empty(&self) -> bool {
        self.rc_from == self.sent
    }

    #[inline(always)]
    fn ud_flight(&self) -> u32 {
        self.rc_from.wrapping_sub(self.acked)
    }

    #[inline(always)]
    fn ud_window(&self) -> u32 {
        self.credit.min(self.repair.pace).into()
    }

    /// Whatever was in flight goes again. The receiver drops what it has already.
    pub fn leave_rc(&mut self) {
        (self.sent, self.rc_from, self.unsent) = (self.acked, self.acked, self.frames.first);
        (self.repair.due, self.rc_flight, self.rc_credit) = (0, 0, FIRST_CREDIT);
    }

    /// Drops every frame, and returns how many bytes were unacknowledged.
    pub fn abandon(&mut self, store: &mut store::Store) -> usize {
        store.clear(&mut self.unprocessed);
        let bytes = store.clear(&mut self.frames);
        *self = Self::NEW;
        bytes
    }
}

impl Protocol {
    /// Queues a frame of 1 to `MAX_FRAME` bytes, and sends as much of it as the window allows.
    #[inline(never)]
    pub fn send(
        &mut self,
        to: Peer,
        head: &[u8],
        body: &[u8],
        notify: Notify,
        wire: &mut impl Wire,
    ) -> Result<Path, Again> {
        let len = head.len() + body.len();
        let has_memory = self.store.reserve_frame(len, || wire.send_buffers())
            && (notify == Notify::No || self.reserve_event());
        let remote = &mut self.peers[to.index()];
        let segments = remote.segments(len);
        let out = &mut remote.outbound;
        if out.next.wrapping_sub(out.sent) >= QUEUE_SEGMENTS
            || !has_memory
            || (self.unacked_bytes > QUEUE_BYTES && !out.is_delivered())
            || remote.state == State::Lost
        {
            out.refused = true;
            return Err(Again);
        }

        // A frame with no body may announce the end of an RDMA write, and so has to follow it. And
        // only on RC does the adapter tell of an arrival, whatever the peer is busy with.
        let is_short = segments == 1 && len <= SHORT && !body.is_empty();
        let short = is_short && self.config.ud_data && !matches!(notify, Notify::Arrived(_));
        let (id, buffer) = self.store.take_frame(head, body);
        buffer.start = out.next;
        out.next = out.next.wrapping_add(segments);
        (buffer.end, buffer.notify, buffer.short) = (out.next, notify, short);
        self.store.push(&mut out.frames, id);
        self.unacked_bytes += len;
        if out.unsent == NONE {
            out.unsent = id;
        }

        let on_rc = remote.promotion.up().is_some() && !(short && out.rc_is_empty());
        self.timers.start(to, &mut remote.timer);
        if !short && remote.count_traffic(segments, self.config.ud_data, self.now) {
            remote.make_ready(to, &mut self.ready);
        }
        let outcome = self.transmit(to, false, wire);
        let remote = &mut self.peers[to.index()];
        if outcome.is_err() {
            remote.make_ready(to, &mut self.ready);
        }
        if remote.timer.is_relaxed() && remote.outbound.is_held_up() {
            self.timers.hasten(to, &mut remote.timer);
        }
        Ok(path(
            remote.route,
            if on_rc || !self.config.ud_data { Carrier::Rc } else { Carrier::Ud },
        ))
    }

    /// [`send`](Self::send) for a tiny frame that wants no news, if it can go by UD now,
    /// to a peer that knows us. The packet leaves first, and is then kept in case it is lost.
    #[inline(always)]
    pub fn send_tiny(
        &mut self,
        to: Peer,
        head: &[u8],
        body: &[u8],
        wire: &mut impl Wire,
    ) -> Option<Path> {
        #[derive(IntoBytes, Immutable)]
        #[repr(C)]
        struct Tiny(Header, [u8; TINY]);

        let (remote, len) = (self.peers.get_mut(to.index())?, head.len() + body.len());
        let out = &remote.outbound;
        if body.is_empty() || len > TINY || !self.config.ud_data || !remote.confirmed {
            return None;
        }
        let (flight, window) = (out.ud_flight() + 1, out.ud_window());
        // With these equal, nothing waits and nothing is on RC.
        if out.rc_from != out.next || flight > window || !self.store.has_room(TINY) {
            return None;
        }
        let flags = kind::DATA | flag::LAST | pressure(flight, window, false);
        let mut packet = Tiny(remote.header(flags, out.next, self.backlog_limit), [0; TINY]);
        copy::slice(head, &mut packet.1);
        copy::slice(body, &mut packet.1[head.len()..]);
        wire.send_tiny(remote.route, &packet.as_bytes()[..size_of::<Header>() + len])?;

        let (id, buffer) = self.store.take();
        copy::refill(&mut buffer.bytes, &packet.1, len);
        let out = &mut remote.outbound;
        let end = out.next.wrapping_add(1);
        (buffer.start, buffer.end, buffer.notify, buffer.short) = (out.next, end, Notify::No, true);
        self.store.push(&mut out.frames, id);
        (out.next, out.sent, out.rc_from) = (end, end, end);
        self.timers.start(to, &mut remote.timer);
        self.unacked_bytes += len;
        remote.inbound.reported();
        Some(self.counters.count_packet(remote.route, Carrier::Ud))
    }

    /// Sends what was lost, and then what the windows allow.
    #[inline]
    pub(super) fn transmit(
        &mut self,
        peer: Peer,
        has_waited: bool,
        wire: &mut impl Wire,
    ) -> Result<(), Full> {
        if self.peers[peer.index()].outbound.repair.due != 0 {
            self.resend(peer, wire)?;
        }
        let Remote { confirmed, route, .. } = self.peers[peer.index()];
        let session_header = (!confirmed).then(|| self.session_header(peer, route.rail));
        let remote = &mut self.peers[peer.index()];
        while remote.outbound.unsent != NONE {
            let out = &remote.outbound;
            let frame = &self.store[out.unsent];
            let conn = remote.promotion.up().filter(|_| !(frame.short && out.rc_is_empty()));
            let (flight, window) = match conn {
                Some(_) => (u32::from(out.rc_flight) + 1, out.rc_credit.into()),
                None if self.config.ud_data => (out.ud_flight() + 1, out.ud_window()),
                None => break,
            };
            if flight > window {
                break;
            }
            let segment = usize::from(remote.segment);
            let offset = out.sent.wrapping_sub(frame.start) as usize * segment;
            let mut bytes = &self.store.bytes(frame)[offset..];
            let (mut end, mut flags) = (frame.end, flag::LAST);
            if conn.is_none() && bytes.len() > segment {
                (bytes, end, flags) = (&bytes[..segment], out.sent.wrapping_add(1), 0);
            }
            let notify = if flags == flag::LAST { frame.notify } else { Notify::No };
            let receipt = matches!(notify, Notify::Arrived(_)).then_some(end);
            let needs_ack =
                receipt.is_some() && (conn.is_none() || out.ud_flight() != 0 || route.is_tcp());
            if needs_ack || matches!(notify, Notify::Processed(_)) {
                flags |= flag::PROMPT;
            }
            flags |= pressure(flight, window, has_waited);

            let mut header = remote.header(kind::DATA | flags, out.sent, self.backlog_limit);
            if let Some(conn) = conn {
                let slot = &mut self.conns[conn];
                wire.send_rc(slot.main().conn, &header, bytes, receipt)?;
                self.counters.count_packet(route, Carrier::Rc);
                // Left behind, it would in time seem to lie ahead.
                slot.arrived.take_if(|(_, end)| out.rc_is_empty() || !before(out.acked, *end));
                remote.outbound.rc_flight += 1;
            } else {
                header.kind |= if confirmed { 0 } else { flag::SESSION };
                wire.send_ud(route, &header, session_header.as_ref(), bytes)?;
                self.counters.count_packet(route, Carrier::Ud);
                remote.outbound.rc_from = end;
            }

            remote.inbound.reported();
            let out = &mut remote.outbound;
            out.sent = end;
            if needs_ack {
                out.awaited = end;
            }
            if flags & flag::LAST != 0 {
                out.unsent = frame.next;
            }
        }
        Ok(())
    }

    /// The peer's adapter has all that went on its connection before `end`. The frames are kept
    /// until they are acknowledged, in case the peer has no memory for them.
    pub fn rc_arrived(&mut self, peer: Peer, end: u32) {
        let Remote { promotion, outbound: out, .. } = &self.peers[peer.index()];
        let Some(slot) = promotion.up().map(|slot| &mut self.conns[slot]) else { return };
        if out.ud_flight() != 0 {
            return;
        }
        let mut id = match slot.arrived {
            Some((id, end)) if before(out.acked, end) => self.store[id].next,
            _ => out.frames.first,
        };
        while id != NONE && !before(end, self.store[id].end) {
            let frame = &mut self.store[id];
            if let Notify::Arrived(token) = frame.notify {
                self.events.push_back(Event::Done(token));
                frame.notify = Notify::No;
            }
            (slot.arrived, id) = (Some((id, frame.end)), frame.next);
        }
    }

    /// Takes in the part of any header that speaks of our stream. False if it is out of date.
    #[inline(always)]
    pub(super) fn on_report(&mut self, peer: Peer, header: &Header) -> bool {
        let remote = &mut self.peers[peer.index()];
        let out = &mut remote.outbound;
        let ack = header.ack.get();
        let advance = ack.wrapping_sub(out.acked);
        if advance > out.next.wrapping_sub(out.acked) {
            return false;
        }
        (out.credit, out.rc_credit) = (header.credit, header.rc_credit);
        if advance != 0 {
            while let Some(id) = self.store.pop_if(&mut out.frames, |f| !before(ack, f.end)) {
                let frame = &self.store[id];
                self.unacked_bytes -= self.store.bytes(frame).len();
                if before(out.rc_from, frame.end) && !before(out.sent, frame.end) {
                    out.rc_flight -= 1;
                }
                match frame.notify {
                    Notify::No => self.store.release(id),
                    Notify::Arrived(token) => {
                        self.events.push_back(Event::Done(token));
                        self.store.release(id);
                    }
                    Notify::Processed(_) => {
                        // The peer's backlog, and so this list, is bounded.
                        self.store.empty(id);
                        self.store.push(&mut out.unprocessed, id);
                    }
                }
            }
            out.acked = ack;
            if before(out.sent, ack) {
                // What an RC connection was thought to have taken with it did arrive.
                (out.sent, out.unsent) = (ack, out.frames.first);
            }
            // Left behind, these would in time seem to lie ahead.
            for mark in [&mut out.awaited, &mut out.rc_from] {
                if before(*mark, ack) {
                    *mark = ack;
                }
            }
            out.repair.advance(advance);
            self.room |= std::mem::take(&mut out.refused);
            self.timers.progress(peer, &mut remote.timer, ack, self.now);
        }
        if !out.unprocessed.is_empty() && header.lag != u16::MAX {
            let seen = ack.wrapping_sub(header.lag.get().into());
            while let Some(id) = self.store.pop_if(&mut out.unprocessed, |f| !before(seen, f.end)) {
                if let Notify::Processed(token) = self.store[id].notify {
                    self.events.push_back(Event::Done(token));
                }
                self.store.release(id);
                self.timers.progress(peer, &mut remote.timer, ack, self.now);
            }
        }
        if out.unsent != NONE || remote.promotion.wanted || self.closing {
            remote.make_ready(peer, &mut self.ready);
        }
        true
    }
}
