//! An operation that a context begins, as the application describes it.

use arrayvec::ArrayVec;
use atomics::{Datatype, Op};

use crate::error::Error;
use crate::flags::Flags;
use crate::iov::{Destinations, Sources, total_len};

/// The longest operation that [`Flags::INJECT`] allows: it must fit one frame.
pub const MAX_INJECT: usize = 4096;

/// The most bytes that one atomic operation touches. Its operands must fit one frame.
pub const MAX_ATOMIC: usize = 4096;

/// The most ranges of remote memory that one operation names.
pub const MAX_SPANS: usize = 4;

const _: () = assert!(MAX_INJECT + transport::MAX_HEAD <= transport::MAX_FRAME);

/// A range of a peer's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub address: u64,
    pub len: u64,
    pub key: u64,
}

pub type Spans = ArrayVec<Span, MAX_SPANS>;

#[derive(Debug)]
pub struct Request {
    /// An index of the address vector.
    pub to: u64,
    /// The bytes that go to the peer: none for a read.
    pub local: Sources,
    pub action: Action,
    pub data: u64,
    /// What the completion will show, and the options.
    pub flags: Flags,
    pub context: usize,
}

#[derive(Debug)]
pub enum Action {
    Send { tag: u64 },
    Write(Spans),
    Read(Spans, Destinations),
    Atomic(Spans, Atomic),
}

#[derive(Debug)]
pub struct Atomic {
    pub op: Op,
    pub datatype: Datatype,
    /// Empty unless the operation compares.
    pub compare: Sources,
    /// The place for the old values, if they are wanted.
    pub result: Option<Destinations>,
}

impl Request {
    /// Checks that the local and remote lengths agree and are within the limits. Cuts the spans
    /// down to the local length, so that the target checks only what is touched.
    #[inline(always)]
    pub fn validate(&mut self) -> Result<(), Error> {
        let len = total_len(&self.local);
        let valid = match &mut self.action {
            Action::Send { .. } => true,
            Action::Write(spans) => trim(spans, len),
            Action::Read(spans, into) => trim(spans, into.len()),
            Action::Atomic(spans, atomic) => {
                let touched = atomic.result.as_ref().map_or(len, Destinations::len);
                trim(spans, touched)
                    && touched <= MAX_ATOMIC
                    && len == if atomic.op == Op::Read { 0 } else { touched }
                    && [0, touched].contains(&total_len(&atomic.compare))
            }
        };
        let most =
            if self.flags.contains(Flags::INJECT) { MAX_INJECT } else { isize::MAX as usize };
        if valid && len <= most { Ok(()) } else { Err(Error::Invalid) }
    }

    /// The word for the peer's completion.
    pub(crate) fn remote_data(&self) -> Option<u64> {
        self.flags.contains(Flags::DATA).then_some(self.data)
    }

    pub(crate) fn take(&mut self) -> Self {
        let action = std::mem::replace(&mut self.action, Action::Send { tag: 0 });
        Self { local: self.local.take(), action, ..*self }
    }
}

/// False if the spans are too short.
fn trim(spans: &mut Spans, len: usize) -> bool {
    let mut left = len as u64;
    for span in spans {
        span.len = span.len.min(left);
        left -= span.len;
    }
    left == 0 && isize::try_from(len).is_ok()
}
