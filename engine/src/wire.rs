//! The engine's frames, as docs/protocol.md specifies them.
//!
//! A frame is little-endian 64-bit words and then a body. The first word holds the kind, a byte of
//! flags and a 48-bit id. Decoding trusts nothing and copies every word out before using it.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use smallvec::SmallVec;
use transport::{Address, MAX_HEAD, Window};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use crate::flags::Space;
use crate::table::Id;
use crate::{Flags, MAX_SPANS, Span};

pub type Spans = SmallVec<[Span; MAX_SPANS]>;

/// The most that a message sends unasked, which its receiver may have to hold.
pub(crate) const MAX_AHEAD: usize = 1 << 20;

const WHOLE: u8 = 1;
const START: u8 = 2;
const MORE: u8 = 3;
const PULL: u8 = 4;
const DATA: u8 = 5;
const REPLY: u8 = 6;
const DONE: u8 = 7;
const WRITE: u8 = 8;
const READ: u8 = 9;
const ATOMIC: u8 = 10;
const THROTTLE: u8 = 11;
const ALIAS: u8 = 12;
const LOCATE: u8 = 13;
const LOCATED: u8 = 14;

/// The low three bits of the flags hold a message's space or a request's number of spans.
const COUNT: u8 = 0b111;
const HAS_DATA: u8 = 1 << 3;
const HAS_WINDOW: u8 = 1 << 4;
const FETCHES: u8 = 1 << 5;
const CONFIRM: u8 = 1 << 6;

/// What a message's receive will report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub space: Space,
    pub tag: u64,
    pub data: Option<u64>,
}

/// The start of a message that takes more than one frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Offer {
    pub id: Id,
    pub len: usize,
    /// How much comes unasked: in this frame and in the `More` frames behind it.
    pub ahead: usize,
    pub window: Option<Window>,
    /// The sender waits for `Done`, however the data moves.
    pub confirm: bool,
}

/// A request to touch the receiver's regions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Access {
    pub id: Id,
    pub spans: Spans,
    pub data: Option<u64>,
    pub window: Option<Window>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    Whole(Envelope),
    Start(Envelope, Offer),
    /// The next bytes of the sender's latest `Start` or `Write`.
    More,
    /// Asks for a range of transfer `id`, in `Data` frames for `answer`.
    Pull {
        id: Id,
        answer: Id,
        offset: usize,
        end: usize,
    },
    Data {
        id: Id,
        offset: usize,
    },
    /// Bytes that a read or a fetching atomic asked for.
    Reply {
        id: Id,
        offset: usize,
    },
    Done {
        id: Id,
        status: u8,
    },
    Write(Access),
    Read(Access),
    Atomic {
        access: Access,
        op: u8,
        datatype: u8,
        fetches: bool,
    },
    /// Whether to keep the data of messages back until they are matched.
    Throttle(bool),
    /// The socket at which the sender answers look-ups. The body is its address.
    Alias(SocketAddr),
    /// Asks a scalable endpoint for the address of one of its receive contexts.
    Locate(u16),
    /// The body is that address, or empty if there is no such context.
    Located(u16),
}

#[inline(always)]
fn first_word(kind: u8, flags: u8, id: Id) -> u64 {
    u64::from(kind) | u64::from(flags) << 8 | id << 16
}

#[inline(always)]
fn flag(set: bool, bit: u8) -> u8 {
    if set { bit } else { 0 }
}

impl Envelope {
    #[inline(always)]
    pub fn new(flags: Flags, tag: u64, data: u64) -> Self {
        Self { space: Space::of(flags), tag, data: flags.contains(Flags::DATA).then_some(data) }
    }

    /// The head of a `Whole` frame, but for the data.
    #[inline(always)]
    pub fn whole(&self) -> [U64; 2] {
        [first_word(WHOLE, self.flags(), 0).into(), self.tag.into()]
    }

    #[inline(always)]
    fn flags(&self) -> u8 {
        self.space as u8 | flag(self.data.is_some(), HAS_DATA)
    }
}

/// Room to encode a frame, less its body. It is filled in place, since the compiler would copy all
/// of it at each step.
#[derive(Default)]
pub(crate) struct Head {
    words: [U64; MAX_HEAD / 8],
    len: usize,
}

impl Head {
    #[inline(always)]
    fn begin(&mut self, kind: u8, flags: u8, id: Id) -> &mut Self {
        self.and([first_word(kind, flags, id)])
    }

    #[inline(always)]
    fn and(&mut self, words: impl IntoIterator<Item = impl Into<U64>>) -> &mut Self {
        for word in words {
            self.words[self.len] = word.into();
            self.len += 1;
        }
        self
    }

    #[inline(always)]
    fn and_window(&mut self, window: Option<Window>) -> &mut Self {
        match window {
            Some(Window { address, key }) => self.and([address, key]),
            None => self,
        }
    }

    #[inline(always)]
    fn access(&mut self, kind: u8, flags: u8, access: &Access) -> &mut Self {
        let flags = flags
            | access.spans.len() as u8
            | flag(access.data.is_some(), HAS_DATA)
            | flag(access.window.is_some(), HAS_WINDOW);
        self.begin(kind, flags, access.id);
        for span in &access.spans {
            self.and([span.address, span.len, span.key]);
        }
        self.and(access.data).and_window(access.window)
    }
}

impl Frame {
    #[inline(always)]
    pub fn encode<'a>(&self, head: &'a mut Head) -> &'a [u8] {
        let head = match *self {
            Self::Whole(envelope) => {
                head.begin(WHOLE, envelope.flags(), 0).and([envelope.tag]).and(envelope.data)
            }
            Self::Start(envelope, Offer { id, len, ahead, window, confirm }) => head
                .begin(
                    START,
                    envelope.flags() | flag(confirm, CONFIRM) | flag(window.is_some(), HAS_WINDOW),
                    id,
                )
                .and([envelope.tag])
                .and(envelope.data)
                .and([len as u64, ahead as u64])
                .and_window(window),
            Self::More => head.and(Self::more()),
            Self::Pull { id, answer, offset, end } => {
                head.begin(PULL, 0, id).and([answer, offset as u64, end as u64])
            }
            Self::Data { id, offset } => head.and(Self::data(id, offset)),
            Self::Reply { id, offset } => head.begin(REPLY, 0, id).and([offset as u64]),
            Self::Done { id, status } => head.and([U64::from_bytes(Self::done(id, status))]),
            Self::Write(ref access) => head.access(WRITE, 0, access),
            Self::Read(ref access) => head.access(READ, 0, access),
            Self::Atomic { ref access, op, datatype, fetches } => head
                .access(ATOMIC, flag(fetches, FETCHES), access)
                .and([u64::from(op) | u64::from(datatype) << 8]),
            Self::Throttle(on) => head.begin(THROTTLE, on.into(), 0),
            Self::Alias(socket) => {
                let ip = match socket.ip() {
                    IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
                    IpAddr::V6(ip) => ip.to_bits(),
                };
                head.begin(ALIAS, 0, socket.port().into()).and([ip as u64, (ip >> 64) as u64])
            }
            Self::Locate(context) => head.begin(LOCATE, 0, context.into()),
            Self::Located(context) => head.begin(LOCATED, 0, context.into()),
        };
        head.words[..head.len].as_bytes()
    }

    /// The envelope and body of a whole, tagged message; `None` for anything else.
    #[inline(always)]
    pub fn decode_tagged(bytes: &[u8]) -> Option<(Envelope, &[u8])> {
        let plain = first_word(WHOLE, Space::Tagged as u8, 0);
        let ([first, tag], rest) = <[U64; 2]>::read_from_prefix(bytes).ok()?;
        let (first, tag, mut words) = (first.get(), tag.get(), Words(rest));
        let data = match first ^ plain {
            0 => None,
            other if other == first_word(0, HAS_DATA, 0) => Some(words.next()?),
            _ => return None,
        };
        Some((Envelope { space: Space::Tagged, tag, data }, words.0))
    }

    /// The offset, id and body of a `Data` frame, or of a `More` frame, which has no offset.
    #[inline(always)]
    pub fn decode_chunk(bytes: &[u8]) -> Option<(Option<usize>, Id, &[u8])> {
        let mut words = Words(bytes);
        match words.first()? {
            (MORE, _, id) => Some((None, id, words.0)),
            (DATA, _, id) => Some((Some(words.len()?), id, words.0)),
            _ => None,
        }
    }

    /// The head of a `More` frame.
    #[inline(always)]
    pub fn more() -> [U64; 1] {
        [first_word(MORE, 0, 0).into()]
    }

    /// The head of a `Data` frame.
    #[inline(always)]
    pub fn data(id: Id, offset: usize) -> [U64; 2] {
        [first_word(DATA, 0, id), offset as u64].map(U64::new)
    }

    /// All of a `Done` frame.
    #[inline(always)]
    pub fn done(id: Id, status: u8) -> [u8; 8] {
        first_word(DONE, status, id).to_le_bytes()
    }

    /// The head of a `Write` of one span, with no data word and no window.
    #[inline(always)]
    pub fn plain_write(id: Id, span: Span) -> [U64; 4] {
        [first_word(WRITE, 1, id), span.address, span.len, span.key].map(U64::new)
    }

    /// The id, span and body of such a frame, if it holds all of the span's bytes and there are any.
    #[inline(always)]
    pub fn decode_plain_write(bytes: &[u8]) -> Option<(Id, Span, &[u8])> {
        let mut words = Words(bytes);
        let (WRITE, 1, id) = words.first()? else { return None };
        let span = Span { address: words.next()?, len: words.next()?, key: words.next()? };
        (span.len != 0 && span.len == words.0.len() as u64).then_some((id, span, words.0))
    }

    #[inline(always)]
    pub fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let mut words = Words(bytes);
        let (kind, flags, id) = words.first()?;
        let frame = match kind {
            WHOLE => Self::Whole(words.envelope(flags)?),
            START => {
                let (envelope, len, ahead) = (words.envelope(flags)?, words.len()?, words.len()?);
                let offer = Offer {
                    id,
                    len,
                    ahead,
                    window: words.window(flags)?,
                    confirm: flags & CONFIRM != 0,
                };
                let sound = words.0.len() <= ahead && ahead <= len.min(MAX_AHEAD);
                sound.then_some(Self::Start(envelope, offer))?
            }
            MORE => Self::More,
            PULL => {
                Self::Pull { id, answer: words.next()?, offset: words.len()?, end: words.len()? }
            }
            DATA => Self::Data { id, offset: words.len()? },
            REPLY => Self::Reply { id, offset: words.len()? },
            DONE => Self::Done { id, status: flags },
            WRITE => Self::Write(words.access(flags, id)?),
            READ => Self::Read(words.access(flags, id)?),
            ATOMIC => {
                let (access, how) = (words.access(flags, id)?, words.next()?);
                let fetches = flags & FETCHES != 0;
                Self::Atomic { access, op: how as u8, datatype: (how >> 8) as u8, fetches }
            }
            THROTTLE => Self::Throttle(flags != 0),
            ALIAS => {
                let ip = u128::from(words.next()?) | u128::from(words.next()?) << 64;
                Address::parse(words.0).ok()?;
                Self::Alias(SocketAddr::new(Ipv6Addr::from_bits(ip).to_canonical(), id as u16))
            }
            LOCATE => Self::Locate(id as u16),
            LOCATED => Self::Located(id as u16),
            _ => return None,
        };
        Some((frame, words.0))
    }
}

/// The part of a frame that has not been read yet.
struct Words<'a>(&'a [u8]);

impl Words<'_> {
    #[inline(always)]
    fn next(&mut self) -> Option<u64> {
        let (word, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u64::from_le_bytes(*word))
    }

    #[inline(always)]
    fn first(&mut self) -> Option<(u8, u8, Id)> {
        self.next().map(|word| (word as u8, (word >> 8) as u8, word >> 16))
    }

    /// A length or offset, small enough that adding two cannot overflow.
    #[inline(always)]
    fn len(&mut self) -> Option<usize> {
        isize::try_from(self.next()?).ok().map(isize::cast_unsigned)
    }

    #[inline(always)]
    fn data(&mut self, flags: u8) -> Option<Option<u64>> {
        if flags & HAS_DATA == 0 { Some(None) } else { self.next().map(Some) }
    }

    fn window(&mut self, flags: u8) -> Option<Option<Window>> {
        if flags & HAS_WINDOW == 0 {
            return Some(None);
        }
        Some(Some(Window { address: self.next()?, key: self.next()? }))
    }

    #[inline(always)]
    fn envelope(&mut self, flags: u8) -> Option<Envelope> {
        let space = *Space::ALL.get(usize::from(flags & COUNT))?;
        Some(Envelope { space, tag: self.next()?, data: self.data(flags)? })
    }

    fn access(&mut self, flags: u8, id: Id) -> Option<Access> {
        let mut spans = Spans::new();
        for _ in 0..Some(usize::from(flags & COUNT)).filter(|&count| count <= MAX_SPANS)? {
            spans.push(Span { address: self.next()?, len: self.next()?, key: self.next()? });
        }
        Some(Access { id, spans, data: self.data(flags)?, window: self.window(flags)? })
    }
}
