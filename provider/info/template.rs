//! The `fi_info` of a passive endpoint, from which that of each connection request is made.

use std::net::SocketAddr;

use libfabric_sys::core::Info;
use libfabric_sys::*;

use super::offer::{Attributes, Mismatch, offer};
use super::{allocate, read, write};
use crate::NAME;
use crate::handle::{Result, require};
use crate::naming::{Ends, Format, Name};

pub struct Template {
    attributes: Attributes,
    api: u32,
    pub format: Format,
}

// SAFETY: an offer's only pointer is to the application's fabric, and is never followed.
unsafe impl Send for Template {}
// SAFETY: likewise.
unsafe impl Sync for Template {}

impl Template {
    /// # Safety
    /// The pointers in `info` are null or valid.
    pub unsafe fn read(api: u32, info: &fi_info) -> Result<Self> {
        // SAFETY: the caller's promise.
        let attributes = unsafe { read(api, info) }.and_then(|asked| offer(api, &asked));
        let attributes = attributes.map_err(|Mismatch(reason)| {
            log::warn!("cannot open a passive endpoint: {reason}");
            -FI_EINVAL
        })?;
        require(attributes.ep.type_ == FI_EP_MSG, FI_EINVAL)?;
        Ok(Self { attributes, api, format: Format::from_raw(info.addr_format).ok_or(-FI_EINVAL)? })
    }

    /// `None` if memory ran out. The core does not see this one, so its part is done here.
    pub fn instantiate(
        &self,
        (ours, theirs): (SocketAddr, SocketAddr),
        handle: usize,
    ) -> Option<Info> {
        let encode = |socket| self.format.encode(Name::Socket(socket)).ok();
        let ends = Ends { format: self.format, source: encode(ours)?, destination: encode(theirs) };
        let info = write(&self.attributes, &ends)?;
        // SAFETY: we own the struct and its attributes.
        unsafe {
            let raw = &mut *info.as_ptr();
            raw.handle = handle as _;
            (*raw.fabric_attr).api_version = self.api;
            (*raw.fabric_attr).prov_name = allocate(NAME.to_bytes_with_nul())?.cast();
        }
        Some(info)
    }
}
