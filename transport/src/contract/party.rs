//! Driving a transport in a test, and recording what it reports.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::{
    Address, Again, Fault, Flow, Frames, Identity, MAX_HEAD, Notify, Peer, Sent, Sink, Token,
    Transport,
};

/// Opens transports that can reach each other.
pub trait Open<T>: FnMut(Identity) -> T {}
impl<T, F: FnMut(Identity) -> T> Open<T> for F {}

/// Long enough for an emulated adapter on a busy machine. Only a failing test waits for it.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);

/// All that a transport has reported.
#[derive(Default)]
pub struct Record {
    pub peers: BTreeMap<Peer, Identity>,
    pub frames: Vec<(Identity, Vec<u8>)>,
    pub done: Vec<Token>,
    pub refused: Vec<Token>,
    pub lost: Vec<(Peer, Fault)>,
    /// How many tokens were done when the last frame came.
    pub done_before_frame: usize,
    /// What to answer, if not [`Flow::Continue`].
    pub flow: Option<Box<dyn FnMut() -> Flow + Send>>,
}

impl Record {
    pub fn from(&self, who: Identity) -> Vec<&[u8]> {
        self.frames.iter().filter(|frame| frame.0 == who).map(|frame| &frame.1[..]).collect()
    }
}

impl Sink for Record {
    fn met(&mut self, peer: Peer, who: Identity) -> Result<(), Again> {
        if self.flow.as_mut().is_some_and(|flow| flow() == Flow::Decline) {
            return Err(Again);
        }
        let before = self.peers.insert(peer, who);
        assert!(before.is_none_or(|before| before == who), "a handle changed hands unannounced");
        Ok(())
    }

    fn frames(&mut self, from: Peer, frames: &mut impl Frames) -> Flow {
        frames.lend(|frame| {
            let who = *self.peers.get(&from).expect("`met` comes before a peer's first frame");
            let flow = self.flow.as_mut().map_or(Flow::Continue, |flow| flow());
            if flow != Flow::Decline {
                self.frames.push((who, frame.to_vec()));
                self.done_before_frame = self.done.len();
            }
            flow
        })
    }

    fn done(&mut self, token: Token) {
        self.done.push(token);
    }

    fn refused(&mut self, token: Token) {
        self.refused.push(token);
    }

    fn lost(&mut self, peer: Peer, cause: Fault) {
        self.peers.remove(&peer);
        self.lost.push((peer, cause));
    }
}

/// A transport, driven as the engine drives it.
pub struct Party<T> {
    pub transport: T,
    pub who: Identity,
    pub address: Address,
    pub record: Record,
    last_tick: Instant,
}

impl<T: Transport> Party<T> {
    pub fn open(open: &mut impl Open<T>) -> Self {
        let who = Identity::fresh();
        let (transport, mut address) = (open(who), Address::new(who));
        transport.describe(&mut address);
        Self { transport, who, address, record: Record::default(), last_tick: Instant::now() }
    }

    /// Two parties, and the first's handle for the second.
    pub fn pair(mut open: impl Open<T>) -> (Self, Self, Peer) {
        let (mut a, b) = (Self::open(&mut open), Self::open(&mut open));
        let peer = a.connect(&b.address);
        (a, b, peer)
    }

    pub fn connect(&mut self, address: &Address) -> Peer {
        self.transport.connect(address).expect("the peer is reachable")
    }

    pub fn poll(&mut self) {
        self.transport.poll(&mut self.record);
        if self.last_tick.elapsed() >= Duration::from_millis(100) {
            self.last_tick = Instant::now();
            self.transport.tick(self.last_tick);
        }
    }

    /// Sends a frame, polling both sides for as long as there is no room.
    pub fn send(&mut self, receiver: &mut Self, frame: &[u8], notify: Notify) -> Sent {
        let to = self.connect(&receiver.address);
        let (head, body) = frame.split_at(frame.len() % (MAX_HEAD + 1));
        eventually("room for a frame", || {
            self.transport.send(to, head, body, notify).ok().or_else(|| {
                self.poll();
                receiver.poll();
                None
            })
        })
    }

    /// Polls both sides until `receiver` has had `count` frames in all.
    pub fn deliver(&mut self, receiver: &mut Self, count: usize) {
        until("the frames to arrive", || {
            self.poll();
            receiver.poll();
            receiver.record.frames.len() >= count
        });
    }

    pub fn counter(&self, name: &str) -> u64 {
        let mut found = None;
        self.transport.counters(&mut |key, value| found = found.or((key == name).then_some(value)));
        found.expect("the transport has that counter")
    }
}

/// Repeats `attempt` until it gives something.
#[track_caller]
pub fn eventually<R>(what: &str, mut attempt: impl FnMut() -> Option<R>) -> R {
    let start = Instant::now();
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}
