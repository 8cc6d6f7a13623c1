//! The libfabric ABI, with no dependency on libfabric at build or link time.
//!
//! The types are those of libfabric 2.1, whose ops tables are the same in 2.6. Three structs have
//! grown over the years, so one that came from C may be shorter than its type here: touch
//! [`fi_domain_attr`], [`fi_cq_err_entry`] and [`fi_mr_attr`] field by field through raw pointers,
//! and never copy or borrow one whole.

#[allow(
    non_camel_case_types,
    clippy::missing_safety_doc,
    clippy::type_complexity,
    clippy::undocumented_unsafe_blocks,
    reason = "generated, with the names that C uses"
)]
mod bindings;
pub mod core;

use std::ffi::c_int;

pub use bindings::*;

/// The `FI_VERSION` macro.
pub const fn version(major: u32, minor: u32) -> u32 {
    (major << 16) | minor
}

// Macros with a cast or a pragma in them, which bindgen drops.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;
pub const FI_ADDR_NOTAVAIL: fi_addr_t = u64::MAX;
pub const FI_KEY_NOTAVAIL: u64 = u64::MAX;
pub const FI_SHARED_CONTEXT: usize = usize::MAX;
pub const FI_MR_UNSPEC: c_int = 0;
pub const FI_MR_BASIC: c_int = 1 << 0;
pub const FI_MR_SCALABLE: c_int = 1 << 1;
pub const FI_ORDER_NONE: u64 = 0;
pub const FI_ORDER_STRICT: u64 = 0x1ff;

/// An address format added after 2.1: IPv4 or IPv6, as the provider likes.
pub const FI_SOCKADDR_IP: u32 = FI_ADDR_UCX + 1;

/// The private `fi_getinfo` flag with which rxm and rxd look for a provider to sit on.
pub const OFI_CORE_PROV_ONLY: u64 = 1 << 59;

#[cfg(target_pointer_width = "64")]
const _: () = {
    assert!(size_of::<fi_domain_attr>() == 208);
    assert!(size_of::<fi_cq_err_entry>() == 88 && size_of::<fi_mr_attr>() == 112);
};
