//! The pool of RC queue pairs, with their shared receive queue and send buffers. None of it exists
//! until the first peer is promoted.
//!
//! All queue pairs together never have more work outstanding than the completion queue can hold
//! should it all be flushed.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use slab::Slab;
use transport::{Fault, MAX_FRAME, Peer, Token};
use verbs_device::{
    Cq, Error, Pool, Port, QueueSizes, RcQp, Registrar, Registration, Retry, Span, Srq, Status,
    Work,
};
use zerocopy::IntoBytes;

use super::rdma::{COPY_WORK, Copies, Rdma};
use super::{SETTLE, Tag, stage};
use crate::packet::{Header, LinkEnd};
use crate::protocol::{Full, LinkId, Protocol};

const RECEIVES: u32 = 128;
const RESTOCK: usize = 16;
const BUFFERS: u16 = 32;
/// One stalled peer may not hold every buffer.
const BUFFERS_EACH: u16 = BUFFERS / 2;
const DEPTH: u32 = 128;
const SIGNAL_EVERY: u32 = 32;
/// The work that busy queue pairs may have outstanding, beyond what idle ones leave unsignalled.
const BUSY_WORK: u32 = 512;
const PACKET: usize = size_of::<Header>() + MAX_FRAME;
/// Half a second in all. Giving up early is safe, since UD takes over.
const RETRY: Retry = Retry { timeout: 14, resends: 6, not_ready: 7 };

/// What a signalled work request holds.
pub(super) enum Held {
    Nothing,
    Buffer(u16),
    Chunk { _pinned: Registration },
    Witness,
}

// Fields drop in order.
pub(super) struct Link {
    pub qp: RcQp,
    pub peer: Peer,
    pub life: u16,
    first_packet: u32,
    /// Work whose place in the queue is not free yet, and how much of it is after the last signal.
    pub outstanding: u32,
    pub unsignalled: u32,
    /// For each signal, how much work it completes.
    pub signals: VecDeque<(u32, Held)>,
    buffers: u16,
    /// Work could not be posted.
    pub broken: bool,
    pub copies: Copies,
}

// Fields drop in order.
struct Shared {
    srq: Srq,
    outbox: Pool,
    free: Vec<u16>,
}

// Fields drop in order.
pub struct Rc {
    pub(super) links: Slab<Link>,
    /// Stopped, but not destroyed yet: some drivers would discard their unpolled completions, and
    /// the shared receive buffers with them.
    stopped: VecDeque<(Instant, Link)>,
    shared: Option<Shared>,
    inbox: Arc<OnceLock<Pool>>,
    spent: Vec<u16>,
    pub rdma: Rdma,
    pub(super) outstanding: u32,
    most_outstanding: u32,
    slots: usize,
    lives: u16,
    /// Some link has copies under way, or is broken.
    pub(super) watchful: bool,
    warned: bool,
    cq: Cq,
    port: Port,
}

impl Link {
    /// The work that `spans` make. Unless it holds nothing, it is signalled.
    #[inline(always)]
    pub fn work<'a>(&mut self, index: LinkId, spans: &'a [Span], held: Held) -> Work<'a> {
        let inline = matches!(held, Held::Nothing);
        self.outstanding += 1;
        self.unsignalled += 1;
        let signalled = !inline || self.unsignalled >= SIGNAL_EVERY;
        if signalled {
            self.signals.push_back((std::mem::take(&mut self.unsignalled), held));
        }
        let id = Tag { kind: Tag::RC_WORK, index, life: self.life, count: 0 }.id();
        Work { id, spans, signalled, inline }
    }
}

impl Rc {
    /// How many completions `slots` queue pairs can have waiting.
    pub fn completions(slots: usize) -> u32 {
        if slots == 0 {
            0
        } else {
            RECEIVES + BUSY_WORK + slots as u32 * (SIGNAL_EVERY + COPY_WORK)
        }
    }

    /// As many of the `wanted` slots as the adapter bears, if UD needs `taken` completions.
    pub fn slots_for(port: &Port, wanted: usize, taken: u32) -> usize {
        let limits = port.limits();
        if limits.srq_depth < RECEIVES || limits.queue_depth < DEPTH {
            return 0;
        }
        let room = limits.cq_entries.saturating_sub(taken + RECEIVES + BUSY_WORK);
        let most = (room / (SIGNAL_EVERY + COPY_WORK)).min(limits.queue_pairs.saturating_sub(1));
        wanted.min(most.min(LinkId::MAX.into()) as usize)
    }

    pub fn new(
        port: &Port,
        cq: &Cq,
        slots: usize,
        inbox: Arc<OnceLock<Pool>>,
        registrar: Registrar,
    ) -> Self {
        Self {
            links: Slab::new(),
            stopped: VecDeque::new(),
            shared: None,
            inbox,
            spent: Vec::new(),
            rdma: Rdma::new(registrar, port.limits().message_len),
            outstanding: 0,
            most_outstanding: BUSY_WORK + slots as u32 * SIGNAL_EVERY,
            slots,
            lives: 0,
            watchful: false,
            warned: false,
            cq: cq.clone(),
            port: port.clone(),
        }
    }

    pub fn slots(&self) -> usize {
        self.slots
    }

    /// RC is only ever an improvement, so its troubles are mentioned once.
    fn trouble(&mut self, error: &Error) -> Fault {
        let level = if self.warned { log::Level::Debug } else { log::Level::Warn };
        log::log!(level, "{} cannot make an RC connection: {error}", self.port.local());
        self.warned = true;
        error.fault()
    }

    fn make_queue_pair(&mut self) -> verbs_device::Result<RcQp> {
        let shared = match &mut self.shared {
            Some(shared) => shared,
            none => {
                let inbox = Pool::new(&self.port, RECEIVES as usize, PACKET)?;
                let outbox = Pool::new(&self.port, BUFFERS.into(), PACKET)?;
                let srq = Srq::new(&self.port, RECEIVES)?;
                self.inbox.get_or_init(|| inbox);
                self.spent = (0..RECEIVES as u16).collect();
                none.insert(Shared { srq, outbox, free: (0..BUFFERS).collect() })
            }
        };
        let sizes = QueueSizes { sends: DEPTH, receives: 0, spans: 2, inline: 220 };
        let qp = RcQp::new(&self.port, &self.cq, &self.cq, &shared.srq, sizes);
        self.restock();
        qp
    }

    pub fn open(&mut self, peer: Peer) -> Result<(LinkId, LinkEnd), Fault> {
        let qp = self.make_queue_pair().map_err(|error| self.trouble(&error))?;
        let first_packet = transport::random() as u32;
        let end = LinkEnd { queue_pair: qp.number().into(), first_packet: first_packet.into() };
        self.lives = self.lives.wrapping_add(1);
        let index = self.links.insert(Link {
            qp,
            peer,
            life: self.lives,
            first_packet,
            outstanding: 0,
            unsignalled: 0,
            signals: VecDeque::with_capacity(BUFFERS.into()),
            buffers: 0,
            broken: false,
            copies: Copies::default(),
        });
        Ok((index as LinkId, end))
    }

    pub fn connect(
        &mut self,
        index: LinkId,
        path: &verbs_device::Route,
        to: &LinkEnd,
    ) -> Result<(), Fault> {
        let Link { qp, first_packet, .. } = &self.links[index.into()];
        qp.connect(path, to.queue_pair.get(), *first_packet, to.first_packet.get(), RETRY)
            .map_err(|error| self.trouble(&error))
    }

    pub fn close(&mut self, index: LinkId) -> Vec<Token> {
        let mut link = self.links.remove(index.into());
        let cut_short = link.copies.abandon();
        match link.qp.fail() {
            Ok(()) => self.stopped.push_back((Instant::now(), link)),
            Err(_) => self.destroy(link),
        }
        cut_short
    }

    fn destroy(&mut self, link: Link) {
        self.outstanding -= link.outstanding;
        if let Some(shared) = &mut self.shared {
            shared.free.extend(link.signals.iter().filter_map(|(_, held)| match held {
                Held::Buffer(slot) => Some(slot),
                _ => None,
            }));
        }
    }

    /// Destroys the queue pairs whose last completions have been polled.
    pub fn bury(&mut self, now: Instant) {
        while let Some((_, link)) = self.stopped.pop_front_if(|(since, _)| now >= *since + SETTLE) {
            self.destroy(link);
        }
    }

    #[inline]
    pub fn needs_tending(&self) -> bool {
        self.watchful || !self.stopped.is_empty()
    }

    /// A peer whose link should be given up.
    pub fn stuck(&mut self, now: Instant) -> Option<Peer> {
        if !std::mem::take(&mut self.watchful) {
            return None;
        }
        self.links.iter_mut().find_map(|(_, link)| {
            self.watchful |= link.broken || link.copies.are_under_way();
            (link.broken || link.copies.are_stuck(now)).then_some(link.peer)
        })
    }

    #[inline(always)]
    pub fn send(&mut self, index: LinkId, header: &Header, body: &[u8]) -> Result<(), Full> {
        let link = &mut self.links[index.into()];
        if link.outstanding >= DEPTH - COPY_WORK || self.outstanding >= self.most_outstanding {
            return Err(Full::Rc);
        }
        let mut spans = [Span::unregistered(header.as_bytes()), Span::unregistered(body)];
        let work = if size_of::<Header>() + body.len() <= link.qp.sizes().inline as usize {
            link.work(index, &spans, Held::Nothing)
        } else {
            let shared = self.shared.as_mut().filter(|_| link.buffers < BUFFERS_EACH);
            let Shared { outbox, free, .. } = shared.ok_or(Full::Rc)?;
            let slot = free.pop().ok_or(Full::Rc)?;
            link.buffers += 1;
            spans[0] = stage(outbox, slot.into(), [header.as_bytes(), body]);
            link.work(index, &spans[..1], Held::Buffer(slot))
        };
        self.outstanding += 1;
        // SAFETY: a staged packet keeps its buffer until it completes or the queue pair is gone.
        if unsafe { link.qp.send(work) }.is_err() {
            (link.broken, self.watchful) = (true, true);
        }
        Ok(())
    }

    /// Takes in a send's or a chunk's completion. Returns the peer if its link has failed.
    pub fn completed(&mut self, tag: Tag, status: Status, protocol: &mut Protocol) -> Option<Peer> {
        let link = self.links.get_mut(tag.index.into()).filter(|link| link.life == tag.life)?;
        if !status.is_success() || link.broken {
            log::debug!("RC queue pair {} is given up: {status}", link.qp.number());
            return Some(link.peer);
        }
        let (count, held) = link.signals.pop_front()?;
        link.outstanding -= count;
        self.outstanding -= count;
        match held {
            Held::Nothing => {}
            Held::Buffer(slot) => {
                link.buffers -= 1;
                self.shared.as_mut()?.free.push(slot);
            }
            chunk @ Held::Chunk { .. } => {
                drop(chunk);
                link.copies.chunk_done();
                self.pump(tag.index, protocol);
            }
            Held::Witness => {
                link.copies.work_done();
                self.pump(tag.index, protocol);
            }
        }
        None
    }

    /// A receive buffer is ours again. It stays untouched until [`restock`](Self::restock).
    #[inline(always)]
    pub fn received(&mut self, tag: Tag) {
        self.spent.push(tag.index);
    }

    #[inline(always)]
    pub fn restock(&mut self) {
        if self.spent.len() >= RESTOCK {
            self.post_receives();
        }
    }

    #[inline(never)]
    fn post_receives(&mut self) {
        let (Some(shared), Some(inbox)) = (&self.shared, self.inbox.get()) else { return };
        let buffers = self.spent.drain(..).map(|index| {
            let tag = Tag { kind: Tag::RC_RECEIVE, index, life: 0, count: 0 };
            (tag.id(), inbox.span(index.into(), PACKET))
        });
        // SAFETY: a slot is read only between its completion and its return here.
        if let Err(error) = unsafe { shared.srq.receive(buffers) } {
            // Links stall without buffers, and their peers move back to UD.
            self.trouble(&error);
        }
    }
}
