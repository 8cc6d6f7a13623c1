//! An index over a list: for each hash, its entries in order of insertion.

use rustc_hash::FxHashMap;

use super::list::{Key, NONE};
use crate::Error;
use crate::room::Container;

#[derive(Default)]
pub struct Chains {
    firsts: FxHashMap<u32, Key>,
    /// Each chain is a circle, so that its first entry also leads to its last.
    links: Vec<Link>,
}

#[derive(Clone, Copy)]
struct Link {
    previous: Key,
    next: Key,
}

impl Chains {
    pub fn of(len: usize, mut entries: impl Iterator<Item = (u32, Key)>) -> Result<Self, Error> {
        let mut chains = Self::default();
        chains.firsts.fit(len)?;
        chains.links.fit(len)?;
        entries.try_for_each(|(hash, key)| chains.push(hash, key)).map(|()| chains)
    }

    pub fn push(&mut self, hash: u32, key: Key) -> Result<(), Error> {
        self.firsts.fit(1)?;
        if self.links.len() <= key as usize {
            self.links.fit(key as usize + 1 - self.links.len())?;
            self.links.resize(key as usize + 1, Link { previous: NONE, next: NONE });
        }
        let first = *self.firsts.entry(hash).or_insert(key);
        let last = if first == key { key } else { self.links[first as usize].previous };
        self.links[key as usize] = Link { previous: last, next: first };
        self.links[last as usize].next = key;
        self.links[first as usize].previous = key;
        Ok(())
    }

    pub fn remove(&mut self, hash: u32, key: Key) {
        let Link { previous, next } = self.links[key as usize];
        if next == key {
            self.firsts.remove(&hash);
            return;
        }
        self.links[previous as usize].next = next;
        self.links[next as usize].previous = previous;
        if let Some(first) = self.firsts.get_mut(&hash).filter(|first| **first == key) {
            *first = next;
        }
    }

    pub fn iter(&self, hash: u32) -> impl Iterator<Item = Key> {
        let first = self.firsts.get(&hash).copied();
        std::iter::successors(first, move |&key| {
            Some(self.links[key as usize].next).filter(|&next| Some(next) != first)
        })
    }
}
