//! Registrations kept for reuse, for as long as the kernel vouches for their pages.
//!
//! An entry lies in watched memory, and goes with the first change to any of its pages. Entries are
//! never widened or merged: a change is announced before pages are discarded, so an entry may only
//! be made over pages that the application is using, and therefore not discarding.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::MemoryAccess;
use super::maps::private_extent;
use super::monitor::Monitor;

/// How long memory that could not be watched is left alone.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// How many entries that start at or below a buffer are tried for it.
const SEARCH_DEPTH: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    /// Whose protection domain it is for.
    pub user: u64,
    pub start: usize,
    pub end: usize,
    pub access: MemoryAccess,
}

impl Key {
    fn range(&self) -> Range<usize> {
        self.start..self.end
    }

    /// A remote key must open the very bytes and rights that were asked for, and no more.
    fn serves(&self, asked: &Self) -> bool {
        if asked.access.is_remote() {
            return self == asked;
        }
        let lacking = asked.access.flags() & !self.access.flags();
        self.user == asked.user && lacking == 0 && covers(&self.range(), &asked.range())
    }

    fn pinned(&self) -> usize {
        let page = rustix::param::page_size();
        (self.end.div_ceil(page) - self.start / page) * page
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Bounds {
    pub entries: usize,
    pub bytes: usize,
}

pub(super) enum Lookup<R> {
    Hit(Arc<R>),
    /// The memory is now watched: register it, and [`insert`](Cache::insert) the result.
    Miss,
    /// Register it for one transfer.
    Bypass,
}

struct Entry<R> {
    region: Arc<R>,
    last_use: u64,
}

pub(super) struct Cache<R> {
    entries: BTreeMap<Key, Entry<R>>,
    bytes: usize,
    uses: u64,
    bounds: Bounds,
    /// Known to be private, anonymous and watched. Forgetting one is harmless.
    watched: Vec<Range<usize>>,
    refused: Vec<(Range<usize>, Instant)>,
    monitor: Monitor,
}

impl<R> Cache<R> {
    pub fn new(bounds: Bounds) -> io::Result<Self> {
        let (entries, watched, refused) = Default::default();
        Ok(Self {
            entries,
            bytes: 0,
            uses: 0,
            bounds,
            watched,
            refused,
            monitor: Monitor::start()?,
        })
    }

    pub fn find(&mut self, asked: &Key) -> Lookup<R> {
        let settled = self.monitor.is_settled();
        self.sweep();
        if !settled || asked.pinned() > self.bounds.bytes {
            return Lookup::Bypass;
        }
        self.uses += 1;
        let last =
            if asked.access.is_remote() { *asked } else { Key { end: usize::MAX, ..*asked } };
        let mut nearest = self.entries.range_mut(..=last).rev().take(SEARCH_DEPTH);
        let found = match nearest.find(|(key, _)| key.serves(asked)) {
            Some((_, entry)) => Some(entry),
            None => self.entries.get_mut(asked),
        };
        if let Some(entry) = found {
            entry.last_use = self.uses;
            return Lookup::Hit(entry.region.clone());
        }
        if self.watch(&asked.range()) { Lookup::Miss } else { Lookup::Bypass }
    }

    /// Keeps `region` if there is room for it once idle entries have gone, oldest first.
    pub fn insert(&mut self, key: Key, region: &Arc<R>) {
        if self.entries.contains_key(&key) {
            return;
        }
        while self.entries.len() >= self.bounds.entries
            || self.bytes + key.pinned() > self.bounds.bytes
        {
            let idle = self.entries.iter().filter(|(_, entry)| entry.is_idle());
            let Some((&oldest, _)) = idle.min_by_key(|(_, entry)| entry.last_use) else { return };
            self.entries.remove(&oldest);
            self.bytes -= oldest.pinned();
        }
        self.bytes += key.pinned();
        self.entries.insert(key, Entry { region: region.clone(), last_use: self.uses });
    }

    /// Drops the entries whose pages have changed.
    pub fn sweep(&mut self) {
        for change in self.monitor.changes() {
            remove(&mut self.entries, &mut self.bytes, |key, _| {
                overlap(&key.range(), &change.range)
            });
            if change.unmapped {
                self.watched.retain(|range| !overlap(range, &change.range));
            }
        }
    }

    /// Drops every entry that no transfer is using. True if there were any.
    pub fn shed(&mut self) -> bool {
        let before = self.bytes;
        remove(&mut self.entries, &mut self.bytes, |_, entry| entry.is_idle());
        self.bytes < before
    }

    pub fn forget(&mut self, user: u64) {
        remove(&mut self.entries, &mut self.bytes, |key, _| key.user == user);
    }

    fn watch(&mut self, range: &Range<usize>) -> bool {
        if self.watched.iter().any(|watched| covers(watched, range)) {
            return true;
        }
        self.refused.retain(|(_, when)| when.elapsed() < RETRY_AFTER);
        if self.refused.iter().any(|(refused, _)| overlap(refused, range)) {
            return false;
        }
        // Watching part of a mapping would split it, and the application's `mremap` of the whole
        // would then fail. Another thread may change the mappings around the buffer meanwhile,
        // so only a second look tells how far the watch really extends.
        let extent = private_extent(range).and_then(|whole| match self.monitor.watch(&whole) {
            Ok(()) => private_extent(range),
            Err(_) => Err(whole),
        });
        match &extent {
            Ok(whole) => {
                self.watched.retain(|watched| !covers(whole, watched));
                if self.watched.len() >= self.bounds.entries {
                    self.watched.remove(0);
                }
                self.watched.push(whole.clone());
            }
            Err(refused) => self.refused.push((refused.clone(), Instant::now())),
        }
        extent.is_ok()
    }
}

impl<R> Entry<R> {
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.region) == 1
    }
}

fn remove<R>(
    entries: &mut BTreeMap<Key, Entry<R>>,
    bytes: &mut usize,
    goes: impl Fn(&Key, &Entry<R>) -> bool,
) {
    entries.retain(|key, entry| {
        let gone = goes(key, entry);
        *bytes -= if gone { key.pinned() } else { 0 };
        !gone
    });
}

fn covers(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}
