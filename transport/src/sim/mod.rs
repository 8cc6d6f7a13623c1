//! A transport in memory that takes every liberty that [`Transport`] allows.
//!
//! One seed decides every delay, refusal and limit, so a run on one thread can be repeated.

mod random;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use platform::Shared;
use zerocopy::{Immutable, IntoBytes};

pub use random::Random;

use crate::{
    Address, Again, Copied, CopyUse, Fault, Flow, Identity, Limits, MAX_FRAME, MAX_HEAD, Memory,
    Notify, Path, Peer, RemoteKey, Sent, Sink, Token, Transport,
};

/// How a [`Network`] behaves. Chances are in percent.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// The frames that may be on their way from one context to another.
    pub capacity: usize,
    /// The chance that an event is left for a later poll.
    pub delay: usize,
    /// The chance that a frame is refused although there is room.
    pub again: usize,
    /// The chance that a registration or a copy is refused.
    pub refusal: usize,
    /// The limits, or `None` for small, odd ones that keep changing.
    pub limits: Option<Limits>,
    /// Acts as shared memory: [`Path::Shm`], and no copy is left pending.
    pub local: bool,
}

impl Conditions {
    /// Every frame arrives at the next poll.
    pub const CALM: Self = Self {
        capacity: usize::MAX,
        delay: 0,
        again: 0,
        refusal: 0,
        limits: Some(Limits {
            chunk: 1024,
            long_chunk: 2048,
            eager: 4096,
            prefix: 2048,
            copy: CopyUse::Fallback,
        }),
        local: true,
    };

    pub fn random(random: &mut Random) -> Self {
        Self {
            capacity: random.pick(&[1, 3, 16, 256]),
            delay: random.pick(&[0, 10, 60]),
            again: random.pick(&[0, 5, 40]),
            refusal: random.pick(&[0, 0, 20, 100]),
            limits: None,
            local: random.percent(50),
        }
    }
}

/// The contexts that can reach each other.
#[derive(Clone)]
pub struct Network(Arc<Mutex<World>>);

struct World {
    random: Random,
    conditions: Conditions,
    nodes: BTreeMap<Identity, Node>,
    /// By key.
    registered: BTreeMap<u64, Registration>,
    stray_copies: usize,
}

#[derive(Default)]
struct Node {
    gone: Option<Fault>,
    /// By handle. The lowest free one is reused at once.
    peers: Vec<Option<Identity>>,
    /// By sender.
    channels: BTreeMap<Identity, Channel>,
    news: VecDeque<(Identity, News)>,
    waker: Option<Waker>,
}

#[derive(Default)]
struct Channel {
    frames: VecDeque<(Vec<u8>, Notify)>,
    introduced: bool,
}

enum News {
    Done(Token),
    Copy(Transfer, Token),
}

#[derive(Clone, Copy)]
struct Transfer {
    local: Pinned,
    key: RemoteKey,
    offset: u64,
}

struct Registration {
    owner: Identity,
    to: Identity,
    memory: Pinned,
}

/// Memory that is used after the call that lent it, as an adapter would use it.
#[derive(Clone, Copy)]
struct Pinned {
    bytes: Shared,
    is_source: bool,
}

impl From<Memory<'_>> for Pinned {
    fn from(memory: Memory) -> Self {
        let (range, is_source) = (memory.range(), matches!(memory, Memory::Source(_)));
        // SAFETY: it stays valid until its operation has ended, and a source is only read.
        let bytes =
            unsafe { Shared::new(std::ptr::with_exposed_provenance(range.start), range.len()) };
        Self { bytes, is_source }
    }
}

impl Network {
    /// A network whose conditions also come from `seed`.
    pub fn new(seed: u64) -> Self {
        let mut random = Random::new(seed);
        Self::with(random.word(), Conditions::random(&mut random))
    }

    pub fn with(seed: u64, conditions: Conditions) -> Self {
        let (nodes, registered) = Default::default();
        let world =
            World { random: Random::new(seed), conditions, nodes, registered, stray_copies: 0 };
        Self(Arc::new(Mutex::new(world)))
    }

    pub fn set(&self, conditions: Conditions) {
        self.world().conditions = conditions;
    }

    pub fn open(&self, who: Identity) -> Sim {
        self.world().nodes.insert(who, Node::default());
        Sim { network: self.clone(), who }
    }

    /// Ends `who` as a killed process ends: frames that nobody vouched for may be lost.
    pub fn kill(&self, who: Identity) {
        let World { random, nodes, registered, .. } = &mut *self.world();
        registered.retain(|_, memory| memory.owner != who);
        for Channel { frames, .. } in nodes.values_mut().filter_map(|n| n.channels.get_mut(&who)) {
            let vouched = frames.iter().rposition(|frame| matches!(frame.1, Notify::Arrived(_)));
            frames.truncate(random.up_to(frames.len()).max(vouched.map_or(0, |last| last + 1)));
        }
        depart(nodes, who, Fault::Died);
    }

    /// How many buffers are registered.
    pub fn registrations(&self) -> usize {
        self.world().registered.len()
    }

    /// Copies that missed a living peer's registrations. On shared memory they would have gone
    /// through.
    pub fn stray_copies(&self) -> usize {
        self.world().stray_copies
    }

    fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn depart(nodes: &mut BTreeMap<Identity, Node>, who: Identity, cause: Fault) {
    nodes.entry(who).or_default().gone.get_or_insert(cause);
    nodes.values_mut().for_each(Node::wake);
}

impl Node {
    fn handle(&self, who: Identity) -> Option<Peer> {
        self.peers.iter().position(|&peer| peer == Some(who)).map(|index| Peer(index as u32))
    }

    fn introduce(&mut self, who: Identity) -> Peer {
        self.handle(who).unwrap_or_else(|| {
            let index = self.peers.iter().position(Option::is_none).unwrap_or(self.peers.len());
            self.peers.resize(self.peers.len().max(index + 1), None);
            self.peers[index] = Some(who);
            Peer(index as u32)
        })
    }

    /// Reports the frames to `who` that have arrived or been processed. True if there were any.
    fn report_done(&mut self, who: Identity, sink: &mut impl Sink) -> bool {
        let before = self.news.len();
        self.news.retain(|news| match *news {
            (from, News::Done(token)) if from == who => {
                sink.done(token);
                false
            }
            _ => true,
        });
        self.news.len() != before
    }

    fn wake(&mut self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

impl World {
    fn node(&mut self, who: Identity) -> &mut Node {
        self.nodes.get_mut(&who).expect("the context was opened on this network")
    }

    fn peer_of(&self, me: Identity, peer: Peer) -> Identity {
        self.nodes[&me].peers[peer.index()].expect("a handle is not used after its peer is lost")
    }

    fn is_prompt(&mut self) -> bool {
        !self.random.percent(self.conditions.delay)
    }

    /// Moves the bytes, or only some of them and returns false.
    fn transfer(&mut self, me: Identity, them: Identity, transfer: Transfer) -> bool {
        let Transfer { local: Pinned { bytes: local, is_source }, key, offset } = transfer;
        let open = self.registered.get(&key.key).filter(|open| {
            (open.owner, open.to, open.memory.is_source) == (them, me, !is_source)
                && open.memory.bytes.address() as u64 == key.address
        });
        let remote = open.map(|open| open.memory.bytes.part(offset as usize, local.len()));
        let Some(remote) = remote.filter(|remote| remote.len() == local.len()) else {
            self.stray_copies += usize::from(self.nodes[&them].gone.is_none());
            return false;
        };
        let refused = self.random.percent(self.conditions.refusal);
        let len = if refused { self.random.up_to(local.len()) } else { local.len() };
        let (from, to) = if is_source { (local, remote) } else { (remote, local) };
        to.destination().fill(from.part(0, len).source().bytes());
        !refused
    }

    fn deliver_frames(&mut self, me: Identity, from: Identity, sink: &mut impl Sink) -> bool {
        let (mut any, mut room) = (false, BATCH);
        while room > 0 {
            let (prompt, most) = (self.is_prompt(), if self.is_prompt() { room } else { 1 });
            let node = self.node(me);
            if !prompt || node.channels.entry(from).or_default().frames.is_empty() {
                break;
            }
            // The frame may be the answer to one whose processing has not been reported yet.
            any |= node.report_done(from, sink);
            let peer = node.introduce(from);
            let channel = node.channels.entry(from).or_default();
            channel.introduced = channel.introduced || sink.met(peer, from).is_ok();
            let offered: Vec<_> = channel.frames.iter().take(most).map(|it| &it.0[..]).collect();
            let mut left = &offered[..];
            let flow =
                if channel.introduced { sink.frames(peer, &mut left) } else { Flow::Decline };
            let taken = offered.len() - left.len();
            room -= taken;
            for (_, notify) in channel.frames.drain(..taken).collect::<Vec<_>>() {
                if let Notify::Processed(token) = notify {
                    self.node(from).news.push_back((me, News::Done(token)));
                }
                self.node(from).wake();
                any = true;
            }
            if flow == Flow::Decline || flow == Flow::Stop && self.is_prompt() {
                break;
            }
        }
        any
    }

    fn deliver_news(&mut self, me: Identity, sink: &mut impl Sink) -> bool {
        let mut any = false;
        while self.is_prompt()
            && let Some((them, news)) = self.node(me).news.pop_front()
        {
            match news {
                News::Copy(transfer, token) if !self.transfer(me, them, transfer) => {
                    sink.refused(token);
                }
                News::Done(token) | News::Copy(_, token) => sink.done(token),
            }
            any = true;
        }
        any
    }

    /// A peer of `me` that has gone and has nothing more to say.
    fn silent_peer(&self, me: Identity) -> Option<(Identity, Fault)> {
        let node = &self.nodes[&me];
        let drained = |who| node.channels.get(who).is_none_or(|channel| channel.frames.is_empty());
        let mut silent = node.peers.iter().flatten().filter(|who| drained(who));
        silent.find_map(|who| Some((*who, self.nodes[who].gone?)))
    }

    fn deliver_loss(&mut self, me: Identity, sink: &mut impl Sink) -> bool {
        let Some((them, cause)) = self.silent_peer(me).filter(|_| self.is_prompt()) else {
            return false;
        };
        let node = self.node(me);
        if cause == Fault::Closed {
            node.report_done(them, sink);
        }
        node.news.retain(|(from, _)| *from != them);
        let peer = node.introduce(them);
        node.peers[peer.index()] = None;
        node.channels.remove(&them);
        sink.lost(peer, cause);
        true
    }
}

/// The most frames from one peer in one poll.
const BATCH: usize = 8;

/// One context's place on a [`Network`].
pub struct Sim {
    network: Network,
    who: Identity,
}

impl Transport for Sim {
    fn describe(&self, _address: &mut Address) {}

    fn connect(&mut self, address: &Address) -> Result<Peer, Fault> {
        let (mut world, them) = (self.network.world(), address.identity());
        world.nodes.get(&them).ok_or(Fault::Unreachable)?;
        Ok(world.node(self.who).introduce(them))
    }

    fn limits(&self, _peer: Peer) -> Limits {
        let World { random, conditions, .. } = &mut *self.network.world();
        let slow = if conditions.local { CopyUse::Fallback } else { CopyUse::Never };
        let fixed = conditions.limits.map(|limits| match limits.copy {
            CopyUse::Fallback => Limits { copy: slow, ..limits },
            _ => limits,
        });
        fixed.unwrap_or_else(|| Limits {
            chunk: random.pick(&[61, 257, 300, 1021, 1021, MAX_FRAME - MAX_HEAD]),
            long_chunk: random.pick(&[700, 2500]),
            eager: random.pick(&[0, 333, 2049]),
            prefix: random.pick(&[0, 1, 511, 3001]),
            copy: random.pick(&[CopyUse::Preferred, slow]),
        })
    }

    fn send<H: IntoBytes + Immutable + ?Sized>(
        &mut self,
        to: Peer,
        head: &H,
        body: &[u8],
        notify: Notify,
    ) -> Result<Sent, Again> {
        let frame = [head.as_bytes(), body].concat();
        assert!((1..=MAX_FRAME).contains(&frame.len()), "a frame of {} bytes", frame.len());
        let mut world = self.network.world();
        let (them, conditions) = (world.peer_of(self.who, to), world.conditions);
        let gone = world.nodes[&self.who].gone.or(world.nodes[&them].gone);
        if gone.is_some() || world.random.percent(conditions.again) {
            return Err(Again);
        }
        let receiver = world.node(them);
        let frames = &mut receiver.channels.entry(self.who).or_default().frames;
        if frames.len() >= conditions.capacity {
            return Err(Again);
        }
        frames.push_back((frame, notify));
        receiver.wake();
        let pending = match notify {
            Notify::Arrived(token) if !conditions.local => {
                world.node(self.who).news.push_back((them, News::Done(token)));
                true
            }
            _ => matches!(notify, Notify::Processed(_)),
        };
        Ok(Sent { path: if conditions.local { Path::Shm } else { Path::Ud }, pending })
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let (mut world, me) = (self.network.world(), self.who);
        if world.nodes[&me].gone.is_some() {
            return false;
        }
        let senders: Vec<_> = world.nodes[&me].channels.keys().copied().collect();
        let mut any = false;
        for from in senders {
            any |= world.deliver_frames(me, from, sink);
        }
        any | world.deliver_news(me, sink) | world.deliver_loss(me, sink)
    }

    fn tick(&mut self, _now: Instant) {}

    fn watch(&mut self, peer: Peer) {
        self.network.world().peer_of(self.who, peer);
    }

    fn register(&mut self, peer: Peer, memory: Memory) -> Option<RemoteKey> {
        let mut world = self.network.world();
        let (to, refusal) = (world.peer_of(self.who, peer), world.conditions.refusal);
        (!world.random.percent(refusal / 2)).then(|| {
            let (address, key) = (memory.range().start as u64, world.random.word());
            world
                .registered
                .insert(key, Registration { owner: self.who, to, memory: memory.into() });
            RemoteKey { address, key, more: [0; 2] }
        })
    }

    fn deregister(&mut self, _peer: Peer, key: RemoteKey) {
        let mut world = self.network.world();
        let open = world.registered.remove(&key.key).is_some();
        assert!(open || world.nodes[&self.who].gone.is_some(), "a key is deregistered once");
    }

    fn copy(
        &mut self,
        peer: Peer,
        local: Memory,
        key: RemoteKey,
        offset: u64,
        token: Token,
    ) -> Copied {
        let mut world = self.network.world();
        let them = world.peer_of(self.who, peer);
        let transfer = Transfer { local: local.into(), key, offset };
        if !world.conditions.local && world.random.percent(80) {
            world.node(self.who).news.push_back((them, News::Copy(transfer, token)));
            return Copied::Pending;
        }
        if world.transfer(self.who, them, transfer) { Copied::Done } else { Copied::Refused }
    }

    fn arm(&mut self, waker: &Waker) -> Duration {
        let mut world = self.network.world();
        let lost = world.silent_peer(self.who).is_some();
        let node = world.node(self.who);
        node.waker = Some(waker.clone());
        let frames = node.channels.values().any(|channel| !channel.frames.is_empty());
        // A frame that was refused for no reason is not announced when it could go.
        if lost || frames || !node.news.is_empty() { Duration::ZERO } else { LONGEST_SLEEP }
    }

    fn close(&mut self, _deadline: Instant) {
        depart(&mut self.network.world().nodes, self.who, Fault::Closed);
    }

    fn counters(&self, _report: &mut dyn FnMut(&'static str, u64)) {}
}

const LONGEST_SLEEP: Duration = Duration::from_millis(10);

impl Drop for Sim {
    fn drop(&mut self) {
        self.close(Instant::now());
    }
}
