//! Long copies into or out of memory that another core has just used.
//!
//! Such a copy waits for cache misses, so what counts is how many it has under way. `memcpy` is
//! tuned for other work.

/// Shorter copies are not worth the set-up, nor the fence that streaming needs.
pub const BULK: usize = 1536;

const LINE: usize = 64;

/// The lines by which [`read`] runs ahead in each half. Its caller asks for the first ones.
pub const READ_AHEAD: usize = 6;

/// Whether [`stream`] goes past the caches on this CPU.
#[inline]
pub fn can_stream() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::is_x86_feature_detected!("avx");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// From this length on, [`string`] makes up for its slow start.
pub const LONG_STRING: usize = 16 << 10;

/// Whether [`string`] beats the other copies here. It does on AMD's Zen 5, which then writes whole
/// lines without fetching them, and not on Zen 3. No feature flag tells them apart.
#[inline]
pub fn has_fast_strings() -> bool {
    #[cfg(target_arch = "x86_64")]
    return *x86::IS_ZEN_5_OR_LATER;
    #[cfg(not(target_arch = "x86_64"))]
    false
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
            #[cfg(target_arch = "x86_64")]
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
    /// Writes lines that another core may have read, asking for each well before its turn.
    fn write(from, to, lines) {
        const AHEAD: usize = 8;
        for line in 0..AHEAD.min(lines / 2) {
            claim(to.add(line * LINE));
            claim(to.add((lines / 2 + line) * LINE));
        }
        x86::in_halves(from, to, lines, AHEAD, |line| claim(to.add(line * LINE)));
    }

    /// Writes lines that are in this core's cache.
    fn rewrite(from, to, lines) {
        (0..lines).for_each(|line| x86::copy_line(from, to, line));
    }

    /// Writes past the caches, except to lines that `bytes` cover only in part. Nothing may
    /// publish or touch them before [`settle`].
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
        let ahead = if lines * LINE > crate::MAX_FRAME { lines } else { READ_AHEAD };
        x86::in_halves(from, to, lines, ahead, |line| fetch(from.add(line * LINE)));
    }
}

/// A hint that the line of `byte` is read soon.
#[inline(always)]
pub fn fetch(byte: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing and cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(byte.cast());
    }
    let _ = byte;
}

/// A hint that it is written soon.
#[inline(always)]
pub fn claim(byte: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as in `fetch`. Old CPUs take it for a no-op.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) byte, options(nostack, preserves_flags, readonly));
    }
    let _ = byte;
}

/// Orders what this thread has streamed before its later stores.
#[inline(always)]
pub fn settle() {
    #[cfg(target_arch = "x86_64")]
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
    unsafe { crate::copy(bytes.as_ptr(), to, bytes.len()) };
}

/// Assembly, since the compiler turns a loop of plain moves back into `memcpy`.
#[cfg(target_arch = "x86_64")]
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
                    settle();
                    assert_eq!(&memory[to..to + len], bytes);
                    assert!(memory[..to].iter().chain(&memory[to + len..]).all(|&b| b == 0xff));
                }
            }
        }
    }
}
