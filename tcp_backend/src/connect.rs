//! Making connections, from the first send to the answer to our hello.

use std::time::Instant;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use crate::connection::{Connection, State};
use crate::epoll::Token;
use crate::hello::{self, Hello, Kind};
use crate::path::Failure;
use crate::socket::{self, PartialHello};
use crate::{Event, Remote, Tcp, addresses};

pub enum Route {
    /// A connection that takes output, though it may not be open yet.
    Ready(usize),
    NoSlot,
    BackingOff,
    /// An attempt was made, and has failed already.
    Failed,
}

impl Tcp {
    #[inline]
    pub(crate) fn route(&mut self, to: Remote) -> Route {
        self.connection_to(to).map_or_else(|| self.connect(to), Route::Ready)
    }

    #[inline]
    pub(crate) fn connection_to(&self, to: Remote) -> Option<usize> {
        self.paths.get(&to)?.connection
    }

    #[cold]
    fn connect(&mut self, to: Remote) -> Route {
        // Peers that already wait for a slot go first.
        self.admit_arrivals();
        let now = Instant::now();
        if let Some(id) = self.connection_to(to) {
            return Route::Ready(id);
        }
        if self.paths.get(&to).is_some_and(|path| !path.may_connect(now)) {
            return Route::BackingOff;
        }
        if !self.may_attempt() || !self.make_room() {
            self.slots.retry_soon();
            return Route::NoSlot;
        }
        let from = addresses::source(&self.listener.allowed, to.socket.ip());
        let token = Token::Connection(self.connections.vacant_key());
        let socket = socket::connect(from, to.socket)
            .and_then(|socket| self.epoll.add(&socket, token, EventFlags::OUT).map(|()| socket));
        match socket {
            Ok(socket) => {
                let id = self.connections.insert(Connection::new(socket, to));
                self.unsettled.push(id);
                self.paths.entry(to).or_default().connection = Some(id);
                self.greet(id);
                self.connection_to(to).map_or(Route::Failed, Route::Ready)
            }
            Err(error) if socket::is_out_of_descriptors(error) && self.free_descriptor() => {
                self.slots.retry_soon();
                Route::NoSlot
            }
            Err(error) => {
                log::debug!("cannot connect to {}: {error}", to.socket);
                self.paths.entry(to).or_default().failed(error.into(), now, now);
                self.notify(Event::Broken(to));
                Route::Failed
            }
        }
    }

    pub(crate) fn hello(&mut self, kind: Kind, to: Remote) -> Hello {
        self.serial += 1;
        Hello { kind, port: self.port(), from: self.endpoint, to: to.endpoint, serial: self.serial }
    }

    /// Sends our hello, if TCP's handshake has ended.
    pub(crate) fn greet(&mut self, id: usize) {
        let hello = self.hello(Kind::Connect, self.connections[id].remote);
        let connection = &mut self.connections[id];
        match socket::send_hello(&connection.socket, hello) {
            Ok(()) => {
                connection.enter(State::Greeting(PartialHello::default()));
                self.epoll.modify(&connection.socket, Token::Connection(id), EventFlags::IN);
            }
            Err(Errno::AGAIN) => {}
            Err(error) => self.fail(id, error.into(), Instant::now()),
        }
    }

    /// Reads the answer to our hello.
    pub(crate) fn take_answer(&mut self, id: usize) {
        let connection = &mut self.connections[id];
        let State::Greeting(partial) = &mut connection.state else { return };
        let names = (connection.remote.endpoint, self.endpoint);
        let failure = match partial.receive(&connection.socket).map(Hello::decode) {
            Ok(Ok(None)) => return,
            Ok(Ok(Some(answer))) if (answer.from, answer.to) == names => match answer.kind {
                Kind::Accept => return self.open(id, answer.serial),
                Kind::Crossed => {
                    self.epoll.remove(&connection.socket);
                    return connection.enter(State::Crossed);
                }
                Kind::Connect | Kind::Refuse => Failure::Refused,
            },
            Ok(Err(hello::Error::Version)) => Failure::Version,
            Ok(_) => Failure::Refused,
            Err(_) => Failure::Inconclusive,
        };
        self.fail(id, failure, Instant::now());
    }

    /// Both hellos have passed.
    pub(crate) fn open(&mut self, id: usize, serial: u64) {
        let connection = &mut self.connections[id];
        connection.enter(State::Open);
        (connection.serial, connection.last_used) = (serial, self.sender.flushes);
        let path = self.paths.entry(connection.remote).or_default();
        match path.connection {
            Some(other) if other != id => path.standby = Some(id),
            _ => path.opened(id),
        }
        self.unsettled.retain(|&other| other != id);
        self.counters.connections += 1;
        self.slots.hasten();
        self.write(id);
    }

    pub(crate) fn time_out(&mut self, id: usize, now: Instant) {
        match self.connections[id].state {
            State::Connecting => self.fail(id, Failure::Unanswered, now),
            State::Greeting(_) | State::Crossed => self.fail(id, Failure::Inconclusive, now),
            State::Open | State::Closing => self.end(id),
        }
    }

    fn fail(&mut self, id: usize, failure: Failure, now: Instant) {
        let Connection { remote, since, .. } = self.connections[id];
        log::debug!("cannot connect to {}: {failure:?}", remote.socket);
        self.end(id);
        if let Some(path) = self.paths.get_mut(&remote) {
            path.failed(failure, since, now);
        }
    }
}
