//! Zero-copy transfers on an RC connection.
//!
//! A copy moves in chunks, and each is registered while those before it are on the wire. A
//! connection's work completes in order, so a finished chunk always belongs to the oldest copy.
//!
//! Under loss, Soft-RoCE can give up a read half done, report it as a success, and only then fail
//! the queue pair (`check_ack` in Linux's `rxe_comp.c`). So an empty write follows each read as its
//! fence, and the read counts only if that succeeds too.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use platform::Shared;
use slab::Slab;
use transport::{Memory, RemoteKey, Token};
use verbs_device::{MemoryAccess, Registrar, Registration, Remote};

use super::rc::{Held, Rc};
use crate::protocol::{ConnId, Protocol};

const CHUNK: u32 = 512 << 10;
/// The most chunks under way on one connection.
const CHUNKS: u32 = 4;
/// The room that its send queue keeps for them and for fences, one of which outlives its chunk.
pub const COPY_WORK: u32 = 2 * CHUNKS + 1;
/// A connection that finishes no chunk in this time is fighting loss, which UD does better.
const PATIENCE: Duration = Duration::from_secs(1);

struct Transfer {
    token: Token,
    is_read: bool,
    /// What has not been posted, and where it is at the peer.
    rest: Shared,
    remote: Remote,
    /// Its chunks and its fence that are under way.
    posted: u32,
    /// All of it could be registered.
    whole: bool,
}

/// One connection's transfers.
#[derive(Default)]
pub struct Copies {
    queue: VecDeque<Transfer>,
    chunks: u32,
    /// Buffers that are registered for the peer.
    keys: u32,
    /// Since when no chunk has finished.
    waiting: Option<Instant>,
}

impl Copies {
    pub fn are_under_way(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn are_stuck(&mut self, now: Instant) -> bool {
        self.are_under_way() && now >= *self.waiting.get_or_insert(now) + PATIENCE
    }

    pub fn chunk_done(&mut self) {
        self.chunks -= 1;
        self.work_done();
    }

    pub fn work_done(&mut self) {
        self.queue[0].posted -= 1;
        self.waiting = None;
    }

    pub fn abandon(&mut self) -> impl Iterator<Item = Token> {
        self.queue.drain(..).map(|transfer| transfer.token)
    }
}

struct Registered {
    _pinned: Registration,
    conn: ConnId,
    generation: u16,
}

pub struct Rdma {
    registered: Slab<Registered>,
    pub registrar: Registrar,
    chunk: usize,
    /// Copies that were started.
    pub reads: u64,
    pub writes: u64,
}

/// The memory, for the adapter to use after the call that lent it, and whether it is a destination.
fn lend(memory: Memory) -> (Shared, bool) {
    let (start, len) =
        (std::ptr::with_exposed_provenance(memory.range().start), memory.range().len());
    // SAFETY: it stays valid until its operation has ended, and a source is only read.
    (unsafe { Shared::new(start, len) }, matches!(memory, Memory::Destination(_)))
}

impl Rdma {
    pub fn new(registrar: Registrar, longest_message: u32) -> Self {
        let chunk = CHUNK.min(longest_message) as usize;
        Self { registered: Slab::new(), registrar, chunk, reads: 0, writes: 0 }
    }

    fn register(&self, buffer: Shared, access: MemoryAccess) -> Option<Registration> {
        let outcome = platform::heap::has_room().then(|| self.registrar.acquire(buffer, access))?;
        outcome
            .inspect_err(|error| log::debug!("{} bytes go as frames: {error}", buffer.len()))
            .ok()
    }
}

impl Rc {
    pub fn is_copying(&self, index: ConnId) -> bool {
        let copies = &self.conns[index.into()].copies;
        copies.are_under_way() || copies.keys != 0
    }

    /// The key is the adapter's own, below our own name for the registration.
    pub fn register(&mut self, index: ConnId, memory: Memory) -> Option<RemoteKey> {
        let (buffer, is_destination) = lend(memory);
        let access =
            if is_destination { MemoryAccess::RemoteWrite } else { MemoryAccess::RemoteRead };
        let _pinned = self.rdma.register(buffer, access)?;
        let (conn, rkey) = (&mut self.conns[index.into()], _pinned.rkey());
        conn.copies.keys += 1;
        let name = self.rdma.registered.insert(Registered {
            _pinned,
            conn: index,
            generation: conn.generation,
        });
        Some(RemoteKey {
            address: buffer.address() as u64,
            key: (name as u64) << 32 | u64::from(rkey),
        })
    }

    pub fn deregister(&mut self, key: RemoteKey) {
        if let Some(registered) = self.rdma.registered.try_remove((key.key >> 32) as usize)
            && let Some(conn) = self.conns.get_mut(registered.conn.into())
            && conn.generation == registered.generation
        {
            conn.copies.keys -= 1;
        }
    }

    /// Queues a copy, whose outcome goes to [`Protocol::copied`]. Call `progress_copies`
    /// afterwards.
    pub fn copy(&mut self, index: ConnId, local: Memory, at: RemoteKey, token: Token) {
        let (remote, (rest, is_read)) =
            (Remote { address: at.address, rkey: at.key as u32 }, lend(local));
        let transfer = Transfer { token, is_read, rest, remote, posted: 0, whole: true };
        self.conns[index.into()].copies.queue.push_back(transfer);
        self.watchful = true;
        *if is_read { &mut self.rdma.reads } else { &mut self.rdma.writes } += 1;
    }

    /// Posts the next chunks, and reports the copies that are over.
    pub fn progress_copies(&mut self, index: ConnId, protocol: &mut Protocol) {
        let conn = &mut self.conns[index.into()];
        loop {
            let copies = &mut conn.copies;
            while let Some(over) = copies.queue.pop_front_if(|t| t.rest.is_empty() && t.posted == 0)
            {
                protocol.copied(over.token, over.whole);
            }
            let next = copies.queue.iter_mut().find(|transfer| !transfer.rest.is_empty());
            let Some(transfer) = next.filter(|_| copies.chunks < CHUNKS) else { return };
            let (is_read, remote) = (transfer.is_read, transfer.remote);
            let chunk = transfer.rest.part(0, self.rdma.chunk);
            let access = if is_read { MemoryAccess::LocalWrite } else { MemoryAccess::LocalRead };
            let Some(_pinned) = self.rdma.register(chunk, access) else {
                if copies.chunks != 0 {
                    // Those under way may be what fills the locked-memory limit.
                    return;
                }
                (transfer.rest, transfer.whole) = (Shared::default(), false);
                continue;
            };
            transfer.rest = transfer.rest.part(chunk.len(), usize::MAX);
            transfer.remote.address = remote.address.wrapping_add(chunk.len() as u64);
            let fenced = is_read && transfer.rest.is_empty();
            transfer.posted += 1 + u32::from(fenced);
            copies.chunks += 1;
            self.outstanding += 1 + u32::from(fenced);
            let spans = [_pinned.span(0, chunk.len() as u32)];
            let work = conn.work(index, &spans, Held::Chunk { _pinned });
            // SAFETY: the buffer is lent to us until the copy is reported or the connection is
            // stopped.
            let outcome = unsafe {
                if is_read { conn.qp.read(remote, work) } else { conn.qp.write(remote, work) }
            };
            conn.broken |= outcome.is_err();
            if fenced {
                let work = conn.work(index, &[], Held::Fence);
                // SAFETY: it names no memory, and an empty write has no key or range to check.
                conn.broken |= unsafe { conn.qp.write(remote, work) }.is_err();
            }
        }
    }
}
