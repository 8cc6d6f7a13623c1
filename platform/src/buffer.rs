//! Memory that the application has lent us.
//!
//! The promise that it is valid is made once, where a buffer is built. After that every access is
//! bounds-checked, and the types say who may write: a [`Source`] is only read, and a
//! [`Destination`] has one holder. They hold pointers and not references, because a program may
//! post the same memory to several receives.

use std::marker::PhantomData;
use std::ptr::{self, NonNull};

use crate::copy;

/// A run of the application's bytes, with the access `A`.
#[derive(Clone, Copy, Debug)]
pub struct Buffer<A> {
    start: NonNull<u8>,
    len: usize,
    access: PhantomData<A>,
}

#[derive(Clone, Copy, Debug)]
pub struct Read;
#[derive(Debug)]
pub struct Write<'a>(PhantomData<&'a mut ()>);

pub type Source = Buffer<Read>;

/// It cannot be copied:
///
/// ```compile_fail
/// let first = platform::Destination::EMPTY;
/// let _both = (first, first);
/// ```
pub type Destination<'a> = Buffer<Write<'a>>;

// SAFETY: the loan is to the provider, not to one of the application's threads.
unsafe impl<A> Send for Buffer<A> {}
// SAFETY: nothing is written through a shared reference.
unsafe impl<A> Sync for Buffer<A> {}

impl<A> Buffer<A> {
    pub const EMPTY: Self = Self { start: NonNull::dangling(), len: 0, access: PhantomData };

    /// A null `start` gives an empty buffer.
    ///
    /// # Safety
    /// The bytes stay valid for the access until the operation that they are given to has ended,
    /// and the buffer is not used after that. No write races with an access to them.
    #[inline]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        let Some(start) = NonNull::new(start.cast_mut()) else { return Self::EMPTY };
        Self { start, len, access: PhantomData }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn address(&self) -> usize {
        self.start.as_ptr().expose_provenance()
    }

    /// The part that lies within `len` bytes from `offset`.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        // SAFETY: `offset` is within the buffer.
        let start = unsafe { self.start.add(offset) };
        Self { start, len: len.min(self.len - offset), ..self }
    }

    /// Removes up to `len` bytes from the front, and returns them.
    pub fn split_front(&mut self, len: usize) -> Self {
        let front = Self { len: len.min(self.len), access: PhantomData, ..*self };
        *self = std::mem::replace(self, Self::EMPTY).part(len, usize::MAX);
        front
    }
}

impl From<&'static [u8]> for Source {
    fn from(bytes: &'static [u8]) -> Self {
        Self { start: NonNull::from(bytes).cast(), len: bytes.len(), access: PhantomData }
    }
}

impl Source {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the promise of `new`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl Destination<'_> {
    #[inline]
    pub fn reborrow(&mut self) -> Destination<'_> {
        Buffer { access: PhantomData, ..*self }
    }

    /// Copies as much of `bytes` as fits to the start, and returns how much that was.
    #[inline(always)]
    pub fn fill(self, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.len);
        // SAFETY: the promise of `new`, and `len` fits both.
        unsafe { copy::short(bytes.as_ptr(), self.start.as_ptr(), len) };
        len
    }

    /// [`fill`](Self::fill) from a frame, which another core or the adapter has just written.
    #[inline(always)]
    pub fn fill_from_frame(self, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.len);
        if len < copy::BULK || self.start.addr().get().abs_diff(bytes.as_ptr().addr()) < len {
            return self.fill(bytes);
        }
        let is_string = len >= copy::LONG_STRING && copy::has_fast_strings();
        let copy = if is_string { copy::string } else { copy::read };
        // SAFETY: as in `fill`, and the two do not overlap.
        unsafe { copy(self.start.as_ptr(), &bytes[..len]) };
        len
    }
}

/// Memory that several operations read and write, such as a region. It is an address and not a
/// pointer, because MPIs register the whole address space.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shared {
    address: usize,
    len: usize,
}

impl Shared {
    /// # Safety
    /// The range does not wrap. The promise of [`Buffer::new`] holds for each part of it that is
    /// accessed, so no two operations that race may touch the same bytes unless both only read.
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self { address: start.expose_provenance(), len }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn address(self) -> usize {
        self.address
    }

    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// As [`Buffer::part`].
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { address: self.address + offset, len: len.min(self.len - offset) }
    }

    /// These bytes as a [`Source`] or a [`Destination`].
    #[inline]
    pub fn buffer<A>(self) -> Buffer<A> {
        // SAFETY: the promise of `new`.
        unsafe { Buffer::new(self.as_ptr(), self.len) }
    }

    #[inline]
    pub fn source(self) -> Source {
        self.buffer()
    }

    #[inline]
    pub fn destination(self) -> Destination<'static> {
        self.buffer()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_and_writes_stop_at_the_end() {
        let mut bytes = [0; 4];
        // SAFETY: `bytes` is not touched until the buffer's last use.
        let mut buffer = unsafe { Destination::new(bytes.as_mut_ptr(), 4) };
        assert_eq!(buffer.reborrow().part(2, usize::MAX).fill(&[1, 2, 3]), 2);
        assert_eq!(buffer.reborrow().part(9, 1).fill(&[7]), 0);
        assert_eq!(buffer.split_front(1).fill(&[5, 6]), 1);
        assert_eq!((buffer.split_front(9).len(), buffer.len()), (3, 0));
        assert_eq!(bytes, [5, 0, 1, 2]);
    }

    #[test]
    fn two_receives_may_name_the_same_memory() {
        let mut bytes = [0; 3];
        let start = bytes.as_mut_ptr();
        // SAFETY: as above, and one thread uses both.
        let [first, second] = [(); 2].map(|()| unsafe { Destination::new(start, 3) });
        second.fill(&[1, 2, 3]);
        first.fill_from_frame(&[4]);
        assert_eq!(bytes, [4, 2, 3]);
    }

    #[test]
    fn a_region_may_be_the_whole_address_space() {
        let mut bytes = [1, 2];
        let address = bytes.as_mut_ptr().expose_provenance();
        // SAFETY: only `bytes` is accessed.
        let all = unsafe { Shared::new(ptr::null(), usize::MAX) };
        all.part(address + 1, 1).destination().fill(&[9]);
        assert_eq!(all.part(address, 2).source().bytes(), [1, 9]);
        assert!(all.part(0, 8).source().bytes().is_empty());
    }
}
