//! What a message says about itself, what a receive asks for, and the hash that pairs them.

/// What a message says about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// The sender's endpoint id.
    pub source: u64,
    pub tag: u64,
}

/// What a receive asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// An endpoint id, or 0 for any.
    pub source: u64,
    pub tag: u64,
    pub ignore: u64,
}

impl Pattern {
    #[inline(always)]
    pub fn accepts(&self, label: Label) -> bool {
        (self.tag ^ label.tag) & !self.ignore == 0
            && (self.source == 0 || self.source == label.source)
    }

    pub(super) fn class(&self) -> Class {
        Class { ignore: self.ignore, directed: self.source != 0 }
    }

    #[inline]
    pub(super) fn hash(&self) -> u32 {
        self.class().hash(Label { source: self.source, tag: self.tag })
    }
}

/// The patterns that look at the same bits of a label.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Class {
    ignore: u64,
    directed: bool,
}

impl Class {
    /// Equal for a pattern of this class and each label that it accepts.
    #[inline(always)]
    pub fn hash(self, label: Label) -> u32 {
        // Endpoint ids are random, so they need no mixing of their own.
        let source = if self.directed { label.source } else { 0 };
        let key = (source ^ label.tag & !self.ignore).wrapping_add(self.ignore);
        let product = u128::from(key) * 0x9e37_79b9_7f4a_7c15;
        let mixed = product as u64 ^ (product >> 64) as u64;
        (mixed ^ mixed >> 32) as u32
    }
}
