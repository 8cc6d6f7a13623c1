//! What the protocol asks of an endpoint's ports, real or simulated.

use std::fmt::Display;

use platform::Shared;
use transport::{Fault, Identity, Peer};
use verbs_device::{MemoryAccess, Remote};
use zerocopy::FromBytes;

use crate::packet::{ConnEnd, Header, Location, SessionHeader};

/// The longest packet for [`Wire::send_tiny`].
pub const TINY_PACKET: usize = 96;

/// One of our own ports. The first is the one that our address names, if we have an adapter.
pub type Rail = u8;

/// The rail that is no RDMA port. Its datagrams and its connections all travel on sockets.
pub const TCP: Rail = 15;

/// A peer's [`Location`], as the wire knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The wire's name for the remote port.
    pub port: u32,
    pub queue_pair: u32,
}

/// One of our ports and one of the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub rail: Rail,
    pub place: Place,
}

impl Route {
    #[inline(always)]
    pub fn is_tcp(self) -> bool {
        self.rail == TCP
    }

    /// Whether two ends that use these agree. On TCP, the kernel chooses the port.
    pub fn agrees_with(self, other: Self) -> bool {
        self == other || (self.is_tcp() && other.is_tcp())
    }
}

/// The best comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Medium {
    InfiniBand,
    Roce,
    Tcp,
}

/// What can be said of a route without trying it.
#[derive(Clone, Copy, Debug)]
pub struct Fit {
    pub medium: Medium,
    /// Both ports are on one subnet.
    pub is_direct: bool,
    /// The smaller of their MTUs.
    pub mtu: u16,
}

/// The wire's name for one RC queue pair, free for reuse once it is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnId {
    pub rail: Rail,
    pub index: u16,
}

/// A packet cannot go yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Full {
    /// That send queue has no room. It will have after a completion.
    Ud,
    Rc,
    /// The way to the peer's port is being looked up.
    Route,
}

/// Registered buffers of `MAX_FRAME` bytes each. A wire sends a body that lies in one of them
/// without copying it.
pub trait SendBuffers: Send {
    fn count(&self) -> u16;
    fn get(&self, index: u16) -> &[u8];
    fn get_mut(&mut self, index: u16) -> &mut [u8];
}

/// Memory of the application's that the adapter can reach.
#[derive(Clone, Copy, Debug)]
pub struct Pinned {
    pub rail: Rail,
    /// The wire's name for it.
    pub name: u32,
    pub remote_key: u32,
}

/// One RDMA read or write.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub is_read: bool,
    /// It lies within `pinned`.
    pub local: Shared,
    pub pinned: Pinned,
    pub remote: Remote,
}

/// A packet that a wire accepts may still be lost, repeated or overtaken, on either carrier.
///
/// The default methods suit a wire that has no registered memory.
pub trait Wire {
    /// Neither blocks nor sends.
    fn place(&mut self, location: &Location) -> Result<Place, Fault>;

    /// The way back for the packet that is being received, which left by `from`.
    fn way_back(&mut self, from: &Location) -> Result<Route, Fault>;

    /// `None` if the two ports cannot reach each other.
    fn fit(&self, route: Route) -> Option<Fit>;

    /// Logs why no route to `place` fits, and returns the fault for that.
    fn refuse(&self, _: Place) -> Fault {
        Fault::Unreachable
    }

    /// Frames are about to take `rail`.
    fn prepare(&mut self, _: Rail) {}

    /// A packet with the flag `URGENT` wakes the peer's helper thread.
    fn send_ud(
        &mut self,
        route: Route,
        header: &Header,
        session_header: Option<&SessionHeader>,
        body: &[u8],
    ) -> Result<(), Full>;

    /// [`send_ud`](Self::send_ud) for a whole, tiny packet with no session header. `None` if it did
    /// not go.
    fn send_tiny(&mut self, route: Route, packet: &[u8]) -> Option<()> {
        let (header, body) = Header::ref_from_prefix(packet).ok()?;
        self.send_ud(route, header, None, body).ok()
    }

    /// Once the peer's adapter has the packet, `receipt` comes back through
    /// [`Protocol::rc_arrived`](super::Protocol::rc_arrived). TCP gives no receipts.
    fn send_rc(
        &mut self,
        conn: ConnId,
        header: &Header,
        body: &[u8],
        receipt: Option<u32>,
    ) -> Result<(), Full>;

    /// Makes an RC queue pair that is not connected yet. It `takes_packets`, or only chunks.
    fn open_conn(
        &mut self,
        peer: Peer,
        rail: Rail,
        takes_packets: bool,
    ) -> Result<(ConnId, ConnEnd), Fault>;

    fn establish_conn(
        &mut self,
        conn: ConnId,
        who: Identity,
        place: Place,
        to: &ConnEnd,
    ) -> Result<(), Fault>;

    /// Stops the queue pair. None of its work touches memory or is reported afterwards.
    fn close_conn(&mut self, conn: ConnId);

    /// A known reason why nothing can reach `who` on `route`, asked for after a silence.
    fn fault(&mut self, route: Route, who: Identity) -> Option<Fault>;

    /// The session with `who`, which had a TCP port at `place`, has ended.
    fn forget(&mut self, _: Place, _who: Identity) {}

    /// Names the two ends of `route`, ours first, for a log line.
    fn ends(&self, route: Route) -> (impl Display, impl Display);

    /// Asked for once, with the first long frame.
    fn send_buffers(&mut self) -> Option<Box<dyn SendBuffers>> {
        None
    }

    /// Loses every datagram that has not left yet, since its send buffer is about to be reused.
    fn discard_datagrams(&mut self) {}

    /// Whether registrations are kept for reuse.
    fn is_caching(&self) -> bool {
        false
    }

    /// With `only_cached`, it refuses a buffer whose registration would serve just this once.
    fn pin(&mut self, _: Rail, _: Shared, _: MemoryAccess, _only_cached: bool) -> Option<Pinned> {
        None
    }

    /// [`pin`](Self::pin) past any cache: once it is unpinned, its remote key is void.
    fn pin_alone(&mut self, _: Rail, _: Shared, _: MemoryAccess) -> Option<Pinned> {
        None
    }

    /// Chunks that are under way keep their memory pinned.
    fn unpin(&mut self, _: Pinned) {}

    /// A connection has room for [`MOST_CHUNKS`](super::MOST_CHUNKS) of them. They end in order,
    /// through [`Protocol::chunk_done`](super::Protocol::chunk_done).
    fn post_chunk(&mut self, _: ConnId, _: Chunk) {}
}
