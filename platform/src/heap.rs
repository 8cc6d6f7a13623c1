//! Running out of heap without aborting.
//!
//! Rust aborts when an ordinary allocation fails. So whatever grows with traffic grows through
//! `try_reserve`, before any state has changed, and an operation reserves at its start all that
//! its end will need. Rare work that makes a few small allocations asks here first.

/// More than such work allocates, and less than the length from which `malloc` calls `mmap`.
const SMALL_WORK: usize = 96 << 10;

pub fn has_room() -> bool {
    has_room_for(0)
}

/// Whether there is room for `bytes` as well. Another thread may take it before the caller does.
pub fn has_room_for(bytes: usize) -> bool {
    let mut probe = Vec::<u8>::new();
    std::hint::black_box(&mut probe).try_reserve_exact(SMALL_WORK + bytes).is_ok()
}
