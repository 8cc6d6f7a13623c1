//! The sending half of a stream: queueing, windows, and deciding what was lost.
//!
//! A segment is resent only on evidence: something sent after it has arrived, be that another
//! segment or a probe. A peer that is merely slow costs probes, never data.

use platform::copy;
use transport::{Again, MAX_HEAD, Notify, Path, Peer};
use zerocopy::{Immutable, IntoBytes};

use super::store::{self, List, NONE};
use super::{Event, Full, Protocol, State, TINY_PACKET, Wire, before};
use crate::packet::{FIRST_SEQUENCE, Header, Probe, flag, kind};

/// The most segments that a receiver allows, which is what one acknowledgement can describe.
pub const MAX_WINDOW: u8 = 64;
/// What may be sent by UD without a recent credit.
const FIRST_WINDOW: u8 = 4;
/// Loss halves the window, but not below this: a smaller one would lose whole flights.
const LEAST_PACE: u8 = 8;
/// A peer's queue takes no more frames once it holds this many segments.
const QUEUE_SEGMENTS: u32 = 2 * MAX_WINDOW as u32;
/// Past this many unacknowledged bytes in all, only empty queues take a frame.
const QUEUE_BYTES: usize = 8 << 20;
/// An adapter acknowledges each RC send with a packet of its own, which doubles what a message of
/// up to this length costs. Our acknowledgements on UD are shared by many.
const SHORT: usize = 256 + MAX_HEAD;
/// The longest frame that `send_tiny` takes.
const TINY: usize = TINY_PACKET - size_of::<Header>();

/// `acked <= sent <= next`, in the order of sequence numbers.
pub struct Outbound {
    acked: u32,
    sent: u32,
    next: u32,
    /// The frames that reach into `acked..next`.
    frames: List,
    /// The one that holds `sent`.
    unsent: store::Id,
    /// Frames that have arrived, and whose senders want to hear that they were processed.
    unprocessed: List,
    /// The segments from `acked` on that are known to be lost, one bit each.
    due: u64,
    /// Those that were resent and may still be on their way.
    resent: u64,
    /// `sent` at the latest resend.
    resent_at: u32,
    resends: u32,
    /// The end of the latest segment that asked for a prompt acknowledgement.
    asked: u32,
    /// While RC is up, the segments in flight from here on went by it, and earlier ones by UD.
    rc_from: u32,
    credit: u8,
    /// The window that the network has borne.
    pace: u8,
    refused: bool,
}

/// The lowest `count` bits.
fn mask(count: u32) -> u64 {
    1u64.checked_shl(count).map_or(u64::MAX, |bit| bit - 1)
}

impl Outbound {
    pub const NEW: Self = Self {
        acked: FIRST_SEQUENCE,
        sent: FIRST_SEQUENCE,
        next: FIRST_SEQUENCE,
        frames: List::EMPTY,
        unsent: NONE,
        unprocessed: List::EMPTY,
        due: 0,
        resent: 0,
        resent_at: FIRST_SEQUENCE,
        resends: 0,
        asked: FIRST_SEQUENCE,
        rc_from: FIRST_SEQUENCE,
        credit: FIRST_WINDOW,
        pace: MAX_WINDOW,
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

    /// The oldest segment in flight.
    pub fn oldest(&self) -> Option<u32> {
        (self.acked != self.sent).then_some(self.acked)
    }

    pub fn probe(&self, time: u32) -> Probe {
        Probe { sent: self.sent.into(), resends: self.resends.into(), time: time.into() }
    }

    pub fn move_to_rc(&mut self) {
        self.rc_from = self.sent;
    }

    /// Whether a short frame may go by UD beside a connection: it would overtake what is on that.
    #[inline(always)]
    fn rc_is_empty(&self) -> bool {
        self.rc_from == self.sent
    }

    #[inline(always)]
    fn window(&self) -> u32 {
        self.credit.min(self.pace).into()
    }

    /// After a pause, an old credit says nothing of today's buffers.
    #[inline(always)]
    fn forget_credit(&mut self) {
        self.credit = self.credit.min(FIRST_WINDOW);
    }

    /// Whether a segment that ends at `end` fills the window far enough to ask for news.
    #[inline(always)]
    fn should_ask(&self, end: u32) -> bool {
        2 * end.wrapping_sub(self.acked) >= self.window().max(4) && !before(self.acked, self.asked)
    }

    /// Whether one more segment may go, with no need to ask.
    #[inline(always)]
    fn is_roomy(&self) -> bool {
        let end = self.next.wrapping_add(1);
        end.wrapping_sub(self.acked) <= self.window() && !self.should_ask(end)
    }

    /// Whatever was in flight goes again. The receiver drops what it has already.
    pub fn leave_rc(&mut self) {
        (self.sent, self.asked, self.unsent) = (self.acked, self.acked, self.frames.first);
        (self.due, self.resent) = (0, 0);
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
    #[inline(always)]
    pub fn send(
        &mut self,
        to: Peer,
        head: &[u8],
        body: &[u8],
        notify: Notify,
        wire: &mut impl Wire,
    ) -> Result<Path, Again> {
        let len = head.len() + body.len();
        let has_memory = self.store.reserve(len) && (notify == Notify::No || self.reserve_event());
        let remote = &mut self.peers[to.index()];
        let segments = remote.segments(len);
        let out = &mut remote.outbound;
        let queued = out.next.wrapping_sub(out.acked);
        if queued >= QUEUE_SEGMENTS
            || !has_memory
            || (self.unacked_bytes > QUEUE_BYTES && queued != 0)
            || remote.state == State::Lost
        {
            out.refused = true;
            return Err(Again);
        }

        // A frame with no body may announce the end of an RDMA write, and so has to follow it.
        let short = self.config.ud_data && segments == 1 && len <= SHORT && !body.is_empty();
        let (id, buffer) = self.store.take();
        buffer.bytes.extend_from_slice(head);
        buffer.bytes.extend_from_slice(body);
        buffer.start = out.next;
        out.next = out.next.wrapping_add(segments);
        (buffer.end, buffer.notify, buffer.short) = (out.next, notify, short);
        self.store.push(&mut out.frames, id);
        self.unacked_bytes += len;
        if out.unsent == NONE {
            out.unsent = id;
        }

        let on_rc = remote.promotion.up().is_some() && !(short && out.rc_is_empty());
        if self.timers.start(to, &mut remote.timer) && !on_rc {
            out.forget_credit();
        }
        remote.promotion.active_at = self.now;
        if remote.promotion.up().is_none()
            && remote.promotion.count_traffic(segments, self.config.ud_data)
        {
            remote.make_ready(to, &mut self.ready);
        }
        if self.transmit(to, wire).is_err() {
            self.peers[to.index()].make_ready(to, &mut self.ready);
        }
        Ok(if on_rc || !self.config.ud_data { Path::Rc } else { Path::Ud })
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
    ) -> Option<()> {
        #[derive(IntoBytes, Immutable)]
        #[repr(C)]
        struct Tiny(Header, [u8; TINY]);

        let (remote, len) = (self.peers.get_mut(to.index())?, head.len() + body.len());
        let out = &remote.outbound;
        if body.is_empty() || len > TINY || !self.config.ud_data || !remote.confirmed {
            return None;
        }
        if out.sent != out.next || !out.rc_is_empty() || remote.state == State::Lost {
            return None;
        }
        if out.credit == 0 || out.acked != out.next && !out.is_roomy() || !self.store.has_room(TINY)
        {
            return None;
        }
        let mut packet =
            Tiny(remote.header(kind::DATA, flag::LAST, out.next, &self.credits), [0; TINY]);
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
        if self.timers.start(to, &mut remote.timer) {
            out.forget_credit();
        }
        self.unacked_bytes += len;
        self.counters.ud_packets += 1;
        remote.inbound.reported();
        remote.promotion.active_at = self.now;
        if remote.promotion.up().is_none() && remote.promotion.count_traffic(1, true) {
            remote.make_ready(to, &mut self.ready);
        }
        Some(())
    }

    /// Sends what was lost, and then what the window allows.
    #[inline]
    pub(super) fn transmit(&mut self, peer: Peer, wire: &mut impl Wire) -> Result<(), Full> {
        if self.peers[peer.index()].outbound.due != 0 {
            self.resend(peer, wire)?;
        }
        let remote = &mut self.peers[peer.index()];
        while remote.outbound.unsent != NONE {
            let out = &remote.outbound;
            let flight = out.sent.wrapping_sub(out.acked);
            let frame = &self.store[out.unsent];
            let conn = remote.promotion.up().filter(|_| !(frame.short && out.rc_is_empty()));
            if flight >= out.window() || (conn.is_none() && !self.config.ud_data) {
                break;
            }
            let segment = usize::from(remote.segment);
            let mut bytes = &frame.bytes[out.sent.wrapping_sub(frame.start) as usize * segment..];
            let (mut end, mut flags) = (frame.end, flag::LAST);
            if conn.is_none() && bytes.len() > segment {
                (bytes, end, flags) = (&bytes[..segment], out.sent.wrapping_add(1), 0);
            }
            let awaited = flags != 0 && frame.notify != Notify::No;
            if awaited || out.should_ask(end) {
                flags |= flag::PROMPT;
            }

            let mut header = remote.header(kind::DATA, flags, out.sent, &self.credits);
            if let Some(conn) = conn {
                wire.send_rc(conn, &header, bytes)?;
                self.counters.rc_packets += 1;
            } else {
                let session_header;
                let session_header = if remote.confirmed {
                    None
                } else {
                    header.flags |= flag::SESSION;
                    session_header = self.config.session_header(peer, remote.generation);
                    Some(&session_header)
                };
                wire.send_ud(remote.route, &header, session_header, bytes)?;
                self.counters.ud_packets += 1;
                remote.outbound.rc_from = end;
            }

            remote.inbound.reported();
            let out = &mut remote.outbound;
            out.sent = end;
            if flags & flag::PROMPT != 0 {
                out.asked = end;
            }
            if flags & flag::LAST != 0 {
                out.unsent = frame.next;
            }
        }
        Ok(())
    }

    #[cold]
    fn resend(&mut self, peer: Peer, wire: &mut impl Wire) -> Result<(), Full> {
        let remote = &mut self.peers[peer.index()];
        let session_header =
            (!remote.confirmed).then(|| self.config.session_header(peer, remote.generation));
        let segment = usize::from(remote.segment);
        while remote.outbound.due != 0 {
            let place = remote.outbound.due.trailing_zeros();
            let sequence = remote.outbound.acked.wrapping_add(place);
            let mut frames = self.store.iter(remote.outbound.frames);
            let frame = frames.find(|frame| before(sequence, frame.end));
            let frame = frame.expect("only segments in flight are due");
            let rest = &frame.bytes[sequence.wrapping_sub(frame.start) as usize * segment..];
            let flags = flag::PROMPT
                | if rest.len() <= segment { flag::LAST } else { 0 }
                | if session_header.is_some() { flag::SESSION } else { 0 };
            let header = remote.header(kind::DATA, flags, sequence, &self.credits);
            wire.send_ud(
                remote.route,
                &header,
                session_header.as_ref(),
                &rest[..rest.len().min(segment)],
            )?;
            let out = &mut remote.outbound;
            out.due &= !(1 << place);
            out.resent |= 1 << place;
            (out.resent_at, out.resends) = (out.sent, out.resends.wrapping_add(1));
            self.counters.ud_packets += 1;
            self.counters.ud_resent += 1;
        }
        Ok(())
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
        // At most doubling in a round trip gives the receiver time to see who else is sending.
        let earned =
            (u32::from(out.credit) + advance).clamp(FIRST_WINDOW.into(), MAX_WINDOW.into());
        out.credit = header.credit.min(earned as u8);
        if advance != 0 {
            out.acked = ack;
            while let Some(id) = self.store.pop_if(&mut out.frames, |f| !before(ack, f.end)) {
                let frame = &self.store[id];
                self.unacked_bytes -= frame.bytes.len();
                match frame.notify {
                    Notify::No => self.store.release(id),
                    Notify::Arrived(token) => {
                        self.events.push_back(Event::Done(token));
                        self.store.release(id);
                    }
                    Notify::Processed(_) => {
                        // The peer's backlog, and so this list, is bounded.
                        self.store.push(&mut out.unprocessed, id);
                    }
                }
            }
            if before(out.sent, ack) {
                // What an RC connection was thought to have taken with it did arrive.
                (out.sent, out.unsent) = (ack, out.frames.first);
            }
            if out.due | out.resent != 0 {
                out.due = out.due.unbounded_shr(advance);
                out.resent = out.resent.unbounded_shr(advance);
            }
            // Left behind, these would in time seem to lie ahead.
            for mark in [&mut out.asked, &mut out.rc_from] {
                if before(*mark, ack) {
                    *mark = ack;
                }
            }
            out.pace = (out.pace + 1).min(MAX_WINDOW);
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
        if out.unsent != NONE || self.closing {
            remote.make_ready(peer, &mut self.ready);
        }
        true
    }

    /// Works out from an up-to-date acknowledgement which segments were lost.
    pub(super) fn on_gaps(&mut self, peer: Peer, early: u64, answers: Option<&Probe>) {
        let remote = &mut self.peers[peer.index()];
        let out = &mut remote.outbound;
        let past = |sequence: u32| (sequence.wrapping_sub(out.acked) as i32).max(0) as u32;
        let newest = u64::BITS - early.leading_zeros();
        let overtaken = newest.max(answers.map_or(0, |probe| past(probe.sent.get())));
        let by_ud = past(if remote.promotion.up().is_some() { out.rc_from } else { out.sent });
        let repairing = out.resent != 0;
        if newest > past(out.resent_at) || answers.is_some_and(|p| p.resends == out.resends) {
            out.resent = 0;
        }
        out.due &= !early;
        let lost = mask(overtaken.min(by_ud)) & !early & !out.resent & !out.due;
        if lost == 0 || !self.config.ud_data {
            return;
        }
        if !repairing {
            out.pace = (out.pace / 2).max(LEAST_PACE);
        }
        out.due |= lost;
        remote.promotion.saw_loss(self.now);
        self.timers.repairing(peer, &mut remote.timer);
        remote.make_ready(peer, &mut self.ready);
    }

    /// Whether the oldest segment in flight went by RC before `probe` went by UD.
    pub(super) fn rc_was_overtaken(&self, peer: Peer, probe: &Probe) -> bool {
        let out = &self.peers[peer.index()].outbound;
        out.oldest().is_some_and(|oldest| oldest == out.rc_from && before(oldest, probe.sent.get()))
    }
}
