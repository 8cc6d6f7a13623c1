//! The seam between the engine and its back ends.
//!
//! A [`Transport`] carries frames reliably and in order to each peer, copies to and from a peer's
//! registered memory, and says when a peer has gone. It knows nothing of tags, regions or
//! completions. `contract` tests the rules for frames, copies, losses and sleeping.

mod address;
#[cfg(feature = "testing")]
pub mod contract;
mod fault;
mod mux;
mod origin;
#[cfg(feature = "testing")]
pub mod sim;

use std::task::Waker;
use std::time::{Duration, Instant};

use platform::{Destination, Shared, Source};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub use address::{Address, Identity, Networks, random};
pub use fault::Fault;
pub use mux::Mux;
pub use origin::host_word;

/// The longest frame, head and body together, that every transport must carry.
pub const MAX_FRAME: usize = 16 * 1024 + MAX_HEAD;

/// The longest head that the engine puts before a chunk of data.
pub const MAX_HEAD: usize = 128;

/// The log target of warnings that the user has to see without asking for them.
pub const NOTICE: &str = "notice";

/// A transport's name for one peer: a small index, free for reuse after [`Sink::lost`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Peer(pub u32);

impl Peer {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The engine's name for something that ends later, in [`Sink::done`].
pub type Token = u64;

/// What the sender of a frame wants to hear about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notify {
    No,
    /// The frame and all before it no longer depend on the network or on this process. This
    /// must not wait for the peer's application to poll.
    Arrived(Token),
    /// The peer's [`Sink`] has taken the frame. The news must get back even if the
    /// peer's application never polls again, and must come before any frame that the peer sent
    /// after that poll: Intel MPI hangs in `MPI_Win_free` if an answer overtakes the completion.
    Processed(Token),
}

/// The way that a frame took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Shm,
    Ud,
    Rc,
    Tcp,
}

impl Path {
    /// For each path, the name of the counter of operations that took it.
    pub const COUNTERS: [&str; 4] = ["shm_sent", "ud_sent", "rc_sent", "tcp_sent"];
    /// The same for their bytes.
    pub const BYTE_COUNTERS: [&str; 4] = ["shm_bytes", "ud_bytes", "rc_bytes", "tcp_bytes"];
    pub const NAMES: [&str; 4] = ["shm", "ud", "rc", "tcp"];
}

/// A frame was accepted, and its bytes were copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sent {
    pub path: Path,
    /// [`Sink::done`] will follow. False if what was asked for already holds.
    pub pending: bool,
}

/// Nothing was done: poll, then try again. A peer that can never take a frame is reported by
/// [`Sink::lost`], so no sender retries for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Again;

/// How to cut up messages for one peer. The values may change between calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The best body length for a message's first frame; at most `MAX_FRAME - MAX_HEAD`.
    pub chunk: usize,
    /// The same for its later frames. It may make them longer than [`MAX_FRAME`].
    pub long_chunk: usize,
    /// Messages up to this length go without waiting for a matching receive.
    pub eager: usize,
    /// How much of a longer message goes at once, to hide the wait for the receiver's answer.
    pub prefix: usize,
    pub copy: CopyUse,
}

/// When to use [`Transport::copy`] for a long transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyUse {
    Never,
    /// When the peer has stopped sending frames. No copy with such a peer is ever left pending.
    Fallback,
    /// It beats frames, even while both sides poll.
    Preferred,
}

/// Names memory that its owner has registered for one peer. It travels in frames, so it is
/// untrusted.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct RemoteKey {
    /// The first byte, in the owner's address space. Never 0.
    pub address: u64,
    /// Whatever else the transport needs to reach the memory, and to deregister it.
    pub key: u64,
    /// What lets a copy take further paths. A frame with no room for it leaves it out, and then it
    /// is zero.
    pub more: [u64; 2],
}

/// The local end of a bulk transfer, which says which way the bytes go.
#[derive(Debug)]
pub enum Memory<'a> {
    Source(Source),
    Destination(Destination<'a>),
}

impl Memory<'_> {
    pub fn range(&self) -> std::ops::Range<usize> {
        match self {
            Self::Source(from) => from.address()..from.address() + from.len(),
            Self::Destination(to) => to.address()..to.address() + to.len(),
        }
    }
}

/// The outcome of [`Transport::copy`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copied {
    Done,
    /// [`Sink::done`] or [`Sink::refused`] will follow.
    Pending,
    /// It cannot be done this way; use frames.
    Refused,
}

/// What peers may do to a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rights {
    pub read: bool,
    pub write: bool,
}

/// The outcome of [`Transport::grant`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Granted {
    Key(RemoteKey),
    /// The transport is preparing for it.
    Later,
    Never,
}

/// The outcome of [`Transport::access`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direct {
    /// [`Sink::done`] or [`Sink::refused`] will follow.
    Pending,
    /// This one is better off as frames.
    Declined,
    /// The key is of no use any more.
    Stale,
}

/// What a [`Sink`] has done with a frame, and what it wants next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Continue,
    /// It took the frame, and later ones are better left to the next poll. This is advice: a poll
    /// still takes something from each of the transport's queues.
    Stop,
    /// It has no memory for the frame, which must come again before any later one from that peer.
    Decline,
}

/// The next frames from one peer. A sink that gets several at once does their common work once.
pub trait Frames {
    /// Lends each in turn to `take`, until that stops or declines, and returns its last answer.
    /// Another call goes on with the first frame that was not taken.
    fn lend(&mut self, take: impl FnMut(&[u8]) -> Flow) -> Flow;
}

impl Frames for &[&[u8]] {
    #[inline(always)]
    fn lend(&mut self, mut take: impl FnMut(&[u8]) -> Flow) -> Flow {
        let mut flow = Flow::Continue;
        while let (Flow::Continue, [frame, rest @ ..]) = (flow, *self) {
            flow = take(frame);
            if flow != Flow::Decline {
                *self = rest;
            }
        }
        flow
    }
}

/// Receives what [`Transport::poll`] finds.
pub trait Sink {
    /// `peer` stands for `who`. Comes before the first frame from a peer, and may be repeated. It
    /// is repeated if the sink has no memory for the peer.
    fn met(&mut self, peer: Peer, who: Identity) -> Result<(), Again>;

    /// The frames that are ready from `from`. Returns the answer to the last that was lent.
    fn frames(&mut self, from: Peer, frames: &mut impl Frames) -> Flow;

    /// [`frames`](Self::frames) with just one.
    #[inline(always)]
    fn frame(&mut self, from: Peer, frame: &[u8]) -> Flow {
        self.frames(from, &mut &[frame][..])
    }

    /// What `token` waited for has happened.
    fn done(&mut self, token: Token);

    /// A pending [`Transport::copy`] or [`Transport::access`] gave up, maybe part of the way through,
    /// and no longer touches its buffer. The peer is still reachable by frames.
    fn refused(&mut self, token: Token);

    /// The last word on `peer`, after every frame that arrived from it. Its tokens are void, no
    /// copy with it touches local memory any more, and the handle may be given to another peer.
    fn lost(&mut self, peer: Peer, cause: Fault);
}

/// Reliable, ordered frames between one context and its peers, itself included.
pub trait Transport {
    /// Fills in this transport's part of the context's address.
    fn describe(&self, address: &mut Address);

    /// The handle for `address`: the same one on every call, and the same one that frames from
    /// there carry. It neither blocks nor sends.
    fn connect(&mut self, address: &Address) -> Result<Peer, Fault>;

    fn limits(&self, peer: Peer) -> Limits;

    /// The way that a long transfer with `peer` takes now. Only a network has a choice.
    fn path(&self, _peer: Peer) -> Path {
        Path::Shm
    }

    /// Sends `head` and then `body` as one frame, of 1 to [`MAX_FRAME`] bytes, or with a body of
    /// [`Limits::long_chunk`].
    fn send<H: IntoBytes + Immutable + ?Sized>(
        &mut self,
        to: Peer,
        head: &H,
        body: &[u8],
        notify: Notify,
    ) -> Result<Sent, Again>;

    /// Reports a bounded batch of events. True if the sink took any.
    fn poll(&mut self, sink: &mut impl Sink) -> bool;

    /// Housekeeping, which the engine runs about ten times a second while it is polled.
    fn tick(&mut self, now: Instant);

    /// The engine is waiting for `peer`: find out if it still lives. Repeated up to twice a second
    /// for as long as the wait lasts.
    fn watch(&mut self, peer: Peer);

    /// The engine is waiting for `peer`. If that has left frames unread for `patience`, its helper is
    /// called. Returns when to ask again, if at all. A transport whose peers have a thread that sees
    /// every frame needs none of this.
    fn summon(&mut self, _peer: Peer, _patience: Duration, _now: Instant) -> Option<Instant> {
        None
    }

    /// Says whether the calls that follow are the application's, or else its helper's.
    fn set_attended(&mut self, _is_attended: bool) {}

    /// Lets `peer` read a source or write a destination. `None` if the data should go as frames.
    fn register(&mut self, peer: Peer, memory: Memory) -> Option<RemoteKey>;

    /// Ends a [`register`](Self::register). `peer` may have been lost since.
    fn deregister(&mut self, peer: Peer, key: RemoteKey);

    /// Copies between `local` and what `peer` has registered, starting `offset` bytes into that.
    /// Once it is done, written data is in place before any later frame is processed.
    fn copy(
        &mut self,
        peer: Peer,
        local: Memory,
        key: RemoteKey,
        offset: u64,
        token: Token,
    ) -> Copied;

    /// Whether `peer` could [`grant`](Self::grant) us anything. A transport that never says so needs
    /// none of the next three methods.
    fn offers_direct(&self, _peer: Peer) -> bool {
        false
    }

    /// Lets `peer` reach `memory` with no help from this process, until `region` is revoked.
    fn grant(&mut self, _peer: Peer, _region: u64, _memory: Shared, _rights: Rights) -> Granted {
        Granted::Never
    }

    /// Afterwards no peer touches the memory that was granted under this name.
    fn revoke(&mut self, _region: u64) {}

    /// [`copy`](Self::copy) with a granted key, of at least one byte. A write is done once its data
    /// is in the peer's memory.
    fn access(
        &mut self,
        _peer: Peer,
        _local: Memory,
        _key: RemoteKey,
        _offset: u64,
        _token: Token,
    ) -> Direct {
        Direct::Stale
    }

    /// Prepares for the caller to sleep: `waker` is woken, from any thread, once there is
    /// something to poll. Returns the longest safe sleep, which is zero if there is work now.
    fn arm(&mut self, waker: &Waker) -> Duration;

    /// Delivers what was sent, contacts nobody new, and returns by `deadline`. Afterwards nothing
    /// touches user memory, and the transport is only asked for its counters and dropped.
    fn close(&mut self, deadline: Instant);

    /// Reports each of this transport's own statistics.
    fn counters(&self, report: &mut dyn FnMut(&'static str, u64));
}
