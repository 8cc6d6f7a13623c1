//! The ring under loom, in a model of memory small enough to wrap within a few records.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed};

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::AtomicU64;
use loom::thread;

use super::*;

const TOTAL_LINES: usize = 3;

/// Loom reports any access to a line's bytes that is not ordered after the last one.
struct Model {
    control: [AtomicU64; 4],
    first_words: [AtomicU64; TOTAL_LINES],
    bytes: [UnsafeCell<[u8; LINE]>; TOTAL_LINES],
}

// SAFETY: loom checks each access to the cells.
unsafe impl Sync for Model {}

impl Model {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            control: std::array::from_fn(|_| AtomicU64::new(0)),
            first_words: std::array::from_fn(|_| AtomicU64::new(0)),
            bytes: std::array::from_fn(|_| UnsafeCell::new([0; LINE])),
        })
    }

    fn word(&self, word: Word) -> &AtomicU64 {
        match word {
            Word::Head => &self.control[0],
            Word::Lock => &self.control[1],
            Word::Tail => &self.control[2],
            Word::SeenHead => &self.control[3],
            Word::Line(position) => &self.first_words[(position % <&Self>::LINES) as usize],
        }
    }

    /// Visits each line that a range touches, with the part of the line and of the range.
    fn lines(
        position: u64,
        offset: usize,
        len: usize,
        mut f: impl FnMut(usize, usize, usize, usize),
    ) {
        let start = (position % <&Self>::LINES) as usize * LINE + offset;
        let mut done = 0;
        while done < len {
            let (line, within) = ((start + done) / LINE, (start + done) % LINE);
            let count = (LINE - within).min(len - done);
            f(line, within, done, count);
            done += count;
        }
    }
}

impl Memory for &Model {
    const LINES: u64 = 2;
    const LONGEST: usize = 2 * LINE - HEADER;

    fn load(self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    fn store(self, word: Word, value: u64, order: Ordering) {
        self.word(word).store(value, order);
    }

    fn exchange_lock(self, from: u64, to: u64) -> Result<u64, u64> {
        self.word(Word::Lock).compare_exchange(from, to, Acquire, Relaxed)
    }

    fn write(self, position: u64, offset: usize, bytes: &[u8]) {
        Model::lines(position, offset, bytes.len(), |line, within, done, count| {
            self.bytes[line].with_mut(|cell| {
                // SAFETY: loom fails the test if this races.
                let cell = unsafe { &mut *cell };
                cell[within..within + count].copy_from_slice(&bytes[done..done + count]);
                if within == 0 {
                    let word = u64::from_le_bytes(cell[..HEADER].try_into().unwrap());
                    self.first_words[line].store(word, Relaxed);
                }
            });
        });
    }

    fn read<R>(self, position: u64, offset: usize, len: usize, f: impl FnOnce(&[u8]) -> R) -> R {
        let mut bytes = Vec::new();
        Model::lines(position, offset, len, |line, within, _, count| {
            // SAFETY: loom fails the test if this races.
            self.bytes[line].with(|cell| bytes.extend(&unsafe { &*cell }[within..within + count]));
        });
        f(&bytes)
    }
}

fn push(producer: &mut Producer, memory: &Model, sequence: u16, body: &[u8]) {
    while producer.push(memory, sequence, Kind::Inline, [&[], &[], body]).is_none() {
        thread::yield_now();
    }
}

fn pop(consumer: &mut Consumer, memory: &Model) -> (u16, Vec<u8>) {
    loop {
        if let Some(record) = consumer.peek(memory) {
            let bytes = consumer.read(memory, record, <[u8]>::to_vec);
            consumer.advance(record);
            consumer.release(memory);
            return (record.sequence, bytes);
        }
        thread::yield_now();
    }
}

fn delivers(bodies: Vec<Vec<u8>>) {
    loom::model(move || {
        let memory = Model::new();
        let (shared, sent) = (memory.clone(), bodies.clone());
        let sender = thread::spawn(move || {
            let mut producer = Producer::resume(&*shared);
            (0..).zip(&sent).for_each(|(n, body)| push(&mut producer, &shared, n, body));
        });
        let mut consumer = Consumer::default();
        for (n, body) in (0..).zip(&bodies) {
            assert_eq!(pop(&mut consumer, &memory), (n, body.clone()));
        }
        sender.join().unwrap();
        assert_eq!(consumer.peek(&*memory), None);
    });
}

#[test]
fn records_arrive_whole_and_in_order_across_the_wrap() {
    delivers(vec![vec![1; 8], vec![2; 100], vec![3; 56]]);
}

#[test]
fn payload_that_looks_like_a_header_is_not_taken_for_one() {
    // This payload covers the first word of line 1, where position 3 comes on the next lap.
    let mut forged = vec![0; LINE - HEADER];
    forged.extend(Record { sequence: 9, kind: Kind::Inline, len: 1 }.encode(3).to_le_bytes());
    delivers(vec![forged, vec![4; 8]]);
}

#[test]
fn two_senders_share_the_inbox() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let memory = Model::new();
        let senders = [1u8, 2].map(|name| {
            let memory = memory.clone();
            thread::spawn(move || {
                let mut turn = ProducerLock::take(&*memory, name.into()).ok()?;
                turn.producer
                    .push(&*memory, name.into(), Kind::Inline, [&[], &[], &[name; 8]])
                    .map(|_| name)
            })
        });
        let mut consumer = Consumer::default();
        let mut got = Vec::new();
        let mut drain = || {
            while consumer.peek(&*memory).is_some() {
                got.push(pop(&mut consumer, &memory));
            }
        };
        drain();
        let sent: Vec<_> = senders.into_iter().filter_map(|s| s.join().unwrap()).collect();
        drain();
        got.sort();
        assert!(!sent.is_empty());
        assert_eq!(got, sent.iter().map(|&name| (name.into(), vec![name; 8])).collect::<Vec<_>>());
    });
}

#[test]
fn the_lock_of_a_dead_sender_is_inherited_before_and_after_it_published() {
    for published in [false, true] {
        loom::model(move || {
            let memory = Model::new();
            let mut dying = ProducerLock::take(&*memory, 1).ok().unwrap();
            match published {
                true => push(&mut dying.producer, &memory, 0, &[1; 8]),
                false => (&*memory).write(0, HEADER, &[0xff; 100]),
            }
            std::mem::forget(dying);
            assert_eq!(ProducerLock::take(&*memory, 2).err(), Some(1));

            let mut heir = ProducerLock::inherit(&*memory, 1, 2).ok().unwrap();
            push(&mut heir.producer, &memory, 7, &[2; 8]);
            let mut consumer = Consumer::default();
            if published {
                assert_eq!(pop(&mut consumer, &memory), (0, vec![1; 8]));
            }
            assert_eq!(pop(&mut consumer, &memory), (7, vec![2; 8]));
        });
    }
}
