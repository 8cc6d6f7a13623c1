//! Address vectors. An insertion only stores the name; map and table are the same dense table.

mod services;
mod shared;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::{Error, Name};
use libfabric_sys::*;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use self::shared::Shared;
use crate::collective::set::{self, Sets};
use crate::domain::Domain;
use crate::guard::guard;
use crate::handle::{
    Object, Result, argument, array, close, entry, give, give_bytes, require, table,
};
use crate::{errno, naming, ops, shared_object};

/// How long a named service may refuse look-ups, in case its server is only starting.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(10);

pub struct AddressVector {
    pub domain: Arc<Domain>,
    pub table: Arc<engine::AddressVector>,
    pub sets: Sets,
    read_only: bool,
    /// When each look-up that is failing first failed.
    failing: Mutex<FxHashMap<SocketAddr, Instant>>,
}

static FID_OPS: fi_ops = ops!(fi_ops { close: close::<Arc<AddressVector>> } stubs { bind, control, ops_open, tostr, ops_set });
shared_object!(AddressVector, fid_av, FI_CLASS_AV, FID_OPS);

static OPS: fi_ops_av = ops!(fi_ops_av {
    insert: insert,
    insertsvc: services::insert_one,
    insertsym: services::insert_range,
    remove: remove,
    lookup: lookup,
    straddr: straddr,
    av_set: set::open,
} stubs { insert_auth_key, lookup_auth_key, set_user_id });

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_av(3) says.
    entry(|| unsafe {
        let domain = Arc::<Domain>::of(domain);
        let attr = attr.as_mut().ok_or(-FI_EINVAL)?;
        require(attr.flags & !(FI_SYMMETRIC | FI_READ) == 0, FI_EBADFLAGS)?;
        require((0..=16).contains(&attr.rx_ctx_bits) && attr.type_ <= FI_AV_TABLE, FI_EINVAL)?;
        if attr.type_ == FI_AV_UNSPEC {
            attr.type_ = FI_AV_MAP;
        }
        let (read_only, context_bits) = (attr.flags & FI_READ != 0, attr.rx_ctx_bits as u32);
        let names = if attr.name.is_null() {
            require(!read_only, FI_EINVAL)?;
            engine::AddressVector::new(domain.threading, context_bits)
        } else {
            let shared = Shared::open(CStr::from_ptr(attr.name), domain.format, read_only)?;
            if attr.map_addr.is_null() {
                attr.map_addr = shared.map().cast_mut().cast();
            }
            engine::AddressVector::shared(domain.threading, context_bits, Box::new(shared))
        };
        let av = AddressVector {
            domain: domain.clone(),
            table: Arc::new(names),
            sets: Sets::default(),
            read_only,
            failing: Mutex::default(),
        };
        Arc::new(av).publish(fid_av { ops: table(&OPS), ..Default::default() }, context, out)
    })
}

impl AddressVector {
    /// Inserts each name, and returns how many went in.
    ///
    /// # Safety
    /// Unless null, `indices` has room for every name, and with `FI_SYNC_ERR` so has `statuses`.
    unsafe fn insert_all(
        &self,
        names: impl Iterator<Item = Result<Name>>,
        indices: *mut fi_addr_t,
        flags: u64,
        statuses: *mut c_void,
    ) -> Result<c_int> {
        require(!self.read_only, FI_EACCES)?;
        require(flags & !(FI_MORE | FI_SYNC_ERR) == 0, FI_EBADFLAGS)?;
        require(flags & FI_SYNC_ERR == 0 || !statuses.is_null(), FI_EINVAL)?;
        let mut inserted: c_int = 0;
        for (position, name) in names.enumerate() {
            let index = name.and_then(|name| self.table.insert(name).map_err(errno::code));
            inserted = inserted.saturating_add(index.is_ok().into());
            // SAFETY: the caller's promise.
            unsafe {
                if !indices.is_null() {
                    give(indices.add(position), index.unwrap_or(FI_ADDR_NOTAVAIL))?;
                }
                if flags & FI_SYNC_ERR != 0 {
                    give(statuses.cast::<c_int>().add(position), -index.err().unwrap_or(0))?;
                }
            }
        }
        Ok(inserted)
    }

    /// Asks the service that `destination` names for its address. It may block for a round trip, so
    /// no lock may be held.
    pub fn resolve(&self, destination: u64) -> std::result::Result<(), Error> {
        let Name::Socket(socket) = self.table.name(destination)? else { return Ok(()) };
        if self.table.address(destination).is_ok() {
            return Ok(());
        }
        let error = match naming::lookup(socket) {
            Ok(address) => {
                self.failing.lock().remove(&socket);
                self.table.link(socket, address);
                return Ok(());
            }
            Err(error) => error,
        };
        let since = *self.failing.lock().entry(socket).or_insert_with(Instant::now);
        if since.elapsed() < LOOKUP_PATIENCE.min(self.domain.settings.peer_timeout) {
            std::thread::sleep(Duration::from_millis(10));
            return Err(Error::Again);
        }
        log::error!(
            "no rsmlx endpoint answers at {socket} ({error}): check the node and service, and that the server runs"
        );
        Err(Error::Unresolved)
    }
}

unsafe extern "C" fn insert(
    av: *mut fid_av,
    addresses: *const c_void,
    count: usize,
    indices: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_av(3) says.
    let insert = || unsafe {
        let av = Arc::<AddressVector>::of(av);
        let format = av.domain.format;
        let bytes =
            array(addresses.cast::<u8>(), count.checked_mul(format.len()).ok_or(-FI_EINVAL)?)?;
        let mut reported = false;
        let names = bytes.chunks_exact(format.len()).map(|bytes| {
            format.decode(bytes).map_err(|cause| {
                if !std::mem::replace(&mut reported, true) {
                    log::error!("cannot insert an address: {cause}; run every process with one build of rsmlx");
                }
                -FI_EINVAL
            })
        });
        av.insert_all(names, indices, flags, context)
    };
    guard(|| insert().unwrap_or_else(|code| code))
}

unsafe extern "C" fn remove(
    av: *mut fid_av,
    indices: *mut fi_addr_t,
    count: usize,
    flags: u64,
) -> c_int {
    // SAFETY: the pointers are as fi_av(3) says.
    entry(|| unsafe {
        require(flags == 0, FI_EBADFLAGS)?;
        let AddressVector { table, read_only, .. } = &**Arc::<AddressVector>::of(av);
        require(!read_only, FI_EACCES)?;
        // One bad index does not keep the others in.
        let results = array(indices, count)?.iter().map(|&index| table.remove(index));
        results.fold(Ok(()), std::result::Result::and).map_err(errno::code)
    })
}

unsafe extern "C" fn lookup(
    av: *mut fid_av,
    index: fi_addr_t,
    address: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the pointers are as fi_av(3) says.
    entry(|| unsafe {
        let av = Arc::<AddressVector>::of(av);
        let name = av.table.name(index).map_err(errno::code)?;
        give_bytes(address, len, &av.domain.format.encode(name).map_err(errno::code)?).map(drop)
    })
}

unsafe extern "C" fn straddr(
    av: *mut fid_av,
    address: *const c_void,
    buffer: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: the pointers are as fi_av(3) says.
    let describe = || unsafe {
        let format = Arc::<AddressVector>::of(av).domain.format;
        let name = format.decode(array(address.cast(), format.len())?);
        let text = name.map_or_else(|cause| cause.to_string(), naming::straddr);
        errno::give_text(buffer, *argument(len)?, text.as_bytes());
        give(len, text.len() + 1)
    };
    guard(|| describe().map_or(std::ptr::null(), |()| buffer.cast_const()))
}
