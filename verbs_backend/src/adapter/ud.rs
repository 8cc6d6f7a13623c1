//! The UD queue pair. Whatever goes wrong here is, to the protocol, only loss.
//!
//! Sends complete in order, so one signalled send frees the places and buffers of all before it.
//! A signal is asked for well before either runs out.

use std::time::Instant;

use verbs_device::{
    AddressHandle, Completion, Cq, Pool, Port, QueueSizes, Result, Span, Status, UdQp, Work,
};
use zerocopy::{FromBytes, IntoBytes};

use super::{SETTLE, Tag, stage};
use crate::packet::Header;
use crate::protocol::{Full, TINY_PACKET};

pub const RECEIVES: u32 = 384;
const SENDS: u32 = 128;
/// The most completions that it can have waiting.
pub const COMPLETIONS: u32 = RECEIVES + SENDS;
/// Buffers for packets that do not go inline. It divides the range of the counters below.
const BUFFERS: u16 = 64;
const REPOST_BATCH: usize = 32;
const QKEY: u32 = u32::from_be_bytes(*b"rsml");

/// Sends, and those of them that took a buffer.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Count {
    sends: u16,
    buffers: u16,
}

impl Count {
    #[inline(always)]
    fn since(self, earlier: Self) -> Self {
        let buffers = self.buffers.wrapping_sub(earlier.buffers);
        Self { sends: self.sends.wrapping_sub(earlier.sends), buffers }
    }
}

// Fields drop in order.
pub struct Ud {
    qp: UdQp,
    outbox: Pool,
    inline: usize,
    depth: u16,
    signal_every: u16,
    /// How many more tiny packets surely have room, and come before the next signal.
    tiny_left: u16,
    posted: Count,
    signalled: Count,
    completed: Count,
    /// Receive buffers that are ours again, and how many of them are worth posting.
    consumed: Vec<u16>,
    repost: usize,
    generation: u16,
    /// When the queue pair failed. Soft-RoCE fails it for a send while the link is down.
    broken: Option<Instant>,
}

impl Ud {
    /// `inbox` must outlive it.
    pub fn new(port: &Port, cq: &Cq, inbox: &Pool) -> Result<Self> {
        let receives = inbox.slots() as u32;
        let sizes = QueueSizes { sends: SENDS, receives, spans: 2, inline: 188 };
        let qp = UdQp::new(port, cq, cq, sizes, QKEY)?;
        let sizes = qp.sizes();
        let mut ud = Self {
            qp,
            outbox: Pool::new(port, BUFFERS.into(), port.local().address.mtu().bytes())?,
            inline: sizes.inline as usize,
            depth: sizes.sends as u16,
            signal_every: (sizes.sends as u16).div_ceil(4),
            tiny_left: 0,
            posted: Count::default(),
            signalled: Count::default(),
            completed: Count::default(),
            consumed: (0..receives as u16).collect(),
            repost: REPOST_BATCH.min(inbox.slots().div_ceil(8)),
            generation: 0,
            broken: None,
        };
        ud.post_receives(inbox).map(|()| ud)
    }

    pub fn number(&self) -> u32 {
        self.qp.number()
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        to: &AddressHandle,
        queue_pair: u32,
        header: &Header,
        session_header: &[u8],
        body: &[u8],
    ) -> std::result::Result<(), Full> {
        if self.broken.is_some() {
            return Ok(());
        }
        let busy = self.posted.since(self.completed);
        let inline = session_header.is_empty() && size_of::<Header>() + body.len() <= self.inline;
        if busy.sends >= self.depth || (!inline && busy.buffers >= BUFFERS) {
            return Err(Full::Ud);
        }
        let mut spans = [Span::unregistered(header.as_bytes()), Span::unregistered(body)];
        if !inline {
            let slot = usize::from(self.posted.buffers % BUFFERS);
            spans[0] = stage(&mut self.outbox, slot, [header.as_bytes(), session_header, body]);
            self.posted.buffers = self.posted.buffers.wrapping_add(1);
        }
        self.posted.sends = self.posted.sends.wrapping_add(1);
        let quiet = self.posted.since(self.signalled);
        let signalled = quiet.sends >= self.signal_every || quiet.buffers >= BUFFERS / 4;
        if signalled {
            self.signalled = self.posted;
        }
        if self.inline >= TINY_PACKET {
            let until_signal = self.signal_every - 1 - self.posted.since(self.signalled).sends;
            self.tiny_left = until_signal.min(self.depth - 1 - busy.sends);
        }
        let Count { sends: count, buffers: index } = self.posted;
        let id = Tag { kind: Tag::UD_SEND, index, generation: self.generation, count }.id();
        let spans = &spans[..if inline && !body.is_empty() { 2 } else { 1 }];
        // SAFETY: address handles outlive the queue pair, and a staged packet keeps its buffer
        // until a completion has passed it.
        let outcome =
            unsafe { self.qp.send(to, queue_pair, QKEY, Work { id, spans, signalled, inline }) };
        if let Err(error) = outcome {
            self.fail(&error);
        }
        Ok(())
    }

    /// Sends a packet of up to [`TINY_PACKET`] bytes, if there is room.
    #[inline(always)]
    pub fn send_tiny(&mut self, to: &AddressHandle, queue_pair: u32, packet: &[u8]) -> Option<()> {
        debug_assert!(packet.len() <= TINY_PACKET);
        let Some(left) = self.tiny_left.checked_sub(1) else {
            return self.send_counted(to, queue_pair, packet);
        };
        self.tiny_left = left;
        self.posted.sends = self.posted.sends.wrapping_add(1);
        // Only a failure completes it, and then the counts start afresh.
        let id = Tag { kind: Tag::UD_SEND, index: 0, generation: self.generation, count: 0 };
        // SAFETY: address handles outlive the queue pair, and `tiny_left` is 0 unless these fit.
        if let Err(error) = unsafe { self.qp.send_inline(to, queue_pair, id.id(), packet) } {
            self.fail(&error);
        }
        Some(())
    }

    #[cold]
    fn send_counted(&mut self, to: &AddressHandle, queue_pair: u32, packet: &[u8]) -> Option<()> {
        let (header, body) = Header::ref_from_prefix(packet).ok()?;
        self.send(to, queue_pair, header, &[], body).ok()
    }

    #[inline(always)]
    pub fn sent(&mut self, tag: Tag, status: Status) {
        if tag.generation == self.generation {
            self.completed = Count { sends: tag.count, buffers: tag.index };
            if !status.is_success() {
                self.fail(&status);
            }
        }
    }

    /// How much a receive took. Its buffer stays untouched until [`repost`](Self::repost).
    #[inline(always)]
    pub fn received(&mut self, tag: Tag, completion: &Completion) -> Option<usize> {
        if tag.generation != self.generation {
            return None;
        }
        self.consumed.push(tag.index);
        let len = completion.received();
        if len.is_none() {
            self.fail(&completion.status());
        }
        len
    }

    #[inline(always)]
    pub fn repost(&mut self, inbox: &Pool) {
        if self.consumed.len() >= self.repost
            && self.broken.is_none()
            && let Err(error) = self.post_receives(inbox)
        {
            self.fail(&error);
        }
    }

    #[inline(never)]
    fn post_receives(&mut self, inbox: &Pool) -> Result<()> {
        let buffers = self.consumed.drain(..).map(|index| {
            let tag = Tag { kind: Tag::UD_RECEIVE, index, generation: self.generation, count: 0 };
            (tag.id(), inbox.span(index.into(), inbox.slot_len()))
        });
        // SAFETY: a slot is read only between its completion and its return here.
        unsafe { self.qp.receive(buffers) }
    }

    #[cold]
    fn fail(&mut self, cause: &dyn std::fmt::Display) {
        if self.broken.is_none() {
            log::debug!("UD queue pair {} will be restarted: {cause}", self.number());
            (self.broken, self.tiny_left) = (Some(Instant::now()), 0);
        }
    }

    #[inline]
    pub fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    /// Restarts a failed queue pair under its old number, which is part of our address.
    pub fn repair(&mut self, now: Instant, inbox: &Pool) {
        if self.broken.take_if(|since| now >= *since + SETTLE).is_none() {
            return;
        }
        self.generation = self.generation.wrapping_add(1);
        (self.signalled, self.completed) = (self.posted, self.posted);
        self.consumed.clear();
        self.consumed.extend(0..inbox.slots() as u16);
        if let Err(error) = self.qp.restart().and_then(|()| self.post_receives(inbox)) {
            self.fail(&error);
        }
    }

    pub fn signal_every_send(&mut self) {
        (self.signal_every, self.tiny_left) = (1, 0);
    }

    pub fn is_quiet(&self) -> bool {
        self.completed == self.signalled || self.is_broken()
    }
}
