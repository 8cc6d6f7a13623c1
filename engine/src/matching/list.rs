//! A list in order of insertion, whose entries can leave from anywhere in constant time.

use std::collections::TryReserveError;
use std::ops::{Index, IndexMut};

use crate::Error;
use crate::room::Container;

/// Names an entry until it is removed.
pub type Key = u32;

pub const NONE: Key = Key::MAX;

/// A list that has held more entries than this gives its memory back when it empties.
const KEEP: usize = 1 << 16;

pub struct List<T> {
    nodes: Vec<Node<T>>,
    first: Key,
    last: Key,
    /// Vacant nodes, chained through `next`.
    free: Key,
    len: u32,
}

struct Node<T> {
    value: Option<T>,
    previous: Key,
    next: Key,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { nodes: Vec::new(), first: NONE, last: NONE, free: NONE, len: 0 }
    }
}

impl<T> List<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    #[inline(always)]
    pub fn push(&mut self, value: T) -> Key {
        if self.free == NONE {
            self.grow();
        }
        let key = self.free;
        let node = &mut self.nodes[key as usize];
        self.free = node.next;
        // The old value is `None`, which the compiler cannot know.
        std::mem::forget(node.value.replace(value));
        (node.previous, node.next) = (self.last, NONE);
        match self.nodes.get_mut(self.last as usize) {
            Some(last) => last.next = key,
            None => self.first = key,
        }
        self.last = key;
        self.len += 1;
        key
    }

    /// Makes sure that the next `push` need not allocate.
    #[inline(always)]
    pub fn fit_one(&mut self) -> Result<(), Error> {
        if self.free == NONE && !self.grow_if_possible() { Err(Error::NoMemory) } else { Ok(()) }
    }

    #[cold]
    fn grow_if_possible(&mut self) -> bool {
        self.nodes.fit(1).map(|()| self.grow()).is_ok()
    }

    #[cold]
    fn grow(&mut self) {
        self.free = self.nodes.len() as Key;
        self.nodes.push(Node { value: None, previous: NONE, next: NONE });
    }

    #[inline(always)]
    pub fn remove(&mut self, key: Key) -> T {
        let Node { previous, next, .. } = self.nodes[key as usize];
        match self.nodes.get_mut(previous as usize) {
            Some(node) => node.next = next,
            None => self.first = next,
        }
        match self.nodes.get_mut(next as usize) {
            Some(node) => node.previous = previous,
            None => self.last = previous,
        }
        let node = &mut self.nodes[key as usize];
        node.next = std::mem::replace(&mut self.free, key);
        let value = node.value.take().expect("a key names an entry");
        self.len -= 1;
        if self.nodes.len() > KEEP && self.len == 0 {
            self.reset();
        }
        value
    }

    #[cold]
    fn reset(&mut self) {
        *self = Self::default();
    }

    #[inline(always)]
    pub fn front(&self) -> Option<(Key, &T)> {
        self.iter().next()
    }

    pub fn back(&self) -> Option<(Key, &T)> {
        Some((self.last, self.nodes.get(self.last as usize)?.value.as_ref()?))
    }

    pub fn after(&self, key: Key) -> Option<Key> {
        Some(self.nodes[key as usize].next).filter(|&key| key != NONE)
    }

    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        let mut next = self.first;
        std::iter::from_fn(move || {
            let node = self.nodes.get(next as usize)?;
            Some((std::mem::replace(&mut next, node.next), node.value.as_ref()?))
        })
    }
}

impl<T> Container for List<T> {
    fn used(&self) -> usize {
        self.len()
    }

    fn spare(&self) -> usize {
        self.nodes.capacity() - self.len()
    }

    fn try_grow(&mut self, more: usize) -> Result<(), TryReserveError> {
        self.nodes.try_reserve(more)
    }
}

impl<T> Index<Key> for List<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, key: Key) -> &T {
        self.nodes[key as usize].value.as_ref().expect("a key names an entry")
    }
}

impl<T> IndexMut<Key> for List<T> {
    #[inline(always)]
    fn index_mut(&mut self, key: Key) -> &mut T {
        self.nodes[key as usize].value.as_mut().expect("a key names an entry")
    }
}
