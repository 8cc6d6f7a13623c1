//! Writing one element so that an application which watches it never sees half of the change.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use platform::Shared;
use zerocopy::FromBytes;

#[cfg(target_arch = "aarch64")]
type Vector = std::arch::aarch64::uint8x16_t;
#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;
#[cfg(not(any(target_arch = "aarch64", target_arch = "x86_64")))]
type Vector = u128;

/// Writes `value` over `place`: with one store if it is naturally aligned and at most 16 bytes.
#[inline(always)]
pub fn store(place: Shared, value: &[u8]) {
    fn word<T: FromBytes>(bytes: &[u8]) -> T {
        T::read_from_bytes(bytes).expect("the caller matched on the length")
    }
    let whole = place.len() == value.len() && place.address().is_multiple_of(value.len());
    let at = std::ptr::with_exposed_provenance_mut::<u8>(place.address());
    // SAFETY: shared memory is valid for the parts that are accessed, and `whole`
    // proves that it has the size and alignment of the store. Relaxed: the completion or
    // acknowledgement that follows is what publishes the value.
    unsafe {
        match value.len() {
            1 if whole => AtomicU8::from_ptr(at).store(word(value), Relaxed),
            2 if whole => AtomicU16::from_ptr(at.cast()).store(word(value), Relaxed),
            4 if whole => AtomicU32::from_ptr(at.cast()).store(word(value), Relaxed),
            8 if whole => AtomicU64::from_ptr(at.cast()).store(word(value), Relaxed),
            16 if whole => {
                at.cast::<Vector>()
                    .write_volatile(value.as_ptr().cast::<Vector>().read_unaligned());
            }
            _ => _ = place.destination().fill(value),
        }
    }
}
