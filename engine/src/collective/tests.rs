//! Schedules against plain definitions, on a network where no send ends before its receive.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::schedule::{Area, Place, Schedule, Shape, Step};
use super::{Kind, mix};

/// A sum, and a digest of how it was added up that tells `a + b` from `b + a`.
type Value = (u64, u64);

const UNSET: Value = (u64::MAX / 3, 0);

fn given(rank: usize, index: usize) -> Value {
    (mix(rank as u64 + 1, index as u64), rank as u64)
}

struct Member {
    schedule: Schedule,
    next: usize,
    areas: [Vec<Value>; 3],
    /// The sends and receives of this round that have not met their other halves.
    open: Vec<Step>,
    /// The members whose start this one has heard of.
    heard: u128,
}

impl Member {
    fn new(shape: Shape) -> Self {
        let schedule = shape.schedule();
        let mut areas = schedule.lens.map(|len| vec![UNSET; len]);
        areas[0] = (0..schedule.lens[0]).map(|index| given(shape.rank, index)).collect();
        Self { schedule, next: 0, areas, open: Vec::new(), heard: 1 << shape.rank }
    }

    fn values(&mut self, place: Place) -> &mut [Value] {
        &mut self.areas[place.area as usize][place.offset..][..place.len]
    }

    fn check_access(&self, place: Place, writes: bool) {
        assert!(!writes || place.area != Area::Input || place.len == 0);
        for step in &self.open {
            let clash = match *step {
                Step::Send(_, busy) => writes && overlap(place, busy),
                Step::Receive(_, busy) => overlap(place, busy),
                _ => false,
            };
            assert!(!clash, "{place:?} is in use by {step:?}");
        }
    }

    fn step(&mut self) -> bool {
        let Some(&step) = self.schedule.steps.get(self.next) else { return false };
        match step {
            Step::Wait if !self.open.is_empty() => return false,
            Step::Wait => {}
            Step::Send(_, place) | Step::Receive(_, place) => {
                self.check_access(place, matches!(step, Step::Receive(..)));
                self.open.push(step);
            }
            Step::Copy { to, from } | Step::Reduce { left: to, right: from } => {
                self.check_access(to, true);
                self.check_access(from, false);
                assert!(to.len == from.len && !overlap(to, from));
                let operands = self.values(from).to_vec();
                for (left, right) in self.values(to).iter_mut().zip(operands) {
                    *left = match step {
                        Step::Copy { .. } => right,
                        _ => (left.0.wrapping_add(right.0), mix(left.1 + 1, right.1) / 2),
                    };
                }
            }
        }
        self.next += 1;
        true
    }
}

fn overlap(a: Place, b: Place) -> bool {
    a.area == b.area && a.offset.max(b.offset) < (a.offset + a.len).min(b.offset + b.len)
}

/// Delivers the oldest message from `from` to `to`, if both sides are ready for it.
fn deliver(members: &mut [Member], from: usize, to: usize) -> bool {
    let send = members[from].open.iter().position(|s| matches!(*s, Step::Send(r, _) if r == to));
    let receive =
        members[to].open.iter().position(|s| matches!(*s, Step::Receive(r, _) if r == from));
    let (Some(send), Some(receive)) = (send, receive) else { return false };
    let pair = (members[from].open.remove(send), members[to].open.remove(receive));
    let (Step::Send(_, source), Step::Receive(_, target)) = pair else { unreachable!() };
    let values = members[from].values(source).to_vec();
    members[to].values(target).copy_from_slice(&values);
    members[to].heard |= members[from].heard;
    true
}

fn run(shape: Shape) -> Vec<Member> {
    let mut members: Vec<_> =
        (0..shape.size).map(|rank| Member::new(Shape { rank, ..shape })).collect();
    let mut moved = true;
    while std::mem::take(&mut moved) {
        for from in 0..shape.size {
            while members[from].step() {
                moved = true;
            }
            for step in members[from].open.clone() {
                if let Step::Send(to, _) = step {
                    moved |= deliver(&mut members, from, to);
                }
            }
        }
    }
    for member in &members {
        assert!(member.open.is_empty() && member.next == member.schedule.steps.len(), "stuck");
    }
    members
}

fn expected(Shape { kind, size, rank, root, count, .. }: Shape) -> Vec<u64> {
    let block = |from, block: usize| (0..count).map(move |i| given(from, block * count + i).0);
    let sum = |block: usize| {
        let total = |i| (0..size).fold(0u64, |sum, from| sum.wrapping_add(given(from, i).0));
        (block * count..(block + 1) * count).map(total).collect()
    };
    match kind {
        Kind::Barrier => vec![],
        Kind::Broadcast if rank == root => vec![],
        Kind::Reduce | Kind::Gather if rank != root => vec![],
        Kind::Broadcast => block(root, 0).collect(),
        Kind::Scatter => block(root, rank).collect(),
        Kind::AllGather | Kind::Gather => (0..size).flat_map(|from| block(from, 0)).collect(),
        Kind::AllToAll => (0..size).flat_map(|from| block(from, rank)).collect(),
        Kind::AllReduce | Kind::Reduce => sum(0),
        Kind::ReduceScatter => sum(rank),
    }
}

fn check(shape: Shape) {
    let members = run(shape);
    for (rank, member) in members.iter().enumerate() {
        let got: Vec<_> = member.areas[1].iter().map(|value| value.0).collect();
        assert_eq!(got, expected(Shape { rank, ..shape }), "rank {rank} of {shape:?}");
        match shape.kind {
            Kind::AllReduce => assert_eq!(member.areas[1], members[0].areas[1], "{shape:?}"),
            Kind::Barrier => assert_eq!(member.heard.count_ones() as usize, shape.size),
            _ => {}
        }
    }
}

/// Element sizes that choose the algorithms for short data, and those for long.
const WIDTHS: [usize; 2] = [1, 1 << 20];

#[test]
fn every_small_group_gets_the_defined_result_from_every_root() {
    for (kind, size) in Kind::ALL.into_iter().flat_map(|kind| (1..=12).map(move |n| (kind, n))) {
        for root in 0..if kind.has_root() { size } else { 1 } {
            for (count, width) in [0, 1, 3].into_iter().flat_map(|n| WIDTHS.map(|w| (n, w))) {
                check(Shape { kind, size, rank: 0, root, count, width });
            }
        }
    }
}

#[test]
fn rounds_and_messages_grow_with_the_logarithm_of_the_size() {
    for (kind, size) in Kind::ALL.into_iter().flat_map(|kind| [1000, 4096].map(|n| (kind, n))) {
        for (rank, width) in [0, 1, 333, size - 1].into_iter().flat_map(|r| WIDTHS.map(|w| (r, w)))
        {
            let steps = Shape { kind, size, rank, root: 333, count: 1, width }.schedule().steps;
            let rounds = steps.iter().filter(|step| **step == Step::Wait).count();
            let sends = steps.iter().filter(|step| matches!(step, Step::Send(..))).count();
            // Relaying long blocks would multiply the bytes that cross the network.
            let direct = kind == Kind::AllToAll && width > 1;
            assert!(direct || rounds.max(sends) <= 2 * 12, "{kind:?}: {rounds}, {sends}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_group_gets_the_defined_result(
        kind in prop::sample::select(&Kind::ALL[..]),
        (size, root) in (1..=100usize).prop_flat_map(|size| (Just(size), 0..size)),
        count in 0..20usize,
        width in prop::sample::select(&WIDTHS[..]),
    ) {
        check(Shape { kind, size, rank: 0, root, count, width });
    }
}
