//! Choosing how to copy bulk data into a peer's segment.
//!
//! Where the CPU has fast string moves, those are best. Otherwise it depends on the two cores.
//! Between cores that share a cache, ordinary stores are best. Between cores that do not, each of
//! them first has to take its line back from the reader, and stores that go straight to memory are
//! two to three times as fast. The topology would not tell us which case holds, since ranks move
//! and virtual machines hide it. So a sender times both ways on a frame now and then.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::Instant;

use platform::copy;

use crate::ring::LINE;

/// Bulk frames between trials. A trial costs less than one frame written the wrong way.
const BETWEEN_TRIALS: u8 = 255;

/// One sender's way of writing to one peer.
pub struct CopyStrategy {
    has_fast_strings: bool,
    streams: bool,
    until_trial: u8,
    /// The last trial spoke for the other way.
    in_doubt: bool,
}

impl Default for CopyStrategy {
    fn default() -> Self {
        let has_fast_strings = copy::has_fast_strings();
        Self { has_fast_strings, streams: false, until_trial: 0, in_doubt: false }
    }
}

impl CopyStrategy {
    /// A trial waits for lines that are `theirs`: the peer was the last to use them.
    ///
    /// # Safety
    /// `to` is writable for `bytes`, and on to the end of the cache line that they end in.
    #[inline(never)]
    pub unsafe fn write(&mut self, to: *mut u8, bytes: &[u8], theirs: bool) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.has_fast_strings {
                copy::string(to, bytes);
            } else if self.until_trial == 0 && theirs {
                self.judge(trial(to, bytes));
            } else if self.streams {
                stream(to, bytes);
            } else {
                copy::write(to, bytes);
            }
        }
        self.until_trial = self.until_trial.saturating_sub(1);
    }

    /// An interrupt can spoil one trial, so it takes two in a row to change the way.
    fn judge(&mut self, streaming_won: bool) {
        self.in_doubt = streaming_won != self.streams && !self.in_doubt;
        if !self.in_doubt {
            self.streams = streaming_won;
        }
        self.until_trial = if self.in_doubt { 1 } else { BETWEEN_TRIALS };
    }
}

/// [`copy::stream`], with the last line filled up so that it goes the same way.
/// Safety: as for `CopyStrategy::write`.
unsafe fn stream(to: *mut u8, bytes: &[u8]) {
    // SAFETY: the caller's promise.
    unsafe {
        let over = ((to.addr() + bytes.len()) % LINE).min(bytes.len());
        let (lines, end) = bytes.split_at(bytes.len() - over);
        let mut last = [0; LINE];
        last[..over].copy_from_slice(end);
        copy::stream(to, lines);
        if over != 0 {
            copy::stream(to.add(lines.len()), &last);
        }
        copy::store_fence();
    }
}

/// Writes one half each way. True if streaming the whole would have been faster.
/// Safety: as for `CopyStrategy::write`.
unsafe fn trial(to: *mut u8, bytes: &[u8]) -> bool {
    if !copy::can_stream() {
        // SAFETY: the caller's promise.
        unsafe { copy::plain(to, bytes) };
        return false;
    }
    let timed = |range: Range<usize>, write: unsafe fn(*mut u8, &[u8])| {
        let start = Instant::now();
        // SAFETY: the caller's promise, and ranges go in order, so none spoils an earlier one.
        unsafe { write(to.add(range.start), &bytes[range]) };
        fence(SeqCst);
        start.elapsed()
    };
    let middle = to.align_offset(LINE) + bytes.len() / 2 / LINE * LINE;
    // Earlier stores must not be charged to the first half.
    timed(0..0, copy::plain);
    let cached = timed(0..middle, copy::plain);
    let fence = timed(middle..middle + LINE, stream);
    let streamed = timed(middle + LINE..bytes.len(), stream).saturating_sub(fence);
    // The fence is paid once, and the reader pays for streamed bytes again, from memory.
    fence + 4 * streamed < 2 * cached
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_spoilt_trial_does_not_change_the_way() {
        let mut strategy = CopyStrategy::default();
        let ways = [true, false, true, true, false, true]
            .map(|won| (strategy.judge(won), strategy.streams).1);
        assert_eq!(ways, [false, false, false, true, true, true]);
    }

    #[test]
    fn each_way_writes_the_bytes_and_stays_within_their_last_line() {
        let bytes: Vec<u8> = (0..3000).map(|n| (n % 251) as u8).collect();
        for (offset, len) in [(0, 2048), (8, 2999), (63, 1537), (24, 2024)] {
            for (has_fast_strings, streams, until_trial) in
                [(false, false, 0), (false, false, 1), (false, true, 1), (true, false, 1)]
            {
                let mut memory = vec![0xee_u8; 4096];
                let start = memory.as_ptr().align_offset(64) + 64 + offset;
                let to = memory[start..].as_mut_ptr();
                // SAFETY: `memory` goes on for far more than the bytes and a line.
                unsafe {
                    CopyStrategy { has_fast_strings, streams, until_trial, in_doubt: false }.write(
                        to,
                        &bytes[..len],
                        true,
                    )
                };
                assert_eq!(memory[start..start + len], bytes[..len]);
                let end = start - offset + (offset + len).next_multiple_of(64);
                assert!(memory[..start].iter().chain(&memory[end..]).all(|&byte| byte == 0xee));
            }
        }
    }
}
