//! Zero-copy transfers on an RC link.
//!
//! A copy moves in chunks, and each is registered while those before it are on the wire. A link's
//! work completes in order, so a finished chunk always belongs to the oldest copy.
//!
//! Under loss, Soft-RoCE can give up a read half done, report it as a success, and only then fail
//! the queue pair (`check_ack` in Linux's `rxe_comp.c`). So an empty write follows each read as its
//! witness, and the read counts only if that succeeds too.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use slab::Slab;
use transport::{Access, Buffer, Token, Window};
use verbs_device::{MemoryAccess, Registrar, Registration, Remote};

use super::rc::{Held, Rc};
use crate::protocol::{LinkId, Protocol};

const CHUNK: u32 = 512 << 10;
/// The most chunks under way on one link.
const CHUNKS: u32 = 4;
/// The room that its send queue keeps for them and for witnesses, one of which outlives its chunk.
pub const COPY_WORK: u32 = 2 * CHUNKS + 1;
/// A link that finishes no chunk in this time is fighting loss, which UD does better.
const PATIENCE: Duration = Duration::from_secs(1);

struct Transfer {
    token: Token,
    access: Access,
    /// What has not been posted, and where it is at the peer.
    rest: Buffer,
    remote: Remote,
    /// Its chunks and its witness that are under way.
    posted: u32,
    /// All of it could be registered.
    whole: bool,
}

/// One link's transfers.
#[derive(Default)]
pub struct Copies {
    queue: VecDeque<Transfer>,
    chunks: u32,
    /// Windows that are open to the peer.
    windows: u32,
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

    pub fn abandon(&mut self) -> Vec<Token> {
        self.queue.drain(..).map(|transfer| transfer.token).collect()
    }
}

struct Exposed {
    _pinned: Registration,
    link: LinkId,
    life: u16,
}

pub struct Rdma {
    exposed: Slab<Exposed>,
    pub registrar: Registrar,
    chunk: usize,
    /// Copies that were started.
    pub reads: u64,
    pub writes: u64,
}

impl Rdma {
    pub fn new(registrar: Registrar, longest_message: u32) -> Self {
        let chunk = CHUNK.min(longest_message) as usize;
        Self { exposed: Slab::new(), registrar, chunk, reads: 0, writes: 0 }
    }

    fn register(&self, buffer: Buffer, access: MemoryAccess) -> Option<Registration> {
        let outcome = self.registrar.acquire(buffer, access);
        outcome
            .inspect_err(|error| log::debug!("{} bytes go as frames: {error}", buffer.len()))
            .ok()
    }
}

impl Rc {
    pub fn is_copying(&self, index: LinkId) -> bool {
        let copies = &self.links[index.into()].copies;
        copies.are_under_way() || copies.windows != 0
    }

    /// The window's key is the remote key, below our own name for the registration.
    pub fn expose(&mut self, index: LinkId, buffer: Buffer, access: Access) -> Option<Window> {
        let _pinned = match access {
            Access::Read => self.rdma.register(buffer, MemoryAccess::RemoteRead),
            Access::Write => self.rdma.register(buffer, MemoryAccess::RemoteWrite),
        }?;
        let (link, rkey) = (&mut self.links[index.into()], _pinned.rkey());
        link.copies.windows += 1;
        let name = self.rdma.exposed.insert(Exposed { _pinned, link: index, life: link.life });
        Some(Window {
            address: buffer.address() as u64,
            key: (name as u64) << 32 | u64::from(rkey),
        })
    }

    pub fn conceal(&mut self, window: Window) {
        if let Some(exposed) = self.rdma.exposed.try_remove((window.key >> 32) as usize)
            && let Some(link) = self.links.get_mut(exposed.link.into())
            && link.life == exposed.life
        {
            link.copies.windows -= 1;
        }
    }

    /// Queues a copy, whose outcome goes to [`Protocol::copied`]. Pump afterwards.
    pub fn copy(&mut self, index: LinkId, access: Access, local: Buffer, at: Window, token: Token) {
        let remote = Remote { address: at.address, rkey: at.key as u32 };
        let transfer = Transfer { token, access, rest: local, remote, posted: 0, whole: true };
        self.links[index.into()].copies.queue.push_back(transfer);
        self.watchful = true;
        match access {
            Access::Read => self.rdma.reads += 1,
            Access::Write => self.rdma.writes += 1,
        }
    }

    /// Posts the next chunks, and reports the copies that are over.
    pub fn pump(&mut self, index: LinkId, protocol: &mut Protocol) {
        let link = &mut self.links[index.into()];
        loop {
            let copies = &mut link.copies;
            while let Some(over) = copies.queue.pop_front_if(|t| t.rest.is_empty() && t.posted == 0)
            {
                protocol.copied(over.token, over.whole);
            }
            let next = copies.queue.iter_mut().find(|transfer| !transfer.rest.is_empty());
            let Some(transfer) = next.filter(|_| copies.chunks < CHUNKS) else { return };
            let (access, remote) = (transfer.access, transfer.remote);
            let chunk = transfer.rest.part(0, self.rdma.chunk);
            let pinned = match access {
                Access::Read => self.rdma.register(chunk, MemoryAccess::LocalWrite),
                Access::Write => self.rdma.register(chunk, MemoryAccess::LocalRead),
            };
            let Some(_pinned) = pinned else {
                if copies.chunks != 0 {
                    // Those under way may be what fills the locked-memory limit.
                    return;
                }
                (transfer.rest, transfer.whole) = (Buffer::EMPTY, false);
                continue;
            };
            transfer.rest = transfer.rest.part(chunk.len(), usize::MAX);
            transfer.remote.address = remote.address.wrapping_add(chunk.len() as u64);
            let witnessed = access == Access::Read && transfer.rest.is_empty();
            transfer.posted += 1 + u32::from(witnessed);
            copies.chunks += 1;
            self.outstanding += 1 + u32::from(witnessed);
            let spans = [_pinned.span(0, chunk.len() as u32)];
            let work = link.work(index, &spans, Held::Chunk { _pinned });
            // SAFETY: the buffer is lent to us until the copy is reported or the link is stopped.
            let outcome = unsafe {
                match access {
                    Access::Read => link.qp.read(remote, work),
                    Access::Write => link.qp.write(remote, work),
                }
            };
            link.broken |= outcome.is_err();
            if witnessed {
                let work = link.work(index, &[], Held::Witness);
                // SAFETY: it names no memory, and an empty write has no key or range to check.
                link.broken |= unsafe { link.qp.write(remote, work) }.is_err();
            }
        }
    }
}
