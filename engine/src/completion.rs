//! Completion queues and counters, and the rules for which of them hears of an operation.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use transport::{Lock, Threading};

use crate::collective::Event;
use crate::room::Container;
use crate::{Error, Flags};

/// A source that is unknown or was not asked for.
pub const NO_SOURCE: u64 = u64::MAX;

/// Each format of C entry is a prefix of this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Completion {
    pub context: usize,
    pub flags: Flags,
    pub len: usize,
    pub buffer: usize,
    pub data: u64,
    pub tag: u64,
    pub source: u64,
}

impl Completion {
    #[inline(always)]
    pub fn new(context: usize, flags: Flags) -> Self {
        Self { context, flags, len: 0, buffer: 0, data: 0, tag: 0, source: NO_SOURCE }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    pub completion: Completion,
    pub error: Error,
    /// The bytes of a truncated message that did not fit.
    pub overflow: usize,
}

/// Grows as needed, so it never overflows. Errors keep their place among the other entries.
pub struct CompletionQueue {
    entries: Lock<Entries>,
    /// Whether there is any entry. It changes under the lock, and spares an idle reader that.
    occupied: AtomicBool,
}

#[derive(Default)]
struct Entries {
    all: VecDeque<Completion>,
    failures: VecDeque<Failure>,
    sleeper: Option<Waker>,
}

/// Why a read took nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nothing {
    Empty,
    FailureIsNext,
}

impl CompletionQueue {
    pub fn new(threading: Threading) -> Self {
        let all = VecDeque::with_capacity(128);
        let entries = Lock::new(threading, Entries { all, ..Entries::default() });
        Self { entries, occupied: false.into() }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        !self.occupied.load(Relaxed)
    }

    #[inline(always)]
    pub fn push(&self, completion: Completion) {
        let mut entries = self.entries.lock();
        entries.all.push_back(completion);
        entries.all.grow_early();
        self.occupied.store(true, Relaxed);
        wake(&mut entries.sleeper);
    }

    pub fn fail(&self, failure: Failure) {
        let mut entries = self.entries.lock();
        entries.all.push_back(Completion::new(0, Flags::FAILED));
        entries.failures.push_back(failure);
        entries.all.grow_early();
        entries.failures.grow_early();
        self.occupied.store(true, Relaxed);
        wake(&mut entries.sleeper);
    }

    pub(crate) fn fit_a_poll(&self) -> Result<(), Error> {
        let mut entries = self.entries.lock();
        entries.all.fit_a_poll()?;
        entries.failures.fit_a_poll()
    }

    /// Hands up to `count` entries to `each` with their positions, stopping at an error.
    #[inline(always)]
    pub fn read(
        &self,
        count: usize,
        mut each: impl FnMut(usize, &Completion),
    ) -> Result<usize, Nothing> {
        let mut entries = self.entries.lock();
        let mut taken = 0;
        loop {
            let nothing = match entries.all.front() {
                None => {
                    self.occupied.store(false, Relaxed);
                    Nothing::Empty
                }
                Some(next) if next.flags == Flags::FAILED => Nothing::FailureIsNext,
                Some(_) if taken == count => return Ok(taken),
                Some(next) => {
                    each(taken, next);
                    entries.all.pop_front();
                    taken += 1;
                    continue;
                }
            };
            return if taken == 0 { Err(nothing) } else { Ok(taken) };
        }
    }

    /// Takes the next entry if it is an error.
    pub fn read_failure(&self) -> Option<Failure> {
        let mut entries = self.entries.lock();
        entries.all.pop_front_if(|next| next.flags == Flags::FAILED)?;
        self.occupied.store(!entries.all.is_empty(), Relaxed);
        entries.failures.pop_front()
    }

    /// Asks for `waker` to be woken by the next entry. False if there is one already.
    pub fn arm(&self, waker: &Waker) -> bool {
        let mut entries = self.entries.lock();
        entries.sleeper = Some(waker.clone());
        entries.all.is_empty()
    }
}

#[inline(always)]
pub(crate) fn wake(sleeper: &mut Option<Waker>) {
    #[cold]
    fn now(sleeper: &mut Option<Waker>) {
        sleeper.take().into_iter().for_each(Waker::wake);
    }
    if sleeper.is_some() {
        now(sleeper);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub successes: u64,
    pub errors: u64,
}

pub struct Counter(Lock<(Counts, Option<Waker>)>);

impl Counter {
    pub fn new(threading: Threading) -> Self {
        Self(Lock::new(threading, Default::default()))
    }

    pub fn get(&self) -> Counts {
        self.0.lock().0
    }

    pub fn update(&self, change: impl FnOnce(&mut Counts)) {
        let (counts, sleeper) = &mut *self.0.lock();
        change(counts);
        wake(sleeper);
    }

    /// Asks for `waker` to be woken by the next change, and returns the counts before it.
    pub fn arm(&self, waker: &Waker) -> Counts {
        let (counts, sleeper) = &mut *self.0.lock();
        *sleeper = Some(waker.clone());
        *counts
    }

    #[inline(never)]
    pub fn count(&self, success: bool) {
        self.update(|counts| {
            let count = if success { &mut counts.successes } else { &mut counts.errors };
            *count = count.wrapping_add(1);
        });
    }
}

/// One direction's completion queue.
#[derive(Clone, Default)]
pub struct Binding {
    pub queue: Option<Arc<CompletionQueue>>,
    /// Successes get an entry only if they ask for one.
    pub selective: bool,
}

/// Where a context's operations are reported.
#[derive(Default)]
pub struct Reporter {
    pub transmit: Binding,
    pub receive: Binding,
    /// For reads, writes, receives, sends, remote reads and remote writes: the order of their flags.
    counters: [Option<Arc<Counter>>; 6],
    /// The finished [`Flags::COLLECTIVE`] messages.
    pub(crate) internal: VecDeque<Event>,
    pub(crate) failures: u64,
}

impl Reporter {
    /// The counter's place for `event`, which holds one of the six directions.
    #[inline(always)]
    pub fn counter(&mut self, event: Flags) -> &mut Option<Arc<Counter>> {
        let first = Flags::READ.bits().trailing_zeros();
        &mut self.counters[((event.bits() >> first).trailing_zeros() as usize).min(5)]
    }

    /// Reports the success of an operation that this context began.
    #[inline(always)]
    pub(crate) fn transmitted(&mut self, context: usize, flags: Flags) {
        if flags.contains(Flags::COLLECTIVE) {
            return self.collective_event(context, Ok((0, 0)));
        }
        if let Some(queue) = self.transmit.wants(flags) {
            queue.push(Completion::new(context, flags.shown()));
        }
        if let Some(counter) = self.counter(flags) {
            counter.count(true);
        }
    }

    /// Reports a success on the receiving side, for an operation that was posted with `asked`.
    #[inline(always)]
    pub(crate) fn received(&mut self, completion: Completion, asked: Flags) {
        if asked.contains(Flags::COLLECTIVE) {
            return self.collective_event(completion.context, Ok((completion.tag, completion.len)));
        }
        if let Some(queue) = self.receive.wants(asked) {
            queue.push(completion);
        }
        if let Some(counter) = self.counter(completion.flags) {
            counter.count(true);
        }
    }

    /// If the next entry of `queue`, and nothing else, would report a receive: the flags that the
    /// receive needs for that.
    #[inline(always)]
    pub(crate) fn bypass(&mut self, queue: &CompletionQueue) -> Option<Flags> {
        let ours = self.receive.queue.as_deref().is_some_and(|ours| std::ptr::eq(ours, queue));
        (ours && queue.is_empty() && self.counter(Flags::RECEIVE).is_none())
            .then_some(if self.receive.selective { Flags::COMPLETION } else { Flags::empty() })
    }

    /// Writes an entry that stands for no transfer, and so is not counted.
    pub(crate) fn note(&self, result: Result<Completion, Failure>) {
        match (&self.receive.queue, result) {
            (Some(queue), Ok(completion)) => queue.push(completion),
            (Some(queue), Err(failure)) => queue.fail(failure),
            (None, _) => {}
        }
    }

    #[cold]
    pub(crate) fn failed(&mut self, completion: Completion, error: Error, overflow: usize) {
        self.failures += 1;
        if completion.flags.contains(Flags::COLLECTIVE) {
            return self.collective_event(completion.context, Err(error));
        }
        let inbound = completion.flags.contains(Flags::RECEIVE);
        if let Some(queue) = if inbound { &self.receive.queue } else { &self.transmit.queue } {
            queue.fail(Failure { completion, error, overflow });
        }
        if let Some(counter) = self.counter(completion.flags) {
            counter.count(false);
        }
    }

    /// Reports the end of an operation that has no more to say than its flags.
    pub fn finished(&mut self, context: usize, flags: Flags, result: Result<(), Error>) {
        match result {
            Ok(()) => self.transmitted(context, flags),
            Err(error) => self.failed(Completion::new(context, flags.shown()), error, 0),
        }
    }

    #[cold]
    pub(crate) fn collective_event(
        &mut self,
        operation: usize,
        result: Result<(u64, usize), Error>,
    ) {
        self.internal.push_back(Event { operation, result });
    }

    /// Reports a whole collective to the application, where its sends are reported.
    pub(crate) fn collected(&mut self, context: usize, asked: Flags, result: Result<(), Error>) {
        let completion = Completion::new(context, Flags::COLLECTIVE);
        match (result, self.transmit.wants(asked), &self.transmit.queue) {
            (Ok(()), Some(queue), _) => queue.push(completion),
            (Err(error), _, Some(queue)) => queue.fail(Failure { completion, error, overflow: 0 }),
            _ => {}
        }
        if let Some(counter) = self.counter(Flags::SEND) {
            counter.count(result.is_ok());
        }
    }

    /// Whether anybody will hear of the success of a send.
    #[inline(always)]
    pub(crate) fn hears_of_send(&mut self, flags: Flags) -> bool {
        self.transmit.wants(flags).is_some()
            || self.counter(Flags::SEND).is_some()
            || flags.contains(Flags::COLLECTIVE)
    }
}

impl Binding {
    #[inline(always)]
    fn wants(&self, flags: Flags) -> Option<&CompletionQueue> {
        let wanted = !self.selective || flags.contains(Flags::COMPLETION);
        self.queue.as_deref().filter(|_| wanted && !flags.contains(Flags::SILENT))
    }
}
