//! The data-transfer calls: each form of each becomes one of three calls on [`Endpoint`].
//!
//! Every `unsafe` block in these modules rests on one promise, which the man page of each call
//! makes for the application: the handle is an open endpoint, arrays are as long as their counts,
//! and buffers stay ours until the operation completes, or until we return for an inject.

pub mod atomic;
pub mod collective;
pub mod message;
pub mod rma;
pub mod tagged;

use std::ffi::c_void;

use engine::Flags;
use libc::iovec;
use libfabric_sys::*;
use smallvec::SmallVec;
use transport::Buffer;

use crate::endpoint::Endpoint;
use crate::handle::{Object, Result, array, entry, require};
use crate::limits::IOV_LIMIT;

type Vector = SmallVec<[Buffer; IOV_LIMIT]>;

const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
const TRANSMIT_FLAGS: u64 =
    FI_COMPLETION | FI_INJECT | FI_FENCE | FI_REMOTE_CQ_DATA | FI_TRIGGER | LEVELS;
const RECEIVE_FLAGS: u64 = FI_COMPLETION | FI_TRIGGER;

/// The flags of the inject calls, which ignore the endpoint's defaults.
const INJECT: u64 = FI_INJECT | FI_INJECT_COMPLETE | Flags::SILENT.bits();

/// Runs the body of a data-transfer call.
#[inline(always)]
unsafe fn call(endpoint: *mut fid_ep, body: impl FnOnce(&Endpoint) -> Result) -> isize {
    // SAFETY: see the module.
    entry(|| body(unsafe { Endpoint::of(endpoint) }?)) as isize
}

/// The flags of a short form.
#[inline(always)]
fn defaults(endpoint: &Endpoint) -> u64 {
    endpoint.transmit_flags() & TRANSMIT_FLAGS & !FI_REMOTE_CQ_DATA
}

/// The flags of a `*msg` form. Hints that mean nothing to us are dropped, but not a guarantee that
/// we cannot give.
#[inline(always)]
fn checked(flags: u64) -> Result<u64> {
    require(flags & (FI_COMMIT_COMPLETE | FI_MULTICAST) == 0, FI_EBADFLAGS)?;
    Ok(flags & TRANSMIT_FLAGS)
}

#[inline(always)]
unsafe fn buffer(start: *const c_void, len: usize) -> Result<Buffer> {
    require((!start.is_null() || len == 0) && len <= crate::limits::MAX_MSG_SIZE, FI_EINVAL)?;
    // SAFETY: see the module.
    Ok(unsafe { Buffer::new(start.cast(), len) })
}

#[inline(always)]
unsafe fn vector(iov: *const iovec, count: usize) -> Result<Vector> {
    require(count <= IOV_LIMIT, FI_EINVAL)?;
    let mut buffers = Vector::new();
    // SAFETY: see the module.
    unsafe {
        for piece in array(iov, count)? {
            buffers.push(buffer(piece.iov_base, piece.iov_len)?);
        }
    }
    Ok(buffers)
}

/// The one copy of the send path that all but the hottest forms share.
#[inline(never)]
unsafe fn send(
    endpoint: &Endpoint,
    to: u64,
    buffers: &[Buffer],
    tag: u64,
    data: u64,
    flags: u64,
    context: *mut c_void,
) -> Result {
    // SAFETY: see the module.
    unsafe { endpoint.send(to, buffers, tag, data, flags, context as usize) }
}

/// Likewise for receives.
#[inline(never)]
unsafe fn receive(
    endpoint: &Endpoint,
    from: u64,
    buffers: &[Buffer],
    tag: u64,
    ignore: u64,
    flags: u64,
    context: *mut c_void,
) -> Result {
    require(flags & FI_MULTI_RECV == 0 || buffers.len() <= 1, FI_EINVAL)?;
    // SAFETY: see the module.
    unsafe { endpoint.receive(from, buffers, tag, ignore, flags, context as usize) }
}

/// Defines the entry points of one ops table. Each body has `$endpoint` and may use `?`.
macro_rules! calls {
    ($(fn $name:ident$(<$constant:ident>)?($endpoint:ident $(, $arg:tt: $type:ty)* $(,)?) $body:block)*) => {$(
        unsafe extern "C" fn $name$(<const $constant: u32>)?(handle: *mut fid_ep $(, $arg: $type)*) -> isize {
            // SAFETY: see `transfer`.
            unsafe { call(handle, #[inline(always)] |$endpoint: &Endpoint| $body) }
        }
    )*};
}
use calls;

/// C's `void *`, `const void *` and `void **`, which fill these signatures.
type Mut = *mut c_void;
type Const = *const c_void;
type Descriptors = *mut *mut c_void;
