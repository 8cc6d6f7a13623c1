//! An application that sends numbered frames, and checks every byte and event that it is given.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use transport::{Again, Fault, Flow, Frames, Identity, MAX_FRAME, Notify, Peer, Sink, Token};
use verbs_backend::protocol::Protocol;

use crate::wire::SimWire;
use crate::world::{Rng, place};

/// A frame starts with its number, its sender and its length.
const HEAD: usize = 12;

#[derive(Clone, Copy)]
pub struct Stream {
    pub frames: u32,
    /// With `None`, sizes and requests for news vary from frame to frame.
    pub size: Option<usize>,
    pub notify: fn(Token) -> Notify,
}

impl Stream {
    pub fn mixed(frames: u32) -> Self {
        let notify = |token| match token % 7 {
            0 => Notify::Arrived(token),
            1 => Notify::Processed(token),
            _ => Notify::No,
        };
        Self { frames, size: None, notify }
    }

    pub fn of(frames: u32, size: usize) -> Self {
        Self { frames, size: Some(size), notify: |_| Notify::No }
    }
}

#[derive(Default)]
pub struct App {
    pub plans: VecDeque<(Peer, Stream)>,
    pub places: BTreeMap<Peer, usize>,
    pub sent: BTreeMap<usize, u32>,
    pub lost: Vec<(usize, Fault)>,
    pub awaited: BTreeMap<Token, (Peer, Option<u32>)>,
    /// Frames that were said to have been processed, for the world to check.
    pub processed: Vec<(usize, u32)>,
    /// How many tokens were awaited when the latest frame came.
    pub awaited_at_frame: usize,
    /// The next number from each place.
    received: BTreeMap<usize, u32>,
    /// Places whose session has ended, so that frames may be missing before the next one.
    pub interrupted: BTreeSet<usize>,
    met: BTreeSet<Peer>,
    tokens: Token,
}

fn body(number: u32, len: usize) -> &'static [u8] {
    static NOISE: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| {
        let mut rng = Rng(0);
        (0..2 * MAX_FRAME).map(|_| rng.below(256) as u8).collect()
    });
    &NOISE[number as usize * 31 % MAX_FRAME..][..len - HEAD]
}

impl App {
    pub fn count(&self, from: usize) -> u32 {
        self.received.get(&from).copied().unwrap_or(0)
    }

    /// Offers the next few frames of each stream. True if any was taken.
    pub fn send(&mut self, me: usize, protocol: &mut Protocol, wire: &mut SimWire) -> bool {
        let before = self.tokens;
        self.plans.retain_mut(|(peer, stream)| {
            let next = self.sent.entry(self.places[peer]).or_default();
            for _ in 0..stream.frames.min(8) {
                let mut rng = Rng(u64::from(*next) << 20 | me as u64);
                let most = [64, 64, 5000, MAX_FRAME][rng.below(4) as usize];
                let varied = most.min(HEAD + rng.below(most as u64 * 9 / 8) as usize);
                let len = stream.size.unwrap_or(varied);
                let head = [*next, me as u32, len as u32].map(u32::to_le_bytes);
                let notify = (stream.notify)(self.tokens);
                let (head, body): ([u8; HEAD], _) = (zerocopy::transmute!(head), body(*next, len));
                let went =
                    notify == Notify::No && protocol.send_tiny(*peer, &head, body, wire).is_some();
                if !went && protocol.send(*peer, &head, body, notify, wire).is_err() {
                    break;
                }
                match notify {
                    Notify::No => None,
                    Notify::Arrived(token) => self.awaited.insert(token, (*peer, None)),
                    Notify::Processed(token) => self.awaited.insert(token, (*peer, Some(*next))),
                };
                (*next, self.tokens, stream.frames) =
                    (*next + 1, self.tokens + 1, stream.frames - 1);
            }
            stream.frames != 0
        });
        self.tokens != before
    }
}

impl Sink for App {
    fn met(&mut self, peer: Peer, who: Identity) -> Result<(), Again> {
        assert!(self.places.insert(peer, place(who)).is_none_or(|known| known == place(who)));
        self.met.insert(peer);
        Ok(())
    }

    fn frames(&mut self, from: Peer, frames: &mut impl Frames) -> Flow {
        frames.lend(|frame| {
            assert!(self.met.contains(&from), "a peer is introduced before its frames");
            let from = self.places[&from];
            let word = |at: usize| u32::from_le_bytes(frame[4 * at..][..4].try_into().unwrap());
            let (number, next) = (word(0), self.received.entry(from).or_default());
            assert_eq!((word(1) as usize, word(2) as usize), (from, frame.len()));
            assert!(frame[HEAD..] == *body(number, frame.len()), "frame {number} is damaged");
            let may_skip = self.interrupted.remove(&from);
            assert!(number == *next || (may_skip && number > *next), "got {number}, wanted {next}");
            *next = number + 1;
            self.awaited_at_frame = self.awaited.len();
            Flow::Continue
        })
    }

    fn done(&mut self, token: Token) {
        let (peer, number) = self.awaited.remove(&token).expect("a live token ends once");
        self.processed.extend(number.map(|number| (self.places[&peer], number)));
    }

    fn refused(&mut self, _: Token) {
        panic!("no copy was asked for");
    }

    fn lost(&mut self, peer: Peer, cause: Fault) {
        let place = self.places.remove(&peer).expect("only a known peer is lost");
        self.met.remove(&peer);
        self.plans.retain(|(to, _)| *to != peer);
        self.awaited.retain(|_, (to, _)| *to != peer);
        self.interrupted.insert(place);
        self.lost.push((place, cause));
    }
}
