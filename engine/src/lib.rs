//! Everything between the C interface and a transport: matching, rendezvous, RMA and atomics, and
//! the address vectors, regions, queues and counters that they use.
//!
//! A [`Context`] is the unit of locking and progress. Locks are taken in the order context, then
//! [`Receives`], then any one of the other shared objects.
#![forbid(unsafe_code)]

mod arrival;
mod av;
pub mod collective;
mod completion;
mod context;
mod error;
mod express;
mod flags;
mod incoming;
mod intake;
mod link;
mod matching;
mod memory;
mod outgoing;
mod pump;
mod receives;
mod region;
mod room;
mod route;
mod send;
mod table;
mod target;
mod upkeep;
mod wire;

pub use av::{AddressVector, Name, SharedNames};
pub use completion::{
    Binding, Completion, CompletionQueue, Counter, Counts, Failure, NO_SOURCE, Nothing, Reporter,
};
pub use context::{Config, Context};
pub use error::Error;
pub use flags::Flags;
pub use intake::{Entry, Outlet};
pub use matching::Pattern;
pub use memory::{Buffers, total_len};
pub use outgoing::{Action, Atomic, Request};
pub use receives::{ANY_SOURCE, Outcome, Receive, Receives};
pub use region::{Region, Regions, Span};
pub use route::DIRECTORY;
pub use wire::Spans;

/// The longest operation that [`Flags::INJECT`] allows: it must fit one frame.
pub const MAX_INJECT: usize = 4096;

/// The most bytes that one atomic operation touches. Its operands must fit one frame.
pub const MAX_ATOMIC: usize = 4096;

/// The most ranges of remote memory that one operation names.
pub const MAX_SPANS: usize = 4;
