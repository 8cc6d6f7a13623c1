//! The posted receives and unexpected messages of one context, or of several that share them.

use std::collections::hash_map::Entry;
use std::mem::replace;
use std::sync::Arc;

use platform::{Destination, heap};
use rustc_hash::FxHashMap;

use super::{Label, Pattern, Posted, Unexpected};
use crate::error::Error;
use crate::flags::{Flags, Space};
use crate::iov::Destinations;
use crate::snapshot::{self, Kind, Listing};
use crate::table::Id;
use crate::wire::Envelope;

/// The source of a receive that takes a message from anybody.
pub const ANY_SOURCE: u64 = u64::MAX;

/// A multi-receive buffer is released when less than this is left, unless told otherwise.
const DEFAULT_MIN_MULTI_RECEIVE: usize = 64;

pub struct Receive {
    /// An index of the address vector, or [`ANY_SOURCE`].
    pub source: u64,
    pub buffers: Destinations,
    /// [`Flags::RECEIVE`], the space and the options.
    pub flags: Flags,
    pub context: usize,
    /// Held by a multi-receive buffer, and by each part cut from it. Parts can finish out of order,
    /// so whoever drops the last reports the buffer's release. It holds the buffer's full length.
    share: Option<Arc<usize>>,
}

impl Receive {
    #[inline(always)]
    pub fn new(source: u64, buffers: Destinations, flags: Flags, context: usize) -> Self {
        Self { source, buffers, flags, context, share: None }
    }

    fn take(&mut self) -> Self {
        Self { buffers: std::mem::take(&mut self.buffers), share: self.share.take(), ..*self }
    }

    /// [`Flags::MULTI_RECEIVE`] if the end of this receive releases a multi-receive buffer.
    #[inline]
    pub(crate) fn release(&mut self) -> Flags {
        let is_last = self.share.take().is_none_or(|share| Arc::into_inner(share).is_some());
        if is_last { self.flags & Flags::MULTI_RECEIVE } else { Flags::empty() }
    }

    /// Cuts room for a message from a multi-receive buffer. A buffer that has held others passes
    /// over a message that it would have to truncate.
    fn cut(&mut self, len: usize) -> Option<Self> {
        let Destinations::One(buffer) = &mut self.buffers else { return None };
        let is_unused = self.share.as_deref() == Some(&buffer.len());
        let part = (is_unused || len <= buffer.len()).then(|| buffer.split_front(len))?;
        Some(Self { buffers: Destinations::One(part), share: self.share.clone(), ..*self })
    }
}

/// A message that came before its receive.
struct Message {
    payload: Payload,
    data: u64,
    has_data: bool,
    member: u32,
}

const INLINE: usize = 22;

pub(crate) enum Payload {
    Inline(u8, [u8; INLINE]),
    Heap(Box<[u8]>),
    /// The context that it came to has more to do for it, and holds `held` of its bytes.
    Deferred {
        id: Id,
        len: usize,
        held: u32,
    },
}

const _: () = assert!(size_of::<Option<(Label, Message)>>() <= 56);

impl Payload {
    pub fn copy(bytes: &[u8]) -> Result<Self, Error> {
        let (mut inline, mut heap) = ([0; INLINE], Vec::new());
        if let Some(start) = inline.get_mut(..bytes.len()) {
            start.copy_from_slice(bytes);
            return Ok(Self::Inline(bytes.len() as u8, inline));
        }
        heap.try_reserve_exact(bytes.len())?;
        heap.extend_from_slice(bytes);
        Ok(Self::Heap(heap.into()))
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Inline(len, bytes) => &bytes[..usize::from(*len)],
            Self::Heap(bytes) => bytes,
            Self::Deferred { .. } => &[],
        }
    }

    /// The length of the message, and how much memory it takes.
    fn lens(&self) -> (usize, usize) {
        match *self {
            Self::Deferred { len, held, .. } => (len, held as usize),
            _ => (self.bytes().len(), self.bytes().len()),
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
        Self {
            label,
            data: message.has_data.then_some(message.data),
            len: message.payload.lens().0,
        }
    }
}

/// What became of a receive that was not simply queued. A context has to settle it.
pub struct Outcome {
    pub(crate) receive: Receive,
    pub(crate) fate: Fate,
    /// The member of a shared queue at which the message arrived, if there is a message.
    pub member: Option<u32>,
    /// What is left of a multi-receive buffer has to be posted again.
    pub has_rest: bool,
}

pub(crate) enum Fate {
    Matched(Summary, Payload),
    Seen(Summary),
    Released,
    Failed(Error),
}

impl Outcome {
    fn new(receive: Receive, fate: Fate, member: Option<u32>) -> Self {
        Self { receive, fate, member, has_rest: false }
    }
}

pub struct Receives {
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
        let (posted, unexpected, claimed) = Default::default();
        Self { posted, unexpected, claimed, kept: 0, min_multi_receive: DEFAULT_MIN_MULTI_RECEIVE }
    }
}

impl Receives {
    /// Whether a tagged receive with no options needs no more than
    /// [`push_tagged`](Self::push_tagged).
    #[inline(always)]
    pub(crate) fn is_clear(&self) -> bool {
        self.unexpected[Space::Tagged as usize].queue.is_empty()
            && self.posted[Space::Tagged as usize].queue.has_room()
    }

    #[inline(always)]
    pub(crate) fn push_tagged(&mut self, pattern: Pattern, receive: Receive) {
        self.posted[Space::Tagged as usize].queue.push((pattern, receive));
    }

    /// The buffer and context of the oldest receive for a message, if it has the flags `needed`,
    /// no options, and one buffer that holds `len`.
    #[inline(always)]
    pub(crate) fn take_plain(
        &mut self,
        space: Space,
        label: Label,
        len: usize,
        needed: Flags,
    ) -> Option<(Destination<'static>, usize)> {
        self.posted[space as usize].take_part(
            label,
            #[inline(always)]
            |receive| match receive {
                Receive {
                    buffers: Destinations::One(buffer), share: None, flags, context, ..
                } if len <= buffer.len() && flags.contains(needed) => {
                    Some((replace(buffer, Destination::EMPTY), *context))
                }
                _ => None,
            },
        )
    }

    #[inline(always)]
    pub(crate) fn has_posted(&self, space: Space) -> bool {
        !self.posted[space as usize].queue.is_empty()
    }

    /// Matches a receive against the messages that wait, or queues it and returns `None`. `sender`
    /// is an endpoint id, or 0 for any. After an error, `receive` is as it was.
    pub fn post(
        &mut self,
        sender: u64,
        tag: u64,
        ignore: u64,
        receive: &mut Receive,
    ) -> Result<Option<Outcome>, Error> {
        let pattern = Pattern { source: sender, tag, ignore };
        let (flags, space) = (receive.flags, Space::of(receive.flags) as usize);
        if flags.contains(Flags::CLAIM) && !flags.contains(Flags::PEEK) {
            let claimed = self.claimed.remove(&receive.context).ok_or(Error::Invalid)?;
            return Ok(Some(self.matched(receive.take(), claimed)));
        }
        if flags.contains(Flags::MULTI_RECEIVE) {
            // Once a part is cut, it is too late to refuse the rest.
            self.posted[space].queue.reserve()?;
            if receive.share.is_none() {
                let len = heap::has_room().then(|| receive.buffers.len()).ok_or(Error::NoMemory)?;
                receive.share = Some(Arc::new(len));
            }
        }
        let Some(at) = self.unexpected[space].find(&pattern) else {
            if flags.contains(Flags::PEEK) {
                return Ok(Some(Outcome::new(
                    receive.take(),
                    Fate::Failed(Error::NoMessage),
                    None,
                )));
            }
            self.posted[space].queue.reserve()?;
            self.posted[space].queue.push((pattern, receive.take()));
            return Ok(None);
        };
        let queue = &mut self.unexpected[space].queue;
        let (label, message) = queue.get_mut(at);
        let (summary, member) = (Summary::of(*label, message), Some(message.member));
        if flags.contains(Flags::PEEK) && !flags.contains(Flags::DISCARD) {
            if flags.contains(Flags::CLAIM) {
                self.claimed.try_reserve(1)?;
                let Entry::Vacant(entry) = self.claimed.entry(receive.context) else {
                    return Err(Error::Invalid);
                };
                entry.insert(queue.remove(at));
            }
            return Ok(Some(Outcome::new(receive.take(), Fate::Seen(summary), member)));
        }
        if !flags.contains(Flags::MULTI_RECEIVE) {
            let message = queue.remove(at);
            return Ok(Some(self.matched(receive.take(), message)));
        }
        let Some(part) = receive.cut(summary.len) else {
            return Ok(Some(Outcome::new(receive.take(), Fate::Released, member)));
        };
        let message = queue.remove(at);
        let has_rest = receive.buffers.len() >= self.min_multi_receive.max(1);
        receive.share.take_if(|_| !has_rest);
        Ok(Some(Outcome { has_rest, ..self.matched(part, message) }))
    }

    fn matched(&mut self, receive: Receive, (label, message): (Label, Message)) -> Outcome {
        self.kept -= message.payload.lens().1;
        let summary = Summary::of(label, &message);
        Outcome::new(receive, Fate::Matched(summary, message.payload), Some(message.member))
    }

    /// The oldest receive for a message. An error is a multi-receive buffer that it does not fit,
    /// which has left the queue.
    pub(crate) fn take(
        &mut self,
        space: Space,
        summary: &Summary,
    ) -> Option<Result<Receive, Receive>> {
        let posted = &mut self.posted[space as usize];
        let at = posted.find(summary.label)?;
        let (_, oldest) = posted.queue.get_mut(at);
        if !oldest.flags.contains(Flags::MULTI_RECEIVE) {
            return Some(Ok(posted.queue.remove(at).1));
        }
        let Some(part) = oldest.cut(summary.len) else {
            return Some(Err(posted.queue.remove(at).1));
        };
        if oldest.buffers.len() < self.min_multi_receive.max(1) {
            posted.queue.remove(at);
        }
        Some(Ok(part))
    }

    /// Queues an unexpected message, if `payload` gives one.
    pub(crate) fn keep(
        &mut self,
        space: Space,
        summary: &Summary,
        member: u32,
        payload: impl FnOnce() -> Result<Option<Payload>, Error>,
    ) -> Result<bool, Error> {
        let queue = &mut self.unexpected[space as usize].queue;
        queue.reserve()?;
        let Some(payload) = payload()? else { return Ok(false) };
        self.kept += payload.lens().1;
        let (data, has_data) = (summary.data.unwrap_or(0), summary.data.is_some());
        queue.push((summary.label, Message { payload, data, has_data, member }));
        Ok(true)
    }

    /// Withdraws a receive that was posted with `context`, if it has not been matched.
    pub(crate) fn cancel(&mut self, context: usize) -> Option<Receive> {
        let mut spaces = self.posted[..Space::Collective as usize].iter_mut();
        Some(spaces.find_map(|posted| posted.cancel(|receive| receive.context, context))?.1)
    }

    /// Withdraws the oldest receive that only `endpoint` could satisfy, from the space `first` on.
    pub(crate) fn withdraw_from(
        &mut self,
        endpoint: u64,
        first: Space,
    ) -> Option<(Pattern, Receive)> {
        self.posted[first as usize..].iter_mut().find_map(|posted| posted.withdraw_from(endpoint))
    }

    /// Withdraws the oldest of the receives that name no source.
    pub(crate) fn withdraw_any(&mut self) -> Option<(Pattern, Receive)> {
        self.withdraw_from(0, Space::Untagged)
    }

    /// How many messages wait for a receive.
    pub(crate) fn waiting(&self, space: Space) -> usize {
        self.unexpected[space as usize].queue.len()
    }

    /// Drops the messages from `source` that wait, or have been claimed.
    pub(crate) fn forget_from(&mut self, source: u64) {
        for unexpected in &mut self.unexpected {
            while let Some(at) = unexpected.find(&Pattern { source, tag: 0, ignore: u64::MAX }) {
                self.kept -= unexpected.queue.remove(at).1.payload.lens().1;
            }
        }
        for (_, (_, message)) in self.claimed.extract_if(|_, (label, _)| label.source == source) {
            self.kept -= message.payload.lens().1;
        }
    }

    pub(crate) fn tagged_stamp(&self) -> [u64; 3] {
        self.posted[Space::Tagged as usize].queue.stamp()
    }

    pub(crate) fn listings(&self) -> (Listing<snapshot::Posted>, Listing<snapshot::Unexpected>) {
        let spaces = [
            (Space::Tagged as usize, Kind::Tagged),
            (Space::Untagged as usize, Kind::Untagged),
            (Space::Collective as usize, Kind::Collective),
        ];
        let posted = spaces.iter().flat_map(|&(space, kind)| {
            self.posted[space].queue.iter().map(move |(pattern, receive)| snapshot::Posted {
                kind,
                source: Some(pattern.source).filter(|&source| source != 0),
                tag: pattern.tag,
                ignore: pattern.ignore,
                len: receive.buffers.len(),
            })
        });
        let unexpected = spaces.iter().flat_map(|&(space, kind)| {
            self.unexpected[space].queue.iter().map(move |(Label { source, tag }, message)| {
                snapshot::Unexpected {
                    kind,
                    source: *source,
                    tag: *tag,
                    len: message.payload.lens().0,
                }
            })
        });
        (
            Listing::of(self.posted.iter().map(|it| it.queue.len()).sum(), posted),
            Listing::of(self.unexpected.iter().map(|it| it.queue.len()).sum(), unexpected),
        )
    }

    /// The source of each directed receive, as an endpoint id and as an index.
    pub(crate) fn awaited(&self) -> impl Iterator<Item = (u64, u64)> {
        let all = self.posted.iter().flat_map(|posted| posted.queue.iter());
        all.map(|(pattern, receive)| (pattern.source, receive.source)).filter(|&(id, _)| id != 0)
    }
}
