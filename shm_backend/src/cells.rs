//! Room for long frames, which the two ends of a link use in turn.
//!
//! A copy between cores spends its time on moving cache lines. In a queue each line moves twice:
//! to the reader, and back for the next write. A cell that a context has just read is in its cache
//! already, so an answer that is written there moves each line once.
//!
//! A sender claims a cell in either segment, fills it, and sends a [`Ticket`] as a record. The
//! reader frees it. Nobody keeps a free cell, so a peer that stops polling holds only what was sent
//! to it.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use transport::bulk::{self, BULK, READ_AHEAD};
use transport::{Identity, MAX_FRAME, MAX_HEAD};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::pen::Pen;
use crate::ring::LINE;
use crate::segment::{LONG_FRAME, Segment};

/// The cells of one segment.
pub const CELLS: u8 = 8;

/// A copy is a tenth faster between addresses that are aligned alike, to this many bytes.
const ALIGNMENT: usize = 32;

/// A line for the claim, and then the frame.
#[derive(Clone, Copy)]
pub struct Cell<'a> {
    start: NonNull<u8>,
    segment: PhantomData<&'a Segment>,
}

impl<'a> Cell<'a> {
    pub const LEN: usize = (LINE + ALIGNMENT + LONG_FRAME).next_multiple_of(2 * LINE);

    /// # Safety
    /// `start` is aligned to a line, and [`LEN`](Self::LEN) bytes there stay mapped for `'a`.
    #[inline(always)]
    pub unsafe fn new(start: NonNull<u8>) -> Self {
        Self { start, segment: PhantomData }
    }

    /// 0 if the cell is free, or else the [`name`] of its guest: the end of the link that does not
    /// own the segment.
    #[inline(always)]
    fn guest(self) -> &'a AtomicU64 {
        // SAFETY: the promise of `new`.
        unsafe { self.start.cast().as_ref() }
    }

    #[inline(always)]
    fn claim(self, guest: Identity) -> bool {
        // Acquire: pairs with the Release in `free`.
        self.guest().load(Relaxed) == 0
            && self.guest().compare_exchange(0, name(guest), Acquire, Relaxed).is_ok()
    }

    #[inline(always)]
    pub fn free(self) {
        self.guest().store(0, Release);
    }

    /// Frees the cell if it is in use with `guest`, who has gone.
    pub fn evict(self, guest: Identity) {
        _ = self.guest().compare_exchange(name(guest), 0, Relaxed, Relaxed);
    }

    /// Fills a cell that we have claimed, from `skip` bytes on. One that is in our cache needs no
    /// pen, nor the word on whose lines these are. Returns where the frame starts.
    #[inline(always)]
    fn fill(self, skip: usize, head: &[u8], body: &[u8], pen: Option<(&mut Pen, bool)>) -> usize {
        assert!(skip + head.len() + body.len() <= LONG_FRAME);
        let start = skip + body.as_ptr().addr().wrapping_sub(head.len()) % ALIGNMENT;
        // SAFETY: the cell has room for the frame at that start, and on to the end of a line. The
        // claim gives it to this sender alone.
        unsafe {
            let to = self.start.add(LINE + start).as_ptr();
            bulk::plain(to, head);
            match pen {
                Some((pen, theirs)) if body.len() >= BULK => {
                    pen.write(to.add(head.len()), body, theirs)
                }
                _ => bulk::rewrite(to.add(head.len()), body),
            }
        }
        start
    }

    /// The frame of `ticket`, on its way into our cache. One that would leave the cell is moved
    /// back into it.
    #[inline(always)]
    pub fn frame(self, ticket: Ticket) -> &'a [u8] {
        let len = usize::from(ticket.len).min(LONG_FRAME);
        let start = usize::from(ticket.start).min(ALIGNMENT + LONG_FRAME - len);
        // SAFETY: the range is in the cell, and no sender writes it until it is freed. One that
        // does so anyway changes only data: headers are copied out before they are checked.
        let frame =
            unsafe { std::slice::from_raw_parts(self.start.add(LINE + start).as_ptr(), len) };
        for half in [frame, &frame[frame.len() / 2..]] {
            (0..READ_AHEAD).for_each(|line| bulk::fetch(half.as_ptr().wrapping_add(line * LINE)));
        }
        bulk::claim(self.start.as_ptr());
        frame
    }
}

fn name(who: Identity) -> u64 {
    who.endpoint.wrapping_add(who.context.into()).max(1)
}

/// Says which cell holds a frame.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
pub struct Ticket {
    start: u16,
    len: u16,
    /// The receiver's cells come first, and then the sender's.
    place: u8,
}

/// The two ends of a link, each with its segment.
#[derive(Clone, Copy)]
pub struct Ends<'a> {
    pub us: (Identity, &'a Segment),
    pub them: (Identity, &'a Segment),
}

impl<'a> Ends<'a> {
    /// The cell at a place in a ticket of ours, and who would be its guest.
    #[inline(always)]
    fn cell(self, place: u8) -> (Cell<'a>, Identity) {
        match place.checked_sub(CELLS) {
            None => (self.them.1.cell(place), self.us.0),
            Some(index) => (self.us.1.cell(index), self.them.0),
        }
    }

    #[inline(always)]
    fn claim(self, place: u8) -> Option<Cell<'a>> {
        let (cell, guest) = self.cell(place);
        cell.claim(guest).then_some(cell)
    }

    /// Whether a cell will come free as soon as both ends poll.
    pub fn use_any(self) -> bool {
        (0..2 * CELLS).any(|place| self.uses(place))
    }

    #[inline(always)]
    fn uses(self, place: u8) -> bool {
        let (cell, guest) = self.cell(place);
        cell.guest().load(Relaxed) == name(guest)
    }

    /// Frees the cell of a ticket that could not be sent.
    pub fn withdraw(self, ticket: Ticket) {
        self.cell(ticket.place).0.free();
    }
}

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

/// One end's choice of cells.
#[derive(Default)]
pub struct Shuttle {
    warm: Warm,
    /// Other cells are taken in rotation: the longer a lap, the fewer lines a sender has to take
    /// back from the reader's own cache.
    next: u8,
    /// For the same reason, each lap of frames that leave room goes further into the cells.
    skip: u16,
    pen: Pen,
}

impl Shuttle {
    /// Puts a frame in a free cell. Ours are used only if the peer has `attached` our segment, or
    /// the frame would be lost with us.
    #[inline(always)]
    pub fn load(&mut self, ends: Ends, attached: bool, head: &[u8], body: &[u8]) -> Option<Ticket> {
        let len = head.len() + body.len();
        let ticket = |place, start| Ticket { start: start as u16, len: len as u16, place };
        let warm_is_best = len <= MAX_FRAME || self.warm.any() && self.pen.may_rest();
        while warm_is_best && let Some(place) = self.warm.take(len) {
            if let Some(cell) = ends.claim(place) {
                return Some(ticket(place, cell.fill(0, head, body, None)));
            }
        }
        // Streaming gains nothing from a long lap, and both ends may be at it.
        let apart = len > MAX_FRAME && self.pen.streams();
        let places = if attached && !apart { 2 * CELLS } else { CELLS };
        for _ in 0..places {
            let place = if self.next < places { self.next } else { 0 };
            if apart && ends.uses(place) {
                return None;
            }
            self.next = if place + 1 < places { place + 1 } else { 0 };
            if let Some(cell) = ends.claim(place) {
                bulk::claim(ends.cell(self.next).0.start.as_ptr());
                let skip = usize::from(self.skip) + if place == 0 { len / LINE * LINE } else { 0 };
                let skip = if skip + len <= LONG_FRAME { skip } else { 0 };
                self.skip = skip as u16;
                let pen = (&mut self.pen, !self.warm.forget(place));
                return Some(ticket(place, cell.fill(skip, head, body, Some(pen))));
            }
        }
        None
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
        Some(cell)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends frames of these lengths, reads them, and returns the address of each one's cell.
    fn carry(from: &mut Shuttle, to: &mut Shuttle, ends: Ends, lens: &[usize]) -> Vec<usize> {
        let body = [7; LONG_FRAME];
        let load = |&len: &usize| from.load(ends, true, b"head", &body[..len]).unwrap();
        let tickets: Vec<_> = lens.iter().map(load).collect();
        let read = |(ticket, &len): (Ticket, &usize)| {
            let cell = to.find(ends.them.1, Some(ends.us.1), ticket).unwrap();
            assert_eq!(cell.frame(ticket), [b"head", &body[..len]].concat());
            cell.free();
            cell.start.addr().get()
        };
        tickets.into_iter().zip(lens).map(read).collect()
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
            let (mut a, mut b) = <(Shuttle, Shuttle)>::default();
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
        with_ends(|there, _| {
            let (mut a, mut b) = <(Shuttle, Shuttle)>::default();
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
