//! Scalable endpoints. Each transmit and each receive context has its own transports and lock.
//! Peers find the receive contexts through a [`DirectoryThread`].

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use engine::DIRECTORY;
use libfabric_sys::*;
use parking_lot::Mutex;
use transport::Identity;

use super::directory::DirectoryThread;
use super::name::Naming;
use super::{Attributes, Endpoint, MODIFIERS, Role, set_once};
use crate::av::AddressVector;
use crate::domain::Domain;
use crate::eq::EventQueue;
use crate::handle::{Object, Result, allocating, argument, close, entry, require, table};
use crate::limits::MAX_CONTEXTS;
use crate::worker::Worker;
use crate::{ops, shared_object};

pub struct Scalable {
    domain: Arc<Domain>,
    attributes: Attributes,
    pub naming: Naming,
    pub av: Mutex<Option<Arc<AddressVector>>>,
    /// The contexts that the application has not opened yet.
    transmit: Mutex<Vec<Option<Identity>>>,
    receive: Mutex<Vec<Option<Arc<Worker>>>>,
    _directory: DirectoryThread,
}

static FID_OPS: fi_ops = ops!(fi_ops {
    close: close::<Arc<Scalable>>,
    bind: bind,
    control: control,
} stubs { ops_open, tostr, ops_set });
shared_object!(Scalable, fid_ep, FI_CLASS_SEP, FID_OPS, |it| Some(&it.domain));

static OPS: fi_ops_ep = ops!(fi_ops_ep {
    tx_ctx: open_transmit,
    rx_ctx: open_receive,
} stubs { cancel, getopt, setopt, rx_size_left, tx_size_left });

static NAME_OPS: fi_ops_cm = ops!(fi_ops_cm {
    getname: get_name,
} stubs { setname, getpeer, connect, listen, accept, reject, shutdown, join });

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_endpoint(3) says.
    allocating(|| unsafe {
        let (domain, info) = (&*Arc::<Domain>::of(domain)?, argument(info)?);
        let (attributes, counts) = (Attributes::read(domain, info)?, argument(info.ep_attr)?);
        require(matches!(attributes.ep_type, FI_EP_RDM | FI_EP_UNSPEC), FI_EINVAL)?;
        require(counts.tx_ctx_cnt.max(counts.rx_ctx_cnt) <= MAX_CONTEXTS, FI_EINVAL)?;
        let endpoint = Identity::fresh();
        let who = |context: usize| Identity { context: context as u16, ..endpoint };
        let receive =
            (0..counts.rx_ctx_cnt.max(1)).map(|index| attributes.open_worker(domain, who(index)));
        let receive = receive.collect::<Result<Vec<_>>>()?;
        let addresses = receive.iter().map(|worker| worker.context.lock().address()).collect();
        let (address, directory) =
            DirectoryThread::start(domain, attributes.config, who(DIRECTORY.into()), addresses)?;
        let transmit = (0..counts.tx_ctx_cnt.max(1)).map(|index| Some(who(MAX_CONTEXTS + index)));
        let scalable = Scalable {
            domain: domain.clone(),
            attributes,
            naming: Naming::open(domain, info, address)?,
            av: Mutex::default(),
            transmit: Mutex::new(transmit.collect()),
            receive: Mutex::new(receive.into_iter().map(Some).collect()),
            _directory: directory,
        };
        let fid = fid_ep { ops: table(&OPS), cm: table(&NAME_OPS), ..Default::default() };
        Arc::new(scalable).publish(fid, context, out)
    })
}

/// Each context can be opened once.
fn take<T>(contexts: &Mutex<Vec<Option<T>>>, index: c_int) -> Result<T> {
    contexts.lock().get_mut(index as usize).ok_or(-FI_EINVAL)?.take().ok_or(-FI_EBUSY)
}

impl Scalable {
    /// The attributes of a context that can do all that the endpoint can, but for `excluded`.
    fn one_way(&self, excluded: u64) -> Attributes {
        let implied = if self.attributes.caps & MODIFIERS == 0 { MODIFIERS } else { 0 };
        Attributes { caps: (self.attributes.caps | implied) & !excluded, ..self.attributes }
    }
}

unsafe extern "C" fn open_transmit(
    handle: *mut fid_ep,
    index: c_int,
    attr: *mut fi_tx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_endpoint(3) says.
    allocating(|| unsafe {
        let parent = Arc::<Scalable>::of(handle)?;
        let mut attributes = parent.one_way(FI_RECV);
        attributes.transmit_flags =
            attr.as_ref().map_or(attributes.transmit_flags, |attr| attr.op_flags);
        let worker = attributes.open_worker(&parent.domain, take(&parent.transmit, index)?)?;
        let endpoint =
            Endpoint::new(&parent.domain, worker, &attributes, Role::ContextOf(parent.clone()));
        endpoint.hand_over(FI_CLASS_TX_CTX, context, out)
    })
}

unsafe extern "C" fn open_receive(
    handle: *mut fid_ep,
    index: c_int,
    attr: *mut fi_rx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_endpoint(3) says.
    allocating(|| unsafe {
        let parent = Arc::<Scalable>::of(handle)?;
        let mut attributes = parent.one_way(FI_SEND | FI_READ | FI_WRITE);
        attributes.receive_flags =
            attr.as_ref().map_or(attributes.receive_flags, |attr| attr.op_flags);
        let worker = take(&parent.receive, index)?;
        let endpoint =
            Endpoint::new(&parent.domain, worker, &attributes, Role::ContextOf(parent.clone()));
        endpoint.hand_over(FI_CLASS_RX_CTX, context, out)
    })
}

unsafe extern "C" fn bind(handle: *mut fid, other: *mut fid, _flags: u64) -> c_int {
    // SAFETY: this is in a scalable endpoint's table, and `other` is an open object.
    allocating(|| unsafe {
        let scalable = Arc::<Scalable>::of(handle)?;
        let Some(av) = Arc::<AddressVector>::cast(other) else {
            // The endpoint itself has no events.
            return require(Arc::<EventQueue>::cast(other).is_some(), FI_EINVAL);
        };
        require(Arc::ptr_eq(&av.domain, &scalable.domain), FI_EDOMAIN)?;
        set_once(&mut scalable.av.lock(), av)
    })
}

/// Contexts are enabled one by one, so enabling the endpoint has nothing left to do.
unsafe extern "C" fn control(_: *mut fid, command: c_int, _: *mut c_void) -> c_int {
    entry(|| require(command == FI_ENABLE, FI_ENOSYS))
}

unsafe extern "C" fn get_name(handle: *mut fid, buffer: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the pointers are as fi_cm(3) says.
    entry(|| unsafe { Arc::<Scalable>::of(handle)?.naming.give(buffer, len) })
}
