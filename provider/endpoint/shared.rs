//! Transmit and receive contexts that several endpoints share.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use engine::{ANY_SOURCE, Error, Pattern, Receive, Receives};
use libfabric_sys::*;
use parking_lot::Mutex;
use transport::{Fault, Identity, Lock, Mux};

use super::post::Wanted;
use super::{Attributes, Endpoint, Port, Role};
use crate::av::AddressVector;
use crate::domain::Domain;
use crate::handle::{Object, Result, close, entry, table};
use crate::worker::Worker;
use crate::{ops, shared_object};

/// Transmit queues grow on demand, so sharing one would save nothing: each endpoint keeps its own.
pub struct SharedTransmit {
    pub domain: Arc<Domain>,
}

static FID_OPS: fi_ops = ops!(fi_ops { close: close::<Arc<SharedTransmit>> } stubs { bind, control, ops_open, tostr, ops_set });
shared_object!(SharedTransmit, fid_stx, FI_CLASS_STX_CTX, FID_OPS);

pub unsafe extern "C" fn open_transmit(
    domain: *mut fid_domain,
    _attr: *mut fi_tx_attr,
    out: *mut *mut fid_stx,
    context: *mut c_void,
) -> c_int {
    static OPS: fi_ops_ep = ops!(fi_ops_ep {} stubs {
        cancel, getopt, setopt, tx_ctx, rx_ctx, rx_size_left, tx_size_left
    });
    // SAFETY: the pointers are as fi_endpoint(3) says.
    entry(|| unsafe {
        let shared = SharedTransmit { domain: Arc::<Domain>::of(domain)?.clone() };
        Arc::new(shared).publish(fid_stx { ops: table(&OPS), ..Default::default() }, context, out)
    })
}

/// The endpoints of a shared receive context. Their numbers are never reused, because messages
/// that wait carry them.
pub struct Members {
    receives: Arc<Lock<Receives>>,
    ports: Mutex<Vec<Option<Arc<Port>>>>,
}

pub unsafe extern "C" fn open_receive(
    domain: *mut fid_domain,
    attr: *mut fi_rx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_endpoint(3) says.
    entry(|| unsafe {
        let (domain, attr) =
            (Arc::<Domain>::of(domain)?, attr.as_ref().copied().unwrap_or_default());
        let attributes = Attributes::new(domain, attr.caps, &fi_tx_attr::default(), &attr);
        let worker =
            attributes.worker(domain, Identity::fresh(), Mux::new(None, Err(Fault::Unreachable)));
        let receives = Arc::new(Lock::new(domain.threading, Receives::default()));
        worker.context.lock().share_receives(receives.clone(), u32::MAX);
        let role = Role::SharedReceive(Members { receives, ports: Mutex::default() });
        Endpoint::new(domain, worker, &attributes, role).hand_over(FI_CLASS_SRX_CTX, context, out)
    })
}

impl Members {
    pub fn any(&self) -> bool {
        self.first().is_some()
    }

    fn first(&self) -> Option<Arc<Port>> {
        self.ports.lock().iter().flatten().next().cloned()
    }

    /// Posts a receive on `shared`. It completes at the endpoint that its message comes through.
    pub fn receive(&self, shared: &Port, wanted: &Wanted) -> std::result::Result<(), Error> {
        let source = match wanted.source {
            ANY_SOURCE => 0,
            index => {
                shared.av().ok_or(Error::UnknownAddress)?.table.address(index)?.identity().endpoint
            }
        };
        let pattern = Pattern { source, tag: wanted.tag, ignore: wanted.ignore };
        let mut receive =
            Receive::new(wanted.buffers.clone(), wanted.source, wanted.flags, wanted.context);
        loop {
            let Some(outcome) = self.receives.lock().post(pattern, receive)? else { return Ok(()) };
            let member =
                outcome.member.and_then(|number| self.ports.lock().get(number as usize)?.clone());
            let worker = member.map_or_else(|| shared.reporter(), |port| port.worker.clone());
            let Some(rest) = worker.context.lock().settle(outcome) else { return Ok(()) };
            receive = rest;
        }
    }
}

impl Port {
    pub(super) fn admit(&self, member: &Arc<Port>) -> Result {
        let (Role::SharedReceive(members), Role::Plain(_)) = (&self.role, &member.role) else {
            return Err(-FI_EINVAL);
        };
        let mut ports = members.ports.lock();
        member.worker.context.lock().share_receives(members.receives.clone(), ports.len() as u32);
        ports.push(Some(member.clone()));
        Ok(())
    }

    pub(super) fn dismiss(&self, member: &Arc<Port>) {
        if let Role::SharedReceive(members) = &self.role {
            for place in members.ports.lock().iter_mut() {
                place.take_if(|port| Arc::ptr_eq(port, member));
            }
            // What still arrives there must not take the others' receives.
            let own = Arc::new(Lock::new(self.domain.threading, Receives::default()));
            member.worker.context.lock().share_receives(own, 0);
        }
    }

    /// The endpoint that speaks for a shared receive context where no message decides which.
    fn delegate(&self) -> Option<Arc<Port>> {
        if let Role::SharedReceive(members) = &self.role { members.first() } else { None }
    }

    /// The worker whose queues hear of this port's cancelled and refused operations.
    pub(super) fn reporter(&self) -> Arc<Worker> {
        self.delegate().map_or_else(|| self.worker.clone(), |port| port.worker.clone())
    }

    pub fn av(&self) -> Option<Arc<AddressVector>> {
        self.delegate().as_deref().unwrap_or(self).bound.lock().av.clone()
    }
}
