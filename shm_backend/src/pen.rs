//! Choosing how to copy bulk data into a peer's segment.
//!
//! Between cores that share a cache, ordinary stores are best. Between cores that do not, each of
//! them first has to take its line back from the reader, and stores that go straight to memory are
//! two to three times as fast. The topology would not tell us which case holds, since ranks move
//! and virtual machines hide it. So a sender times both ways on a frame now and then.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::Instant;

use transport::bulk;

use crate::ring::LINE;

/// Bulk frames between trials. A trial costs less than one frame written the wrong way.
const BETWEEN_TRIALS: u8 = 255;

/// One sender's way of writing to one peer.
#[derive(Default)]
pub struct Pen {
    streams: bool,
    until_trial: u8,
    /// The last trial spoke for the other way.
    in_doubt: bool,
}

impl Pen {
    #[inline]
    pub fn streams(&self) -> bool {
        self.streams
    }

    /// Whether a frame of a long stream may do without the pen. Between cores that share no cache,
    /// streaming beats even lines that are ours already, once both cores copy all the time.
    #[inline]
    pub fn may_rest(&mut self) -> bool {
        let may = !self.streams && self.until_trial != 0;
        self.until_trial -= u8::from(may);
        may
    }

    /// A trial waits for lines that are `theirs`: the peer was the last to use them.
    ///
    /// # Safety
    /// `to` is writable for `bytes`, and on to the end of the cache line that they end in.
    #[inline(never)]
    pub unsafe fn write(&mut self, to: *mut u8, bytes: &[u8], theirs: bool) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.until_trial == 0 && theirs {
                self.judge(trial(to, bytes));
            } else if self.streams {
                stream(to, bytes);
            } else {
                bulk::write(to, bytes);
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

/// [`bulk::stream`], with the last line filled up so that it goes the same way.
/// Safety: as for `Pen::write`.
unsafe fn stream(to: *mut u8, bytes: &[u8]) {
    // SAFETY: the caller's promise.
    unsafe {
        let over = ((to.addr() + bytes.len()) % LINE).min(bytes.len());
        let (lines, end) = bytes.split_at(bytes.len() - over);
        let mut last = [0; LINE];
        last[..over].copy_from_slice(end);
        bulk::stream(to, lines);
        if over != 0 {
            bulk::stream(to.add(lines.len()), &last);
        }
        bulk::settle();
    }
}

/// Writes one half each way. True if streaming the whole would have been faster.
/// Safety: as for `Pen::write`.
unsafe fn trial(to: *mut u8, bytes: &[u8]) -> bool {
    if !bulk::can_stream() {
        // SAFETY: the caller's promise.
        unsafe { bulk::plain(to, bytes) };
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
    timed(0..0, bulk::plain);
    let cached = timed(0..middle, bulk::plain);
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
        let mut pen = Pen::default();
        let ways =
            [true, false, true, true, false, true].map(|won| (pen.judge(won), pen.streams).1);
        assert_eq!(ways, [false, false, false, true, true, true]);
    }

    #[test]
    fn a_pen_rests_only_until_its_next_trial_and_never_while_it_streams() {
        let rests = |streams| {
            let mut pen = Pen { streams, until_trial: 3, in_doubt: false };
            (0..9).filter(|_| pen.may_rest()).count()
        };
        assert_eq!([rests(false), rests(true)], [3, 0]);
    }

    #[test]
    fn each_way_writes_the_bytes_and_stays_within_their_last_line() {
        let bytes: Vec<u8> = (0..3000).map(|n| (n % 251) as u8).collect();
        for (offset, len) in [(0, 2048), (8, 2999), (63, 1537), (24, 2024)] {
            for (streams, until_trial) in [(false, 0), (false, 1), (true, 1)] {
                let mut memory = vec![0xee_u8; 4096];
                let start = memory.as_ptr().align_offset(64) + 64 + offset;
                let to = memory[start..].as_mut_ptr();
                // SAFETY: `memory` goes on for far more than the bytes and a line.
                unsafe {
                    Pen { streams, until_trial, in_doubt: false }.write(to, &bytes[..len], true)
                };
                assert_eq!(memory[start..start + len], bytes[..len]);
                let end = start - offset + (offset + len).next_multiple_of(64);
                assert!(memory[..start].iter().chain(&memory[end..]).all(|&byte| byte == 0xee));
            }
        }
    }
}
