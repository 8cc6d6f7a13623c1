//! Endpoints: opening, binding, enabling and closing.
//!
//! A plain or connected endpoint, each context of a scalable one, and a shared receive context are
//! all a [`BaseEndpoint`]. An [`Endpoint`] is a handle on one with its own default flags, which
//! makes aliases.

mod connected;
mod directory;
mod name;
mod options;
mod post;
pub mod scalable;
pub mod shared;

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use engine::{Binding, Config, ConnectionId, Flags};
use libfabric_sys::*;
use parking_lot::Mutex;
use transport::Identity;

use self::name::Naming;
pub use self::post::Operation;
use self::post::SEND_DATAGRAMS;
use self::scalable::Scalable;
use self::shared::{Members, SharedTransmit};
use crate::av::AddressVector;
use crate::cm::Connection;
use crate::cntr::Counter;
use crate::collective::Groups;
use crate::cq::Queue;
use crate::domain::Domain;
use crate::eq::EventQueue;
use crate::handle::{Object, Result, allocating, argument, close, is_shared, require, table};
use crate::worker::{Transports, Worker, Workers, open_transports};
use crate::{limits, ops, transfer};

/// The capabilities that restrict an endpoint to some directions. They also name what counters count.
const MODIFIERS: u64 = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

pub struct Endpoint {
    /// The endpoint's worker and whether it heeds sources, one load nearer the small-message path.
    worker: Arc<Worker>,
    directed: bool,
    connection: Option<ConnectionId>,
    transmit_flags: AtomicU64,
    receive_flags: AtomicU64,
    pub base: Arc<BaseEndpoint>,
    /// Shared with this endpoint's aliases, which must close before it.
    aliases: Arc<()>,
    is_alias: bool,
}

pub struct BaseEndpoint {
    pub domain: Arc<Domain>,
    pub worker: Arc<Worker>,
    caps: u64,
    is_datagram: bool,
    role: Role,
    pub bound: Mutex<Bound>,
    pub groups: Groups,
}

enum Role {
    Plain(Naming),
    ContextOf(Arc<Scalable>),
    /// Its worker is the domain's carrier, which outlasts it. That permits nothing, so the fast paths
    /// of other endpoints decline.
    Connected(Connection),
    /// Its worker has no transport, and only holds the receives that the members share.
    SharedReceive(Members),
}

impl Role {
    #[inline(always)]
    fn connection(&self) -> Option<ConnectionId> {
        if let Self::Connected(connection) = self { Some(connection.id) } else { None }
    }
}

/// The objects that an endpoint keeps open.
#[derive(Default)]
pub struct Bound {
    pub enabled: bool,
    pub av: Option<Arc<AddressVector>>,
    pub events: Option<Arc<EventQueue>>,
    queues: Vec<Arc<Queue>>,
    counters: Vec<Arc<Counter>>,
    shared_transmit: Option<Arc<SharedTransmit>>,
    shared_receive: Option<Arc<BaseEndpoint>>,
}

impl Bound {
    fn drivers(&self) -> impl Iterator<Item = &Workers> {
        let queues = self.queues.iter().map(|queue| &queue.workers);
        queues.chain(self.counters.iter().map(|counter| &counter.workers))
    }
}

/// What an `fi_info` asks of an endpoint.
#[derive(Clone, Copy)]
struct Attributes {
    ep_type: fi_ep_type,
    caps: u64,
    transmit_flags: u64,
    receive_flags: u64,
    config: Config,
}

impl Attributes {
    /// # Safety
    /// The attributes of `info` are valid or null.
    unsafe fn read(domain: &Domain, info: &fi_info) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (tx, rx, ep) =
            unsafe { (argument(info.tx_attr)?, argument(info.rx_attr)?, argument(info.ep_attr)?) };
        require(matches!(ep.type_, FI_EP_UNSPEC | FI_EP_RDM | FI_EP_MSG | FI_EP_DGRAM), FI_EINVAL)?;
        Ok(Self { ep_type: ep.type_, ..Self::new(domain, info.caps, tx, rx) })
    }

    fn new(domain: &Domain, caps: u64, tx: &fi_tx_attr, rx: &fi_rx_attr) -> Self {
        let config = Config {
            report_source: caps & FI_SOURCE != 0,
            ordered: tx.msg_order & !crate::info::FREE_ORDERS != 0,
            backlog: tx.size.clamp(limits::TX_SIZE, limits::MAX_QUEUE_SIZE) as u32,
            unexpected_limit: domain.settings.unexpected_limit,
        };
        Self {
            ep_type: FI_EP_RDM,
            caps,
            transmit_flags: tx.op_flags,
            receive_flags: rx.op_flags,
            config,
        }
    }

    fn worker(&self, domain: &Domain, who: Identity, transports: Transports) -> Arc<Worker> {
        Worker::new(who, transports, self.config, domain.regions.clone(), domain.threading)
    }

    fn open_worker(&self, domain: &Domain, who: Identity) -> Result<Arc<Worker>> {
        Ok(self.worker(domain, who, open_transports(who, domain.settings)?))
    }
}

impl Object for Endpoint {
    type Fid = fid_ep;
    const CLASS: usize = FI_CLASS_EP;

    fn domain(&self) -> Option<&Domain> {
        Some(&self.base.domain)
    }

    fn ops() -> &'static fi_ops {
        static OPS: fi_ops = ops!(fi_ops {
            close: close::<Endpoint>,
            bind: bind,
            control: options::control,
        } stubs { ops_open, tostr, ops_set });
        &OPS
    }

    fn is_busy(&self) -> bool {
        let has_members = matches!(&self.base.role, Role::SharedReceive(members) if members.any());
        !self.is_alias && (is_shared(&self.aliases) || has_members)
    }
}

impl Endpoint {
    fn new(domain: &Arc<Domain>, worker: Arc<Worker>, attributes: &Attributes, role: Role) -> Self {
        let (domain, caps) = (domain.clone(), attributes.caps);
        Self {
            worker: worker.clone(),
            directed: caps & FI_DIRECTED_RECV != 0,
            connection: role.connection(),
            transmit_flags: attributes.transmit_flags.into(),
            receive_flags: attributes.receive_flags.into(),
            base: Arc::new(BaseEndpoint {
                domain,
                worker,
                caps,
                is_datagram: attributes.ep_type == FI_EP_DGRAM,
                role,
                bound: Mutex::default(),
                groups: Groups::default(),
            }),
            aliases: Arc::default(),
            is_alias: false,
        }
    }

    /// # Safety
    /// As for [`Object::publish`].
    unsafe fn hand_over(self, class: usize, context: *mut c_void, out: *mut *mut fid_ep) -> Result {
        let (cm, tagged) = match self.is_connected() {
            true => (&connected::OPS, &transfer::tagged::CONNECTED_OPS),
            false => (&name::OPS, &transfer::tagged::OPS),
        };
        let fid = fid_ep {
            ops: table(&options::OPS),
            cm: table(cm),
            msg: table(&transfer::message::OPS),
            rma: table(&transfer::rma::OPS),
            tagged: table(tagged),
            atomic: table(&transfer::atomic::OPS),
            collective: table(&transfer::collective::OPS),
            ..Default::default()
        };
        // SAFETY: the caller's promise, and `publish` has stored a handle in `out` if it succeeds.
        unsafe { self.publish(fid, context, out).map(|()| (**out).fid.fclass = class) }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if !self.is_alias {
            self.base.close();
        }
    }
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_endpoint(3) says.
    allocating(|| unsafe {
        let (domain, info) = (&*Arc::<Domain>::of(domain)?, argument(info)?);
        let attributes = Attributes::read(domain, info)?;
        let (worker, role) = if attributes.ep_type == FI_EP_MSG {
            let connection = Connection::open(domain, info, attributes.config)?;
            (connection.worker.clone(), Role::Connected(connection))
        } else {
            let worker = attributes.open_worker(domain, Identity::fresh())?;
            let naming = Naming::open(domain, info, worker.context.lock().address())?;
            (worker, Role::Plain(naming))
        };
        if attributes.ep_type == FI_EP_DGRAM {
            worker.context.lock().carry_datagrams(info.caps & FI_SOURCE_ERR != 0);
        }
        Endpoint::new(domain, worker, &attributes, role).hand_over(FI_CLASS_EP, context, out)
    })
}

unsafe extern "C" fn bind(endpoint: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: this is in an endpoint's table, and `other` is an open object.
    allocating(|| unsafe {
        let base = &Endpoint::of(endpoint)?.base;
        let mut bound = base.bound.lock();
        if let Some(events) = Arc::<EventQueue>::cast(other) {
            return set_once(&mut bound.events, events);
        }
        // fi_endpoint(3) has counters bound first too, but OpenSHMEM binds its own after `fi_enable`.
        if let Some(counter) = Arc::<Counter>::cast(other) {
            base.bind_counter(counter, flags)?;
            bound.counters.push(counter.clone());
            if bound.enabled {
                counter.workers.add(&base.worker);
                base.worker.context.lock().revoke_grants();
            }
            return Ok(());
        }
        require(!bound.enabled, FI_EOPBADSTATE)?;
        if let Some(av) = Arc::<AddressVector>::cast(other) {
            base.check_domain(&av.domain).and_then(|()| set_once(&mut bound.av, av))
        } else if let Some(queue) = Arc::<Queue>::cast(other) {
            base.bind_queue(queue, flags).map(|()| bound.queues.push(queue.clone()))
        } else if let Some(shared) = Arc::<SharedTransmit>::cast(other) {
            base.check_domain(&shared.domain)
                .and_then(|()| set_once(&mut bound.shared_transmit, shared))
        } else {
            let shared = &Endpoint::cast(other).ok_or(-FI_EINVAL)?.base;
            base.check_domain(&shared.domain)?;
            require(bound.shared_receive.is_none(), FI_EINVAL)?;
            shared.admit(base)?;
            set_once(&mut bound.shared_receive, shared)
        }
    })
}

fn set_once<T>(place: &mut Option<Arc<T>>, object: &Arc<T>) -> Result {
    require(Arc::ptr_eq(place.get_or_insert_with(|| object.clone()), object), FI_EINVAL)
}

impl BaseEndpoint {
    fn check_domain(&self, other: &Arc<Domain>) -> Result {
        require(Arc::ptr_eq(&self.domain, other), FI_EDOMAIN)
    }

    fn bind_queue(&self, queue: &Queue, flags: u64) -> Result {
        self.check_domain(&queue.domain)?;
        let directions = flags & !FI_SELECTIVE_COMPLETION;
        require(directions != 0 && directions & !(FI_TRANSMIT | FI_RECV) == 0, FI_EBADFLAGS)?;
        let mut context = self.worker.context.lock();
        let reporter = context.reporter_of(self.role.connection());
        let both = [(FI_TRANSMIT, &mut reporter.transmit), (FI_RECV, &mut reporter.receive)];
        let chosen = both.map(|(direction, binding)| (flags & direction != 0).then_some(binding));
        require(chosen.iter().flatten().all(|binding| !binding.is_bound()), FI_EINVAL)?;
        for binding in chosen.into_iter().flatten() {
            *binding = Binding::new(&queue.entries, flags != directions);
        }
        Ok(())
    }

    fn bind_counter(&self, counter: &Counter, flags: u64) -> Result {
        self.check_domain(&counter.domain)?;
        require(flags & !MODIFIERS == 0, FI_EBADFLAGS)?;
        let (mut context, events) = (self.worker.context.lock(), Flags::from_bits_truncate(flags));
        let reporter = context.reporter_of(self.role.connection());
        require(events.iter().all(|event| reporter.counter(event).is_none()), FI_EINVAL)?;
        events.iter().for_each(|event| *reporter.counter(event) = Some(counter.counts.clone()));
        if self.role.connection().is_some() && flags & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0 {
            context.stop_granting();
        }
        Ok(())
    }

    /// `FI_SEND` and `FI_RECV`, as far as the capabilities let this endpoint start operations.
    fn directions(&self) -> u64 {
        let has = |kinds, modifiers| {
            self.caps & kinds != 0 && (self.caps & modifiers != 0 || self.caps & MODIFIERS == 0)
        };
        let messages = FI_MSG | FI_TAGGED | FI_COLLECTIVE;
        let sends = has(messages, FI_SEND) || has(FI_RMA | FI_ATOMIC, FI_READ | FI_WRITE);
        (u64::from(sends) * FI_SEND) | (u64::from(has(messages, FI_RECV)) * FI_RECV)
    }

    /// A collective's messages must end at the context that runs it, which sharing would not allow.
    pub fn check_collective(&self) -> Result {
        let bound = self.bound.lock();
        require(bound.enabled, FI_EOPBADSTATE)?;
        let alone = matches!(self.role, Role::Plain(_)) && bound.shared_receive.is_none();
        require(alone && self.caps & self.domain.caps & FI_COLLECTIVE != 0, FI_EOPNOTSUPP)
    }

    fn enable(&self) -> Result {
        let mut bound = self.bound.lock();
        let naming = match &self.role {
            _ if bound.enabled => return Ok(()),
            Role::SharedReceive(_) => return Ok(()),
            Role::Connected(connection) => return self.enable_connection(&mut bound, connection),
            Role::Plain(naming) => naming,
            Role::ContextOf(parent) => {
                bound.av = bound.av.take().or_else(|| parent.av.lock().clone());
                &parent.naming
            }
        };
        let av = bound.av.as_ref().ok_or(-FI_ENOAV)?;
        self.check_queues()?;
        let (mut context, mut directions) = (self.worker.context.lock(), self.directions());
        context.bind_av(av.table.clone());
        naming.announce(&mut context, self.is_datagram);
        drop(context);
        self.domain.admit(&self.worker)?;
        bound.drivers().chain([&self.domain.workers]).for_each(|workers| workers.add(&self.worker));
        if bound.shared_receive.is_some() {
            directions &= !FI_RECV;
        }
        if self.is_datagram && directions & FI_SEND != 0 {
            directions ^= FI_SEND | SEND_DATAGRAMS;
        }
        self.worker.permit(directions);
        bound.enabled = true;
        Ok(())
    }

    fn enable_connection(&self, bound: &mut Bound, connection: &Connection) -> Result {
        let events = bound.events.clone().or_else(|| self.domain.carrier.events.lock().clone());
        let events = events.ok_or(-FI_ENOEQ)?;
        self.check_queues()?;
        connection.enable(&self.domain, &events);
        bound.drivers().for_each(|workers| workers.add(&self.worker));
        bound.enabled = true;
        Ok(())
    }

    fn check_queues(&self) -> Result {
        let (mut context, directions) = (self.worker.context.lock(), self.directions());
        let reporter = context.reporter_of(self.role.connection());
        require(directions & FI_SEND == 0 || reporter.transmit.is_bound(), FI_ENOCQ)?;
        require(directions & FI_RECV == 0 || reporter.receive.is_bound(), FI_ENOCQ)
    }

    fn close(self: &Arc<Self>) {
        if let Role::Connected(connection) = &self.role {
            while self.domain.progress.triggers.withdraw(self, None).is_some() {}
            let bound = std::mem::take(&mut *self.bound.lock());
            bound.shared_receive.iter().for_each(|shared| shared.dismiss(self));
            return connection.close(&self.domain);
        }
        self.worker.permit(0);
        self.domain.dismiss(&self.worker);
        while self.domain.progress.triggers.withdraw(self, None).is_some() {}
        let bound = std::mem::take(&mut *self.bound.lock());
        bound
            .drivers()
            .chain([&self.domain.workers])
            .chain(bound.events.iter().map(|events| &events.workers))
            .for_each(|workers| workers.remove(&self.worker));
        if let Some(shared) = &bound.shared_receive {
            shared.dismiss(self);
        }
        if !matches!(self.role, Role::SharedReceive(_)) {
            self.worker.close(self.domain.settings);
        }
    }
}
