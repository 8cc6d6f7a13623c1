//! The two queues against plain lists.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Arrive(Label),
    Post(Pattern),
    Peek(Pattern),
    Cancel(usize),
    Lose(u64),
}

fn push<T>(queue: &mut Queue<T>, entry: T) {
    queue.reserve().unwrap();
    queue.push(entry);
}

fn pattern() -> impl Strategy<Value = Pattern> {
    let ignore = prop_oneof![6 => Just(0), 3 => Just(1 << 40), 1 => 0..8u64, 1 => Just(u64::MAX)];
    (0..4u64, 0..24u64, ignore).prop_map(|(source, tag, ignore)| Pattern { source, tag, ignore })
}

/// Bursts of one kind of step, so that both queues grow deep and empty again.
fn steps() -> impl Strategy<Value = Vec<Step>> {
    let label = (1..4u64, 0..24u64).prop_map(|(source, tag)| Label { source, tag });
    let burst = prop_oneof![
        4 => prop::collection::vec(label.prop_map(Step::Arrive), 1..60),
        4 => prop::collection::vec(pattern().prop_map(Step::Post), 1..60),
        1 => prop::collection::vec(pattern().prop_map(Step::Peek), 1..8),
        1 => prop::collection::vec((0..64usize).prop_map(Step::Cancel), 1..60),
        1 => prop::collection::vec((1..4u64).prop_map(Step::Lose), 1..30),
    ];
    prop::collection::vec(burst, 1..16).prop_map(|bursts| bursts.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn matches_are_those_of_a_plain_list(steps in steps()) {
        let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
        let mut plain_posted: Vec<(Pattern, usize)> = Vec::new();
        let mut plain_unexpected: Vec<(Label, usize)> = Vec::new();
        let fits = |p: &Pattern, l: &Label| {
            [0, l.source].contains(&p.source) && p.tag | p.ignore == l.tag | p.ignore
        };
        for (n, step) in steps.into_iter().enumerate() {
            match step {
                Step::Arrive(label) => {
                    let at = plain_posted.iter().position(|(pattern, _)| fits(pattern, &label));
                    let found = posted.find(label).map(|key| posted.queue.remove(key).1);
                    prop_assert_eq!(found, at.map(|at| plain_posted.remove(at).1));
                    if found.is_none() {
                        push(&mut unexpected.queue, (label, n));
                        plain_unexpected.push((label, n));
                    }
                }
                Step::Post(pattern) => {
                    let at = plain_unexpected.iter().position(|(label, _)| fits(&pattern, label));
                    let found = unexpected.find(&pattern).map(|key| unexpected.queue.remove(key));
                    prop_assert_eq!(found, at.map(|at| plain_unexpected.remove(at)));
                    if found.is_none() {
                        push(&mut posted.queue, (pattern, n));
                        plain_posted.push((pattern, n));
                    }
                }
                Step::Peek(pattern) => {
                    let expected = plain_unexpected.iter().find(|(label, _)| fits(&pattern, label));
                    let found = unexpected.find(&pattern).map(|key| &*unexpected.queue.get_mut(key));
                    prop_assert_eq!(found, expected);
                }
                Step::Cancel(at) if at < plain_posted.len() => {
                    let expected = plain_posted.remove(at);
                    prop_assert_eq!(posted.cancel(|n| *n, expected.1), Some(expected));
                }
                Step::Cancel(_) => prop_assert_eq!(posted.cancel(|n| *n, n), None),
                Step::Lose(source) => {
                    let at = plain_posted.iter().position(|(pattern, _)| pattern.source == source);
                    let expected = at.map(|at| plain_posted.remove(at));
                    prop_assert_eq!(posted.withdraw_from(source), expected);
                }
            }
        }
    }
}

#[test]
fn equal_receives_keep_their_order_while_the_index_grows_and_is_built_again() {
    let mut posted = Posted::default();
    for _round in 0..3 {
        for number in 0..3000 {
            push(
                &mut posted.queue,
                (Pattern { source: 1, tag: number % 100, ignore: 0 }, number as usize),
            );
            assert_eq!(posted.find(Label { source: 2, tag: 0 }), None);
        }
        for (tag, turn) in (0..100).rev().flat_map(|tag| (0..30).map(move |turn| (tag, turn))) {
            let key = posted.find(Label { source: 1, tag }).unwrap();
            assert_eq!(posted.queue.remove(key).1 as u64, 100 * turn + tag);
        }
        assert!(posted.queue.is_empty());
    }
}

#[test]
fn wildcard_posted_first_wins_in_a_deep_queue() {
    let (mut posted, [other, wildcard, exact]) = (Posted::default(), [0usize, 1, 2]);
    (0..100)
        .for_each(|tag| push(&mut posted.queue, (Pattern { source: 1, tag, ignore: 0 }, other)));
    push(&mut posted.queue, (Pattern { source: 0, tag: 0, ignore: u64::MAX }, wildcard));
    push(&mut posted.queue, (Pattern { source: 2, tag: 500, ignore: 0 }, exact));
    for expected in [wildcard, exact] {
        let key = posted.find(Label { source: 2, tag: 500 }).unwrap();
        assert_eq!(posted.queue.remove(key).1, expected);
    }
}
