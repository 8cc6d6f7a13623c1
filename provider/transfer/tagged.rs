//! fi_tagged(3). The short forms are what MPIs time, so each has the common case inline.

use std::ptr::null_mut;

use super::*;
use crate::handle::argument;
use crate::ops;

pub static OPS: fi_ops_tagged = ops!(fi_ops_tagged {
    recv: recv,
    recvv: recvv,
    recvmsg: recvmsg,
    send: send_one,
    sendv: sendv,
    sendmsg: sendmsg,
    inject: inject,
    senddata: senddata,
    injectdata: injectdata,
});

const SEND: u64 = FI_TAGGED | FI_SEND;

#[inline(always)]
fn receiving(flags: u64) -> u64 {
    FI_TAGGED | FI_RECV | flags & RECEIVE_FLAGS
}

#[inline(always)]
unsafe fn send_short(
    ep: &Endpoint,
    to: u64,
    body: Buffer,
    tag: u64,
    data: u64,
    flags: u64,
    context: Mut,
) -> Result {
    if ep.try_send(to, body, tag, data, SEND | flags, context as usize) {
        return Ok(());
    }
    // SAFETY: see `transfer`.
    unsafe { send(ep, to, &[body], tag, data, SEND | flags, context) }
}

/// The whole of an inject, if it is a tiny one that finds the way clear.
#[inline(always)]
unsafe fn try_inject(
    ep: &Endpoint,
    (start, len): (Const, usize),
    to: u64,
    tag: u64,
    data: Option<u64>,
) -> bool {
    // SAFETY: see `transfer`.
    let body = || unsafe { Buffer::new(start.cast(), len) };
    len <= 64 && !start.is_null() && ep.try_inject(to, body(), tag, data)
}

/// Out of line, like the next, to keep them out of the way of the tiny ones.
#[inline(never)]
unsafe fn inject_plain(ep: &Endpoint, start: Const, len: usize, to: u64, tag: u64) -> Result {
    // SAFETY: see `transfer`.
    unsafe { send_short(ep, to, buffer(start, len)?, tag, 0, INJECT, null_mut()) }
}

#[inline(never)]
unsafe fn inject_with_data(
    ep: &Endpoint,
    start: Const,
    len: usize,
    data: u64,
    to: u64,
    tag: u64,
) -> Result {
    let flags = INJECT | FI_REMOTE_CQ_DATA;
    // SAFETY: see `transfer`.
    unsafe { send_short(ep, to, buffer(start, len)?, tag, data, flags, null_mut()) }
}

calls! {
    fn recv(ep, start: Mut, len: usize, _: Mut, from: u64, tag: u64, ignore: u64, context: Mut) {
        let (buffer, flags) = (buffer(start, len)?, receiving(ep.receive_flags()));
        if ep.try_receive(from, buffer, tag, ignore, flags, context as usize) {
            return Ok(());
        }
        receive(ep, from, &[buffer], tag, ignore, flags, context)
    }

    fn recvv(
        ep, iov: *const iovec, _: Descriptors, count: usize, from: u64, tag: u64, ignore: u64,
        context: Mut,
    ) {
        receive(ep, from, &vector(iov, count)?, tag, ignore, receiving(ep.receive_flags()), context)
    }

    fn recvmsg(ep, msg: *const fi_msg_tagged, flags: u64) {
        let msg = argument(msg)?;
        let probing = flags & (FI_PEEK | FI_CLAIM | FI_DISCARD);
        require(probing != FI_DISCARD && flags & FI_MULTI_RECV == 0, FI_EBADFLAGS)?;
        // These move no data, and their vectors may be anything.
        let count = if flags & (FI_PEEK | FI_DISCARD) == 0 { msg.iov_count } else { 0 };
        let buffers = vector(msg.msg_iov, count)?;
        // A claimed message is found by its context alone.
        let from = if probing & !FI_DISCARD == FI_CLAIM { FI_ADDR_UNSPEC } else { msg.addr };
        receive(ep, from, &buffers, msg.tag, msg.ignore, receiving(flags) | probing, msg.context)
    }

    fn send_one(ep, start: Const, len: usize, _: Mut, to: u64, tag: u64, context: Mut) {
        send_short(ep, to, buffer(start, len)?, tag, 0, defaults(ep), context)
    }

    fn sendv(ep, iov: *const iovec, _: Descriptors, count: usize, to: u64, tag: u64, context: Mut) {
        send(ep, to, &vector(iov, count)?, tag, 0, SEND | defaults(ep), context)
    }

    fn sendmsg(ep, msg: *const fi_msg_tagged, flags: u64) {
        let msg = argument(msg)?;
        let buffers = vector(msg.msg_iov, msg.iov_count)?;
        send(ep, msg.addr, &buffers, msg.tag, msg.data, SEND | checked(flags)?, msg.context)
    }

    fn senddata(ep, start: Const, len: usize, _: Mut, data: u64, to: u64, tag: u64, context: Mut) {
        let flags = FI_REMOTE_CQ_DATA | defaults(ep);
        send_short(ep, to, buffer(start, len)?, tag, data, flags, context)
    }

    fn inject(ep, start: Const, len: usize, to: u64, tag: u64) {
        if try_inject(ep, (start, len), to, tag, None) {
            return Ok(());
        }
        inject_plain(ep, start, len, to, tag)
    }

    fn injectdata(ep, start: Const, len: usize, data: u64, to: u64, tag: u64) {
        if try_inject(ep, (start, len), to, tag, Some(data)) {
            return Ok(());
        }
        inject_with_data(ep, start, len, data, to, tag)
    }
}
