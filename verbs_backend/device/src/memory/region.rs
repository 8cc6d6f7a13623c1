//! One verbs memory region.

use crate::error::{Error, Result};
use crate::library::{Handle, verbs};
use crate::{Port, abi};

/// What is to be done to a buffer, and by whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MemoryAccess {
    /// The source of our send or RDMA write. It may be read-only memory.
    LocalRead,
    /// The destination of our receive or RDMA read.
    LocalWrite,
    /// The source of a peer's RDMA read. It may be read-only memory.
    RemoteRead,
    /// The destination of a peer's RDMA write.
    RemoteWrite,
}

impl MemoryAccess {
    pub(super) fn is_remote(self) -> bool {
        matches!(self, Self::RemoteRead | Self::RemoteWrite)
    }

    pub(super) fn flags(self) -> u32 {
        match self {
            Self::LocalRead => 0,
            Self::LocalWrite => abi::IBV_ACCESS_LOCAL_WRITE,
            Self::RemoteRead => abi::IBV_ACCESS_REMOTE_READ,
            // ibv_reg_mr(3) demands the pair.
            Self::RemoteWrite => abi::IBV_ACCESS_LOCAL_WRITE | abi::IBV_ACCESS_REMOTE_WRITE,
        }
    }
}

// Fields drop in order.
pub(super) struct Region {
    _mr: Handle<abi::ibv_mr>,
    pub lkey: u32,
    pub rkey: u32,
    _port: Port,
}

impl Region {
    pub fn new(port: &Port, start: *mut u8, len: usize, access: MemoryAccess) -> Result<Self> {
        if port.is_inherited() {
            return Err(Error::Forked);
        }
        let verbs = verbs();
        // SAFETY: the kernel checks the range, and we keep the port open for longer. The header
        // calls this same symbol unless optional flags are set, and we set none.
        let mr = unsafe {
            let raw = verbs.ibv_reg_mr(port.pd(), start.cast(), len, access.flags() as i32);
            Handle::new(raw, verbs.ibv_dereg_mr)
        }
        .ok_or_else(|| Error::last_pinning("ibv_reg_mr"))?;
        // SAFETY: the region is alive.
        let (lkey, rkey) = unsafe { ((*mr.raw()).lkey, (*mr.raw()).rkey) };
        Ok(Self { _mr: mr, lkey, rkey, _port: port.clone() })
    }
}
