//! Completion queues, each with a channel to sleep on.

use std::ffi::CStr;
use std::fmt;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::error::{Error, Result, check};
use crate::library::{Handle, never_block, verbs};
use crate::{Port, abi};

/// Clones share the queue.
#[derive(Clone)]
pub struct Cq(Arc<Queue>);

/// Which completions end a sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    Any = 0,
    /// Failures, and the receives of solicited sends.
    Solicited = 1,
}

// Fields drop in order.
struct Queue {
    cq: Handle<abi::ibv_cq>,
    poll: unsafe extern "C" fn(*mut abi::ibv_cq, i32, *mut abi::ibv_wc) -> i32,
    notify: unsafe extern "C" fn(*mut abi::ibv_cq, i32) -> i32,
    channel: Handle<abi::ibv_comp_channel>,
    _port: Port,
}

impl Cq {
    /// An overrun is fatal: keep no more work outstanding than [`capacity`](Self::capacity).
    pub fn new(port: &Port, entries: u32) -> Result<Self> {
        let (verbs, context) = (verbs(), port.context());
        let (poll, notify) = (port.op(|ops| ops.poll_cq)?, port.op(|ops| ops.req_notify_cq)?);
        // SAFETY: `Queue` keeps the port open for longer.
        let channel = unsafe {
            Handle::new(verbs.ibv_create_comp_channel(context), verbs.ibv_destroy_comp_channel)
        }
        .ok_or_else(|| Error::last("ibv_create_comp_channel"))?;
        let entries = entries.min(port.limits().cq_entries).max(1) as i32;
        // SAFETY: `Queue` keeps the channel for longer.
        let cq = unsafe {
            let raw = verbs.ibv_create_cq(context, entries, std::ptr::null_mut(), channel.raw(), 0);
            Handle::new(raw, verbs.ibv_destroy_cq)
        }
        .ok_or_else(|| Error::last_pinning("ibv_create_cq"))?;
        let cq = Self(Arc::new(Queue { cq, poll, notify, channel, _port: port.clone() }));
        never_block(cq.fd())?;
        Ok(cq)
    }

    pub fn capacity(&self) -> u32 {
        // SAFETY: the queue is alive.
        unsafe { (*self.raw()).cqe as u32 }
    }

    /// Takes as many completions as there are and `room` holds.
    #[inline]
    pub fn poll<'a>(&self, room: &'a mut [MaybeUninit<Completion>]) -> Result<&'a [Completion]> {
        let most = room.len().min(i32::MAX as usize) as i32;
        // SAFETY: `room` has space for `most` completions.
        let found = unsafe { (self.0.poll)(self.raw(), most, room.as_mut_ptr().cast()) };
        if found < 0 {
            return Err(Error::Verb {
                call: "ibv_poll_cq",
                source: std::io::ErrorKind::Other.into(),
            });
        }
        // SAFETY: the driver wrote that many.
        Ok(unsafe { std::slice::from_raw_parts(room.as_ptr().cast(), found as usize) })
    }

    /// Makes [`fd`](Self::fd) readable at the next completion of that kind. Poll once more before
    /// sleeping: completions that came earlier do not count.
    pub fn arm(&self, on: Wake) -> Result<()> {
        // SAFETY: the queue is alive.
        check("ibv_req_notify_cq", unsafe { (self.0.notify)(self.raw(), on as i32) })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.0.channel.raw()).fd) }
    }

    /// Empties [`fd`](Self::fd) without blocking. True if it had fired.
    pub fn take_wakeups(&self) -> bool {
        let (mut cq, mut tag, mut fired) = (std::ptr::null_mut(), std::ptr::null_mut(), false);
        // SAFETY: the channel is alive. Destroying a queue waits for its events to be
        // acknowledged, so each is acknowledged at once.
        unsafe {
            while verbs().ibv_get_cq_event(self.0.channel.raw(), &mut cq, &mut tag) == 0 {
                verbs().ibv_ack_cq_events(cq, 1);
                fired = true;
            }
        }
        fired
    }

    #[inline]
    pub(crate) fn raw(&self) -> *mut abi::ibv_cq {
        self.0.cq.raw()
    }
}

/// Finished work. After a failure only its id, status and queue pair mean anything, so the id must
/// say what kind of work it was.
#[repr(transparent)]
pub struct Completion(MaybeUninit<abi::ibv_wc>);

/// Drivers leave the fields that do not apply unwritten.
macro_rules! field {
    ($completion:ident.$name:ident) => {
        // SAFETY: ibv_poll_cq(3) says that the field is set in this case.
        unsafe { (*$completion.0.as_ptr()).$name }
    };
}

impl Completion {
    #[inline]
    pub fn id(&self) -> u64 {
        field!(self.wr_id)
    }

    #[inline]
    pub fn status(&self) -> Status {
        Status(field!(self.status))
    }

    /// How many bytes a successful receive took, [`GRH_LEN`](crate::GRH_LEN) included on UD.
    #[inline]
    pub fn received(&self) -> Option<usize> {
        (self.status().is_success() && field!(self.opcode) & abi::IBV_WC_RECV != 0)
            .then(|| field!(self.byte_len) as usize)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(abi::ibv_wc_status);

impl Status {
    #[inline]
    pub fn is_success(self) -> bool {
        self.0 == abi::IBV_WC_SUCCESS
    }

    /// The work was dropped because its queue pair had already failed.
    pub fn is_flushed(self) -> bool {
        self.0 == abi::IBV_WC_WR_FLUSH_ERR
    }

    /// The peer never answered, or never had a receive posted.
    pub fn is_timeout(self) -> bool {
        matches!(self.0, abi::IBV_WC_RETRY_EXC_ERR | abi::IBV_WC_RNR_RETRY_EXC_ERR)
    }

    /// The peer's adapter refused the key, the range or the kind of access.
    pub fn is_denied(self) -> bool {
        self.0 == abi::IBV_WC_REM_ACCESS_ERR
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: it returns a static string for any value.
        unsafe { CStr::from_ptr(verbs().ibv_wc_status_str(self.0)) }.to_string_lossy().fmt(f)
    }
}
