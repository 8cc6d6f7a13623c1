//! The transport between contexts that can attach each other's memory.
//!
//! Each context owns one segment, in which each of its senders has a mailbox to itself. A frame is
//! delivered once it is sent, whatever becomes of its sender. Long messages stream through bounce
//! buffers, so that one core copies in while the other copies out.

mod bounce;
mod channel;
mod cma;
mod contention;
mod doorbell;
mod failure;
mod fifo;
mod inbound;
mod link;
mod liveness;
mod loans;
mod mailbox;
pub mod named;
mod outbound;
mod own;
mod peer;
mod ring;
mod segment;
mod senders;
mod summons;
mod sysv;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use platform::scheduler;
use transport::{
    Address, Again, Copied, CopyUse, Fault, Identity, Limits, Memory, Networks, Notify, Peer,
    RemoteKey, Sent, Sink, Token, Transport,
};
use zerocopy::{Immutable, IntoBytes};

pub use summons::Bell;

use crate::cma::Cookie;
use crate::doorbell::Relay;
use crate::inbound::Inbound;
use crate::link::Rings;
use crate::liveness::LivenessToken;
use crate::own::OwnMemory;
use crate::peer::LocalPeers;
use crate::ring::Kind;
use crate::segment::{CHUNK, LONG_CHUNK, Segment};

/// A receiver rings no doorbell when it makes room, so a sleeping sender backs off and looks again.
/// The wait doubles while nothing moves.
const SHORTEST_BACKOFF: Duration = Duration::from_micros(50);
const LONGEST_BACKOFF: Duration = Duration::from_millis(20);

/// More than one, so that peers that come and go are let go as fast as new ones are attached.
const CHECKS_PER_CONNECTION: u32 = 2;

pub struct Shm {
    who: Identity,
    segment: Arc<Segment>,
    liveness: Arc<LivenessToken>,
    peers: LocalPeers,
    inbound: Inbound,
    rings: Rings,
    /// Where the search for a short bounce buffer goes on, for whichever peer.
    next_short: u8,
    /// The last peer that had no room.
    blocked_on: Option<Peer>,
    /// The last peer that `sweep` checked.
    swept: u32,
    use_cma: bool,
    cookie: Cookie,
    /// The serial number of the latest loan.
    last_loan: u64,
    own_memory: OwnMemory,
    relay: Option<Relay>,
    /// It has prepared to sleep since the last tick.
    has_slept: bool,
    backoff: Duration,
    stats: Stats,
}

#[derive(Default)]
struct Stats {
    cma_copies: u64,
    summons: u64,
}

/// Why a context has no shared memory.
#[derive(Debug)]
pub struct OpenError(io::Error);

impl std::fmt::Display for OpenError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let remedy = match self.0.raw_os_error() {
            Some(libc::ENOSPC) => "raise kernel.shmmni or kernel.shmall",
            Some(libc::EINVAL) => "raise kernel.shmmax",
            Some(libc::ENOMEM) => "free memory, or raise vm.max_map_count or `ulimit -v`",
            _ => "allow shmget and shmat in this container",
        };
        write!(f, "cannot make a System V shared-memory segment: {}: {remedy}", self.0)
    }
}

impl std::error::Error for OpenError {}

impl Shm {
    /// The bytes of shared memory that each context owns.
    pub const SEGMENT_LEN: usize = segment::LEN;

    pub fn open(who: Identity, use_cma: bool) -> Result<Self, OpenError> {
        let liveness = LivenessToken::get().map_err(OpenError)?;
        let segment = Segment::create(who).map_err(OpenError)?;
        let cookie = Cookie::new(who.endpoint);
        segment.header().liveness.store(liveness.name(), Relaxed);
        segment.header().cookie.store(cookie.address(), Relaxed);
        Ok(Self {
            who,
            segment,
            liveness,
            peers: LocalPeers::default(),
            inbound: Inbound::default(),
            rings: Rings::default(),
            next_short: 0,
            blocked_on: None,
            swept: 0,
            use_cma,
            cookie,
            last_loan: 0,
            own_memory: OwnMemory::default(),
            relay: None,
            has_slept: false,
            backoff: SHORTEST_BACKOFF,
            stats: Stats::default(),
        })
    }

    /// Afterwards no peer writes our memory, and none believes what it reads there.
    fn withdraw_memory(&self) {
        self.segment.header().loans.revoke_all();
        self.cookie.wipe();
    }

    fn is_us(&self, peer: Peer) -> bool {
        self.peers[peer].who == self.who
    }

    fn may_copy(&self, peer: Peer) -> bool {
        self.use_cma && !self.peers[peer].cma_failed
    }
}

impl Transport for Shm {
    fn describe(&self, address: &mut Address) {
        address.local = (self.segment.id() as u32 + 1).to_le_bytes();
    }

    fn connect(&mut self, address: &Address) -> Result<Peer, Fault> {
        let who = address.identity();
        if let Some(peer) = self.peers.find(who) {
            return self.peers[peer].barred.map_or(Ok(peer), Err);
        }
        let id = sysv::Id::try_from(u32::from_le_bytes(address.local).wrapping_sub(1));
        let id = id.map_err(|_| Fault::Unreachable)?;
        let segment = match Segment::attach(id, who) {
            Ok(segment) => Some(segment),
            // The first send tries again, for as long as the shortage may pass.
            Err(Fault::Exhausted) if !address.networks().contains(Networks::ADAPTER) => None,
            Err(cause) => return Err(cause),
        };
        self.check_next(CHECKS_PER_CONNECTION);
        let peer = self.peers.add(who, id).ok_or(Fault::Exhausted)?;
        self.peers[peer].segment = segment;
        Ok(peer)
    }

    #[inline]
    fn limits(&self, peer: Peer) -> Limits {
        // Two cores that copy at once beat the kernel's copy, but only while both are running.
        let copy = match self.may_copy(peer) {
            true if scheduler::is_oversubscribed() || self.is_us(peer) => CopyUse::Preferred,
            true => CopyUse::Fallback,
            false => CopyUse::Never,
        };
        // A short first frame gets the reader going, and the rest fill their bounce buffers.
        let (eager, prefix) = match copy {
            CopyUse::Preferred => (32 << 10, 0),
            _ => (64 << 10, CHUNK + 2 * LONG_CHUNK),
        };
        Limits { chunk: CHUNK, long_chunk: LONG_CHUNK, eager, prefix, copy }
    }

    #[inline(always)]
    fn send<H: IntoBytes + Immutable + ?Sized>(
        &mut self,
        to: Peer,
        head: &H,
        body: &[u8],
        notify: Notify,
    ) -> Result<Sent, Again> {
        self.send_frame(to, head, body, notify)
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut any = self.inbound.poll(&self.segment, &mut self.peers, sink);
        if !self.peers.awaiting.is_empty() {
            any |= self.peers.report_processed(sink);
        }
        if !self.peers.failed.is_empty() {
            any |= self.reap(sink);
        }
        any
    }

    fn tick(&mut self, _now: Instant) {
        self.review_links();
        self.inbound.review(&self.segment, &mut self.peers);
        self.inbound.ring_missed(&self.segment, &self.peers);
        self.inbound.free_abandoned(&self.segment);
        self.sweep();
        if !std::mem::take(&mut self.has_slept) {
            self.segment.header().doorbell.resume_polling();
        }
    }

    fn watch(&mut self, peer: Peer) {
        self.check(peer);
    }

    fn summon(&mut self, peer: Peer, patience: Duration, now: Instant) -> Option<Instant> {
        self.peers.contains(peer).then(|| self.summon_peer(peer, patience, now))?
    }

    fn register(&mut self, peer: Peer, memory: Memory) -> Option<RemoteKey> {
        let key = match memory {
            _ if !self.use_cma => return None,
            _ if self.is_us(peer) => self.own_memory.register(&memory)?,
            Memory::Source(_) => 0,
            Memory::Destination(_) => {
                self.last_loan += 1;
                self.segment.header().loans.open(self.last_loan)?
            }
        };
        Some(RemoteKey { address: memory.range().start as u64, key, ..RemoteKey::default() })
    }

    fn deregister(&mut self, _peer: Peer, RemoteKey { key, .. }: RemoteKey) {
        if !self.own_memory.deregister(key) && key != 0 {
            self.segment.header().loans.revoke(key);
        }
    }

    fn copy(&mut self, peer: Peer, local: Memory, key: RemoteKey, offset: u64, _: Token) -> Copied {
        if !self.may_copy(peer) {
            return Copied::Refused;
        }
        if self.is_us(peer) {
            return self.own_memory.copy(local, key.key, offset);
        }
        let state = &mut self.peers[peer];
        let (who, address) = (state.who, key.address.wrapping_add(offset));
        let Ok(Some(segment)) = state.reach() else { return Copied::Refused };
        let outcome = match local {
            Memory::Destination(into) => Some(cma::read(segment, who.endpoint, address, into)),
            Memory::Source(from) => {
                segment.header().loans.hold(key.key, self.liveness.name(), || {
                    cma::write(segment, who.endpoint, address, from)
                })
            }
        };
        match outcome {
            None => return Copied::Refused,
            Some(Err(error)) => {
                log::info!("cannot reach the memory of peer {who} ({error}): data goes by copying");
                state.cma_failed = true;
                return Copied::Refused;
            }
            Some(Ok(())) => self.stats.cma_copies += 1,
        }
        Copied::Done
    }

    fn arm(&mut self, waker: &Waker) -> Duration {
        self.has_slept = true;
        if self.relay.is_none() {
            self.relay = Relay::start(self.segment.clone()).ok();
        }
        let will_ring = self.relay.as_ref().is_some_and(|relay| {
            relay.aim(waker);
            self.segment.header().doorbell.fall_asleep()
        });
        self.inbound.ring_missed(&self.segment, &self.peers);
        if self.inbound.has_more(&self.segment) || !self.peers.failed.is_empty() {
            return Duration::ZERO;
        }
        if will_ring && self.peers.awaiting.is_empty() && self.blocked_on.is_none() {
            return Duration::MAX;
        }
        let next = (self.backoff * 2).min(LONGEST_BACKOFF);
        std::mem::replace(&mut self.backoff, next)
    }

    fn close(&mut self, _deadline: Instant) {
        self.withdraw_memory();
        // A peer that misses this finds the segment closed, if it ever looks.
        for peer in self.peers.handles() {
            if self.peers.contains(peer) && self.peers[peer].link.is_some() {
                self.send_record(peer, Kind::Disconnect, &[], &[]);
            }
        }
        self.segment.header().doorbell.close();
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("shm_rings", self.rings.times_lent);
        report("shm_malformed", self.inbound.malformed);
        report("cma_copies", self.stats.cma_copies);
        report("shm_summons", self.stats.summons);
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        let relay = self.relay.take();
        if self.segment.is_inherited() {
            return std::mem::forget(relay);
        }
        self.withdraw_memory();
        self.segment.header().doorbell.close();
        if let Some(relay) = relay {
            relay.join();
        }
    }
}
