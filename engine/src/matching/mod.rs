//! Pairing messages with receives: the oldest that fits, always.
//!
//! Both queues are plain lists while matches are found near the head. The first search that goes
//! deeper builds a hash index, which lasts until the queue empties. MPIs set ignore bits even on
//! exact receives, so the index is by [`Class`] of pattern, and wildcards hash like anything else.
//! An index for which there is no memory is dropped, and searches walk the list.

mod chains;
mod list;
#[cfg(test)]
mod tests;

pub use chains::Chains;
pub use list::Key;
use list::List;

use crate::Error;
use crate::room::Container;

/// How far a search walks before it turns to an index.
const SHALLOW: usize = 8;

/// How many classes of pattern the unexpected queue keeps an index for.
const INDEXES: usize = 4;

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

    fn class(&self) -> Class {
        Class { ignore: self.ignore, directed: self.source != 0 }
    }

    fn hash(&self) -> u32 {
        self.class().hash(Label { source: self.source, tag: self.tag })
    }
}

/// The patterns that look at the same bits of a label.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Class {
    ignore: u64,
    directed: bool,
}

impl Class {
    /// Equal for a pattern of this class and each label that it accepts.
    #[inline(always)]
    fn hash(self, label: Label) -> u32 {
        // Endpoint ids are random, so they need no mixing of their own.
        let source = if self.directed { label.source } else { 0 };
        let key = (source ^ label.tag & !self.ignore).wrapping_add(self.ignore);
        let product = u128::from(key) * 0x9e37_79b9_7f4a_7c15;
        let mixed = product as u64 ^ (product >> 64) as u64;
        (mixed ^ mixed >> 32) as u32
    }
}

/// What is posted.
pub trait Cancellable {
    /// The application's name for it.
    fn context(&self) -> usize;
}

/// How a receive is found when no message asks for it.
#[derive(Clone, Copy)]
pub enum By {
    Context,
    Source,
}

impl By {
    const ALL: [Self; 2] = [Self::Context, Self::Source];

    fn of(self, posting: &Posting<impl Cancellable>) -> u64 {
        match self {
            Self::Context => posting.value.context() as u64,
            Self::Source => posting.pattern.source,
        }
    }

    /// Contexts are mostly addresses at a fixed stride. This spreads those, and keeps neighbours
    /// in neighbouring buckets.
    fn hash(value: u64) -> u32 {
        (value ^ value >> 10 ^ value >> 20 ^ value >> 30) as u32
    }
}

/// Receives that wait for a message.
pub struct Posted<T> {
    list: List<Posting<T>>,
    postings: u64,
    chains: Chains,
    /// How many receives of each class are in `chains`; empty while there is no index.
    classes: Vec<(Class, u32)>,
    /// The index has been searched since it was built, so the next deep queue is likely to need
    /// one too. Building it while receives are posted spares the first message that wait.
    searched: bool,
    /// An index for each [`By`], from the first deep withdrawal until the queue empties.
    withdrawals: Option<Box<[Chains; 2]>>,
}

struct Posting<T> {
    pattern: Pattern,
    order: u64,
    value: T,
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        let (list, chains, classes) = Default::default();
        Self { list, postings: 0, chains, classes, searched: false, withdrawals: None }
    }
}

impl<T: Cancellable> Posted<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.list.len() == 0
    }

    #[inline(always)]
    pub fn fit_one(&mut self) -> Result<(), Error> {
        self.list.fit_one()
    }

    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, value: T) {
        self.postings += 1;
        let key = self.list.push(Posting { pattern, order: self.postings, value });
        if self.withdrawals.is_some() {
            self.index_for_withdrawal(key);
        }
        if !self.classes.is_empty() {
            self.index(key);
        } else if self.list.len() > SHALLOW && std::mem::take(&mut self.searched) {
            self.index_all();
        }
    }

    #[inline(always)]
    pub fn find(&mut self, label: Label) -> Option<Key> {
        match self.list.front()? {
            (key, first) if first.pattern.accepts(label) => Some(key),
            _ if self.classes.is_empty() => self.walk(label),
            _ => self.search(label),
        }
    }

    #[inline(never)]
    fn walk(&mut self, label: Label) -> Option<Key> {
        let near = self.list.iter().take(SHALLOW).find(|(_, p)| p.pattern.accepts(label));
        if near.is_some() || self.list.len() <= SHALLOW {
            return near.map(|(key, _)| key);
        }
        match self.index_all() {
            true => self.search(label),
            false => self.list.iter().find(|(_, p)| p.pattern.accepts(label)).map(|p| p.0),
        }
    }

    #[inline(always)]
    fn search(&mut self, label: Label) -> Option<Key> {
        self.searched = true;
        let mut oldest = None;
        for (class, _) in &self.classes {
            let accepts = |key| self.list[key].pattern.accepts(label);
            if let Some(key) = self.chains.find(class.hash(label), accepts)
                && oldest.is_none_or(|oldest| self.list[key].order < self.list[oldest].order)
            {
                oldest = Some(key);
            }
        }
        oldest
    }

    /// False if the index had to be dropped. So too for the next.
    #[inline(never)]
    fn index_all(&mut self) -> bool {
        let mut next = self.list.front().map(|(key, _)| key);
        while let Some(key) = next.filter(|&key| self.index(key)) {
            next = self.list.after(key);
        }
        next.is_none()
    }

    #[inline(never)]
    fn index(&mut self, key: Key) -> bool {
        let pattern = self.list[key].pattern;
        if self.classes.fit(1).and_then(|()| self.chains.push(pattern.hash(), key)).is_err() {
            (self.chains, self.classes) = Default::default();
            return false;
        }
        match self.classes.iter_mut().find(|(class, _)| *class == pattern.class()) {
            Some((_, count)) => *count += 1,
            None => self.classes.push((pattern.class(), 1)),
        }
        true
    }

    #[inline(always)]
    fn unindex(&mut self, key: Key) {
        self.chains.remove(key);
        let class = self.list[key].pattern.class();
        if let Some(at) = self.classes.iter().position(|(other, _)| *other == class) {
            self.classes[at].1 -= 1;
            if self.classes[at].1 == 0 {
                self.classes.swap_remove(at);
            }
        }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: Key) -> &mut T {
        &mut self.list[key].value
    }

    #[inline(always)]
    pub fn remove(&mut self, key: Key) -> T {
        if !self.classes.is_empty() {
            self.unindex(key);
        }
        if self.withdrawals.is_some() {
            self.unindex_for_withdrawal(key);
        }
        self.list.remove(key).value
    }

    /// Removes a receive whose context or source is `value`: the oldest, or else any.
    pub fn withdraw(&mut self, by: By, value: u64) -> Option<(Pattern, T)> {
        let wanted = |(_, posting): &(Key, &Posting<T>)| by.of(posting) == value;
        // Receives from one source have to leave in their order.
        let newest = self.list.back().filter(|_| matches!(by, By::Context));
        let near = self.list.iter().take(SHALLOW).chain(newest).find(wanted).map(|(key, _)| key);
        let key = near.or_else(|| self.search_by(by, value))?;
        Some((self.list[key].pattern, self.remove(key)))
    }

    fn search_by(&mut self, by: By, value: u64) -> Option<Key> {
        if self.withdrawals.is_none() && self.list.len() > SHALLOW {
            let [contexts, sources] = By::ALL.map(|by| {
                let entries =
                    self.list.iter().map(|(key, posting)| (By::hash(by.of(posting)), key));
                Chains::of(self.list.len(), entries).ok()
            });
            self.withdrawals = contexts.zip(sources).map(|both| Box::new(both.into()));
        }
        let wanted = |key| by.of(&self.list[key]) == value;
        match &self.withdrawals {
            Some(indexes) => indexes[by as usize].find(By::hash(value), wanted),
            None => self.list.iter().map(|(key, _)| key).find(|&key| wanted(key)),
        }
    }

    #[cold]
    fn index_for_withdrawal(&mut self, key: Key) {
        let posting = &self.list[key];
        self.withdrawals.take_if(|indexes| {
            By::ALL
                .iter()
                .any(|&by| indexes[by as usize].push(By::hash(by.of(posting)), key).is_err())
        });
    }

    #[cold]
    fn unindex_for_withdrawal(&mut self, key: Key) {
        self.withdrawals.take_if(|indexes| {
            indexes.iter_mut().for_each(|index| index.remove(key));
            self.list.len() == 1
        });
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Key, &Pattern, &T)> {
        self.list.iter().map(|(key, posting)| (key, &posting.pattern, &posting.value))
    }
}

/// Messages that wait for a receive.
pub struct Unexpected<T> {
    list: List<(Label, T)>,
    /// The most recently used is last.
    indexes: Vec<(Class, Chains)>,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self { list: List::default(), indexes: Vec::new() }
    }
}

impl<T> Unexpected<T> {
    pub fn push(&mut self, label: Label, value: T) {
        let key = self.list.push((label, value));
        self.list.grow_early();
        self.indexes.retain_mut(|(class, chains)| chains.push(class.hash(label), key).is_ok());
    }

    pub fn fit_a_poll(&mut self) -> Result<(), Error> {
        self.list.fit_a_poll()
    }

    #[inline(always)]
    pub fn find(&mut self, pattern: &Pattern) -> Option<Key> {
        match self.list.front()? {
            (key, (label, _)) if pattern.accepts(*label) => Some(key),
            _ => self.search(pattern),
        }
    }

    #[inline(never)]
    fn search(&mut self, pattern: &Pattern) -> Option<Key> {
        let class = pattern.class();
        match self.indexes.iter().position(|(indexed, _)| *indexed == class) {
            Some(at) => self.indexes[at..].rotate_left(1),
            None => {
                let near = self.list.iter().take(SHALLOW).find(|(_, m)| pattern.accepts(m.0));
                if near.is_some() || self.list.len() <= SHALLOW {
                    return near.map(|(key, _)| key);
                }
                if self.indexes.len() == INDEXES {
                    self.indexes.remove(0);
                }
                let entries = self.list.iter().map(|(key, (label, _))| (class.hash(*label), key));
                let Ok(chains) = Chains::of(self.list.len(), entries) else {
                    return self.list.iter().find(|(_, m)| pattern.accepts(m.0)).map(|m| m.0);
                };
                self.indexes.push((class, chains));
            }
        }
        let (_, chains) = self.indexes.last()?;
        chains.find(pattern.hash(), |key| pattern.accepts(self.list[key].0))
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.list.len() == 0
    }

    pub fn pop(&mut self) -> Option<(Label, T)> {
        self.list.front().map(|(key, _)| key).map(|key| self.remove(key))
    }

    pub fn get(&self, key: Key) -> &(Label, T) {
        &self.list[key]
    }

    pub fn remove(&mut self, key: Key) -> (Label, T) {
        let (label, value) = self.list.remove(key);
        if self.is_empty() {
            self.indexes.clear();
        }
        self.indexes.iter_mut().for_each(|(_, chains)| chains.remove(key));
        (label, value)
    }
}
