//! Two RC queue pairs on one port, joined to each other.

use std::mem::MaybeUninit;

use verbs_device::*;

use crate::eventually;
use crate::pages::LEN;

pub const SIZES: QueueSizes = QueueSizes { sends: 16, receives: 200, spans: 2, inline: 64 };

pub fn best_port() -> LocalPort {
    choose(&survey(), &Wanted::default()).chosen.unwrap()
}

pub fn signalled(id: u64, spans: &[Span]) -> Work<'_> {
    Work { id, spans, signalled: true, inline: false }
}

/// The id, status and received length of the next completion.
#[track_caller]
pub fn next(cq: &Cq) -> (u64, Status, Option<usize>) {
    let mut room = [MaybeUninit::uninit()];
    eventually(|| cq.poll(&mut room).unwrap().first().map(|c| (c.id(), c.status(), c.received())))
}

/// The id and received length of the next completion, which must be a success.
#[track_caller]
pub fn success(cq: &Cq) -> (u64, Option<usize>) {
    let (id, status, received) = next(cq);
    assert!(status.is_success(), "{status}");
    (id, received)
}

pub struct Loopback {
    pub port: Port,
    pub route: Route,
    pub sends: Cq,
    pub receives: Cq,
    pub near: RcQp,
    pub far: RcQp,
    pub srq: Srq,
    pub pool: Pool,
}

impl Loopback {
    pub fn open() -> Result<Self> {
        let port = Port::open(&best_port())?;
        let route = route(port.local(), &port.local().address).unwrap();
        let (sends, receives) = (Cq::new(&port, 256)?, Cq::new(&port, 256)?);
        let srq = Srq::new(&port, 16)?;
        let qp = || RcQp::new(&port, &sends, &receives, &srq, SIZES);
        let (near, far, pool) = (qp()?, qp()?, Pool::new(&port, 2, LEN)?);
        let loopback = Self { port, route, sends, receives, near, far, srq, pool };
        loopback.connect();
        Ok(loopback)
    }

    pub fn connect(&self) {
        self.near.connect(&self.route, self.far.number(), u32::MAX, 7, Retry::default()).unwrap();
        self.far.connect(&self.route, self.near.number(), 7, u32::MAX, Retry::default()).unwrap();
    }

    pub fn reconnect(&self) {
        self.near.reset().and(self.far.reset()).unwrap();
        self.connect();
    }

    /// What an RDMA read finds.
    pub fn read(&self, from: Remote, len: usize) -> std::result::Result<&[u8], Status> {
        // SAFETY: we wait for the read before anyone looks at the slot.
        unsafe { self.near.read(from, signalled(0, &[self.pool.span(0, len)])) }.unwrap();
        let (_, status, _) = next(&self.sends);
        if status.is_success() { Ok(&self.pool.slot(0)[..len]) } else { Err(status) }
    }

    pub fn write(&self, to: Remote, bytes: &[u8]) -> Status {
        let spans = [Span::unregistered(bytes)];
        // SAFETY: the work is inline.
        unsafe { self.near.write(to, Work { inline: true, ..signalled(0, &spans) }) }.unwrap();
        next(&self.sends).1
    }
}
