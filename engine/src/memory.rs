//! The scattered bytes that one transfer reads or fills.

use std::sync::Arc;

use smallvec::SmallVec;
use transport::Buffer;

use crate::{Error, Region};

/// The application's buffers for one operation, taken as one run of bytes.
#[derive(Clone, Debug)]
pub enum Buffers {
    One(Buffer),
    Many(Box<[Buffer]>),
}

impl Default for Buffers {
    fn default() -> Self {
        Self::One(Buffer::EMPTY)
    }
}

impl From<&[Buffer]> for Buffers {
    #[inline(always)]
    fn from(buffers: &[Buffer]) -> Self {
        match buffers {
            [] => Self::default(),
            [one] => Self::One(*one),
            many => Self::Many(many.into()),
        }
    }
}

impl Buffers {
    #[inline(always)]
    pub fn as_slice(&self) -> &[Buffer] {
        match self {
            Self::One(one) => std::slice::from_ref(one),
            Self::Many(many) => many,
        }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::One(one) => one.len(),
            Self::Many(many) => total_len(many),
        }
    }

    /// The contiguous bytes at `offset`, up to `len` of them.
    pub(crate) fn run(&self, offset: usize, len: usize) -> Buffer {
        locate(self.as_slice().iter().copied(), offset)
            .map_or(Buffer::EMPTY, |(_, at)| at.part(0, len))
    }

    /// Copies as much of `bytes` as fits to `offset`.
    #[inline(always)]
    pub(crate) fn place(&self, offset: usize, bytes: &[u8]) {
        match self {
            Self::One(one) => _ = one.part(offset, usize::MAX).fill_from_frame(bytes),
            Self::Many(many) => scatter(many, offset, bytes),
        }
    }
}

pub fn total_len(buffers: &[Buffer]) -> usize {
    buffers.iter().fold(0, |sum, buffer| sum.saturating_add(buffer.len()))
}

#[inline(never)]
fn scatter(buffers: &[Buffer], mut offset: usize, mut bytes: &[u8]) {
    for buffer in buffers {
        bytes = &bytes[buffer.part(offset, usize::MAX).fill(bytes)..];
        offset = offset.saturating_sub(buffer.len());
    }
}

/// The buffer that holds the byte at `offset`, and its part from there on.
fn locate(buffers: impl Iterator<Item = Buffer>, mut offset: usize) -> Option<(usize, Buffer)> {
    for (index, buffer) in buffers.enumerate() {
        match offset.checked_sub(buffer.len()) {
            Some(rest) => offset = rest,
            None => return Some((index, buffer.part(offset, usize::MAX))),
        }
    }
    None
}

/// The parts of regions that a peer's request was admitted to. A region may close at any time, so
/// each touch goes through a [`Pass`].
#[derive(Default)]
pub(crate) struct Admitted(pub SmallVec<[(Arc<Region>, Buffer); 1]>);

/// Contiguous bytes that stay valid while this lives.
pub(crate) struct Pass {
    pub buffer: Buffer,
    region: Option<Arc<Region>>,
}

impl Pass {
    /// For the application's own buffer, which is ours until we report a completion.
    pub fn lent(buffer: Buffer) -> Self {
        Self { buffer, region: None }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.region.iter().for_each(|region| region.leave());
    }
}

impl Admitted {
    pub fn len(&self) -> usize {
        self.0.iter().fold(0, |sum, (_, buffer)| sum.saturating_add(buffer.len()))
    }

    /// As [`Buffers::run`].
    pub fn run(&self, offset: usize, len: usize) -> Result<Pass, Error> {
        let (index, at) =
            locate(self.0.iter().map(|part| part.1), offset).ok_or(Error::OutOfRange)?;
        let region = &self.0[index].0;
        region.enter()?;
        Ok(Pass { buffer: at.part(0, len), region: Some(region.clone()) })
    }

    /// Calls `each` with every part, and the offset at which it starts.
    pub fn visit(&self, mut each: impl FnMut(usize, Buffer)) -> Result<(), Error> {
        let mut offset = 0;
        for (region, buffer) in &self.0 {
            region.enter()?;
            each(offset, *buffer);
            region.leave();
            offset += buffer.len();
        }
        Ok(())
    }

    /// Counts one write on each region, however many of its parts were touched.
    pub fn count_write(&self) {
        for (index, (region, _)) in self.0.iter().enumerate() {
            if !self.0[..index].iter().any(|(earlier, _)| Arc::ptr_eq(earlier, region)) {
                region.count_write();
            }
        }
    }

    /// As [`Buffers::place`].
    pub fn place(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.visit(|start, buffer| {
            let rest = bytes.get(start.saturating_sub(offset)..).unwrap_or_default();
            buffer.part(offset.saturating_sub(start), usize::MAX).fill_from_frame(rest);
        })
    }
}
