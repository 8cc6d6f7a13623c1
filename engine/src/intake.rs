//! The short way in: a whole tagged message, a plain receive, and a completion that goes straight
//! into the array of the application's read. Other frames are passed on to `arrival`.

use std::mem::MaybeUninit;

use transport::{Fault, Identity, Peer, Run, Sink, Token};

use crate::context::{Core, Waiter};
use crate::express::Landing;
use crate::matching::Label;
use crate::receives::Summary;
use crate::wire::{Envelope, Frame};
use crate::{CompletionQueue, Flags, Reporter};

/// The longest format of C entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Entry {
    pub context: usize,
    pub flags: Flags,
    pub len: usize,
    pub buffer: usize,
    pub data: u64,
    pub tag: u64,
}

impl Entry {
    #[inline(always)]
    fn of_receive(context: usize, Envelope { tag, data, .. }: Envelope, len: usize) -> Self {
        let has_data = if data.is_some() { Flags::DATA } else { Flags::empty() };
        let flags = Flags::TAGGED | Flags::RECEIVE | has_data;
        Self { context, flags, len, buffer: 0, data: data.unwrap_or(0), tag }
    }
}

/// The array of a read that is under way. It takes entries only while its queue holds none, so
/// they are older than any that the queue holds afterwards.
#[derive(Default)]
pub struct Outlet<'a> {
    queue: Option<&'a CompletionQueue>,
    slots: &'a mut [MaybeUninit<Entry>],
    filled: usize,
}

impl<'a> Outlet<'a> {
    #[inline(always)]
    pub fn new(queue: &'a CompletionQueue, slots: &'a mut [MaybeUninit<Entry>]) -> Self {
        Self { queue: Some(queue), slots, filled: 0 }
    }

    /// How many slots, from the first on, have been written.
    #[inline(always)]
    pub fn filled(&self) -> usize {
        self.filled
    }

    /// Whether the read has entries to return, whatever a poll brings.
    pub(crate) fn has_queued(&self) -> bool {
        self.queue.is_some_and(|queue| !queue.is_empty())
    }

    /// If the next receive may be reported here: the flags that it needs, and the free slots.
    #[inline(always)]
    fn open(&mut self, reporter: &mut Reporter) -> Option<(Flags, &mut [MaybeUninit<Entry>])> {
        Some((reporter.bypass(self.queue?)?, self.slots.get_mut(self.filled..)?))
    }
}

/// What a context lends to its transport for one poll.
pub(crate) struct Intake<'a, 'o> {
    core: &'a mut Core,
    outlet: &'a mut Outlet<'o>,
    /// A receive has completed.
    served: bool,
}

impl<'a, 'o> Intake<'a, 'o> {
    #[inline(always)]
    pub fn new(core: &'a mut Core, outlet: &'a mut Outlet<'o>) -> Self {
        Self { core, outlet, served: false }
    }

    /// Completes a plain receive, if `frame` is a whole message for one.
    #[inline(always)]
    fn take_plain(&mut self, from: Peer, frame: &[u8]) -> Option<()> {
        let Self { core, outlet, served } = self;
        let (envelope, body) = Frame::decode_tagged(frame)?;
        let summary = Summary::new(core.links[from].who.endpoint, envelope, body.len());
        let mut receives = core.receives.lock();
        let Landing { buffer, context, flags } =
            match receives.express.take(summary.label, body.len(), Flags::empty()) {
                Some(plain) => plain.landing,
                None => receives.take_plain(summary.label, body.len(), Flags::empty())?,
            };
        drop(receives);
        *served = true;
        buffer.part(0, body.len()).fill_from_frame(body);
        if let Some((needed, [slot, ..])) = outlet.open(&mut core.reporter)
            && flags.contains(needed)
        {
            slot.write(Entry::of_receive(context, envelope, body.len()));
            outlet.filled += 1;
        } else {
            // Spelling the flags out lets the compiler drop the cases that they rule out.
            let flags = Flags::TAGGED | Flags::RECEIVE | flags & Flags::COMPLETION;
            core.reporter.received(core.describe(context, flags, &summary), flags);
        }
        Some(())
    }
}

impl Core {
    /// Takes any other frame. True if it is known to have ended a receive.
    #[inline(never)]
    fn take_other(&mut self, from: Peer, frame: &[u8]) -> bool {
        self.take_chunk(from, frame).unwrap_or_else(|| {
            self.on_frame(from, frame);
            false
        })
    }
}

/// Completes messages from `source` into `slots` for as long as `take` has a receive for them.
/// Returns how many.
#[inline(always)]
fn complete_run(
    source: u64,
    run: &mut impl Run,
    slots: &mut [MaybeUninit<Entry>],
    mut take: impl FnMut(Label, usize) -> Option<Landing>,
) -> usize {
    for (filled, slot) in slots.iter_mut().enumerate() {
        let taken = run.offer(
            #[inline(always)]
            |frame| {
                let (envelope, body) = Frame::decode_tagged(frame)?;
                let entry = Entry::of_receive(0, envelope, body.len());
                let Landing { buffer, context, .. } =
                    take(Label { source, tag: entry.tag }, body.len())?;
                slot.write(Entry { context, ..entry });
                buffer.fill(body);
                Some(())
            },
        );
        if taken.is_none() {
            return filled;
        }
    }
    slots.len()
}

impl Sink for Intake<'_, '_> {
    fn met(&mut self, peer: Peer, who: Identity) {
        self.core.links.introduce(peer, who);
        self.core.routes.welcome(who);
    }

    #[inline(always)]
    fn frame(&mut self, from: Peer, frame: &[u8]) {
        if self.take_plain(from, frame).is_none() {
            self.served |= self.core.take_other(from, frame);
        }
    }

    #[inline(always)]
    fn run(&mut self, from: Peer, run: &mut impl Run) {
        let Self { core, outlet, .. } = self;
        let (Some((needed, slots)), Some(link)) =
            (outlet.open(&mut core.reporter), core.links.get(from))
        else {
            return;
        };
        let Some(mut receives) = core.receives.try_lock() else { return };
        let source = link.who.endpoint;
        // Two loops, so that the express one makes no call and keeps its state in registers.
        outlet.filled += match receives.express.len() {
            0 => complete_run(source, run, slots, |label, len| {
                receives.take_plain(label, len, needed)
            }),
            posted => {
                // A look at a frame that nothing can take would fetch a line that the peer is at.
                let most = posted.min(slots.len());
                complete_run(source, run, &mut slots[..most], |label, len| {
                    receives.express.take(label, len, needed).map(|plain| plain.landing)
                })
            }
        };
    }

    #[inline(always)]
    fn has_answers(&self) -> bool {
        self.core.links.any_ready()
    }

    /// An application whose last receive has completed is about to post another. A message that we
    /// took in before that would be copied twice, which slows us enough for the next to be early too.
    #[inline(always)]
    fn has_enough(&self) -> bool {
        self.served && !self.core.receives.lock().has_tagged()
    }

    fn wants_one(&self) -> bool {
        self.core.receives.lock().express.len() == 1
    }

    #[inline]
    fn done(&mut self, token: Token) {
        let core = &mut *self.core;
        match token.into() {
            Waiter::Receipt(id) => {
                if let Some(receipt) = core.receipts.remove(id) {
                    core.links[receipt.peer].passive -= 1;
                    core.reporter.transmitted(receipt.context, receipt.flags);
                }
            }
            Waiter::Outgoing(id) => core.finish_outgoing(id, Ok(())),
            Waiter::Incoming(id) => core.on_copied(id, true),
        }
    }

    fn refused(&mut self, token: Token) {
        if let Waiter::Incoming(id) = token.into() {
            self.core.on_copied(id, false);
        }
    }

    fn lost(&mut self, peer: Peer, cause: Fault) {
        self.core.on_lost(peer, cause);
    }
}
