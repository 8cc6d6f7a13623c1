//! Which peers get an RC connection, and how both ends agree that they have one.
//!
//! The two ends share an epoch, and each makes at most one queue pair for each lane in it. So
//! offers that cross simply meet. Ending or declining a connection starts the next epoch, which
//! every packet announces: no frame sent after the end is processed while the old queue pair still
//! works.

use platform::heap;
use transport::{Fault, Peer};

use super::lanes::Lane;
use super::slots::SlotId;
use super::{Carrier, Protocol, Rail, Remote, Route, State, Time, Wire, before};
use crate::packet::{ConnEnd, Probe, Stage};

/// A peer is worth a connection after this many segments that would use one.
const PROMOTION_THRESHOLD: u8 = 16;
/// A connection may be taken from a peer that has not used it for this long.
const IDLE: Time = 250_000;
/// Queue pairs are slow to make, so connections change hands no more often than this.
const EVICTION_GAP: Time = 50_000;
/// Nothing is received while a queue pair is made, which takes about a millisecond. With this long
/// from one to the next, the receive queue is emptied in between.
const OPENING_GAP: Time = 2_000;
/// Where frames cannot go by UD, even a busy peer keeps its connection only this long when
/// another needs one.
const TIME_SLICE: Time = 100_000;
/// The pause before another offer, which doubles with each failure.
const PAUSE: Time = 250_000;
/// Failures are forgotten once this long has passed beyond their pause without another.
const PROBATION: Time = 10_000_000;
/// RC recovers from heavy loss far more slowly than UD, so such a path stays on UD this long.
const LOSS_PAUSE: Time = 1_000_000;
/// A silent peer's connection is ended after this long, to free the buffers that it holds.
const SILENCE: Time = 2_000_000;
/// Where frames cannot go by UD, this many failures in a row make the peer unreachable.
const MOST_FAILURES: u8 = 8;

pub struct Promotion {
    pub epoch: u16,
    slot: Option<SlotId>,
    /// The first lane is up.
    is_up: bool,
    /// Some lane is not.
    is_pending: bool,
    /// Both ends allow RC on their adapters.
    takes_rc: bool,
    /// An offer should go at the next flush.
    pub wanted: bool,
    traffic: u8,
    failures: u8,
    pub active_at: Time,
    not_before: Time,
}

impl Promotion {
    pub fn new(takes_rc: bool) -> Self {
        Self {
            // Like sequence numbers, epochs start just short of the wrap.
            epoch: u16::MAX,
            slot: None,
            is_up: false,
            is_pending: false,
            takes_rc,
            wanted: false,
            traffic: 0,
            failures: 0,
            active_at: 0,
            not_before: 0,
        }
    }

    #[inline(always)]
    pub fn up(&self) -> Option<SlotId> {
        self.slot.filter(|_| self.is_up)
    }

    pub fn is_pending(&self) -> bool {
        self.is_pending
    }

    #[inline(always)]
    pub fn has_conn(&self) -> bool {
        self.slot.is_some()
    }

    pub fn slot(&self) -> Option<SlotId> {
        self.slot
    }

    /// What went wrong on one route says nothing of the next.
    pub fn start_afresh(&mut self) {
        (self.failures, self.not_before) = (0, 0);
    }

    pub fn saw_heavy_loss(&mut self, now: Time) {
        self.not_before = self.not_before.max(now + LOSS_PAUSE);
    }
}

impl Remote {
    #[inline]
    pub(super) fn may_use_rdma(&self) -> bool {
        self.promotion.takes_rc && !self.route.is_tcp()
    }

    fn may_connect(&self) -> bool {
        self.promotion.takes_rc || self.route.is_tcp()
    }

    /// Counts traffic that is better off on RC, and says whether it calls for a connection.
    #[inline(always)]
    pub(super) fn count_traffic(&mut self, segments: u32, ud_data: bool, now: Time) -> bool {
        self.promotion.active_at = now;
        if self.promotion.has_conn() || !self.may_connect() {
            return false;
        }
        let promotion = &mut self.promotion;
        promotion.traffic = promotion.traffic.saturating_add(segments as u8);
        promotion.wanted = promotion.traffic >= PROMOTION_THRESHOLD || !ud_data;
        promotion.wanted
    }
}

impl Protocol {
    /// The connection for a bulk transfer. Asking is a reason to make one.
    pub(super) fn conn_for_bulk(&mut self, peer: Peer) -> Option<SlotId> {
        let remote = &mut self.peers[peer.index()];
        if remote.count_traffic(PROMOTION_THRESHOLD.into(), true, self.now) {
            remote.make_ready(peer, &mut self.ready);
        }
        remote.promotion.up()
    }

    /// The wire has given up on the peer's queue pair on `rail`.
    pub fn conn_failed(&mut self, peer: Peer, rail: Rail, wire: &mut impl Wire) {
        match rail {
            // A socket is closed to make room, and the next one is as good.
            super::TCP => self.disconnect(peer, wire),
            _ if rail != self.peers[peer.index()].route.rail => self.lane_failed(peer, rail, wire),
            _ => self.count_failure(peer, Fault::Unreachable, wire),
        }
    }

    pub(super) fn count_failure(&mut self, peer: Peer, cause: Fault, wire: &mut impl Wire) {
        let Remote { promotion, outbound, .. } = &mut self.peers[peer.index()];
        // With no UD to fall back on, any progress is reason to go on.
        let has_served =
            |conn| !self.config.ud_data && self.conns[conn].first_acked != outbound.acked;
        if self.now >= promotion.not_before + PROBATION || promotion.up().is_some_and(has_served) {
            promotion.failures = 0;
        }
        promotion.failures = (promotion.failures + 1).min(MOST_FAILURES);
        if promotion.failures == MOST_FAILURES && !self.config.ud_data {
            return self.give_up(peer, cause, wire);
        }
        self.disconnect(peer, wire);
    }

    pub(super) fn promote(&mut self, peer: Peer, wire: &mut impl Wire) {
        let Remote { promotion, outbound, .. } = &mut self.peers[peer.index()];
        // An offer takes a receive buffer too.
        if self.config.ud_data && (outbound.is_crowded() || self.now < self.conns.next_opening) {
            // It is tried again with the peer's next packet.
            return;
        }
        (promotion.wanted, promotion.traffic) = (false, 0);
        let resting = self.now < promotion.not_before || (self.closing && self.config.ud_data);
        if !promotion.has_conn() && !resting {
            match self.open_conn(peer, wire) {
                Ok(true) => self.offer(peer, 0, wire),
                Ok(false) => {}
                Err(cause) => self.count_failure(peer, cause, wire),
            }
        }
    }

    /// False if every slot is in use, or the heap is short.
    fn open_conn(&mut self, peer: Peer, wire: &mut impl Wire) -> Result<bool, Fault> {
        if !heap::has_room() {
            return Ok(false);
        }
        if self.conns.count() >= self.config.rc_slots {
            let Some(victim) = self.victim() else { return Ok(false) };
            self.conns.next_eviction = self.now + EVICTION_GAP;
            self.disconnect(victim, wire);
        }
        let Remote { route, ref outbound, .. } = self.peers[peer.index()];
        let main = Lane::open(peer, route, true, self.now, wire)?;
        let slot = self.conns.insert(peer, main, outbound.acked, self.now);
        if !route.is_tcp() {
            self.conns.next_opening = self.now + OPENING_GAP;
        }
        self.open_grant(peer, Carrier::Rc);
        let remote = &mut self.peers[peer.index()];
        remote.promotion.wanted = false;
        (remote.promotion.slot, remote.promotion.active_at) = (Some(slot), self.now);
        remote.state.contact();
        self.note_stages(peer, slot);
        Ok(true)
    }

    /// Follows a change in any lane's stage.
    pub(super) fn note_stages(&mut self, peer: Peer, slot: SlotId) {
        let (Remote { promotion, timer, .. }, slot) =
            (&mut self.peers[peer.index()], &self.conns[slot]);
        promotion.is_up = slot.main().stage == Stage::Up;
        promotion.is_pending = slot.lanes().any(|lane| lane.stage != Stage::Up);
        if promotion.is_pending {
            self.timers.start(peer, timer);
        }
    }

    /// The peer that has least use for its connection, if any can spare it.
    fn victim(&self) -> Option<Peer> {
        if self.config.ud_data && self.now < self.conns.next_eviction {
            return None;
        }
        let spare = self.conns.iter().filter_map(|slot| {
            let remote = &self.peers[slot.peer.index()];
            remote.promotion.up()?;
            let out = &remote.outbound;
            let is_sending =
                if self.config.ud_data { !out.rc_is_empty() } else { !out.is_delivered() };
            let busy = is_sending || slot.copies.are_active();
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

    /// An offer of this epoch has come for a lane, by that lane's route.
    pub(super) fn on_offer(
        &mut self,
        peer: Peer,
        (lane, route): (usize, Route),
        theirs: Stage,
        end: &ConnEnd,
        wire: &mut impl Wire,
    ) {
        let remote = &self.peers[peer.index()];
        if lane != 0 {
            return self.on_lane_offer(peer, (lane, route), theirs, end, wire);
        } else if !route.agrees_with(remote.route) {
            // It will offer again once both ends have one route.
            return;
        }
        if !remote.promotion.has_conn() {
            if self.config.ud_data && self.now < self.conns.next_opening {
                // The peer will offer again.
                return;
            }
            match if remote.may_connect() { self.open_conn(peer, wire) } else { Ok(false) } {
                Ok(true) => {}
                Ok(false) => return self.disconnect(peer, wire),
                Err(cause) => return self.count_failure(peer, cause, wire),
            }
        }
        let was_up = self.peers[peer.index()].promotion.is_up;
        if let Err(cause) = self.join_lane(peer, 0, theirs, end, wire) {
            return self.count_failure(peer, cause, wire);
        }
        let remote = &mut self.peers[peer.index()];
        if let Some(slot) = remote.promotion.up().filter(|_| !was_up) {
            self.counters.rc_promoted += u64::from(!route.is_tcp());
            (self.conns[slot].since, remote.promotion.active_at) = (self.now, self.now);
            remote.make_ready(peer, &mut self.ready);
        }
    }

    /// A packet came from another epoch than ours.
    #[cold]
    pub(super) fn on_epoch(&mut self, peer: Peer, epoch: u16, wire: &mut impl Wire) {
        let remote = &mut self.peers[peer.index()];
        if epoch.wrapping_sub(remote.promotion.epoch) as i16 > 0 {
            self.enter_epoch(peer, epoch, wire);
        } else {
            remote.acknowledge_soon(peer, &mut self.ready);
        }
    }

    pub(super) fn disconnect(&mut self, peer: Peer, wire: &mut impl Wire) {
        self.enter_epoch(peer, self.peers[peer.index()].promotion.epoch.wrapping_add(1), wire);
        self.peers[peer.index()].inbound.prompt = true;
    }

    fn enter_epoch(&mut self, peer: Peer, epoch: u16, wire: &mut impl Wire) {
        let remote = &mut self.peers[peer.index()];
        if remote.promotion.up().is_some() {
            self.counters.rc_demoted += u64::from(!remote.route.is_tcp());
            remote.outbound.leave_rc();
        }
        let pause =
            if self.config.ud_data { PAUSE << remote.promotion.failures } else { TIME_SLICE / 8 };
        remote.promotion.not_before = remote.promotion.not_before.max(self.now + pause);
        remote.promotion.epoch = epoch;
        remote.make_ready(peer, &mut self.ready);
        self.release_conn(peer, wire);
    }

    /// Stops the peer's queue pairs, if it has any, which refuses the copies that were under way.
    pub(super) fn release_conn(&mut self, peer: Peer, wire: &mut impl Wire) {
        let promotion = &mut self.peers[peer.index()].promotion;
        if let Some(slot) = promotion.slot.take() {
            (promotion.is_up, promotion.is_pending) = (false, false);
            let slot = self.conns.remove(slot);
            slot.lanes().for_each(|lane| wire.close_conn(lane.conn));
            self.end_grant(peer, Carrier::Rc);
            self.abandon_copies(slot.copies, wire);
        }
    }

    /// The peer's timer has run out.
    pub(super) fn check_timeout(&mut self, peer: Peer, silence: Time, wire: &mut impl Wire) {
        let remote = &mut self.peers[peer.index()];
        if silence == 0 && !self.config.ud_data && remote.outbound.is_delivered() {
            remote.promotion.failures = 0;
        }
        match remote.promotion.slot {
            Some(_) if silence >= SILENCE => self.disconnect(peer, wire),
            Some(slot) => self.repeat_offers(peer, slot, wire),
            None if self.config.ud_data || remote.outbound.is_delivered() => {}
            None if silence < SILENCE && remote.state != State::Lost => self.promote(peer, wire),
            None => {}
        }
    }

    /// A probe was answered: if RC is stuck where UD gets through, the connection ends, and what
    /// was on it goes again. With no UD to take over, that helps only if the peer `declined` it.
    pub(super) fn check_conn(
        &mut self,
        peer: Peer,
        probe: &Probe,
        declined: bool,
        wire: &mut impl Wire,
    ) {
        let remote = &self.peers[peer.index()];
        let Some(conn) = remote.promotion.up() else { return };
        let (out, slot, time) = (&remote.outbound, &mut self.conns[conn], probe.time.get());
        let is_overtaken = out.acked == out.rc_from
            && !out.rc_is_empty()
            && before(out.acked, probe.sent.get())
            && (declined || (self.config.ud_data && !slot.copies.are_active()));
        match (slot.has_stalled(is_overtaken.then_some(out.acked), time, self.now), declined) {
            (true, true) => self.disconnect(peer, wire),
            (true, false) => self.count_failure(peer, Fault::TimedOut, wire),
            (false, _) => {}
        }
    }
}
