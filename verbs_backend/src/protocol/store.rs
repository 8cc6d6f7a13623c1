//! The bytes that the protocol has to keep, in lists that cost an idle peer eight bytes each.
//!
//! Freed parcels keep their memory, up to a limit, so that steady traffic allocates nothing.

use std::ops::{Index, IndexMut};

use transport::Notify;

/// A parcel may always keep this much memory.
const SMALL: usize = 256;
/// What larger free parcels may keep between them.
const SPARE: usize = 1 << 20;

pub type Id = u32;
pub const NONE: Id = Id::MAX;

/// A frame, or a segment of one.
pub struct Parcel {
    pub bytes: Vec<u8>,
    /// The segments that it covers are `start..end`.
    pub start: u32,
    pub end: u32,
    pub next: Id,
    /// As in the header that it came with.
    pub flags: u8,
    /// A frame to send that is better off on UD.
    pub short: bool,
    pub notify: Notify,
}

#[derive(Clone, Copy)]
pub struct List {
    pub first: Id,
    last: Id,
}

impl List {
    pub const EMPTY: Self = Self { first: NONE, last: NONE };

    #[inline]
    pub fn is_empty(self) -> bool {
        self.first == NONE
    }
}

pub struct Store {
    parcels: Vec<Parcel>,
    free: Id,
    spare: usize,
}

impl Store {
    pub fn new() -> Self {
        Self { parcels: Vec::new(), free: NONE, spare: 0 }
    }

    /// An empty parcel that is on no list.
    #[inline(always)]
    pub fn take(&mut self) -> (Id, &mut Parcel) {
        if self.free == NONE {
            self.grow();
        }
        let id = self.free;
        let parcel = &mut self.parcels[id as usize];
        self.free = std::mem::replace(&mut parcel.next, NONE);
        if parcel.bytes.capacity() > SMALL {
            self.spare -= parcel.bytes.capacity();
        }
        parcel.bytes.clear();
        (id, parcel)
    }

    #[cold]
    fn grow(&mut self) {
        self.free = self.parcels.len() as Id;
        let (bytes, short, notify) = (Vec::new(), false, Notify::No);
        self.parcels.push(Parcel { bytes, start: 0, end: 0, next: NONE, flags: 0, short, notify });
    }

    #[inline(always)]
    pub fn release(&mut self, id: Id) {
        let parcel = &mut self.parcels[id as usize];
        parcel.next = std::mem::replace(&mut self.free, id);
        match parcel.bytes.capacity() {
            ..=SMALL => {}
            size if self.spare + size <= SPARE => self.spare += size,
            _ => parcel.bytes = Vec::new(),
        }
    }

    #[inline(always)]
    pub fn push(&mut self, list: &mut List, id: Id) {
        if list.is_empty() {
            list.first = id;
        } else {
            self[list.last].next = id;
        }
        list.last = id;
    }

    /// Unlinks the first parcel if it is `ripe`.
    #[inline(always)]
    pub fn pop_if(&mut self, list: &mut List, ripe: impl FnOnce(&Parcel) -> bool) -> Option<Id> {
        let parcel = self.parcels.get_mut(list.first as usize).filter(|parcel| ripe(parcel))?;
        Some(std::mem::replace(&mut list.first, std::mem::replace(&mut parcel.next, NONE)))
    }

    /// Puts a parcel ahead of the first one that is `later`.
    pub fn insert(&mut self, list: &mut List, id: Id, later: impl Fn(&Parcel) -> bool) {
        let (mut before, mut at) = (NONE, list.first);
        while at != NONE && !later(&self[at]) {
            (before, at) = (at, self[at].next);
        }
        self[id].next = at;
        match (before, at) {
            (_, NONE) => self.push(list, id),
            (NONE, _) => list.first = id,
            _ => self[before].next = id,
        }
    }

    pub fn iter(&self, list: List) -> impl Iterator<Item = &Parcel> {
        let at = |id: Id| self.parcels.get(id as usize);
        std::iter::successors(at(list.first), move |parcel| at(parcel.next))
    }

    /// Releases a whole list, and returns how many bytes it held.
    pub fn clear(&mut self, list: &mut List) -> usize {
        let mut bytes = 0;
        while let Some(id) = self.pop_if(list, |_| true) {
            bytes += self[id].bytes.len();
            self.release(id);
        }
        bytes
    }
}

impl Index<Id> for Store {
    type Output = Parcel;

    #[inline(always)]
    fn index(&self, id: Id) -> &Parcel {
        &self.parcels[id as usize]
    }
}

impl IndexMut<Id> for Store {
    #[inline(always)]
    fn index_mut(&mut self, id: Id) -> &mut Parcel {
        &mut self.parcels[id as usize]
    }
}
