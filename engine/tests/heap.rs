//! The engine under an allocator that fails: it never aborts, and it loses nothing.
//!
//! Shared memory carries the frames, because it holds them without the heap.

#[path = "model/cluster.rs"]
#[expect(dead_code, reason = "the model tests use the rest")]
mod cluster;
#[path = "model/support.rs"]
mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use engine::{ANY_SOURCE, Action, Destinations, Error, Flags, Name, Request, Sources, Span, Spans};
use platform::Shared;
use shm_backend::Shm;
use transport::contract::until;
use transport::{Fault, Identity, Mux};

use cluster::{CONFIG, Cluster, Node, RECEIVE, SEND, TestBuffer};
use support::leak;

static USED: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// For the test's thread alone, since the harness allocates whenever another test starts or ends.
    static LIMIT: Cell<usize> = const { Cell::new(usize::MAX) };
}

/// Growing a block needs room for both the old and the new, as in the worst real case.
struct Limited;

// SAFETY: every block comes from `System` and goes back to it.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let take = |used| Some(used + layout.size()).filter(|&sum| sum <= LIMIT.get());
        let taken = USED.fetch_update(Relaxed, Relaxed, take);
        // SAFETY: the caller's promise.
        taken.map_or(std::ptr::null_mut(), |_| unsafe { System.alloc(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        USED.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static HEAP: Limited = Limited;

static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

const PLENTY: usize = 16 << 20;

/// Ends the limit, which also happens when a test fails.
struct Squeeze {
    free: usize,
}

impl Drop for Squeeze {
    fn drop(&mut self) {
        LIMIT.set(usize::MAX);
    }
}

/// Runs `scenario` with a few amounts of free memory.
fn squeezed(scenario: impl Fn(&mut Cluster, Shared, Squeeze)) {
    let _alone = ONE_AT_A_TIME.lock();
    for free in [0, 300_000, PLENTY] {
        let mut cluster = Cluster::new(0, None, CONFIG);
        let memory = leak(cluster.random.bytes(1 << 20));
        // First contact is over, so that there is always something to lose.
        cluster.send(1, 0, &TestBuffer::whole(&[]), 0, Flags::SILENT);
        cluster.nodes[0].receive(&TestBuffer::whole(&[]), 0, 0);
        cluster.wait(0, 1);
        LIMIT.set(USED.load(Relaxed) + free);
        scenario(&mut cluster, memory, Squeeze { free });
    }
}

/// Calls `post` with 0, 1, 2 and so on until memory runs out, and returns how many it accepted.
fn exhaust(mut post: impl FnMut(usize) -> Result<(), Error>) -> usize {
    let mut accepted = 0;
    until("memory to run out", || match post(accepted) {
        Ok(()) => {
            accepted += 1;
            false
        }
        Err(Error::Again) => false,
        Err(error) => {
            assert_eq!(error, Error::NoMemory);
            true
        }
    });
    accepted
}

fn progress(cluster: &mut Cluster) {
    cluster.nodes.iter_mut().for_each(|node| _ = node.context.progress());
}

/// Reads `count` successes from a node's queue, and checks that their contexts count up from 0.
fn expect_in_order(cluster: &mut Cluster, node: usize, count: usize) {
    let mut next = 0..count;
    until("every completion", || {
        progress(cluster);
        _ = cluster.nodes[node].queue.read(usize::MAX, |_, completion| {
            assert_eq!(Some(completion.entry.context), next.next());
        });
        next.is_empty()
    });
}

#[test]
fn a_flood_stalls_its_receiver_which_can_still_receive_all_of_it() {
    for len in [8, 200, 40_000] {
        squeezed(|cluster, memory, squeeze| {
            let (message, place) = (|n| memory.part(n % 1000, len), memory.part(1 << 19, len));
            let mut count = 0;
            until("the receiver to stall", || {
                let (sender, flags) = (&mut cluster.nodes[1], SEND | Flags::SILENT);
                let sent = sender.send(0, &[message(count)], count as u64, 0, flags, 0);
                count += usize::from(sent.is_ok());
                progress(cluster);
                cluster.nodes[0].counter("heap_stalls") > 0
            });
            let waiting = cluster.nodes[0].counter("unexpected") as usize;
            let mut receive = |n: usize| {
                until("a receive to be accepted", || {
                    let receiver = &mut cluster.nodes[0];
                    let posted = receiver.post(ANY_SOURCE, &[place], n as u64, 0, RECEIVE, 0);
                    progress(cluster);
                    posted.is_ok()
                });
                expect_in_order(cluster, 0, 1);
                assert!(place.source().bytes() == message(n).source().bytes());
            };
            // The last one first, although there may be no room for an index.
            (0..waiting).cycle().skip(waiting.max(1) - 1).take(waiting).for_each(&mut receive);
            // A small flood gives back too little for new operations.
            if squeeze.free < PLENTY {
                drop(squeeze);
            }
            (waiting..count).for_each(&mut receive);
        });
    }
}

#[test]
fn sends_are_refused_when_an_unread_completion_queue_cannot_grow() {
    squeezed(|cluster, _, squeeze| {
        let count = exhaust(|n| {
            let discard = RECEIVE | Flags::SILENT;
            cluster.nodes[0].post(ANY_SOURCE, &[], 0, 0, discard, 0)?;
            progress(cluster);
            cluster.nodes[1].send(0, &[], 0, 0, SEND | Flags::DELIVERY_COMPLETE, n)
        });
        drop(squeeze);
        expect_in_order(cluster, 1, count);
    });
}

#[test]
fn receives_are_refused_when_their_queue_cannot_grow() {
    for parts in [1, 3] {
        squeezed(|cluster, memory, squeeze| {
            let (node, buffers) = (&mut cluster.nodes[0], &[memory; 3][..parts]);
            let count = exhaust(|n| node.post(ANY_SOURCE, buffers, 0, 0, RECEIVE, n));
            drop(squeeze);
            for _ in 0..count {
                until("room for a message", || {
                    progress(cluster);
                    cluster.nodes[1].send(0, &[], 0, 0, SEND | Flags::SILENT, 0).is_ok()
                });
            }
            expect_in_order(cluster, 0, count);
        });
    }
}

#[test]
fn reads_whose_replies_pile_up_are_refused_and_none_is_lost() {
    squeezed(|cluster, memory, squeeze| {
        let limit = LIMIT.replace(usize::MAX);
        cluster.nodes[0].regions.open(memory, 0, Flags::REMOTE_READ, Some(1)).unwrap();
        LIMIT.set(limit);
        let read = |&context: &usize| {
            cluster.nodes[0].context.progress();
            let refusal = cluster.nodes[1].context.submit(&mut Request {
                to: 0,
                local: Sources::new(),
                action: Action::Read(
                    Spans::from_iter([Span { address: 0, len: 8, key: 1 }]),
                    Destinations::One(memory.part(8, 8).destination()),
                ),
                data: 0,
                flags: Flags::RMA | Flags::READ,
                context,
            });
            assert!(matches!(refusal, Ok(()) | Err(Error::Again | Error::NoMemory)));
            refusal.is_ok()
        };
        let count = (0..).take_while(read).count();
        drop(squeeze);
        expect_in_order(cluster, 1, count);
    });
}

#[test]
fn addresses_and_regions_are_refused_when_memory_is_out() {
    squeezed(|cluster, memory, _squeeze| {
        let (node, av) = (&cluster.nodes[0], cluster.nodes[0].context.av());
        let name = Name::Native(node.context.address());
        let addresses = exhaust(|_| av.insert(name).map(drop)) + cluster.nodes.len();
        exhaust(|key| node.regions.open(memory, 0, Flags::empty(), Some(key as u64)).map(drop));
        assert_eq!(av.name(addresses as u64 - 1).map(drop), Ok(()));
        assert_eq!(av.name(addresses as u64), Err(Error::UnknownAddress));
        assert_eq!(av.index_of(2), Some(1));
    });
}

#[test]
fn many_peers_may_fail_while_memory_is_out_and_every_operation_ends() {
    const PEERS: u64 = 200;
    const EACH: u64 = 20;
    let _alone = ONE_AT_A_TIME.lock();
    let open = |endpoint| {
        let who = Identity { endpoint, context: 0 };
        let transport = Mux::new(Some(Shm::open(who, true).unwrap()), Err(Fault::Unreachable));
        Node::new(who, transport, CONFIG)
    };
    let (mut node, memory) = (open(PEERS + 1), leak(vec![0; 1 << 20]));
    let mut peers: Vec<_> = (1..=PEERS).map(open).collect();
    for (to, peer) in (0..).zip(&peers) {
        node.context.av().insert(Name::Native(peer.context.address())).unwrap();
        for _ in 0..EACH {
            node.send(to, &[memory], 0, 0, SEND, 0).unwrap();
        }
    }
    let _squeeze = Squeeze { free: 0 };
    // What the peers free must not come to the survivor's aid.
    peers.iter_mut().for_each(|peer| peer.context.close(std::time::Instant::now()));
    LIMIT.set(0);
    let mut failed = 0;
    until("every send to fail", || {
        node.context.progress();
        while let Some((_, failure)) = node.queue.read_failure() {
            assert_eq!(failure.error, Fault::Closed.into());
            failed += 1;
        }
        failed == PEERS * EACH
    });
}
