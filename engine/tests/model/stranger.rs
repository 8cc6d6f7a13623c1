//! A context with every kind of operation under way, and a peer that sends it any frames at all.
//! The fuzzer shares this file.

use std::sync::Arc;
use std::time::Instant;

use atomics::{Datatype, Op};
use engine::{
    ANY_SOURCE, Action, Atomic, Binding, Buffers, CompletionQueue, Config, Context, Flags, Name,
    Nothing, Regions, Request, Span, Spans,
};
use transport::contract::{Record, until};
use transport::sim::{Conditions, Network};
use transport::{Address, Buffer, Identity, Lock, Notify, Threading, Transport};

/// The length of each buffer and region. Each is followed by as much that is not lent.
const SLOT: usize = 700;
const SLOTS: usize = 16;
/// The slots from this one on are lent for reading only.
const READ_ONLY: usize = 10;
const FILL: u8 = 0xa5;

thread_local! {
    static MEMORY: Buffer = Buffer::leak(vec![0; 2 * SLOT * SLOTS]);
}

/// Checks that the context does not panic, writes only where it may, and ends each operation
/// once. The regions' keys are 1 and 2. Returns how many frames it found malformed.
pub fn confront<'a>(seed: u64, frames: impl Iterator<Item = &'a [u8]>) -> u64 {
    let memory = MEMORY.with(|memory| *memory);
    memory.fill(&[FILL; 2 * SLOT * SLOTS]);
    let slot = |number| memory.part(2 * SLOT * number, SLOT);
    let local = seed.is_multiple_of(2);
    let network = Network::with(seed, Conditions { limits: None, local, ..Conditions::CALM });
    let [us, them] = [1, 2].map(|endpoint| Identity { endpoint, context: 0 });
    let (mut stranger, regions) = (network.open(them), Arc::new(Regions::new(Threading::SHARED)));
    let both = Flags::REMOTE_READ | Flags::REMOTE_WRITE;
    let open = [(0, both, 1), (READ_ONLY, Flags::REMOTE_READ, 2)]
        .map(|(at, access, key)| regions.open(slot(at), 0, access, Some(key)).unwrap());

    let config = Config { report_source: true, ordered: false, backlog: 64, unexpected_limit: 999 };
    let receives = Arc::new(Lock::new(Threading::SHARED, Default::default()));
    let mut context = Context::new(us, network.open(us), config, regions, receives);
    let queue = Arc::new(CompletionQueue::new(Threading::SHARED));
    context.reporter().transmit = Binding { queue: Some(queue.clone()), selective: false };
    context.reporter().receive = Binding { queue: Some(queue.clone()), selective: false };
    context.av().insert(Name::Native(Address::new(them))).unwrap();

    let spans = || Spans::from_slice(&[Span { address: 0, len: SLOT as u64, key: 1 }]);
    let (compare, result) = (Buffers::default(), Some(Buffers::One(slot(1))));
    let add = Atomic { op: Op::Sum, datatype: Datatype::U8, compare, result };
    let (tagged, multi) = (Flags::RECEIVE | Flags::TAGGED, Flags::RECEIVE | Flags::MULTI_RECEIVE);
    for (at, action, flags) in [
        (11, Action::Send { tag: 0 }, Flags::SEND | Flags::TAGGED),
        (12, Action::Write(spans()), Flags::RMA | Flags::WRITE),
        (2, Action::Read(spans()), Flags::RMA | Flags::READ),
        (13, Action::Atomic(spans(), add), Flags::ATOMIC | Flags::READ),
    ] {
        let local = Buffers::One(slot(at));
        context.submit(&Request { to: 0, local, action, data: 0, flags, context: at }).unwrap();
    }
    context.receive(0, &[slot(3), slot(4)], 0, 0, tagged, 3).unwrap();
    context.receive(0, &[slot(5).part(SLOT - 9, 9)], 1, 0, tagged, 5).unwrap();
    context.receive(0, &[slot(6)], 0, !0, multi, 6).unwrap();

    let to = stranger.connect(&context.address()).unwrap();
    let mut answers = Record::default();
    for (count, frame) in frames.filter(|frame| !frame.is_empty()).enumerate() {
        stranger.send(to, frame, &[], Notify::No).unwrap();
        context.progress();
        stranger.poll(&mut answers);
        if count % 4 == 3 {
            context.receive(ANY_SOURCE, &[slot(7)], 0, !0, tagged, 0).unwrap();
        }
    }
    network.kill(them);
    let counter = |context: &Context<_>, wanted| {
        let mut found = 0;
        context.counters(&mut |name, value| found += if name == wanted { value } else { 0 });
        found
    };
    until("the loss", || !context.progress() && counter(&context, "peers_lost") == 1);

    let mut ends = [0; SLOTS];
    let mut count = |context: usize, flags: Flags| {
        ends[context] += u32::from(context != 6 || flags.contains(Flags::MULTI_RECEIVE));
    };
    while queue.read(64, |_, entry| count(entry.context, entry.flags)) != Err(Nothing::Empty) {
        queue.read_failure().inspect(|end| count(end.completion.context, end.completion.flags));
    }
    assert_eq!([2, 3, 5, 6, 11, 12, 13].map(|operation| ends[operation]), [1; 7]);
    for (half, bytes) in memory.bytes().chunks(SLOT).enumerate() {
        assert!(half % 2 == 0 && half / 2 < READ_ONLY || bytes == [FILL; SLOT], "a stray write");
    }
    assert!(open.iter().all(|region| region.is_idle()) && network.open_windows() == 0);
    context.close(Instant::now());
    counter(&context, "frames_malformed")
}
