//! Frames that no rsmlx sends. They are built here as docs/protocol.md describes them.

use transport::sim::Random;

use crate::frame_fuzzer::feed;

const DATA: u64 = 1 << 3;
const KEY: u64 = 1 << 4;
const OFFSET: u64 = 1 << 5;
/// Those, and the two flags that announce no word.
const OPTIONS: u64 = 0b1111_1000;

/// A frame of the right shape, whose numbers are likely to name something or to lie on an edge.
fn plausible(random: &mut Random) -> Vec<u8> {
    let number = |random: &mut Random| match random.percent(95) {
        true => random.pick(&[0, 0, 0, 1, 8, 8, 64, 511, 699, 700, 701, 1400]),
        false => random.pick(&[u64::MAX, u64::MAX >> 1, 1 << 63, 1 << 20, 1 << 32]),
    };
    let id = |random: &mut Random| {
        let serial = random.up_to(3);
        (serial << 28 | random.pick(&[serial, serial, 0])) as u64
    };
    let (kind, options) = (1 + random.up_to(23) as u64, random.word() & OPTIONS);
    let (count, len) = (random.pick(&[0, 1, 1, 1, 2]), random.pick(&[0, 0, 1, 8, 8, 64, 189, 700]));
    let mut words = vec![kind | (options | count) << 8 | id(random) << 16];
    let data = usize::from(options & DATA != 0);
    let key = if options & KEY == 0 { 0 } else { 2 };
    if matches!(kind, 7 | 8 | 11) {
        (0..count)
            .for_each(|_| words.extend([number(random), number(random), 1 + random.word() % 2]));
    }
    let numbers = match kind {
        1 => 1 + data,
        2 => 3 + data + key,
        4 => 3,
        7 | 8 => data + key + usize::from(options & OFFSET != 0),
        11 => data,
        14 => 2,
        17 | 20 | 21 => 1,
        18 => 5,
        19 => key,
        _ => 0,
    };
    words.extend((0..numbers).map(|_| number(random)));
    if kind == 11 {
        words.push((random.up_to(20) | random.up_to(18) << 8) as u64);
    }
    words.iter().flat_map(|word| word.to_le_bytes()).chain(random.bytes(len)).collect()
}

/// The percentage of such frames that were found malformed.
fn malformed(frame: impl Fn(&mut Random) -> Vec<u8>) -> u64 {
    let run = |seed| {
        let mut random = Random::new(seed);
        let frames: Vec<_> = (0..100).map(|_| frame(&mut random)).collect();
        feed(seed, frames.iter().map(Vec::as_slice))
    };
    (0..1000).map(run).sum::<u64>() / 1000
}

#[test]
fn plausible_frames_do_no_harm() {
    assert!((5..50).contains(&malformed(plausible)));
}

#[test]
fn damaged_frames_do_no_harm() {
    let damaged = |random: &mut Random| {
        let mut frame = plausible(random);
        let at = random.up_to(frame.len().min(64) - 1);
        if random.percent(30) {
            frame.truncate(at)
        } else {
            frame[at] ^= 1 << random.up_to(7)
        }
        frame
    };
    assert!((20..80).contains(&malformed(damaged)));
}

#[test]
fn random_bytes_are_counted_as_malformed() {
    let random = |random: &mut Random| {
        let len = 1 + random.up_to(200);
        random.bytes(len)
    };
    assert!(malformed(random) > 90);
}
