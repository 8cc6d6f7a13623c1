//! The work that depends on time: stalled senders, silent peers and lost ones.
//!
//! The clock is read once in many polls, so none of this costs the small-message path anything.

use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use transport::{Fault, Identity, Peer, Transport};

use crate::context::Core;
use crate::flags::Space;
use crate::link::Answer;
use crate::{Context, Error, Flags, Outlet};

const POLLS_PER_LOOK: u32 = 256;
/// A stream that stands still for this long has a sender that is not polling.
const STALL: Duration = Duration::from_micros(200);
/// How long reads may go without a poll, while the application works off a backlog.
const CATCH_UP: Duration = Duration::from_millis(1);
const TICK: Duration = Duration::from_millis(100);
const WATCH: Duration = Duration::from_millis(500);
/// A watch visits every operation. With very many, it runs less often and takes one part in this.
const WATCH_SHARE: u32 = 100;

pub(crate) struct Upkeep {
    polls_left: u32,
    /// Since the last read, a receive has found its message waiting.
    pub is_behind: bool,
    last_poll_behind: Instant,
    last_stall_check: Instant,
    last_tick: Instant,
    next_watch: Instant,
    /// What we were waiting for at the last watch. Only a wait that spans two is looked into, so
    /// that busy peers get no probes.
    waited_for: FxHashSet<Awaited>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Awaited {
    Peer(Peer),
    /// The source of a directed receive, which we may never have been in touch with.
    Source {
        endpoint: u64,
        index: u64,
    },
}

impl Upkeep {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            polls_left: POLLS_PER_LOOK,
            is_behind: false,
            last_poll_behind: now,
            last_stall_check: now,
            last_tick: now,
            next_watch: now + WATCH,
            waited_for: FxHashSet::default(),
        }
    }

    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        self.polls_left -= 1;
        self.polls_left == 0
    }

    pub fn make_due(&mut self) {
        self.polls_left = 1;
    }

    /// Whether a read of an application that is behind should leave the transport alone. A poll
    /// takes in more messages than the one that was just received, so the backlog would only grow.
    #[cold]
    pub fn lets_catch_up(&mut self, outlet: &Outlet) -> bool {
        self.is_behind = false;
        outlet.has_queued() && !elapsed(&mut self.last_poll_behind, CATCH_UP, Instant::now())
    }
}

/// Whether `period` has passed since `last`, which then starts again.
fn elapsed(last: &mut Instant, period: Duration, now: Instant) -> bool {
    let due = now.duration_since(*last) >= period;
    if due {
        *last = now;
    }
    due
}

impl<T: Transport> Context<T> {
    /// `busy` says whether the poll before found anything. True if anything moved.
    #[cold]
    pub(crate) fn keep_up(&mut self, busy: bool) -> bool {
        self.upkeep.polls_left = POLLS_PER_LOOK;
        let now = Instant::now();
        if !self.core.pulled.is_empty() && elapsed(&mut self.upkeep.last_stall_check, STALL, now) {
            self.rescue_stalled(busy);
        }
        if elapsed(&mut self.upkeep.last_tick, TICK, now) {
            self.transport.tick(now);
            self.core.lift_throttles();
            if now >= self.upkeep.next_watch {
                self.watch_awaited(busy);
                self.upkeep.next_watch =
                    now + WATCH.max(now.elapsed() * WATCH_SHARE).min(20 * WATCH);
            }
        }
        self.core.links.any_ready() && self.pump()
    }

    pub(crate) fn longest_sleep(&self) -> Duration {
        if self.core.pulled.is_empty() { WATCH } else { STALL }
    }

    fn rescue_stalled(&mut self, busy: bool) {
        let (mut stalled, mut streaming) = (Vec::new(), Vec::new());
        self.core.pulled.retain(|&id| {
            let Some(incoming) = self.core.incoming.get(id) else { return false };
            match std::mem::replace(&mut incoming.seen_at, incoming.cursor) == incoming.cursor {
                true => stalled.push((incoming.peer, id)),
                false => streaming.push(incoming.peer),
            }
            !incoming.is_whole()
        });
        // A stream also stands still while an earlier one from its sender runs, or while we lag.
        if !busy {
            for (_, id) in stalled.into_iter().filter(|(peer, _)| !streaming.contains(peer)) {
                self.rescue(id);
            }
        }
    }

    fn watch_awaited(&mut self, busy: bool) {
        let core = &self.core;
        let peers = (core.receipts.iter().map(|(_, receipt)| receipt.peer))
            .chain(core.outgoing.iter().map(|(_, outgoing)| outgoing.peer))
            .chain(core.incoming.iter().map(|(_, incoming)| incoming.peer));
        // One by one, since `collect` would make room for every operation.
        let mut awaited = FxHashSet::default();
        peers.for_each(|peer| _ = awaited.insert(Awaited::Peer(peer)));
        awaited.extend(
            core.receives
                .lock()
                .awaited()
                .map(|(endpoint, index)| Awaited::Source { endpoint, index }),
        );
        let before = std::mem::take(&mut self.upkeep.waited_for);
        for &long in awaited.intersection(&before) {
            match long {
                Awaited::Peer(peer) => self.transport.watch(peer),
                Awaited::Source { endpoint, index } => self.watch_source(endpoint, index, busy),
            }
        }
        self.upkeep.waited_for = awaited;
    }

    fn watch_source(&mut self, endpoint: u64, index: u64, busy: bool) {
        let (Ok(address), true) =
            (self.core.av.address(index), self.endpoint_of(index) == Ok(endpoint))
        else {
            return;
        };
        // The peer may have sent its message and gone since the last poll.
        if self.core.routes.cause_of_loss(address.identity()).is_none()
            && self.transport.connect(&address).is_err()
            && self.poll_transport()
        {
            return;
        }
        match self.connect(&address) {
            Ok(peer) => self.transport.watch(peer),
            // While frames are coming in, the last ones of a peer that has gone may be among them.
            Err(cause) if !busy => self.core.fail_receives_from(endpoint, cause),
            Err(_) => {}
        }
    }
}

impl Core {
    fn lift_throttles(&mut self) {
        if self.receives.lock().kept <= self.config.unexpected_limit / 2 {
            for peer in std::mem::take(&mut self.throttling) {
                if std::mem::take(&mut self.links[peer].throttling) {
                    self.links.answer(peer, Answer::Throttle(false));
                }
            }
        }
    }

    #[cold]
    pub fn on_lost(&mut self, peer: Peer, cause: Fault) {
        let failures = self.reporter.failures;
        if self.links.get(peer).is_some_and(|link| link.open + link.held + link.passive != 0) {
            self.fail_transfers(peer, cause.into());
        }
        let Some(link) = self.links.retire(peer).filter(|link| link.who.endpoint != 0) else {
            return;
        };
        if cause != Fault::Closed {
            self.stats.peers_lost += 1;
            self.log_loss(link.who, cause);
        }
        self.routes.depart(link.who, cause);
        self.av.retire(link.who.endpoint);
        self.fail_receives_from(link.who.endpoint, cause);
        // A launcher sees a process end, but not a path. If injects were all that was lost, an MPI
        // that waits in a receive from any source would hear nothing.
        let lives = !matches!(cause, Fault::Closed | Fault::Died | Fault::Gone);
        if lives && link.is_addressed && self.reporter.failures == failures {
            self.reporter.finished(0, Flags::SEND, Err(cause.into()));
        }
    }

    fn log_loss(&self, who: Identity, cause: Fault) {
        let ours = self.address.describe();
        match self.av.index_of(who.endpoint).and_then(|index| self.av.address(index).ok()) {
            Some(theirs) => {
                let why = self.address.explain(&theirs, cause);
                log::error!("{ours} lost {}: {why}", theirs.describe());
            }
            None => log::error!("{ours} lost {who}, which is not in its address vector: {cause}"),
        }
    }

    fn fail_transfers(&mut self, peer: Peer, error: Error) {
        for id in self.receipts.select(|receipt| receipt.peer == peer) {
            if let Some(receipt) = self.receipts.remove(id) {
                self.reporter.finished(receipt.context, receipt.flags, Err(error));
            }
        }
        for id in self.outgoing.select(|outgoing| outgoing.peer == peer) {
            self.finish_outgoing(id, Err(error));
        }
        for id in self.incoming.select(|incoming| incoming.peer == peer) {
            let whole = self.incoming.get(id).is_some_and(|incoming| incoming.is_whole());
            self.finish_incoming(id, if whole { Ok(()) } else { Err(error) });
        }
    }

    /// An orderly close fails only collectives' receives: MPI lets a program post one and then cancel it.
    fn fail_receives_from(&mut self, endpoint: u64, cause: Fault) {
        let first = if cause == Fault::Closed { Space::Collective } else { Space::Untagged };
        loop {
            let withdrawn = self.receives.lock().withdraw_from(endpoint, first);
            let Some((_, receive)) = withdrawn else { return };
            self.fail_receive(receive, cause.into());
        }
    }
}
