//! Reads and writes of a peer's regions.
//!
//! The target checks every span before it moves a byte, and answers every request. So a wrong key
//! always fails at the initiator, and changes nothing. Each frame of a write names all of its
//! spans, which leaves the target nothing to remember. A long transfer may instead come with a
//! remote key for the initiator's buffer, and the target then copies through that. On RDMA, an
//! initiator may be granted a region, and then needs no request at all.

mod direct;
mod grants;
mod initiator;
mod target;

pub use direct::DirectAccess;
pub use grants::Grants;
pub use initiator::Initiator;
pub use target::Target;

/// The target takes a read of up to this length at once, so that a later write cannot change it.
pub const SHORT_READ: usize = 32;
