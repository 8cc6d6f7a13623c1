//! Connection management, as in fi_cm(3).
//!
//! A client sends its request to a passive endpoint over a TCP socket, which otherwise carries only
//! a rejection. The acceptance, all data and the shutdown are frames between the two domains'
//! [`Carrier`]s, and the socket is closed as soon as the first of them has come through.

mod carrier;
mod connection;
mod message;
pub mod passive;
mod request;
mod sockets;

use std::ffi::c_void;
use std::net::SocketAddr;

use libfabric_sys::{FI_EINVAL, FI_ETOOSMALL};

pub use self::carrier::{Carrier, Carriers};
pub use self::connection::Connection;
pub use self::request::{Handles, Request};
pub use self::sockets::Manager;
use crate::errno;
use crate::handle::{Result, array, give_bytes, require};
use crate::limits::CM_DATA_SIZE;
use crate::naming::{Format, Name};

/// The application's data for a connect, an accept or a reject. fi_cm(3) would have too much cut
/// off in silence, but fabtests expects a refusal, and that loses nothing.
///
/// # Safety
/// As for [`array`].
pub unsafe fn data<'a>(start: *const c_void, len: usize) -> Result<&'a [u8]> {
    if len > CM_DATA_SIZE {
        log::warn!("{len} bytes of connection data are more than the limit of {CM_DATA_SIZE}");
        return Err(-FI_EINVAL);
    }
    // SAFETY: the caller's promise.
    unsafe { array(start.cast(), len) }
}

/// A name that has to be a socket, as those of connected and passive endpoints are in every format.
///
/// # Safety
/// As for [`array`].
pub unsafe fn read_name(format: Format, start: *const c_void, len: usize) -> Result<SocketAddr> {
    // SAFETY: the caller's promise.
    match format.decode(unsafe { array(start.cast(), len) }?).map_err(errno::code)? {
        Name::Socket(socket) => Ok(socket),
        Name::Native(_) => Err(-FI_EINVAL),
    }
}

/// The source address of an `fi_info`, which may have none.
///
/// # Safety
/// As for [`array`].
unsafe fn read_source(format: Format, start: *const c_void, len: usize) -> Result<SocketAddr> {
    // SAFETY: the caller's promise.
    if start.is_null() { Ok(format.wildcard()) } else { unsafe { read_name(format, start, len) } }
}

/// # Safety
/// The pointers are as for `fi_getname`.
pub unsafe fn give_name(
    format: Format,
    name: SocketAddr,
    buffer: *mut c_void,
    len: *mut usize,
) -> Result {
    let bytes = format.encode(Name::Socket(name)).map_err(errno::code)?;
    // SAFETY: the caller's promise.
    require(unsafe { give_bytes(buffer, len, &bytes) }?, FI_ETOOSMALL)
}
