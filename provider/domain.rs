//! The domain: the threading model, the memory regions, and a list of all that can make progress.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use engine::Regions;
use libfabric_sys::*;
use parking_lot::Mutex;
use platform::Threading;
use platform::gate::Gate;
use settings::Settings;

use crate::cm::Carrier;
use crate::eq::EventQueue;
use crate::fabric::Fabric;
use crate::handle::{Object, Result, allocating, argument, close, require, table};
use crate::helper::{Helper, Progress};
use crate::naming::Format;
use crate::worker::{Worker, Workers};
use crate::{av, cntr, cq, endpoint, info, mr, ops, params, shared_object, status, transfer};

pub struct Domain {
    pub fabric: Arc<Fabric>,
    pub settings: &'static Settings,
    /// The version that the application was written for, which sets the size of its structs.
    pub api_version: u32,
    pub caps: u64,
    pub threading: Threading,
    pub format: Format,
    pub mr_mode: c_int,
    pub regions: Arc<Regions>,
    pub workers: Workers,
    pub progress: Arc<Progress>,
    /// It was opened for `FI_EP_MSG`.
    is_for_connections: bool,
    /// The reader of an event queue can enter it, which connected endpoints need.
    pub takes_connections: bool,
    pub carrier: Carrier,
    /// Whether endpoints are served while the application is away, and the thread that does that.
    pub is_helped: bool,
    helper: Mutex<Option<Helper>>,
}

impl Domain {
    /// Makes an endpoint that is being enabled known to rsmlx's own threads.
    pub fn admit(&self, worker: &Arc<Worker>) -> Result {
        if self.is_helped {
            Helper::serve(&mut self.helper.lock(), &self.progress, worker)?;
        }
        status::admit(self.settings, &self.progress, worker);
        Ok(())
    }

    /// Afterwards those threads leave `worker` alone.
    pub fn dismiss(&self, worker: &Arc<Worker>) {
        status::dismiss(worker);
        Helper::dismiss(&mut self.helper.lock(), &self.progress, worker);
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        Carrier::close(self);
    }
}

static FID_OPS: fi_ops = ops!(fi_ops { close: close::<Arc<Domain>>, bind: bind } stubs { control, ops_open, tostr, ops_set });
shared_object!(Domain, fid_domain, FI_CLASS_DOMAIN, FID_OPS, |domain| Some(domain));

static OPS: fi_ops_domain = ops!(fi_ops_domain {
    av_open: av::open,
    cq_open: cq::open,
    cntr_open: cntr::open,
    endpoint: endpoint::open,
    scalable_ep: endpoint::scalable::open,
    stx_ctx: endpoint::shared::open_transmit,
    srx_ctx: endpoint::shared::open_receive,
    query_atomic: transfer::atomic::query,
    query_collective: transfer::collective::query,
} stubs { poll_open, endpoint2 });

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_domain(3) says. `fi_domain_attr` has grown between versions,
    // so it is read field by field.
    allocating(|| unsafe {
        let info = argument(info)?;
        let attr = info.domain_attr;
        require(!attr.is_null(), FI_EINVAL)?;
        let settings = params::settings()?;
        let is_helped =
            settings.async_progress || (*attr).__bindgen_anon_1.progress == FI_PROGRESS_AUTO;
        let is_for_connections = info.ep_attr.as_ref().is_some_and(|ep| ep.type_ == FI_EP_MSG);
        let is_watched = settings.status || settings.report_dir.is_some();
        let is_visited = is_helped || is_for_connections || is_watched;
        // The application has promised to serialise its calls into the domain. That does not cover
        // an event queue, which drives the endpoints that join collectives.
        let is_serialised = (*attr).threading == FI_THREAD_DOMAIN
            && info.caps & FI_COLLECTIVE == 0
            && (!is_visited || Gate::is_possible());
        let threading = if is_serialised { Threading::serialised() } else { Threading::SHARED };
        let domain = Domain {
            fabric: Arc::<Fabric>::of(fabric)?.clone(),
            settings,
            api_version: (*fabric).api_version,
            caps: info.caps,
            threading,
            format: Format::from_raw(info.addr_format).ok_or(-FI_EINVAL)?,
            mr_mode: info::mr_mode_bits((*attr).mr_mode),
            regions: Arc::new(Regions::new(threading)),
            workers: Workers::new(if is_for_connections { Threading::SHARED } else { threading }),
            is_for_connections,
            takes_connections: is_for_connections || !is_serialised,
            carrier: Carrier::default(),
            progress: Arc::new(Progress::new(Gate::new(is_visited && is_serialised))),
            is_helped,
            helper: Mutex::default(),
        };
        let fid = fid_domain { ops: table(&OPS), mr: table(&mr::OPS), ..Default::default() };
        Arc::new(domain).publish(fid, context, out)
    })
}

/// A domain has no events of its own, so only its connected endpoints have a use for the queue.
unsafe extern "C" fn bind(domain: *mut fid, other: *mut fid, flags: u64) -> c_int {
    allocating(|| {
        // SAFETY: this is in a domain's table, and `other` is an open object.
        let (domain, events) =
            unsafe { (Arc::<Domain>::of(domain)?, Arc::<EventQueue>::cast(other)) };
        require(events.is_some(), FI_EINVAL)?;
        require(flags == 0, FI_EBADFLAGS)?;
        *domain.carrier.events.lock() = events.filter(|_| domain.is_for_connections).cloned();
        Ok(())
    })
}
