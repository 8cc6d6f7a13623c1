//! Groups, and the running of their members' schedules over messages of our own.
//!
//! Members agree on tags without talking: a group's key follows from who is in it, and each
//! operation takes the next number. An operation that fails still goes through every step, with
//! empty messages that carry the cause. So each member that depends on a lost one hears of it,
//! nobody waits for a member that gave up, and no message is left without a receive.

mod run;
mod schedule;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use atomics::{Datatype, Form, Op};
use platform::heap;
use rustc_hash::FxHashSet;

pub use run::Begin;
pub(crate) use run::{Collectives, Messenger};
use schedule::Shape;

use crate::error::Error;
use crate::state::State;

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
    pub(crate) fn new(state: &State, members: &[u64]) -> Result<Self, Error> {
        heap::has_room_for(4 * size_of_val(members)).then_some(()).ok_or(Error::NoMemory)?;
        let (mut seen, mut rank, mut key) = (FxHashSet::default(), None, 0);
        for (position, &member) in members.iter().enumerate() {
            let endpoint = state.av.address(member)?.identity().endpoint;
            if !seen.insert(endpoint) {
                return Err(Error::Invalid);
            }
            if endpoint == state.address.identity().endpoint {
                rank = Some(position);
            }
            key = mix(key, endpoint);
        }
        Ok(Self { members: members.into(), rank, key })
    }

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
