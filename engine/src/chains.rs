//! An index over a list: for each hash, its entries in order of insertion.
//!
//! There are at least as many buckets as entries, so a chain holds few entries of other hashes.

use crate::error::Error;

/// A position in the list.
pub type Key = u32;

const NONE: Key = Key::MAX;
const FEWEST_BUCKETS: usize = 64;

#[derive(Default)]
pub struct Chains {
    /// The first entry of each bucket. Their number is 0 or a power of two.
    firsts: Vec<Key>,
    /// Each chain is a circle, so that its first entry also leads to its last.
    links: Vec<Link>,
}

#[derive(Clone, Copy)]
struct Link {
    previous: Key,
    next: Key,
    hash: u32,
}

impl Chains {
    /// Forgets every entry, and keeps the memory.
    pub fn clear(&mut self) {
        self.firsts.clear();
        self.links.clear();
    }

    #[inline(always)]
    fn bucket(&self, hash: u32) -> usize {
        hash as usize & self.firsts.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub fn push(&mut self, hash: u32, key: Key) -> Result<(), Error> {
        if self.links.len() <= key as usize {
            self.grow(key as usize + 1)?;
        }
        self.link(hash, key);
        Ok(())
    }

    /// [`push`](Self::push) for a key that may be present already.
    pub fn replace(&mut self, hash: u32, key: Key) -> Result<(), Error> {
        if self.links.get(key as usize).is_some_and(|link| link.previous != NONE) {
            self.remove(key);
        }
        self.push(hash, key)
    }

    #[inline(always)]
    fn link(&mut self, hash: u32, key: Key) {
        let bucket = self.bucket(hash);
        let (previous, next) = match self.firsts[bucket] {
            NONE => {
                self.firsts[bucket] = key;
                (key, key)
            }
            first => {
                let last = std::mem::replace(&mut self.links[first as usize].previous, key);
                self.links[last as usize].next = key;
                (last, first)
            }
        };
        self.links[key as usize] = Link { previous, next, hash };
    }

    /// Makes room for the keys below `bound`.
    #[cold]
    pub fn grow(&mut self, bound: usize) -> Result<(), Error> {
        self.links.try_reserve(bound - self.links.len())?;
        if bound > self.firsts.len() {
            let (mut firsts, buckets) = (Vec::new(), bound.next_power_of_two().max(FEWEST_BUCKETS));
            if self.firsts.is_empty() {
                firsts = std::mem::take(&mut self.firsts);
            }
            firsts.try_reserve(buckets)?;
            firsts.resize(buckets, NONE);
            for first in std::mem::replace(&mut self.firsts, firsts) {
                let mut key = first;
                while let Some(&Link { next, hash, .. }) = self.links.get(key as usize) {
                    self.link(hash, key);
                    key = if next == first { NONE } else { next };
                }
            }
        }
        self.links.resize(bound, Link { previous: NONE, next: NONE, hash: 0 });
        Ok(())
    }

    /// No key from this on has been pushed.
    #[inline(always)]
    pub fn bound(&self) -> usize {
        self.links.len()
    }

    #[inline(always)]
    pub fn remove(&mut self, key: Key) {
        let Link { previous, next, hash } = self.links[key as usize];
        let bucket = self.bucket(hash);
        self.links[key as usize].previous = NONE;
        if next == key {
            self.firsts[bucket] = NONE;
            return;
        }
        self.links[previous as usize].next = next;
        self.links[next as usize].previous = previous;
        if self.firsts[bucket] == key {
            self.firsts[bucket] = next;
        }
    }

    /// The oldest entry of `hash` that is `wanted`.
    #[inline(always)]
    pub fn find(&self, hash: u32, wanted: impl Fn(Key) -> bool) -> Option<Key> {
        let first = *self.firsts.get(self.bucket(hash))?;
        let mut key = first;
        loop {
            let link = self.links.get(key as usize)?;
            if link.hash == hash && wanted(key) {
                return Some(key);
            }
            key = Some(link.next).filter(|&next| next != first)?;
        }
    }
}
