//! A context with every kind of operation under way, and a peer that sends it any frames at all.
//! The fuzzer shares this file.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use atomics::{Datatype, Op};
use engine::{
    ANY_SOURCE, Action, Atomic, Binding, Config, ConnectionId, Destinations, Error, Flags, Name,
    Observer, Receive, Request, Sources, Span, Spans,
};
use platform::Shared;
use transport::contract::{Record, until};
use transport::sim::{Conditions, Network};
use transport::{Address, Identity, Notify, Transport};

use crate::support::{End, Node, destinations, leak, sources};

/// The length of each buffer and region. Each is followed by as much that is not lent.
const SLOT: usize = 700;
const SLOTS: usize = 16;
/// The slots from this one on are lent for reading only.
const READ_ONLY: usize = 10;
const FILL: u8 = 0xa5;

thread_local! {
    static MEMORY: Shared = leak(vec![0; 2 * SLOT * SLOTS]);
}

const SELECT: u64 = 23;

/// Counts how often a connection has ended.
#[derive(Default)]
struct Endings(AtomicU32);

impl Observer for Endings {
    fn on_accepted(&self, _: &[u8]) {}

    fn on_established(&self) {}

    fn on_ended(&self, _: Error) {
        self.0.fetch_add(1, Relaxed);
    }
}

/// Opens three connections, and accepts the peer at `address` on the first two.
fn open_connections(
    node: &mut Node<impl Transport>,
    config: Config,
    address: &Address,
) -> [(ConnectionId, Arc<Endings>); 3] {
    [true, true, false].map(|accepts| {
        let endings = Arc::<Endings>::default();
        let id = node.context.open_connection(config, Arc::default(), endings.clone()).unwrap();
        let reporter = node.context.reporter_of(Some(id));
        reporter.transmit = Binding::new(&node.queue, false);
        reporter.receive = Binding::new(&node.queue, false);
        if accepts {
            node.context.accept(id, (address, id), &[]).unwrap();
        }
        (id, endings)
    })
}

/// Checks that the context does not panic, writes only where it may, and ends each operation
/// once. The regions' keys are 1 and 2. With bit 1 of `seed`, the operations are on a connection.
/// Returns how many frames it found malformed.
pub fn feed<'a>(seed: u64, frames: impl Iterator<Item = &'a [u8]>) -> u64 {
    let memory = MEMORY.with(|memory| *memory);
    memory.destination().fill(&[FILL; 2 * SLOT * SLOTS]);
    let slot = |number| memory.part(2 * SLOT * number, SLOT);
    let local = seed.is_multiple_of(2);
    let network = Network::with(seed, Conditions { limits: None, local, ..Conditions::CALM });
    let [us, them] = [1, 2].map(|endpoint| Identity { endpoint, context: 0 });
    let config = Config { report_source: true, ordered: false, backlog: 64, unexpected_limit: 999 };
    let (mut node, mut peer) = (Node::new(us, network.open(us), config), network.open(them));
    let both = Flags::REMOTE_READ | Flags::REMOTE_WRITE;
    let open = [(0, both, 1), (READ_ONLY, Flags::REMOTE_READ, 2)]
        .map(|(at, access, key)| node.regions.open(slot(at), 0, access, Some(key)).unwrap());
    node.context.av().insert(Name::Native(Address::new(them))).unwrap();
    let to = peer.connect(&node.context.address()).unwrap();
    let connections =
        (seed & 2 != 0).then(|| open_connections(&mut node, config, &Address::new(them)));
    let connection = connections.as_ref().map(|all| all[0].0);
    if let Some(id) = connection {
        peer.send(to, &(SELECT | id.0 << 16), &[], Notify::No).unwrap();
        node.context.progress();
    }
    let post = |node: &mut Node<_>, source, parts: &[Shared], (tag, ignore), flags, context| {
        let Some(id) = connection else {
            return node.post(source, parts, tag, ignore, flags, context).unwrap();
        };
        let mut receive = Receive::new(ANY_SOURCE, destinations(parts).unwrap(), flags, context);
        node.context.receive_on((id, false), (tag, ignore), &mut receive).unwrap();
    };

    let spans = || Spans::from_iter([Span { address: 0, len: SLOT as u64, key: 1 }]);
    let into = |at| Destinations::One(slot(at).destination());
    let (compare, result) = (Sources::new(), Some(into(1)));
    let add = Atomic { op: Op::Sum, datatype: Datatype::U8, compare, result };
    let (tagged, multi) = (Flags::RECEIVE | Flags::TAGGED, Flags::RECEIVE | Flags::MULTI_RECEIVE);
    for (context, action, flags) in [
        (11, Action::Send { tag: 0 }, Flags::SEND | Flags::TAGGED),
        (12, Action::Write(spans()), Flags::RMA | Flags::WRITE),
        (2, Action::Read(spans(), into(2)), Flags::RMA | Flags::READ),
        (13, Action::Atomic(spans(), add), Flags::ATOMIC | Flags::READ),
    ] {
        let local = sources((context >= READ_ONLY).then(|| slot(context)).as_slice());
        let mut request = Request { to: 0, local, action, data: 0, flags, context };
        match connection {
            Some(id) => node.context.submit_on(id, &mut request).unwrap(),
            None => node.context.submit(&mut request).unwrap(),
        }
    }
    post(&mut node, 0, &[slot(3), slot(4)], (0, 0), tagged, 3);
    post(&mut node, 0, &[slot(5).part(SLOT - 9, 9)], (1, 0), tagged, 5);
    post(&mut node, 0, &[slot(6)], (0, !0), multi, 6);

    let mut answers = Record::default();
    for (count, frame) in frames.filter(|frame| !frame.is_empty()).enumerate() {
        peer.send(to, frame, &[], Notify::No).unwrap();
        node.context.progress();
        peer.poll(&mut answers);
        if count % 4 == 3 {
            post(&mut node, ANY_SOURCE, &[slot(7)], (0, !0), tagged, 0);
        }
    }
    network.kill(them);
    until("the loss", || !node.context.progress() && node.counter("peers_lost") == 1);

    let mut ends = [0; SLOTS];
    node.poll();
    for End { entry, .. } in &node.ends {
        ends[entry.context] +=
            u32::from(entry.context != 6 || entry.flags.contains(Flags::MULTI_RECEIVE));
    }
    assert_eq!([2, 3, 5, 6, 11, 12, 13].map(|operation| ends[operation]), [1; 7]);
    for ((id, endings), least) in connections.iter().flatten().zip([1, 1, 0]) {
        assert!((least..=1).contains(&endings.0.load(Relaxed)) && node.context.is_quiet(*id));
    }
    for (half, bytes) in memory.source().bytes().chunks(SLOT).enumerate() {
        assert!(half % 2 == 0 && half / 2 < READ_ONLY || bytes == [FILL; SLOT], "a stray write");
    }
    assert!(open.iter().all(|region| region.is_idle()) && network.registrations() == 0);
    node.context.close(Instant::now());
    node.counter("frames_malformed")
}
