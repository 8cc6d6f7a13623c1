//! RDMA reads and writes.

use transport::{Access, Buffer, Copied, Notify, Transport, Window};

use crate::end::{End, until};
use crate::one_host::{in_child, limit_locked_memory};

fn filled(len: usize) -> Buffer {
    Buffer::leak((0..=250).collect::<Vec<u8>>().repeat(len.div_ceil(251))).part(0, len)
}

fn blank(len: usize) -> Buffer {
    Buffer::leak(vec![0; len])
}

#[test]
#[ignore = "needs an RDMA device"]
fn copies_move_every_chunk_while_the_owner_does_not_poll() {
    for cache in ["on", "off"] {
        let [(mut a, to_b), (mut b, to_a)] = End::promoted_pair(&format!("MR_CACHE={cache}"));
        let len = (3 << 20) + 17;
        let (source, local, target) = (filled(len), blank(len - 5), blank(len));
        let from = b.verbs.expose(to_a, source, Access::Read).unwrap();
        let into = b.verbs.expose(to_a, target, Access::Write).unwrap();
        assert_eq!(a.verbs.copy(to_b, Access::Read, local, from, 5, 1), Copied::Pending);
        until(|| a.poll().done == [1]);
        assert_eq!(a.verbs.copy(to_b, Access::Write, local, into, 5, 2), Copied::Pending);
        assert_eq!(a.verbs.copy(to_b, Access::Write, filled(5), into, 0, 3), Copied::Pending);
        until(|| a.poll().done == [1, 2, 3]);
        assert!(target.bytes() == source.bytes());
        assert_eq!((a.counter("rdma_reads"), a.counter("rdma_writes")), (1, 2));
        [from, into].into_iter().for_each(|window| b.verbs.conceal(to_a, window));
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn bulk_is_refused_on_ud_and_brings_a_promotion() {
    let [(mut a, to_b), _b] = End::pair("");
    let window = Window { address: 8, key: 0 };
    assert_eq!(a.verbs.copy(to_b, Access::Read, blank(8), window, 0, 1), Copied::Refused);
    assert_eq!(a.verbs.expose(to_b, filled(8), Access::Read), None);
    until(|| a.poll().lost.is_empty() && a.verbs.limits(to_b).prefer_copy);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_closed_window_breaks_the_connection_and_loses_no_frame() {
    let [(mut a, to_b), (mut b, to_a)] = End::promoted_pair("MR_CACHE=off");
    let target = blank(4096);
    let window = b.verbs.expose(to_a, target, Access::Write).unwrap();
    b.verbs.conceal(to_a, window);
    assert_eq!(a.verbs.copy(to_b, Access::Write, filled(4096), window, 0, 1), Copied::Pending);
    until(|| {
        a.send_up_to(to_b, 200, |_| Notify::No);
        b.send_up_to(to_a, 200, |_| Notify::No);
        b.poll();
        a.poll().refused == [1] && a.received() + b.received() == 400
    });
    assert!(a.counter("rc_demoted") > 0 && b.counter("rc_demoted") > 0);
    assert!(target.bytes().iter().all(|byte| *byte == 0));
}

#[test]
#[ignore = "needs an RDMA device"]
fn memory_that_cannot_be_pinned_is_left_to_frames() {
    in_child(|| {
        limit_locked_memory(12 << 10);
        let [(mut a, to_b), (mut b, to_a)] = End::promoted_pair("MR_CACHE=off");
        assert_eq!(b.verbs.expose(to_a, blank(8 << 20), Access::Write), None);
        let window = b.verbs.expose(to_a, filled(1 << 20), Access::Read).unwrap();
        // Take up the rest of the allowance.
        while b.verbs.expose(to_a, blank(128 << 10), Access::Write).is_some() {}
        assert_eq!(a.verbs.copy(to_b, Access::Read, blank(1 << 20), window, 0, 1), Copied::Pending);
        until(|| a.poll().refused == [1]);
        assert!(a.verbs.limits(to_b).prefer_copy);
    });
}
