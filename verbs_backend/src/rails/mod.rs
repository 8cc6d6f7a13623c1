//! The protocol's [`Wire`](crate::protocol::Wire) on all of an endpoint's ports, which are its
//! adapters and TCP, and passing what they report to the protocol.

mod open;
mod places;
mod sleep;
mod sockets;
mod wire;

use std::mem::MaybeUninit;
use std::time::Instant;

use tcp_backend::Event;
use transport::{Fault, Sink};
use verbs_device::Completion;

pub use sleep::Watched;

use crate::adapter::{Adapter, Change, Inboxes, Outcome};
use crate::protocol::{Protocol, Rail, TCP};
use crate::sizes::POLL_BATCH;
use open::Deferred;
use places::Places;
use sleep::InUse;
use sockets::Sockets;

/// Fields drop in order: queue pairs go before the memory that they name.
pub struct Ports {
    pub rails: Rails,
    /// Apart from the rails, so that a packet can be lent while it is answered.
    inboxes: Vec<Inboxes>,
    tcp_inbox: tcp_backend::Inbox,
    deferred: Option<Deferred>,
}

#[derive(Default)]
pub struct Rails {
    /// A rail is a place in this list, or else TCP.
    pub adapters: Vec<Adapter>,
    sockets: Option<Sockets>,
    places: Places,
    /// The rail whose packets are being received.
    arrival: Rail,
    pub in_use: InUse,
}

impl Ports {
    /// Hands the protocol a batch from each rail that is in use, and says how many things there were.
    #[inline(always)]
    pub fn poll(&mut self, protocol: &mut Protocol, sink: &mut impl Sink) -> usize {
        let (mut polled, mut count) = (self.rails.in_use.polled, 0);
        while polled != 0 {
            count += self.poll_rail(polled.trailing_zeros() as Rail, protocol, Some(&mut *sink));
            polled &= polled - 1;
        }
        count
    }

    /// The same for every rail, with the frames kept for the application.
    pub fn poll_all<S: Sink>(&mut self, protocol: &mut Protocol) -> usize {
        let mut count = 0;
        for rail in (0..self.rails.adapters.len() as Rail).chain([TCP]) {
            if self.rails.adapters.get(usize::from(rail)).is_none_or(|adapter| !adapter.is_dead()) {
                count += self.poll_rail(rail, protocol, None::<&mut S>);
            }
        }
        count
    }

    #[inline(always)]
    fn poll_rail(
        &mut self,
        rail: Rail,
        protocol: &mut Protocol,
        sink: Option<&mut impl Sink>,
    ) -> usize {
        let Some(adapter) = self.rails.adapters.get(usize::from(rail)) else {
            return self.poll_sockets(protocol, sink);
        };
        let mut room = [const { MaybeUninit::uninit() }; POLL_BATCH];
        match adapter.cq().poll(&mut room) {
            Ok([]) => 0,
            Ok(completions) => {
                self.complete(rail, completions, protocol, sink);
                completions.len()
            }
            Err(_) => {
                self.apply(rail, Change::Died, protocol);
                0
            }
        }
    }

    fn complete(
        &mut self,
        rail: Rail,
        completions: &[Completion],
        protocol: &mut Protocol,
        mut sink: Option<&mut impl Sink>,
    ) {
        let (rails, inboxes) = (&mut self.rails, &self.inboxes[usize::from(rail)]);
        rails.arrival = rail;
        rails.in_use.note(rail);
        protocol.set_behind(completions.len() == POLL_BATCH);
        for completion in completions {
            match rails.adapters[usize::from(rail)].complete(completion, inboxes) {
                Outcome::Packet(packet, carrier) => {
                    protocol.receive(packet, carrier, rails, sink.as_deref_mut())
                }
                Outcome::Nothing => {}
                Outcome::Arrived(peer, receipt) => protocol.rc_arrived(peer, receipt),
                Outcome::Chunk(peer) => protocol.chunk_done(peer, rail, rails),
                Outcome::Failed(peer) => protocol.conn_failed(peer, rail, rails),
            }
        }
        rails.adapters[usize::from(rail)].repost(inboxes);
    }

    #[inline(never)]
    fn poll_sockets(&mut self, protocol: &mut Protocol, mut sink: Option<&mut impl Sink>) -> usize {
        let (rails, mut count) = (&mut self.rails, 0);
        rails.arrival = TCP;
        while let Some(sockets) = &mut rails.sockets
            && let Some(event) = sockets.tcp.next(&mut self.tcp_inbox, sink.is_none())
        {
            count += 1;
            match event {
                Event::Packet(from, packet) => {
                    sockets.sender = Some(from.socket);
                    let (packet, carrier) = Sockets::unwrap(packet);
                    protocol.receive(packet, carrier, rails, sink.as_deref_mut());
                }
                Event::Read(conn) => protocol.chunk_done(sockets.reader(conn), TCP, rails),
                Event::ReadFailed(conn) => protocol.conn_failed(sockets.reader(conn), TCP, rails),
                Event::Broken(remote) => {
                    sockets
                        .connected_to(remote)
                        .into_iter()
                        .for_each(|peer| protocol.conn_failed(peer, TCP, rails));
                }
            }
        }
        if count != 0 {
            rails.in_use.note(TCP);
        }
        count
    }

    /// Sends what the protocol has due, and what TCP has held back.
    #[inline(always)]
    pub fn flush(&mut self, protocol: &mut Protocol) {
        protocol.flush(&mut self.rails);
        if self.rails.in_use.polled & 1 << TCP != 0 {
            self.flush_sockets();
        }
    }

    #[inline(never)]
    pub fn flush_sockets(&mut self) {
        self.rails.sockets.iter_mut().for_each(|sockets| sockets.tcp.flush());
    }

    /// Whether an adapter has something for [`check`](Self::check) to come back to.
    #[inline]
    pub fn needs_checking(&self) -> bool {
        self.rails.adapters.iter().any(Adapter::needs_checking)
    }

    /// When TCP next has something for [`check`](Self::check) to do.
    pub fn deadline(&self) -> Option<Instant> {
        self.rails.sockets.as_ref()?.tcp.deadline()
    }

    /// Whether there is work that no descriptor will tell of.
    pub fn has_work(&self) -> bool {
        self.rails.sockets.as_ref().is_some_and(|sockets| sockets.tcp.has_work())
    }

    /// Replaces and clears away queue pairs and sockets. A poll has just found nothing.
    pub fn check(&mut self, now: Instant, protocol: &mut Protocol) {
        for rail in 0..self.rails.adapters.len() {
            if self.rails.adapters[rail].needs_checking() {
                let change = self.rails.adapters[rail].check(now, &mut self.inboxes[rail]);
                self.apply(rail as Rail, change, protocol);
                while let Some(peer) = self.rails.adapters[rail].broken() {
                    protocol.conn_failed(peer, rail as Rail, &mut self.rails);
                }
            }
        }
        if let Some(sockets) = self.rails.sockets.as_mut().filter(|it| it.tcp.deadline().is_some())
        {
            sockets.tcp.check(now);
        }
    }

    /// Acts on all of the adapters' events that wait. It makes system calls.
    pub fn take_events(&mut self, protocol: &mut Protocol) {
        for rail in 0..self.rails.adapters.len() {
            let change = self.rails.adapters[rail].take_events();
            self.apply(rail as Rail, change, protocol);
        }
    }

    #[cold]
    fn apply(&mut self, rail: Rail, change: Change, protocol: &mut Protocol) {
        let rails = &mut self.rails;
        match change {
            Change::None => {}
            Change::Moved => {
                protocol.set_ports(
                    rails.own_ports(),
                    self.deferred.as_ref().is_none_or(Deferred::has_no_ports),
                );
                protocol.relocate(rail, rails);
            }
            Change::Died => {
                rails.in_use.drop_rail(rail);
                if !rails.adapters[usize::from(rail)].mark_dead() {
                    return;
                }
                let is_last =
                    rails.sockets.is_none() && rails.adapters.iter().all(Adapter::is_dead);
                let level = if is_last && protocol.peers() != 0 {
                    log::Level::Error
                } else {
                    log::Level::Warn
                };
                log::log!(
                    level,
                    "{}: {}",
                    rails.adapters[usize::from(rail)].local(),
                    Fault::AdapterFailed
                );
                match is_last {
                    true => protocol.fail(Fault::AdapterFailed, rails),
                    false => protocol.leave_rail(rail, rails),
                }
            }
        }
    }

    /// From now on, [`is_quiet`](Self::is_quiet) waits for every datagram to leave.
    pub fn signal_every_send(&mut self) {
        self.rails.adapters.iter_mut().for_each(Adapter::signal_every_send);
    }

    pub fn is_quiet(&self) -> bool {
        self.rails.adapters.iter().all(Adapter::is_quiet)
            && self.rails.sockets.iter().all(|it| it.tcp.is_quiet())
    }

    pub fn tcp_counters(&self) -> tcp_backend::Counters {
        self.rails.sockets.as_ref().map(|sockets| sockets.tcp.counters()).unwrap_or_default()
    }
}
