//! The layout of one ring in a segment.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed};

use platform::copy;

use crate::ring::{self, Intent, LINE, Memory, Word};

/// The consumer's word and the producers' words lie two lines apart, because CPUs fetch lines in
/// pairs.
pub const CONTROL: usize = 4 * LINE;

/// A ring in memory that other processes write.
#[derive(Clone, Copy)]
pub struct Fifo<'a, const LINES: u64, const LONGEST: usize> {
    start: NonNull<u8>,
    memory: PhantomData<&'a AtomicU64>,
}

impl<'a, const LINES: u64, const LONGEST: usize> Fifo<'a, LINES, LONGEST> {
    const SPAN: usize = ring::lines(LONGEST) as usize * LINE;
    pub const LEN: usize =
        (CONTROL + LINES as usize * LINE + Self::SPAN).next_multiple_of(2 * LINE);

    /// # Safety
    /// `start` is aligned to a line, and [`LEN`](Self::LEN) bytes there stay mapped for `'a`.
    #[inline(always)]
    pub unsafe fn new(start: NonNull<u8>) -> Self {
        Self { start, memory: PhantomData }
    }

    pub fn start(self) -> NonNull<u8> {
        self.start
    }

    #[inline(always)]
    fn line(position: u64) -> usize {
        CONTROL + (position % LINES) as usize * LINE
    }

    #[inline(always)]
    fn word(self, word: Word) -> &'a AtomicU64 {
        let at = match word {
            Word::Head => 0,
            Word::Lock => 2 * LINE,
            Word::Tail => 2 * LINE + 8,
            Word::SeenHead => 2 * LINE + 16,
            Word::Line(position) => Self::line(position),
        };
        // SAFETY: each of these is aligned and within the FIFO, which lives as long as `'a`.
        unsafe { self.start.add(at).cast().as_ref() }
    }

    #[inline(always)]
    fn bytes(self, position: u64, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= Self::SPAN);
        // SAFETY: the slack behind the last line leaves `SPAN` bytes after every line.
        unsafe { self.start.add(Self::line(position) + offset).as_ptr() }
    }
}

impl<const LINES: u64, const LONGEST: usize> Memory for Fifo<'_, LINES, LONGEST> {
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
    fn exchange_lock(self, from: u64, to: u64) -> Result<u64, u64> {
        self.word(Word::Lock).compare_exchange(from, to, Acquire, Relaxed)
    }

    #[inline(always)]
    fn write(self, position: u64, offset: usize, bytes: &[u8]) {
        let to = self.bytes(position, offset, bytes.len());
        // SAFETY: the range is in the FIFO, and the ring gives it to this producer alone.
        unsafe { copy::short(bytes.as_ptr(), to, bytes.len()) };
    }

    #[inline(always)]
    fn prefetch(self, position: u64, count: u64, intent: Intent) {
        let first = self.bytes(position, 0, 0);
        for line in (0..count as usize).map(|line| first.wrapping_add(line * LINE)) {
            match intent {
                Intent::Read => copy::prefetch(line),
                Intent::Write => copy::prefetch_for_write(line),
            }
        }
    }

    #[inline(always)]
    fn read<R>(self, position: u64, offset: usize, len: usize, f: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: the range is in the FIFO, and no producer writes it until it is released. One
        // that does so anyway changes only data: headers are copied out before they are checked.
        f(unsafe { std::slice::from_raw_parts(self.bytes(position, offset, len), len) })
    }
}

/// These run on the heap, so that Miri can check them.
#[cfg(test)]
mod tests {
    use std::cell::UnsafeCell;
    use std::thread::{scope, yield_now};

    use super::*;
    use crate::ring::{Consumer, Kind, Producer, ProducerLock};

    type Small<'a> = Fifo<'a, 8, 200>;

    #[repr(align(64))]
    struct Heap(UnsafeCell<[u8; Small::LEN]>);

    // SAFETY: it is used only as a FIFO.
    unsafe impl Sync for Heap {}

    impl Heap {
        fn new() -> Box<Self> {
            Box::new(Self([0; Small::LEN].into()))
        }

        fn fifo(&self) -> Small<'_> {
            // SAFETY: it is aligned, and of that length.
            unsafe { Fifo::new(NonNull::from(&self.0).cast()) }
        }
    }

    fn body(sequence: u16) -> Vec<u8> {
        (0..usize::from(sequence) * 37 % 200).map(|n| n as u8 ^ sequence as u8).collect()
    }

    fn push(producer: &mut Producer, fifo: Small, sender: u8, sequence: u16) -> bool {
        producer.push(fifo, sequence, Kind::Inline, [&[], &[sender], &body(sequence)]).is_some()
    }

    /// Runs `send` for each record of each sender until it succeeds, and checks what arrives.
    fn carry(senders: u8, send: impl Fn(Small, &mut Producer, u8, u16) -> bool + Sync) {
        let (heap, send, each) = (&*Heap::new(), &send, if cfg!(miri) { 40 } else { 5000 });
        scope(|scope| {
            for sender in 0..senders {
                scope.spawn(move || {
                    let mut own = Producer::resume(heap.fifo());
                    for sequence in 0..each {
                        while !send(heap.fifo(), &mut own, sender, sequence) {
                            yield_now();
                        }
                    }
                });
            }
            let (fifo, mut consumer) = (heap.fifo(), Consumer::default());
            let mut received = vec![0; senders.into()];
            while received.iter().any(|&count| count < each) {
                let Some(record) = consumer.watch(fifo) else {
                    yield_now();
                    continue;
                };
                consumer.read(fifo, record, |bytes| {
                    let next = &mut received[usize::from(bytes[0])];
                    assert_eq!((record.sequence, &bytes[1..]), (*next, &body(*next)[..]));
                    *next += 1;
                });
                consumer.advance(record);
                consumer.release(fifo);
            }
        });
    }

    #[test]
    fn one_producer_streams_records_of_every_length() {
        carry(1, |fifo, own, sender, sequence| push(own, fifo, sender, sequence));
    }

    #[test]
    fn producers_share_it_under_the_lock() {
        carry(3, |fifo, _, sender, sequence| {
            ProducerLock::take(fifo, 1 + u64::from(sender))
                .is_ok_and(|mut lock| push(&mut lock.producer, fifo, sender, sequence))
        });
    }

    #[test]
    fn a_forged_length_on_the_last_line_stays_inside() {
        let (heap, mut consumer) = (Heap::new(), Consumer::default());
        let (fifo, mut producer) = (heap.fifo(), Producer::resume(heap.fifo()));
        (0..8).for_each(|_| assert!(push(&mut producer, fifo, 0, 0)));
        (0..7).for_each(|_| consumer.advance(consumer.peek(fifo).unwrap()));
        fifo.store(Word::Line(7), fifo.load(Word::Line(7), Relaxed) | 0xffff << 48, Relaxed);
        assert_eq!(consumer.read(fifo, consumer.peek(fifo).unwrap(), <[u8]>::to_vec).len(), 200);
    }
}
