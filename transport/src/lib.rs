//! The seam between the engine and its back ends.
//!
//! A [`Transport`] carries frames reliably and in order to each peer, and knows nothing of tags,
//! keys or completions. This crate also holds the few things that every layer needs in order to
//! be a good guest in a process: locks, threads, fork detection and user buffers.

mod address;
mod buffer;
pub mod bulk;
#[cfg(feature = "testing")]
pub mod contract;
pub mod crowd;
mod fault;
pub mod fork;
pub mod heap;
mod lock;
mod mux;
mod origin;
mod scratch;
#[cfg(feature = "testing")]
pub mod sim;
pub mod thread;

use std::task::Waker;
use std::time::{Duration, Instant};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub use address::{Address, Identity, random};
pub use buffer::{Buffer, copy, copy_slice, refill};
pub use fault::Fault;
pub use lock::{Guard, Lock, Overlap, Poisonable, Poisoned, Threading};
pub use mux::Mux;
pub use scratch::Scratch;

/// The longest frame, head and body together, that every transport must carry.
pub const MAX_FRAME: usize = 16 * 1024 + MAX_HEAD;

/// The longest head that the engine puts before a chunk of data.
pub const MAX_HEAD: usize = 128;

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
    /// The peer's [`Sink::frame`] has returned for the frame. The news must get back even if the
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
}

/// A frame was accepted, and its bytes were copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sent {
    pub path: Path,
    /// [`Sink::done`] will follow. False if what was asked for already holds.
    pub pending: bool,
}

/// Nothing was sent: poll, then try again. A peer that can never take the frame is reported by
/// [`Sink::lost`], so no caller retries for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Again;

/// How to cut up messages for one peer. The values may change between calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The best body length for a stream of frames; at most `MAX_FRAME - MAX_HEAD`.
    pub chunk: usize,
    /// The same for a long stream. It may make frames longer than [`MAX_FRAME`].
    pub long_chunk: usize,
    /// A stream goes in long chunks while at least this much of it is left.
    pub long_from: usize,
    /// Messages up to this length go without waiting for a matching receive.
    pub eager: usize,
    /// How much of a longer message goes ahead, to hide the wait for the receiver's answer.
    pub prefix: usize,
    /// [`Transport::copy`] beats a stream of frames for long transfers, even while both sides poll.
    pub prefer_copy: bool,
}

impl Limits {
    /// The body length for the next frame of a stream.
    #[inline]
    pub fn next_chunk(&self, left: usize) -> usize {
        left.min(if left >= self.long_from { self.long_chunk } else { self.chunk })
    }
}

/// Memory that its owner has opened to one peer. It travels in frames, so it is untrusted.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Window {
    /// The first byte, in the owner's address space. Never 0.
    pub address: u64,
    /// Whatever else the transport needs to reach the memory, and to conceal it again.
    pub key: u64,
}

/// What a peer does to a [`Window`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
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

/// The frames that wait from one peer, as far as they are short.
pub trait Run {
    /// Lends the next frame, if there is one, and moves past it if `take` returns `Some`.
    fn offer(&mut self, take: impl FnOnce(&[u8]) -> Option<()>) -> Option<()>;
}

/// Receives what [`Transport::poll`] finds.
pub trait Sink {
    /// `peer` stands for `who`. Comes before the first frame from a peer, and may be repeated.
    fn met(&mut self, peer: Peer, who: Identity);

    /// The next frame from `from`, lent for this call only.
    fn frame(&mut self, from: Peer, frame: &[u8]);

    /// A quicker way for short frames from `from`. Those that the sink leaves come to
    /// [`frame`](Self::frame), or here again, in this poll or a later one.
    fn run(&mut self, _from: Peer, _run: &mut impl Run) {}

    /// Whether something waits to be sent once this poll is over, so that it should not go on long.
    fn has_answers(&self) -> bool {
        false
    }

    /// Whether the next frame from a peer is better left to the next poll. Every poll still has to
    /// take some from each queue that has any, but for the case in [`wants_one`](Self::wants_one).
    fn has_enough(&self) -> bool {
        false
    }

    /// Whether one more message is likely to be [enough](Self::has_enough). A queue may then stand
    /// still for as long as its first frame waits for earlier ones from the same peer.
    fn wants_one(&self) -> bool {
        false
    }

    /// What `token` waited for has happened.
    fn done(&mut self, token: Token);

    /// A pending [`Transport::copy`] gave up, maybe part of the way through, and no longer touches
    /// its buffer. The peer is still reachable by frames.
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

    /// Sends `head` and then `body` as one frame, of 1 to [`MAX_FRAME`] bytes, or with a body of
    /// [`Limits::long_chunk`].
    fn send<H: IntoBytes + Immutable + ?Sized>(
        &mut self,
        to: Peer,
        head: &H,
        body: &[u8],
        notify: Notify,
    ) -> Result<Sent, Again>;

    /// [`send`](Self::send) with [`Notify::No`], if the frame is tiny and nothing is in its way.
    #[inline(always)]
    fn send_at_once<const N: usize>(
        &mut self,
        _to: Peer,
        _head: &[u8; N],
        _body: &[u8],
    ) -> Option<Path> {
        None
    }

    /// Reports a bounded batch of events. True if there were any.
    fn poll(&mut self, sink: &mut impl Sink) -> bool;

    /// Housekeeping, which the engine runs about ten times a second while it is polled.
    fn tick(&mut self, now: Instant);

    /// The engine is waiting for `peer`: find out if it still lives. Repeated about once a second
    /// for as long as the wait lasts.
    fn watch(&mut self, peer: Peer);

    /// Opens `buffer` to `peer`, or returns `None` if its data should go as frames.
    fn expose(&mut self, peer: Peer, buffer: Buffer, access: Access) -> Option<Window>;

    /// Ends an [`expose`](Self::expose). `peer` may have been lost since.
    fn conceal(&mut self, peer: Peer, window: Window);

    /// Reads `peer`'s window into `local`, or writes `local` there, starting `offset` bytes in.
    /// Once it is done, written data is in place before any later frame is processed.
    fn copy(
        &mut self,
        peer: Peer,
        access: Access,
        local: Buffer,
        window: Window,
        offset: u64,
        token: Token,
    ) -> Copied;

    /// Prepares for the caller to sleep: `waker` is woken, from any thread, once there is
    /// something to poll. Returns the longest safe sleep, which is zero if there is work now.
    fn arm(&mut self, waker: &Waker) -> Duration;

    /// Delivers what was sent, contacts nobody new, and returns by `deadline`. Afterwards nothing
    /// touches user memory, and the transport is only asked for its counters and dropped.
    fn close(&mut self, deadline: Instant);

    /// Reports each of this transport's own statistics.
    fn counters(&self, report: &mut dyn FnMut(&'static str, u64));
}
