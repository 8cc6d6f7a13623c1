//! What every [`Transport`] must do, as tests. [`contract_tests!`](crate::contract_tests) declares
//! them all.

mod party;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Wake, Waker};
use std::time::Instant;

use platform::Shared;

use party::PATIENCE;
pub use party::{Open, Party, Record, eventually, until};

use crate::sim::Random;
use crate::{Copied, CopyUse, Fault, Flow, MAX_FRAME, MAX_HEAD, Memory, Notify, Token, Transport};

/// Declares a test for each clause, with these attributes. `$open` is evaluated once in each, and
/// gives an [`Open`].
#[macro_export]
macro_rules! contract_tests {
    ($(#[$attribute:meta])* open: $open:expr) => {
        $crate::contract_tests!([$(#[$attribute])*] $open;
            frames_of_every_length_arrive_whole_and_in_order,
            senders_keep_their_own_order,
            a_context_reaches_itself,
            a_peer_has_one_handle,
            arrival_is_reported_while_the_receiver_does_not_poll,
            processing_is_reported_after_the_frame_and_with_no_more_polling,
            processing_is_reported_before_an_answer,
            a_sink_that_stops_or_declines_loses_nothing,
            a_declined_frame_is_not_reported_as_processed,
            a_watched_peer_is_found_gone_and_its_tokens_are_void,
            a_full_queue_refuses_and_loses_nothing,
            a_copy_moves_the_right_bytes_or_is_refused,
            a_close_is_reported_after_every_frame,
            a_sleeper_is_woken_by_a_frame,
        );
    };
    ([$($attributes:tt)*] $open:expr; $clause:ident, $($rest:ident,)*) => {
        #[test]
        $($attributes)*
        fn $clause() {
            $crate::contract::$clause($open);
        }
        $crate::contract_tests!([$($attributes)*] $open; $($rest,)*);
    };
    ($attributes:tt $open:expr;) => {};
}

/// Frames of mixed lengths, most of them short, that differ from one another.
pub fn mixed_frames(seed: u64, count: usize) -> Vec<Vec<u8>> {
    let mut random = Random::new(seed);
    let frame = |_| {
        let most = random.pick(&[40, 40, 40, 40, 200, 200, 5000, MAX_FRAME - 8]);
        let len = 8 + random.up_to(most);
        random.bytes(len)
    };
    (0..count).map(frame).collect()
}

pub fn frames_of_every_length_arrive_whole_and_in_order<T: Transport>(open: impl Open<T>) {
    let (mut a, mut b, peer) = Party::pair(open);
    assert!((1..=MAX_FRAME - MAX_HEAD).contains(&a.transport.limits(peer).chunk));
    // Every length near a power of two, where buffers and packets end, and a spread between them.
    let near_an_edge = |len: &usize| len.next_power_of_two() - len < 160 || len % 1024 < 2;
    let wanted =
        |len: &usize| near_an_edge(len) || len.is_multiple_of(97) || *len > MAX_FRAME - MAX_HEAD;
    let bytes = Random::new(1).bytes(2 * MAX_FRAME);
    let frames: Vec<_> = (1..=MAX_FRAME).filter(wanted).map(|len| &bytes[len..2 * len]).collect();
    frames.iter().for_each(|frame| _ = a.send(&mut b, frame, Notify::No));
    a.deliver(&mut b, frames.len());
    assert!(b.record.from(a.who) == frames);
}

pub fn senders_keep_their_own_order<T: Transport>(mut open: impl Open<T>) {
    let mut receiver = Party::open(&mut open);
    let mut senders: Vec<_> =
        (0..4).map(|seed| (Party::open(&mut open), mixed_frames(seed, 200))).collect();
    for index in 0..200 {
        for (sender, frames) in &mut senders {
            sender.send(&mut receiver, &frames[index], Notify::No);
        }
    }
    until("the frames to arrive", || {
        senders.iter_mut().for_each(|(sender, _)| sender.poll());
        receiver.poll();
        receiver.record.frames.len() >= 4 * 200
    });
    for (sender, frames) in &senders {
        assert!(receiver.record.from(sender.who) == *frames);
    }
}

pub fn a_context_reaches_itself<T: Transport>(mut open: impl Open<T>) {
    let mut a = Party::open(&mut open);
    let (me, frames) = (a.connect(&a.address.clone()), mixed_frames(2, 100));
    for frame in &frames {
        until("room for a frame", || {
            a.poll();
            a.transport.send(me, &frame[..], &[], Notify::No).is_ok()
        });
    }
    until("the frames to arrive", || {
        a.poll();
        a.record.frames.len() >= frames.len()
    });
    assert!(a.record.from(a.who) == frames);
    assert_eq!(a.record.peers, [(me, a.who)].into());
}

pub fn a_peer_has_one_handle<T: Transport>(open: impl Open<T>) {
    let (mut a, mut b, to_b) = Party::pair(open);
    a.send(&mut b, b"question", Notify::No);
    a.deliver(&mut b, 1);
    // An answer needs no address.
    let to_a = *b.record.peers.keys().next().expect("one peer");
    until("room for a frame", || {
        b.poll();
        b.transport.send(to_a, b"answer", &[], Notify::No).is_ok()
    });
    b.deliver(&mut a, 1);
    assert_eq!(a.record.peers, [(to_b, b.who)].into());
    assert_eq!((a.connect(&b.address), b.connect(&a.address)), (to_b, to_a));
}

pub fn arrival_is_reported_while_the_receiver_does_not_poll<T: Transport>(open: impl Open<T>) {
    let (mut a, mut b, peer) = Party::pair(open);
    let sent = eventually("room for a frame", || {
        a.poll();
        a.transport.send(peer, b"frame", &[], Notify::Arrived(7)).ok()
    });
    until("word of the arrival", || {
        a.poll();
        !sent.pending || !a.record.done.is_empty()
    });
    assert_eq!(a.record.done, sent.pending.then_some(7).as_slice());
    until("the frame, with no help from its sender", || {
        b.poll();
        b.record.from(a.who) == [b"frame"]
    });
}

pub fn processing_is_reported_after_the_frame_and_with_no_more_polling<T: Transport>(
    open: impl Open<T>,
) {
    let (mut a, mut b, _) = Party::pair(open);
    for (index, frame) in mixed_frames(3, 60).iter().enumerate() {
        assert!(a.send(&mut b, frame, Notify::Processed(index as Token)).pending);
        (0..100).for_each(|_| a.poll());
        assert_eq!(a.record.done.len(), index, "reported before the receiver had seen it");
        a.deliver(&mut b, index + 1);
        until("word of the processing", || {
            a.poll();
            a.record.done.len() > index
        });
    }
    assert!(a.record.done.iter().copied().eq(0..60));
}

pub fn processing_is_reported_before_an_answer<T: Transport>(open: impl Open<T>) {
    let (mut a, mut b, _) = Party::pair(open);
    for (index, frame) in mixed_frames(6, 60).iter().enumerate() {
        a.send(&mut b, frame, Notify::Processed(index as Token));
        a.deliver(&mut b, index + 1);
        b.send(&mut a, frame, Notify::No);
        b.deliver(&mut a, index + 1);
        assert_eq!(a.record.done_before_frame, index + 1, "an answer overtook the completion");
    }
}

pub fn a_sink_that_stops_or_declines_loses_nothing<T: Transport>(open: impl Open<T>) {
    let ((mut a, mut b, _), mut random) = (Party::pair(open), Random::new(7));
    let flows = [Flow::Continue, Flow::Stop, Flow::Stop, Flow::Decline];
    let mut first = [Flow::Decline; 3].into_iter();
    b.record.flow = Some(Box::new(move || first.next().unwrap_or_else(|| random.pick(&flows))));
    let frames = mixed_frames(7, 400);
    frames.iter().for_each(|frame| _ = a.send(&mut b, frame, Notify::No));
    a.deliver(&mut b, frames.len());
    assert!(b.record.from(a.who) == frames);
}

pub fn a_declined_frame_is_not_reported_as_processed<T: Transport>(open: impl Open<T>) {
    let (mut a, mut b, _) = Party::pair(open);
    a.send(&mut b, b"first", Notify::No);
    a.deliver(&mut b, 1);
    let offered = Arc::new(AtomicBool::new(false));
    let noted = offered.clone();
    b.record.flow = Some(Box::new(move || {
        noted.store(true, SeqCst);
        Flow::Decline
    }));
    a.send(&mut b, b"second", Notify::Processed(7));
    let mut polls = 0;
    until("the frame to be offered", || {
        [&mut a, &mut b].into_iter().for_each(Party::poll);
        polls += usize::from(offered.load(SeqCst));
        polls > 1000
    });
    assert!(a.record.done.is_empty());
    b.record.flow = None;
    until("word of the processing", || {
        [&mut a, &mut b].into_iter().for_each(Party::poll);
        a.record.done == [7]
    });
}

pub fn a_watched_peer_is_found_gone_and_its_tokens_are_void<T: Transport + Send>(
    open: impl Open<T>,
) {
    let (mut a, mut b, peer) = Party::pair(open);
    a.send(&mut b, b"first", Notify::No);
    a.deliver(&mut b, 1);
    a.send(&mut b, b"unread", Notify::Processed(7));
    std::thread::scope(|scope| {
        scope.spawn(move || b.transport.close(Instant::now() + PATIENCE));
        until("word of the loss", || {
            a.transport.watch(peer);
            a.poll();
            !a.record.lost.is_empty()
        });
    });
    let done = a.record.done.len();
    (0..100).for_each(|_| a.poll());
    assert_eq!((&a.record.lost[..], a.record.done.len()), (&[(peer, Fault::Closed)][..], done));
}

pub fn a_full_queue_refuses_and_loses_nothing<T: Transport>(open: impl Open<T>) {
    let (mut a, mut b, peer) = Party::pair(open);
    a.send(&mut b, &0u64.to_le_bytes(), Notify::No);
    a.deliver(&mut b, 1);
    let (mut sent, mut refusals) = (1u64, 0);
    while refusals < 1000 {
        match a.transport.send(peer, &sent.to_le_bytes(), &[0; 1000], Notify::No) {
            Ok(_) => sent += 1,
            Err(_) => refusals += 1,
        }
        assert!(sent < 1 << 16, "a receiver that does not poll takes frames without end");
        a.poll();
    }
    a.send(&mut b, &sent.to_le_bytes(), Notify::No);
    a.deliver(&mut b, sent as usize + 1);
    let numbers = b.record.frames.iter().map(|(_, frame)| frame.first_chunk().copied());
    assert!(numbers.eq((0..=sent).map(|number| Some(number.to_le_bytes()))));
}

/// Returns how many copies went through, for a transport that has no excuse to refuse.
pub fn a_copy_moves_the_right_bytes_or_is_refused<T: Transport>(open: impl Open<T>) -> usize {
    let (mut owner, mut copier, to_copier) = Party::pair(open);
    let (to_owner, mut random, mut copies) = (copier.connect(&owner.address), Random::new(4), 0);
    for token in 0..24 {
        // A transport may register memory only for peers that it is busy with.
        owner.send(&mut copier, &[0; MAX_FRAME], Notify::No);
        owner.deliver(&mut copier, token + 1);
        let (reads, offset, len) =
            (random.percent(50), random.up_to(5000), 1 + random.up_to(200_000));
        let (mut theirs, mut ours) = (random.bytes(offset + len + 9), random.bytes(len + 9));
        // SAFETY: the memory is never freed, and is left alone while a copy is under way.
        let [registered, local] = [&theirs, &ours]
            .map(|bytes| unsafe { Shared::new(bytes.clone().leak().as_mut_ptr(), bytes.len()) });
        let memory = |bytes: Shared, is_source| match is_source {
            true => Memory::Source(bytes.source()),
            false => Memory::Destination(bytes.destination()),
        };
        let Some(key) = owner.transport.register(to_copier, memory(registered, reads)) else {
            continue;
        };
        let (part, token) = (memory(local.part(0, len), !reads), token as Token);
        let is_fallback = copier.transport.limits(to_owner).copy == CopyUse::Fallback;
        let done = match copier.transport.copy(to_owner, part, key, offset as u64, token) {
            Copied::Pending if is_fallback => panic!("a fallback copy was left pending"),
            Copied::Pending => eventually("the end of a copy", || {
                owner.poll();
                copier.poll();
                let done = copier.record.done.contains(&token);
                (done || copier.record.refused.contains(&token)).then_some(done)
            }),
            copied => copied == Copied::Done,
        };
        owner.transport.deregister(to_copier, key);
        let [registered, local] = [registered, local].map(Shared::source);
        let ((target, at, now), source) = match reads {
            true => ((&mut ours, 0, local), &theirs[offset..][..len]),
            false => ((&mut theirs, offset, registered), &ours[..len]),
        };
        // A refusal may leave anything inside the range.
        target[at..][..len].copy_from_slice(if done { source } else { &now.bytes()[at..][..len] });
        assert!(registered.bytes() == theirs && local.bytes() == ours);
        copies += usize::from(done);
    }
    copies
}

pub fn a_close_is_reported_after_every_frame<T: Transport + Send>(open: impl Open<T>) {
    let (mut a, mut b, _) = Party::pair(open);
    let (frames, who) = (mixed_frames(5, 100), a.who);
    frames.iter().for_each(|frame| _ = a.send(&mut b, frame, Notify::No));
    std::thread::scope(|scope| {
        scope.spawn(move || {
            a.transport.close(Instant::now() + PATIENCE);
            drop(a);
        });
        until("word of the close", || {
            b.poll();
            !b.record.lost.is_empty()
        });
    });
    assert!(b.record.from(who) == frames);
    (0..100).for_each(|_| b.poll());
    assert!(matches!(b.record.lost[..], [(_, Fault::Closed)]), "{:?}", b.record.lost);
}

#[derive(Default)]
struct Alarm(AtomicBool);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

pub fn a_sleeper_is_woken_by_a_frame<T: Transport>(open: impl Open<T>) {
    let (mut a, mut b, peer) = Party::pair(open);
    let alarm = Arc::new(Alarm::default());
    let waker = Waker::from(alarm.clone());
    for round in 0..20 {
        let sleep = eventually("leave to sleep", || {
            a.poll();
            b.poll();
            alarm.0.store(false, SeqCst);
            Some(b.transport.arm(&waker)).filter(|sleep| !sleep.is_zero())
        });
        let start = Instant::now();
        until("room for a frame", || {
            a.poll();
            a.transport.send(peer, b"wake up", &[], Notify::No).is_ok()
        });
        // The first sleep may be one that ends by itself.
        until("the sleeper to be woken", || {
            a.poll();
            std::thread::yield_now();
            alarm.0.load(SeqCst) || round == 0 && start.elapsed() >= sleep
        });
        a.deliver(&mut b, round + 1);
    }
}
