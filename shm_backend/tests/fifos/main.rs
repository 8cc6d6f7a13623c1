//! Shared memory keeps the contract of every transport, whichever FIFOs its frames take.

mod segment_fuzzer;

use std::time::Instant;

use shm_backend::Shm;
use transport::contract::{self, Party, mixed_frames, until};
use transport::sim::Random;
use transport::{Fault, Flow, Identity, Notify, Transport};

use segment_fuzzer::{BUFFERS, RINGS};

fn open(who: Identity) -> Shm {
    Shm::open(who, true).unwrap()
}

transport::contract_tests!(open: open);

/// Sends enough short frames to look for a ring.
fn be_busy(sender: &mut Party<Shm>, receiver: &mut Party<Shm>) {
    (0..40).for_each(|_| _ = sender.send(receiver, b"busy", Notify::No));
    while receiver.transport.poll(&mut receiver.record) {}
}

/// A receiver whose rings are all held, and the holders.
fn with_every_ring_held() -> (Party<Shm>, Vec<Party<Shm>>) {
    let mut receiver = Party::open(&mut open);
    let mut holders: Vec<_> = (0..RINGS).map(|_| Party::open(&mut open)).collect();
    holders.iter_mut().for_each(|holder| be_busy(holder, &mut receiver));
    assert!(holders.iter().all(|holder| holder.counter("shm_rings") == 1));
    (receiver, holders)
}

#[test]
fn copies_go_through_within_a_process_unless_they_are_turned_off() {
    assert!(contract::a_copy_moves_the_right_bytes_or_is_refused(open) > 0);
    let without = |who| Shm::open(who, false).unwrap();
    assert_eq!(contract::a_copy_moves_the_right_bytes_or_is_refused(without), 0);
}

#[test]
fn order_holds_across_ring_and_inbox_while_rings_come_and_go() {
    let (mut a, mut b, _) = Party::pair(open);
    let (frames, mut random) = (mixed_frames(1, 5000), Random::new(1));
    for frame in &frames {
        a.send(&mut b, frame, Notify::No);
        match random.up_to(99) {
            0 => (0..2).for_each(|_| a.transport.tick(Instant::now())),
            1..4 => b.poll(),
            _ => {}
        }
    }
    a.deliver(&mut b, frames.len());
    assert!(b.record.from(a.who) == frames);
    assert!(a.counter("shm_rings") > 10 && b.counter("shm_malformed") == 0);
}

#[test]
fn order_holds_whichever_frames_a_poll_stops_at_or_declines() {
    let (mut a, mut b, _) = Party::pair(open);
    let (mut random, mut theirs, mut frames) = (Random::new(2), Random::new(3), Vec::new());
    let flows = [Flow::Continue, Flow::Continue, Flow::Continue, Flow::Stop, Flow::Decline];
    b.record.flow = Some(Box::new(move || theirs.pick(&flows)));
    for number in 0..20_000u32 {
        let most = random.pick(&[60, 60, 60, 60, 60, 60, 200, 2000]);
        frames.push([&number.to_le_bytes()[..], &vec![number as u8; random.up_to(most)]].concat());
        a.send(&mut b, &frames[number as usize], Notify::No);
        if random.up_to(9) == 0 {
            while b.transport.poll(&mut b.record) {}
        }
    }
    a.deliver(&mut b, frames.len());
    assert!(b.record.from(a.who) == frames);
    assert_eq!((a.counter("shm_rings") > 0, b.counter("shm_malformed")), (true, 0));
}

#[test]
fn order_holds_past_the_wrap_of_the_sequence() {
    let (mut a, mut b, _) = Party::pair(open);
    let frames: Vec<_> = (0..140_000u32).map(u32::to_le_bytes).collect();
    frames.iter().for_each(|frame| _ = a.send(&mut b, frame, Notify::No));
    a.deliver(&mut b, frames.len());
    assert!(b.record.from(a.who) == frames);
}

#[test]
fn more_busy_senders_than_rings_all_get_through_from_their_own_threads() {
    let mut receiver = Party::open(&mut open);
    let (address, senders) = (receiver.address, 0..2 * RINGS as u64);
    let send = move |seed| {
        let mut sender = Party::open(&mut open);
        let to = sender.connect(&address);
        for frame in mixed_frames(seed, 300) {
            while sender.transport.send(to, &frame[..], &[], Notify::No).is_err() {
                sender.poll();
                std::thread::yield_now();
            }
        }
        (sender, seed)
    };
    let threads: Vec<_> = senders.map(|seed| std::thread::spawn(move || send(seed))).collect();
    until("every frame", || {
        receiver.poll();
        receiver.record.frames.len() == 300 * threads.len()
    });
    for (sender, seed) in threads.into_iter().map(|thread| thread.join().unwrap()) {
        assert!(receiver.record.from(sender.who) == mixed_frames(seed, 300));
    }
}

#[test]
fn an_idle_ring_goes_to_a_busier_sender() {
    let ((mut receiver, mut holders), mut late) = (with_every_ring_held(), Party::open(&mut open));
    be_busy(&mut late, &mut receiver);
    assert_eq!(late.counter("shm_rings"), 0);
    (0..2).for_each(|_| holders[0].transport.tick(Instant::now()));
    receiver.poll();
    be_busy(&mut late, &mut receiver);
    assert_eq!((late.counter("shm_rings"), receiver.record.from(late.who).len()), (1, 80));
}

#[test]
fn a_sender_that_goes_without_a_word_is_found_out_and_loses_its_ring() {
    let ((mut receiver, mut holders), mut late) = (with_every_ring_held(), Party::open(&mut open));
    holders[0].send(&mut receiver, b"last words", Notify::No);
    let (who, peer) = (holders[0].who, receiver.connect(&holders[0].address));
    // Attaches its segment, which would otherwise vanish with the news that it is closed.
    receiver.transport.watch(peer);
    holders.remove(0);
    receiver.transport.watch(peer);
    receiver.poll();
    assert_eq!(receiver.record.lost, [(peer, Fault::Closed)]);
    assert_eq!(receiver.record.from(who).last().unwrap(), b"last words");
    be_busy(&mut late, &mut receiver);
    assert_eq!(late.counter("shm_rings"), 1);
}

#[test]
fn a_close_is_told_from_a_death_even_if_the_inbox_had_no_room_for_the_disconnect() {
    let (mut a, mut b, peer) = Party::pair(open);
    b.connect(&a.address);
    while a.transport.send(peer, b"filler", &[], Notify::No).is_ok() {}
    a.transport.close(Instant::now());
    drop(a);
    until("word of the close", || {
        b.poll();
        !b.record.lost.is_empty()
    });
    assert_eq!(b.record.lost[0].1, Fault::Closed);
}

/// Sends long frames until there is no room, and returns them.
fn flood(sender: &mut Party<Shm>, receiver: &Party<Shm>) -> Vec<Vec<u8>> {
    let to = sender.connect(&receiver.address);
    let frames = (0..).map(|number| vec![number; 16_000]);
    frames
        .take_while(|frame| sender.transport.send(to, &frame[..], &[], Notify::No).is_ok())
        .collect()
}

/// What an inbox holds of those frames.
const IN_THE_INBOX: usize = 7;

/// Two that have each sent the other a frame, and have read it.
fn introduce(a: &mut Party<Shm>, b: &mut Party<Shm>) {
    a.send(b, b"hello", Notify::No);
    b.send(a, b"hello", Notify::No);
    [a, b].into_iter().for_each(Party::poll);
}

#[test]
fn long_frames_outlive_their_sender_in_either_segment() {
    for (answered, buffers) in [(false, BUFFERS), (true, 2 * BUFFERS)] {
        let (mut a, mut b, _) = Party::pair(open);
        if answered {
            introduce(&mut a, &mut b);
        }
        let (who, frames) = (a.who, flood(&mut a, &b));
        assert_eq!(frames.len(), buffers + IN_THE_INBOX);
        drop(a);
        while b.transport.poll(&mut b.record) {}
        assert!(b.record.from(who)[usize::from(answered)..] == frames);
    }
}

#[test]
fn buffers_held_by_a_peer_block_nobody_and_come_back_when_it_goes() {
    let (mut owner, mut sleeper, peer) = Party::pair(open);
    introduce(&mut owner, &mut sleeper);
    flood(&mut owner, &sleeper);
    let mut other = Party::open(&mut open);
    assert_eq!(flood(&mut other, &owner).len(), IN_THE_INBOX);
    other.deliver(&mut owner, IN_THE_INBOX);

    drop(sleeper);
    owner.transport.watch(peer);
    while owner.transport.poll(&mut owner.record) {}
    assert_eq!(owner.record.lost, [(peer, Fault::Closed)]);
    assert_eq!(flood(&mut other, &owner).len(), BUFFERS + IN_THE_INBOX);
}

#[test]
fn a_long_stream_waits_for_its_own_buffers_but_not_for_those_of_others() {
    let (mut owner, mut first, _) = Party::pair(open);
    let mut second = Party::open(&mut open);
    let streamed = [&mut first, &mut second].map(|sender| {
        sender.send(&mut owner, b"hello", Notify::No);
        let to = sender.connect(&owner.address);
        let body = vec![0; sender.transport.limits(to).long_chunk];
        (0..).take_while(|_| sender.transport.send(to, b"more", &body, Notify::No).is_ok()).count()
    });
    assert_eq!(streamed, [BUFFERS, 3]);
}

#[test]
fn a_descriptor_that_finds_no_room_leaves_its_buffer_free() {
    let (mut a, mut b, peer) = Party::pair(open);
    while a.transport.send(peer, b"filler", &[], Notify::No).is_ok() {}
    assert!((0..2 * BUFFERS).all(|_| flood(&mut a, &b).is_empty()));
    while b.transport.poll(&mut b.record) {}
    assert_eq!(flood(&mut a, &b).len(), BUFFERS + IN_THE_INBOX);
}

#[test]
fn garbage_in_a_segment_causes_no_panic_and_no_hang() {
    let malformed: u64 =
        (0..300).map(|seed| segment_fuzzer::corrupt(&Random::new(seed).bytes(2400))).sum();
    assert!(malformed > 100, "the garbage was never read: {malformed}");
}

#[test]
fn a_ring_whose_head_is_forged_to_wrap_causes_no_panic() {
    for below_the_wrap in 0..24 {
        let (forge_head, send_16) =
            ([15, 0, 255, 6, below_the_wrap, 0, 0, 0], [0, 16, 0, 255, 0, 0, 0, 0]);
        let script = [forge_head, send_16, send_16, send_16];
        assert_eq!(segment_fuzzer::corrupt(script.as_flattened()), 0);
    }
}
