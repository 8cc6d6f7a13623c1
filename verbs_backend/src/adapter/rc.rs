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
use crate::packet::{ConnEnd, Header};
use crate::protocol::{ConnId, Full, Protocol};

const RECEIVES: u32 = 128;
const REPOST_BATCH: usize = 16;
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
    Fence,
}

// Fields drop in order.
pub(super) struct Connection {
    pub qp: RcQp,
    pub peer: Peer,
    pub generation: u16,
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
struct Buffers {
    srq: Srq,
    outbox: Pool,
    free: Vec<u16>,
}

// Fields drop in order.
pub struct Rc {
    pub(super) conns: Slab<Connection>,
    /// Stopped, but not destroyed yet: some drivers would discard their unpolled completions, and
    /// the shared receive buffers with them.
    stopped: VecDeque<(Instant, Connection)>,
    shared: Option<Buffers>,
    inbox: Arc<OnceLock<Pool>>,
    consumed: Vec<u16>,
    pub rdma: Rdma,
    pub(super) outstanding: u32,
    most_outstanding: u32,
    slots: usize,
    generations: u16,
    /// Some connection has copies under way, or is broken.
    pub(super) watchful: bool,
    warned: bool,
    cq: Cq,
    port: Port,
}

impl Connection {
    /// The work that `spans` make. Unless it holds nothing, it is signalled.
    #[inline(always)]
    pub fn work<'a>(&mut self, index: ConnId, spans: &'a [Span], held: Held) -> Work<'a> {
        let inline = matches!(held, Held::Nothing);
        self.outstanding += 1;
        self.unsignalled += 1;
        let signalled = !inline || self.unsignalled >= SIGNAL_EVERY;
        if signalled {
            self.signals.push_back((std::mem::take(&mut self.unsignalled), held));
        }
        let id = Tag { kind: Tag::RC_WORK, index, generation: self.generation, count: 0 }.id();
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
        wanted.min(most.min(ConnId::MAX.into()) as usize)
    }

    pub fn new(
        port: &Port,
        cq: &Cq,
        slots: usize,
        inbox: Arc<OnceLock<Pool>>,
        registrar: Registrar,
    ) -> Self {
        Self {
            conns: Slab::new(),
            stopped: VecDeque::new(),
            shared: None,
            inbox,
            consumed: Vec::new(),
            rdma: Rdma::new(registrar, port.limits().message_len),
            outstanding: 0,
            most_outstanding: BUSY_WORK + slots as u32 * SIGNAL_EVERY,
            slots,
            generations: 0,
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
                self.consumed = (0..RECEIVES as u16).collect();
                none.insert(Buffers { srq, outbox, free: (0..BUFFERS).collect() })
            }
        };
        let sizes = QueueSizes { sends: DEPTH, receives: 0, spans: 2, inline: 220 };
        let qp = RcQp::new(&self.port, &self.cq, &self.cq, &shared.srq, sizes);
        self.repost();
        qp
    }

    pub fn open(&mut self, peer: Peer) -> Result<(ConnId, ConnEnd), Fault> {
        // Closing a connection must not need memory.
        self.stopped.try_reserve(self.conns.len() + 1).or(Err(Fault::Exhausted))?;
        let qp = self.make_queue_pair().map_err(|error| self.trouble(&error))?;
        let first_packet = transport::random() as u32;
        let end = ConnEnd { queue_pair: qp.number().into(), first_packet: first_packet.into() };
        self.generations = self.generations.wrapping_add(1);
        let index = self.conns.insert(Connection {
            qp,
            peer,
            generation: self.generations,
            first_packet,
            outstanding: 0,
            unsignalled: 0,
            signals: VecDeque::with_capacity(BUFFERS.into()),
            buffers: 0,
            broken: false,
            copies: Copies::default(),
        });
        Ok((index as ConnId, end))
    }

    pub fn connect(
        &mut self,
        index: ConnId,
        path: &verbs_device::Route,
        to: &ConnEnd,
    ) -> Result<(), Fault> {
        let Connection { qp, first_packet, .. } = &self.conns[index.into()];
        qp.connect(path, to.queue_pair.get(), *first_packet, to.first_packet.get(), RETRY)
            .map_err(|error| self.trouble(&error))
    }

    pub fn close(&mut self, index: ConnId, cut_short: impl FnMut(Token)) {
        let mut conn = self.conns.remove(index.into());
        conn.copies.abandon().for_each(cut_short);
        match conn.qp.fail() {
            Ok(()) => self.stopped.push_back((Instant::now(), conn)),
            Err(_) => self.destroy(conn),
        }
    }

    fn destroy(&mut self, conn: Connection) {
        self.outstanding -= conn.outstanding;
        if let Some(shared) = &mut self.shared {
            shared.free.extend(conn.signals.iter().filter_map(|(_, held)| match held {
                Held::Buffer(slot) => Some(slot),
                _ => None,
            }));
        }
    }

    /// Destroys the queue pairs whose last completions have been polled.
    pub fn reap(&mut self, now: Instant) {
        while let Some((_, conn)) = self.stopped.pop_front_if(|(since, _)| now >= *since + SETTLE) {
            self.destroy(conn);
        }
    }

    #[inline]
    pub fn needs_checking(&self) -> bool {
        self.watchful || !self.stopped.is_empty()
    }

    /// A peer whose connection should be given up.
    pub fn stuck(&mut self, now: Instant) -> Option<Peer> {
        if !std::mem::take(&mut self.watchful) {
            return None;
        }
        self.conns.iter_mut().find_map(|(_, conn)| {
            self.watchful |= conn.broken || conn.copies.are_under_way();
            (conn.broken || conn.copies.are_stuck(now)).then_some(conn.peer)
        })
    }

    #[inline(always)]
    pub fn send(&mut self, index: ConnId, header: &Header, body: &[u8]) -> Result<(), Full> {
        let conn = &mut self.conns[index.into()];
        if conn.outstanding >= DEPTH - COPY_WORK || self.outstanding >= self.most_outstanding {
            return Err(Full::Rc);
        }
        let mut spans = [Span::unregistered(header.as_bytes()), Span::unregistered(body)];
        let work = if size_of::<Header>() + body.len() <= conn.qp.sizes().inline as usize {
            conn.work(index, &spans, Held::Nothing)
        } else {
            let shared = self.shared.as_mut().filter(|_| conn.buffers < BUFFERS_EACH);
            let Buffers { outbox, free, .. } = shared.ok_or(Full::Rc)?;
            let slot = free.pop().ok_or(Full::Rc)?;
            conn.buffers += 1;
            spans[0] = stage(outbox, slot.into(), [header.as_bytes(), body]);
            conn.work(index, &spans[..1], Held::Buffer(slot))
        };
        self.outstanding += 1;
        // SAFETY: a staged packet keeps its buffer until it completes or the queue pair is gone.
        if unsafe { conn.qp.send(work) }.is_err() {
            (conn.broken, self.watchful) = (true, true);
        }
        Ok(())
    }

    /// Takes in a send's or a chunk's completion. Returns the peer if its connection has failed.
    pub fn completed(&mut self, tag: Tag, status: Status, protocol: &mut Protocol) -> Option<Peer> {
        let conn = self
            .conns
            .get_mut(tag.index.into())
            .filter(|conn| conn.generation == tag.generation)?;
        if !status.is_success() || conn.broken {
            log::debug!("RC queue pair {} is given up: {status}", conn.qp.number());
            return Some(conn.peer);
        }
        let (count, held) = conn.signals.pop_front()?;
        conn.outstanding -= count;
        self.outstanding -= count;
        match held {
            Held::Nothing => {}
            Held::Buffer(slot) => {
                conn.buffers -= 1;
                self.shared.as_mut()?.free.push(slot);
            }
            chunk @ Held::Chunk { .. } => {
                drop(chunk);
                conn.copies.chunk_done();
                self.progress_copies(tag.index, protocol);
            }
            Held::Fence => {
                conn.copies.work_done();
                self.progress_copies(tag.index, protocol);
            }
        }
        None
    }

    /// A receive buffer is ours again. It stays untouched until [`repost`](Self::repost).
    #[inline(always)]
    pub fn received(&mut self, tag: Tag) {
        self.consumed.push(tag.index);
    }

    #[inline(always)]
    pub fn repost(&mut self) {
        if self.consumed.len() >= REPOST_BATCH {
            self.post_receives();
        }
    }

    #[inline(never)]
    fn post_receives(&mut self) {
        let (Some(shared), Some(inbox)) = (&self.shared, self.inbox.get()) else { return };
        let buffers = self.consumed.drain(..).map(|index| {
            let tag = Tag { kind: Tag::RC_RECEIVE, index, generation: 0, count: 0 };
            (tag.id(), inbox.span(index.into(), PACKET))
        });
        // SAFETY: a slot is read only between its completion and its return here.
        if let Err(error) = unsafe { shared.srq.receive(buffers) } {
            // Connections stall without buffers, and their peers move back to UD.
            self.trouble(&error);
        }
    }
}
