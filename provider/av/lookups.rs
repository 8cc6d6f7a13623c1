//! Asking services for their endpoints' addresses, and remembering which of them do not answer.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use engine::{Error, Name};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::AddressVector;
use crate::naming;

/// How long a named service may refuse look-ups, in case its server is only starting.
const PATIENCE: Duration = Duration::from_secs(10);

/// The sockets whose last look-up failed.
#[derive(Default)]
pub struct Failing(Mutex<FxHashMap<SocketAddr, Failure>>);

#[derive(Clone, Copy)]
struct Failure {
    since: Instant,
    /// A look-up can block for seconds, so a caller that retries gets most answers at once.
    next_try: Instant,
    is_logged: bool,
}

impl AddressVector {
    /// Finds the address behind `destination` if it is not known. It may block for a round trip, so
    /// no lock may be held.
    pub fn resolve(&self, destination: u64) -> Result<(), Error> {
        let Name::Socket(socket) = self.table.name(destination)? else { return Ok(()) };
        if self.table.address(destination).is_ok() {
            return Ok(());
        }
        self.look_up(socket).inspect_err(|&error| {
            if error == Error::Again {
                std::thread::sleep(Duration::from_millis(10));
            }
        })
    }

    /// Asks again for a destination whose endpoint has gone. True if a new one has its socket. It
    /// may block as [`resolve`](Self::resolve) does.
    pub fn find_successor(&self, destination: u64) -> bool {
        let before = self.table.address(destination);
        matches!(self.table.name(destination), Ok(Name::Socket(at)) if self.look_up(at).is_ok())
            && self.table.address(destination) != before
    }

    /// The application has no more use for `destination`.
    pub(super) fn forget_look_ups(&self, destination: u64) {
        if let Ok(Name::Socket(socket)) = self.table.name(destination) {
            self.failing.0.lock().remove(&socket);
        }
    }

    fn look_up(&self, socket: SocketAddr) -> Result<(), Error> {
        let start = Instant::now();
        let fresh = Failure { since: start, next_try: start, is_logged: false };
        let mut failure = self.failing.0.lock().get(&socket).copied().unwrap_or(fresh);
        if start >= failure.next_try {
            let error = match naming::lookup(socket) {
                Ok(address) => {
                    self.failing.0.lock().remove(&socket);
                    return self.table.bind_socket(socket, address);
                }
                Err(error) => error,
            };
            failure.next_try = Instant::now() + start.elapsed();
            let is_late =
                failure.since.elapsed() >= PATIENCE.min(self.domain.settings.peer_timeout);
            if is_late && !std::mem::replace(&mut failure.is_logged, true) {
                log::error!(
                    "no rsmlx endpoint answers at {socket} ({error}): check the node and service, \
                     and that the server runs"
                );
            }
            self.failing.0.lock().insert(socket, failure);
        }
        Err(if failure.is_logged { Error::Unresolved } else { Error::Again })
    }
}
