//! Copies for the two cases that `memcpy` is not tuned for: a few words, and long runs that another
//! core has just used. The latter wait for cache misses, so what counts is how many are under way.

use std::ptr;

/// Shorter copies are not worth the set-up, nor the fence that streaming needs.
pub const BULK: usize = 1536;

#[cfg_attr(any(not(target_arch = "x86_64"), miri), allow(dead_code))]
const LINE: usize = 64;

/// The lines by which [`read`] runs ahead in each half. Its caller asks for the first ones.
pub const READ_AHEAD: usize = 6;

/// Whether [`stream`] goes past the caches on this CPU.
#[inline]
pub fn can_stream() -> bool {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    return std::arch::is_x86_feature_detected!("avx");
    #[cfg(any(not(target_arch = "x86_64"), miri))]
    false
}

/// From this length on, [`string`] makes up for its slow start.
pub const LONG_STRING: usize = 16 << 10;

/// Whether [`string`] beats the other copies here. It does on AMD's Zen 5, which then writes whole
/// lines without fetching them, and not on Zen 3. No feature flag tells them apart.
#[inline]
pub fn has_fast_strings() -> bool {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    return *x86::IS_ZEN_5_OR_LATER;
    #[cfg(any(not(target_arch = "x86_64"), miri))]
    false
}

/// [`ptr::copy`], without a call for the few words that most messages are.
///
/// # Safety
/// As for [`ptr::copy`].
#[inline(always)]
pub unsafe fn short(from: *const u8, to: *mut u8, len: usize) {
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

/// Copies as much of `from` as fits to the start of `to`, as [`short`] does.
#[inline(always)]
pub fn slice(from: &[u8], to: &mut [u8]) {
    // SAFETY: the length fits both.
    unsafe { short(from.as_ptr(), to.as_mut_ptr(), from.len().min(to.len())) };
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

/// Defines a copy that runs its body on the whole lines of the destination, if the CPU has AVX.
macro_rules! copies {
    ($($(#[$doc:meta])* fn $name:ident($from:ident, $to:ident, $lines:ident) $body:block)*) => {$(
        $(#[$doc])*
        ///
        /// # Safety
        /// `to` is writable for `bytes`, which it does not overlap.
        #[inline(never)]
        pub unsafe fn $name(to: *mut u8, bytes: &[u8]) {
            #[cfg(all(target_arch = "x86_64", not(miri)))]
            if can_stream() {
                #[target_feature(enable = "avx")]
                unsafe fn whole_lines($from: *const u8, $to: *mut u8, $lines: usize) {
                    // SAFETY: both have that many lines, and `to` is aligned to one.
                    unsafe { $body };
                    // Or the application's SSE code would run slowly on some CPUs.
                    std::arch::x86_64::_mm256_zeroupper();
                }
                let (start, rest) = bytes.split_at(to.align_offset(LINE).min(bytes.len()));
                let (lines, end) = rest.as_chunks::<LINE>();
                // SAFETY: the caller's promise, the three parts make up `bytes`, and there is AVX.
                return unsafe {
                    if bytes.len() != size_of_val(lines) {
                        plain(to, start);
                        plain(to.add(bytes.len() - end.len()), end);
                    }
                    whole_lines(rest.as_ptr(), to.add(start.len()), lines.len());
                };
            }
            // SAFETY: the caller's promise.
            unsafe { plain(to, bytes) }
        }
    )*};
}

copies! {
    /// Writes lines that another core may have read, asking for each well ahead of the copy.
    fn write(from, to, lines) {
        const AHEAD: usize = 8;
        for line in 0..AHEAD.min(lines / 2) {
            prefetch_for_write(to.add(line * LINE));
            prefetch_for_write(to.add((lines / 2 + line) * LINE));
        }
        x86::in_halves(from, to, lines, AHEAD, |line| prefetch_for_write(to.add(line * LINE)));
    }

    /// Writes lines that are in this core's cache.
    fn rewrite(from, to, lines) {
        (0..lines).for_each(|line| x86::copy_line(from, to, line));
    }

    /// Writes past the caches, except to lines that `bytes` cover only in part. Nothing may
    /// publish or touch them before [`store_fence`].
    fn stream(from, to, lines) {
        (0..lines).for_each(|line| x86::stream_line(from, to, line));
    }

    /// Reads or writes with the CPU's string move.
    fn string(from, to, lines) {
        x86::move_string(from, to, lines * LINE);
    }

    /// Reads lines that another core or an adapter has written.
    fn read(from, to, lines) {
        // In a long stream, hints only get in the way of the CPU's own fetching.
        let ahead = if lines * LINE > LONG_STRING + 2 * LINE { lines } else { READ_AHEAD };
        x86::in_halves(from, to, lines, ahead, |line| prefetch(from.add(line * LINE)));
    }
}

/// A hint that the line of `byte` is read soon.
#[inline(always)]
pub fn prefetch(byte: *const u8) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch changes nothing and cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(byte.cast());
    }
    let _ = byte;
}

/// A hint that it is written soon.
#[inline(always)]
pub fn prefetch_for_write(byte: *const u8) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: as in `prefetch`. Old CPUs take it for a no-op.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) byte, options(nostack, preserves_flags, readonly));
    }
    let _ = byte;
}

/// Orders what this thread has streamed before its later stores.
#[inline(always)]
pub fn store_fence() {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: every x86-64 CPU has it.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// An ordinary copy.
///
/// # Safety
/// As for the copies above.
#[inline(always)]
pub unsafe fn plain(to: *mut u8, bytes: &[u8]) {
    // SAFETY: the caller's promise.
    unsafe { short(bytes.as_ptr(), to, bytes.len()) };
}

/// Assembly, since the compiler turns a loop of plain moves back into `memcpy`.
#[cfg(all(target_arch = "x86_64", not(miri)))]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::__cpuid;
    use std::sync::LazyLock;

    pub static IS_ZEN_5_OR_LATER: LazyLock<bool> = LazyLock::new(|| {
        let (vendor, signature) = (__cpuid(0).ebx, __cpuid(1).eax);
        let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
        vendor.to_le_bytes() == *b"Auth" && family >= 0x1a
    });

    /// Safety: both pointers are good for `len` bytes.
    #[inline]
    pub unsafe fn move_string(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise, and the direction flag is clear in Rust code.
        unsafe {
            asm!(
                "rep movsb",
                inout("rsi") from => _,
                inout("rdi") to => _,
                inout("rcx") len => _,
                options(nostack, preserves_flags),
            );
        }
    }

    /// Copies two halves at once, since the CPU fetches ahead in each, and gives a `hint` for the
    /// lines that are `ahead` in both. Safety: as for `copy_line`, for all the lines.
    #[inline]
    #[target_feature(enable = "avx")]
    pub unsafe fn in_halves(
        from: *const u8,
        to: *mut u8,
        lines: usize,
        ahead: usize,
        hint: impl Fn(usize),
    ) {
        let (half, hinted) = (lines / 2, (lines / 2).saturating_sub(ahead));
        // SAFETY: the caller's promise.
        unsafe {
            for line in 0..hinted {
                hint(line + ahead);
                hint(half + line + ahead);
                copy_line(from, to, line);
                copy_line(from, to, half + line);
            }
            for line in hinted..half {
                copy_line(from, to, line);
                copy_line(from, to, half + line);
            }
            (2 * half..lines).for_each(|line| copy_line(from, to, line));
        }
    }

    macro_rules! line_moves {
        ($($name:ident = $store:literal;)*) => {$(
            /// Safety: both pointers are good for line number `line`, and `to` is aligned.
            #[inline]
            #[target_feature(enable = "avx")]
            pub unsafe fn $name(from: *const u8, to: *mut u8, line: usize) {
                // SAFETY: the caller's promise.
                unsafe {
                    asm!(
                        "vmovdqu {low}, [{from} + {at}]",
                        "vmovdqu {high}, [{from} + {at} + 32]",
                        concat!($store, " [{to} + {at}], {low}"),
                        concat!($store, " [{to} + {at} + 32], {high}"),
                        from = in(reg) from,
                        to = in(reg) to,
                        at = in(reg) line * super::LINE,
                        low = out(ymm_reg) _,
                        high = out(ymm_reg) _,
                        options(nostack, preserves_flags),
                    );
                }
            }
        )*};
    }
    line_moves! {
        copy_line = "vmovdqa";
        stream_line = "vmovntdq";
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
                unsafe { short(start.add(from), start.add(to), len) };
                assert_eq!(bytes, expected, "{len} bytes from {from} to {to}");
            }
        }
    }

    #[test]
    #[cfg_attr(miri, ignore = "Miri runs no assembly")]
    fn each_copy_moves_the_bytes_and_no_others_at_any_alignment() {
        let source: Vec<u8> = (0..20_000).map(|n| (n % 251) as u8).collect();
        let mut memory = vec![0; 20_200];
        for copy in [write, rewrite, stream, string, read] {
            for (from, to) in (0..2 * LINE).map(|n| (n % 37, n)) {
                for len in [0, 1, 63, 64, 65, 128, 192, 1536, 1599, 2048, 2111, 19_001] {
                    let bytes = &source[from..from + len];
                    memory.fill(0xff);
                    // SAFETY: `memory` is longer than any offset and length together.
                    unsafe { copy(memory[to..].as_mut_ptr(), bytes) };
                    store_fence();
                    assert_eq!(&memory[to..to + len], bytes);
                    assert!(memory[..to].iter().chain(&memory[to + len..]).all(|&b| b == 0xff));
                }
            }
        }
    }
}
