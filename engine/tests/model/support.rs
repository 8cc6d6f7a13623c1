//! A context with a queue, and short ways to post to it. Every test of the engine shares this file.

use std::sync::Arc;

use engine::{
    Action, Binding, CompletionQueue, Config, Context, Destinations, Entry, Error, Flags, Nothing,
    Receive, Regions, Request, Sources,
};
use platform::{Lock, Shared, Threading};
use transport::{Identity, Transport};

/// Memory that is never freed, for tests that run on one thread.
pub fn leak(bytes: Vec<u8>) -> Shared {
    let bytes = bytes.leak();
    // SAFETY: nothing else refers to it.
    unsafe { Shared::new(bytes.as_mut_ptr(), bytes.len()) }
}

pub fn sources(parts: &[Shared]) -> Sources {
    parts.iter().map(|part| part.source()).collect()
}

pub fn destinations(parts: &[Shared]) -> Result<Destinations, Error> {
    Destinations::new(parts.iter().map(|part| part.destination()))
}

/// How an operation ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct End {
    pub entry: Entry,
    /// `None` if the entry went straight to the reader's array, which has no place for it.
    pub source: Option<u64>,
    pub result: Result<(), Error>,
    pub overflow: usize,
}

impl End {
    pub fn take_all(queue: &CompletionQueue) -> Vec<Self> {
        let mut ends = Vec::new();
        let end = |completion: &engine::Completion| End {
            entry: completion.entry,
            source: Some(completion.source),
            result: completion.failure.map_or(Ok(()), |failure| Err(failure.error)),
            overflow: completion.failure.map_or(0, |failure| failure.overflow),
        };
        while queue.read(64, |_, next| ends.push(end(next))) != Err(Nothing::Empty) {
            ends.extend(queue.read_failure().map(|(next, _)| end(&next)));
        }
        ends
    }
}

pub struct Node<T> {
    pub context: Context<T>,
    pub regions: Arc<Regions>,
    pub queue: Arc<CompletionQueue>,
    /// Oldest first, until a test takes them.
    pub ends: Vec<End>,
}

impl<T: Transport> Node<T> {
    pub fn new(who: Identity, transport: T, config: Config) -> Self {
        let regions = Arc::new(Regions::new(Threading::SHARED));
        let mut context =
            Context::new(who, transport, config, regions.clone(), Arc::<Lock<_>>::default());
        let queue = Arc::new(CompletionQueue::new(Threading::SHARED));
        context.reporter_of(None).transmit = Binding::new(&queue, false);
        context.reporter_of(None).receive = Binding::new(&queue, false);
        Self { context, regions, queue, ends: Vec::new() }
    }

    pub fn poll(&mut self) {
        self.context.progress();
        self.collect();
    }

    /// Moves the queue's entries to `ends`.
    pub fn collect(&mut self) {
        self.ends.extend(End::take_all(&self.queue));
    }

    /// Sends by the general path.
    pub fn send(
        &mut self,
        to: u64,
        parts: &[Shared],
        tag: u64,
        data: u64,
        flags: Flags,
        context: usize,
    ) -> Result<(), Error> {
        let (local, action) = (sources(parts), Action::Send { tag });
        self.context.submit(&mut Request { to, local, action, data, flags, context })
    }

    /// Posts a receive by the general path.
    pub fn post(
        &mut self,
        source: u64,
        parts: &[Shared],
        tag: u64,
        ignore: u64,
        flags: Flags,
        context: usize,
    ) -> Result<(), Error> {
        self.context.receive(
            tag,
            ignore,
            &mut Receive::new(source, destinations(parts)?, flags, context),
        )
    }

    pub fn counter(&self, name: &str) -> u64 {
        let mut found = None;
        self.context.counters(&mut |key, value| found = found.or((key == name).then_some(value)));
        found.unwrap()
    }
}
