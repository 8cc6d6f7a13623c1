//! Operations under way, named so that a late or forged name finds nothing.

use std::collections::TryReserveError;

use crate::room::Container;

/// An index in the low 28 bits and a serial number above. It fits the 48 bits that frames have.
pub(crate) type Id = u64;

const INDEX_BITS: u32 = 28;
const ID_MASK: Id = (1 << 48) - 1;

pub(crate) struct Table<T> {
    slots: Vec<Slot<T>>,
    /// The first vacant slot, or the number of slots.
    vacant: usize,
    len: usize,
    serial: u64,
}

enum Slot<T> {
    /// Leads to the next vacant slot.
    Vacant(usize),
    Used(Id, T),
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), vacant: 0, len: 0, serial: 0 }
    }
}

#[inline(always)]
fn index(id: Id) -> usize {
    (id & ((1 << INDEX_BITS) - 1)) as usize
}

impl<T> Table<T> {
    /// The id that the next insertion gets.
    #[inline(always)]
    pub fn next_id(&self) -> Id {
        (self.serial << INDEX_BITS | self.vacant as u64) & ID_MASK
    }

    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Id {
        let id = self.next_id();
        match self.slots.get_mut(self.vacant) {
            Some(slot @ &mut Slot::Vacant(next)) => {
                (*slot, self.vacant) = (Slot::Used(id, value), next);
            }
            _ => self.append(id, value),
        }
        self.serial += 1;
        self.len += 1;
        self.grow_early();
        id
    }

    #[cold]
    fn append(&mut self, id: Id, value: T) {
        self.slots.push(Slot::Used(id, value));
        self.vacant = self.slots.len();
    }

    #[inline(always)]
    pub fn get(&mut self, id: Id) -> Option<&mut T> {
        match self.slots.get_mut(index(id)) {
            Some(Slot::Used(found, value)) if *found == id => Some(value),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, id: Id) -> Option<T> {
        self.get(id)?;
        let next = std::mem::replace(&mut self.vacant, index(id));
        self.len -= 1;
        match std::mem::replace(&mut self.slots[index(id)], Slot::Vacant(next)) {
            Slot::Used(_, value) => Some(value),
            Slot::Vacant(_) => None,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.slots.iter().filter_map(|slot| match slot {
            Slot::Used(id, value) => Some((*id, value)),
            Slot::Vacant(_) => None,
        })
    }

    /// The ids of the entries that `wanted` picks, about in the order of their insertion.
    pub fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<Id> {
        let mut ids: Vec<_> = self.iter().filter(|(_, v)| wanted(v)).map(|(id, _)| id).collect();
        ids.sort_unstable();
        ids
    }
}

impl<T> Container for Table<T> {
    #[inline(always)]
    fn used(&self) -> usize {
        self.len
    }

    fn spare(&self) -> usize {
        self.slots.capacity() - self.len
    }

    fn try_grow(&mut self, more: usize) -> Result<(), TryReserveError> {
        self.slots.try_reserve(more)
    }
}
