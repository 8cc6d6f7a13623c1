//! Collectives between whole contexts, over a network that delays, refuses and loses members.

#[path = "model/support.rs"]
#[expect(dead_code, reason = "the model tests use the rest")]
mod support;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use atomics::{Datatype, Op};
use engine::collective::{Begin, Call, Group, Kind};
use engine::{AddressVector, Config, Error, Flags, Name};
use platform::{Shared, Threading};
use transport::sim::{Network, Random, Sim};
use transport::{Fault, Identity};

use support::{End, Node, leak};

/// One operation as one member has started it.
struct Started {
    rank: usize,
    call: Call,
    output: Shared,
    expected: Vec<u8>,
    outcome: Option<Result<(), Error>>,
}

struct World {
    random: Random,
    network: Network,
    members: Vec<Node<Sim>>,
    lost: Option<usize>,
    started: Vec<Started>,
}

impl World {
    fn new(seed: u64, size: usize) -> Self {
        let (network, threading) = (Network::new(seed), Threading::SHARED);
        let av = Arc::new(AddressVector::new(threading, 0));
        let config =
            Config { report_source: false, ordered: false, backlog: 2, unexpected_limit: 4096 };
        let open = |rank| {
            let who = Identity { endpoint: rank as u64 + 1, context: 0 };
            let mut member = Node::new(who, network.open(who), config);
            member.context.bind_av(av.clone());
            av.insert(Name::Native(member.context.address())).unwrap();
            member
        };
        let members = (0..size).map(open).collect();
        Self { random: Random::new(!seed), network, members, lost: None, started: Vec::new() }
    }

    fn poll_one(&mut self) {
        let rank = self.random.up_to(self.members.len() - 1);
        if self.lost == Some(rank) {
            return;
        }
        self.members[rank].poll();
        for End { entry, result, .. } in self.members[rank].ends.drain(..) {
            assert_eq!(self.started[entry.context].outcome.replace(result), None, "it ended twice");
        }
    }

    fn poll_until(&mut self, mut done: impl FnMut(&Self) -> bool) {
        let start = Instant::now();
        while !done(self) {
            assert!(start.elapsed() < Duration::from_secs(60), "stuck");
            (0..self.members.len()).for_each(|_| self.poll_one());
        }
    }

    fn finish(&mut self) {
        self.poll_until(|world| {
            world.started.iter().all(|one| one.outcome.is_some() || world.lost == Some(one.rank))
        });
        for one in self.started.iter().filter(|one| one.outcome == Some(Ok(()))) {
            assert!(one.output.source().bytes() == one.expected, "{:?} at {}", one.call, one.rank);
        }
    }

    /// Each member's view of a new group, in the group's order.
    fn join(&mut self, order: &[u64]) -> Vec<(usize, Group)> {
        let (report, reports) = mpsc::channel();
        let join = |&rank: &u64| {
            assert!(reports.try_recv().is_err(), "a join ended before all had asked");
            let (context, report) = (&mut self.members[rank as usize].context, report.clone());
            let group = context.group(order).unwrap();
            let join = Begin::Join(Box::new(move |result| report.send(result).unwrap()));
            let joined = context.collective(&group, join).unwrap();
            self.poll_one();
            (rank as usize, joined)
        };
        let views = order.iter().map(join).collect();
        for _ in order {
            self.poll_until(|_| reports.try_recv().map(Result::unwrap).is_ok());
        }
        views
    }

    fn start(
        &mut self,
        (rank, group): &(usize, Group),
        call: Call,
        input: &[u8],
        expected: Vec<u8>,
    ) {
        let output = leak(vec![0; expected.len().max(input.len())]);
        let given = if self.random.percent(30) { output } else { leak(input.to_vec()) };
        given.destination().fill(input);
        let (context, index) = (&mut self.members[*rank].context, self.started.len());
        let begin =
            Begin::Call { call, buffers: [given, output], flags: Flags::empty(), context: index };
        context.collective(group, begin).unwrap();
        let output = output.part(0, expected.len());
        self.started.push(Started { rank: *rank, call, output, expected, outcome: None });
    }

    /// A call for the group, with each member's input and the output that it should get.
    fn invent(&mut self, views: &[(usize, Group)], kind: Kind, count: usize) -> Vec<Planned> {
        let root = self.random.up_to(views.len() - 1);
        let call = Call { kind, count, root: views[root].0 as u64, ..SUM };
        let lens: Vec<_> = views.iter().map(|(_, group)| group.lens(&call).unwrap()).collect();
        let inputs: Vec<_> = lens.iter().map(|[given, _]| self.random.bytes(*given)).collect();
        let sum = |at: usize| inputs.iter().fold(0u8, |sum, input| sum.wrapping_add(input[at]));
        let byte = |me: usize, at: usize| match kind {
            Kind::Barrier | Kind::Broadcast => inputs[root][at],
            Kind::Scatter => inputs[root][me * count + at],
            Kind::AllGather | Kind::Gather => inputs[at / count][at % count],
            Kind::AllToAll => inputs[at / count][me * count + at % count],
            Kind::AllReduce | Kind::Reduce => sum(at),
            Kind::ReduceScatter => sum(me * count + at),
        };
        let plan = |me: usize| {
            let expected = (0..lens[me][1]).map(|at| byte(me, at)).collect();
            (views[me].clone(), call, inputs[me].clone(), expected)
        };
        (0..views.len()).map(plan).collect()
    }
}

type Planned = ((usize, Group), Call, Vec<u8>, Vec<u8>);

const SUM: Call =
    Call { kind: Kind::AllReduce, count: 1, datatype: Datatype::U8, op: Some(Op::Sum), root: 0 };

fn everybody(size: usize) -> Vec<u64> {
    (0..size as u64).collect()
}

#[test]
fn operations_of_several_groups_run_at_once() {
    for seed in 0..33 {
        let size = 1 + seed as usize % 11;
        let mut world = World::new(seed, size);
        let every_other_backwards: Vec<_> = everybody(size).into_iter().rev().step_by(2).collect();
        let orders = [everybody(size), everybody(size), every_other_backwards];
        // One queue for each member of each group: only the order within a queue is fixed.
        let mut queues = Vec::new();
        for order in orders {
            let (views, first) = (world.join(&order), queues.len());
            queues.resize(first + views.len(), Vec::new());
            for kind in Kind::ALL {
                let longest = if kind == Kind::AllReduce { 17_000 } else { 600 };
                let count = world.random.pick(&[0, 1, 7, longest]);
                let plans = world.invent(&views, kind, count);
                queues[first..].iter_mut().zip(plans).for_each(|(queue, plan)| queue.push(plan));
            }
        }
        while !queues.is_empty() {
            let chosen = world.random.up_to(queues.len() - 1);
            let (view, call, input, expected) = queues[chosen].pop().unwrap();
            queues.retain(|queue| !queue.is_empty());
            world.start(&view, call, &input, expected);
            world.poll_one();
        }
        world.finish();
        assert!(world.started.iter().all(|one| one.outcome == Some(Ok(()))), "seed {seed}");
    }
}

/// Loses a member before it starts its part, or while that runs.
fn lose_a_member(seed: u64) {
    let (size, dies, absent) = (2 + seed as usize % 6, seed % 4 < 2, seed.is_multiple_of(2));
    let mut world = World::new(seed, size);
    let (views, lost) = (world.join(&everybody(size)), world.random.up_to(size - 1));
    for kind in Kind::ALL {
        let count = world.random.pick(&[0, 5, 3000]);
        for (view, call, input, expected) in world.invent(&views, kind, count) {
            if !absent || view.0 != lost {
                world.start(&view, call, &input, expected);
            }
        }
    }
    (0..world.random.up_to(10 * size)).for_each(|_| world.poll_one());
    let context = &mut world.members[lost].context;
    match dies {
        true => world.network.kill(context.address().identity()),
        false => context.close(Instant::now()),
    }
    world.lost = Some(lost);
    world.finish();
    let cause = if dies { Fault::Died } else { Fault::Closed };
    for one in world.started.iter().filter(|one| absent && !one.call.kind.has_root()) {
        let Some(Err(Error::Peer(told))) = one.outcome else { panic!("seed {seed}: no error") };
        assert!([cause, Fault::Unreachable].contains(&told), "seed {seed}: {told}");
    }
}

#[test]
fn a_lost_member_gives_the_others_errors_or_right_results() {
    // The cases mostly wait for the clock, so they share it.
    std::thread::scope(|scope| {
        (0..12).for_each(|seed| _ = scope.spawn(move || lose_a_member(seed)))
    });
}

#[test]
fn counts_that_disagree_fail_and_leave_the_group_usable() {
    let mut world = World::new(1, 3);
    let views = world.join(&everybody(3));
    for (view, count) in views.iter().zip([2, 2, 3]) {
        world.start(view, Call { count, ..SUM }, &vec![1; count], vec![0; count]);
        world.start(view, SUM, &[1], vec![3]);
    }
    world.finish();
    let succeeded: Vec<_> = world.started.iter().map(|one| one.outcome == Some(Ok(()))).collect();
    assert_eq!(succeeded, [false, true].repeat(3));
}

#[test]
fn a_refused_call_keeps_the_members_in_step() {
    let mut world = World::new(2, 3);
    let views = world.join(&[0, 1]);
    let (context, byte) = (&mut world.members[0].context, leak(vec![0]));
    assert_eq!(context.group(&[0, 0]).err(), Some(Error::Invalid));
    assert_eq!(context.group(&[0, 3]).err(), Some(Error::UnknownAddress));
    let others = context.group(&[1, 2]).unwrap();
    for (group, call) in [
        (&others, SUM),
        (&views[0].1, Call { count: 2, ..SUM }),
        (&views[0].1, Call { count: usize::MAX, ..SUM }),
        (&views[0].1, Call { op: Some(Op::Write), ..SUM }),
        (&views[0].1, Call { kind: Kind::Reduce, root: 2, ..SUM }),
    ] {
        let begin = Begin::Call { call, buffers: [byte; 2], flags: Flags::empty(), context: 0 };
        assert_eq!(context.collective(group, begin).err(), Some(Error::Invalid), "{call:?}");
    }
    views.iter().for_each(|view| world.start(view, SUM, &[1], vec![2]));
    world.finish();
    assert!(world.started.iter().all(|one| one.outcome == Some(Ok(()))));
}
