//! Noticing that peers have gone, and letting go of them.

use transport::{Fault, Peer, Sink};

use crate::Shm;
use crate::cells::CELLS;
use crate::ring::Memory;
use crate::segment::Inbox;

/// Peers that nobody is waiting for are checked this many to a tick, to free their segments.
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
        for _ in 0..SWEEP.min(self.links.bound()) {
            self.swept = (self.swept + 1) % self.links.bound();
            self.check(Peer(self.swept));
        }
    }

    /// Delivers all that the doomed peers sent, then reports them lost.
    #[cold]
    pub(crate) fn bury(&mut self, sink: &mut impl Sink) {
        // Whatever they wrote is within one lap of the inbox.
        self.drain_inbox(Inbox::LINES, sink);
        self.report_processed(sink);
        for (peer, cause) in std::mem::take(&mut self.doomed) {
            self.inbound.catch_up(peer, &self.segment, &mut self.links, sink);
            let link = &mut self.links[peer];
            if cause == Fault::Died {
                log::error!(
                    "peer {} on this host ended without closing its endpoint, so operations of {} \
                     with it fail: look for the reason in that process's output or in `dmesg`",
                    link.who,
                    self.who
                );
            }
            sink.lost(peer, cause);
            if matches!(cause, Fault::Exhausted | Fault::Version) {
                // We cannot answer it, but it lives and its frames still count.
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
