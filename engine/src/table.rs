//! Operations under way, named so that a late or forged name finds nothing.

use slab::Slab;

/// An index in the low 28 bits and a serial number above. It fits the 48 bits that frames have.
pub(crate) type Id = u64;

const INDEX_BITS: u32 = 28;
const ID_MASK: Id = (1 << 48) - 1;

pub(crate) struct Table<T> {
    slots: Slab<(Id, T)>,
    serial: u64,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { slots: Slab::new(), serial: 0 }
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
        (self.serial << INDEX_BITS | self.slots.vacant_key() as u64) & ID_MASK
    }

    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Id {
        let id = self.next_id();
        self.serial += 1;
        self.slots.insert((id, value));
        id
    }

    #[inline(always)]
    pub fn get(&mut self, id: Id) -> Option<&mut T> {
        self.slots.get_mut(index(id)).filter(|slot| slot.0 == id).map(|slot| &mut slot.1)
    }

    #[inline(always)]
    pub fn remove(&mut self, id: Id) -> Option<T> {
        self.get(id)?;
        Some(self.slots.remove(index(id)).1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.slots.iter().map(|(_, (id, value))| (*id, value))
    }

    /// The ids of the entries that `wanted` picks, about in the order of their insertion.
    pub fn select(&self, wanted: impl Fn(&T) -> bool) -> Vec<Id> {
        let mut ids: Vec<_> = self.iter().filter(|(_, v)| wanted(v)).map(|(id, _)| id).collect();
        ids.sort_unstable();
        ids
    }
}
