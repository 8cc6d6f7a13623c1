//! Noticing that peers have gone, and letting go of them.

use transport::{Fault, Peer, Sink};

use crate::Shm;
use crate::cells::CELLS;
use crate::ring::Memory;
use crate::segment::Inbox;

/// Peers that nobody is waiting for are checked for death this many to a tick.
const SWEEP: u32 = 8;

impl Shm {
    pub(crate) fn check(&mut self, peer: Peer) {
        if self.links.contains(peer)
            && let Err(cause) = self.links[peer].check()
        {
            self.doomed.entry(peer).or_insert(cause);
        }
    }

    pub(crate) fn sweep(&mut self) {
        if let Some(peer) = self.blocked_on.take() {
            self.check(peer);
        }
        // A peer that has only received says no goodbye, and our mapping keeps its segment alive.
        for (peer, link) in self.links.iter() {
            if link.segment.as_ref().is_some_and(|segment| segment.header().is_closed()) {
                self.doomed.entry(peer).or_insert(Fault::Closed);
            }
        }
        self.check_next(SWEEP);
    }

    /// Checks the next `count` peers, in rotation.
    pub(crate) fn check_next(&mut self, count: u32) {
        for _ in 0..count.min(self.links.bound()) {
            self.swept = (self.swept + 1) % self.links.bound();
            self.check(Peer(self.swept));
        }
    }

    /// Delivers all that the doomed peers sent, then reports them lost.
    #[cold]
    pub(crate) fn bury(&mut self, sink: &mut impl Sink) {
        if self.doomed.values().any(|&cause| cause == Fault::Died) {
            let ended: Vec<_> =
                self.doomed.keys().map(|&peer| self.links[peer].who.endpoint).collect();
            let siblings = self.links.iter().filter(|(_, link)| ended.contains(&link.who.endpoint));
            siblings
                .map(|(peer, _)| peer)
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|peer| self.check(peer));
        }
        // Whatever they wrote is within one lap of the inbox.
        self.drain_inbox(Inbox::LINES, sink);
        self.report_processed(sink);
        let doomed = std::mem::take(&mut self.doomed);
        // All of them first, since the contexts of a scalable endpoint are one source.
        for &peer in doomed.keys() {
            self.inbound.catch_up(peer, &self.segment, &mut self.links, sink);
        }
        for (peer, cause) in doomed {
            let link = &mut self.links[peer];
            sink.lost(peer, cause);
            if matches!(cause, Fault::Exhausted | Fault::Version | Fault::OtherUser) {
                // We cannot answer it, but it lives and its frames still count.
                link.barred = Some(cause).filter(|&cause| cause != Fault::Exhausted);
                sink.met(peer, link.who);
                continue;
            }
            if let Some(index) = link.ring_in {
                self.inbound.free_ring(index, &self.segment);
            }
            (0..CELLS).for_each(|index| self.segment.cell(index).evict(link.who));
            self.awaiting.retain(|&other| other != peer);
            self.holding.retain(|&other| other != peer);
            self.links.remove(peer);
        }
    }
}
