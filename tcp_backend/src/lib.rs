//! The TCP carrier: packets and reads between endpoints, as `docs/tcp.md` describes.
//!
//! It adds no reliability. What was on a broken connection may be lost, an event says so, and the
//! next send connects again. It has no thread, and no call blocks.

mod accept;
mod addresses;
mod close;
mod connect;
mod connection;
mod epoll;
pub mod hello;
mod listener;
mod output;
mod path;
mod poll;
mod reads;
mod receive;
mod send;
mod slots;
mod socket;
pub mod stream;
mod timer;

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use platform::fork::Owner;
use rustc_hash::FxHashMap;
use settings::Settings;
use slab::Slab;
use transport::Fault;

use accept::Arrival;
use connection::Connection;
use epoll::Epoll;
use listener::Listener;
use path::Path;

pub use receive::Inbox;

pub const MAX_PACKET: usize = transport::MAX_FRAME + 128;
/// A longer read fails.
pub const MAX_READ: usize = (1 << 24) - 1;
/// How many descriptors an endpoint may hold beyond `tcp_connections`. The three are the listener,
/// epoll and the timer.
pub const EXTRA_DESCRIPTORS: usize = 3 + accept::MAX_ARRIVALS + slots::MAX_CLOSING;

/// Another endpoint, at one of its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Remote {
    /// Where it listens. An IPv4 address is never mapped to IPv6.
    pub socket: SocketAddr,
    /// Its random id.
    pub endpoint: u64,
}

impl Remote {
    /// What tells it from other contexts, whichever of its addresses is used.
    fn name(self) -> (u64, u16) {
        (self.endpoint, self.socket.port())
    }
}

/// An address of this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Local {
    pub ip: IpAddr,
    pub prefix_len: u8,
}

/// There is no room for the packet yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Full;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    Packet(Remote, &'a [u8]),
    /// The oldest unfinished read of this reader has ended well.
    Read(u32),
    /// All of this reader's reads up to now are dropped, as by [`Tcp::cancel`].
    ReadFailed(u32),
    /// A connection, or an attempt to make one, has ended, so packets may have been lost.
    Broken(Remote),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Connections made or accepted.
    pub connections: u64,
    /// Connections refused for want of a valid hello.
    pub strangers: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no running interface has an address in FI_RSMLX_NETWORK={0}: name an interface or a \
         subnet that `ip address` shows"
    )]
    NoMatch(String),
    #[error(
        "no running interface has an IP address: bring one up, or leave tcp out of \
         FI_RSMLX_TRANSPORTS"
    )]
    NoAddress,
    #[error(
        "no TCP port from {} to {} can be had: give FI_RSMLX_TCP_PORTS an unprivileged port for \
         each endpoint on the host",
        .0.start(),
        .0.end()
    )]
    NoPort(RangeInclusive<u16>),
    #[error(
        "cannot listen on TCP: {0}: raise `ulimit -n` if descriptors are short, or leave tcp out \
         of FI_RSMLX_TRANSPORTS"
    )]
    System(#[from] io::Error),
}

/// One context's listener and connections.
pub struct Tcp {
    endpoint: u64,
    owner: Owner,
    epoll: Epoll,
    listener: Listener,
    arrivals: Vec<Arrival>,
    connections: Slab<Connection>,
    /// The connections that are opening or closing, which are those with a deadline.
    unsettled: Vec<usize>,
    paths: FxHashMap<Remote, Path>,
    /// How many hellos have been sent.
    serial: u64,
    /// Events that wait for a poll. None is a packet, or a read that ended well.
    notices: VecDeque<Event<'static>>,
    slots: slots::Slots,
    sender: send::Sender,
    poll: poll::Poll,
    reads: reads::Reads,
    counters: Counters,
}

impl Tcp {
    /// `helper` is woken when the [timer](Self::timer) has been made.
    pub fn listen(endpoint: u64, settings: &Settings, helper: Waker) -> Result<Self, Error> {
        let epoll = Epoll::new().map_err(io::Error::from)?;
        Ok(Self {
            endpoint,
            owner: Owner::this_process(),
            listener: Listener::open(endpoint, settings, &epoll)?,
            epoll,
            arrivals: Vec::new(),
            connections: Slab::new(),
            unsettled: Vec::new(),
            paths: FxHashMap::default(),
            serial: 0,
            notices: VecDeque::with_capacity(poll::SPARE_NOTICES),
            slots: slots::Slots::new(settings.tcp_connections),
            sender: send::Sender::new(helper),
            poll: poll::Poll::default(),
            reads: reads::Reads::default(),
            counters: Counters::default(),
        })
    }

    pub fn port(&self) -> u16 {
        self.listener.port
    }

    /// Never empty, and best first.
    pub fn addresses(&self) -> &[Local] {
        &self.listener.advertised
    }

    /// Readable when a poll has something to do.
    pub fn descriptor(&self) -> Arc<OwnedFd> {
        self.epoll.descriptor()
    }

    /// What the latest attempt to connect showed.
    pub fn fault(&self, to: Remote) -> Option<Fault> {
        self.paths.get(&to)?.fault()
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// When [`check`](Self::check) is next needed.
    pub fn deadline(&self) -> Option<Instant> {
        let connections = self.unsettled.iter().map(|&id| self.connections[id].deadline());
        let arrivals = self.arrivals.iter().map(Arrival::deadline);
        connections.chain(arrivals).chain([self.slots.retry_at]).flatten().min()
    }

    /// Acts on the time-outs, which may leave [work](Self::has_work).
    pub fn check(&mut self, now: Instant) {
        self.expire_arrivals(now);
        for at in (0..self.unsettled.len()).rev() {
            let id = self.unsettled[at];
            if self.connections[id].deadline().is_some_and(|deadline| deadline <= now) {
                self.time_out(id, now);
            }
        }
        if self.slots.retry_at.is_some_and(|at| at <= now) {
            self.slots.hasten();
        }
    }
}
