//! Frames that no rsmlx sends. They are built here as docs/protocol.md describes them.

use transport::sim::Dice;

use crate::stranger::confront;

const DATA: u64 = 1 << 3;
const WINDOW: u64 = 1 << 4;
const FETCHES: u64 = 1 << 5;

/// A frame of the right shape, whose numbers are likely to name something or to lie on an edge.
fn plausible(dice: &mut Dice) -> Vec<u8> {
    let number = |dice: &mut Dice| match dice.percent(95) {
        true => dice.pick(&[0, 0, 0, 1, 8, 8, 64, 511, 699, 700, 701, 1400]),
        false => dice.pick(&[u64::MAX, u64::MAX >> 1, 1 << 63, 1 << 20, 1 << 32]),
    };
    let id = |dice: &mut Dice| {
        let serial = dice.up_to(3);
        (serial << 28 | dice.pick(&[serial, serial, 0])) as u64
    };
    let (kind, options) = (1 + dice.up_to(13) as u64, dice.word() & (DATA | WINDOW | FETCHES));
    let (count, len) = (dice.pick(&[0, 1, 1, 1, 2]), dice.pick(&[0, 0, 1, 8, 8, 64, 189, 700]));
    let mut words = vec![kind | (options | count) << 8 | id(dice) << 16];
    let data = usize::from(options & DATA != 0);
    let window = if options & WINDOW == 0 { 0 } else { 2 };
    let numbers = match kind {
        1 => 1 + data,
        2 => 3 + data + window,
        4 => 3,
        5 | 6 => 1,
        8..=10 => {
            (0..count)
                .for_each(|_| words.extend([number(dice), number(dice), 1 + dice.word() % 2]));
            data + window
        }
        12 => 2,
        _ => 0,
    };
    words.extend((0..numbers).map(|_| number(dice)));
    if kind == 10 {
        words.push((dice.up_to(20) | dice.up_to(18) << 8) as u64);
    }
    words.iter().flat_map(|word| word.to_le_bytes()).chain(dice.bytes(len)).collect()
}

/// The percentage of such frames that were found malformed.
fn malformed(frame: impl Fn(&mut Dice) -> Vec<u8>) -> u64 {
    let run = |seed| {
        let mut dice = Dice(seed);
        let frames: Vec<_> = (0..100).map(|_| frame(&mut dice)).collect();
        confront(seed, frames.iter().map(Vec::as_slice))
    };
    (0..1000).map(run).sum::<u64>() / 1000
}

#[test]
fn plausible_frames_do_no_harm() {
    assert!((5..50).contains(&malformed(plausible)));
}

#[test]
fn damaged_frames_do_no_harm() {
    let damaged = |dice: &mut Dice| {
        let mut frame = plausible(dice);
        let at = dice.up_to(frame.len().min(64) - 1);
        if dice.percent(30) {
            frame.truncate(at)
        } else {
            frame[at] ^= 1 << dice.up_to(7)
        }
        frame
    };
    assert!((20..80).contains(&malformed(damaged)));
}

#[test]
fn random_bytes_are_counted_as_malformed() {
    let random = |dice: &mut Dice| {
        let len = 1 + dice.up_to(200);
        dice.bytes(len)
    };
    assert!(malformed(random) > 90);
}
