//! Sending packets: lone and long ones at once, and those of a burst together.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Waker;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use crate::connect::Route;
use crate::connection::State;
use crate::epoll::Token;
use crate::output::Pool;
use crate::stream::{self, HEAD, kind};
use crate::timer::Timer;
use crate::{Full, MAX_PACKET, Remote, Tcp};

/// So many records leave at once between two flushes: an acknowledgement and a reply are no burst.
const PROMPT_RECORDS: u32 = 2;
/// A burst is written whenever it has grown to this.
const BATCH: usize = 48 << 10;
/// A packet of this length is worth a system call of its own, and the peer can take it in while the
/// rest of its message is sent.
const LONG: usize = 12 << 10;
const MAX_BUFFERED: usize = 128 << 10;

pub struct Sender {
    /// Takes in every established connection that has output. It has room for all connections.
    pub listed: Vec<usize>,
    pub flushes: u64,
    /// A poll has begun, so a flush is coming and no timer is needed.
    pub expects_flush: bool,
    pub pool: Pool,
    timer: Timer,
}

impl Sender {
    pub fn new(helper: Waker) -> Self {
        let (pool, timer) = (Pool::default(), Timer::new(helper));
        Self { listed: Vec::new(), flushes: 0, expects_flush: false, pool, timer }
    }
}

impl Tcp {
    /// Sends the parts as one packet of 1 to [`MAX_PACKET`] bytes, and connects if need be. `Ok` may
    /// still mean loss. After `Full`, it is worth trying again when a poll has had something to do.
    pub fn send(&mut self, to: Remote, parts: [&[u8]; 3]) -> Result<(), Full> {
        let len = parts.iter().map(|part| part.len()).sum();
        if !(1..=MAX_PACKET).contains(&len) {
            log::warn!("dropped a TCP packet of {len} bytes");
            return Ok(());
        }
        let id = match self.route(to) {
            Route::Ready(id) => id,
            Route::NoSlot => return Err(Full),
            Route::BackingOff | Route::Failed => return Ok(()),
        };
        if self.connections[id].output.copied() + HEAD + len > MAX_BUFFERED {
            return Err(Full);
        }
        let record = [&stream::head(kind::PACKET, len), parts[0], parts[1], parts[2]];
        if len < LONG { self.push(id, &record) } else { self.push_long(id, record) }
    }

    /// As [`push`](Self::push), but it is never held back, and is copied only if it has to wait.
    fn push_long(&mut self, id: usize, record: [&[u8]; 4]) -> Result<(), Full> {
        let (connection, sender) = (&mut self.connections[id], &mut self.sender);
        let can_write = connection.is_established() && !connection.is_blocked;
        let socket = can_write.then_some(&connection.socket);
        let outcome = connection.output.write_through(socket, record, &mut sender.pool);
        outcome.inspect_err(|_| self.slots.retry_soon())?;
        connection.last_used = sender.flushes;
        if can_write {
            self.write(id);
        }
        Ok(())
    }

    /// Writes what was held back. It ends every poll.
    #[inline]
    pub fn flush(&mut self) {
        for at in (0..self.sender.listed.len()).rev() {
            let id = self.sender.listed[at];
            if !self.connections[id].is_blocked {
                self.write(id);
            }
            if self.connections[id].output.is_empty() {
                self.connections[id].is_listed = false;
                self.sender.listed.swap_remove(at);
            }
        }
        self.sender.flushes += 1;
        self.sender.expects_flush = false;
        self.sender.timer.settle();
        self.poll.end();
    }

    /// Readable when held-back packets are overdue, until the next flush. The first burst makes it.
    pub fn timer(&self) -> Option<Arc<OwnedFd>> {
        self.sender.timer.descriptor()
    }

    /// Whether nothing waits in user space to be written to an established connection.
    pub fn is_quiet(&self) -> bool {
        self.sender.listed.iter().all(|&id| self.connections[id].output.is_empty())
    }

    /// Sends a record. It fails only if the heap is short.
    #[inline]
    pub(crate) fn push(&mut self, id: usize, parts: &[&[u8]]) -> Result<(), Full> {
        let (connection, sender) = (&mut self.connections[id], &mut self.sender);
        connection.output.push(parts, &mut sender.pool).inspect_err(|_| self.slots.retry_soon())?;
        connection.last_used = sender.flushes;
        if !connection.is_established() || connection.is_blocked {
            return Ok(());
        }
        let (flushes, count) = connection.burst;
        let count = if flushes == sender.flushes { count.saturating_add(1) } else { 1 };
        connection.burst = (sender.flushes, count);
        if count > PROMPT_RECORDS
            && connection.output.copied() < BATCH
            && (sender.expects_flush || sender.timer.start())
        {
            self.list(id);
        } else {
            if sender.listed == [id] {
                sender.timer.release();
            }
            self.write(id);
        }
        Ok(())
    }

    /// Has the next flush look at the connection.
    #[inline]
    pub(crate) fn list(&mut self, id: usize) {
        if !std::mem::replace(&mut self.connections[id].is_listed, true) {
            self.sender.listed.push(id);
        }
    }

    /// Writes as much as the socket of an established connection takes.
    pub(crate) fn write(&mut self, id: usize) {
        let connection = &mut self.connections[id];
        if !connection.output.is_empty() {
            match connection.output.write(&connection.socket, &mut self.sender.pool) {
                Ok(()) | Err(Errno::AGAIN) => {}
                Err(error) => {
                    log::debug!("cannot write to {}: {error}", connection.remote.socket);
                    connection.abort();
                }
            }
        }
        let is_blocked = !connection.output.is_empty();
        if std::mem::replace(&mut connection.is_blocked, is_blocked) != is_blocked {
            let flags = if is_blocked { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            self.epoll.modify(&connection.socket, Token::Connection(id), flags);
        }
        if is_blocked {
            self.list(id);
        } else if matches!(connection.state, State::Closing) {
            let _ = shutdown(&connection.socket, Shutdown::Write);
        }
    }
}
