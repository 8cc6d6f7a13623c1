//! `fi_getinfo`: reads the hints out of C, and writes the answer back. [`offer`] decides what it is.

mod offer;
#[cfg(test)]
mod runtime_tests;
mod template;
#[cfg(test)]
mod tests;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::offset_of;
use std::{ptr, slice};

use libfabric_sys::core::Info;
use libfabric_sys::*;

use crate::guard::guard;
use crate::naming::{Ends, Query};
use crate::{NAME, VERSION, params};
use offer::{Attributes, Mismatch, TYPES, offer};
pub use offer::{FREE_ORDERS, RX_OP_FLAGS, TX_OP_FLAGS, mr_mode_bits};
pub use template::Template;

/// # Safety
/// The arguments are as fi_getinfo(3) describes them.
pub unsafe extern "C" fn getinfo(
    api: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    guard(|| {
        // rxm and rxd would list their layers over us ahead of our own entry.
        if flags & OFI_CORE_PROV_ONLY != 0 {
            return -FI_ENODATA;
        }
        if let Err(code) = params::settings() {
            return code;
        }
        // SAFETY: the caller's pointers are null or valid.
        match unsafe { answer(api, text(node), text(service), flags, hints.as_ref()) } {
            Ok(Some(info)) => {
                // SAFETY: the core passes a place for the result.
                unsafe { out.write(info.into_raw()) };
                0
            }
            Ok(None) => -FI_ENOMEM,
            Err(Mismatch(reason)) => {
                log::info!("fi_getinfo finds no match: {reason}");
                -FI_ENODATA
            }
        }
    })
}

/// `Ok(None)` if memory ran out.
///
/// # Safety
/// The pointers in `hints` are null or valid.
unsafe fn answer(
    api: u32,
    node: Option<&CStr>,
    service: Option<&CStr>,
    flags: u64,
    hints: Option<&fi_info>,
) -> Result<Option<Info>, Mismatch> {
    let blank = fi_info::default();
    let given = hints.unwrap_or(&blank);
    // SAFETY: the caller's promise.
    let (asked, source, destination) = unsafe {
        let asked = hints.map_or(Ok(Attributes::without_hints()), |hints| read(api, hints))?;
        let source = bytes(given.src_addr, given.src_addrlen);
        (asked, source, bytes(given.dest_addr, given.dest_addrlen))
    };
    let of_type = |type_| offer(api, &Attributes { ep: fi_ep_attr { type_, ..asked.ep }, ..asked });
    let offers = match asked.ep.type_ {
        FI_EP_UNSPEC => TYPES.map(of_type).into(),
        type_ => vec![of_type(type_)],
    };
    if let (Some(Err(first)), true) = (offers.first(), offers.iter().all(Result::is_err)) {
        return Err(Mismatch(first.0.clone()));
    }
    let query = Query { node, service, flags, format: given.addr_format, source, destination };
    let ends = query.resolve().map_err(|error| Mismatch(error.to_string()))?;
    let mut list = None::<Info>;
    for attributes in offers.iter().flatten().rev() {
        let Some(info) = write(attributes, &ends) else { return Ok(None) };
        // SAFETY: we own the struct, and dropping it frees those behind it too.
        let raw = unsafe { &mut *info.as_ptr() };
        raw.next = list.map_or(ptr::null_mut(), Info::into_raw);
        if attributes.ep.type_ == FI_EP_MSG {
            raw.handle = given.handle;
        }
        list = Some(info);
    }
    Ok(list)
}

/// The parts of the two structs that every core since 1.5 has.
const TX_PREFIX: usize = offset_of!(fi_tx_attr, tclass);
const DOMAIN_PREFIX: usize = offset_of!(fi_domain_attr, tclass);

/// Copies the hints, and checks those that are names.
///
/// # Safety
/// The pointers in `hints` are null or valid.
unsafe fn read(api: u32, hints: &fi_info) -> Result<Attributes, Mismatch> {
    // The core refuses an API later than its own, so its struct is at least this long.
    let domain_len = match api {
        _ if api >= version(2, 0) => size_of::<fi_domain_attr>(),
        _ if api >= version(1, 20) => offset_of!(fi_domain_attr, max_group_id),
        _ => DOMAIN_PREFIX,
    };
    let mut asked = Attributes { caps: hints.caps, ..Default::default() };
    // SAFETY: the caller's promise, and no copy is longer than the struct in any core.
    let names = unsafe {
        copy(hints.tx_attr, &mut asked.tx, TX_PREFIX);
        copy(hints.rx_attr, &mut asked.rx, size_of::<fi_rx_attr>());
        copy(hints.ep_attr, &mut asked.ep, size_of::<fi_ep_attr>());
        copy(hints.domain_attr, &mut asked.domain, domain_len);
        copy(hints.fabric_attr, &mut asked.fabric, size_of::<fi_fabric_attr>());
        [("fabric", text(asked.fabric.name)), ("domain", text(asked.domain.name))]
    };
    for (kind, name) in names {
        if let Some(name) =
            name.filter(|name| !name.to_bytes().eq_ignore_ascii_case(NAME.to_bytes()))
        {
            return Err(Mismatch(format!("the only {kind} is {NAME:?}, not {name:?}")));
        }
    }
    Ok(asked)
}

/// `None` if memory ran out. `prov_name` stays null, since the core appends our name to it.
fn write(attributes: &Attributes, ends: &Ends) -> Option<Info> {
    let info = Info::allocate()?;
    // SAFETY: we own the struct and its attributes, and no copy is longer than they are in any
    // core. What `allocate` returns is put into the struct at once, so dropping that frees it.
    unsafe {
        let raw = &mut *info.as_ptr();
        raw.caps = attributes.caps;
        copy(&attributes.tx, raw.tx_attr, TX_PREFIX);
        copy(&attributes.rx, raw.rx_attr, size_of::<fi_rx_attr>());
        copy(&attributes.ep, raw.ep_attr, size_of::<fi_ep_attr>());
        copy(&attributes.domain, raw.domain_attr, DOMAIN_PREFIX);
        (*raw.domain_attr).name = allocate(NAME.to_bytes_with_nul())?.cast();
        (*raw.fabric_attr).name = allocate(NAME.to_bytes_with_nul())?.cast();
        (*raw.fabric_attr).fabric = attributes.fabric.fabric;
        (*raw.fabric_attr).prov_version = VERSION;
        raw.addr_format = ends.format.raw();
        (raw.src_addr, raw.src_addrlen) = (allocate(&ends.source)?, ends.source.len());
        if let Some(destination) = &ends.destination {
            (raw.dest_addr, raw.dest_addrlen) = (allocate(destination)?, destination.len());
        }
    }
    Some(info)
}

/// A copy that the core can `free`.
fn allocate(bytes: &[u8]) -> Option<*mut c_void> {
    // SAFETY: the block is as long as `bytes`, and is used only if it is not null.
    unsafe {
        let block = ptr::NonNull::new(libc::malloc(bytes.len()))?.as_ptr();
        ptr::copy_nonoverlapping(bytes.as_ptr(), block.cast(), bytes.len());
        Some(block)
    }
}

/// # Safety
/// `from` is null, or both have `len` bytes.
unsafe fn copy<T>(from: *const T, to: *mut T, len: usize) {
    if !from.is_null() {
        // SAFETY: the caller's promise.
        unsafe { ptr::copy_nonoverlapping(from.cast::<u8>(), to.cast(), len) };
    }
}

/// # Safety
/// `text` is null or a C string that outlives `'a`.
unsafe fn text<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// # Safety
/// `start` is null or points to `len` bytes that outlive `'a`.
unsafe fn bytes<'a>(start: *const c_void, len: usize) -> Option<&'a [u8]> {
    // SAFETY: the caller's promise.
    (!start.is_null()).then(|| unsafe { slice::from_raw_parts(start.cast(), len) })
}
