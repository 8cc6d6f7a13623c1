//! Which peers get an RC connection, and how both ends agree that they have one.
//!
//! The two ends share an epoch, and each makes at most one queue pair in it. So offers that cross
//! simply meet. Ending or declining a connection starts the next epoch, which every packet
//! announces: no frame sent after the end is processed while the old queue pair still works.

use transport::{Fault, Peer, Token};

use super::{Event, LinkId, Protocol, State, Time, Wire};
use crate::packet::{Body, LinkEnd, Probe, Stage};

/// A peer is worth a connection after this many segments.
const HOT: u8 = 16;
/// A connection may be taken from a peer that has not used it for this long.
const IDLE: Time = 250_000;
/// Queue pairs are slow to make, so connections change hands no more often than this.
const EVICTION_GAP: Time = 50_000;
/// Where frames cannot go by UD, even a busy peer keeps its connection only this long when
/// another needs one.
const TURN: Time = 100_000;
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

pub struct Linking {
    pub epoch: u16,
    link: Option<(LinkId, Stage)>,
    /// Both ends allow RC.
    possible: bool,
    /// An offer should go at the next flush.
    pub wanted: bool,
    heat: u8,
    failures: u8,
    pub active_at: Time,
    not_before: Time,
}

/// What only a peer with a queue pair needs.
struct Held {
    peer: Peer,
    end: LinkEnd,
    since: Time,
    /// The segment that probes have overtaken, and when that was first seen.
    overtaken: Option<(u32, u32)>,
}

#[derive(Default)]
pub struct Links {
    held: Vec<Held>,
    next_eviction: Time,
}

impl Links {
    fn of(&mut self, peer: Peer) -> &mut Held {
        self.held.iter_mut().find(|held| held.peer == peer).expect("every link is listed")
    }
}

impl Linking {
    pub fn new(possible: bool) -> Self {
        Self {
            // Like sequence numbers, epochs start just short of the wrap.
            epoch: u16::MAX,
            link: None,
            possible,
            wanted: false,
            heat: 0,
            failures: 0,
            active_at: 0,
            not_before: 0,
        }
    }

    #[inline(always)]
    pub fn up(&self) -> Option<LinkId> {
        match self.link {
            Some((link, Stage::Up)) => Some(link),
            _ => None,
        }
    }

    pub fn is_pending(&self) -> bool {
        self.link.is_some_and(|(_, stage)| stage != Stage::Up)
    }

    /// Counts traffic, and says whether it calls for a connection.
    #[inline(always)]
    pub fn warm(&mut self, segments: u32, ud_data: bool) -> bool {
        if !self.possible {
            return false;
        }
        self.heat = self.heat.saturating_add(segments as u8);
        self.wanted = self.heat >= HOT || !ud_data;
        self.wanted
    }

    pub fn saw_loss(&mut self, now: Time) {
        self.not_before = self.not_before.max(now + LOSS_PAUSE);
    }
}

impl Protocol {
    /// The connection for a bulk transfer. Asking is a reason to make one.
    pub fn link_for_bulk(&mut self, peer: Peer) -> Option<LinkId> {
        let remote = &mut self.peers[peer.index()];
        remote.linking.active_at = self.now;
        if remote.linking.link.is_none() && remote.linking.warm(HOT.into(), true) {
            remote.make_ready(peer, &mut self.ready);
        }
        remote.linking.up()
    }

    /// A copy has ended. Its outcome takes its place among the peer's other events.
    pub fn copied(&mut self, token: Token, whole: bool) {
        self.events.push_back(if whole { Event::Done(token) } else { Event::Refused(token) });
    }

    /// The wire has given up on the peer's queue pair.
    pub fn link_failed(&mut self, peer: Peer, cause: Fault, wire: &mut impl Wire) {
        let linking = &mut self.peers[peer.index()].linking;
        linking.failures = (linking.failures + 1).min(MOST_FAILURES);
        if linking.failures == MOST_FAILURES && !self.config.ud_data {
            return self.give_up(peer, cause, wire);
        }
        self.hang_up(peer, wire);
    }

    pub(super) fn promote(&mut self, peer: Peer, wire: &mut impl Wire) {
        let linking = &mut self.peers[peer.index()].linking;
        (linking.wanted, linking.heat) = (false, 0);
        let resting = self.now < linking.not_before || (self.closing && self.config.ud_data);
        if linking.link.is_none() && !resting {
            match self.open_link(peer, wire) {
                Ok(true) => self.offer(peer, wire),
                Ok(false) => {}
                Err(cause) => self.link_failed(peer, cause, wire),
            }
        }
    }

    /// False if every slot is in use.
    fn open_link(&mut self, peer: Peer, wire: &mut impl Wire) -> Result<bool, Fault> {
        if self.links.held.len() >= self.config.rc_slots {
            let Some(victim) = self.victim(wire) else { return Ok(false) };
            self.links.next_eviction = self.now + EVICTION_GAP;
            self.hang_up(victim, wire);
        }
        let (link, end) = wire.open_link(peer)?;
        self.links.held.push(Held { peer, end, since: self.now, overtaken: None });
        let remote = &mut self.peers[peer.index()];
        (remote.linking.link, remote.linking.active_at) = (Some((link, Stage::Offered)), self.now);
        remote.state.contact();
        self.timers.start(peer, &mut remote.timer);
        Ok(true)
    }

    /// The peer that has least use for its connection, if any can spare it.
    fn victim(&self, wire: &impl Wire) -> Option<Peer> {
        if self.config.ud_data && self.now < self.links.next_eviction {
            return None;
        }
        let spare = self.links.held.iter().filter_map(|held| {
            let remote = &self.peers[held.peer.index()];
            let busy = wire.is_copying(remote.linking.up()?) || !remote.outbound.is_delivered();
            let unused = self.now - remote.linking.active_at;
            let can_spare = if self.config.ud_data {
                !busy && unused >= IDLE
            } else {
                (!busy && unused >= TURN / 8) || self.now - held.since >= TURN
            };
            can_spare.then_some((busy, remote.linking.active_at, held.peer))
        });
        spare.min().map(|(.., peer)| peer)
    }

    /// Tells the peer how far we have got. The timer repeats it until both ends are up.
    fn offer(&mut self, peer: Peer, wire: &mut impl Wire) {
        if let Some((_, stage)) = self.peers[peer.index()].linking.link {
            let end = self.links.of(peer).end;
            let _ = self.control(peer, Body::Offer(stage, &end), wire);
        }
    }

    pub(super) fn on_offer(
        &mut self,
        peer: Peer,
        epoch: u16,
        theirs: Stage,
        end: &LinkEnd,
        wire: &mut impl Wire,
    ) {
        let linking = &self.peers[peer.index()].linking;
        if epoch != linking.epoch {
            return;
        }
        if linking.link.is_none() {
            match if linking.possible { self.open_link(peer, wire) } else { Ok(false) } {
                Ok(true) => {}
                Ok(false) => return self.hang_up(peer, wire),
                Err(cause) => return self.link_failed(peer, cause, wire),
            }
        }
        let remote = &mut self.peers[peer.index()];
        let Some((link, before)) = remote.linking.link else { return };
        if before == Stage::Offered
            && let Err(cause) = wire.connect_link(link, remote.route, end)
        {
            return self.link_failed(peer, cause, wire);
        }
        let stage = before.max(if theirs == Stage::Offered { Stage::Connected } else { Stage::Up });
        remote.linking.link = Some((link, stage));
        if stage == Stage::Up && before != Stage::Up {
            self.counters.rc_promoted += 1;
            (self.links.of(peer).since, remote.linking.active_at) = (self.now, self.now);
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
        if epoch.wrapping_sub(remote.linking.epoch) as i16 > 0 {
            self.enter_epoch(peer, epoch, wire);
        } else {
            remote.inbound.prompt = true;
            remote.make_ready(peer, &mut self.ready);
        }
    }

    fn hang_up(&mut self, peer: Peer, wire: &mut impl Wire) {
        self.enter_epoch(peer, self.peers[peer.index()].linking.epoch.wrapping_add(1), wire);
        self.peers[peer.index()].inbound.prompt = true;
    }

    fn enter_epoch(&mut self, peer: Peer, epoch: u16, wire: &mut impl Wire) {
        let remote = &mut self.peers[peer.index()];
        if remote.linking.up().is_some() {
            self.counters.rc_demoted += 1;
            remote.outbound.leave_rc();
        }
        let pause = if self.config.ud_data { PAUSE << remote.linking.failures } else { TURN / 8 };
        remote.linking.not_before = remote.linking.not_before.max(self.now + pause);
        remote.linking.epoch = epoch;
        remote.make_ready(peer, &mut self.ready);
        let cut_short = self.release_link(peer, wire);
        self.events.extend(cut_short.into_iter().map(Event::Refused));
    }

    /// Stops the peer's queue pair, if it has one, and returns the copies that were under way.
    pub(super) fn release_link(&mut self, peer: Peer, wire: &mut impl Wire) -> Vec<Token> {
        let Some((link, _)) = self.peers[peer.index()].linking.link.take() else {
            return Vec::new();
        };
        self.links.held.retain(|held| held.peer != peer);
        wire.close_link(link)
    }

    /// The peer's timer has run out.
    pub(super) fn tend_link(&mut self, peer: Peer, silence: Time, wire: &mut impl Wire) {
        let remote = &mut self.peers[peer.index()];
        if silence == 0 && !self.config.ud_data && remote.outbound.is_delivered() {
            remote.linking.failures = 0;
        }
        match remote.linking.link {
            Some(_) if silence >= SILENCE => self.hang_up(peer, wire),
            Some((_, Stage::Up)) => {}
            Some(_) => self.offer(peer, wire),
            None if self.config.ud_data || remote.outbound.is_delivered() => {}
            None if silence < SILENCE && remote.state != State::Lost => self.promote(peer, wire),
            None => {}
        }
    }

    /// A probe was answered: if RC is stuck where UD gets through, UD takes over.
    pub(super) fn check_link(&mut self, peer: Peer, probe: &Probe, wire: &mut impl Wire) {
        let remote = &self.peers[peer.index()];
        let Some(link) = remote.linking.up() else { return };
        let oldest = remote.outbound.oldest().filter(|_| {
            self.config.ud_data && self.rc_was_overtaken(peer, probe) && !wire.is_copying(link)
        });
        let held = self.links.of(peer);
        match (held.overtaken, oldest) {
            (Some((segment, since)), Some(oldest)) if segment == oldest => {
                if probe.time.get().wrapping_sub(since) as i32 >= STALL as i32 {
                    self.link_failed(peer, Fault::TimedOut, wire);
                }
            }
            _ => held.overtaken = oldest.map(|segment| (segment, self.now as u32)),
        }
    }
}
