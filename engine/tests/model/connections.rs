//! Connections between a few contexts: each gets its own messages, accesses and completions, and a
//! shutdown or a loss ends every operation once.

use std::sync::{Arc, Mutex};

use engine::{
    ANY_SOURCE, Action, Binding, CompletionQueue, ConnectionId, Error, Flags, Observer, Receive,
    Request, Span, Spans,
};
use platform::Threading;
use transport::contract::until;

use crate::cluster::{CONFIG, Cluster, NODES, RECEIVE, SEND, TestBuffer, everywhere};
use crate::support::{End, destinations, sources};

#[derive(Default)]
struct Log(Mutex<Vec<&'static str>>);

impl Observer for Log {
    fn on_accepted(&self, data: &[u8]) {
        assert_eq!(data, b"welcome");
    }

    fn on_established(&self) {
        self.0.lock().unwrap().push("established");
    }

    fn on_ended(&self, _: Error) {
        self.0.lock().unwrap().push("ended");
    }
}

/// One end of a connection, with a queue of its own.
struct Side {
    node: usize,
    id: ConnectionId,
    log: Arc<Log>,
    queue: Arc<CompletionQueue>,
    posted: usize,
    ends: Vec<End>,
}

impl Side {
    fn open(cluster: &mut Cluster, node: usize) -> Self {
        let (context, log) = (&mut cluster.nodes[node].context, Arc::<Log>::default());
        let id = context.open_connection(CONFIG, Arc::default(), log.clone()).unwrap();
        let queue = Arc::new(CompletionQueue::new(Threading::SHARED));
        let reporter = context.reporter_of(Some(id));
        (reporter.transmit, reporter.receive) =
            (Binding::new(&queue, false), Binding::new(&queue, false));
        Self { node, id, log, queue, posted: 0, ends: Vec::new() }
    }

    fn has_heard(&self, events: &[&str]) -> bool {
        *self.log.0.lock().unwrap() == events
    }

    fn submit(&mut self, cluster: &mut Cluster, what: &TestBuffer, action: Action, flags: Flags) {
        let (local, data, context) = (sources(&what.parts), self.id.0, self.posted);
        let mut request = Request { to: 0, local, action, data, flags, context };
        cluster.nodes[self.node].context.submit_on(self.id, &mut request).unwrap();
        self.posted += 1;
    }

    fn receive(&mut self, cluster: &mut Cluster, into: &TestBuffer) {
        let buffers = destinations(&into.parts).unwrap();
        let mut receive = Receive::new(ANY_SOURCE, buffers, RECEIVE, self.posted);
        cluster.nodes[self.node]
            .context
            .receive_on((self.id, false), (0, 0), &mut receive)
            .unwrap();
        self.posted += 1;
    }

    /// Polls everybody until `count` operations have ended here in all.
    fn wait(&mut self, cluster: &mut Cluster, count: usize) {
        until("a connection's operations to end", || {
            cluster.poll();
            self.ends.extend(End::take_all(&self.queue));
            self.ends.len() >= count
        });
        assert_eq!(self.ends.len(), count);
    }
}

/// Several connections, of which some join the same two contexts and some a context with itself.
fn connect(cluster: &mut Cluster) -> Vec<[Side; 2]> {
    cluster.nodes.iter_mut().for_each(|node| node.context.reporter_of(None).unbind());
    let pairs = [(0, 1), (0, 1), (1, 0), (0, 0), (2, 1), (0, NODES - 1)].map(|(client, server)| {
        let (client, server) = (Side::open(cluster, client), Side::open(cluster, server));
        let address = cluster.nodes[client.node].context.address();
        let context = &mut cluster.nodes[server.node].context;
        context.accept(server.id, (&address, client.id), b"welcome").unwrap();
        [client, server]
    });
    until("connections", || {
        cluster.poll();
        pairs.iter().flatten().all(|side| side.has_heard(&["established"]))
    });
    pairs.into()
}

/// A message on a connection, whose receive is posted if `is_received`. Returns its data and that
/// receive's buffer.
fn send(
    cluster: &mut Cluster,
    [from, to]: &mut [Side; 2],
    is_received: bool,
) -> (Vec<u8>, TestBuffer) {
    let len = cluster.length();
    let bytes = cluster.random.bytes(len);
    let what = TestBuffer::scattered(&bytes, &mut cluster.random);
    let level =
        cluster.random.pick(&[Flags::empty(), Flags::DELIVERY_COMPLETE, Flags::MATCH_COMPLETE]);
    from.submit(cluster, &what, Action::Send { tag: 0 }, SEND | level);
    (0..cluster.random.up_to(2)).for_each(|_| cluster.poll());
    let into = TestBuffer::whole(&vec![0; len]);
    if is_received {
        to.receive(cluster, &into);
    }
    (bytes, into)
}

#[test]
fn messages_and_writes_end_on_their_own_connections() {
    everywhere(CONFIG, |cluster| {
        let (mut pairs, mut expected, mut regions) = (connect(cluster), Vec::new(), Vec::new());
        let mut writes = vec![0; pairs.len()];
        for key in 0..24 {
            let at = cluster.random.up_to(pairs.len() - 1);
            expected.push(send(cluster, &mut pairs[at], true));
            let (at, len) = (cluster.random.up_to(pairs.len() - 1), cluster.length());
            let (bytes, target) = (cluster.random.bytes(len), TestBuffer::whole(&vec![0; len]));
            let all = &cluster.nodes[pairs[at][1].node].regions;
            regions.push(all.open(target.parts[0], 0, Flags::REMOTE_WRITE, Some(key)).unwrap());
            let action =
                Action::Write(Spans::from_iter([Span { address: 0, len: len as u64, key }]));
            let flags = Flags::RMA | Flags::WRITE | Flags::DATA;
            pairs[at][0].submit(cluster, &TestBuffer::whole(&bytes), action, flags);
            writes[at] += 1;
            expected.push((bytes, target));
        }
        for ([from, to], writes) in pairs.iter_mut().zip(writes) {
            from.wait(cluster, from.posted);
            to.wait(cluster, to.posted + writes);
            assert!(from.ends.iter().chain(&to.ends).all(|end| end.result.is_ok()));
            let mut accesses = to.ends.iter().filter(|end| end.entry.flags.contains(Flags::RMA));
            assert!(accesses.all(|end| end.entry.data == from.id.0));
        }
        assert!(expected.iter().all(|(bytes, buffer)| *bytes == buffer.bytes()));
    });
}

#[test]
fn a_shutdown_or_a_loss_ends_every_operation_once_and_spares_the_other_connections() {
    everywhere(CONFIG, |cluster| {
        let mut pairs = connect(cluster);
        let (mut spared, mut expected) = (pairs.remove(0), Vec::new());
        for _ in 0..24 {
            let (at, is_received) =
                (cluster.random.up_to(pairs.len() - 1), cluster.random.percent(60));
            send(cluster, &mut pairs[at], is_received);
            expected.push(send(cluster, &mut spared, true));
        }
        if cluster.network.is_some() && cluster.random.percent(50) {
            cluster.lose(NODES - 1);
        }
        let victim = cluster.victim;
        for pair in pairs.iter().filter(|pair| pair.iter().all(|side| Some(side.node) != victim)) {
            for &at in cluster.random.pick(&[&[0][..], &[1], &[0, 1]]) {
                cluster.nodes[pair[at].node].context.shut_down(pair[at].id).unwrap();
            }
        }
        for side in pairs.iter_mut().flatten().filter(|side| Some(side.node) != victim) {
            until("the end of a connection", || {
                cluster.poll();
                side.has_heard(&["established", "ended"])
            });
            side.wait(cluster, side.posted);
            side.ends.sort_by_key(|end| end.entry.context);
            assert!(side.ends.iter().map(|end| end.entry.context).eq(0..side.posted));
            assert!(cluster.nodes[side.node].context.is_quiet(side.id));
            cluster.nodes[side.node].context.remove_connection(side.id);
        }
        spared.iter_mut().for_each(|side| side.wait(cluster, side.posted));
        assert!(expected.iter().all(|(bytes, buffer)| *bytes == buffer.bytes()));
    });
}
