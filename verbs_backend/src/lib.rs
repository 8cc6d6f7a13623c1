//! Reliable frames between hosts, over verbs UD and RC. `docs/verbs-protocol.md` is the overview.
//!
//! [`packet`] and [`protocol`] are pure, and public so that simulators and fuzzers can drive
//! them. [`Verbs`] runs them on an adapter.

mod adapter;
mod driver;
mod helper;
pub mod packet;
pub mod protocol;

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use settings::Settings;
use transport::fork::Owner;
use transport::{
    Access, Address, Again, Buffer, Copied, Fault, Identity, Limits, Notify, Path, Peer, Sent,
    Sink, Token, Transport, Window,
};
use verbs_device::{LocalPort, NoPort, Port, choose, survey};
use zerocopy::{Immutable, IntoBytes};

use adapter::Adapter;
use driver::Driver;
use helper::Shared;
use packet::Location;
use protocol::{Config, Protocol};

/// The end of a close is kept for its last packets to leave the adapter.
const LAST_WORDS: Duration = Duration::from_millis(5);

/// One context's way to other hosts.
pub struct Verbs {
    shared: ManuallyDrop<Arc<Shared>>,
    helper: Option<JoinHandle<()>>,
    location: Location,
    owner: Owner,
}

impl Verbs {
    /// Opens the best port. Nothing is logged as an error, since the job may never need the
    /// network: the fault is for whoever then does.
    pub fn open(who: Identity, settings: &Settings) -> Result<Self, Fault> {
        if !settings.transports.ud && !settings.transports.rc {
            return Err(Fault::Unreachable);
        }
        let local = choose(&survey(), &settings.into()).chosen.map_err(|why| {
            let asked_for = matches!(why, NoPort::NotFound { .. });
            let level = if asked_for { log::Level::Warn } else { log::Level::Info };
            log::log!(level, "other hosts are out of reach: {why}");
            Fault::Unreachable
        })?;
        let verbs = Self::start(who, &local, settings).map_err(|(cause, why)| {
            log::warn!("other hosts are out of reach, as {local} cannot be used: {why}");
            cause
        })?;
        log::info!("{who} uses {local}");
        Ok(verbs)
    }

    fn start(who: Identity, on: &LocalPort, settings: &Settings) -> Result<Self, (Fault, String)> {
        let rc_slots = if settings.transports.rc { settings.rc_slots } else { 0 };
        let adapter = Port::open(on)
            .and_then(|port| Adapter::open(&port, rc_slots, settings.mr_cache))
            .map_err(|error| (error.fault(), error.to_string()))?;
        let (rc_slots, ud_data) = (adapter.queues.rc.slots(), settings.transports.ud);
        if rc_slots == 0 && !ud_data {
            let why =
                "it has no RC slots: add ud to FI_RSMLX_TRANSPORTS, or raise FI_RSMLX_RC_SLOTS";
            return Err((Fault::Unreachable, why.into()));
        }
        let location = Location {
            version: packet::VERSION,
            takes_rc: (rc_slots != 0).into(),
            queue_pair: adapter.queue_pair().into(),
            port: zerocopy::transmute!(on.address),
        };
        let (receive_buffers, peer_timeout) = (adapter.receive_buffers(), settings.peer_timeout);
        let config = Config { who, location, ud_data, rc_slots, receive_buffers, peer_timeout };
        let exhausted = |error| (Fault::Exhausted, format!("{error}: see `ulimit -n` and `-u`"));
        let shared = Shared::new(Driver::new(Protocol::new(config), adapter)).map_err(exhausted)?;
        let shared = Arc::new(shared);
        let theirs = Arc::clone(&shared);
        let helper = transport::thread::spawn("rsmlx-verbs", move || theirs.help());
        let helper = Some(helper.map_err(exhausted)?);
        Ok(Self {
            shared: ManuallyDrop::new(shared),
            helper,
            location,
            owner: Owner::this_process(),
        })
    }

    fn stop_helper(&mut self) {
        if let Some(helper) = self.helper.take() {
            self.shared.stop();
            if helper.join().is_err() {
                log::error!("the thread that answers other hosts ended in a panic");
            }
        }
    }

    /// Out of line, to keep the path of a job that never leaves its host short.
    #[inline(never)]
    fn poll_engaged(&mut self, sink: &mut impl Sink) -> bool {
        self.shared.polled.store(true, Relaxed);
        let mut driver = self.shared.driver.lock();
        let found = driver.poll(sink);
        if driver.sleeper.is_some() && (found || driver.protocol.has_news()) {
            self.shared.wake_sleeper(&mut driver);
        }
        found
    }
}

impl Transport for Verbs {
    fn describe(&self, address: &mut Address) {
        address.network[..size_of::<Location>()].copy_from_slice(self.location.as_bytes());
    }

    fn connect(&mut self, address: &Address) -> Result<Peer, Fault> {
        let location = Location::parse(&address.network)?;
        let Driver { protocol, adapter, .. } = &mut *self.shared.driver.lock();
        let peer = protocol.connect(address.identity(), &location, &mut adapter.queues)?;
        if !self.shared.engaged.swap(true, Relaxed) {
            self.shared.ring();
        }
        Ok(peer)
    }

    #[inline]
    fn limits(&self, peer: Peer) -> Limits {
        self.shared.driver.lock().protocol.limits(peer)
    }

    #[inline(never)]
    fn send<H: IntoBytes + Immutable + ?Sized>(
        &mut self,
        to: Peer,
        head: &H,
        body: &[u8],
        notify: Notify,
    ) -> Result<Sent, Again> {
        let Driver { protocol, adapter, .. } = &mut *self.shared.driver.lock();
        let path = protocol.send(to, head.as_bytes(), body, notify, &mut adapter.queues)?;
        Ok(Sent { path, pending: notify != Notify::No })
    }

    #[inline(always)]
    fn send_at_once<const N: usize>(
        &mut self,
        to: Peer,
        head: &[u8; N],
        body: &[u8],
    ) -> Option<Path> {
        let Driver { protocol, adapter, .. } = &mut *self.shared.driver.try_seize()?;
        protocol.send_at_once(to, head, body, &mut adapter.queues).map(|()| Path::Ud)
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.shared.engaged.load(Relaxed) && self.poll_engaged(sink)
    }

    fn tick(&mut self, now: Instant) {
        if self.shared.engaged.load(Relaxed) {
            let mut driver = self.shared.driver.lock();
            driver.tick(now);
            driver.adapter.queues.rc.rdma.registrar.sweep();
            self.shared.engaged.store(driver.protocol.peers() != 0, Relaxed);
        }
    }

    fn watch(&mut self, peer: Peer) {
        self.shared.driver.lock().protocol.watch(peer);
    }

    fn expose(&mut self, peer: Peer, buffer: Buffer, access: Access) -> Option<Window> {
        let Driver { protocol, adapter, .. } = &mut *self.shared.driver.lock();
        let link = protocol.link_for_bulk(peer).filter(|_| !buffer.is_empty())?;
        adapter.queues.rc.expose(link, buffer, access)
    }

    fn conceal(&mut self, _: Peer, window: Window) {
        self.shared.driver.lock().adapter.queues.rc.conceal(window);
    }

    fn copy(
        &mut self,
        peer: Peer,
        access: Access,
        local: Buffer,
        window: Window,
        offset: u64,
        token: Token,
    ) -> Copied {
        if local.is_empty() {
            return Copied::Done;
        }
        let mut driver = self.shared.driver.lock();
        let Driver { protocol, adapter, .. } = &mut *driver;
        let Some(link) = protocol.link_for_bulk(peer) else { return Copied::Refused };
        let at = Window { address: window.address.wrapping_add(offset), ..window };
        adapter.queues.rc.copy(link, access, local, at, token);
        adapter.queues.rc.pump(link, protocol);
        if protocol.has_news() {
            self.shared.wake_sleeper(&mut driver);
        }
        Copied::Pending
    }

    fn arm(&mut self, waker: &Waker) -> Duration {
        let mut driver = self.shared.driver.lock();
        let engaged = self.shared.engaged.load(Relaxed);
        if engaged && (!driver.work() || driver.protocol.has_news()) {
            return Duration::ZERO;
        }
        driver.sleeper = Some(waker.clone());
        self.shared.awaited.store(true, Relaxed);
        drop(driver);
        // The thread may be napping, or sleeping past timers that have started since.
        if engaged {
            self.shared.ring();
        }
        Duration::MAX
    }

    fn close(&mut self, deadline: Instant) {
        if !self.owner.is_this_process() || self.helper.is_none() {
            return;
        }
        self.stop_helper();
        let driver = &mut *self.shared.driver.lock();
        let serve_until = |driver: &mut Driver, end: Instant, done: fn(&Driver) -> bool| loop {
            let limit = driver.work_before_sleep();
            let left = end.saturating_duration_since(Instant::now());
            if done(driver) || left.is_zero() {
                break;
            }
            helper::sleep([driver.adapter.cq().fd()], Some(limit.map_or(left, |l| l.min(left))));
        };
        // Peers that have said goodbye already need none from us.
        driver.work();
        driver.adapter.signal_every_send();
        driver.protocol.close();
        let end = deadline.checked_sub(LAST_WORDS).unwrap_or(deadline);
        serve_until(driver, end, |driver| driver.protocol.is_closed());
        driver.protocol.abort(&mut driver.adapter.queues);
        serve_until(driver, deadline, |driver| driver.adapter.is_quiet());
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        if !self.owner.is_this_process() {
            return;
        }
        let driver = self.shared.driver.lock();
        let (counted, rdma) = (driver.protocol.counters(), &driver.adapter.queues.rc.rdma);
        let all = [
            ("ud_packets", counted.ud_packets),
            ("ud_resent", counted.ud_resent),
            ("ud_acks", counted.ud_acks),
            ("ud_probes", counted.ud_probes),
            ("rc_packets", counted.rc_packets),
            ("rc_promoted", counted.rc_promoted),
            ("rc_demoted", counted.rc_demoted),
            ("rdma_reads", rdma.reads),
            ("rdma_writes", rdma.writes),
            ("mr_cache_hits", rdma.registrar.hits()),
            ("mr_registered", rdma.registrar.misses()),
            ("packets_dropped", counted.packets_dropped),
        ];
        drop(driver);
        all.into_iter().for_each(|(name, value)| report(name, value));
    }
}

impl Drop for Verbs {
    fn drop(&mut self) {
        if !self.owner.is_this_process() {
            // The thread did not come along, and may have been changing the state.
            return std::mem::forget(self.helper.take());
        }
        self.stop_helper();
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.shared) };
    }
}
