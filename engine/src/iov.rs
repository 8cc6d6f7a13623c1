//! The scattered buffers of one operation, taken as one run of bytes.

use arrayvec::ArrayVec;
use platform::buffer::Buffer;
use platform::{Destination, Source};

use crate::error::Error;

/// The most buffers that one operation sends from.
pub const MAX_IOV: usize = 4;

pub type Sources = ArrayVec<Source, MAX_IOV>;

/// Several are kept on the heap, so that a posted receive stays small.
#[derive(Debug)]
pub enum Destinations {
    One(Destination<'static>),
    Many(Box<[Destination<'static>]>),
}

impl Default for Destinations {
    fn default() -> Self {
        Self::One(Destination::EMPTY)
    }
}

impl Destinations {
    #[inline]
    pub fn new(
        mut all: impl ExactSizeIterator<Item = Destination<'static>>,
    ) -> Result<Self, Error> {
        if all.len() <= 1 {
            return Ok(all.next().map(Self::One).unwrap_or_default());
        }
        let mut many = Vec::new();
        many.try_reserve_exact(all.len())?;
        many.extend(all);
        Ok(Self::Many(many.into()))
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::One(one) => one.len(),
            Self::Many(many) => total_len(many),
        }
    }

    /// The contiguous bytes from `offset` on.
    #[inline(always)]
    pub(crate) fn at(&mut self, offset: usize) -> Destination<'_> {
        match self {
            Self::One(one) => one.reborrow().part(offset, usize::MAX),
            Self::Many(many) => contiguous(many.iter_mut().map(Destination::reborrow), offset),
        }
    }

    /// Copies as much of `bytes` as fits to `offset`.
    #[inline]
    pub(crate) fn place(&mut self, mut offset: usize, mut bytes: &[u8]) {
        while !bytes.is_empty()
            && let placed @ 1.. = self.at(offset).fill_from_frame(bytes)
        {
            (offset, bytes) = (offset + placed, &bytes[placed..]);
        }
    }
}

pub fn total_len<A>(buffers: &[Buffer<A>]) -> usize {
    buffers.iter().fold(0, |sum, buffer| sum.saturating_add(buffer.len()))
}

/// Up to `len` contiguous bytes from `offset` on.
#[inline]
pub fn chunk(sources: &[Source], offset: usize, len: usize) -> Source {
    contiguous(sources.iter().copied(), offset).part(0, len)
}

fn contiguous<A>(buffers: impl Iterator<Item = Buffer<A>>, mut offset: usize) -> Buffer<A> {
    for buffer in buffers {
        match offset.checked_sub(buffer.len()) {
            Some(rest) => offset = rest,
            None => return buffer.part(offset, usize::MAX),
        }
    }
    Buffer::EMPTY
}

/// The bytes of both lists in one piece, copied to `space` if they are scattered.
#[inline(always)]
pub fn gather<'a>(lists: [&'a [Source]; 2], space: &'a mut Vec<u8>) -> Result<&'a [u8], Error> {
    if let [[only], []] = lists { Ok(only.bytes()) } else { copy_together(lists, space) }
}

fn copy_together<'a>(lists: [&[Source]; 2], space: &'a mut Vec<u8>) -> Result<&'a [u8], Error> {
    space.clear();
    space.try_reserve(total_len(lists[0]) + total_len(lists[1]))?;
    lists.into_iter().flatten().for_each(|source| space.extend_from_slice(source.bytes()));
    Ok(space)
}
