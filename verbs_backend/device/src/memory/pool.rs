//! Equal slots of registered memory, for sends and receives. No peer can name them.

use std::ptr::null_mut;

use platform::fork::Owner;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use super::region::{MemoryAccess, Region};
use super::registrar::register;
use crate::error::{Error, Result};
use crate::{Port, Span};

/// Drop the queues that it is posted to first. A forked child does not inherit its memory.
pub struct Pool {
    // Fields drop in order.
    region: Region,
    mapping: Mapping,
    slots: usize,
    slot_len: usize,
    stride: usize,
}

impl Pool {
    /// The slots start out zeroed, each on a cache line.
    pub fn new(port: &Port, slots: usize, slot_len: usize) -> Result<Self> {
        let too_large = || Error::Verb { call: "mmap", source: rustix::io::Errno::NOMEM.into() };
        let stride =
            (u32::try_from(slot_len).map_err(|_| too_large())? as usize).next_multiple_of(64);
        let mapping = Mapping::new(slots.checked_mul(stride).ok_or_else(too_large)?)
            .map_err(|errno| Error::Verb { call: "mmap", source: errno.into() })?;
        let region = register(port, mapping.start, mapping.len, MemoryAccess::LocalWrite)?;
        Ok(Self { region, mapping, slots, slot_len, stride })
    }

    pub fn slots(&self) -> usize {
        self.slots
    }

    pub fn slot_len(&self) -> usize {
        self.slot_len
    }

    /// How many bytes it keeps locked.
    pub fn pinned(&self) -> usize {
        self.mapping.len
    }

    /// The first `len` bytes of a slot, for posting.
    #[inline]
    pub fn span(&self, slot: usize, len: usize) -> Span {
        assert!(len <= self.slot_len);
        let address = self.start(slot).expose_provenance() as u64;
        Span { address, len: len as u32, lkey: self.region.lkey }
    }

    /// Whoever posts a receive promises not to look at its slot until it completes.
    #[inline]
    pub fn slot(&self, slot: usize) -> &[u8] {
        // SAFETY: the slot lies in our mapping.
        unsafe { std::slice::from_raw_parts(self.start(slot), self.slot_len) }
    }

    #[inline]
    pub fn slot_mut(&mut self, slot: usize) -> &mut [u8] {
        // SAFETY: the slot lies in our mapping.
        unsafe { std::slice::from_raw_parts_mut(self.start(slot), self.slot_len) }
    }

    #[inline]
    fn start(&self, slot: usize) -> *mut u8 {
        assert!(slot < self.slots);
        self.mapping.start.wrapping_add(slot * self.stride)
    }
}

struct Mapping {
    start: *mut u8,
    len: usize,
    owner: Owner,
}

// SAFETY: it owns its memory, as a `Box` does.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(len: usize) -> rustix::io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks a free address.
        let start = unsafe { mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE) }?;
        let mapping = Self { start: start.cast(), len, owner: Owner::this_process() };
        // Otherwise a fork would copy the pages or, on an old kernel, part us from the adapter's.
        // SAFETY: the range is ours.
        unsafe { madvise(start, len, Advice::LinuxDontFork) }.map(|()| mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // In a child, something else may have been mapped here since.
        if self.owner.is_this_process() {
            // SAFETY: the range is ours, and nothing borrows it.
            let _ = unsafe { munmap(self.start.cast(), self.len) };
        }
    }
}
