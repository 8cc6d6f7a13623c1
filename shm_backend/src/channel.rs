//! The way from one context to another, with the addresses that a frame needs already worked out.
//!
//! It is a mailbox in the receiver's segment, or for a while a ring that the sender has lent. One
//! count of positions runs through both, and the receiver keeps its head in the mailbox throughout.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use crate::fifo::Fifo;
use crate::mailbox::{Holder, Signal};
use crate::segment::{Header, RING, Segment};

pub struct Channel {
    fifo: Fifo<'static>,
    header: NonNull<Header>,
    signal: NonNull<Signal>,
    pub mailbox: usize,
    receiver: Arc<Segment>,
    /// The ring that is in use, and its sender's segment.
    ring: Option<(u8, Arc<Segment>)>,
}

// SAFETY: the pointers lead into segments, which any thread may use.
unsafe impl Send for Channel {}

impl Channel {
    pub fn new(receiver: Arc<Segment>, mailbox: usize) -> Self {
        Self::with_ring(receiver, mailbox, None)
    }

    fn with_ring(receiver: Arc<Segment>, mailbox: usize, ring: Option<(u8, Arc<Segment>)>) -> Self {
        let own = receiver.mailbox(mailbox);
        let fifo = ring.as_ref().map_or(own, |(index, sender)| sender.ring(*index, own));
        // SAFETY: both segments stay mapped for as long as this lives, and `fifo` lends no longer.
        let fifo = unsafe { std::mem::transmute::<Fifo<'_>, Fifo<'static>>(fifo) };
        let header = receiver.header();
        let (signal, header) = ((&header.mailboxes.signals[mailbox]).into(), header.into());
        Self { fifo, header, signal, mailbox, receiver, ring }
    }

    /// The same channel through a ring of the sender's, or through its mailbox again.
    pub fn through(&self, ring: Option<(u8, Arc<Segment>)>) -> Self {
        Self::with_ring(self.receiver.clone(), self.mailbox, ring)
    }

    #[inline(always)]
    pub fn ring(&self) -> Option<u8> {
        self.ring.as_ref().map(|&(index, _)| index)
    }

    #[inline(always)]
    pub fn fifo(&self) -> Fifo<'_> {
        self.fifo
    }

    /// [`fifo`](Self::fifo) if that is a ring, with a shape that the compiler knows.
    #[inline(always)]
    pub fn ring_fifo(&self) -> Option<Fifo<'_>> {
        // SAFETY: a ring has that shape.
        self.ring.as_ref().map(|_| unsafe { Fifo::new(self.fifo.start(), RING, self.fifo.control) })
    }

    /// The receiver's.
    #[inline(always)]
    pub fn header(&self) -> &Header {
        // SAFETY: the segment stays mapped for as long as this lives.
        unsafe { self.header.as_ref() }
    }

    #[inline(always)]
    pub fn signal(&self) -> &Signal {
        // SAFETY: as in `header`.
        unsafe { self.signal.as_ref() }
    }

    pub fn holder(&self) -> &Holder {
        &self.header().mailboxes.holders[self.mailbox]
    }

    /// Called by the sender after it has published a record, with the [`header`](Self::header) that
    /// it has at hand. There is no fence, so it can miss a signal that has only just been parked; the
    /// receiver allows for that.
    #[inline(always)]
    pub fn announce(&self, header: &Header) {
        compiler_fence(SeqCst);
        if self.signal().is_parked() {
            header.mailboxes.ring(self.mailbox);
        }
        header.doorbell.wake();
    }
}
