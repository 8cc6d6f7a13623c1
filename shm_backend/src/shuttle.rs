//! Choosing the cell for a long frame, the place in it, and the way to write it.
//!
//! A copy between cores spends its time on moving cache lines. In a queue each line moves twice:
//! to the reader, and back for the next write. A cell that a context has just read is in its cache
//! already, so an answer that is written there moves each line once.

use transport::bulk::{self, BULK, LONG_STRING};
use transport::{MAX_FRAME, MAX_HEAD};

use crate::cells::{CELLS, Cell, Claimed, Ends, Ink, Ticket};
use crate::pen::Pen;
use crate::ring::LINE;
use crate::segment::{LONG_CHUNK, LONG_FRAME, Segment};

/// The cells that we have read and not written since.
#[derive(Default)]
struct Warm {
    /// A bit for each place, in one of four groups by the length that was read.
    bits: u64,
    /// The bit that was set last. Its cell may still be in the first-level cache.
    latest: u64,
}

impl Warm {
    const GROUP: u32 = 2 * CELLS as u32;
    /// Place 0 in every group.
    const ANY_LENGTH: u64 = u64::MAX / ((1 << Self::GROUP) - 1);

    /// The first bit for bodies of up to 4, 8, 16 or 32 KiB.
    #[inline(always)]
    fn group(len: usize) -> u32 {
        (len.saturating_sub(MAX_HEAD + 1) >> 11).clamp(1, 8).ilog2() * Self::GROUP
    }

    #[inline(always)]
    fn any(&self) -> bool {
        self.bits != 0
    }

    #[inline(always)]
    fn note(&mut self, place: u8, len: usize) {
        self.forget(place);
        self.latest = 1 << Self::group(len) << place;
        self.bits |= self.latest;
    }

    /// True if it was warm.
    #[inline(always)]
    fn forget(&mut self, place: u8) -> bool {
        let rest = self.bits & !(Self::ANY_LENGTH << place);
        std::mem::replace(&mut self.bits, rest) != rest
    }

    /// Forgets and returns the latest if it was read for about `len`, or else the shortest that is
    /// warm for all of `len`, or else the longest.
    #[inline(always)]
    fn take(&mut self, len: usize) -> Option<u8> {
        let enough = self.bits & u64::MAX << Self::group(len);
        let bit = match self.latest.trailing_zeros() {
            latest if enough & self.latest != 0 && latest < Self::group(len) + Self::GROUP => {
                latest
            }
            _ if enough != 0 => enough.trailing_zeros(),
            _ => self.bits.checked_ilog2()?,
        };
        self.bits ^= 1 << bit;
        Some((bit % Self::GROUP) as u8)
    }
}

const _: () = assert!(4 * Warm::GROUP == u64::BITS);

/// Lays the frames of a stream end to end, for a CPU with fast string moves. Its reader fetches
/// ahead on its own, but takes as long to get going after a jump as it does to copy 16 KiB.
#[derive(Default)]
struct Chain {
    /// Our last frame filled its cell to the end, and nothing has come back.
    is_open: bool,
    /// The rotation stands where the peer's last stream began, so that our answer finds it warm.
    is_rewound: bool,
}

impl Chain {
    #[inline(always)]
    fn takes(&self, len: usize) -> bool {
        self.is_open || len >= LONG_STRING
    }

    /// How far into its cell the next frame goes. A stream's first one ends where its cell does.
    #[inline(always)]
    fn extend(&mut self, len: usize) -> usize {
        let skip = if self.is_open { 0 } else { (LONG_FRAME - len) / LINE * LINE };
        *self = Self { is_open: skip + len >= LONG_CHUNK, is_rewound: false };
        skip
    }

    /// Notes a frame from the peer. True if the rotation should go back to its cell.
    #[inline(always)]
    fn rewinds(&mut self, len: usize) -> bool {
        self.is_open = false;
        len >= LONG_STRING && !std::mem::replace(&mut self.is_rewound, true)
    }
}

/// One end's choice of cells.
pub struct Shuttle {
    warm: Warm,
    /// Other cells are taken in rotation: the longer a lap, the fewer lines a sender has to take
    /// back from the reader's own cache.
    next: u8,
    /// For the same reason, each lap of frames that leave room goes further into the cells.
    skip: u16,
    /// The last search found no free cell.
    found_none: bool,
    pen: Pen,
    /// Takes the place of the pen where the CPU has fast string moves.
    chain: Option<Chain>,
}

impl Default for Shuttle {
    fn default() -> Self {
        Self::new(bulk::has_fast_strings())
    }
}

impl Shuttle {
    fn new(has_fast_strings: bool) -> Self {
        let (warm, pen) = Default::default();
        Self {
            warm,
            next: 0,
            skip: 0,
            found_none: false,
            pen,
            chain: has_fast_strings.then(Chain::default),
        }
    }

    /// Puts a frame in a free cell. Ours are used only if the peer has `attached` our segment, or
    /// the frame would be lost with us.
    #[inline(always)]
    pub fn load(&mut self, ends: Ends, attached: bool, head: &[u8], body: &[u8]) -> Option<Ticket> {
        let len = head.len() + body.len();
        let is_chained = self.chain.as_ref().is_some_and(|chain| chain.takes(len));
        let warm_is_best =
            !is_chained && (len <= MAX_FRAME || self.warm.any() && self.pen.may_rest());
        while warm_is_best && let Some(place) = self.warm.take(len) {
            if let Some(claimed) = ends.claim(place) {
                return Some(claimed.fill(0, head, body, Ink::Plain));
            }
        }
        // Streaming gains nothing from a long lap, and both ends may be at it.
        let apart = len > MAX_FRAME && self.pen.streams();
        let places = if attached && !apart { 2 * CELLS } else { CELLS };
        // Each look is a cache miss, so a frame that the inbox takes well does not search twice.
        let looks = if self.found_none && len <= MAX_FRAME { 1 } else { places };
        let patient = apart || is_chained && len > MAX_FRAME;
        let claimed = self.rotate(ends, places, looks, patient);
        self.found_none = claimed.is_none() && !patient;
        let claimed = claimed?;
        let theirs = !self.warm.forget(claimed.place);
        let skip = match &mut self.chain {
            Some(chain) if is_chained => chain.extend(len),
            _ => self.stagger(claimed.place, len),
        };
        let ink = match self.chain {
            _ if body.len() < BULK => Ink::Plain,
            Some(_) => Ink::String,
            None => Ink::Pen(&mut self.pen, theirs),
        };
        Some(claimed.fill(skip, head, body, ink))
    }

    /// Claims the next free one of `places`. If `patient`, it waits for a cell that this link is
    /// using, since a look at the others would hold up their reader.
    #[inline(always)]
    fn rotate<'a>(
        &mut self,
        ends: Ends<'a>,
        places: u8,
        looks: u8,
        patient: bool,
    ) -> Option<Claimed<'a>> {
        for _ in 0..looks {
            let place = if self.next < places { self.next } else { 0 };
            if patient && ends.uses(place) {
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

    #[inline(always)]
    fn stagger(&mut self, place: u8, len: usize) -> usize {
        let skip = usize::from(self.skip) + if place == 0 { len / LINE * LINE } else { 0 };
        self.skip = if skip + len <= LONG_FRAME { skip as u16 } else { 0 };
        self.skip.into()
    }

    /// The cell of a ticket from the peer, if there is such a one. `theirs` is the peer's segment,
    /// if we have attached it.
    #[inline(always)]
    pub fn find<'a>(
        &mut self,
        ours: &'a Segment,
        theirs: Option<&'a Segment>,
        ticket: Ticket,
    ) -> Option<Cell<'a>> {
        let (cell, place) = match ticket.place.checked_sub(CELLS) {
            None => (ours.cell(ticket.place), ticket.place + CELLS),
            Some(index @ ..CELLS) => (theirs?.cell(index), index),
            Some(_) => return None,
        };
        self.warm.note(place, ticket.len.into());
        if self.chain.as_mut().is_some_and(|chain| chain.rewinds(ticket.len.into())) {
            self.next = place;
        }
        Some(cell)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use transport::Identity;

    use super::*;

    /// Sends frames with bodies of these lengths, reads them, and returns where each one lay.
    fn lay(from: &mut Shuttle, to: &mut Shuttle, ends: Ends, lens: &[usize]) -> Vec<Range<usize>> {
        let body = [7; LONG_FRAME];
        let load = |&len: &usize| from.load(ends, true, b"head", &body[..len]).unwrap();
        let tickets: Vec<_> = lens.iter().map(load).collect();
        let read = |(ticket, &len): (Ticket, &usize)| {
            let cell = to.find(ends.them.1, Some(ends.us.1), ticket).unwrap();
            let frame = cell.frame(ticket);
            assert_eq!(frame, [b"head", &body[..len]].concat());
            cell.free();
            frame.as_ptr().addr()..frame.as_ptr().addr() + frame.len()
        };
        tickets.into_iter().zip(lens).map(read).collect()
    }

    /// The same, but returns the address of each one's cell.
    fn carry(from: &mut Shuttle, to: &mut Shuttle, ends: Ends, lens: &[usize]) -> Vec<usize> {
        let cells =
            [ends.us.1, ends.them.1].map(|of| (0..CELLS).map(|index| of.cell(index).address()));
        let cell_of = |frame: Range<usize>| {
            cells.clone().into_iter().flatten().filter(|&start| start <= frame.start).max().unwrap()
        };
        lay(from, to, ends, lens).into_iter().map(cell_of).collect()
    }

    fn shuttles(has_fast_strings: bool) -> [Shuttle; 2] {
        [has_fast_strings; 2].map(Shuttle::new)
    }

    fn with_ends(test: impl FnOnce(Ends, Ends)) {
        let [a, b] = [(); 2].map(|()| Identity::fresh());
        let [of_a, of_b] = [a, b].map(|who| Segment::create(who).unwrap());
        let (us, them) = ((a, &*of_a), (b, &*of_b));
        test(Ends { us, them }, Ends { us: them, them: us });
    }

    #[test]
    fn an_answer_takes_the_cells_just_read_each_for_its_length_and_the_latest_first() {
        with_ends(|there, back| {
            let [mut a, mut b] = shuttles(false);
            let lens = [16 << 10, 2 << 10, 8 << 10, 16 << 10];
            let [first, short, middle, last] = carry(&mut a, &mut b, there, &lens)[..] else {
                panic!("there were four frames")
            };
            for _ in 0..3 {
                assert_eq!(carry(&mut b, &mut a, back, &lens), [last, short, middle, first]);
                assert_eq!(carry(&mut a, &mut b, there, &lens), [first, short, middle, last]);
            }
        });
    }

    #[test]
    fn a_one_way_stream_goes_round_the_cells_of_both_segments() {
        for [mut a, mut b] in [false, true].map(shuttles) {
            with_ends(|there, _| {
                for len in [1200, 4096, 11_000, 16 << 10] {
                    let send = |_| carry(&mut a, &mut b, there, &[len])[0];
                    let mut cells: Vec<_> = (0..1000).map(send).collect();
                    assert_eq!(cells[..16], cells[16..32]);
                    cells.sort_unstable();
                    cells.dedup();
                    assert_eq!(cells.len(), 16);
                    // Wherever in the cells that left off, the longest frame still fits.
                    carry(&mut a, &mut b, there, &[LONG_FRAME - 4; 8]);
                }
            });
        }
    }

    #[test]
    fn once_the_cells_are_full_each_frame_looks_at_one_until_it_finds_a_free_one() {
        with_ends(|there, _| {
            let [mut a, mut b] = shuttles(false);
            let mut load = || a.load(there, true, b"head", &[7; 4096]);
            let tickets: Vec<_> = std::iter::from_fn(&mut load).collect();
            assert_eq!(tickets.len(), 16);
            for index in [3, 9] {
                b.find(there.them.1, Some(there.us.1), tickets[index]).unwrap().free();
            }
            let places = [(); 5].map(|()| load().map(|ticket| ticket.place));
            assert_eq!(places, [None, None, None, Some(3), Some(9)]);
        });
    }

    #[test]
    fn a_chain_lays_a_stream_end_to_end_and_its_answer_in_the_same_lines() {
        with_ends(|there, back| {
            let [mut a, mut b] = shuttles(true);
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
    fn a_chain_waits_for_its_own_link_only_with_a_frame_that_needs_a_cell() {
        with_ends(|there, back| {
            let ([mut a, mut b], body) = (shuttles(true), [7; LONG_CHUNK]);
            // It lies where the rotation of `a` begins.
            b.next = CELLS;
            let unread = b.load(back, true, b"head", &body).unwrap();
            assert!(a.load(there, true, b"head", &body).is_none());
            assert!(a.load(there, true, b"head", &body[..16 << 10]).is_some());
            a.find(there.us.1, Some(there.them.1), unread).unwrap().free();
            assert!(a.load(there, true, b"head", &body).is_some());
        });
    }
}
