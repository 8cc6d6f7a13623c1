//! A transport in memory that takes every liberty that [`Transport`] allows.
//!
//! One seed decides every delay, refusal and limit, so a run on one thread can be repeated.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use zerocopy::{Immutable, IntoBytes};

use crate::{
    Access, Address, Again, Buffer, Copied, Fault, Identity, Limits, MAX_FRAME, MAX_HEAD, Notify,
    Path, Peer, Sent, Sink, Token, Transport, Window,
};

/// Seeded random numbers (SplitMix64), for the simulator and the tests that drive it.
#[derive(Clone, Debug)]
pub struct Dice(pub u64);

impl Dice {
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// From 0 to `most`, both included.
    pub fn up_to(&mut self, most: usize) -> usize {
        (self.word() % (most as u64 + 1)) as usize
    }

    pub fn percent(&mut self, chance: usize) -> bool {
        self.up_to(99) < chance
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.up_to(choices.len() - 1)]
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len.next_multiple_of(8)];
        bytes.chunks_exact_mut(8).for_each(|word| word.copy_from_slice(&self.word().to_le_bytes()));
        bytes.truncate(len);
        bytes
    }
}

/// How a [`Network`] behaves. Chances are in percent.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// The frames that may be on their way from one context to another.
    pub capacity: usize,
    /// The chance that an event is left for a later poll.
    pub delay: usize,
    /// The chance that a frame is refused although there is room.
    pub again: usize,
    /// The chance that a window or a copy is refused.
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
            long_from: 4096,
            eager: 4096,
            prefix: 2048,
            prefer_copy: false,
        }),
        local: true,
    };

    pub fn random(dice: &mut Dice) -> Self {
        Self {
            capacity: dice.pick(&[1, 3, 16, 256]),
            delay: dice.pick(&[0, 10, 60]),
            again: dice.pick(&[0, 5, 40]),
            refusal: dice.pick(&[0, 0, 20, 100]),
            limits: None,
            local: dice.percent(50),
        }
    }
}

/// The contexts that can reach each other.
#[derive(Clone)]
pub struct Network(Arc<Mutex<World>>);

struct World {
    dice: Dice,
    conditions: Conditions,
    nodes: BTreeMap<Identity, Node>,
    /// By key.
    windows: BTreeMap<u64, Exposed>,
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
    access: Access,
    local: Buffer,
    window: Window,
    offset: u64,
}

struct Exposed {
    owner: Identity,
    to: Identity,
    buffer: Buffer,
    access: Access,
}

impl Network {
    /// A network whose conditions also come from `seed`.
    pub fn new(seed: u64) -> Self {
        let mut dice = Dice(seed);
        Self::with(dice.word(), Conditions::random(&mut dice))
    }

    pub fn with(seed: u64, conditions: Conditions) -> Self {
        let (nodes, windows) = Default::default();
        let world = World { dice: Dice(seed), conditions, nodes, windows, stray_copies: 0 };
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
        let World { dice, nodes, windows, .. } = &mut *self.world();
        windows.retain(|_, window| window.owner != who);
        for Channel { frames, .. } in nodes.values_mut().filter_map(|n| n.channels.get_mut(&who)) {
            let vouched = frames.iter().rposition(|frame| matches!(frame.1, Notify::Arrived(_)));
            frames.truncate(dice.up_to(frames.len()).max(vouched.map_or(0, |last| last + 1)));
        }
        depart(nodes, who, Fault::Died);
    }

    /// The windows that have been exposed and not concealed.
    pub fn open_windows(&self) -> usize {
        self.world().windows.len()
    }

    /// Copies that missed a living peer's windows. On shared memory they would have gone through.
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

    fn link(&mut self, who: Identity) -> Peer {
        self.handle(who).unwrap_or_else(|| {
            let index = self.peers.iter().position(Option::is_none).unwrap_or(self.peers.len());
            self.peers.resize(self.peers.len().max(index + 1), None);
            self.peers[index] = Some(who);
            Peer(index as u32)
        })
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
        !self.dice.percent(self.conditions.delay)
    }

    /// Moves the bytes, or only some of them and returns false.
    fn transfer(&mut self, me: Identity, them: Identity, transfer: Transfer) -> bool {
        let Transfer { access, local, window, offset } = transfer;
        let open = self.windows.get(&window.key).filter(|open| {
            (open.owner, open.to, open.access) == (them, me, access)
                && open.buffer.address() as u64 == window.address
        });
        let remote = open.map(|open| open.buffer.part(offset as usize, local.len()));
        let Some(remote) = remote.filter(|remote| remote.len() == local.len()) else {
            self.stray_copies += usize::from(self.nodes[&them].gone.is_none());
            return false;
        };
        let refused = self.dice.percent(self.conditions.refusal);
        let len = if refused { self.dice.up_to(local.len()) } else { local.len() };
        let (from, to) = if access == Access::Read { (remote, local) } else { (local, remote) };
        to.fill(from.part(0, len).bytes());
        !refused
    }

    fn deliver_frames(&mut self, me: Identity, from: Identity, sink: &mut impl Sink) -> bool {
        let mut any = false;
        for _ in 0..BATCH {
            let prompt = self.is_prompt();
            let node = self.node(me);
            let channel = node.channels.entry(from).or_default();
            let Some((frame, notify)) = channel.frames.pop_front_if(|_| prompt) else { break };
            let introduced = std::mem::replace(&mut channel.introduced, true);
            let peer = node.link(from);
            if !introduced {
                sink.met(peer, from);
            }
            sink.frame(peer, &frame);
            if let Notify::Processed(token) = notify {
                self.node(from).news.push_back((me, News::Done(token)));
            }
            self.node(from).wake();
            any = true;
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
        for (from, news) in std::mem::take(&mut node.news) {
            match news {
                _ if from != them => node.news.push_back((from, news)),
                News::Done(token) if cause == Fault::Closed => sink.done(token),
                _ => {}
            }
        }
        let peer = node.link(them);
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
        Ok(world.node(self.who).link(them))
    }

    fn limits(&self, _peer: Peer) -> Limits {
        let World { dice, conditions, .. } = &mut *self.network.world();
        conditions.limits.unwrap_or_else(|| Limits {
            chunk: dice.pick(&[61, 257, 300, 1021, 1021, MAX_FRAME - MAX_HEAD]),
            long_chunk: dice.pick(&[700, 2500]),
            long_from: dice.pick(&[0, 5000]),
            eager: dice.pick(&[0, 333, 2049]),
            prefix: dice.pick(&[0, 1, 511, 3001]),
            prefer_copy: dice.percent(50),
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
        if gone.is_some() || world.dice.percent(conditions.again) {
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

    fn expose(&mut self, peer: Peer, buffer: Buffer, access: Access) -> Option<Window> {
        let mut world = self.network.world();
        let (to, refusal) = (world.peer_of(self.who, peer), world.conditions.refusal);
        (!world.dice.percent(refusal / 2)).then(|| {
            let key = world.dice.word();
            world.windows.insert(key, Exposed { owner: self.who, to, buffer, access });
            Window { address: buffer.address() as u64, key }
        })
    }

    fn conceal(&mut self, _peer: Peer, window: Window) {
        let mut world = self.network.world();
        let open = world.windows.remove(&window.key).is_some();
        assert!(open || world.nodes[&self.who].gone.is_some(), "a window is concealed once");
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
        let mut world = self.network.world();
        let (them, transfer) =
            (world.peer_of(self.who, peer), Transfer { access, local, window, offset });
        if !world.conditions.local && world.dice.percent(80) {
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
        if lost || frames || !node.news.is_empty() { Duration::ZERO } else { NAP }
    }

    fn close(&mut self, _deadline: Instant) {
        depart(&mut self.network.world().nodes, self.who, Fault::Closed);
    }

    fn counters(&self, _report: &mut dyn FnMut(&'static str, u64)) {}
}

const NAP: Duration = Duration::from_millis(10);

impl Drop for Sim {
    fn drop(&mut self) {
        self.close(Instant::now());
    }
}
