//! An open port: its context, protection domain, limits and asynchronous events.

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::library::{Context, Devices, Handle, never_block, verbs};
use crate::ports::{follow, survey_port};
use crate::{LocalPort, abi};

/// What the adapter can do. Constructors clamp to these, and say what they got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub queue_pairs: u32,
    pub queue_depth: u32,
    pub cq_entries: u32,
    /// 0 if the adapter has no shared receive queues.
    pub srq_depth: u32,
    /// How many RDMA reads a queue pair may have under way.
    pub reads: u8,
    /// Under loss, Soft-RoCE can give up a read half done, report it as a success, and only then
    /// fail the queue pair (`check_ack` in Linux's `rxe_comp.c`).
    pub misreports_reads: bool,
}

/// `RXE_VENDOR_ID` in Linux's `rxe_param.h`.
const SOFT_ROCE: u32 = 0xff_ffff;

/// News from the adapter. Any of them may come twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    PortDown,
    PortUp,
    /// The LID, the GID table or the partition table changed, so our address may be out of date.
    Readdressed,
    /// The queue pair with this number has entered the error state.
    QueuePairFailed(u32),
    /// The failed queue pair with this number takes no more from its shared receive queue.
    LastReceive(u32),
    /// The adapter, a completion queue or a shared receive queue is beyond use.
    Fatal,
}

/// Clones share the port, which closes with the last of them and of its resources.
#[derive(Clone)]
pub struct Port(Arc<Open>, Arc<LocalPort>);

// Fields drop in order.
struct Open {
    pd: Handle<abi::ibv_pd>,
    context: Context,
    sysfs: PathBuf,
    limits: Limits,
}

impl Port {
    pub fn open(local: &LocalPort) -> Result<Self> {
        let gone = || Error::NoDevice(local.device.clone());
        let devices = Devices::list().map_err(|_| gone())?;
        let found = devices.iter().find(|d| d.name() == local.device).ok_or_else(gone)?;
        let (context, sysfs) = (found.open()?, found.sysfs());
        let device = context.query_device()?;
        // This fails if the adapter has no such port.
        context.query_port(local.number)?;
        let verbs = verbs();
        // SAFETY: the context is open, and outlives the domain here and in `Open`.
        let pd = unsafe { Handle::new(verbs.ibv_alloc_pd(context.raw()), verbs.ibv_dealloc_pd) }
            .ok_or_else(|| Error::last("ibv_alloc_pd"))?;
        let count = |value: i32| value.max(0) as u32;
        let limits = Limits {
            queue_pairs: count(device.max_qp),
            queue_depth: count(device.max_qp_wr),
            cq_entries: count(device.max_cqe),
            srq_depth: if device.max_srq > 0 { count(device.max_srq_wr) } else { 0 },
            reads: device.max_qp_init_rd_atom.clamp(0, 255) as u8,
            misreports_reads: device.vendor_id == SOFT_ROCE,
        };
        let port = Self(Arc::new(Open { pd, context, sysfs, limits }), Arc::new(local.clone()));
        never_block(port.event_fd())?;
        Ok(port)
    }

    pub fn local(&self) -> &LocalPort {
        &self.1
    }

    /// The same open port under the address that it has now, or `None` while it has none that
    /// could stand for this one.
    pub fn readdressed(&self) -> Option<Self> {
        let now = survey_port(&self.0.context, &self.0.sysfs, self.local().number).ok()?;
        Some(Self(Arc::clone(&self.0), Arc::new(follow(&now, self.local())?)))
    }

    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }

    /// Asks the kernel whether the port is active now.
    pub fn is_active(&self) -> bool {
        let attr = self.0.context.query_port(self.local().number);
        attr.is_ok_and(|attr| crate::PortState::from_verbs(attr.state) == crate::PortState::Active)
    }

    /// Readable while [`next_event`](Self::next_event) has something to read.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.context()).async_fd) }
    }

    /// The next event that concerns this port. It makes a system call, and never blocks.
    pub fn next_event(&self) -> Option<Event> {
        let mut raw = abi::ibv_async_event::default();
        if self.is_inherited() {
            return None;
        }
        // SAFETY: the context is open.
        while unsafe { verbs().ibv_get_async_event(self.context(), &mut raw) } == 0 {
            // SAFETY: the event is fresh, and we acknowledge it once.
            let event = unsafe {
                let event = self.translate(&raw);
                verbs().ibv_ack_async_event(&mut raw);
                event
            };
            if event.is_some() {
                return event;
            }
        }
        // The kernel answers so for good once the adapter has been taken away.
        (std::io::Error::last_os_error().raw_os_error() == Some(libc::EIO)).then_some(Event::Fatal)
    }

    /// # Safety
    /// `raw` is not acknowledged yet, which keeps the object that it names from being destroyed.
    unsafe fn translate(&self, raw: &abi::ibv_async_event) -> Option<Event> {
        let of_port = match raw.event_type {
            abi::IBV_EVENT_PORT_ERR => Event::PortDown,
            abi::IBV_EVENT_PORT_ACTIVE => Event::PortUp,
            abi::IBV_EVENT_LID_CHANGE | abi::IBV_EVENT_GID_CHANGE | abi::IBV_EVENT_PKEY_CHANGE => {
                Event::Readdressed
            }
            abi::IBV_EVENT_QP_FATAL | abi::IBV_EVENT_QP_REQ_ERR | abi::IBV_EVENT_QP_ACCESS_ERR => {
                // SAFETY: these events name a queue pair.
                return Some(Event::QueuePairFailed(unsafe { (*raw.element.qp).qp_num }));
            }
            abi::IBV_EVENT_QP_LAST_WQE_REACHED => {
                // SAFETY: this event names a queue pair.
                return Some(Event::LastReceive(unsafe { (*raw.element.qp).qp_num }));
            }
            abi::IBV_EVENT_DEVICE_FATAL | abi::IBV_EVENT_CQ_ERR | abi::IBV_EVENT_SRQ_ERR => {
                return Some(Event::Fatal);
            }
            _ => return None,
        };
        // SAFETY: these events name a port.
        (unsafe { raw.element.port_num } == i32::from(self.local().number)).then_some(of_port)
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.0.context.is_inherited()
    }

    pub(crate) fn context(&self) -> *mut abi::ibv_context {
        self.0.context.raw()
    }

    pub(crate) fn pd(&self) -> *mut abi::ibv_pd {
        self.0.pd.raw()
    }

    /// The driver's entry points for the data path, which the headers reach by inline functions.
    pub(crate) fn op<F>(&self, pick: impl FnOnce(&abi::ibv_context_ops) -> Option<F>) -> Result<F> {
        // SAFETY: the table is constant while the context is open.
        pick(unsafe { &(*self.context()).ops }).ok_or_else(|| Error::Verb {
            call: "finding the driver's data path",
            source: std::io::ErrorKind::Unsupported.into(),
        })
    }
}
