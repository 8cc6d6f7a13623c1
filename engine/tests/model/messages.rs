//! Random sends, receives, peeks and cancels, judged afterwards by the rules of matching.

use engine::{ANY_SOURCE, Config, Error, Flags, MAX_INJECT};
use transport::contract::until;
use transport::sim::{Conditions, Network};

use crate::cluster::{CONFIG, Cluster, NODES, RECEIVE, SEND, TestBuffer, everywhere};
use crate::support::End;

/// Its number is its context, and travels as its data.
struct Message {
    from: usize,
    to: usize,
    tag: u64,
    bytes: Vec<u8>,
    lent: TestBuffer,
    ended: bool,
    /// The receive that took it.
    taker: Option<usize>,
}

struct Posting {
    at: usize,
    source: u64,
    tag: u64,
    ignore: u64,
    flags: Flags,
    lent: TestBuffer,
    ended: bool,
}

impl Posting {
    fn accepts(&self, message: &Message) -> bool {
        self.at == message.to
            && [ANY_SOURCE, message.from as u64].contains(&self.source)
            && (self.tag ^ message.tag) & !self.ignore == 0
    }
}

/// Which of the engine's paths a run takes.
#[derive(Clone, Copy, PartialEq)]
enum Paths {
    /// The fast ones wherever they apply, as the provider does.
    Fast,
    /// Only the general ones. Its messages are untagged, which the engine matches by the same
    /// rules.
    General,
}

struct Run<'a> {
    cluster: &'a mut Cluster,
    paths: Paths,
    /// How many sends, postings and deliveries took a fast path.
    fast: [usize; 3],
    /// Every end so far, with its node.
    history: Vec<(usize, End)>,
    messages: Vec<Message>,
    postings: Vec<Posting>,
    /// Peeks that have set a message aside.
    claims: Vec<usize>,
}

impl Run<'_> {
    fn in_space(&self, flags: Flags) -> Flags {
        if self.paths == Paths::Fast { flags } else { flags - Flags::TAGGED }
    }

    fn send(&mut self) {
        let (from, len) = (self.cluster.anybody(), self.cluster.length());
        let random = &mut self.cluster.random;
        let (to, tag, bytes) = (random.up_to(NODES - 1), random.up_to(3) as u64, random.bytes(len));
        let (lent, number) = (TestBuffer::scattered(&bytes, random), self.messages.len());
        let levels = [Flags::INJECT_COMPLETE, Flags::TRANSMIT_COMPLETE, Flags::DELIVERY_COMPLETE];
        let mut flags = SEND | Flags::DATA | random.pick(&levels);
        flags.set(Flags::INJECT, len <= MAX_INJECT && random.percent(20));
        let (flags, node) = (self.in_space(flags), &mut self.cluster.nodes[from]);
        let at_once = matches!(lent.parts[..], [only] if self.paths == Paths::Fast
            && node.context.try_send(to as u64, only.source(), tag, number as u64, flags, number));
        self.fast[0] += usize::from(at_once);
        let mut send = || node.send(to as u64, &lent.parts, tag, number as u64, flags, number);
        match if at_once { Ok(()) } else { send() } {
            Ok(()) if flags.contains(Flags::INJECT) => lent.reuse(),
            Ok(()) => {}
            Err(Error::Again) => return,
            Err(error) => return self.expect_loss(error, to),
        }
        self.messages.push(Message { from, to, tag, bytes, lent, ended: false, taker: None });
    }

    fn expect_loss(&self, error: Error, peer: usize) {
        assert!(matches!(error, Error::Peer(_)) && self.cluster.victim == Some(peer), "{error}");
    }

    fn receive_at_random(&mut self) {
        let (at, random) = (self.cluster.anybody(), &mut self.cluster.random);
        let (source, ignore) = (random.pick(&[ANY_SOURCE, 0, 1, 2]), random.pick(&[0, 0, 1, !0]));
        let peeks = [Flags::empty(), Flags::CLAIM, Flags::DISCARD].map(|how| how | Flags::PEEK);
        let options = if random.percent(30) { random.pick(&peeks) } else { Flags::empty() };
        let tag = random.up_to(3) as u64;
        self.receive(at, source, tag, ignore, options);
    }

    fn receive(&mut self, at: usize, source: u64, tag: u64, ignore: u64, options: Flags) {
        let short = self.cluster.random.percent(30);
        let len = if short { self.cluster.length() } else { self.cluster.longest };
        let lent = TestBuffer::scattered(&vec![0; len], &mut self.cluster.random);
        let flags = RECEIVE | options;
        self.postings.push(Posting { at, source, tag, ignore, flags, lent, ended: false });
        self.post(self.postings.len() - 1);
    }

    fn post(&mut self, number: usize) {
        let Posting { at, source, tag, ignore, flags, ref lent, .. } = self.postings[number];
        let (flags, node) = (self.in_space(flags), &mut self.cluster.nodes[at]);
        let at_once = matches!(lent.parts[..], [only] if flags == RECEIVE
            && node.context.try_receive(source, only.destination(), (tag, ignore), flags, number));
        self.fast[1] += usize::from(at_once);
        if !at_once {
            node.post(source, &lent.parts, tag, ignore, flags, number).unwrap();
        }
    }

    fn claim(&mut self) {
        let Some(number) = self.claims.pop() else { return };
        let posting = &mut self.postings[number];
        posting.flags.remove(Flags::PEEK);
        posting.flags.set(Flags::DISCARD, self.cluster.random.percent(30));
        if Some(posting.at) != self.cluster.victim {
            self.post(number);
        }
    }

    fn cancel(&mut self, number: usize) {
        if let Some(posting) = self.postings.get(number)
            && Some(posting.at) != self.cluster.victim
        {
            self.cluster.nodes[posting.at].context.cancel_on(None, number).unwrap();
        }
    }

    fn poll(&mut self, node: usize) {
        let count = self.cluster.random.pick(&[0, 64]);
        self.cluster.nodes[node].collect();
        self.fast[2] += self.cluster.nodes[node].read(count);
        for end in std::mem::take(&mut self.cluster.nodes[node].ends) {
            self.history.push((node, end));
            if end.entry.flags.contains(Flags::SEND) { self.sent(end) } else { self.received(end) }
        }
    }

    fn sent(&mut self, end: End) {
        let message = &mut self.messages[end.entry.context];
        assert!(!std::mem::replace(&mut message.ended, true), "a send ended twice");
        message.lent.reuse();
        let to = message.to;
        end.result.unwrap_or_else(|error| self.expect_loss(error, to));
    }

    fn received(&mut self, End { entry, source, result, overflow }: End) {
        let posting = &mut self.postings[entry.context];
        assert!(!std::mem::replace(&mut posting.ended, true), "a receive ended twice");
        let (got, flags) = (posting.lent.bytes(), posting.flags);
        posting.lent.reuse();
        if !entry.flags.contains(Flags::DATA) {
            let source = posting.source as usize;
            return match result.unwrap_err() {
                Error::NoMessage => assert!(flags.contains(Flags::PEEK)),
                Error::Canceled => assert!(got == vec![0; got.len()]),
                error => self.expect_loss(error, source),
            };
        }
        let message = &mut self.messages[entry.data as usize];
        assert!(posting.accepts(message));
        assert_eq!(entry.tag, message.tag);
        assert!(source.is_none_or(|source| source == message.from as u64));
        if flags != RECEIVE | Flags::PEEK {
            let before = message.taker.replace(entry.context);
            assert!(before.is_none_or(|taker| taker == entry.context), "a message came twice");
        }
        if flags.contains(Flags::PEEK | Flags::CLAIM) {
            posting.ended = false;
            self.claims.push(entry.context);
        }
        let (len, from) = (message.bytes.len(), message.from);
        if flags.intersects(Flags::PEEK | Flags::DISCARD) {
            assert_eq!((result, entry.len), (Ok(()), len));
        } else if let Err(error @ Error::Peer(_)) = result {
            self.expect_loss(error, from);
        } else {
            assert_eq!(result, if len > got.len() { Err(Error::Truncated) } else { Ok(()) });
            assert_eq!((entry.len, entry.len + overflow), (len.min(got.len()), len));
            assert!(got[..entry.len] == message.bytes[..entry.len], "wrong data");
        }
    }

    fn step(&mut self) {
        match self.cluster.random.up_to(19) {
            0..5 => self.send(),
            5..10 => self.receive_at_random(),
            10 => self.claim(),
            11 => {
                let number = self.cluster.random.up_to(self.postings.len());
                self.cancel(number);
            }
            _ => {
                let node = self.cluster.anybody();
                self.poll(node);
            }
        }
    }

    fn poll_until(&mut self, what: &str, done: impl Fn(&Self) -> bool) {
        until(what, || {
            self.cluster.living().for_each(|node| self.poll(node));
            while !self.claims.is_empty() {
                self.claim();
            }
            done(self)
        });
    }

    fn lives(&self, node: usize) -> bool {
        self.cluster.victim != Some(node)
    }

    /// Gives every message a receive, and cancels the receives that are left.
    fn wind_up(&mut self) {
        for number in 0..self.messages.len() {
            let Message { to, taker, .. } = self.messages[number];
            if taker.is_none() && self.lives(to) {
                self.receive(to, ANY_SOURCE, 0, !0, Flags::empty());
            }
        }
        self.poll_until("every message", |run| {
            let mut ours = run.messages.iter().filter(|message| run.lives(message.from));
            ours.all(|message| message.ended && (message.taker.is_some() || !run.lives(message.to)))
        });
        (0..self.postings.len()).for_each(|number| self.cancel(number));
        self.poll_until("every receive", |run| {
            run.postings.iter().all(|posting| posting.ended || !run.lives(posting.at))
        });
    }

    fn check_order(&self) {
        for (number, later) in self.messages.iter().enumerate() {
            let Some(taker) = later.taker.filter(|_| self.lives(later.to)) else { continue };
            for earlier in self.messages[..number].iter().filter(|other| other.from == later.from) {
                let overtaken = earlier.taker.is_none_or(|other| other > taker);
                assert!(!(overtaken && self.postings[taker].accepts(earlier)), "out of order");
            }
        }
    }
}

/// Returns every end, less what tells the paths apart, and how often each fast path was taken.
fn exchange(
    cluster: &mut Cluster,
    paths: Paths,
    with_loss: bool,
) -> (Vec<(usize, End)>, [usize; 3]) {
    let loss_at = with_loss.then(|| cluster.random.up_to(299));
    let (fast, history, messages, postings, claims) = Default::default();
    let mut run = Run { cluster, paths, fast, history, messages, postings, claims };
    for step in 0..300 {
        if loss_at == Some(step) {
            run.cluster.lose(0);
            run.messages.iter().filter(|sent| sent.from == 0).for_each(|sent| sent.lent.reuse());
        }
        run.step();
    }
    run.wind_up();
    run.check_order();
    run.cluster.settle();
    let mut ended = run.postings.iter().filter(|posting| posting.ended);
    assert!(ended.all(|posting| posting.lent.is_untouched_since_reuse()));
    for (_, end) in &mut run.history {
        (end.source, end.entry.flags) = (None, end.entry.flags - Flags::TAGGED);
    }
    (run.history, run.fast)
}

#[test]
fn the_fast_and_the_general_paths_give_the_same_entries_in_the_same_order() {
    let mut taken = [0; 3];
    for seed in 0..100 {
        // Nothing here depends on chance or on the clock, so only the paths can make a difference.
        let capacity = [1, 3, 256][seed as usize % 3];
        let conditions = Conditions { capacity, local: false, ..Conditions::CALM };
        let [(by_fast, fast), (by_general, none)] = [Paths::Fast, Paths::General].map(|paths| {
            let mut cluster = Cluster::new(seed, Some(Network::with(seed, conditions)), CONFIG);
            exchange(&mut cluster, paths, false)
        });
        assert_eq!((by_fast, none), (by_general, [0; 3]), "seed {seed}");
        taken = [0, 1, 2].map(|path| taken[path] + fast[path]);
    }
    assert!(taken.iter().all(|&count| count > 100), "the fast paths were taken {taken:?} times");
}

#[test]
fn messages_arrive_once_whole_and_in_order() {
    for paths in [Paths::Fast, Paths::General] {
        everywhere(CONFIG, |cluster| _ = exchange(cluster, paths, false));
    }
}

#[test]
fn throttling_and_a_short_backlog_change_no_outcome() {
    let config = Config { unexpected_limit: 500, backlog: 2, ..CONFIG };
    everywhere(config, |cluster| _ = exchange(cluster, Paths::Fast, false));
}

#[test]
fn every_message_operation_ends_once_when_a_peer_is_lost() {
    everywhere(CONFIG, |cluster| _ = exchange(cluster, Paths::Fast, true));
}

#[test]
fn a_multi_receive_buffer_is_released_once_and_last() {
    everywhere(CONFIG, |cluster| {
        let (mut sent, mut buffers, mut released) =
            (Vec::new(), Vec::<TestBuffer>::new(), Vec::new());
        let (mut received, mut cancelled) = (0, false);
        until("every message and release", || {
            if sent.len() < 30 && cluster.random.percent(50) {
                let (from, len) = (cluster.random.pick(&[1, 2]), cluster.length());
                sent.push(TestBuffer::scattered(&cluster.random.bytes(len), &mut cluster.random));
                cluster.send(from, 0, &sent[sent.len() - 1], sent.len() as u64 - 1, Flags::SILENT);
            }
            let node = &mut cluster.nodes[0];
            if received < 30 && buffers.len() < released.len() + 2 && cluster.random.percent(20) {
                let lent =
                    TestBuffer::whole(&vec![0; cluster.longest + cluster.random.up_to(9000)]);
                let flags = RECEIVE | Flags::MULTI_RECEIVE;
                node.post(ANY_SOURCE, &lent.parts, 0, !0, flags, buffers.len()).unwrap();
                buffers.push(lent);
            } else if received == 30 && !std::mem::replace(&mut cancelled, true) {
                (0..buffers.len()).for_each(|number| node.context.cancel_on(None, number).unwrap());
            } else if cluster.random.percent(2) {
                node.context.cancel_on(None, cluster.random.up_to(buffers.len())).unwrap();
            }
            cluster.poll();
            let ends = std::mem::take(&mut cluster.nodes[0].ends);
            for End { entry, result, .. } in ends {
                assert!(!released.contains(&entry.context), "an entry after the release");
                assert!(matches!(result, Ok(()) | Err(Error::Canceled)), "{result:?}");
                let lent = &buffers[entry.context];
                if result.is_ok() && entry.flags.contains(Flags::RECEIVE) {
                    let part =
                        lent.parts[0].part(entry.buffer - lent.parts[0].address(), entry.len);
                    assert!(part.source().bytes() == sent[entry.tag as usize].bytes());
                    received += 1;
                }
                if entry.flags.contains(Flags::MULTI_RECEIVE) {
                    lent.reuse();
                    released.push(entry.context);
                }
            }
            received == 30 && released.len() == buffers.len()
        });
        assert!(buffers.iter().all(TestBuffer::is_untouched_since_reuse));
    });
}
