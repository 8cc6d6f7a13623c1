//! Working memory of our own that can be lent as a [`Buffer`].
//!
//! A `Buffer` has no lifetime, so a copy of one may outlive its [`Scratch`]. To keep that harmless
//! no block is ever freed: it waits for the next user, and a large one gives its pages back.

use std::alloc::{Layout, alloc_zeroed};
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::Buffer;
use crate::fork::PerProcess;

const SMALLEST: usize = 256;
/// Blocks of this size and up keep only their addresses while they wait.
const LARGE: usize = 4 << 20;
/// A multiple of every page size.
const LARGE_ALIGNMENT: usize = 64 << 10;

type Spare = BTreeMap<usize, Vec<Buffer>>;

/// The waiting blocks, by size.
fn spare() -> MutexGuard<'static, Spare> {
    static SPARE: PerProcess<Mutex<Spare>> = PerProcess::new();
    SPARE.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// Bytes with no particular values, which are the holder's alone until it drops them.
#[derive(Debug)]
pub struct Scratch {
    block: Buffer,
    len: usize,
}

impl Scratch {
    /// `None` if there is no memory.
    pub fn new(len: usize) -> Option<Self> {
        if len == 0 {
            return Some(Self { block: Buffer::EMPTY, len });
        }
        let size = len.max(SMALLEST).checked_next_power_of_two()?;
        let reused = spare().get_mut(&size).and_then(Vec::pop);
        Some(Self { block: reused.or_else(|| allocate(size))?, len })
    }

    pub fn buffer(&self) -> Buffer {
        self.block.part(0, self.len)
    }
}

fn allocate(size: usize) -> Option<Buffer> {
    // With a small alignment the allocator maps a large block without touching it.
    let slack = if size < LARGE { 0 } else { LARGE_ALIGNMENT };
    let layout = Layout::array::<u8>(size + slack).ok()?;
    // SAFETY: the size is not zero, and the bytes stay valid for ever because nothing frees them.
    let all = unsafe { Buffer::new(alloc_zeroed(layout), layout.size()) };
    let skipped = all.address().wrapping_neg() % slack.max(1);
    (!all.is_empty()).then(|| all.part(skipped, size))
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.block.is_empty() {
            return;
        }
        if self.block.len() >= LARGE {
            // SAFETY: these are whole pages of our block. They stay mapped, and read as zeros.
            unsafe {
                libc::madvise(self.block.as_ptr().cast(), self.block.len(), libc::MADV_DONTNEED)
            };
        }
        spare().entry(self.block.len()).or_default().push(self.block);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_lent_to_one_holder_at_a_time() {
        let (first, second) = (Scratch::new(1000).unwrap(), Scratch::new(1000).unwrap());
        let address = first.buffer().address();
        assert_eq!(first.buffer().len(), 1000);
        assert!(address.abs_diff(second.buffer().address()) >= 1000);
        drop(first);
        assert_eq!(Scratch::new(600).unwrap().buffer().address(), address);
    }

    #[test]
    fn a_large_block_gives_up_its_pages_and_stays_readable() {
        let scratch = Scratch::new(LARGE).unwrap();
        let stale = scratch.buffer().part(LARGE - 1, 1);
        stale.fill(&[7]);
        drop(scratch);
        assert_eq!(stale.bytes(), [0]);
    }

    #[test]
    fn an_impossible_length_is_refused() {
        assert!(Scratch::new(usize::MAX).is_none() && Scratch::new(1 << 62).is_none());
    }
}
