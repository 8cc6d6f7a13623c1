//! The posted receives and unexpected messages of one context, or of several that share them.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use transport::Peer;

use crate::express::{Express, Landing, Plain};
use crate::flags::Space;
use crate::matching::{By, Cancellable, Key, Label, Pattern, Posted, Unexpected};
use crate::room::{Container, require_reserve};
use crate::wire::{Envelope, Offer};
use crate::{Buffers, Error, Flags};

/// The source of a receive that takes a message from anybody.
pub const ANY_SOURCE: u64 = u64::MAX;

/// A multi-receive buffer is released when less than this is left, unless told otherwise.
const DEFAULT_MIN_MULTI_RECEIVE: usize = 64;

pub struct Receive {
    pub(crate) context: usize,
    pub(crate) flags: Flags,
    pub(crate) buffers: Buffers,
    /// An index of the address vector, or [`ANY_SOURCE`].
    pub(crate) source: u64,
    /// Held by a multi-receive buffer once it is in use, and by each part cut from it. Parts can
    /// finish out of order, so whoever drops the last reports the buffer's release.
    pub(crate) share: Option<Arc<()>>,
}

impl Receive {
    /// `flags` holds [`Flags::RECEIVE`], the space and the options.
    #[inline(always)]
    pub fn new(buffers: Buffers, source: u64, flags: Flags, context: usize) -> Self {
        Self { context, flags, buffers, source, share: None }
    }

    /// [`Flags::MULTI_RECEIVE`] if the end of this receive releases a multi-receive buffer.
    pub(crate) fn release(&mut self) -> Flags {
        let last = self.share.take().is_none_or(|share| Arc::into_inner(share).is_some());
        if last { self.flags & Flags::MULTI_RECEIVE } else { Flags::empty() }
    }

    /// Cuts room for a message from a multi-receive buffer. A buffer that has held others passes
    /// over a message that it would have to truncate.
    fn carve(&mut self, len: usize) -> Option<Self> {
        if len > self.buffers.len() && self.share.is_some() {
            return None;
        }
        let part = Buffers::One(self.buffers.run(0, usize::MAX).part(0, len));
        self.buffers = Buffers::One(self.buffers.run(0, usize::MAX).part(len, usize::MAX));
        let share = Some(self.share.get_or_insert_default().clone());
        Some(Self { buffers: part, share, ..*self })
    }
}

impl Cancellable for Receive {
    fn context(&self) -> usize {
        self.context
    }
}

impl From<Plain> for Receive {
    #[inline(always)]
    fn from(Plain { landing: Landing { buffer, context, flags }, source, .. }: Plain) -> Self {
        Self::new(Buffers::One(buffer), source, flags, context)
    }
}

/// A message that came before its receive.
pub(crate) struct Message {
    pub payload: Payload,
    data: u64,
    has_data: bool,
    member: u32,
}

const INLINE: usize = 22;

pub(crate) enum Payload {
    Inline(u8, [u8; INLINE]),
    Heap(Box<[u8]>),
    Offered(Box<Offered>),
}

const _: () = assert!(size_of::<(Label, Message)>() <= 56);

/// A message of which the sender still has a part, or may.
pub(crate) struct Offered {
    /// The member of a shared queue whose transport `peer` belongs to.
    pub member: u32,
    pub peer: Peer,
    pub generation: u32,
    pub offer: Offer,
    /// What has come so far.
    pub bytes: Vec<u8>,
}

impl Payload {
    pub fn copy(bytes: &[u8]) -> Self {
        if bytes.len() <= INLINE {
            let mut inline = [0; INLINE];
            inline[..bytes.len()].copy_from_slice(bytes);
            return Self::Inline(bytes.len() as u8, inline);
        }
        Self::Heap(bytes.into())
    }

    /// The bytes that are here.
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Inline(len, bytes) => &bytes[..usize::from(*len)],
            Self::Heap(bytes) => bytes,
            Self::Offered(offered) => &offered.bytes,
        }
    }

    /// The length of the whole message.
    pub fn len(&self) -> usize {
        match self {
            Self::Offered(offered) => offered.offer.len,
            _ => self.bytes().len(),
        }
    }
}

/// What a receive's completion says of its message.
#[derive(Clone, Copy)]
pub(crate) struct Summary {
    pub label: Label,
    pub data: Option<u64>,
    pub len: usize,
}

impl Summary {
    #[inline(always)]
    pub fn new(source: u64, envelope: Envelope, len: usize) -> Self {
        Self { label: Label { source, tag: envelope.tag }, data: envelope.data, len }
    }

    fn of(label: Label, message: &Message) -> Self {
        Self { label, data: message.has_data.then_some(message.data), len: message.payload.len() }
    }
}

/// What became of a receive that was not simply queued. A context has to settle it.
pub struct Outcome {
    pub(crate) receive: Receive,
    pub(crate) fate: Fate,
    /// The member of a shared queue at which the message arrived, if there is a message.
    pub member: Option<u32>,
    /// What is left of a multi-receive buffer, to post again.
    pub rest: Option<Receive>,
}

pub(crate) enum Fate {
    Matched(Summary, Payload),
    Seen(Summary),
    Released,
    Failed(Error),
}

impl Outcome {
    fn new(receive: Receive, fate: Fate, member: Option<u32>) -> Self {
        Self { receive, fate, member, rest: None }
    }
}

pub struct Receives {
    pub(crate) express: Express,
    /// Reached through [`Self::posted`].
    posted: [Posted<Receive>; 3],
    unexpected: [Unexpected<Message>; 3],
    /// Messages that a peek has set aside, by the context that will come for each.
    claimed: FxHashMap<usize, (Label, Message)>,
    /// The payload bytes in `unexpected` and `claimed`.
    pub(crate) kept: usize,
    pub min_multi_receive: usize,
}

impl Default for Receives {
    fn default() -> Self {
        let (express, posted, unexpected, claimed) = Default::default();
        Self {
            express,
            posted,
            unexpected,
            claimed,
            kept: 0,
            min_multi_receive: DEFAULT_MIN_MULTI_RECEIVE,
        }
    }
}

impl Receives {
    /// Puts a receive in the express lane, if that is all that posting it takes.
    #[inline(always)]
    pub(crate) fn post_plain(&mut self, receive: Plain) -> bool {
        self.unexpected[Space::Tagged as usize].is_empty()
            && self.posted[Space::Tagged as usize].is_empty()
            && self.express.push(receive)
    }

    /// Whether any tagged receive is posted.
    #[inline(always)]
    pub(crate) fn has_tagged(&self) -> bool {
        !self.express.is_empty() || !self.posted[Space::Tagged as usize].is_empty()
    }

    /// As [`Express::take`], for the oldest receive that accepts a tagged message.
    #[inline(never)]
    pub(crate) fn take_plain(
        &mut self,
        label: Label,
        len: usize,
        needed: Flags,
    ) -> Option<Landing> {
        let posted = self.posted_in(Space::Tagged);
        let key = posted.find(label)?;
        let Receive { buffers: Buffers::One(buffer), context, flags, .. } = *posted.get_mut(key)
        else {
            return None;
        };
        let landing = Landing { buffer, context, flags };
        (Express::suits(flags) && landing.fits(len, needed)).then(|| {
            // It owns nothing, which the compiler cannot know.
            std::mem::forget(posted.remove(key));
            landing
        })
    }

    /// The posted receives of each space, with those of the express lane among them.
    #[inline(always)]
    fn posted(&mut self) -> &mut [Posted<Receive>; 3] {
        if !self.express.is_empty() {
            self.leave_express();
        }
        &mut self.posted
    }

    #[inline(never)]
    fn leave_express(&mut self) {
        while let Some(plain) = self.express.pop() {
            self.posted[Space::Tagged as usize].push(plain.pattern, plain.into());
        }
    }

    /// The same for one space. Only the tagged one disturbs the express lane.
    #[inline(always)]
    fn posted_in(&mut self, space: Space) -> &mut Posted<Receive> {
        let all = if space == Space::Tagged { self.posted() } else { &mut self.posted };
        &mut all[space as usize]
    }

    fn queue(&mut self, pattern: Pattern, receive: Receive) -> Result<(), Error> {
        if matches!(receive.buffers, Buffers::Many(_)) {
            require_reserve()?;
        }
        let posted = self.posted_in(Space::of(receive.flags));
        posted.fit_one()?;
        posted.push(pattern, receive);
        Ok(())
    }

    pub(crate) fn fit_a_poll(&mut self) -> Result<(), Error> {
        self.unexpected.iter_mut().try_for_each(Unexpected::fit_a_poll)
    }

    /// Matches a receive against the messages that wait, or queues it and returns `None`.
    pub fn post(
        &mut self,
        pattern: Pattern,
        mut receive: Receive,
    ) -> Result<Option<Outcome>, Error> {
        let (flags, space) = (receive.flags, Space::of(receive.flags) as usize);
        if flags.contains(Flags::CLAIM) && !flags.contains(Flags::PEEK) {
            let claimed = self.claimed.remove(&receive.context).ok_or(Error::Invalid)?;
            return Ok(Some(self.matched(receive, claimed)));
        }
        let Some(key) = self.unexpected[space].find(&pattern) else {
            if flags.contains(Flags::PEEK) {
                return Ok(Some(Outcome::new(receive, Fate::Failed(Error::NoMessage), None)));
            }
            return self.queue(pattern, receive).map(|()| None);
        };
        let (label, message) = self.unexpected[space].get(key);
        let (summary, member) = (Summary::of(*label, message), Some(message.member));
        if flags.contains(Flags::PEEK) && !flags.contains(Flags::DISCARD) {
            if flags.contains(Flags::CLAIM) {
                self.claimed.fit(1)?;
                let Entry::Vacant(entry) = self.claimed.entry(receive.context) else {
                    return Err(Error::Invalid);
                };
                entry.insert(self.unexpected[space].remove(key));
            }
            return Ok(Some(Outcome::new(receive, Fate::Seen(summary), member)));
        }
        let mut rest = None;
        if flags.contains(Flags::MULTI_RECEIVE) {
            // Once a part is cut, it is too late to refuse the rest.
            self.posted[space].fit_one()?;
            let Some(part) = receive.carve(summary.len) else {
                return Ok(Some(Outcome::new(receive, Fate::Released, member)));
            };
            rest = Some(std::mem::replace(&mut receive, part)).filter(|rest| self.has_room(rest));
        }
        let message = self.unexpected[space].remove(key);
        Ok(Some(Outcome { rest, ..self.matched(receive, message) }))
    }

    fn matched(&mut self, receive: Receive, (label, message): (Label, Message)) -> Outcome {
        self.kept -= message.payload.bytes().len();
        let summary = Summary::of(label, &message);
        Outcome::new(receive, Fate::Matched(summary, message.payload), Some(message.member))
    }

    fn has_room(&self, multi: &Receive) -> bool {
        multi.buffers.len() >= self.min_multi_receive.max(1)
    }

    /// The oldest receive for a message. Multi-receive buffers that it does not fit go to `full`.
    #[inline(always)]
    pub(crate) fn take(
        &mut self,
        space: Space,
        summary: &Summary,
        full: impl FnMut(Receive),
    ) -> Option<Receive> {
        if space == Space::Tagged
            && let Some(plain) = self.express.take(summary.label, summary.len, Flags::empty())
        {
            return Some((*plain).into());
        }
        let posted = self.posted_in(space);
        let key = posted.find(summary.label)?;
        match posted.get_mut(key).flags.contains(Flags::MULTI_RECEIVE) {
            false => Some(posted.remove(key)),
            true => self.take_part(space, key, *summary, full),
        }
    }

    #[inline(never)]
    fn take_part(
        &mut self,
        space: Space,
        mut key: Key,
        summary: Summary,
        mut full: impl FnMut(Receive),
    ) -> Option<Receive> {
        let (posted, min) = (&mut self.posted[space as usize], self.min_multi_receive.max(1));
        while posted.get_mut(key).flags.contains(Flags::MULTI_RECEIVE) {
            if let Some(part) = posted.get_mut(key).carve(summary.len) {
                if posted.get_mut(key).buffers.len() < min {
                    posted.remove(key);
                }
                return Some(part);
            }
            full(posted.remove(key));
            key = posted.find(summary.label)?;
        }
        Some(posted.remove(key))
    }

    pub(crate) fn keep(&mut self, space: Space, summary: &Summary, payload: Payload, member: u32) {
        self.kept += payload.bytes().len();
        let (data, has_data) = (summary.data.unwrap_or(0), summary.data.is_some());
        self.unexpected[space as usize]
            .push(summary.label, Message { payload, data, has_data, member });
    }

    /// Withdraws a receive that was posted with `context`, if it has not been matched.
    pub fn cancel(&mut self, context: usize) -> Option<Outcome> {
        let spaces = &mut self.posted()[..Space::Collective as usize];
        let withdraw = |posted: &mut Posted<_>| posted.withdraw(By::Context, context as u64);
        let (_, receive) = spaces.iter_mut().find_map(withdraw)?;
        Some(Outcome::new(receive, Fate::Failed(Error::Canceled), None))
    }

    /// Withdraws the oldest receive that only `endpoint` could satisfy, from the space `first` on.
    pub(crate) fn withdraw_from(
        &mut self,
        endpoint: u64,
        first: Space,
    ) -> Option<(Pattern, Receive)> {
        let mut spaces = Space::ALL[first as usize..].iter();
        spaces.find_map(|&space| self.posted_in(space).withdraw(By::Source, endpoint))
    }

    /// Gives up every message that waits, and returns those whose senders wait for an answer.
    pub(crate) fn refuse_all(&mut self) -> impl Iterator<Item = Box<Offered>> + use<> {
        let queues = std::mem::take(&mut self.unexpected).into_iter();
        let waiting = queues.flat_map(|mut queue| std::iter::from_fn(move || queue.pop()));
        self.kept = 0;
        waiting.chain(std::mem::take(&mut self.claimed).into_values()).filter_map(|(_, message)| {
            if let Payload::Offered(offered) = message.payload { Some(offered) } else { None }
        })
    }

    /// The source of each directed receive, as an endpoint id and as an index.
    pub(crate) fn awaited(&mut self) -> impl Iterator<Item = (u64, u64)> {
        let all = self.posted().iter().flat_map(Posted::iter);
        all.map(|(_, pattern, receive)| (pattern.source, receive.source)).filter(|&(id, _)| id != 0)
    }
}
