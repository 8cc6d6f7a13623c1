//! Memory that the application has lent us.
//!
//! The promise is made once, where a [`Buffer`] is built. Everything after that is bounds-checked,
//! which lets the engine forbid `unsafe`.

use std::ptr::{self, NonNull};

use crate::bulk;

/// A run of the application's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the loan is to the provider, not to one of the application's threads.
unsafe impl Send for Buffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub const EMPTY: Self = Self { start: NonNull::dangling(), len: 0 };

    /// A null `start` gives an empty buffer.
    ///
    /// # Safety
    /// The bytes must stay readable until the operation or region that they are given to has
    /// ended, and writable too if it places data. Nothing else may write them meanwhile.
    #[inline]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        NonNull::new(start.cast_mut()).map_or(Self::EMPTY, |start| Self { start, len })
    }

    /// Memory that is never freed, and so needs no promise.
    pub fn leak(bytes: Vec<u8>) -> Self {
        let len = bytes.len();
        Self { start: NonNull::from(bytes.leak()).cast(), len }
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
    pub fn as_ptr(self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    pub fn address(self) -> usize {
        self.start.as_ptr().expose_provenance()
    }

    /// The part that lies within `len` bytes from `offset`.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        // SAFETY: `offset` is within the buffer.
        let start = unsafe { self.start.add(offset) };
        Self { start, len: len.min(self.len - offset) }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: whoever built the buffer promised that it is readable.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }

    /// Copies as much of `bytes` as fits to the start, and returns how much that was.
    #[inline(always)]
    pub fn fill(self, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.len);
        // SAFETY: whoever built the buffer promised that it is writable, and `len` fits both.
        unsafe { copy(bytes.as_ptr(), self.start.as_ptr(), len) };
        len
    }

    /// [`fill`](Self::fill) from a frame, which another core or the adapter has just written.
    #[inline(always)]
    pub fn fill_from_frame(self, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.len);
        if len < bulk::BULK || self.start.addr().get().abs_diff(bytes.as_ptr().addr()) < len {
            return self.fill(bytes);
        }
        let is_string = len >= bulk::LONG_STRING && bulk::has_fast_strings();
        let copy = if is_string { bulk::string } else { bulk::read };
        // SAFETY: as in `fill`, and the two do not overlap.
        unsafe { copy(self.start.as_ptr(), &bytes[..len]) };
        len
    }
}

/// Copies as much of `from` as fits to the start of `to`, as [`copy`] does.
#[inline(always)]
pub fn copy_slice(from: &[u8], to: &mut [u8]) {
    // SAFETY: the length fits both.
    unsafe { copy(from.as_ptr(), to.as_mut_ptr(), from.len().min(to.len())) };
}

/// Makes `to` hold the first `len` of `bytes`. A copy of fixed length needs no call.
#[inline(always)]
pub fn refill<const N: usize>(to: &mut Vec<u8>, bytes: &[u8; N], len: usize) {
    to.clear();
    if to.capacity() < N {
        to.reserve_exact(N);
    }
    // SAFETY: there is room for `N` bytes, and all of them are written.
    unsafe {
        to.as_mut_ptr().cast::<[u8; N]>().write(*bytes);
        to.set_len(len.min(N));
    }
}

/// [`ptr::copy`], without a call for the few words that most messages are.
///
/// # Safety
/// As for [`ptr::copy`].
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    /// Copies the first and the last `T`, which cover a length of one to two of them.
    #[inline(always)]
    unsafe fn ends<T>(from: *const u8, to: *mut u8, len: usize) {
        let last = len - size_of::<T>();
        // SAFETY: both lie within `len`, and are read before either is written.
        unsafe {
            let start = from.cast::<T>().read_unaligned();
            let end = from.add(last).cast::<T>().read_unaligned();
            to.cast::<T>().write_unaligned(start);
            to.add(last).cast::<T>().write_unaligned(end);
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        if len.wrapping_sub(8) <= 8 {
            return ends::<u64>(from, to, len);
        }
        match len {
            65.. => ptr::copy(from, to, len),
            33.. => ends::<(u128, u128)>(from, to, len),
            17.. => ends::<u128>(from, to, len),
            4.. => ends::<u32>(from, to, len),
            2.. => ends::<u16>(from, to, len),
            1 => to.write(from.read()),
            0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_of_any_short_length_is_a_memmove() {
        for len in 0..80 {
            for (from, to) in [(0, 100), (3, 8), (8, 3)] {
                let mut bytes: Vec<u8> = (0..200).collect();
                let mut expected = bytes.clone();
                expected.copy_within(from..from + len, to);
                let start = bytes.as_mut_ptr();
                // SAFETY: both ranges lie within `bytes`.
                unsafe { copy(start.add(from), start.add(to), len) };
                assert_eq!(bytes, expected, "{len} bytes from {from} to {to}");
            }
        }
    }

    #[test]
    fn parts_and_writes_stop_at_the_end() {
        let buffer = Buffer::leak(vec![0; 4]);
        assert_eq!(buffer.part(2, usize::MAX).fill(&[1, 2, 3]), 2);
        assert_eq!(buffer.part(9, 1).fill(&[7]), 0);
        assert_eq!(buffer.bytes(), [0, 0, 1, 2]);
    }
}
