//! What the engine keeps for each peer that it has heard from or sent to.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use transport::{Identity, Peer};

use crate::arrival::Arriving;
use crate::room::Container;
use crate::table::Id;
use crate::{Error, Flags};

/// The RMA and atomic requests that may await an answer from one peer. It bounds what the target
/// has to keep for an initiator that does not poll.
const MAX_ACCESSES: u32 = 1024;

#[derive(Default)]
pub(crate) struct Link {
    pub who: Identity,
    /// Counts the peers that have had this handle.
    pub generation: u32,
    /// Requests in `Queues::requests`, plus started ones that nothing may overtake.
    pub held: u32,
    /// Requests that have started and not finished, for which a fence waits.
    pub open: u32,
    /// Those of them that nothing may overtake.
    pub barriers: u32,
    /// Those of them that are RMA or atomics.
    pub accesses: u32,
    /// Receipts and incoming transfers. Together with the counts above, they say whether losing
    /// the peer has to search the tables.
    pub passive: u32,
    /// The peer has asked us to keep data until it is matched.
    pub throttled: bool,
    /// We have asked the same of the peer.
    pub throttling: bool,
    /// The application has sent to it.
    pub is_addressed: bool,
    /// The peer has been told our socket name.
    pub aliased: bool,
    /// It is in `Links::ready`.
    ready: bool,
    /// Where the peer's `More` frames go.
    pub arriving: Arriving,
    /// Made when first needed: most peers never have anything waiting.
    pub queues: Option<Box<Queues>>,
}

/// What waits to be sent to one peer. Only `requests` has an order that applications can see.
#[derive(Default)]
pub(crate) struct Queues {
    /// Short answers, which must not wait behind bulk data.
    pub answers: VecDeque<Answer>,
    pub requests: VecDeque<Id>,
    /// Bulk data that the peer has asked for.
    pub streams: VecDeque<Stream>,
}

/// Up to this much of a reply is held without allocating.
pub(crate) type Captured = SmallVec<[u8; 32]>;

pub(crate) enum Answer {
    /// Get the rest of an incoming transfer, by asking or by copying.
    Fetch(Id),
    /// Tell the sender that this receive is over, and only then complete it. Our application may
    /// never poll again once it has the completion.
    Release(Id),
    Done {
        id: Id,
        status: u8,
    },
    Reply {
        id: Id,
        bytes: Captured,
    },
    Throttle(bool),
    Located(u16),
}

#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Outgoing(Id),
    Read(Id),
}

impl Link {
    /// Whether a request may start now, given that none is queued before it.
    #[inline(always)]
    pub fn admits(&self, flags: Flags) -> bool {
        self.barriers == 0 && self.allows(flags)
    }

    /// Whether a new request may start now.
    #[inline(always)]
    pub fn is_clear(&self, flags: Flags) -> bool {
        self.held == 0 && self.allows(flags)
    }

    #[inline(always)]
    fn allows(&self, flags: Flags) -> bool {
        !flags.intersects(Flags::FENCE | Flags::ACCESS)
            || if flags.contains(Flags::FENCE) {
                self.open == 0
            } else {
                self.accesses < MAX_ACCESSES
            }
    }
}

#[derive(Default)]
pub(crate) struct Links {
    all: Vec<Link>,
    by_identity: FxHashMap<Identity, Peer>,
    /// The peers that `pump` has to visit.
    ready: Vec<Peer>,
}

impl Links {
    pub fn introduce(&mut self, peer: Peer, who: Identity) {
        if self.all.len() <= peer.index() {
            self.all.resize_with(peer.index() + 1, Link::default);
        }
        self[peer].who = who;
        self.by_identity.insert(who, peer);
    }

    pub fn find(&self, who: Identity) -> Option<Peer> {
        self.by_identity.get(&who).copied()
    }

    #[inline(always)]
    pub fn get(&self, peer: Peer) -> Option<&Link> {
        self.all.get(peer.index())
    }

    /// Frees the handle for another peer, and returns what was kept for this one.
    pub fn retire(&mut self, peer: Peer) -> Option<Link> {
        let link = self.all.get_mut(peer.index())?;
        self.by_identity.remove(&link.who);
        let (generation, ready) = (link.generation.wrapping_add(1), link.ready);
        Some(std::mem::replace(link, Link { generation, ready, ..Link::default() }))
    }

    /// The peer's queues, which the next `pump` will look at.
    #[inline]
    pub fn queues(&mut self, peer: Peer) -> &mut Queues {
        let link = &mut self.all[peer.index()];
        if !std::mem::replace(&mut link.ready, true) {
            self.ready.push(peer);
        }
        link.queues.get_or_insert_default()
    }

    #[inline]
    pub fn answer(&mut self, peer: Peer, answer: Answer) {
        enqueue(&mut self.queues(peer).answers, answer);
    }

    pub fn request(&mut self, peer: Peer, id: Id) {
        enqueue(&mut self.queues(peer).requests, id);
    }

    pub fn stream(&mut self, peer: Peer, stream: Stream) {
        enqueue(&mut self.queues(peer).streams, stream);
    }

    pub fn fit_a_poll(&mut self) -> Result<(), Error> {
        for queues in self.all.iter_mut().filter_map(|link| link.queues.as_mut()) {
            queues.answers.fit_a_poll()?;
            queues.requests.fit_a_poll()?;
            queues.streams.fit_a_poll()?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn any_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn ready(&self, position: usize) -> Option<Peer> {
        self.ready.get(position).copied()
    }

    /// Drops the peers that have nothing left to send from the ready list.
    pub fn retain_ready(&mut self) {
        self.ready.retain(|peer| {
            let link = &mut self.all[peer.index()];
            link.ready = link.queues.as_ref().is_some_and(|queues| {
                !(queues.answers.is_empty()
                    && queues.requests.is_empty()
                    && queues.streams.is_empty())
            });
            link.ready
        });
    }
}

#[inline(always)]
fn enqueue<T>(queue: &mut VecDeque<T>, entry: T) {
    queue.push_back(entry);
    queue.grow_early();
}

impl Index<Peer> for Links {
    type Output = Link;

    #[inline(always)]
    fn index(&self, peer: Peer) -> &Link {
        &self.all[peer.index()]
    }
}

impl IndexMut<Peer> for Links {
    #[inline(always)]
    fn index_mut(&mut self, peer: Peer) -> &mut Link {
        &mut self.all[peer.index()]
    }
}
