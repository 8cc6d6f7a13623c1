//! A context with every kind of operation under way, and a peer that sends it any frames at all.
//! The fuzzer shares this file.

use std::time::Instant;

use atomics::{Datatype, Op};
use engine::{
    ANY_SOURCE, Action, Atomic, Config, Destinations, Flags, Name, Request, Sources, Span, Spans,
};
use platform::Shared;
use transport::contract::{Record, until};
use transport::sim::{Conditions, Network};
use transport::{Address, Identity, Notify, Transport};

use crate::support::{End, Node, leak, sources};

/// The length of each buffer and region. Each is followed by as much that is not lent.
const SLOT: usize = 700;
const SLOTS: usize = 16;
/// The slots from this one on are lent for reading only.
const READ_ONLY: usize = 10;
const FILL: u8 = 0xa5;

thread_local! {
    static MEMORY: Shared = leak(vec![0; 2 * SLOT * SLOTS]);
}

/// Checks that the context does not panic, writes only where it may, and ends each operation
/// once. The regions' keys are 1 and 2. Returns how many frames it found malformed.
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
        node.context
            .submit(&mut Request { to: 0, local, action, data: 0, flags, context })
            .unwrap();
    }
    node.post(0, &[slot(3), slot(4)], 0, 0, tagged, 3).unwrap();
    node.post(0, &[slot(5).part(SLOT - 9, 9)], 1, 0, tagged, 5).unwrap();
    node.post(0, &[slot(6)], 0, !0, multi, 6).unwrap();

    let to = peer.connect(&node.context.address()).unwrap();
    let mut answers = Record::default();
    for (count, frame) in frames.filter(|frame| !frame.is_empty()).enumerate() {
        peer.send(to, frame, &[], Notify::No).unwrap();
        node.context.progress();
        peer.poll(&mut answers);
        if count % 4 == 3 {
            node.post(ANY_SOURCE, &[slot(7)], 0, !0, tagged, 0).unwrap();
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
    for (half, bytes) in memory.source().bytes().chunks(SLOT).enumerate() {
        assert!(half % 2 == 0 && half / 2 < READ_ONLY || bytes == [FILL; SLOT], "a stray write");
    }
    assert!(open.iter().all(|region| region.is_idle()) && network.registrations() == 0);
    node.context.close(Instant::now());
    node.counter("frames_malformed")
}
