//! A table of records that the processes of one user find by name.
//!
//! It lives in a segment with no key and no file, so it lasts exactly as long as somebody has it
//! open, however they end. Every change is ordered so that a writer may die at any point of it.

mod find;
#[cfg(test)]
mod tests;

use std::cell::UnsafeCell;
use std::io;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::sysv::Mapping;

/// The most records of a table. Only the pages that hold one take memory.
pub const CAPACITY: usize = 1 << 20;
/// The most bytes of a name.
pub const MAX_NAME: usize = 512;

pub type Record = [u8; 64];

/// What [`Table::indices`] holds for a record that was removed.
const VACANT: u64 = u64::MAX;

/// All zeros is a valid value. The first three fields keep their places in every version.
#[repr(C)]
struct Layout {
    /// See `find`. Its creator writes the name and the version first, and nobody changes them.
    state: AtomicU64,
    name: UnsafeCell<[u8; MAX_NAME]>,
    version: AtomicU32,
    /// Guards all that follows, and is released by the kernel if its holder dies.
    lock: UnsafeCell<libc::pthread_mutex_t>,
    insertions: AtomicU32,
    removals: AtomicU32,
    /// No record from here on has ever been used.
    len: AtomicU32,
    /// No record before this is vacant.
    first_vacant: AtomicU32,
    indices: [AtomicU64; CAPACITY],
    records: [UnsafeCell<Record>; CAPACITY],
}

pub struct Table(Mapping);

struct Locked<'a>(&'a Layout);

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread took the lock in `Table::lock`.
        unsafe { libc::pthread_mutex_unlock(self.0.lock.get()) };
    }
}

impl Layout {
    /// For the creator, before anybody else may use the table.
    fn prepare_lock(&self) {
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: the first call initialises the attributes, and nobody else uses the lock yet.
        unsafe {
            libc::pthread_mutexattr_init(attributes.as_mut_ptr());
            libc::pthread_mutexattr_setpshared(
                attributes.as_mut_ptr(),
                libc::PTHREAD_PROCESS_SHARED,
            );
            libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(self.lock.get(), attributes.as_ptr());
        }
    }

    fn len(&self) -> usize {
        CAPACITY.min(self.len.load(Relaxed) as usize)
    }

    fn holds(&self, index: usize) -> bool {
        index < self.len() && self.indices[index].load(Relaxed) != VACANT
    }
}

impl Table {
    /// `None` in a forked child, which does not inherit the memory.
    fn layout(&self) -> Option<&Layout> {
        // SAFETY: `find` makes a table only of a segment that holds a `Layout`, and what other
        // processes change in it is atomic or in an `UnsafeCell`.
        (!self.0.is_inherited()).then(|| unsafe { self.0.start().cast().as_ref() })
    }

    fn lock(&self) -> Option<Locked<'_>> {
        let layout = self.layout()?;
        // SAFETY: the creator prepared the lock before it let anybody in.
        unsafe {
            match libc::pthread_mutex_lock(layout.lock.get()) {
                0 => {}
                libc::EOWNERDEAD => _ = libc::pthread_mutex_consistent(layout.lock.get()),
                _ => return None,
            }
        }
        Some(Locked(layout))
    }

    /// Puts `record` at the lowest vacant index. `None` if the table is full.
    pub fn insert(&self, record: &Record) -> Option<usize> {
        let locked = self.lock()?;
        let table = locked.0;
        let index =
            (table.first_vacant.load(Relaxed) as usize..CAPACITY).find(|&i| !table.holds(i))?;
        table.insertions.fetch_add(1, Relaxed);
        // SAFETY: we hold the lock.
        unsafe { *table.records[index].get() = *record };
        // Release, here and in `remove`: whoever takes over from a writer that died, with the
        // Acquire of the lock, finds no later store without the earlier ones.
        table.indices[index].store(index as u64, Release);
        table.len.fetch_max(index as u32 + 1, Release);
        table.first_vacant.store(index as u32 + 1, Release);
        Some(index)
    }

    pub fn remove(&self, index: usize) -> Option<()> {
        let locked = self.lock().filter(|locked| locked.0.holds(index))?;
        locked.0.removals.fetch_add(1, Relaxed);
        locked.0.first_vacant.fetch_min(index as u32, Relaxed);
        locked.0.indices[index].store(VACANT, Release);
        Some(())
    }

    pub fn get(&self, index: usize) -> Option<Record> {
        let locked = self.lock().filter(|locked| locked.0.holds(index))?;
        // SAFETY: we hold the lock.
        Some(unsafe { *locked.0.records[index].get() })
    }

    /// One more than the highest index that has ever held a record.
    pub fn extent(&self) -> usize {
        self.lock().map_or(0, |locked| locked.0.len())
    }

    /// Counts of insertions and of removals, which wrap. It takes no lock.
    pub fn changes(&self) -> [u32; 2] {
        self.layout().map_or([0; 2], |t| [t.insertions.load(Acquire), t.removals.load(Acquire)])
    }

    /// An array, as long as [`extent`](Self::extent), of each record's index, or all ones for a
    /// record that was removed.
    pub fn indices(&self) -> *const u64 {
        self.layout().map_or(std::ptr::null(), |table| table.indices.as_ptr().cast())
    }

    /// Opens the table called `name`. If there is none it makes one, or fails with `NotFound`.
    pub fn open(name: &[u8], create: bool) -> io::Result<Self> {
        let mut padded = [0; MAX_NAME];
        let room = padded.get_mut(..name.len()).ok_or(io::ErrorKind::InvalidInput)?;
        room.copy_from_slice(name);
        find::open(&padded, create)
    }
}
