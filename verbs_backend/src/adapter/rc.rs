//! The pool of RC queue pairs, and the work on their send queues. None of it exists until the first
//! peer is promoted.
//!
//! All queue pairs together never have more work outstanding than the completion queue can hold
//! should it all be flushed.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use slab::Slab;
use transport::{Fault, Peer};
use verbs_device::{
    Cq, Error, Pool, Port, QueueSizes, RcQp, Registration, Remote, Retry, Span, Status, Work,
};

use super::buffers::Bounce;
use super::connection::{Connection, Held, SIGNAL_EVERY, Signal};
use super::rc_receive::{PACKET, RcReceiver};
use super::{Outcome, Tag};
use crate::packet::{ConnEnd, Header};
use crate::protocol::{Chunk, Full, LONG_FRAME, MOST_CHUNKS};
use crate::sizes::{RC_INLINE, Sizes};

/// Bounce buffers: for headers and short frames, and for long frames that have no send buffer.
const SMALL_BUFFERS: u16 = 256;
const LARGE_BUFFERS: u16 = 32;
const DEPTH: u32 = 128;
/// The sends that busy queue pairs may have outstanding, beyond what idle ones leave unsignalled.
const BUSY_SENDS: u32 = 512;
/// Half a second in all. Giving up early is safe, since UD takes over.
const RETRY: Retry = Retry { timeout: 14, resends: 6, not_ready: 7 };
/// How long a stopped queue pair waits for word of its last receive. An adapter need not send any
/// for one that was never connected.
const LAST_RECEIVE_WAIT: Duration = Duration::from_millis(250);

// Fields drop in order.
struct Buffers {
    receiver: RcReceiver,
    small: Bounce,
    large: Bounce,
}

// Fields drop in order.
pub struct Rc {
    conns: Slab<Connection>,
    /// Stopped, but not destroyed yet: some drivers would discard their unpolled completions, and
    /// the shared receive buffers with them.
    stopped: Vec<(Instant, Connection)>,
    buffers: Option<Buffers>,
    inbox: Arc<OnceLock<Pool>>,
    sizes: Sizes,
    /// The work requests that one chunk takes, at most.
    work_per_chunk: u32,
    outstanding: u32,
    generations: u16,
    has_broken: bool,
    warned: bool,
}

/// Where an adapter may report a failed read as a success, a read of its last word follows each read,
/// and the first counts only if that succeeds too. Empty work would not do: after it, Soft-RoCE
/// cannot replay a read, and its kernel warns (`read_reply` in Linux's `rxe_resp.c`).
fn work_per_chunk(port: &Port) -> u32 {
    1 + u32::from(port.limits().misreports_reads)
}

impl Buffers {
    fn release(&mut self, conn: &mut Connection, held: &Held) {
        match *held {
            Held::Small(slot) => self.small.release(slot),
            Held::Large(slot) => {
                conn.large_buffers -= 1;
                self.large.release(slot);
            }
            Held::Nothing | Held::Chunk { .. } => {}
        }
    }
}

impl Rc {
    fn completions_for_each(port: &Port) -> u32 {
        SIGNAL_EVERY + MOST_CHUNKS as u32 * work_per_chunk(port)
    }

    /// How many completions the queue pairs can have waiting.
    pub fn completions(port: &Port, sizes: &Sizes) -> u32 {
        match sizes.rc_slots as u32 {
            0 => 0,
            slots => {
                sizes.rc_receives as u32 + BUSY_SENDS + slots * Self::completions_for_each(port)
            }
        }
    }

    /// As many of the slots that `sizes` asks for as the adapter bears, if UD needs `taken`
    /// completions.
    pub fn slots_for(port: &Port, sizes: &Sizes, taken: u32) -> usize {
        let limits = port.limits();
        let room = limits.cq_entries.saturating_sub(taken + sizes.rc_receives as u32 + BUSY_SENDS);
        let most =
            (room / Self::completions_for_each(port)).min(limits.queue_pairs.saturating_sub(2));
        let most = if limits.queue_depth < DEPTH { 0 } else { most.min(u16::MAX.into()) };
        if most == 0 && sizes.rc_slots != 0 {
            log::warn!("{} has queues too short for RC, so all traffic takes UD", port.local());
        }
        sizes.rc_slots.min(most as usize)
    }

    pub fn new(port: &Port, sizes: Sizes, inbox: Arc<OnceLock<Pool>>) -> Self {
        Self {
            conns: Slab::new(),
            stopped: Vec::new(),
            buffers: None,
            inbox,
            sizes,
            work_per_chunk: work_per_chunk(port),
            outstanding: 0,
            generations: 0,
            has_broken: false,
            warned: false,
        }
    }

    /// RC is only ever an improvement, so its troubles are mentioned once.
    fn trouble(&mut self, port: &Port, error: &Error) -> Fault {
        let level = if self.warned { log::Level::Debug } else { log::Level::Warn };
        log::log!(level, "{} cannot make an RC connection: {error}", port.local());
        self.warned = true;
        error.fault()
    }

    fn make_connection(
        &mut self,
        port: &Port,
        cq: &Cq,
        peer: Peer,
        takes_packets: bool,
    ) -> verbs_device::Result<Connection> {
        if takes_packets && self.buffers.is_none() {
            self.buffers = Some(Buffers {
                small: Bounce::new(port, SMALL_BUFFERS, size_of::<Header>() + LONG_FRAME)?,
                large: Bounce::new(port, LARGE_BUFFERS, PACKET)?,
                receiver: RcReceiver::new(port, &self.sizes, &self.inbox)?,
            });
        }
        let receiver = self.buffers.as_mut().filter(|_| takes_packets).map(|it| &mut it.receiver);
        if self.conns.len() >= self.sizes.rc_slots
            || receiver.as_ref().is_some_and(|it| !it.has_room())
        {
            return Err(Error::QueueFull);
        }
        // Not every driver makes a queue pair with no receive queue.
        let receives = receiver.as_ref().map_or(1, |receiver| receiver.depth());
        let sizes = QueueSizes { sends: DEPTH, receives, spans: 2, inline: RC_INLINE };
        let qp = RcQp::new(port, cq, cq, receiver.as_ref().and_then(|it| it.srq.as_ref()), sizes)?;
        self.generations = self.generations.wrapping_add(1);
        let (generation, count) = (self.generations, self.conns.vacant_key() as u16);
        let owner = Tag { kind: Tag::RC_RECEIVE, index: 0, generation, count };
        Ok(Connection {
            part: receiver.map(|receiver| receiver.supply(&qp, owner)).transpose()?.flatten(),
            receives,
            qp,
            peer,
            generation,
            first_packet: transport::random() as u32,
            outstanding: 0,
            chunk_work: 0,
            unsignalled: 0,
            signals: VecDeque::with_capacity(DEPTH as usize),
            large_buffers: 0,
            is_drained: false,
            is_broken: false,
        })
    }

    pub fn open(
        &mut self,
        port: &Port,
        cq: &Cq,
        peer: Peer,
        takes_packets: bool,
    ) -> Result<(u16, ConnEnd), Fault> {
        // Closing a connection must not need memory.
        self.stopped.try_reserve(self.conns.len() + 1).or(Err(Fault::Exhausted))?;
        let conn = self
            .make_connection(port, cq, peer, takes_packets)
            .map_err(|error| self.trouble(port, &error))?;
        let end =
            ConnEnd { queue_pair: conn.qp.number().into(), first_packet: conn.first_packet.into() };
        Ok((self.conns.insert(conn) as u16, end))
    }

    pub fn connect(
        &mut self,
        port: &Port,
        index: u16,
        path: &verbs_device::Route,
        to: &ConnEnd,
    ) -> Result<(), Fault> {
        let Connection { qp, first_packet, .. } = &self.conns[index.into()];
        qp.connect(path, to.queue_pair.get(), *first_packet, to.first_packet.get(), RETRY)
            .map_err(|error| self.trouble(port, &error))
    }

    pub fn close(&mut self, index: u16) {
        let mut conn = self.conns.remove(index.into());
        let has_stopped = conn.qp.fail().is_ok();
        let signals = std::mem::take(&mut conn.signals);
        if let Some(buffers) = &mut self.buffers {
            signals.iter().for_each(|signal| buffers.release(&mut conn, &signal.held));
        }
        if has_stopped { self.stopped.push((Instant::now(), conn)) } else { self.destroy(conn) }
    }

    fn destroy(&mut self, conn: Connection) {
        self.outstanding -= conn.outstanding;
        if let Some(buffers) = &mut self.buffers {
            buffers.receiver.take_back(conn.part);
        }
    }

    /// Destroys the queue pairs whose last completions have been polled.
    pub fn reap(&mut self, now: Instant) {
        let is_over = |(since, conn): &(Instant, Connection)| {
            conn.is_drained
                || (conn.part.is_some() && conn.receives == 0)
                || now >= *since + LAST_RECEIVE_WAIT
        };
        while let Some(place) = self.stopped.iter().position(is_over) {
            let (_, conn) = self.stopped.swap_remove(place);
            self.destroy(conn);
        }
    }

    #[inline]
    pub fn needs_checking(&self) -> bool {
        self.has_broken || !self.stopped.is_empty()
    }

    /// A peer whose connection should be given up.
    pub fn broken(&mut self) -> Option<Peer> {
        let mut conns = self.conns.iter().take_while(|_| self.has_broken);
        let peer = conns.find(|(_, conn)| conn.is_broken).map(|(_, conn)| conn.peer);
        self.has_broken = peer.is_some();
        peer
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Connection> {
        let stopped = self.stopped.iter_mut().map(|(_, conn)| conn);
        self.conns.iter_mut().map(|(_, conn)| conn).chain(stopped)
    }

    /// The adapter says that a queue pair has failed, and perhaps that it `is_drained` too.
    pub fn on_failure(&mut self, number: u32, is_drained: bool) {
        self.has_broken = true;
        if let Some(conn) = self.all().find(|conn| conn.qp.number() == number) {
            conn.is_broken = true;
            conn.is_drained |= is_drained;
        }
    }

    /// Sends a header and a body. The body is read `in_place` if it can be.
    pub fn send(
        &mut self,
        index: u16,
        parts: [&[u8]; 2],
        in_place: Option<Span>,
        receipt: Option<u32>,
    ) -> Result<(), Full> {
        let conn = &mut self.conns[index.into()];
        let most_sends = BUSY_SENDS + self.sizes.rc_slots as u32 * SIGNAL_EVERY;
        if conn.outstanding - conn.chunk_work >= DEPTH - MOST_CHUNKS as u32 * self.work_per_chunk
            || self.outstanding >= most_sends
        {
            return Err(Full::Rc);
        }
        let mut spans = parts.map(Span::unregistered);
        let work = if (spans[0].len + spans[1].len) <= conn.qp.sizes().inline {
            Work { inline: true, ..conn.work(index, &spans, Held::Nothing, receipt) }
        } else {
            let Buffers { small, large, .. } = self.buffers.as_mut().ok_or(Full::Rc)?;
            let staged = &parts[..if in_place.is_some() { 1 } else { 2 }];
            let (held, span) = match small.stage(staged) {
                Some((slot, span)) => (Held::Small(slot), span),
                // One stalled peer may not hold every buffer.
                None if conn.large_buffers >= LARGE_BUFFERS / 2 => return Err(Full::Rc),
                None => {
                    let (slot, span) = large.stage(staged).ok_or(Full::Rc)?;
                    conn.large_buffers += 1;
                    (Held::Large(slot), span)
                }
            };
            spans = [span, in_place.unwrap_or(span)];
            conn.work(index, &spans[..3 - staged.len()], held, receipt)
        };
        self.outstanding += 1;
        // SAFETY: a staged packet keeps its buffer until it completes or the queue pair has
        // stopped. So does a send buffer, unless its frame has arrived by another way, and then the
        // peer drops this repeat for its header.
        conn.is_broken |= unsafe { conn.qp.send(work) }.is_err();
        self.has_broken |= conn.is_broken;
        Ok(())
    }

    pub fn post_chunk(&mut self, index: u16, chunk: Chunk, pinned: Registration) {
        let (conn, Chunk { is_read, local, remote, .. }) = (&mut self.conns[index.into()], chunk);
        let spans = [Span {
            address: local.address() as u64,
            len: local.len() as u32,
            lkey: pinned.lkey(),
        }];
        let (held, is_fenced) =
            (Held::Chunk { _pinned: pinned }, is_read && self.work_per_chunk == 2);
        // SAFETY: the buffer is lent to us until the copy is reported or the connection is stopped.
        let outcome = unsafe {
            if is_fenced {
                let read = conn.work(index, &spans, Held::Nothing, None);
                let (len, skipped) =
                    (local.len().min(8) as u32, local.len().saturating_sub(8) as u64);
                let end = [Span { address: spans[0].address + skipped, len, ..spans[0] }];
                let their_end = Remote { address: remote.address.wrapping_add(skipped), ..remote };
                let fence = conn.work(index, &end, held, None);
                conn.qp.read(remote, read).and_then(|()| conn.qp.read(their_end, fence))
            } else {
                let work = conn.work(index, &spans, held, None);
                if is_read { conn.qp.read(remote, work) } else { conn.qp.write(remote, work) }
            }
        };
        self.outstanding += 1 + u32::from(is_fenced);
        conn.chunk_work += self.work_per_chunk;
        conn.is_broken |= outcome.is_err();
        self.has_broken |= conn.is_broken;
    }

    /// Takes in a send's or a chunk's completion.
    #[inline(never)]
    pub fn completed(&mut self, tag: Tag, status: Status) -> Outcome<'static> {
        let conn =
            self.conns.get_mut(tag.index.into()).filter(|it| it.generation == tag.generation);
        let Some(conn) = conn else { return Outcome::Nothing };
        if !status.is_success() || conn.is_broken {
            log::debug!("RC queue pair {} is given up: {status}", conn.qp.number());
            return Outcome::Failed(conn.peer);
        }
        let Some(Signal { count, held, receipt }) = conn.signals.pop_front() else {
            return Outcome::Nothing;
        };
        conn.outstanding -= count;
        self.outstanding -= count;
        self.buffers.iter_mut().for_each(|buffers| buffers.release(conn, &held));
        if let Held::Chunk { .. } = held {
            conn.chunk_work -= self.work_per_chunk;
            return Outcome::Chunk(conn.peer);
        }
        receipt.map_or(Outcome::Nothing, |receipt| Outcome::Arrived(conn.peer, receipt))
    }

    /// A receive buffer is ours again. It stays untouched until [`repost`](Self::repost).
    #[inline(always)]
    pub fn received(&mut self, tag: Tag) {
        if let Some(buffers) = &mut self.buffers {
            buffers.receiver.received(tag);
        }
    }

    #[inline(always)]
    pub fn repost(&mut self) {
        if self.buffers.as_ref().is_some_and(|buffers| buffers.receiver.is_due()) {
            self.post_receives();
        }
    }

    #[inline(never)]
    fn post_receives(&mut self) {
        let Some(Buffers { receiver, .. }) = &mut self.buffers else { return };
        let outcome = receiver.repost(|tag, buffer| {
            let live = self.conns.get_mut(tag.count.into());
            if let Some(conn) = live.filter(|conn| conn.generation == tag.generation) {
                // SAFETY: a slot is read only between its completion and its return here.
                if conn.is_broken || unsafe { conn.qp.receive([buffer]) }.is_err() {
                    (conn.receives, conn.is_broken, self.has_broken) =
                        (conn.receives - 1, true, true);
                }
            } else if let Some((_, conn)) =
                self.stopped.iter_mut().find(|(_, conn)| conn.generation == tag.generation)
            {
                conn.receives -= 1;
            }
        });
        if let Err(error) = outcome {
            // Connections stall without buffers, and their peers move back to UD.
            log::debug!("the shared receive queue lacks buffers: {error}");
        }
    }
}
