//! What the protocol asks of an adapter, real or simulated.

use std::fmt::Display;

use transport::{Fault, Peer, Token};
use zerocopy::FromBytes;

use crate::packet::{ConnEnd, Header, Location, SessionHeader};

/// The longest packet for [`Wire::send_tiny`].
pub const TINY_PACKET: usize = 96;

/// The way to one UD queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The wire's name for the remote port.
    pub port: u32,
    pub queue_pair: u32,
    /// The smaller of the two ports' MTUs.
    pub mtu: u16,
}

/// The wire's name for one RC queue pair, free for reuse once it is closed.
pub type ConnId = u16;

/// A send queue has no room. It will have after a completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Full {
    Ud,
    Rc,
}

/// A packet that a wire accepts may still be lost, repeated or overtaken, on either carrier.
pub trait Wire {
    /// Neither blocks nor sends. The wire logs why there is no route.
    fn route(&mut self, to: &Location) -> Result<Route, Fault>;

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

    fn send_rc(&mut self, conn: ConnId, header: &Header, body: &[u8]) -> Result<(), Full>;

    /// Makes an RC queue pair that is not connected yet.
    fn open_conn(&mut self, peer: Peer) -> Result<(ConnId, ConnEnd), Fault>;

    fn establish_conn(&mut self, conn: ConnId, route: Route, to: &ConnEnd) -> Result<(), Fault>;

    /// Stops the queue pair, and reports the copies that this cut short.
    fn close_conn(&mut self, conn: ConnId, cut_short: impl FnMut(Token));

    /// Whether RDMA is, or may be, under way on the connection.
    fn is_copying(&self, conn: ConnId) -> bool;

    /// A local reason why nothing can travel on `route`, asked for after a silence.
    fn local_fault(&mut self, route: Route) -> Option<Fault>;

    /// Names the two ends of `route`, ours first, for a log line.
    fn ends(&self, route: Route) -> (impl Display, impl Display);
}
