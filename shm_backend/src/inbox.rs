//! What precedes each record in an inbox: who sent it, and what it is.

use transport::Identity;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::segment::RINGS;
use crate::sysv;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct InboxHeader {
    endpoint: u64,
    pub segment: sysv::Id,
    context: u16,
    content: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// A frame, or a descriptor for one.
    Frame,
    /// The sender has closed.
    Disconnect,
    /// The sender has claimed this ring. An empty record in the ring gives it back.
    Claimed(u8),
}

impl InboxHeader {
    #[inline(always)]
    pub fn new(from: Identity, segment: sysv::Id, content: Content) -> Self {
        let content = match content {
            Content::Frame => 0,
            Content::Disconnect => 1,
            Content::Claimed(ring) => 2 + u16::from(ring),
        };
        Self { endpoint: from.endpoint, segment, context: from.context, content }
    }

    #[inline(always)]
    pub fn sender(&self) -> Identity {
        Identity { endpoint: self.endpoint, context: self.context }
    }

    #[inline(always)]
    pub fn content(&self) -> Option<Content> {
        match self.content {
            0 => Some(Content::Frame),
            1 => Some(Content::Disconnect),
            n => (usize::from(n - 2) < RINGS).then_some(Content::Claimed((n - 2) as u8)),
        }
    }
}
