//! fi_rma(3). Every operation completes when the target has done it, so that a bad key or range is
//! always reported to the initiator.

use std::ptr::null_mut;

use engine::{Action, Request, Span, Spans};

use super::*;
use crate::handle::argument;
use crate::limits::RMA_IOV_LIMIT;
use crate::ops;

pub static OPS: fi_ops_rma = ops!(fi_ops_rma {
    read: read,
    readv: readv,
    readmsg: readmsg,
    write: write,
    writev: writev,
    writemsg: writemsg,
    inject: inject,
    writedata: writedata,
    injectdata: injectdata,
});

const _: () = assert!(RMA_IOV_LIMIT == engine::MAX_SPANS);

/// `flags` holds `FI_READ` or `FI_WRITE`.
#[inline(never)]
unsafe fn transfer(
    ep: &Endpoint,
    local: &[Buffer],
    peer: u64,
    spans: Spans,
    data: u64,
    flags: u64,
    context: Mut,
) -> Result {
    let (action, flags) = match flags & FI_READ {
        0 => (Action::Write(spans), flags),
        _ => (Action::Read(spans), flags & !(FI_INJECT | FI_REMOTE_CQ_DATA)),
    };
    let (flags, context) = (Flags::from_bits_retain(flags | FI_RMA), context as usize);
    // SAFETY: see `transfer`.
    unsafe { ep.submit(Request { to: peer, local: local.into(), action, data, flags, context }) }
}

/// The remote side of a short form: as long as the local side.
#[inline(always)]
fn span(local: &[Buffer], address: u64, key: u64) -> Spans {
    smallvec::smallvec![Span { address, len: engine::total_len(local) as u64, key }]
}

#[inline(always)]
unsafe fn write_one(
    ep: &Endpoint,
    body: Buffer,
    peer: u64,
    (at, key): (u64, u64),
    flags: u64,
    context: Mut,
) -> Result {
    if ep.try_write(peer, body, (at, key), flags | FI_RMA, context as usize) {
        return Ok(());
    }
    // SAFETY: see `transfer`.
    unsafe { transfer(ep, &[body], peer, span(&[body], at, key), 0, flags, context) }
}

#[inline(always)]
unsafe fn transfer_msg(ep: &Endpoint, msg: *const fi_msg_rma, flags: u64) -> Result {
    // SAFETY: see `transfer`.
    unsafe {
        let msg = argument(msg)?;
        require(msg.rma_iov_count <= RMA_IOV_LIMIT, FI_EINVAL)?;
        let spans = array(msg.rma_iov, msg.rma_iov_count)?.iter();
        let spans = spans.map(|iov| Span { address: iov.addr, len: iov.len as u64, key: iov.key });
        let local = vector(msg.msg_iov, msg.iov_count)?;
        transfer(ep, &local, msg.addr, spans.collect(), msg.data, flags, msg.context)
    }
}

calls! {
    fn read(ep, start: Mut, len: usize, _: Mut, peer: u64, at: u64, key: u64, context: Mut) {
        let local = &[buffer(start, len)?];
        transfer(ep, local, peer, span(local, at, key), 0, FI_READ | defaults(ep), context)
    }

    fn readv(
        ep, iov: *const iovec, _: Descriptors, count: usize, peer: u64, at: u64, key: u64,
        context: Mut,
    ) {
        let local = &vector(iov, count)?;
        transfer(ep, local, peer, span(local, at, key), 0, FI_READ | defaults(ep), context)
    }

    fn readmsg(ep, msg: *const fi_msg_rma, flags: u64) {
        transfer_msg(ep, msg, FI_READ | checked(flags)?)
    }

    fn write(ep, start: Const, len: usize, _: Mut, peer: u64, at: u64, key: u64, context: Mut) {
        write_one(ep, buffer(start, len)?, peer, (at, key), FI_WRITE | defaults(ep), context)
    }

    fn writev(
        ep, iov: *const iovec, _: Descriptors, count: usize, peer: u64, at: u64, key: u64,
        context: Mut,
    ) {
        let local = &vector(iov, count)?;
        transfer(ep, local, peer, span(local, at, key), 0, FI_WRITE | defaults(ep), context)
    }

    fn writemsg(ep, msg: *const fi_msg_rma, flags: u64) {
        transfer_msg(ep, msg, FI_WRITE | checked(flags)?)
    }

    fn writedata(
        ep, start: Const, len: usize, _: Mut, data: u64, peer: u64, at: u64, key: u64, context: Mut,
    ) {
        let (local, flags) = (&[buffer(start, len)?], FI_WRITE | FI_REMOTE_CQ_DATA | defaults(ep));
        transfer(ep, local, peer, span(local, at, key), data, flags, context)
    }

    fn inject(ep, start: Const, len: usize, peer: u64, at: u64, key: u64) {
        write_one(ep, buffer(start, len)?, peer, (at, key), FI_WRITE | INJECT, null_mut())
    }

    fn injectdata(ep, start: Const, len: usize, data: u64, peer: u64, at: u64, key: u64) {
        let (local, flags) = (&[buffer(start, len)?], FI_WRITE | FI_REMOTE_CQ_DATA | INJECT);
        transfer(ep, local, peer, span(local, at, key), data, flags, null_mut())
    }
}
