//! fi_collective(3). A count is of the elements that one member gives to or gets from one other.

use std::ffi::c_int;
use std::ptr::{null, null_mut};

use atomics::{Datatype, Op};
use engine::collective::{Begin, Call, Kind, MAX_COLLECTIVE, can_reduce};
use platform::Shared;

use super::*;
use crate::limits::OBJECT_COUNT;
use crate::ops;

pub static OPS: fi_ops_collective = ops!(fi_ops_collective {
    barrier: barrier,
    barrier2: barrier_with_flags,
    broadcast: broadcast,
    alltoall: among_all::<FI_ALLTOALL>,
    allgather: among_all::<FI_ALLGATHER>,
    allreduce: reducing::<FI_ALLREDUCE>,
    reduce_scatter: reducing::<FI_REDUCE_SCATTER>,
    reduce: reduce,
    scatter: rooted::<FI_SCATTER>,
    gather: rooted::<FI_GATHER>,
} stubs { msg });

/// The most bytes of one member's block, in a group of any size.
const MAX_BLOCK: usize = MAX_COLLECTIVE / OBJECT_COUNT;

/// A call of no elements, if we can do its kind. What a kind has no use for is not looked at.
fn describe(kind: fi_collective_op, datatype: fi_datatype, op: fi_op) -> Result<Call> {
    let kind = *Kind::ALL.get(kind as usize).ok_or(-FI_EOPNOTSUPP)?;
    if kind == Kind::Barrier {
        return Ok(Call::BARRIER);
    }
    let datatype = Datatype::from_raw(datatype).ok_or(-FI_EOPNOTSUPP)?;
    let op = Op::from_raw(op).filter(|&op| can_reduce(op, datatype));
    require(op.is_some() || !kind.reduces(), FI_EOPNOTSUPP)?;
    Ok(Call { kind, datatype, op, ..Call::BARRIER })
}

pub unsafe extern "C" fn query(
    _domain: *mut fid_domain,
    kind: fi_collective_op,
    attr: *mut fi_collective_attr,
    _flags: u64,
) -> c_int {
    entry(|| {
        // SAFETY: the pointer is as fi_collective(3) says.
        let attr = unsafe { attr.as_mut() }.ok_or(-FI_EINVAL)?;
        require(attr.mode == 0, FI_EINVAL)?;
        let call = describe(kind, attr.datatype, attr.op)?;
        let size = if call.kind == Kind::Barrier { 0 } else { call.datatype.size() };
        attr.datatype_attr =
            fi_atomic_attr { count: MAX_BLOCK.checked_div(size).unwrap_or(0), size };
        attr.max_members = OBJECT_COUNT;
        Ok(())
    })
}

/// The input, the place for the result, and the count.
type Data = (Const, Mut, usize);

const NO_DATA: Data = (null(), null_mut(), 0);

#[inline(never)]
unsafe fn start(
    ep: &Endpoint,
    call: Call,
    (input, output, count): Data,
    group: fi_addr_t,
    flags: u64,
    context: Mut,
) -> Result {
    let flags = checked(flags)?;
    require(flags & (FI_FENCE | FI_TRIGGER | FI_REMOTE_CQ_DATA) == 0, FI_EBADFLAGS)?;
    require(count <= MAX_BLOCK / call.datatype.size(), FI_EMSGSIZE)?;
    let (group, call) = (ep.base.group(group)?, Call { count, ..call });
    let [given, got] = group.lens(&call).map_err(errno::code)?;
    require((given == 0 || !input.is_null()) && (got == 0 || !output.is_null()), FI_EINVAL)?;
    // SAFETY: see `transfer`.
    let buffers = unsafe { [Shared::new(input.cast(), given), Shared::new(output.cast(), got)] };
    let (flags, context) = (Flags::from_bits_retain(flags), context as usize);
    let begun = ep
        .base
        .worker
        .context
        .lock()
        .collective(&group, Begin::Call { call, buffers, flags, context });
    begun.map(drop).map_err(errno::code)
}

calls! {
    fn barrier(ep, group: fi_addr_t, context: Mut) {
        start(ep, Call::BARRIER, NO_DATA, group, defaults(ep) & (FI_COMPLETION | LEVELS), context)
    }

    fn barrier_with_flags(ep, group: fi_addr_t, flags: u64, context: Mut) {
        start(ep, Call::BARRIER, NO_DATA, group, flags, context)
    }

    fn broadcast(ep, data: Mut, count: usize, _: Mut, group: fi_addr_t, root: fi_addr_t,
                 datatype: fi_datatype, flags: u64, context: Mut) {
        let call = Call { root, ..describe(FI_BROADCAST, datatype, FI_NOOP)? };
        start(ep, call, (data, data, count), group, flags, context)
    }

    fn among_all<KIND>(ep, input: Const, count: usize, _: Mut, output: Mut, _: Mut,
                       group: fi_addr_t, datatype: fi_datatype, flags: u64, context: Mut) {
        start(ep, describe(KIND, datatype, FI_NOOP)?, (input, output, count), group, flags, context)
    }

    fn reducing<KIND>(ep, input: Const, count: usize, _: Mut, output: Mut, _: Mut,
                      group: fi_addr_t, datatype: fi_datatype, op: fi_op, flags: u64, context: Mut) {
        start(ep, describe(KIND, datatype, op)?, (input, output, count), group, flags, context)
    }

    fn reduce(ep, input: Const, count: usize, _: Mut, output: Mut, _: Mut, group: fi_addr_t,
              root: fi_addr_t, datatype: fi_datatype, op: fi_op, flags: u64, context: Mut) {
        let call = Call { root, ..describe(FI_REDUCE, datatype, op)? };
        start(ep, call, (input, output, count), group, flags, context)
    }

    fn rooted<KIND>(ep, input: Const, count: usize, _: Mut, output: Mut, _: Mut, group: fi_addr_t,
                    root: fi_addr_t, datatype: fi_datatype, flags: u64, context: Mut) {
        let call = Call { root, ..describe(KIND, datatype, FI_NOOP)? };
        start(ep, call, (input, output, count), group, flags, context)
    }
}
