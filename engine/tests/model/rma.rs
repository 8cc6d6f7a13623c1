//! Random RMA and atomics against a plain copy of the target's memory.

use std::sync::Arc;

use atomics::{Datatype, Op};
use engine::{Action, Atomic, Config, Counter, Error, Flags, Region, Request, Span, Spans};
use platform::Threading;
use transport::contract::until;

use crate::cluster::{CONFIG, Cluster, TestBuffer, everywhere};
use crate::support::{End, destinations, sources};

pub const BOTH: Flags = Flags::REMOTE_READ.union(Flags::REMOTE_WRITE);
const BASE: u64 = 0x1000;

/// A region of node 0.
pub struct Target {
    pub lent: TestBuffer,
    pub region: Arc<Region>,
    /// What it will hold when every operation so far has ended.
    model: Vec<u8>,
}

impl Target {
    pub fn open(cluster: &mut Cluster, access: Flags) -> Self {
        let model = cluster.random.bytes(cluster.longest);
        let (lent, key) = (TestBuffer::whole(&model), Some(cluster.random.word()));
        let region = cluster.nodes[0].regions.open(lent.parts[0], BASE, access, key).unwrap();
        Self { lent, region, model }
    }

    pub fn span(&self, offset: usize, len: usize) -> Span {
        Span { address: BASE + offset as u64, len: len as u64, key: self.region.key }
    }
}

pub fn request(local: &TestBuffer, action: Action, context: usize) -> Request {
    let flags = match &action {
        Action::Read(..) => Flags::RMA | Flags::READ,
        Action::Atomic(_, Atomic { result: Some(_), .. }) => Flags::ATOMIC | Flags::READ,
        Action::Atomic(..) => Flags::ATOMIC | Flags::WRITE,
        _ => Flags::RMA | Flags::WRITE,
    };
    let local = sources(if matches!(action, Action::Read(..)) { &[] } else { &local.parts });
    Request { to: 0, local, action, data: 0, flags, context }
}

struct Operation {
    operand: TestBuffer,
    /// Where old values go, and what they must be.
    fetched: Option<(TestBuffer, Vec<u8>)>,
    result: Result<(), Error>,
    ended: bool,
}

/// Node 1 works on the regions of node 0.
struct Run<'a> {
    cluster: &'a mut Cluster,
    targets: [Target; 3],
    sealed: Target,
    options: Flags,
    operations: Vec<Operation>,
}

impl Run<'_> {
    fn submit(&mut self) {
        let kind = self.cluster.random.pick(&["write", "write", "read", "read", "add", "swap"]);
        let (most, unit) =
            if ["add", "swap"].contains(&kind) { (1024, 4) } else { (usize::MAX, 1) };
        let (mut spans, mut old, mut ranges) = (Spans::new(), Vec::new(), Vec::new());
        for target in &self.targets[..self.cluster.random.pick(&[1, 1, 2, 3])] {
            let len = self.cluster.length().min(most) / unit * unit;
            let offset = self.cluster.random.up_to((target.model.len() - len).min(2000));
            spans.push(target.span(offset, len));
            old.extend_from_slice(&target.model[offset..][..len]);
            ranges.push(offset..offset + len);
        }
        let (len, random) = (old.len(), &mut self.cluster.random);
        let (bytes, sound) = (random.bytes(len + unit), self.targets[0].span(0, unit));
        let faults = [
            (Span { key: !sound.key, ..sound }, Error::BadKey),
            (Span { address: BASE - 1, ..sound }, Error::OutOfRange),
            (Span { address: u64::MAX, ..sound }, Error::OutOfRange),
            (self.targets[0].span(self.targets[0].model.len() + 1 - unit, unit), Error::OutOfRange),
            (self.sealed.span(0, unit), Error::Forbidden),
        ];
        let fault = random.percent(15).then(|| random.pick(&faults));
        spans.extend(fault.map(|(span, _)| span));
        let bytes = &bytes[..len + fault.map_or(0, |_| unit)];
        let [operand, place] = [(); 2].map(|()| TestBuffer::scattered(bytes, random));
        let mut compare = [&old, &bytes[len..]].concat();
        compare.iter_mut().step_by(12).for_each(|byte| *byte ^= 1);
        let fetches = kind == "read" || kind == "swap" || kind == "add" && random.percent(50);
        let atomic = |op, compare: &[_]| Atomic {
            op,
            datatype: Datatype::U32,
            compare: sources(compare),
            result: fetches.then(|| destinations(&place.parts).unwrap()),
        };
        let word =
            |bytes: &[u8], at: usize| u32::from_ne_bytes(*bytes[at..].first_chunk().unwrap());
        let each = |new: &dyn Fn(usize) -> u32| {
            (0..len).step_by(4).flat_map(|at| new(at).to_ne_bytes()).collect()
        };
        let (local, action, new): (_, _, Vec<u8>) = match kind {
            "write" => (&operand, Action::Write(spans), bytes.to_vec()),
            "read" => {
                (&place, Action::Read(spans, destinations(&place.parts).unwrap()), old.clone())
            }
            "add" => (
                &operand,
                Action::Atomic(spans, atomic(Op::Sum, &[])),
                each(&|at| word(&old, at).wrapping_add(word(bytes, at))),
            ),
            _ => (
                &operand,
                Action::Atomic(
                    spans,
                    atomic(Op::Cswap, &TestBuffer::scattered(&compare, random).parts),
                ),
                each(&|at| word(if at % 12 == 0 { &old } else { bytes }, at)),
            ),
        };
        let mut request = request(local, action, self.operations.len());
        let inject = kind != "read" && bytes.len() <= engine::MAX_INJECT && random.percent(20);
        request.flags |= if inject { self.options | Flags::INJECT } else { self.options };
        match self.cluster.nodes[1].context.submit(&mut request) {
            Ok(()) if inject => operand.reuse(),
            Ok(()) => {}
            Err(error) => return assert!(error == Error::Again || self.cluster.victim.is_some()),
        }
        let mut new = &new[..];
        for (target, range) in self.targets.iter_mut().zip(ranges).filter(|_| fault.is_none()) {
            target.model[range.clone()].copy_from_slice(new.split_off(..range.len()).unwrap());
        }
        let fetched = fetches.then(|| (place, if fault.is_some() { bytes.to_vec() } else { old }));
        let result = fault.map_or(Ok(()), |(_, error)| Err(error));
        self.operations.push(Operation { operand, fetched, result, ended: false });
    }

    fn judge(&mut self) {
        for end in std::mem::take(&mut self.cluster.nodes[1].ends) {
            let operation = &mut self.operations[end.entry.context];
            assert!(!std::mem::replace(&mut operation.ended, true), "an operation ended twice");
            if !(matches!(end.result, Err(Error::Peer(_))) && self.cluster.victim.is_some()) {
                assert_eq!(end.result, operation.result);
                assert!(operation.fetched.iter().all(|(place, old)| place.bytes() == *old));
            }
            operation.operand.reuse();
            operation.fetched.iter().for_each(|(place, _)| place.reuse());
        }
    }
}

fn work(cluster: &mut Cluster, options: Flags, with_loss: bool) {
    let targets = [(); 3].map(|()| Target::open(cluster, BOTH));
    let sealed = Target::open(cluster, Flags::empty());
    let loss_at = with_loss.then(|| cluster.random.up_to(149));
    let mut run = Run { cluster, targets, sealed, options, operations: Vec::new() };
    for step in 0..150 {
        if loss_at == Some(step) {
            run.cluster.lose(0);
        }
        let node = run.cluster.anybody();
        if run.cluster.random.percent(25) {
            run.submit()
        } else {
            run.cluster.nodes[node].poll()
        }
        run.judge();
    }
    until("every operation", || {
        run.cluster.poll();
        run.judge();
        run.operations.iter().all(|operation| operation.ended)
    });
    for target in run.targets.iter().chain([&run.sealed]).filter(|_| !with_loss) {
        assert!(target.lent.bytes() == target.model && target.region.is_idle());
    }
    run.cluster.settle();
    let mut places = run.operations.iter().filter_map(|operation| operation.fetched.as_ref());
    assert!(places.all(|(place, _)| place.is_untouched_since_reuse()));
}

const ORDERED: Config = Config { ordered: true, ..CONFIG };

#[test]
fn ordered_operations_act_as_if_one_at_a_time_and_refused_ones_change_nothing() {
    everywhere(ORDERED, |cluster| work(cluster, Flags::empty(), false));
}

#[test]
fn fences_order_operations_on_an_unordered_context() {
    everywhere(CONFIG, |cluster| work(cluster, Flags::FENCE, false));
}

#[test]
fn every_operation_ends_once_when_the_target_is_lost() {
    everywhere(ORDERED, |cluster| work(cluster, Flags::empty(), true));
}

/// Starts a read or a write of all of a new region, and lets it run for a while.
fn start_long_transfer(cluster: &mut Cluster) -> (Target, TestBuffer) {
    let target = Target::open(cluster, BOTH);
    let local = TestBuffer::whole(&cluster.random.bytes(cluster.longest));
    let spans = Spans::from_iter([target.span(0, cluster.longest)]);
    let action = match cluster.random.percent(50) {
        true => Action::Read(spans, destinations(&local.parts).unwrap()),
        false => Action::Write(spans),
    };
    cluster.nodes[1].context.submit(&mut request(&local, action, 0)).unwrap();
    (0..cluster.random.up_to(5)).for_each(|_| cluster.poll());
    (target, local)
}

#[test]
fn a_region_that_closes_mid_transfer_is_left_alone_once_idle() {
    everywhere(CONFIG, |cluster| {
        let (target, local) = start_long_transfer(cluster);
        cluster.nodes[0].regions.close(&target.region);
        until("the region to be idle", || {
            target.region.is_idle() || {
                cluster.poll();
                false
            }
        });
        let last = target.lent.bytes();
        target.lent.reuse();
        match cluster.wait(1, 1)[0].result {
            Ok(()) => assert!(local.bytes() == last),
            Err(error) => assert_eq!(error, Error::BadKey),
        }
        assert!(target.lent.is_untouched_since_reuse());
    });
}

#[test]
fn a_lost_initiator_leaves_the_region_idle() {
    everywhere(CONFIG, |cluster| {
        let (target, _) = start_long_transfer(cluster);
        cluster.lose(1);
        cluster.settle();
        assert!(target.region.is_idle());
    });
}

#[test]
fn a_write_with_data_is_counted_and_reported_after_its_bytes() {
    everywhere(CONFIG, |cluster| {
        let (target, len) = (Target::open(cluster, BOTH), cluster.length());
        let counter = Arc::new(Counter::new(Threading::SHARED));
        target.region.bind(counter.clone());
        let local = TestBuffer::scattered(&cluster.random.bytes(len), &mut cluster.random);
        let spans = [target.span(0, len / 2), target.span(len / 2, len - len / 2)];
        let write = request(&local, Action::Write(Spans::from_iter(spans)), 0);
        let mut write = Request { data: 77, flags: write.flags | Flags::DATA, ..write };
        cluster.nodes[1].context.submit(&mut write).unwrap();
        let End { entry, source, .. } = cluster.wait(0, 1)[0];
        assert!(target.lent.bytes()[..len] == local.bytes());
        assert_eq!(entry.flags, Flags::RMA | Flags::REMOTE_WRITE | Flags::DATA);
        assert_eq!((entry.data, entry.len, source), (77, len, Some(1)));
        assert_eq!((cluster.wait(1, 1)[0].result, counter.get().successes), (Ok(()), 1));
    });
}
