//! An endpoint that sends numbered frames and checks those that it gets.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use platform::Shared;
use settings::Settings;
use transport::contract::Open;
use transport::{
    Address, Again, Copied, Fault, Flow, Frames, Identity, MAX_FRAME, Memory, Notify, Path, Peer,
    Sink, Token, Transport,
};
use verbs_backend::Network;

/// Far longer than anything takes, even under emulation.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Heard {
    pub frames: BTreeMap<Peer, usize>,
    pub done: Vec<Token>,
    pub refused: Vec<Token>,
    pub lost: Vec<Fault>,
}

pub struct End {
    pub verbs: Network,
    pub address: Address,
    pub heard: Heard,
    pub sent: BTreeMap<Peer, usize>,
    pub paths: Vec<Path>,
}

/// Sizes on both sides of the limits for inline sends and of every MTU.
pub fn frame(number: usize) -> &'static [u8] {
    const SIZES: [usize; 16] =
        [1, 8, 156, 157, 188, 189, 944, 945, 1000, 4016, 4017, 4200, 64, MAX_FRAME, 32, 24];
    static NOISE: LazyLock<Vec<u8>> =
        LazyLock::new(|| (0..2 * MAX_FRAME).map(|at| (at * at / 7) as u8).collect());
    &NOISE[number % MAX_FRAME..][..SIZES[number % SIZES.len()]]
}

impl Sink for Heard {
    fn met(&mut self, peer: Peer, _: Identity) -> Result<(), Again> {
        self.frames.entry(peer).or_default();
        Ok(())
    }

    fn frames(&mut self, from: Peer, frames: &mut impl Frames) -> Flow {
        frames.lend(|bytes| {
            let number = self.frames.get_mut(&from).expect("a peer is introduced first");
            assert!(bytes == frame(*number), "frame {number} is wrong");
            *number += 1;
            Flow::Continue
        })
    }

    fn done(&mut self, token: Token) {
        self.done.push(token);
    }

    fn refused(&mut self, token: Token) {
        self.refused.push(token);
    }

    fn lost(&mut self, _: Peer, cause: Fault) {
        self.lost.push(cause);
    }
}

/// `changes` are like `TRANSPORTS=ud RC_SLOTS=4`. TCP is off unless they name it.
pub fn settings(changes: &str) -> Settings {
    let changes = changes.split_whitespace().filter_map(|change| change.split_once('='));
    let changes: BTreeMap<_, _> = [("TRANSPORTS", "ud,rc")].into_iter().chain(changes).collect();
    Settings::read(|variable| Some(changes.get(&variable[settings::PREFIX.len()..])?.to_string()))
        .unwrap()
}

/// Opens transports with these [`settings`], for the tests of the contract.
pub fn opener(changes: &str) -> impl Open<Network> {
    let settings = settings(changes);
    move |who| Network::open(who, &settings).unwrap()
}

pub fn leak(bytes: Vec<u8>) -> Shared {
    let bytes = bytes.leak();
    // SAFETY: nothing else refers to it, and the tests do not race on it.
    unsafe { Shared::new(bytes.as_mut_ptr(), bytes.len()) }
}

/// The first end reads `len` bytes from the second, and checks them. False if that was refused.
#[track_caller]
pub fn read([(a, to_b), (b, to_a)]: &mut [(End, Peer); 2], len: usize) -> bool {
    const TOKEN: Token = Token::MAX;
    static MEMORY: LazyLock<Mutex<[Shared; 2]>> = LazyLock::new(|| {
        Mutex::new(
            [251, 1].map(|period| leak((0..4 << 20).map(|at| (at % period) as u8).collect())),
        )
    });
    let memory = MEMORY.lock().unwrap();
    let [theirs, ours] = memory.map(|memory| memory.part(0, len));
    ours.destination().fill(&vec![0; len]);
    let Some(key) = b.verbs.register(*to_a, Memory::Source(theirs.source())) else { return false };
    let mut is_done = a.verbs.copy(*to_b, Memory::Destination(ours.destination()), key, 0, TOKEN)
        == Copied::Pending;
    if is_done {
        until(|| {
            assert_eq!((&a.poll().lost, &b.poll().lost), (&vec![], &vec![]));
            a.heard.done.contains(&TOKEN) || a.heard.refused.contains(&TOKEN)
        });
        is_done = a.heard.refused.pop().is_none();
        a.heard.done.retain(|&token| token != TOKEN);
    }
    b.verbs.deregister(*to_a, key);
    assert!(!is_done || ours.source().bytes() == theirs.source().bytes());
    is_done
}

/// Repeats `step` until it returns true.
#[track_caller]
pub fn until(mut step: impl FnMut() -> bool) {
    let start = Instant::now();
    while !step() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        // Soft-RoCE does its work on this very core.
        std::thread::yield_now();
    }
}

impl End {
    pub fn open(changes: &str) -> Self {
        crate::logged::take_errors();
        let who = Identity::fresh();
        let (verbs, mut address) =
            (Network::open(who, &settings(changes)).unwrap(), Address::new(who));
        verbs.describe(&mut address);
        Self { verbs, address, heard: Heard::default(), sent: BTreeMap::new(), paths: Vec::new() }
    }

    /// Two ends, each with its handle for the other.
    pub fn pair(changes: &str) -> [(Self, Peer); 2] {
        let (mut a, mut b) = (Self::open(changes), Self::open(changes));
        let (to_b, to_a) = (a.connect(&b.address), b.connect(&a.address));
        [(a, to_b), (b, to_a)]
    }

    /// As [`pair`](Self::pair), once both are on RC.
    pub fn promoted_pair(changes: &str) -> [(Self, Peer); 2] {
        let mut pair = Self::pair(changes);
        until(|| {
            pair.iter_mut().fold(true, |both, (end, peer)| {
                end.send_up_to(*peer, 32, |_| Notify::No);
                end.poll();
                both & (end.verbs.limits(*peer).copy == transport::CopyUse::Preferred
                    && end.received() == 32)
            })
        });
        pair
    }

    pub fn connect(&mut self, address: &Address) -> Peer {
        self.verbs.connect(address).unwrap()
    }

    pub fn poll(&mut self) -> &Heard {
        self.verbs.poll(&mut self.heard);
        &self.heard
    }

    pub fn received(&self) -> usize {
        self.heard.frames.values().sum()
    }

    /// Sends as much as there is room for. True once `total` frames have gone to the peer.
    pub fn send_up_to(&mut self, to: Peer, total: usize, notify: fn(Token) -> Notify) -> bool {
        let number = self.sent.entry(to).or_default();
        while *number < total {
            let (head, body) = frame(*number).split_at(1);
            let notify = notify(*number as Token);
            let Ok(sent) = self.verbs.send(to, head, body, notify) else { return false };
            assert_eq!(sent.pending, notify != Notify::No);
            self.paths.push(sent.path);
            *number += 1;
        }
        true
    }

    pub fn counter(&self, wanted: &str) -> u64 {
        let mut found = None;
        self.verbs.counters(&mut |name, value| found = found.or((name == wanted).then_some(value)));
        found.expect("it is counted")
    }

    pub fn close(&mut self) {
        let deadline = Instant::now() + PATIENCE;
        self.verbs.close(deadline);
        assert!(Instant::now() + PATIENCE / 2 < deadline, "the close waited for its deadline");
    }
}
