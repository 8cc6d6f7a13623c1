//! Random sends, receives, peeks and cancels, judged afterwards by the rules of matching.

use engine::{ANY_SOURCE, Config, Error, Flags, MAX_INJECT};
use transport::contract::until;

use crate::cluster::{CONFIG, Cluster, End, Lent, NODES, RECEIVE, SEND, everywhere};

/// Its number is its context, and travels as its data.
struct Message {
    from: usize,
    to: usize,
    tag: u64,
    bytes: Vec<u8>,
    lent: Lent,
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
    lent: Lent,
    ended: bool,
}

impl Posting {
    fn accepts(&self, message: &Message) -> bool {
        self.at == message.to
            && [ANY_SOURCE, message.from as u64].contains(&self.source)
            && (self.tag ^ message.tag) & !self.ignore == 0
    }
}

struct Run<'a> {
    cluster: &'a mut Cluster,
    messages: Vec<Message>,
    postings: Vec<Posting>,
    /// Peeks that have set a message aside.
    claims: Vec<usize>,
}

impl Run<'_> {
    fn send(&mut self) {
        let (from, len) = (self.cluster.anybody(), self.cluster.length());
        let dice = &mut self.cluster.dice;
        let (to, tag, bytes) = (dice.up_to(NODES - 1), dice.up_to(3) as u64, dice.bytes(len));
        let (lent, number) = (Lent::scattered(&bytes, dice), self.messages.len());
        let levels = [Flags::INJECT_COMPLETE, Flags::TRANSMIT_COMPLETE, Flags::DELIVERY_COMPLETE];
        let mut flags = SEND | Flags::DATA | dice.pick(&levels);
        flags.set(Flags::INJECT, len <= MAX_INJECT && dice.percent(20));
        let context = &mut self.cluster.nodes[from].context;
        // As the short forms do.
        let at_once = matches!(lent.parts[..], [only]
            if context.try_send(to as u64, only, tag, number as u64, flags, number));
        let mut send = || context.send(to as u64, &lent.parts, tag, number as u64, flags, number);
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
        let (at, dice) = (self.cluster.anybody(), &mut self.cluster.dice);
        let (source, ignore) = (dice.pick(&[ANY_SOURCE, 0, 1, 2]), dice.pick(&[0, 0, 1, !0]));
        let peeks = [Flags::empty(), Flags::CLAIM, Flags::DISCARD].map(|how| how | Flags::PEEK);
        let options = if dice.percent(30) { dice.pick(&peeks) } else { Flags::empty() };
        let tag = dice.up_to(3) as u64;
        self.receive(at, source, tag, ignore, options);
    }

    fn receive(&mut self, at: usize, source: u64, tag: u64, ignore: u64, options: Flags) {
        let short = self.cluster.dice.percent(30);
        let len = if short { self.cluster.length() } else { self.cluster.longest };
        let lent = Lent::scattered(&vec![0; len], &mut self.cluster.dice);
        let flags = RECEIVE | options;
        self.postings.push(Posting { at, source, tag, ignore, flags, lent, ended: false });
        self.post(self.postings.len() - 1);
    }

    fn post(&mut self, number: usize) {
        let Posting { at, source, tag, ignore, flags, ref lent, .. } = self.postings[number];
        let context = &mut self.cluster.nodes[at].context;
        context.receive(source, &lent.parts, tag, ignore, flags, number).unwrap();
    }

    fn claim(&mut self) {
        let Some(number) = self.claims.pop() else { return };
        let posting = &mut self.postings[number];
        posting.flags.remove(Flags::PEEK);
        posting.flags.set(Flags::DISCARD, self.cluster.dice.percent(30));
        if Some(posting.at) != self.cluster.victim {
            self.post(number);
        }
    }

    fn cancel(&mut self, number: usize) {
        if let Some(posting) = self.postings.get(number)
            && Some(posting.at) != self.cluster.victim
        {
            self.cluster.nodes[posting.at].context.cancel(number);
        }
    }

    fn poll(&mut self, node: usize) {
        self.cluster.nodes[node].poll();
        for end in std::mem::take(&mut self.cluster.nodes[node].ends) {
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

    fn received(&mut self, End { entry, result, overflow }: End) {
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
        assert_eq!((entry.tag, entry.source), (message.tag, message.from as u64));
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
        match self.cluster.dice.up_to(19) {
            0..5 => self.send(),
            5..10 => self.receive_at_random(),
            10 => self.claim(),
            11 => {
                let number = self.cluster.dice.up_to(self.postings.len());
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

fn exchange(cluster: &mut Cluster, with_loss: bool) {
    let loss_at = with_loss.then(|| cluster.dice.up_to(299));
    let mut run = Run { cluster, messages: Vec::new(), postings: Vec::new(), claims: Vec::new() };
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
}

#[test]
fn messages_arrive_once_whole_and_in_order() {
    everywhere(CONFIG, |cluster| exchange(cluster, false));
}

#[test]
fn throttling_and_a_short_backlog_change_no_outcome() {
    let config = Config { unexpected_limit: 500, backlog: 2, ..CONFIG };
    everywhere(config, |cluster| exchange(cluster, false));
}

#[test]
fn every_message_operation_ends_once_when_a_peer_is_lost() {
    everywhere(CONFIG, |cluster| exchange(cluster, true));
}

#[test]
fn a_multi_receive_buffer_is_released_once_and_last() {
    everywhere(CONFIG, |cluster| {
        let (mut sent, mut buffers, mut released) = (Vec::new(), Vec::<Lent>::new(), Vec::new());
        let (mut received, mut cancelled) = (0, false);
        until("every message and release", || {
            if sent.len() < 30 && cluster.dice.percent(50) {
                let (from, len) = (cluster.dice.pick(&[1, 2]), cluster.length());
                sent.push(Lent::scattered(&cluster.dice.bytes(len), &mut cluster.dice));
                cluster.send(from, 0, &sent[sent.len() - 1], sent.len() as u64 - 1, Flags::SILENT);
            }
            let context = &mut cluster.nodes[0].context;
            if received < 30 && buffers.len() < released.len() + 2 && cluster.dice.percent(20) {
                let lent = Lent::whole(&vec![0; cluster.longest + cluster.dice.up_to(9000)]);
                let flags = RECEIVE | Flags::MULTI_RECEIVE;
                context.receive(ANY_SOURCE, &lent.parts, 0, !0, flags, buffers.len()).unwrap();
                buffers.push(lent);
            } else if received == 30 && !std::mem::replace(&mut cancelled, true) {
                (0..buffers.len()).for_each(|number| context.cancel(number));
            } else if cluster.dice.percent(2) {
                context.cancel(cluster.dice.up_to(buffers.len()));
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
                    assert!(part.bytes() == sent[entry.tag as usize].bytes());
                    received += 1;
                }
                if entry.flags.contains(Flags::MULTI_RECEIVE) {
                    lent.reuse();
                    released.push(entry.context);
                }
            }
            received == 30 && released.len() == buffers.len()
        });
        assert!(buffers.iter().all(Lent::is_untouched_since_reuse));
    });
}
