//! Groups, and the running of their members' schedules over messages of our own.
//!
//! Members agree on tags without talking: a group's key follows from who is in it, and each
//! operation takes the next number. An operation that fails still goes through every step, with
//! empty messages that carry the cause. So each member that depends on a lost one hears of it,
//! nobody waits for a member that gave up, and no message is left without a receive.

mod schedule;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use atomics::{Datatype, Form, Op};
use rustc_hash::{FxHashMap, FxHashSet};
use slab::Slab;
use transport::{Buffer, Fault, Scratch, Transport};

use crate::completion::wake;
use crate::{Context, Error, Flags};
use schedule::{Place, Shape, Step};

/// The low bits of a tag: 0, or one more than a position in [`CAUSES`].
const STATUS: u64 = 0xf;

/// What one member can tell another of a failure. The first stands for all that are not listed.
const CAUSES: [Error; 6] = [
    Error::Peer(Fault::Unreachable),
    Error::Peer(Fault::Died),
    Error::Peer(Fault::Closed),
    Error::Peer(Fault::TimedOut),
    Error::Truncated,
    Error::Invalid,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Barrier,
    Broadcast,
    AllToAll,
    AllReduce,
    AllGather,
    ReduceScatter,
    Reduce,
    Scatter,
    Gather,
}

impl Kind {
    /// In the order of their numbers in the C interface.
    pub const ALL: [Self; 9] = {
        use Kind::*;
        [Barrier, Broadcast, AllToAll, AllReduce, AllGather, ReduceScatter, Reduce, Scatter, Gather]
    };

    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Scatter | Self::Gather)
    }
}

/// Whether `op` can reduce elements of `datatype`: the order of its operands must not matter.
pub fn can_reduce(op: Op, datatype: Datatype) -> bool {
    !matches!(op, Op::Write | Op::Diff) && atomics::is_valid(Form::Base, op, datatype)
}

/// An ordered list of endpoints, as one context sees it.
#[derive(Clone, Debug)]
pub struct Group {
    /// Indices of the address vector.
    members: Arc<[u64]>,
    /// `None` if the context is not a member.
    rank: Option<usize>,
    key: u64,
}

/// A collective as the application describes it.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub kind: Kind,
    /// The elements that one member gives to or gets from one other.
    pub count: usize,
    pub datatype: Datatype,
    /// For the kinds that reduce.
    pub op: Option<Op>,
    /// An index of the address vector, for the kinds that have a root.
    pub root: u64,
}

impl Call {
    pub const BARRIER: Self =
        Self { kind: Kind::Barrier, count: 0, datatype: Datatype::U8, op: None, root: 0 };
}

impl Group {
    /// The bytes of input and of output that `call` takes at this member.
    pub fn lens(&self, call: &Call) -> Result<[usize; 2], Error> {
        self.shape(call).map(|shape| shape.lens().map(|len| len * shape.width))
    }

    fn shape(&self, call: &Call) -> Result<Shape, Error> {
        let &Call { kind, count, datatype, op, root } = call;
        let (size, width) = (self.members.len(), datatype.size());
        let rank = self.rank.ok_or(Error::Invalid)?;
        let root = match kind.has_root() {
            true => self.members.iter().position(|&member| member == root),
            false => Some(0),
        };
        let fits = count <= MAX_COLLECTIVE / width / size;
        let reducible = !kind.reduces() || op.is_some_and(|op| can_reduce(op, datatype));
        let root = root.filter(|_| fits && reducible).ok_or(Error::Invalid)?;
        Ok(Shape { kind, size, rank, root, count, width })
    }
}

/// The most bytes in the blocks of all members together, so that no length overflows.
pub const MAX_COLLECTIVE: usize = isize::MAX as usize / 4;

/// Scrambles `value` into `key`. Every member must get the same result, whatever its machine.
fn mix(key: u64, value: u64) -> u64 {
    let product = u128::from(key.rotate_left(23) ^ value) * 0x9e37_79b9_7f4a_7c15;
    (product as u64 ^ (product >> 64) as u64).wrapping_add(key)
}

#[derive(Default)]
pub(crate) struct Collectives {
    /// How many operations each group has begun, by its key.
    begun: FxHashMap<u64, u64>,
    /// A message's context is the key of its operation here.
    running: Slab<Running>,
    /// The operations whose next send found no room.
    stalled: Vec<usize>,
}

enum Ending {
    Report(usize),
    Joined(Box<dyn FnOnce(Result<(), Error>) + Send>),
}

struct Running {
    members: Arc<[u64]>,
    tag: u64,
    call: Call,
    flags: Flags,
    steps: Vec<Step>,
    next: usize,
    /// By `schedule::Area`.
    areas: [Buffer; 3],
    _scratch: Scratch,
    /// The events that are still to come.
    open: usize,
    /// The bytes that the posted receives have yet to bring.
    expected: usize,
    result: Result<(), Error>,
    ending: Ending,
}

impl Running {
    fn buffer(&self, place: Place) -> Buffer {
        let width = self.call.datatype.size();
        self.areas[place.area as usize].part(place.offset * width, place.len * width)
    }

    fn fail(&mut self, error: Error) {
        self.result = self.result.and(Err(error));
    }

    fn on_event(&mut self, event: Event) {
        self.open -= 1;
        match event.result {
            Ok((tag, len)) if tag & STATUS == 0 => self.expected -= len,
            Ok((tag, _)) => {
                let cause = CAUSES.get((tag & STATUS) as usize - 1);
                self.fail(cause.copied().unwrap_or(Fault::Protocol.into()));
            }
            Err(error) => self.fail(error),
        }
    }
}

/// The end of one message of a collective.
pub(crate) struct Event {
    pub operation: usize,
    /// The tag and length that a receive got; zeros for a send.
    pub result: Result<(u64, usize), Error>,
}

impl<T: Transport> Context<T> {
    /// The group that these endpoints form without joining. It contacts nobody, but socket names
    /// among the members must have been looked up.
    pub fn group(&self, members: &[u64]) -> Result<Group, Error> {
        let (mut seen, mut rank, mut key) = (FxHashSet::default(), None, 0);
        for (position, &member) in members.iter().enumerate() {
            let endpoint = self.core.av.address(member)?.identity().endpoint;
            if !seen.insert(endpoint) {
                return Err(Error::Invalid);
            }
            if endpoint == self.core.address.identity().endpoint {
                rank = Some(position);
            }
            key = mix(key, endpoint);
        }
        Ok(Group { members: members.into(), rank, key })
    }

    /// Makes a group with the same members, whose operations have an order of their own. `joined`
    /// is called under the context's lock once all of them have asked; at once for a non-member.
    pub fn join(
        &mut self,
        group: &Group,
        joined: impl FnOnce(Result<(), Error>) + Send + 'static,
    ) -> Result<Group, Error> {
        let key = mix(group.key, self.collectives.begun.get(&group.key).copied().unwrap_or(0));
        if group.rank.is_some() {
            let ending = Ending::Joined(Box::new(joined));
            self.begin(group, Call::BARRIER, [Buffer::EMPTY; 2], Flags::empty(), ending)?;
        } else {
            joined(Ok(()));
        }
        Ok(Group { key, ..group.clone() })
    }

    /// Forgets a group that [`join`](Self::join) made. Its operations run on to their ends.
    pub fn leave(&mut self, group: &Group) {
        self.collectives.begun.remove(&group.key);
    }

    /// Starts a collective, to be reported as a send is. The buffers are at least as long as
    /// [`Group::lens`] says, and may overlap.
    pub fn collective(
        &mut self,
        group: &Group,
        call: Call,
        buffers: [Buffer; 2],
        flags: Flags,
        context: usize,
    ) -> Result<(), Error> {
        self.begin(group, call, buffers, flags, Ending::Report(context))
    }

    /// A refused call takes no number, so the members stay in step.
    fn begin(
        &mut self,
        group: &Group,
        call: Call,
        [input, output]: [Buffer; 2],
        flags: Flags,
        ending: Ending,
    ) -> Result<(), Error> {
        let shape = group.shape(&call)?;
        let schedule = shape.schedule();
        let [given, got, room] = schedule.lens.map(|len| len * shape.width);
        if input.len() < given || output.len() < got {
            return Err(Error::Invalid);
        }
        let (mut input, output) = (input.part(0, given), output.part(0, got));
        let overlap = input.address().max(output.address())
            < (input.address() + given).min(output.address() + got);
        let saved = if flags.contains(Flags::INJECT) || overlap { given } else { 0 };
        let scratch = Scratch::new(room + saved).ok_or(Error::NoMemory)?;
        if saved > 0 {
            let copy = scratch.buffer().part(room, saved);
            copy.fill(input.bytes());
            input = copy;
        }
        let begun = self.collectives.begun.entry(group.key).or_default();
        *begun += 1;
        let operation = self.collectives.running.insert(Running {
            members: group.members.clone(),
            tag: group.key.wrapping_add(*begun) << STATUS.count_ones(),
            call,
            flags,
            steps: schedule.steps,
            next: 0,
            areas: [input, output, scratch.buffer().part(0, room)],
            _scratch: scratch,
            open: 0,
            expected: 0,
            result: Ok(()),
            ending,
        });
        wake(&mut self.core.sleeper);
        self.run(operation);
        self.advance_collectives();
        Ok(())
    }

    /// Takes the steps that finished messages allow. True if there were any.
    #[cold]
    pub(crate) fn advance_collectives(&mut self) -> bool {
        let mut moved = false;
        for operation in std::mem::take(&mut self.collectives.stalled) {
            moved |= self.run(operation);
        }
        while let Some(event) = self.core.reporter.internal.pop_front() {
            let operation = event.operation;
            let Some(running) = self.collectives.running.get_mut(operation) else { continue };
            running.on_event(event);
            if running.open == 0 && running.steps[running.next] == Step::Wait {
                moved |= self.run(operation);
            }
        }
        if !self.collectives.stalled.is_empty() {
            // An event of no operation, to bring the next poll here.
            self.core.reporter.collective_event(usize::MAX, Ok((0, 0)));
        }
        moved
    }

    /// Takes an operation as far as it can go. True if that was any distance.
    fn run(&mut self, operation: usize) -> bool {
        let mut moved = false;
        loop {
            let running = &mut self.collectives.running[operation];
            let Some(&step) = running.steps.get(running.next) else { break };
            if step == Step::Wait && running.open > 0 {
                return moved;
            }
            let outcome = self.take_step(operation, step);
            let running = &mut self.collectives.running[operation];
            match outcome {
                Ok(events) => running.open += events,
                Err(Error::Again) => {
                    self.collectives.stalled.push(operation);
                    return moved;
                }
                Err(error) => running.fail(error),
            }
            running.next += 1;
            moved = true;
        }
        let Running { ending, flags, result, .. } = self.collectives.running.remove(operation);
        match ending {
            Ending::Report(context) => self.core.reporter.collected(context, flags, result),
            Ending::Joined(joined) => joined(result),
        }
        true
    }

    /// Returns how many events will follow.
    fn take_step(&mut self, operation: usize, step: Step) -> Result<usize, Error> {
        let running = &mut self.collectives.running[operation];
        match (step, running.result) {
            (Step::Send(rank, place), result) => {
                let (data, status) = match result {
                    Ok(()) => (running.buffer(place), 0),
                    Err(error) => {
                        let position = CAUSES.iter().position(|&cause| cause == error);
                        (Buffer::EMPTY, position.unwrap_or(0) as u64 + 1)
                    }
                };
                let (to, tag) = (running.members[rank], running.tag | status);
                // A round waits for no acknowledgement unless the application asks for one.
                let level = running.flags & (Flags::TRANSMIT_COMPLETE | Flags::DELIVERY_COMPLETE);
                let flags = Flags::COLLECTIVE | Flags::SEND | Flags::INJECT_COMPLETE | level;
                return self.send(to, &[data], tag, 0, flags, operation).map(|()| 1);
            }
            (Step::Receive(rank, place), _) => {
                let (from, tag, room) = (running.members[rank], running.tag, running.buffer(place));
                running.expected += room.len();
                let flags = Flags::COLLECTIVE | Flags::RECEIVE;
                return self.receive(from, &[room], tag, STATUS, flags, operation).map(|()| 1);
            }
            // A member was called with a smaller count than ours.
            (Step::Wait, _) if running.expected > 0 => return Err(Error::Invalid),
            (Step::Copy { to, from }, Ok(())) => {
                running.buffer(to).fill(running.buffer(from).bytes());
            }
            (Step::Reduce { left, right }, Ok(())) => {
                let (op, datatype) =
                    (running.call.op.ok_or(Error::Invalid)?, running.call.datatype);
                let (left, right) = (running.buffer(left), running.buffer(right));
                atomics::apply(op, datatype, left, right.bytes(), &[]);
            }
            (Step::Wait, _) | (_, Err(_)) => {}
        }
        Ok(0)
    }
}
