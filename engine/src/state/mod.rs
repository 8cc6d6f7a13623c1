//! The part of a context that every protocol uses, and the accounts of its operations.

mod delivery;
mod service;
mod standby;

use std::sync::Arc;
use std::task::Waker;

use platform::{Lock, Threading, heap};
use transport::{Address, Memory, Notify, Path, Peer, RemoteKey, Sent, Token, Transport};

use crate::av::AddressVector;
use crate::completion::Reporter;
use crate::error::Error;
use crate::flags::Flags;
use crate::matching::Receives;
use crate::peer::{Peers, Routes};
use crate::region::{RegionCache, Regions};

pub(crate) use service::{Connection, Service, Stage};
pub use service::{ConnectionId, Observer};
pub use standby::Standby;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Completions name their sender.
    pub report_source: bool,
    /// RMA keeps its order with everything else, at the price of waiting for long transfers.
    pub ordered: bool,
    /// The operations that may wait for room at one peer before more are refused.
    pub backlog: u32,
    /// The bytes of unexpected messages past which senders are asked to keep their data.
    pub unexpected_limit: usize,
}

pub(crate) struct State {
    pub config: Config,
    pub service: Service,
    pub address: Address,
    pub av: Arc<AddressVector>,
    pub routes: Routes,
    pub peers: Peers,
    pub receives: Arc<Lock<Receives>>,
    /// Which of the contexts that share `receives` this is.
    pub member: u32,
    pub regions: RegionCache,
    pub reporter: Reporter,
    /// The operations under way, each of which may need a completion entry.
    pub open: usize,
    /// How many of those are puts, gets and atomics that have left.
    pub accesses: usize,
    /// How many buffers are registered with the transport.
    registered: usize,
    /// Those of them that no operation needs any more. A poll cannot call the transport.
    unused_keys: Vec<(Peer, RemoteKey)>,
    /// For scattered buffers that go in one frame.
    pub gathered: Vec<u8>,
    /// A thread that sleeps on this context and has to know of new work.
    pub sleeper: Option<Waker>,
    pub standby: Option<Arc<Standby>>,
    /// The caller is the application, and not its helper.
    pub is_attended: bool,
    /// The last peer for which an operation was refused: an inject, or one past a full backlog.
    pub refused: Option<Peer>,
    /// A receive has completed, and it was the last one of its space.
    pub has_run_dry: bool,
    /// A general path has moved a frame since the timers last looked.
    pub has_traffic: bool,
    pub is_throttling: bool,
    pub is_short_of_memory: bool,
    pub stats: Stats,
}

#[derive(Default)]
pub(crate) struct Stats {
    /// Messages, RMA and atomic operations, by [`Path`].
    pub sent: [u64; Path::COUNTERS.len()],
    /// Their data, whichever way it moves.
    pub bytes: [u64; Path::COUNTERS.len()],
    pub unexpected: u64,
    pub peers_lost: u64,
    pub malformed: u64,
    pub heap_stalls: u64,
    pub injects_dropped: u64,
    pub helper_turns: u64,
    pub direct: u64,
}

impl Stats {
    #[inline(always)]
    pub fn count_bytes(&mut self, path: Path, len: usize) {
        self.bytes[path as usize] = self.bytes[path as usize].wrapping_add(len as u64);
    }
}

/// What every operation that this context begins has to remember.
#[derive(Clone, Copy)]
pub(crate) struct Operation {
    pub peer: Peer,
    pub context: usize,
    pub flags: Flags,
}

impl Operation {
    /// What the last frame of a message must ask for, to meet its completion level.
    #[inline(always)]
    pub fn notify(&self, token: Token) -> Notify {
        let weakest = self.flags & (Flags::INJECT_COMPLETE | Flags::TRANSMIT_COMPLETE);
        match self.flags.contains(Flags::DELIVERY_COMPLETE) {
            true => Notify::Processed(token),
            false if weakest == Flags::INJECT_COMPLETE => Notify::No,
            false => Notify::Arrived(token),
        }
    }
}

impl State {
    pub fn new(
        address: Address,
        config: Config,
        regions: Arc<Regions>,
        receives: Arc<Lock<Receives>>,
    ) -> Self {
        Self {
            config,
            service: Service::default(),
            address,
            av: Arc::new(AddressVector::new(Threading::SHARED, 0)),
            routes: Routes::default(),
            peers: Peers::default(),
            receives,
            member: 0,
            regions: RegionCache::new(regions),
            reporter: Reporter::default(),
            open: 0,
            accesses: 0,
            registered: 0,
            unused_keys: Vec::new(),
            gathered: Vec::new(),
            sleeper: None,
            standby: None,
            is_attended: true,
            refused: None,
            has_run_dry: false,
            has_traffic: false,
            is_throttling: false,
            is_short_of_memory: false,
            stats: Stats::default(),
        }
    }

    /// Makes sure of one more entry in the transmit queue.
    #[inline(always)]
    pub fn reserve_transmit(&mut self) -> Result<(), Error> {
        self.reporter.transmit.reserve(self.open)
    }

    #[inline(always)]
    pub fn reserve_receive(&mut self) -> Result<(), Error> {
        self.reporter.receive.reserve(self.open)
    }

    /// Counts a new entry in a protocol's table.
    #[inline(always)]
    pub fn open(&mut self, peer: Peer) {
        self.open += 1;
        self.peers[peer].entries += 1;
    }

    #[inline(always)]
    pub fn close(&mut self, peer: Peer) {
        self.open -= 1;
        self.peers[peer].entries -= 1;
    }

    /// [`open`](Self::open) for an operation whose first frame has been `sent`.
    #[inline(always)]
    pub fn begin(&mut self, Operation { peer, flags, .. }: Operation, sent: Sent) {
        self.stats.sent[sent.path as usize] += 1;
        self.open(peer);
        let peer = &mut self.peers[peer];
        peer.started += 1;
        peer.accesses += u32::from(flags.intersects(Flags::ACCESS));
        peer.barriers += u32::from(flags.contains(Flags::BARRIER));
        if flags.intersects(Flags::ACCESS) {
            self.accesses += 1;
            self.standby.iter().for_each(|standby| standby.note_work());
        }
    }

    /// Undoes [`begin`](Self::begin).
    #[inline(always)]
    pub fn undo(&mut self, op: Operation) {
        self.close(op.peer);
        let peer = &mut self.peers[op.peer];
        peer.started -= 1;
        peer.accesses -= u32::from(op.flags.intersects(Flags::ACCESS));
        peer.barriers -= u32::from(op.flags.contains(Flags::BARRIER));
        self.accesses -= usize::from(op.flags.intersects(Flags::ACCESS));
    }

    /// [`undo`](Self::undo), and reports the operation.
    #[inline]
    pub fn end(&mut self, op: Operation, key: Option<RemoteKey>, result: Result<(), Error>) {
        self.undo(op);
        self.release_key(op.peer, key);
        self.reporter.finished(op.context, op.flags, result);
    }

    /// Gives `key` a value, if it has none and the transport will register `memory`.
    pub fn register(
        &mut self,
        transport: &mut impl Transport,
        peer: Peer,
        memory: Memory,
        key: &mut Option<RemoteKey>,
    ) {
        if key.is_none() && self.unused_keys.try_reserve(self.registered + 1).is_ok() {
            *key = transport.register(peer, memory);
            self.registered += usize::from(key.is_some());
        }
    }

    #[inline(always)]
    pub fn release_key(&mut self, peer: Peer, key: Option<RemoteKey>) {
        if let Some(key) = key {
            self.unused_keys.push((peer, key));
            // Only to bring the next transmit progress about.
            self.peers.schedule(peer);
        }
    }

    #[inline(always)]
    pub fn deregister_unused(&mut self, transport: &mut impl Transport) {
        while let Some((peer, key)) = self.unused_keys.pop() {
            self.registered -= 1;
            transport.deregister(peer, key);
        }
    }

    /// Comes before work that allocates a little as it goes.
    #[cold]
    pub fn require_heap(&mut self) -> Result<(), Error> {
        if !heap::has_room() {
            self.note_shortage();
            return Err(Error::NoMemory);
        }
        self.is_short_of_memory = false;
        Ok(())
    }

    #[cold]
    pub fn note_shortage(&mut self) {
        if std::mem::replace(&mut self.is_short_of_memory, true) {
            return;
        }
        self.stats.heap_stalls += 1;
        // A context that hovers at the limit stalls often.
        if self.stats.heap_stalls.is_power_of_two() {
            log::error!(
                "{} is out of memory, and holds up new operations and unexpected messages until \
                 some is free: receive those that wait, read the completion queue, or raise `ulimit -v`",
                self.address
            );
        }
    }
}
