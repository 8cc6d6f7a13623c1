//! One transport, and the state of everything that is under way on it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use transport::{Address, Fault, Identity, Lock, Peer, Threading, Token, Transport, Window};

use crate::collective::Collectives;
use crate::incoming::Incoming;
use crate::intake::{Intake, Outlet};
use crate::link::{Answer, Links};
use crate::outgoing::Outgoing;
use crate::room::Shortage;
use crate::route::Routes;
use crate::send::{RECEIPTS_PER_POLL, Receipt};
use crate::table::{Id, Table};
use crate::upkeep::Upkeep;
use crate::{AddressVector, Error, Receives, Region, Regions, Reporter};

/// Nothing announces that memory has become free.
const SHORTAGE_NAP: Duration = Duration::from_millis(10);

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

pub struct Context<T> {
    pub(crate) transport: T,
    pub(crate) core: Core,
    pub(crate) upkeep: Upkeep,
    pub(crate) collectives: Collectives,
}

/// All but the transport, which lends its events to this.
pub(crate) struct Core {
    pub config: Config,
    pub address: Address,
    pub av: Arc<AddressVector>,
    pub routes: Routes,
    pub links: Links,
    pub receives: Arc<Lock<Receives>>,
    /// Which of the contexts that share `receives` this is.
    pub member: u32,
    pub regions: Arc<Regions>,
    /// The region used last, so that most requests leave the domain's table alone.
    pub recent_region: Option<Arc<Region>>,
    pub reporter: Reporter,
    pub receipts: Table<Receipt>,
    /// The number of receipts at which a send polls first.
    pub receipt_mark: usize,
    pub outgoing: Table<Outgoing>,
    pub incoming: Table<Incoming>,
    /// Windows of finished operations, to conceal once the transport is ours to call again.
    pub spent_windows: Vec<(Peer, Window)>,
    /// Receives that wait for a local sender's stream and could take the data themselves.
    pub pulled: Vec<Id>,
    /// The peers that we have asked to keep their data.
    pub throttling: Vec<Peer>,
    /// Room to gather scattered buffers into one frame.
    pub scratch: Vec<u8>,
    /// A thread that sleeps on this context and has to know of new work.
    pub sleeper: Option<Waker>,
    pub shortage: Shortage,
    pub stats: Stats,
}

#[derive(Default)]
pub(crate) struct Stats {
    /// Messages, RMA and atomic operations, by `transport::Path`.
    pub sent: [u64; 3],
    pub unexpected: u64,
    pub peers_lost: u64,
    pub malformed: u64,
    pub heap_stalls: u64,
    pub injects_dropped: u64,
}

/// Which table a [`Token`] points into.
#[derive(Clone, Copy)]
pub(crate) enum Waiter {
    Receipt(Id),
    Outgoing(Id),
    Incoming(Id),
}

impl From<Waiter> for Token {
    #[inline(always)]
    fn from(waiter: Waiter) -> Self {
        match waiter {
            Waiter::Receipt(id) => id << 2,
            Waiter::Outgoing(id) => id << 2 | 1,
            Waiter::Incoming(id) => id << 2 | 2,
        }
    }
}

impl From<Token> for Waiter {
    #[inline(always)]
    fn from(token: Token) -> Self {
        match token & 3 {
            0 => Self::Receipt(token >> 2),
            1 => Self::Outgoing(token >> 2),
            _ => Self::Incoming(token >> 2),
        }
    }
}

impl<T: Transport> Context<T> {
    pub fn new(
        who: Identity,
        transport: T,
        config: Config,
        regions: Arc<Regions>,
        receives: Arc<Lock<Receives>>,
    ) -> Self {
        let mut address = Address::new(who);
        transport.describe(&mut address);
        address.set_origin();
        let core = Core {
            config,
            address,
            av: Arc::new(AddressVector::new(Threading::SHARED, 0)),
            routes: Routes::default(),
            links: Links::default(),
            receives,
            member: 0,
            regions,
            recent_region: None,
            reporter: Reporter::default(),
            receipts: Table::default(),
            receipt_mark: RECEIPTS_PER_POLL,
            outgoing: Table::default(),
            incoming: Table::default(),
            spent_windows: Vec::new(),
            pulled: Vec::new(),
            throttling: Vec::new(),
            scratch: Vec::new(),
            sleeper: None,
            shortage: Shortage::default(),
            stats: Stats::default(),
        };
        Self { transport, core, upkeep: Upkeep::new(), collectives: Collectives::default() }
    }

    pub fn address(&self) -> Address {
        self.core.address
    }

    pub fn av(&self) -> &Arc<AddressVector> {
        &self.core.av
    }

    pub fn bind_av(&mut self, av: Arc<AddressVector>) {
        self.core.av = av;
        self.core.routes.forget();
    }

    pub fn reporter(&mut self) -> &mut Reporter {
        &mut self.core.reporter
    }

    pub fn receives(&self) -> &Arc<Lock<Receives>> {
        &self.core.receives
    }

    /// Matches against a queue that other contexts share, as its member number `member`.
    pub fn share_receives(&mut self, receives: Arc<Lock<Receives>>, member: u32) {
        (self.core.receives, self.core.member) = (receives, member);
    }

    /// Tells each peer that we contact that `name` is the endpoint at `socket`.
    pub fn announce(&mut self, socket: SocketAddr, name: Address) {
        self.core.routes.alias = Some((socket, name));
    }

    /// Answers for a scalable endpoint whose receive contexts have these addresses.
    pub fn serve_directory(&mut self, contexts: Vec<Address>) {
        self.core.routes.directory = contexts;
    }

    /// Takes in what has arrived and sends what can go. True if anything moved.
    #[inline(never)]
    pub fn progress(&mut self) -> bool {
        self.progress_into(&mut Outlet::default())
    }

    /// [`progress`](Self::progress) for a read of a completion queue.
    #[inline(always)]
    pub fn progress_into(&mut self, outlet: &mut Outlet) -> bool {
        if self.require_room().is_err()
            || self.upkeep.is_behind && self.upkeep.lets_catch_up(outlet)
        {
            return self.pump();
        }
        let mut moved = self.transport.poll(&mut Intake::new(&mut self.core, outlet));
        if self.core.links.any_ready() {
            moved |= self.pump();
        }
        if self.upkeep.is_due() {
            moved |= self.keep_up(moved);
        }
        if !self.core.reporter.internal.is_empty() {
            moved |= self.advance_collectives();
        }
        moved
    }

    /// Takes in what has arrived, and leaves all sending to the next progress. True if anything had.
    #[cold]
    pub(crate) fn poll_transport(&mut self) -> bool {
        let moved = self.transport.poll(&mut Intake::new(&mut self.core, &mut Outlet::default()));
        crate::completion::wake(&mut self.core.sleeper);
        moved
    }

    /// Prepares to sleep until `waker` is woken, and returns the longest safe sleep.
    pub fn arm(&mut self, waker: &Waker) -> Duration {
        self.upkeep.make_due();
        if self.progress() {
            return Duration::ZERO;
        }
        if self.core.is_short() {
            return SHORTAGE_NAP;
        }
        self.core.sleeper = Some(waker.clone());
        self.transport.arm(waker).min(self.longest_sleep())
    }

    /// Sends what is still queued or awaits its receive, giving up at `deadline`. Nothing more is
    /// reported, and afterwards the application's memory is not touched again.
    pub fn close(&mut self, deadline: Instant) {
        self.core.reporter = Reporter::default();
        // They take no further step, but the transport may use their memory until it has closed.
        let _abandoned = std::mem::take(&mut self.collectives);
        let is_owed = |core: &Core| core.outgoing.iter().any(|(_, out)| out.has_unsent_data());
        while self.core.links.any_ready() || is_owed(&self.core) {
            if Instant::now() >= deadline {
                log::warn!(
                    "{} closes with messages that their peers have not taken: if those are only \
                     late, raise FI_RSMLX_CLOSE_TIMEOUT",
                    self.core.address
                );
                break;
            }
            self.refuse_unexpected();
            if !self.progress() {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        self.conceal_spent_windows();
        for (_, out) in std::mem::take(&mut self.core.outgoing).iter() {
            out.window.into_iter().for_each(|window| self.transport.conceal(out.peer, window));
        }
        self.transport.close(deadline);
        self.core.incoming = Table::default();
    }

    /// No receive will come for these, and their senders may be closing and waiting as we are.
    fn refuse_unexpected(&mut self) {
        let (core, status) = (&mut self.core, Error::encode(Err(Fault::Closed.into())));
        let offers = core.receives.lock().refuse_all();
        for offered in offers {
            if core.links[offered.peer].generation == offered.generation {
                core.links.answer(offered.peer, Answer::Done { id: offered.offer.id, status });
            }
        }
    }

    pub fn has_had_peers(&self) -> bool {
        self.core.links.get(Peer(0)).is_some()
    }

    /// Reports each statistic by name.
    pub fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let Stats {
            sent: [shm, ud, rc],
            unexpected,
            peers_lost,
            malformed,
            heap_stalls,
            injects_dropped,
        } = self.core.stats;
        report("shm_sent", shm);
        report("ud_sent", ud);
        report("rc_sent", rc);
        report("unexpected", unexpected);
        report("peers_lost", peers_lost);
        report("frames_malformed", malformed);
        report("heap_stalls", heap_stalls);
        self.transport.counters(report);
        report("injects_dropped", injects_dropped);
    }
}
