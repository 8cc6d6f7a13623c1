//! Event queues. They belong to the fabric, outside any domain's threading model, and so are always
//! locked and drive no endpoint.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::time::Duration;

use libfabric_sys::*;
use parking_lot::Mutex;
use transport::Buffer;

use crate::fabric::Fabric;
use crate::guard::guard;
use crate::handle::{Object, Result, argument, array, close, entry, give, require, table};
use crate::wait::{self, Bell, Waitable};
use crate::{errno, ops, shared_object};

pub struct EventQueue {
    _fabric: Arc<Fabric>,
    /// Each event's type and bytes.
    events: Mutex<VecDeque<(u32, Vec<u8>)>>,
    /// The application may write events of its own.
    writable: bool,
    bell: Arc<Bell>,
}

static FID_OPS: fi_ops = ops!(fi_ops {
    close: close::<Arc<EventQueue>>,
    control: wait::control::<EventQueue>,
} stubs { bind, ops_open, tostr, ops_set });
shared_object!(EventQueue, fid_eq, FI_CLASS_EQ, FID_OPS);

static OPS: fi_ops_eq = ops!(fi_ops_eq {
    read: read,
    readerr: read_error,
    write: write,
    sread: wait_and_read,
    strerror: errno::strerror,
});

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_eq(3) says.
    entry(|| unsafe {
        let attr = argument(attr)?;
        require(attr.flags & !(FI_WRITE | FI_AFFINITY) == 0, FI_EBADFLAGS)?;
        let queue = EventQueue {
            _fabric: Arc::<Fabric>::of(fabric).clone(),
            events: Mutex::default(),
            writable: attr.flags & FI_WRITE != 0,
            bell: Bell::new(attr.wait_obj)?,
        };
        Arc::new(queue).publish(fid_eq { ops: table(&OPS), ..Default::default() }, context, out)
    })
}

impl EventQueue {
    pub fn push(&self, event: u32, bytes: Vec<u8>) {
        self.events.lock().push_back((event, bytes));
        self.bell.ring();
    }
}

impl Waitable for EventQueue {
    fn bell(&self) -> &Arc<Bell> {
        &self.bell
    }

    fn arm(&self) -> Duration {
        if self.events.lock().is_empty() { Duration::MAX } else { Duration::ZERO }
    }
}

fn length(body: impl FnOnce() -> Result<usize>) -> isize {
    guard(|| body().map_or_else(|code| code as isize, |len| len as isize))
}

unsafe extern "C" fn read(
    eq: *mut fid_eq,
    event: *mut u32,
    buffer: *mut c_void,
    len: usize,
    flags: u64,
) -> isize {
    // SAFETY: the pointers are as fi_eq(3) says.
    length(|| unsafe {
        let (mut events, buffer) =
            (Arc::<EventQueue>::of(eq).events.lock(), Buffer::new(buffer.cast(), len));
        let (kind, bytes) = events.front().ok_or(-FI_EAGAIN)?;
        require(bytes.len() <= buffer.len(), FI_ETOOSMALL)?;
        give(event, *kind)?;
        let copied = buffer.fill(bytes);
        if flags & FI_PEEK == 0 {
            events.pop_front();
        }
        Ok(copied)
    })
}

unsafe extern "C" fn wait_and_read(
    eq: *mut fid_eq,
    event: *mut u32,
    buffer: *mut c_void,
    len: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    // SAFETY: the pointers are as fi_eq(3) says.
    guard(|| unsafe {
        let nothing = -FI_EAGAIN as isize;
        let attempt = || Some(read(eq, event, buffer, len, flags)).filter(|&read| read != nothing);
        Arc::<EventQueue>::of(eq).wait(timeout, attempt).unwrap_or(nothing)
    })
}

/// No operation of ours reports an error here.
unsafe extern "C" fn read_error(_: *mut fid_eq, _: *mut fi_eq_err_entry, _flags: u64) -> isize {
    -FI_EAGAIN as isize
}

unsafe extern "C" fn write(
    eq: *mut fid_eq,
    event: u32,
    buffer: *const c_void,
    len: usize,
    _flags: u64,
) -> isize {
    // SAFETY: the pointers are as fi_eq(3) says.
    length(|| unsafe {
        let queue = Arc::<EventQueue>::of(eq);
        require(queue.writable, FI_EINVAL)?;
        queue.push(event, array(buffer.cast::<u8>(), len)?.to_vec());
        Ok(len)
    })
}
