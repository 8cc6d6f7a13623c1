//! What an endpoint is called. It opens a port for look-ups only if the application named a service
//! or uses socket addresses, which MPIs do not.

use std::ffi::{c_int, c_void};
use std::io::ErrorKind;
use std::net::SocketAddr;

use engine::Name;
use libfabric_sys::*;
use parking_lot::Mutex;
use transport::Address;

use super::{Endpoint, Role};
use crate::domain::Domain;
use crate::errno::{self, os_code};
use crate::handle::{Object, Result, array, entry, give_bytes, require};
use crate::naming::{Format, Listener};
use crate::worker::Context;
use crate::{cm, ops};

pub static OPS: fi_ops_cm = ops!(fi_ops_cm {
    getname: get_name,
    setname: set_name,
    join: crate::collective::join,
} stubs { getpeer, connect, listen, accept, reject, shutdown });

pub struct Naming {
    format: Format,
    address: Address,
    listener: Mutex<Option<Listener>>,
}

impl Naming {
    /// # Safety
    /// The source address of `info` is null or as long as it says.
    pub unsafe fn open(domain: &Domain, info: &fi_info, address: Address) -> Result<Self> {
        let naming = Self { format: domain.format, address, listener: Mutex::default() };
        // SAFETY: the caller's promise.
        let source =
            unsafe { array(info.src_addr.cast::<u8>(), info.src_addrlen) }.unwrap_or_default();
        let source = (!source.is_empty()).then(|| naming.format.decode(source)).transpose();
        if let Some(socket) = naming.format.listens_at(source.map_err(errno::code)?) {
            naming.listen(socket)?;
        }
        Ok(naming)
    }

    /// A failure leaves the present name, unless its port was wanted and had to be given up first.
    fn listen(&self, socket: SocketAddr) -> Result {
        let mut current = self.listener.lock();
        let listener = Listener::bind(socket)
            .or_else(|error| {
                let is_in_the_way = |ours: &mut Listener| {
                    error.kind() == ErrorKind::AddrInUse && ours.name().port() == socket.port()
                };
                drop(current.take_if(is_in_the_way).ok_or(error)?);
                Listener::bind(socket)
            })
            .and_then(|mut listener| listener.serve(self.address).map(|()| listener));
        let listener = listener
            .inspect_err(|error| log::error!("cannot answer look-ups at {socket}: {error}"));
        *current = Some(listener.map_err(os_code)?);
        Ok(())
    }

    fn socket(&self) -> Option<SocketAddr> {
        self.listener.lock().as_ref().map(Listener::name)
    }

    /// Has `context` tell its peers our socket, by which they may know us. With none, it tells them
    /// our address all the same if they may get messages from `strangers`.
    pub fn announce(&self, context: &mut Context, strangers: bool) {
        if let Some(socket) = self.socket().or(strangers.then(|| self.format.wildcard())) {
            context.announce(socket, self.address);
        }
    }

    /// # Safety
    /// The pointers are as for `fi_getname`.
    pub unsafe fn give(&self, buffer: *mut c_void, len: *mut usize) -> Result {
        let socket = self.socket().filter(|_| self.format != Format::Opaque);
        let bytes = self.format.encode(socket.map_or(Name::Native(self.address), Name::Socket));
        // SAFETY: the caller's promise.
        require(unsafe { give_bytes(buffer, len, &bytes.map_err(errno::code)?) }?, FI_ETOOSMALL)
    }
}

unsafe extern "C" fn get_name(handle: *mut fid, buffer: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the pointers are as fi_cm(3) says.
    entry(|| unsafe {
        match &Endpoint::of(handle)?.base.role {
            Role::Plain(naming) => naming.give(buffer, len),
            Role::ContextOf(parent) => parent.naming.give(buffer, len),
            Role::SharedReceive(_) | Role::Connected(_) => Err(-FI_EOPNOTSUPP),
        }
    })
}

/// A native address is random, so only a socket can be chosen.
unsafe extern "C" fn set_name(handle: *mut fid, name: *mut c_void, len: usize) -> c_int {
    // SAFETY: the pointers are as fi_cm(3) says.
    entry(|| unsafe {
        let base = &Endpoint::of(handle)?.base;
        let Role::Plain(naming) = &base.role else { return Err(-FI_EOPNOTSUPP) };
        require(!base.bound.lock().enabled, FI_EOPBADSTATE)?;
        naming.listen(cm::read_name(naming.format, name, len)?)
    })
}
