//! The layout of a context's segment, and attaching other contexts' segments.
//!
//! The receiver owns the segment. It holds a header, an inbox that anybody may write, a few
//! private rings that busy senders claim, and cells for long frames. Its size does not depend on the number of peers.

use std::io;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use transport::fork::PerProcess;
use transport::{Fault, Identity, MAX_HEAD, bulk};

use crate::cells::{CELLS, Cell};
use crate::envelope::Envelope;
use crate::ring::{self, Intent, LINE, Memory, Word};
use crate::sysv::{self, Mapping};

const MAGIC: u64 = u64::from_le_bytes(*b"rsmlxshm");
const VERSION: u64 = 4;

/// What the inbox leaves room for: a tree or a butterfly over 1,024 ranks has as many partners.
pub const RINGS: usize = 10;

/// The longest body of a message's first frame, which the reader has to wait for.
pub const CHUNK: usize = 16 << 10;
/// Each frame costs both ends a pause in their copying, so long streams go in long ones.
pub const LONG_CHUNK: usize = 32 << 10;
pub const LONG_FRAME: usize = LONG_CHUNK + MAX_HEAD;

/// Takes frames of every length, each behind an envelope that names its sender.
pub type Inbox<'a> = Lane<'a, 1920, { LONG_FRAME + size_of::<Envelope>() }>;
/// Takes short frames from the one sender that has claimed it.
pub type Ring<'a> = Lane<'a, 128, { 1024 + MAX_HEAD }>;

const INBOX_AT: usize = 512 - CONTROL;
const RINGS_AT: usize = INBOX_AT + Inbox::LEN;
const CELLS_AT: usize = RINGS_AT + RINGS * Ring::LEN;
pub const LEN: usize = (CELLS_AT + CELLS as usize * Cell::LEN).next_multiple_of(4096);
const _: () = assert!(LEN <= 512 << 10 && size_of::<Header>() <= INBOX_AT);

/// Every field is atomic, because other processes can write any of them at any time. The first
/// four keep their places in every version.
#[repr(C)]
pub struct Header {
    magic: AtomicU64,
    version: AtomicU64,
    endpoint: AtomicU64,
    context: AtomicU64,
    /// The owner's proof of life.
    pub life: AtomicU64,
    /// Where the owner's private memory holds its endpoint id; see `cma`.
    pub cookie: AtomicU64,
    /// Whether the owner polls, sleeps or has closed; see `doorbell`.
    pub state: AtomicU32,
    pub bell: AtomicU32,
}

pub struct Segment {
    mapping: Mapping,
    /// The owner's process id in our namespace, or 0.
    pub pid: libc::pid_t,
}

/// Each segment is attached once in a process, since the number of mappings is limited.
static ATTACHED: PerProcess<Mutex<FxHashMap<sysv::Id, Weak<Segment>>>> = PerProcess::new();

impl Segment {
    pub fn create(who: Identity) -> io::Result<Arc<Self>> {
        let pid = rustix::process::getpid().as_raw_nonzero().get();
        let segment = Arc::new(Self { mapping: Mapping::create(LEN)?, pid });
        let header = segment.header();
        header.magic.store(MAGIC, Relaxed);
        header.version.store(VERSION, Relaxed);
        header.endpoint.store(who.endpoint, Relaxed);
        header.context.store(who.context.into(), Relaxed);
        ATTACHED.get().lock().insert(segment.id(), Arc::downgrade(&segment));
        Ok(segment)
    }

    /// Attaches segment `id` if it is `who`'s. That is the only test of whether a peer is local:
    /// on another host the same id is unused or somebody else's.
    pub fn attach(id: sysv::Id, who: Identity) -> Result<Arc<Self>, Fault> {
        let known = ATTACHED.get().lock().get(&id).and_then(Weak::upgrade);
        if let Some(segment) = known {
            return segment.header().check(who, LEN).map(|()| segment);
        }
        let status = Some(sysv::status(id)?).filter(|status| status.len >= size_of::<Header>());
        let status = status.ok_or(Fault::Unreachable)?;
        let mapping = Mapping::attach(id, status.len).map_err(|error| match error.kind() {
            io::ErrorKind::OutOfMemory => Fault::Exhausted,
            _ => Fault::Unreachable,
        })?;
        let segment = Arc::new(Self { mapping, pid: status.creator });
        segment.header().check(who, status.len)?;
        ATTACHED.get().lock().insert(id, Arc::downgrade(&segment));
        Ok(segment)
    }

    pub fn id(&self) -> sysv::Id {
        self.mapping.id
    }

    pub fn is_inherited(&self) -> bool {
        self.mapping.is_inherited()
    }

    #[inline(always)]
    pub fn header(&self) -> &Header {
        // SAFETY: the mapping is aligned and long enough, and any bytes make a `Header`.
        unsafe { self.mapping.start().cast().as_ref() }
    }

    #[inline(always)]
    pub fn inbox(&self) -> Inbox<'_> {
        // SAFETY: only a segment of `LEN` bytes leaves this module, and the inbox is inside that.
        Lane { start: unsafe { self.mapping.start().add(INBOX_AT) }, segment: PhantomData }
    }

    #[inline(always)]
    pub fn ring(&self, index: u8) -> Ring<'_> {
        let at = RINGS_AT + usize::from(index).min(RINGS - 1) * Ring::LEN;
        // SAFETY: as in `inbox`.
        Lane { start: unsafe { self.mapping.start().add(at) }, segment: PhantomData }
    }

    #[inline(always)]
    pub fn cell(&self, index: u8) -> Cell<'_> {
        let at = CELLS_AT + usize::from(index.min(CELLS - 1)) * Cell::LEN;
        // SAFETY: as in `inbox`.
        unsafe { Cell::new(self.mapping.start().add(at)) }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let mut attached = ATTACHED.get().lock();
        if attached.get(&self.id()).is_some_and(|known| known.strong_count() == 0) {
            attached.remove(&self.id());
        }
    }
}

/// A ring in a peer's segment, with the addresses that a send needs already worked out.
pub struct Claim {
    pub index: u8,
    ring: NonNull<u8>,
    header: NonNull<Header>,
    _mapped: Arc<Segment>,
}

// SAFETY: the pointers lead into the segment, which any thread may use.
unsafe impl Send for Claim {}

impl Claim {
    pub fn new(segment: Arc<Segment>, index: u8) -> Self {
        let (ring, header) = (segment.ring(index).start, segment.header().into());
        Self { index, ring, header, _mapped: segment }
    }

    #[inline(always)]
    pub fn ring(&self) -> Ring<'_> {
        Lane { start: self.ring, segment: PhantomData }
    }

    #[inline(always)]
    pub fn header(&self) -> &Header {
        // SAFETY: the segment stays mapped for as long as this lives.
        unsafe { self.header.as_ref() }
    }
}

impl Header {
    fn check(&self, who: Identity, len: usize) -> Result<(), Fault> {
        let found = [&self.magic, &self.endpoint, &self.context].map(|word| word.load(Relaxed));
        if found != [MAGIC, who.endpoint, who.context.into()] {
            return Err(Fault::Unreachable);
        }
        match self.version.load(Relaxed) {
            VERSION if len == LEN => Ok(()),
            version => {
                log::error!(
                    "peer {who} has shared memory of version {version} and {len} bytes, ours is \
                     version {VERSION} and {LEN} bytes: use one build of rsmlx for the whole job"
                );
                Err(Fault::Version)
            }
        }
    }
}

/// The consumer's word and the producers' words lie two lines apart, because CPUs fetch lines in
/// pairs.
const CONTROL: usize = 4 * LINE;

/// One ring's place in a segment.
#[derive(Clone, Copy)]
pub struct Lane<'a, const LINES: u64, const LONGEST: usize> {
    start: NonNull<u8>,
    segment: PhantomData<&'a Segment>,
}

impl<'a, const LINES: u64, const LONGEST: usize> Lane<'a, LINES, LONGEST> {
    const SPAN: usize = ring::lines(LONGEST) as usize * LINE;
    const LEN: usize = (CONTROL + LINES as usize * LINE + Self::SPAN).next_multiple_of(2 * LINE);

    #[inline(always)]
    fn line(position: u64) -> usize {
        CONTROL + (position % LINES) as usize * LINE
    }

    #[inline(always)]
    fn word(self, word: Word) -> &'a AtomicU64 {
        let at = match word {
            Word::Head => 0,
            Word::Holder => 2 * LINE,
            Word::Tail => 2 * LINE + 8,
            Word::SeenHead => 2 * LINE + 16,
            Word::Line(position) => Self::line(position),
        };
        // SAFETY: each of these is aligned and within the lane, which lives as long as `'a`.
        unsafe { self.start.add(at).cast().as_ref() }
    }

    #[inline(always)]
    fn bytes(self, position: u64, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= Self::SPAN);
        // SAFETY: the slack behind the last line leaves `SPAN` bytes after every line.
        unsafe { self.start.add(Self::line(position) + offset).as_ptr() }
    }
}

impl<const LINES: u64, const LONGEST: usize> Memory for Lane<'_, LINES, LONGEST> {
    const LINES: u64 = LINES;
    const LONGEST: usize = LONGEST;

    #[inline(always)]
    fn load(self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    #[inline(always)]
    fn store(self, word: Word, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    #[inline(always)]
    fn exchange_holder(self, from: u64, to: u64) -> Result<u64, u64> {
        self.word(Word::Holder).compare_exchange(from, to, Acquire, Relaxed)
    }

    #[inline(always)]
    fn write(self, position: u64, offset: usize, bytes: &[u8]) {
        let to = self.bytes(position, offset, bytes.len());
        // SAFETY: the range is in the lane, and the ring gives it to this producer alone.
        unsafe { transport::copy(bytes.as_ptr(), to, bytes.len()) };
    }

    #[inline(always)]
    fn prefetch(self, position: u64, count: u64, intent: Intent) {
        let first = self.bytes(position, 0, 0);
        for line in (0..count as usize).map(|line| first.wrapping_add(line * LINE)) {
            match intent {
                Intent::Read => bulk::fetch(line),
                Intent::Write => bulk::claim(line),
            }
        }
    }

    #[inline(always)]
    fn read<R>(self, position: u64, offset: usize, len: usize, f: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: the range is in the lane, and no producer writes it until it is released. One
        // that does so anyway changes only data: headers are copied out before they are checked.
        f(unsafe { std::slice::from_raw_parts(self.bytes(position, offset, len), len) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_attaches_only_for_its_owner_and_version() {
        let who = Identity::fresh();
        let segment = Segment::create(who).unwrap();
        let attach = |who| Segment::attach(segment.id(), who).map(|found| found.id());
        assert_eq!(attach(who), Ok(segment.id()));
        assert_eq!(attach(Identity::fresh()), Err(Fault::Unreachable));
        assert_eq!(attach(Identity { context: 1, ..who }), Err(Fault::Unreachable));
        segment.header().version.store(VERSION + 1, Relaxed);
        assert_eq!(attach(who), Err(Fault::Version));
    }

    #[test]
    fn a_segment_is_gone_with_its_last_user() {
        let id = Segment::create(Identity::fresh()).unwrap().id();
        assert!(sysv::status(id).is_err());
    }
}
