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
use super::maps::private_mappings;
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

    fn pages(&self) -> Range<usize> {
        let page = rustix::param::page_size();
        self.start / page * page..self.end.div_ceil(page).saturating_mul(page)
    }

    fn pinned(&self) -> usize {
        self.pages().len()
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
    /// Where each mapping that is private, anonymous and watched ends, by where it starts.
    /// Forgetting one is harmless.
    watched: BTreeMap<usize, usize>,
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
        let pages = asked.pages();
        let fits = pages.len() <= self.bounds.bytes;
        if !(settled && fits && (self.is_watched(&pages) || self.watch(&pages))) {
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
        found.map_or(Lookup::Miss, |entry| {
            entry.last_use = self.uses;
            Lookup::Hit(entry.region.clone())
        })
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
                cut(&mut self.watched, &change.range);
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

    fn is_watched(&self, pages: &Range<usize>) -> bool {
        let mut at = pages.start;
        while at < pages.end {
            match self.watched.range(..=at).next_back() {
                Some((_, &end))
                    if end > at && self.monitor.is_watching(&(at..end.min(pages.end))) =>
                {
                    at = end
                }
                _ => return false,
            }
        }
        true
    }

    fn watch(&mut self, pages: &Range<usize>) -> bool {
        self.refused.retain(|(_, when)| when.elapsed() < RETRY_AFTER);
        if self.refused.iter().any(|(refused, _)| overlap(refused, pages)) {
            return false;
        }
        let started = self.start_watching(pages);
        started.map_err(|refused| self.refused.push((refused, Instant::now()))).is_ok()
    }

    /// Watches whole mappings: watching part of one would split it, and the application's `mremap`
    /// of the whole would then fail.
    fn start_watching(&mut self, pages: &Range<usize>) -> Result<(), Range<usize>> {
        for mapping in private_mappings(pages)? {
            if !self.monitor.is_watching(&mapping) {
                remove(&mut self.entries, &mut self.bytes, |key, _| {
                    overlap(&key.range(), &mapping)
                });
            }
            self.monitor.watch(&mapping).map_err(|_| mapping)?;
        }
        if self.watched.len() >= 2 * self.bounds.entries {
            self.watched.clear();
        }
        // Another thread may have changed the mappings around the buffer meanwhile, so only a
        // second look tells how far the watch really extends.
        for mapping in private_mappings(pages)? {
            cut(&mut self.watched, &mapping);
            self.watched.insert(mapping.start, mapping.end);
        }
        Ok(())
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

/// Takes `hole` out of a set of ranges that do not overlap.
fn cut(ranges: &mut BTreeMap<usize, usize>, hole: &Range<usize>) {
    while let Some((&start, &end)) = ranges.range(..hole.end).next_back()
        && end > hole.start
    {
        ranges.remove(&start);
        let remnants = [(start, hole.start), (hole.end, end)];
        ranges.extend(remnants.into_iter().filter(|(start, end)| start < end));
    }
}

fn covers(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}
