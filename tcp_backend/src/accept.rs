//! Accepting connections. An arrival is a stranger until its hello names our endpoint.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use crate::connection::{Connection, State};
use crate::epoll::Token;
use crate::hello::{self, Hello, Kind};
use crate::socket::{self, PartialHello};
use crate::{Remote, Tcp};

pub const MAX_ARRIVALS: usize = 16;
const ACCEPTS_PER_POLL: usize = 8;
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);

/// An accepted socket that has not been answered. The list has the oldest first.
pub struct Arrival {
    socket: OwnedFd,
    from: IpAddr,
    stage: Stage,
}

enum Stage {
    Stranger(PartialHello, Instant),
    /// It waits for a slot, and is not in epoll.
    Peer(Hello),
}

impl Arrival {
    pub fn deadline(&self) -> Option<Instant> {
        match self.stage {
            Stage::Stranger(_, deadline) => Some(deadline),
            Stage::Peer(_) => None,
        }
    }
}

/// What becomes of a peer's connection, given the one that we have with it.
enum Verdict {
    Add,
    /// It takes over the output of our own attempt, which the peer has not accepted and will not.
    Adopt(usize),
    /// The peer has given that one up.
    Replace(usize),
    Decline,
}

impl Tcp {
    #[cold]
    pub(crate) fn accept(&mut self) {
        for round in 0..ACCEPTS_PER_POLL {
            if self.arrivals.iter().any(|arrival| matches!(arrival.stage, Stage::Peer(_)))
                || self.arrivals.try_reserve(1).is_err()
            {
                return self.pause();
            }
            match socket::accept(&self.listener.socket) {
                Ok((socket, from)) => self.arrive(socket, from),
                Err(Errno::AGAIN) => return,
                Err(Errno::CONNABORTED) => {}
                // The kernel looks for a descriptor first, so there may be no client.
                Err(_) if round > 0 => return,
                Err(error) => {
                    if socket::is_out_of_descriptors(error) {
                        self.free_descriptor();
                    }
                    return self.pause();
                }
            }
        }
    }

    fn pause(&mut self) {
        self.listener.set_paused(true, &self.epoll);
        self.slots.retry_soon();
    }

    /// A peer's hello nearly always comes with its connection, since the listener defers accepts.
    /// So strangers displace only each other.
    fn arrive(&mut self, socket: OwnedFd, from: IpAddr) {
        if self.epoll.add(&socket, Token::Arrival, EventFlags::IN).is_ok() {
            let stage = Stage::Stranger(PartialHello::default(), Instant::now() + HELLO_TIMEOUT);
            self.arrivals.push(Arrival { socket, from, stage });
            self.take_hello(self.arrivals.len() - 1);
            self.admit_arrivals();
            if self.arrivals.len() == MAX_ARRIVALS {
                self.drop_oldest_stranger();
            }
        }
    }

    #[cold]
    pub(crate) fn take_hellos(&mut self) {
        (0..self.arrivals.len()).rev().for_each(|at| self.take_hello(at));
        self.admit_arrivals();
    }

    fn take_hello(&mut self, at: usize) {
        let Arrival { socket, stage, .. } = &mut self.arrivals[at];
        let Stage::Stranger(partial, _) = stage else { return };
        match partial.receive(socket).map(Hello::decode) {
            Ok(Ok(None)) => return,
            Ok(Ok(Some(hello)))
                if (hello.kind, hello.to) == (Kind::Connect, self.endpoint)
                    && socket::local_address(socket)
                        .is_ok_and(|at| self.listener.allows(at.ip())) =>
            {
                self.epoll.remove(socket);
                return *stage = Stage::Peer(hello);
            }
            Ok(Ok(Some(_)) | Err(hello::Error::Version)) => {
                let _ = socket::send_hello(socket, Hello::REFUSAL);
            }
            Ok(Err(hello::Error::Foreign)) | Err(_) => {}
        }
        self.drop_stranger(at);
    }

    fn drop_stranger(&mut self, at: usize) {
        self.epoll.remove(&self.arrivals.remove(at).socket);
        self.counters.strangers += 1;
    }

    pub(crate) fn drop_oldest_stranger(&mut self) -> bool {
        let oldest = self.arrivals.iter().position(|it| matches!(it.stage, Stage::Stranger(..)));
        oldest.map(|at| self.drop_stranger(at)).is_some()
    }

    pub(crate) fn expire_arrivals(&mut self, now: Instant) {
        while self.arrivals.iter().find_map(Arrival::deadline).is_some_and(|at| at <= now) {
            self.drop_oldest_stranger();
        }
    }

    /// Answers the peers among the arrivals, as far as there are slots.
    pub(crate) fn admit_arrivals(&mut self) {
        for at in (0..self.arrivals.len()).rev() {
            let Arrival { ref socket, from, stage: Stage::Peer(hello) } = self.arrivals[at] else {
                continue;
            };
            let remote = Remote { socket: SocketAddr::new(from, hello.port), endpoint: hello.from };
            let adopter = match self.judge(socket, remote, hello.serial) {
                Verdict::Decline => {
                    let answer = self.hello(Kind::Crossed, remote);
                    let _ = socket::send_hello(&self.arrivals.remove(at).socket, answer);
                    continue;
                }
                Verdict::Adopt(id) => Some(id),
                Verdict::Replace(id) => {
                    self.begin_close(id);
                    None
                }
                Verdict::Add => None,
            };
            if adopter.is_some() || self.make_room() {
                let socket = self.arrivals.remove(at).socket;
                self.admit(socket, remote, hello.serial, adopter);
            } else {
                self.pause();
            }
        }
    }

    fn judge(&self, socket: &OwnedFd, remote: Remote, serial: u64) -> Verdict {
        let Some(id) = self.connection_to(remote) else { return Verdict::Add };
        let (ours, name) = (&self.connections[id], (self.endpoint, self.port()));
        let local_ip = |socket| socket::local_address(socket).map(|address| address.ip());
        match ours.state {
            // It is the other end of our own.
            _ if remote.name() == name => Verdict::Add,
            State::Connecting | State::Crossed => Verdict::Adopt(id),
            // The peer knows us by two addresses, and takes these for two paths.
            _ if local_ip(&ours.socket) != local_ip(socket) => Verdict::Add,
            State::Greeting(_) if name < remote.name() => Verdict::Decline,
            State::Greeting(_) => Verdict::Adopt(id),
            // It crossed ours, which the peer has accepted since.
            _ if serial < ours.serial => Verdict::Decline,
            _ => Verdict::Replace(id),
        }
    }

    fn admit(&mut self, socket: OwnedFd, remote: Remote, serial: u64, adopter: Option<usize>) {
        let id = adopter.unwrap_or(self.connections.vacant_key());
        let answer = self.hello(Kind::Accept, remote);
        let added = self.epoll.add(&socket, Token::Connection(id), EventFlags::IN);
        if added.and_then(|()| socket::send_hello(&socket, answer)).is_err() {
            return self.epoll.remove(&socket);
        }
        match self.connections.get_mut(id) {
            Some(ours) => self.epoll.remove(&std::mem::replace(&mut ours.socket, socket)),
            None => _ = self.connections.insert(Connection::new(socket, remote)),
        }
        self.connections[id].is_unused = true;
        self.open(id, serial);
    }
}
