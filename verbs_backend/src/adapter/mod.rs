//! The protocol's [`Wire`] on a real port: one UD queue pair, a pool of RC queue pairs, and one
//! completion queue for them all, so that an empty poll is a single look.

mod rc;
mod rdma;
mod routes;
mod ud;

use std::fmt::{Display, from_fn};
use std::mem::MaybeUninit;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use transport::{Fault, Peer, Sink, Token};
use verbs_device::{Completion, Cq, GRH_LEN, Pool, Port, Registrar, Span};
use zerocopy::IntoBytes;

use crate::packet::{ConnEnd, Header, Location, SessionHeader};
use crate::protocol::{ConnId, Full, Protocol, Route, Wire};
use rc::Rc;
use routes::Routes;
use ud::Ud;

/// The most completions taken at once.
const BATCH: usize = 16;
/// How long a failed queue pair is left for its last completions to be polled.
const SETTLE: Duration = Duration::from_millis(10);

/// What a work request's id says, since a failed completion says nothing else.
#[derive(Clone, Copy)]
pub struct Tag {
    kind: u8,
    /// A buffer, a connection, or a count of buffers.
    index: u16,
    /// Which generation of a queue pair the work belongs to.
    generation: u16,
    count: u16,
}

impl Tag {
    const UD_RECEIVE: u8 = 0;
    const RC_RECEIVE: u8 = 1;
    const UD_SEND: u8 = 2;
    const RC_WORK: u8 = 3;

    #[inline(always)]
    fn id(self) -> u64 {
        let Self { kind, index, generation, count } = self;
        u64::from(kind)
            | u64::from(index) << 16
            | u64::from(generation) << 32
            | u64::from(count) << 48
    }

    #[inline(always)]
    fn of(id: u64) -> Self {
        let (index, generation, count) = ((id >> 16) as u16, (id >> 32) as u16, (id >> 48) as u16);
        Self { kind: id as u8, index, generation, count }
    }
}

/// Copies `parts` to a slot, one after another.
fn stage<const N: usize>(pool: &mut Pool, slot: usize, parts: [&[u8]; N]) -> Span {
    let (space, mut len) = (pool.slot_mut(slot), 0);
    for part in parts {
        space[len..][..part.len()].copy_from_slice(part);
        len += part.len();
    }
    pool.span(slot, len)
}

/// Fields drop in order: queue pairs go before the memory and address handles that they name.
pub struct Adapter {
    pub queues: Queues,
    /// Apart from the queues, so that a packet can be lent while it is answered.
    ud_inbox: Pool,
    rc_inbox: Arc<OnceLock<Pool>>,
}

pub struct Queues {
    ud: Ud,
    pub rc: Rc,
    routes: Routes,
    cq: Cq,
    port: Port,
    /// When the port was last examined, and whether it was active.
    examined: Option<(Instant, bool)>,
}

impl Adapter {
    pub fn open(port: &Port, rc_slots: usize, cache: bool) -> verbs_device::Result<Self> {
        let rc_slots = Rc::slots_for(port, rc_slots, ud::COMPLETIONS);
        let cq = Cq::new(port, ud::COMPLETIONS + Rc::completions(rc_slots))?;
        let mtu = port.local().address.mtu().bytes();
        let receives = ud::RECEIVES.min(port.limits().queue_depth);
        let ud_inbox = Pool::new(port, receives as usize, GRH_LEN + mtu)?;
        let ud = Ud::new(port, &cq, &ud_inbox)?;
        let rc_inbox = Arc::default();
        let rc = Rc::new(port, &cq, rc_slots, Arc::clone(&rc_inbox), Registrar::new(port, cache));
        let (routes, port) = (Routes::default(), port.clone());
        Ok(Self { queues: Queues { ud, rc, routes, cq, port, examined: None }, ud_inbox, rc_inbox })
    }

    pub fn cq(&self) -> &Cq {
        &self.queues.cq
    }

    pub fn queue_pair(&self) -> u32 {
        self.queues.ud.number()
    }

    pub fn receive_buffers(&self) -> usize {
        self.ud_inbox.slots()
    }

    /// Hands a batch of completions to the protocol. True if there were any.
    #[inline(always)]
    pub fn poll(&mut self, protocol: &mut Protocol, sink: Option<&mut impl Sink>) -> bool {
        let mut room = [const { MaybeUninit::uninit() }; BATCH];
        match self.queues.cq.poll(&mut room) {
            Ok([]) | Err(_) => false,
            Ok(completions) => {
                self.complete(completions, protocol, sink);
                true
            }
        }
    }

    fn complete(
        &mut self,
        completions: &[Completion],
        protocol: &mut Protocol,
        mut sink: Option<&mut impl Sink>,
    ) {
        let queues = &mut self.queues;
        for completion in completions {
            let tag = Tag::of(completion.id());
            let slot = usize::from(tag.index);
            let packet = match tag.kind {
                Tag::UD_RECEIVE => {
                    let len = queues.ud.received(tag, completion);
                    len.and_then(|len| self.ud_inbox.slot(slot).get(GRH_LEN..len))
                }
                Tag::RC_RECEIVE => {
                    queues.rc.received(tag);
                    let inbox = self.rc_inbox.get().zip(completion.received());
                    inbox.and_then(|(inbox, len)| inbox.slot(slot).get(..len))
                }
                Tag::UD_SEND => {
                    queues.ud.sent(tag, completion.status());
                    None
                }
                _ => {
                    if let Some(peer) = queues.rc.completed(tag, completion.status(), protocol) {
                        protocol.conn_failed(peer, Fault::Unreachable, queues);
                    }
                    None
                }
            };
            if let Some(packet) = packet {
                protocol.receive(packet, queues, sink.as_deref_mut());
            }
        }
        queues.ud.repost(&self.ud_inbox);
        queues.rc.repost();
    }

    /// Whether [`check`](Self::check) has something to come back to.
    #[inline]
    pub fn needs_checking(&self) -> bool {
        self.queues.ud.is_broken() || self.queues.rc.needs_checking()
    }

    /// Repairs and clears away queue pairs. The completion queue has just been found empty.
    pub fn check(&mut self, now: Instant, protocol: &mut Protocol) {
        self.queues.ud.repair(now, &self.ud_inbox);
        self.queues.rc.reap(now);
        while let Some(peer) = self.queues.rc.stuck(now) {
            protocol.conn_failed(peer, Fault::TimedOut, &mut self.queues);
        }
    }

    /// From now on, [`is_quiet`](Self::is_quiet) waits for every datagram to leave.
    pub fn signal_every_send(&mut self) {
        self.queues.ud.signal_every_send();
    }

    pub fn is_quiet(&self) -> bool {
        self.queues.ud.is_quiet()
    }
}

impl Wire for Queues {
    fn route(&mut self, to: &Location) -> Result<Route, Fault> {
        self.routes.find(&self.port, to)
    }

    #[inline(always)]
    fn send_ud(
        &mut self,
        route: Route,
        header: &Header,
        session_header: Option<&SessionHeader>,
        body: &[u8],
    ) -> Result<(), Full> {
        // With no way to the port, the packet is as good as lost.
        let Some(to) = self.routes.handle(&self.port, route) else { return Ok(()) };
        self.ud.send(
            to,
            route.queue_pair,
            header,
            session_header.map_or(&[], SessionHeader::as_bytes),
            body,
        )
    }

    #[inline(always)]
    fn send_tiny(&mut self, route: Route, packet: &[u8]) -> Option<()> {
        self.ud.send_tiny(self.routes.known_handle(route)?, route.queue_pair, packet)
    }

    #[inline(always)]
    fn send_rc(&mut self, conn: ConnId, header: &Header, body: &[u8]) -> Result<(), Full> {
        self.rc.send(conn, header, body)
    }

    fn open_conn(&mut self, peer: Peer) -> Result<(ConnId, ConnEnd), Fault> {
        self.rc.open(peer)
    }

    fn establish_conn(&mut self, conn: ConnId, route: Route, to: &ConnEnd) -> Result<(), Fault> {
        self.rc.connect(conn, self.routes.path(route), to)
    }

    fn close_conn(&mut self, conn: ConnId, cut_short: impl FnMut(Token)) {
        self.rc.close(conn, cut_short);
    }

    fn is_copying(&self, conn: ConnId) -> bool {
        self.rc.is_copying(conn)
    }

    fn local_fault(&mut self, route: Route) -> Option<Fault> {
        // Every silent peer asks, and the kernel is slow to answer.
        self.examined.take_if(|(when, _)| when.elapsed() > Duration::from_millis(500));
        let (_, active) =
            self.examined.get_or_insert_with(|| (Instant::now(), self.port.is_active()));
        if *active { self.routes.failure(route) } else { Some(Fault::PortDown) }
    }

    fn ends(&self, route: Route) -> (impl Display, impl Display) {
        let address = self.routes.address(route);
        let ours = from_fn(|f| write!(f, "QP {} of {}", self.ud.number(), self.port.local()));
        (ours, from_fn(move |f| write!(f, "QP {} of ({address})", route.queue_pair)))
    }
}
