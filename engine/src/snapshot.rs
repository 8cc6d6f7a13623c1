//! What a context shows of itself to somebody who asks why it waits. None of it is message data.

use std::time::Duration;

use transport::{Address, Fault, Path};

use crate::flags::Flags;

/// The most entries of one queue that a snapshot holds. They are the oldest.
pub const MOST_LISTED: usize = 1024;

#[derive(Debug)]
pub struct Snapshot {
    pub address: Address,
    /// The time since the application was last seen to poll, if it ever was.
    pub since_poll: Option<Duration>,
    /// The time since an operation began or a frame moved.
    pub since_traffic: Duration,
    pub posted: Listing<Posted>,
    pub unexpected: Listing<Unexpected>,
    pub waiting: Listing<Waiting>,
    /// Those that it has been in touch with, and then any more that the other lists name.
    pub peers: Listing<Contact>,
}

#[derive(Debug)]
pub struct Listing<T> {
    pub total: usize,
    pub listed: Vec<T>,
}

impl<T> Listing<T> {
    pub(crate) fn of(total: usize, entries: impl Iterator<Item = T>) -> Self {
        Self { total, listed: entries.take(MOST_LISTED).collect() }
    }
}

/// A receive that no message has matched.
#[derive(Debug, PartialEq, Eq)]
pub struct Posted {
    pub kind: Kind,
    /// An endpoint id, or `None` for any.
    pub source: Option<u64>,
    pub tag: u64,
    pub ignore: u64,
    pub len: usize,
}

/// A message that no receive has matched.
#[derive(Debug, PartialEq, Eq)]
pub struct Unexpected {
    pub kind: Kind,
    pub source: u64,
    pub tag: u64,
    pub len: usize,
}

/// An operation that has been posted, and needs something of its peer.
#[derive(Debug, PartialEq, Eq)]
pub struct Waiting<P = u64> {
    pub kind: Kind,
    pub peer: P,
    /// The tag and the length, where the protocol remembers them.
    pub message: Option<(u64, usize)>,
    pub wait: Wait,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Tagged,
    Untagged,
    Collective,
    Put,
    Get,
    Atomic,
    /// An inject that was refused, which the application is left to repeat.
    Inject,
}

impl Kind {
    pub(crate) fn of(flags: Flags) -> Self {
        match flags {
            _ if flags.contains(Flags::ATOMIC) => Self::Atomic,
            _ if flags.contains(Flags::RMA | Flags::READ) => Self::Get,
            _ if flags.contains(Flags::RMA) => Self::Put,
            _ if flags.contains(Flags::TAGGED) => Self::Tagged,
            _ if flags.contains(Flags::COLLECTIVE) => Self::Collective,
            _ => Self::Untagged,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// For the peer to post a matching receive.
    Match,
    /// For the peer to take earlier frames, or to finish what a fence orders first.
    Room,
    /// For the news that all of it has arrived, or has been done.
    Acknowledgement,
    /// For the rest of a message that a receive of ours has matched.
    Data,
}

#[derive(Debug)]
pub struct Contact {
    pub endpoint: u64,
    /// `None` if it is not in the address vector.
    pub address: Option<Address>,
    /// `None` before the first frame either way.
    pub path: Option<Path>,
    pub lost: Option<Fault>,
}
