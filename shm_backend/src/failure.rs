//! Noticing that peers have gone, and letting go of them.

use transport::{Fault, Peer, Sink};

use crate::Shm;
use crate::bounce::BUFFERS;
use crate::ring::Memory;
use crate::segment::Inbox;

/// Peers that nobody is waiting for are checked for death this many to a tick.
const SWEEP: u32 = 8;

impl Shm {
    pub(crate) fn check(&mut self, peer: Peer) {
        if self.peers.contains(peer)
            && let Err(cause) = self.peers[peer].check()
        {
            self.peers.fail(peer, cause);
        }
    }

    pub(crate) fn sweep(&mut self) {
        if let Some(peer) = self.blocked_on.take() {
            self.check(peer);
        }
        // A peer that has only received sends no disconnect, and our mapping keeps its segment
        // alive.
        for peer in self.peers.handles() {
            let segment = self.peers.contains(peer).then(|| self.peers[peer].segment.as_ref());
            if segment.flatten().is_some_and(|segment| segment.header().doorbell.is_closed()) {
                self.peers.fail(peer, Fault::Closed);
            }
        }
        self.check_next(SWEEP);
    }

    /// Checks the next `count` peers, in rotation.
    pub(crate) fn check_next(&mut self, count: u32) {
        for _ in 0..count.min(self.peers.bound()) {
            self.swept = (self.swept + 1) % self.peers.bound();
            self.check(Peer(self.swept));
        }
    }

    /// Reports the failed peers as lost, once polls have taken all that they sent. The contexts of
    /// a scalable endpoint are one source, so those of a dead process go together. It allocates
    /// nothing.
    #[cold]
    pub(crate) fn reap(&mut self, sink: &mut impl Sink) -> bool {
        let (head, mut index, mut is_drained) = (self.inbound.inbox.position(), 0, true);
        while let Some(&peer) = self.peers.failed.get(index) {
            if let Some((cause, lap @ None)) = &mut self.peers[peer].failure {
                *lap = Some(head + Inbox::LINES);
                if *cause == Fault::Died {
                    self.check_siblings(peer);
                }
            }
            let state = &self.peers[peer];
            is_drained &= state.failure.is_some_and(|(cause, _)| lives(cause))
                || !self.inbound.ring_is_next(state, &self.segment);
            index += 1;
        }
        if !is_drained {
            return false;
        }
        let (is_empty, mut any) =
            (!self.inbound.inbox_has_more(&self.segment), self.peers.report_processed(sink));
        let mut failed = std::mem::take(&mut self.peers.failed);
        failed.retain(|&peer| {
            let failure =
                self.peers[peer].failure.take_if(|(_, lap)| is_empty || *lap <= Some(head));
            failure.inspect(|&(cause, _)| self.let_go(peer, cause, sink));
            any |= failure.is_some();
            failure.is_none()
        });
        self.peers.failed = failed;
        any
    }

    fn check_siblings(&mut self, of: Peer) {
        for peer in self.peers.handles() {
            if self.peers.contains(peer)
                && self.peers[peer].who.endpoint == self.peers[of].who.endpoint
            {
                self.check(peer);
            }
        }
    }

    fn let_go(&mut self, peer: Peer, cause: Fault, sink: &mut impl Sink) {
        let state = &mut self.peers[peer];
        sink.lost(peer, cause);
        if lives(cause) {
            state.barred = Some(cause).filter(|&cause| cause != Fault::Exhausted);
            state.introduced = sink.met(peer, state.who).is_ok();
            return;
        }
        if let Some(index) = state.ring_in {
            self.inbound.free_ring(index, &self.segment);
        }
        (0..BUFFERS).for_each(|index| self.segment.buffer(index).evict(state.who));
        self.peers.remove(peer);
    }
}

/// Whether we cannot answer the peer, but its frames still count.
fn lives(cause: Fault) -> bool {
    matches!(cause, Fault::Exhausted | Fault::Version | Fault::OtherUser)
}
