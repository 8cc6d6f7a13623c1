//! The transport between contexts that can attach each other's memory.
//!
//! Each context owns one segment, which senders write and it alone reads. A frame is delivered once
//! it is there, whatever becomes of its sender. Long messages stream through cells, so that
//! one core copies in while the other copies out.

mod cells;
mod cma;
mod doorbell;
mod envelope;
mod inbound;
mod life;
mod link;
pub mod named;
mod outbound;
mod pen;
mod ring;
mod segment;
mod shuttle;
mod sysv;
mod upkeep;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use transport::{
    Access, Address, Again, Buffer, Copied, Fault, Identity, Limits, Notify, Path, Peer, Sent,
    Sink, Token, Transport, Window, bulk, crowd,
};
use zerocopy::{Immutable, IntoBytes};

use crate::cma::Cookie;
use crate::doorbell::Relay;
use crate::envelope::Content;
use crate::inbound::{INBOX_BATCH, Inbound};
use crate::life::Life;
use crate::link::Links;
use crate::ring::Kind;
use crate::segment::{CHUNK, LONG_CHUNK, Segment};

/// A receiver rings no bell when it makes room, so a sleeping sender looks again after a nap. Naps
/// double while nothing moves.
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(20);

/// More than one, so that peers that come and go are let go as fast as new ones are attached.
const CHECKS_PER_CONNECTION: u32 = 2;

pub struct Shm {
    who: Identity,
    segment: Arc<Segment>,
    life: Arc<Life>,
    links: Links,
    inbound: Inbound,
    /// The peers that have frames in `Link::awaited`.
    awaiting: Vec<Peer>,
    /// The peers in whose segments we hold a ring.
    holding: Vec<Peer>,
    /// The peers to report as lost at the next poll.
    doomed: BTreeMap<Peer, Fault>,
    /// The last peer that had no room.
    blocked_on: Option<Peer>,
    /// The last peer that `sweep` checked.
    swept: u32,
    use_cma: bool,
    cookie: Cookie,
    relay: Option<Relay>,
    /// It has prepared to sleep since the last tick.
    has_slept: bool,
    nap: Duration,
    stats: Stats,
}

#[derive(Default)]
struct Stats {
    rings_claimed: u64,
    cma_copies: u64,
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
        let life = Life::get().map_err(OpenError)?;
        let segment = Segment::create(who).map_err(OpenError)?;
        let cookie = Cookie::new(who.endpoint);
        segment.header().life.store(life.name(), Relaxed);
        segment.header().cookie.store(cookie.address(), Relaxed);
        Ok(Self {
            who,
            segment,
            life,
            links: Links::default(),
            inbound: Inbound::default(),
            awaiting: Vec::new(),
            holding: Vec::new(),
            doomed: BTreeMap::new(),
            blocked_on: None,
            swept: 0,
            use_cma,
            cookie,
            relay: None,
            has_slept: false,
            nap: SHORTEST_NAP,
            stats: Stats::default(),
        })
    }

    fn drain_inbox(&mut self, lines: u64, sink: &mut impl Sink) {
        let gone = |peer, cause| _ = self.doomed.insert(peer, cause);
        self.inbound.drain_inbox(lines, &self.segment, &mut self.links, sink, gone);
    }

    fn may_read(&self, peer: Peer) -> bool {
        self.use_cma && !self.links[peer].cma_failed
    }
}

impl Transport for Shm {
    fn describe(&self, address: &mut Address) {
        address.local = (self.segment.id() as u32 + 1).to_le_bytes();
    }

    fn connect(&mut self, address: &Address) -> Result<Peer, Fault> {
        let who = address.identity();
        if let Some(peer) = self.links.find(who) {
            return self.links[peer].barred.map_or(Ok(peer), Err);
        }
        let id = sysv::Id::try_from(u32::from_le_bytes(address.local).wrapping_sub(1));
        let id = id.map_err(|_| Fault::Unreachable)?;
        let segment = match Segment::attach(id, who) {
            Ok(segment) => Some(segment),
            // The first send tries again, for as long as the shortage may pass.
            Err(Fault::Exhausted) if !address.has_network() => None,
            Err(cause) => return Err(cause),
        };
        self.check_next(CHECKS_PER_CONNECTION);
        let peer = self.links.add(who, id);
        self.links[peer].segment = segment;
        Ok(peer)
    }

    #[inline]
    fn limits(&self, peer: Peer) -> Limits {
        // Two cores that copy at once beat the kernel's copy, but only while both are running.
        let prefer_copy = crowd::is_crowded() && self.may_read(peer);
        let (long_from, prefix) = match bulk::has_fast_strings() {
            // A short first frame gets the reader going, and whole cells keep the chain unbroken.
            true => (0, CHUNK + 2 * LONG_CHUNK),
            // The reader's copy of the last frame overlaps nothing, so that one should be short.
            false => (2 * LONG_CHUNK, 4 * CHUNK),
        };
        Limits {
            chunk: CHUNK,
            long_chunk: LONG_CHUNK,
            long_from,
            eager: 64 << 10,
            prefix: if prefer_copy { 0 } else { prefix },
            prefer_copy,
        }
    }

    #[inline(always)]
    fn send<H: IntoBytes + Immutable + ?Sized>(
        &mut self,
        to: Peer,
        head: &H,
        body: &[u8],
        notify: Notify,
    ) -> Result<Sent, Again> {
        self.send_frame(to, head.as_bytes(), body, notify)
    }

    #[inline(always)]
    fn send_at_once<const N: usize>(
        &mut self,
        to: Peer,
        head: &[u8; N],
        body: &[u8],
    ) -> Option<Path> {
        let link = self.links.get_mut(to).filter(|_| N + body.len() <= ring::ONE_LINE)?;
        link.push_to_ring(Kind::Inline, head, body).map(|_| Path::Shm)
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut any = self.inbound.inbox_has_more(&self.segment);
        if any {
            self.drain_inbox(INBOX_BATCH, sink);
        }
        any |= self.inbound.poll_rings(&self.segment, &mut self.links, sink);
        if !self.awaiting.is_empty() {
            any |= self.report_processed(sink);
        }
        if !self.doomed.is_empty() {
            self.bury(sink);
            any = true;
        }
        any
    }

    fn tick(&mut self, _now: Instant) {
        self.return_idle_rings();
        self.inbound.free_abandoned_rings(&self.segment);
        self.sweep();
        if !std::mem::take(&mut self.has_slept) {
            self.segment.header().resume_polling();
        }
    }

    fn watch(&mut self, peer: Peer) {
        self.check(peer);
    }

    fn expose(&mut self, _peer: Peer, buffer: Buffer, access: Access) -> Option<Window> {
        // A write could not be checked against the cookie until it had done its damage.
        (self.use_cma && access == Access::Read)
            .then(|| Window { address: buffer.address() as u64, key: 0 })
    }

    fn conceal(&mut self, _peer: Peer, _window: Window) {}

    fn copy(
        &mut self,
        peer: Peer,
        access: Access,
        local: Buffer,
        window: Window,
        offset: u64,
        _token: Token,
    ) -> Copied {
        if access != Access::Read || !self.may_read(peer) {
            return Copied::Refused;
        }
        let link = &mut self.links[peer];
        let who = link.who;
        let Ok(Some(segment)) = link.reach() else { return Copied::Refused };
        if let Err(error) =
            cma::read(segment, who.endpoint, window.address.wrapping_add(offset), local)
        {
            log::info!("cannot read the memory of peer {who} ({error}): it will send by copying");
            link.cma_failed = true;
            return Copied::Refused;
        }
        self.stats.cma_copies += 1;
        Copied::Done
    }

    fn arm(&mut self, waker: &Waker) -> Duration {
        self.has_slept = true;
        if self.relay.is_none() {
            self.relay = Relay::start(self.segment.clone()).ok();
        }
        let will_ring = self.relay.as_ref().is_some_and(|relay| {
            relay.aim(waker);
            self.segment.header().fall_asleep()
        });
        if self.inbound.has_more(&self.segment) || !self.doomed.is_empty() {
            return Duration::ZERO;
        }
        if will_ring && self.awaiting.is_empty() && self.blocked_on.is_none() {
            return Duration::MAX;
        }
        let next = (self.nap * 2).min(LONGEST_NAP);
        std::mem::replace(&mut self.nap, next)
    }

    fn close(&mut self, _deadline: Instant) {
        self.cookie.wipe();
        // A peer that misses this finds the segment closed, if it ever looks.
        for peer in (0..self.links.bound()).map(Peer) {
            if self.links.contains(peer) && self.links[peer].has_begun {
                self.push_to_inbox(peer, Content::Goodbye, Kind::Inline, &[], &[]);
            }
        }
        self.segment.header().close();
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        report("shm_rings", self.stats.rings_claimed);
        report("shm_malformed", self.inbound.malformed);
        report("cma_copies", self.stats.cma_copies);
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        let relay = self.relay.take();
        if self.segment.is_inherited() {
            return std::mem::forget(relay);
        }
        self.cookie.wipe();
        self.segment.header().close();
        if let Some(relay) = relay {
            relay.join();
        }
    }
}
