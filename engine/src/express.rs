//! The express lane for tagged receives: a plain queue, for as long as messages come in its order.
//!
//! It holds receives only while the matcher holds none of that space. Whatever else is asked of
//! the posted receives first moves them all there, so the matcher alone decides every hard case.

use transport::Buffer;

use crate::matching::{Label, Pattern};
use crate::{ANY_SOURCE, Flags};

const CAPACITY: usize = 128;

/// A receive into one buffer, with no option that needs attention.
#[derive(Clone, Copy)]
pub(crate) struct Plain {
    pub pattern: Pattern,
    pub landing: Landing,
    /// An index of the address vector, or [`ANY_SOURCE`].
    pub source: u64,
}

/// What is left of one once it has matched.
#[derive(Clone, Copy)]
pub(crate) struct Landing {
    pub buffer: Buffer,
    pub context: usize,
    pub flags: Flags,
}

impl Landing {
    #[inline(always)]
    pub fn fits(&self, len: usize, needed: Flags) -> bool {
        len <= self.buffer.len() && self.flags.contains(needed)
    }
}

pub(crate) struct Express {
    /// Counts of the receives that have left and entered.
    head: usize,
    tail: usize,
    slots: [Plain; CAPACITY],
}

impl Default for Express {
    fn default() -> Self {
        let vacant = Plain {
            pattern: Pattern { source: 0, tag: 0, ignore: 0 },
            landing: Landing { buffer: Buffer::EMPTY, context: 0, flags: Flags::empty() },
            source: ANY_SOURCE,
        };
        Self { head: 0, tail: 0, slots: [vacant; CAPACITY] }
    }
}

impl Express {
    /// Whether a receive with these flags is a [`Plain`] one.
    #[inline(always)]
    pub fn suits(flags: Flags) -> bool {
        let special = Flags::PEEK | Flags::CLAIM | Flags::DISCARD | Flags::MULTI_RECEIVE;
        flags & (special | Flags::TAGGED | Flags::COLLECTIVE) == Flags::TAGGED
    }

    /// False if the lane is full.
    #[inline(always)]
    pub fn push(&mut self, receive: Plain) -> bool {
        let has_room = self.len() < CAPACITY;
        if has_room {
            self.slots[self.tail % CAPACITY] = receive;
            self.tail += 1;
        }
        has_room
    }

    /// The oldest receive, if it takes this message whole and has the `needed` flags.
    #[inline(always)]
    pub fn take(&mut self, label: Label, len: usize, needed: Flags) -> Option<&Plain> {
        let first = &self.slots[self.head % CAPACITY];
        if self.is_empty() || !first.pattern.accepts(label) || !first.landing.fits(len, needed) {
            return None;
        }
        self.head += 1;
        Some(first)
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.tail - self.head
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    pub fn pop(&mut self) -> Option<Plain> {
        (!self.is_empty()).then(|| {
            self.head += 1;
            self.slots[(self.head - 1) % CAPACITY]
        })
    }
}
