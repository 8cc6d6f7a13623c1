//! Running out of heap without aborting.
//!
//! Rust aborts when an ordinary allocation fails. So the process keeps a reserve, never touched,
//! that [`Reserving`] frees at the first failure. That lets the work in hand finish, and
//! [`shortages`] tells everybody to begin no more until [`replenish`] succeeds. Allocations that
//! may be larger than the reserve go through [`attempt`] instead.

use std::alloc::{GlobalAlloc, Layout};
use std::collections::TryReserveError;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

/// Address space, not resident memory. It covers all that one poll can bring.
pub const RESERVE: usize = 8 << 20;
const LAYOUT: Layout = Layout::new::<[u8; RESERVE]>();

static BLOCK: AtomicPtr<u8> = AtomicPtr::new(null_mut());
static SHORTAGES: AtomicU32 = AtomicU32::new(1);
/// The thread that last began an allocation that may fail. A thread-local will not do: in a loaded
/// library its first use allocates. A thread that loses its place here only spends the reserve.
static UNAIDED: AtomicUsize = AtomicUsize::new(0);

/// Changes whenever memory runs short. It starts at 1.
#[inline(always)]
pub fn shortages() -> u32 {
    SHORTAGES.load(Relaxed)
}

pub fn note_shortage() {
    SHORTAGES.fetch_add(1, Relaxed);
}

/// Whether the reserve is in place, after allocating it if need be.
pub fn replenish() -> bool {
    if !BLOCK.load(Relaxed).is_null() {
        return true;
    }
    // SAFETY: the size is not zero.
    let block = unaided(|| unsafe { std::alloc::alloc(LAYOUT) });
    if !block.is_null() && BLOCK.compare_exchange(null_mut(), block, AcqRel, Relaxed).is_err() {
        // SAFETY: another thread won, so nobody else has seen the block.
        unsafe { std::alloc::dealloc(block, LAYOUT) };
    }
    !block.is_null()
}

/// Whether `grow` succeeded, which it may not do at the reserve's expense.
pub fn attempt(grow: impl FnOnce() -> Result<(), TryReserveError>) -> bool {
    replenish() && unaided(grow).is_ok()
}

fn this_thread() -> usize {
    // SAFETY: this has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

fn unaided<R>(allocate: impl FnOnce() -> R) -> R {
    UNAIDED.store(this_thread(), Relaxed);
    let result = allocate();
    _ = UNAIDED.compare_exchange(this_thread(), 0, Relaxed, Relaxed);
    result
}

/// An allocator that answers a failure by freeing the reserve and trying again.
pub struct Reserving<A>(A);

impl<A: GlobalAlloc> Reserving<A> {
    /// # Safety
    /// The result must be the global allocator, since that is where the reserve comes from.
    pub const unsafe fn new(inner: A) -> Self {
        Self(inner)
    }

    #[inline(always)]
    fn insist(&self, allocate: impl Fn() -> *mut u8) -> *mut u8 {
        let block = allocate();
        if block.is_null() && self.spend_reserve() { allocate() } else { block }
    }

    #[cold]
    fn spend_reserve(&self) -> bool {
        if UNAIDED.load(Relaxed) == this_thread() {
            return false;
        }
        let block = BLOCK.swap(null_mut(), AcqRel);
        if !block.is_null() {
            // SAFETY: `replenish` had it from this allocator, and the swap made it ours alone.
            unsafe { self.0.dealloc(block, LAYOUT) };
        }
        note_shortage();
        true
    }
}

// SAFETY: each call goes unchanged to `A`, and is repeated only if it failed and so did nothing.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Reserving<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        self.insist(|| unsafe { self.0.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        self.insist(|| unsafe { self.0.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        self.insist(|| unsafe { self.0.realloc(block, layout, size) })
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { self.0.dealloc(block, layout) }
    }
}
