//! Choosing the bounce buffer for a long frame, and the place in it.
//!
//! A copy between cores spends its time on moving cache lines. In a queue each line moves twice:
//! to the reader, and back for the next write. A buffer that a context has just read is in its
//! cache already, so an answer that is written there moves each line once.

use platform::copy::LONG_STRING;
use transport::MAX_FRAME;

use super::{BUFFERS, BounceBuffer, Claimed, CopyStrategy, Descriptor, Ends};
use crate::ring::LINE;
use crate::segment::{LONG_CHUNK, LONG_FRAME, Segment};

/// One end's choice of buffers.
///
/// The frames of a stream lie end to end in neighbouring buffers. Its reader fetches ahead on its
/// own, but takes as long to get going after a jump as it does to copy 16 KiB.
#[derive(Default)]
pub struct BufferPool {
    /// A bit for each place that we have read and not written since.
    cached: u16,
    /// The place that we read last.
    latest: u8,
    /// Other buffers are taken in rotation: the longer a lap, the fewer lines a sender has to take
    /// back from the reader's own cache.
    next: u8,
    /// The last search found no free buffer.
    found_none: bool,
    /// Our last frame filled its buffer to the end, and nothing has come back.
    is_in_stream: bool,
    /// The rotation stands where the peer's last stream began, so that our answer finds it cached.
    is_rewound: bool,
    strategy: CopyStrategy,
}

impl BufferPool {
    /// Puts a frame in a free buffer. Ours are used only if the peer has `attached` our segment, or
    /// the frame would be lost with us.
    #[inline(always)]
    pub fn load(
        &mut self,
        ends: Ends,
        attached: bool,
        head: &[u8],
        body: &[u8],
    ) -> Option<Descriptor> {
        let len = head.len() + body.len();
        let is_stream = self.is_in_stream || len >= LONG_STRING;
        while !is_stream && let Some(place) = self.take_cached() {
            if let Some(claimed) = ends.claim(place) {
                return Some(claimed.fill(0, head, body, None));
            }
        }
        let places = if attached { 2 * BUFFERS } else { BUFFERS };
        // Each look is a cache miss, so a frame that the inbox takes well does not search twice.
        let waits = len > MAX_FRAME;
        let looks = if self.found_none && !waits { 1 } else { places };
        let claimed = self.rotate(ends, places, looks, waits);
        self.found_none = claimed.is_none() && !waits;
        let claimed = claimed?;
        let theirs = self.cached & 1 << claimed.place == 0;
        self.cached &= !(1 << claimed.place);
        let skip = if is_stream { self.extend_stream(len) } else { 0 };
        Some(claimed.fill(skip, head, body, Some((&mut self.strategy, theirs))))
    }

    /// The latest first, since it may still be in the first-level cache.
    #[inline(always)]
    fn take_cached(&mut self) -> Option<u8> {
        let is_latest = self.cached & 1 << self.latest != 0;
        let place = if is_latest { self.latest } else { self.cached.checked_ilog2()? as u8 };
        self.cached ^= 1 << place;
        Some(place)
    }

    /// How far into its buffer the next frame goes. A stream's first one ends where its buffer
    /// does.
    #[inline(always)]
    fn extend_stream(&mut self, len: usize) -> usize {
        let skip = if self.is_in_stream { 0 } else { (LONG_FRAME - len) / LINE * LINE };
        (self.is_in_stream, self.is_rewound) = (skip + len >= LONG_CHUNK, false);
        skip
    }

    /// Claims the next free one of `places`. If `waits`, it waits for a buffer that this pair is
    /// using, since a look at the others would hold up their reader.
    #[inline(always)]
    fn rotate<'a>(
        &mut self,
        ends: Ends<'a>,
        places: u8,
        looks: u8,
        waits: bool,
    ) -> Option<Claimed<'a>> {
        for _ in 0..looks {
            let place = if self.next < places { self.next } else { 0 };
            if waits && ends.uses(place) {
                return None;
            }
            self.next = if place + 1 < places { place + 1 } else { 0 };
            if let Some(claimed) = ends.claim(place) {
                ends.prepare(self.next);
                return Some(claimed);
            }
        }
        None
    }

    /// The buffer of a descriptor from the peer, if there is such a one. `theirs` is the peer's
    /// segment, if we have attached it.
    #[inline(always)]
    pub fn find<'a>(
        &mut self,
        ours: &'a Segment,
        theirs: Option<&'a Segment>,
        descriptor: Descriptor,
    ) -> Option<BounceBuffer<'a>> {
        let (buffer, place) = match descriptor.place.checked_sub(BUFFERS) {
            None => (ours.buffer(descriptor.place), descriptor.place + BUFFERS),
            Some(index @ ..BUFFERS) => (theirs?.buffer(index), index),
            Some(_) => return None,
        };
        (self.cached, self.latest, self.is_in_stream) = (self.cached | 1 << place, place, false);
        if usize::from(descriptor.len) >= LONG_STRING
            && !std::mem::replace(&mut self.is_rewound, true)
        {
            self.next = place;
        }
        Some(buffer)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use transport::Identity;

    use super::*;

    /// Sends frames with bodies of these lengths, reads them, and returns where each one lay.
    fn lay(
        from: &mut BufferPool,
        to: &mut BufferPool,
        ends: Ends,
        lens: &[usize],
    ) -> Vec<Range<usize>> {
        let body = [7; LONG_FRAME];
        let load = |&len: &usize| from.load(ends, true, b"head", &body[..len]).unwrap();
        let descriptors: Vec<_> = lens.iter().map(load).collect();
        let read = |(descriptor, &len): (Descriptor, &usize)| {
            let buffer = to.find(ends.them.1, Some(ends.us.1), descriptor).unwrap();
            let frame = buffer.frame(descriptor);
            assert_eq!(frame, [b"head", &body[..len]].concat());
            buffer.lock().release();
            frame.as_ptr().addr()..frame.as_ptr().addr() + frame.len()
        };
        descriptors.into_iter().zip(lens).map(read).collect()
    }

    /// The same, but returns the address of each one's buffer.
    fn carry(from: &mut BufferPool, to: &mut BufferPool, ends: Ends, lens: &[usize]) -> Vec<usize> {
        let buffers =
            [ends.us.1, ends.them.1].map(|of| (0..BUFFERS).map(|index| of.buffer(index).address()));
        let buffer_of = |frame: Range<usize>| {
            buffers
                .clone()
                .into_iter()
                .flatten()
                .filter(|&start| start <= frame.start)
                .max()
                .unwrap()
        };
        lay(from, to, ends, lens).into_iter().map(buffer_of).collect()
    }

    fn pools() -> [BufferPool; 2] {
        Default::default()
    }

    fn with_ends(test: impl FnOnce(Ends, Ends)) {
        let [a, b] = [(); 2].map(|()| Identity::fresh());
        let [of_a, of_b] = [a, b].map(|who| Segment::create(who).unwrap());
        let (us, them) = ((a, &*of_a), (b, &*of_b));
        test(Ends { us, them }, Ends { us: them, them: us });
    }

    #[test]
    fn an_answer_takes_the_buffers_just_read_and_the_latest_first() {
        with_ends(|there, back| {
            let ([mut a, mut b], lens) = (pools(), [8 << 10, 2 << 10]);
            let [first, last] = carry(&mut a, &mut b, there, &lens)[..] else {
                panic!("there were two frames")
            };
            for _ in 0..3 {
                assert_eq!(carry(&mut b, &mut a, back, &lens), [last, first]);
                assert_eq!(carry(&mut a, &mut b, there, &lens), [first, last]);
            }
        });
    }

    #[test]
    fn a_one_way_stream_goes_round_the_buffers_of_both_segments() {
        with_ends(|there, _| {
            let [mut a, mut b] = pools();
            for len in [1200, 4096, 11_000, 16 << 10] {
                let send = |_| carry(&mut a, &mut b, there, &[len])[0];
                let mut buffers: Vec<_> = (0..1000).map(send).collect();
                assert_eq!(buffers[..16], buffers[16..32]);
                buffers.sort_unstable();
                buffers.dedup();
                assert_eq!(buffers.len(), 16);
                // Wherever in the buffers that left off, the longest frame still fits.
                carry(&mut a, &mut b, there, &[LONG_FRAME - 4; 8]);
            }
        });
    }

    #[test]
    fn once_the_buffers_are_full_each_frame_looks_at_one_until_it_finds_a_free_one() {
        with_ends(|there, _| {
            let [mut a, mut b] = pools();
            let mut load = || a.load(there, true, b"head", &[7; 4096]);
            let descriptors: Vec<_> = std::iter::from_fn(&mut load).collect();
            assert_eq!(descriptors.len(), 16);
            for index in [3, 9] {
                b.find(there.them.1, Some(there.us.1), descriptors[index])
                    .unwrap()
                    .lock()
                    .release();
            }
            let places = [(); 5].map(|()| load().map(|descriptor| descriptor.place));
            assert_eq!(places, [None, None, None, Some(3), Some(9)]);
        });
    }

    #[test]
    fn a_stream_lies_end_to_end_and_its_answer_in_the_same_lines() {
        with_ends(|there, back| {
            let [mut a, mut b] = pools();
            for last in [1200, 5000, 16 << 10, 32 << 10] {
                let lens = [16 << 10, 32 << 10, 32 << 10, last];
                let frames = lay(&mut a, &mut b, there, &lens);
                for pair in frames.windows(2) {
                    assert!(
                        (pair[0].end..pair[0].end + 6 * LINE).contains(&pair[1].start),
                        "{pair:?}"
                    );
                }
                assert_eq!(lay(&mut b, &mut a, back, &lens), frames);
            }
        });
    }

    #[test]
    fn a_sender_waits_for_its_own_buffers_only_with_a_frame_that_needs_a_buffer() {
        with_ends(|there, back| {
            let ([mut a, mut b], body) = (pools(), [7; LONG_CHUNK]);
            // It lies where the rotation of `a` begins.
            b.next = BUFFERS;
            let unread = b.load(back, true, b"head", &body).unwrap();
            assert!(a.load(there, true, b"head", &body).is_none());
            assert!(a.load(there, true, b"head", &body[..16 << 10]).is_some());
            a.find(there.us.1, Some(there.them.1), unread).unwrap().lock().release();
            assert!(a.load(there, true, b"head", &body).is_some());
        });
    }
}
