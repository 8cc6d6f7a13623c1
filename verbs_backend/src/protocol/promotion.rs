//! Which peers get an RC connection, and how both ends agree that they have one.
//!
//! The two ends share an epoch, and each makes at most one queue pair in it. So offers that cross
//! simply meet. Ending or declining a connection starts the next epoch, which every packet
//! announces: no frame sent after the end is processed while the old queue pair still works.

use platform::heap;
use transport::{Fault, Peer, Token};

use super::{ConnId, Event, Protocol, State, Time, Wire};
use crate::packet::{Body, ConnEnd, Probe, Stage};

/// A peer is worth a connection after this many segments.
const PROMOTION_THRESHOLD: u8 = 16;
/// A connection may be taken from a peer that has not used it for this long.
const IDLE: Time = 250_000;
/// Queue pairs are slow to make, so connections change hands no more often than this.
const EVICTION_GAP: Time = 50_000;
/// Where frames cannot go by UD, even a busy peer keeps its connection only this long when
/// another needs one.
const TIME_SLICE: Time = 100_000;
/// The pause before another offer, which doubles with each failure.
const PAUSE: Time = 250_000;
/// RC recovers from loss far more slowly than UD, so a lossy path stays on UD this long.
const LOSS_PAUSE: Time = 1_000_000;
/// RC has stalled if probes overtake the same segment for this long.
const STALL: u32 = 40_000;
/// A silent peer's connection is ended after this long, to free the buffers that it holds.
const SILENCE: Time = 2_000_000;
/// Where frames cannot go by UD, this many failures in a row make the peer unreachable.
const MOST_FAILURES: u8 = 8;

pub struct Promotion {
    pub epoch: u16,
    conn: Option<(ConnId, Stage)>,
    /// Both ends allow RC.
    possible: bool,
    /// An offer should go at the next flush.
    pub wanted: bool,
    traffic: u8,
    failures: u8,
    pub active_at: Time,
    not_before: Time,
}

/// What only a peer with a queue pair needs.
struct Slot {
    peer: Peer,
    end: ConnEnd,
    since: Time,
    /// The segment that probes have overtaken, and when that was first seen.
    overtaken: Option<(u32, u32)>,
}

#[derive(Default)]
pub struct Connections {
    slots: Vec<Slot>,
    next_eviction: Time,
}

impl Connections {
    fn of(&mut self, peer: Peer) -> &mut Slot {
        self.slots.iter_mut().find(|slot| slot.peer == peer).expect("every connection is listed")
    }
}

impl Promotion {
    pub fn new(possible: bool) -> Self {
        Self {
            // Like sequence numbers, epochs start just short of the wrap.
            epoch: u16::MAX,
            conn: None,
            possible,
            wanted: false,
            traffic: 0,
            failures: 0,
            active_at: 0,
            not_before: 0,
        }
    }

    #[inline(always)]
    pub fn up(&self) -> Option<ConnId> {
        match self.conn {
            Some((conn, Stage::Up)) => Some(conn),
            _ => None,
        }
    }

    pub fn is_pending(&self) -> bool {
        self.conn.is_some_and(|(_, stage)| stage != Stage::Up)
    }

    /// Counts traffic, and says whether it calls for a connection.
    #[inline(always)]
    pub fn count_traffic(&mut self, segments: u32, ud_data: bool) -> bool {
        if !self.possible {
            return false;
        }
        self.traffic = self.traffic.saturating_add(segments as u8);
        self.wanted = self.traffic >= PROMOTION_THRESHOLD || !ud_data;
        self.wanted
    }

    pub fn saw_loss(&mut self, now: Time) {
        self.not_before = self.not_before.max(now + LOSS_PAUSE);
    }
}

impl Protocol {
    /// The connection for a bulk transfer. Asking is a reason to make one.
    pub fn conn_for_bulk(&mut self, peer: Peer) -> Option<ConnId> {
        let remote = &mut self.peers[peer.index()];
        remote.promotion.active_at = self.now;
        if remote.promotion.conn.is_none()
            && remote.promotion.count_traffic(PROMOTION_THRESHOLD.into(), true)
        {
            remote.make_ready(peer, &mut self.ready);
        }
        remote.promotion.up()
    }

    /// Whether there is memory to begin a copy, and to report it.
    pub fn begin_copy(&mut self) -> bool {
        let has_memory = self.reserve_event() && heap::has_room();
        self.copies += usize::from(has_memory);
        has_memory
    }

    /// A copy has ended. Its outcome takes its place among the peer's other events.
    pub fn copied(&mut self, token: Token, whole: bool) {
        self.copies -= 1;
        self.events.push_back(if whole { Event::Done(token) } else { Event::Refused(token) });
    }

    /// The wire has given up on the peer's queue pair.
    pub fn conn_failed(&mut self, peer: Peer, cause: Fault, wire: &mut impl Wire) {
        let promotion = &mut self.peers[peer.index()].promotion;
        promotion.failures = (promotion.failures + 1).min(MOST_FAILURES);
        if promotion.failures == MOST_FAILURES && !self.config.ud_data {
            return self.give_up(peer, cause, wire);
        }
        self.disconnect(peer, wire);
    }

    pub(super) fn promote(&mut self, peer: Peer, wire: &mut impl Wire) {
        let promotion = &mut self.peers[peer.index()].promotion;
        (promotion.wanted, promotion.traffic) = (false, 0);
        let resting = self.now < promotion.not_before || (self.closing && self.config.ud_data);
        if promotion.conn.is_none() && !resting {
            match self.open_conn(peer, wire) {
                Ok(true) => self.offer(peer, wire),
                Ok(false) => {}
                Err(cause) => self.conn_failed(peer, cause, wire),
            }
        }
    }

    /// False if every slot is in use, or the heap is short.
    fn open_conn(&mut self, peer: Peer, wire: &mut impl Wire) -> Result<bool, Fault> {
        if !heap::has_room() {
            return Ok(false);
        }
        if self.conns.slots.len() >= self.config.rc_slots {
            let Some(victim) = self.victim(wire) else { return Ok(false) };
            self.conns.next_eviction = self.now + EVICTION_GAP;
            self.disconnect(victim, wire);
        }
        let (conn, end) = wire.open_conn(peer)?;
        self.conns.slots.push(Slot { peer, end, since: self.now, overtaken: None });
        let remote = &mut self.peers[peer.index()];
        (remote.promotion.conn, remote.promotion.active_at) =
            (Some((conn, Stage::Offered)), self.now);
        remote.state.contact();
        self.timers.start(peer, &mut remote.timer);
        Ok(true)
    }

    /// The peer that has least use for its connection, if any can spare it.
    fn victim(&self, wire: &impl Wire) -> Option<Peer> {
        if self.config.ud_data && self.now < self.conns.next_eviction {
            return None;
        }
        let spare = self.conns.slots.iter().filter_map(|slot| {
            let remote = &self.peers[slot.peer.index()];
            let busy = wire.is_copying(remote.promotion.up()?) || !remote.outbound.is_delivered();
            let unused = self.now - remote.promotion.active_at;
            let can_spare = if self.config.ud_data {
                !busy && unused >= IDLE
            } else {
                (!busy && unused >= TIME_SLICE / 8) || self.now - slot.since >= TIME_SLICE
            };
            can_spare.then_some((busy, remote.promotion.active_at, slot.peer))
        });
        spare.min().map(|(.., peer)| peer)
    }

    /// Tells the peer how far we have got. The timer repeats it until both ends are up.
    fn offer(&mut self, peer: Peer, wire: &mut impl Wire) {
        if let Some((_, stage)) = self.peers[peer.index()].promotion.conn {
            let end = self.conns.of(peer).end;
            let _ = self.control(peer, Body::Offer(stage, &end), wire);
        }
    }

    pub(super) fn on_offer(
        &mut self,
        peer: Peer,
        epoch: u16,
        theirs: Stage,
        end: &ConnEnd,
        wire: &mut impl Wire,
    ) {
        let promotion = &self.peers[peer.index()].promotion;
        if epoch != promotion.epoch {
            return;
        }
        if promotion.conn.is_none() {
            match if promotion.possible { self.open_conn(peer, wire) } else { Ok(false) } {
                Ok(true) => {}
                Ok(false) => return self.disconnect(peer, wire),
                Err(cause) => return self.conn_failed(peer, cause, wire),
            }
        }
        let remote = &mut self.peers[peer.index()];
        let Some((conn, before)) = remote.promotion.conn else { return };
        if before == Stage::Offered
            && let Err(cause) = wire.establish_conn(conn, remote.route, end)
        {
            return self.conn_failed(peer, cause, wire);
        }
        let stage = before.max(if theirs == Stage::Offered { Stage::Connected } else { Stage::Up });
        remote.promotion.conn = Some((conn, stage));
        if stage == Stage::Up && before != Stage::Up {
            self.counters.rc_promoted += 1;
            (self.conns.of(peer).since, remote.promotion.active_at) = (self.now, self.now);
            remote.outbound.move_to_rc();
            remote.make_ready(peer, &mut self.ready);
        }
        if theirs != Stage::Up {
            self.offer(peer, wire);
        }
    }

    /// A packet came from another epoch than ours.
    #[cold]
    pub(super) fn on_epoch(&mut self, peer: Peer, epoch: u16, wire: &mut impl Wire) {
        let remote = &mut self.peers[peer.index()];
        if epoch.wrapping_sub(remote.promotion.epoch) as i16 > 0 {
            self.enter_epoch(peer, epoch, wire);
        } else {
            remote.inbound.prompt = true;
            remote.make_ready(peer, &mut self.ready);
        }
    }

    fn disconnect(&mut self, peer: Peer, wire: &mut impl Wire) {
        self.enter_epoch(peer, self.peers[peer.index()].promotion.epoch.wrapping_add(1), wire);
        self.peers[peer.index()].inbound.prompt = true;
    }

    fn enter_epoch(&mut self, peer: Peer, epoch: u16, wire: &mut impl Wire) {
        let remote = &mut self.peers[peer.index()];
        if remote.promotion.up().is_some() {
            self.counters.rc_demoted += 1;
            remote.outbound.leave_rc();
        }
        let pause =
            if self.config.ud_data { PAUSE << remote.promotion.failures } else { TIME_SLICE / 8 };
        remote.promotion.not_before = remote.promotion.not_before.max(self.now + pause);
        remote.promotion.epoch = epoch;
        remote.make_ready(peer, &mut self.ready);
        self.release_conn(peer, wire);
    }

    /// Stops the peer's queue pair, if it has one, which refuses the copies that were under way.
    pub(super) fn release_conn(&mut self, peer: Peer, wire: &mut impl Wire) {
        if let Some((conn, _)) = self.peers[peer.index()].promotion.conn.take() {
            self.conns.slots.retain(|slot| slot.peer != peer);
            wire.close_conn(conn, |token| self.copied(token, false));
        }
    }

    /// The peer's timer has run out.
    pub(super) fn check_timeout(&mut self, peer: Peer, silence: Time, wire: &mut impl Wire) {
        let remote = &mut self.peers[peer.index()];
        if silence == 0 && !self.config.ud_data && remote.outbound.is_delivered() {
            remote.promotion.failures = 0;
        }
        match remote.promotion.conn {
            Some(_) if silence >= SILENCE => self.disconnect(peer, wire),
            Some((_, Stage::Up)) => {}
            Some(_) => self.offer(peer, wire),
            None if self.config.ud_data || remote.outbound.is_delivered() => {}
            None if silence < SILENCE && remote.state != State::Lost => self.promote(peer, wire),
            None => {}
        }
    }

    /// A probe was answered: if RC is stuck where UD gets through, UD takes over.
    pub(super) fn check_conn(&mut self, peer: Peer, probe: &Probe, wire: &mut impl Wire) {
        let remote = &self.peers[peer.index()];
        let Some(conn) = remote.promotion.up() else { return };
        let oldest = remote.outbound.oldest().filter(|_| {
            self.config.ud_data && self.rc_was_overtaken(peer, probe) && !wire.is_copying(conn)
        });
        let slot = self.conns.of(peer);
        match (slot.overtaken, oldest) {
            (Some((segment, since)), Some(oldest)) if segment == oldest => {
                if probe.time.get().wrapping_sub(since) as i32 >= STALL as i32 {
                    self.conn_failed(peer, Fault::TimedOut, wire);
                }
            }
            _ => slot.overtaken = oldest.map(|segment| (segment, self.now as u32)),
        }
    }
}
