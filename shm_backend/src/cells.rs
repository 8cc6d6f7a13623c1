//! Room for long frames, which the two ends of a link use in turn.
//!
//! A sender claims a cell in either segment, fills it, and sends a [`Ticket`] as a record. The
//! reader frees it. Nobody keeps a free cell, so a peer that stops polling holds only what was sent
//! to it.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use transport::Identity;
use transport::bulk::{self, READ_AHEAD};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::pen::Pen;
use crate::ring::LINE;
use crate::segment::{LONG_FRAME, Segment};

/// The cells of one segment.
pub const CELLS: u8 = 8;

/// A copy is a tenth faster between addresses that are aligned alike, to this many bytes.
const ALIGNMENT: usize = LINE;

/// How the body of a frame is written.
pub enum Ink<'a> {
    /// To lines that are in our cache, or too few to matter.
    Plain,
    /// With the word on whether the peer was the last to use the lines.
    Pen(&'a mut Pen, bool),
    String,
}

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

    #[cfg(test)]
    pub fn address(self) -> usize {
        self.start.addr().get()
    }

    #[inline(always)]
    pub fn free(self) {
        self.guest().store(0, Release);
    }

    /// Frees the cell if it is in use with `guest`, who has gone.
    pub fn evict(self, guest: Identity) {
        _ = self.guest().compare_exchange(name(guest), 0, Relaxed, Relaxed);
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
    pub len: u16,
    /// The receiver's cells come first, and then the sender's.
    pub place: u8,
}

/// A cell that is ours to fill.
pub struct Claimed<'a> {
    cell: Cell<'a>,
    pub place: u8,
}

impl Claimed<'_> {
    /// Writes a frame, about `skip` bytes into the cell.
    #[inline(always)]
    pub fn fill(self, skip: usize, head: &[u8], body: &[u8], ink: Ink) -> Ticket {
        let (Self { cell, place }, len) = (self, head.len() + body.len());
        assert!(skip + len <= LONG_FRAME);
        let start = skip + body.as_ptr().addr().wrapping_sub(head.len()) % ALIGNMENT;
        // SAFETY: the cell has room for the frame at that start, and on to the end of a line. The
        // claim gives it to this sender alone.
        unsafe {
            let to = cell.start.add(LINE + start).as_ptr();
            bulk::plain(to, head);
            match (to.add(head.len()), ink) {
                (to, Ink::Plain) => bulk::rewrite(to, body),
                (to, Ink::Pen(pen, theirs)) => pen.write(to, body, theirs),
                (to, Ink::String) => bulk::string(to, body),
            }
        }
        Ticket { start: start as u16, len: len as u16, place }
    }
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
    pub fn claim(self, place: u8) -> Option<Claimed<'a>> {
        let (cell, guest) = self.cell(place);
        cell.claim(guest).then_some(Claimed { cell, place })
    }

    /// A hint that `place` is claimed soon.
    #[inline(always)]
    pub fn prepare(self, place: u8) {
        bulk::claim(self.cell(place).0.start.as_ptr());
    }

    /// Whether a cell will come free as soon as both ends poll.
    pub fn use_any(self) -> bool {
        (0..2 * CELLS).any(|place| self.uses(place))
    }

    #[inline(always)]
    pub fn uses(self, place: u8) -> bool {
        let (cell, guest) = self.cell(place);
        cell.guest().load(Relaxed) == name(guest)
    }

    /// Frees the cell of a ticket that could not be sent.
    pub fn withdraw(self, ticket: Ticket) {
        self.cell(ticket.place).0.free();
    }
}
