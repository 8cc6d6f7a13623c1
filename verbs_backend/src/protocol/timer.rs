//! Everything that happens because time passes: probes, delayed acknowledgements and giving up.
//!
//! Sending and receiving never read a clock. They put the peer on a list, and the next
//! [`Protocol::advance`] starts its timer. A timer that finds progress simply runs again.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, TryReserveError};

use transport::{Fault, Peer};

use super::{Protocol, State, Time, Wire, before};
use crate::packet::Body;

/// How long an acknowledgement that nobody waits for hopes for a packet to ride on.
const ACK_DELAY: Time = 2_000;
/// The wait before a probe while no round trip has been measured.
const FIRST_WAIT: Time = 20_000;
/// A longer round trip measures the peer's absence, not the network.
const LONGEST_TRIP: u32 = 100_000;
const LONGEST_WAIT: Time = 1_000_000;
/// After this silence the local port is examined. A shorter outage is ridden out.
const PORT_GRACE: Time = 5_000_000;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Stopped,
    Starting,
    Running,
}

#[derive(Default)]
pub struct Timer {
    deadline: Time,
    /// The waits that have run out since the peer was heard. Unlike a difference of clock
    /// readings, this leaves out any time for which our own process was stopped.
    silence: Time,
    wait: u32,
    /// The smoothed round trip and its mean deviation; 0 until measured.
    trip: u32,
    deviation: u32,
    /// A segment whose round trip is being measured, and since when.
    timed: Option<(u32, u32)>,
    phase: Phase,
    backoff: u8,
    progressed: bool,
    heard: bool,
    /// The application wants a sign of life.
    watched: bool,
}

pub struct Timers {
    /// An entry is void unless it matches its peer's deadline.
    running: BinaryHeap<Reverse<(Time, Peer)>>,
    starting: Vec<Peer>,
    /// Peers that may be owed an acknowledgement, and when they get it.
    pub owing: Vec<Peer>,
    owed_at: Option<Time>,
    jitter: fastrand::Rng,
}

impl Timer {
    #[inline(always)]
    pub fn hear(&mut self) {
        (self.heard, self.watched) = (true, false);
    }

    pub fn measure(&mut self, since: u32, now: Time) {
        let sample = (now as u32).wrapping_sub(since).clamp(1, LONGEST_TRIP);
        if self.trip == 0 {
            (self.trip, self.deviation) = (sample, sample / 2);
        } else {
            self.deviation = (3 * self.deviation + self.trip.abs_diff(sample)) / 4;
            self.trip = (7 * self.trip + sample).div_ceil(8);
        }
    }

    fn next_wait(&self) -> Time {
        let base = match self.trip {
            0 => FIRST_WAIT,
            trip => Time::from(trip + 4 * self.deviation) + 2 * ACK_DELAY,
        };
        (base << self.backoff).min(LONGEST_WAIT)
    }
}

impl Timers {
    pub fn new(seed: u64) -> Self {
        let (running, starting, owing) = Default::default();
        Self { running, starting, owing, owed_at: None, jitter: fastrand::Rng::with_seed(seed) }
    }

    /// Makes room for every one of `peers` to be on each list.
    pub fn reserve(&mut self, peers: usize) -> Result<(), TryReserveError> {
        self.running.try_reserve(peers)?;
        self.starting.try_reserve(peers)?;
        self.owing.try_reserve(peers)
    }

    /// Makes sure that `timer` runs. True if it did not.
    #[inline(always)]
    pub fn start(&mut self, peer: Peer, timer: &mut Timer) -> bool {
        let stopped = timer.phase == Phase::Stopped;
        if stopped {
            self.restart(peer, timer);
        }
        stopped
    }

    /// Begins afresh, with the shortest wait.
    pub fn restart(&mut self, peer: Peer, timer: &mut Timer) {
        (timer.backoff, timer.silence) = (0, 0);
        if std::mem::replace(&mut timer.phase, Phase::Starting) != Phase::Starting {
            self.starting.push(peer);
        }
    }

    #[inline(always)]
    pub fn progress(&mut self, peer: Peer, timer: &mut Timer, ack: u32, now: Time) {
        timer.progressed = true;
        if let Some((_, since)) = timer.timed.take_if(|(segment, _)| before(*segment, ack)) {
            timer.measure(since, now);
        }
        if timer.backoff != 0 {
            self.restart(peer, timer);
        }
    }

    /// Segments are being resent to a peer that has just answered.
    pub fn repairing(&mut self, peer: Peer, timer: &mut Timer) {
        timer.timed = None;
        if timer.backoff != 0 {
            self.restart(peer, timer);
        }
    }

    /// Waits vary by a quarter, so that senders who collided once do not collide again.
    fn run(&mut self, peer: Peer, timer: &mut Timer, now: Time) {
        let wait = timer.next_wait();
        let wait = wait + self.jitter.u64(0..=wait / 4);
        (timer.phase, timer.wait, timer.deadline) = (Phase::Running, wait as u32, now + wait);
        (timer.progressed, timer.heard) = (false, false);
        self.running.push(Reverse((timer.deadline, peer)));
    }
}

impl Protocol {
    /// When [`advance`](Self::advance) next has work, which may be in the past.
    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        let Timers { running, starting, owing, owed_at, .. } = &self.timers;
        if !starting.is_empty() || (owed_at.is_none() && !owing.is_empty()) {
            return Some(self.now);
        }
        running.peek().map(|entry| entry.0.0).into_iter().chain(*owed_at).min()
    }

    /// Tells the time, and acts on nothing.
    pub fn set_time(&mut self, now: Time) {
        self.now = self.now.max(now);
    }

    /// Runs the timers. Take in waiting packets first, and flush afterwards.
    pub fn advance(&mut self, now: Time, wire: &mut impl Wire) {
        self.set_time(now);
        if self.timers.owed_at.take_if(|at| *at <= now).is_some() {
            for peer in self.timers.owing.drain(..) {
                let Some(remote) = self.peers.get_mut(peer.index()) else { continue };
                remote.inbound.listed = false;
                if remote.inbound.owed != 0 {
                    remote.inbound.prompt = true;
                    remote.make_ready(peer, &mut self.ready);
                }
            }
        } else if !self.timers.owing.is_empty() {
            self.timers.owed_at.get_or_insert(now + ACK_DELAY);
        }
        while let Some(&Reverse((at, peer))) = self.timers.running.peek()
            && at <= now
        {
            self.timers.running.pop();
            if let Some(remote) = self.peers.get(peer.index())
                && (remote.timer.phase, remote.timer.deadline) == (Phase::Running, at)
            {
                self.expire(peer, wire);
            }
        }
        // With no memory for an entry, a timer starts at a later call.
        while self.timers.running.try_reserve(1).is_ok()
            && let Some(peer) = self.timers.starting.pop()
        {
            if self.peers.get(peer.index()).is_some_and(|r| r.timer.phase == Phase::Starting) {
                self.wait_again(peer, true);
            }
        }
    }

    /// Finds out whether `peer` still lives.
    pub fn watch(&mut self, peer: Peer) {
        let remote = &mut self.peers[peer.index()];
        remote.timer.watched = true;
        self.timers.start(peer, &mut remote.timer);
    }

    fn is_waiting(&self, peer: Peer) -> bool {
        let remote = &self.peers[peer.index()];
        remote.state != State::Lost
            && (!remote.outbound.is_settled()
                || remote.timer.watched
                || remote.promotion.is_pending()
                || self.closing)
    }

    fn wait_again(&mut self, peer: Peer, measure: bool) {
        let waiting = self.is_waiting(peer);
        let remote = &mut self.peers[peer.index()];
        let timer = &mut remote.timer;
        if !waiting {
            (timer.phase, timer.backoff, timer.timed) = (Phase::Stopped, 0, None);
            return;
        }
        timer.timed = remote.outbound.oldest().filter(|_| measure).map(|at| (at, self.now as u32));
        self.timers.run(peer, timer, self.now);
    }

    fn expire(&mut self, peer: Peer, wire: &mut impl Wire) {
        let waiting = self.is_waiting(peer);
        let remote = &mut self.peers[peer.index()];
        let timer = &mut remote.timer;
        timer.silence = if timer.heard { 0 } else { timer.silence + Time::from(timer.wait) };
        let (silence, progressed) = (timer.silence, timer.progressed);
        if !waiting {
            return self.wait_again(peer, false);
        }
        if let State::Leaving(_) = remote.state {
            self.repeat_bye(peer, wire);
            return self.wait_again(peer, false);
        }

        let timed_out = u128::from(silence) >= self.config.peer_timeout.as_micros();
        if timed_out || silence >= PORT_GRACE {
            let cause = wire.local_fault(remote.route).or(timed_out.then_some(Fault::TimedOut));
            if let Some(cause) = cause {
                return self.give_up(peer, cause, wire);
            }
        }
        if !progressed {
            // A peer that answers, while we wait for an RC slot, is worth asking again soon.
            let eager = timer.heard && !self.config.ud_data && remote.promotion.up().is_none();
            timer.backoff = (timer.backoff + 1).min(if eager { 2 } else { 8 });
            let probe = remote.outbound.probe(self.now as u32);
            remote.state.contact();
            if self.control(peer, Body::Probe(&probe), wire).is_ok() {
                self.counters.ud_probes += 1;
            }
        }
        self.check_timeout(peer, silence, wire);
        if self.peers[peer.index()].timer.phase == Phase::Running {
            self.wait_again(peer, progressed);
        }
    }
}
