//! The transport on TCP alone, over loopback.

#[allow(dead_code, reason = "the lab's tests use the rest")]
#[path = "lab/end.rs"]
mod end;
#[path = "lab/logged.rs"]
mod logged;

use transport::{Fault, Notify, Transport};

use end::{End, opener, read, until};

const IPV4: &str = "TRANSPORTS=tcp NETWORK=127.0.0.1";

mod ipv4 {
    transport::contract_tests!(open: super::opener(super::IPV4));
}

mod ipv6 {
    transport::contract_tests!(open: super::opener("TRANSPORTS=tcp NETWORK=::1"));
}

#[test]
fn a_long_read_goes_by_tcp() {
    let mut pair = End::promoted_pair(IPV4);
    assert!(read(&mut pair, 4 << 20));
    assert_eq!(
        ["tcp_reads", "rdma_reads", "ud_packets", "rc_packets"].map(|name| pair[0].0.counter(name)),
        [1, 0, 0, 0]
    );
}

#[test]
fn more_peers_than_connections_lose_nothing() {
    const FRAMES: usize = 300;
    let mut hub = End::open(&format!("{IPV4} TCP_CONNECTIONS=3"));
    let mut spokes = Vec::from_iter((0..12).map(|_| {
        let mut spoke = End::open(IPV4);
        (hub.connect(&spoke.address), spoke.connect(&hub.address), spoke)
    }));
    until(|| {
        spokes.iter_mut().fold(true, |all, (there, back, spoke)| {
            hub.send_up_to(*there, FRAMES, Notify::Arrived);
            spoke.send_up_to(*back, FRAMES, |_| Notify::No);
            assert_eq!((&hub.poll().lost, &spoke.poll().lost), (&vec![], &vec![]));
            all & (spoke.received() == FRAMES)
        }) && hub.received() == FRAMES * spokes.len()
    });
    assert!(hub.counter("tcp_connections") >= spokes.len() as u64);
}

#[test]
fn a_peer_that_has_ended_is_found_out_without_a_time_out() {
    for (has_met, cause) in [(false, Fault::Gone), (true, Fault::Died)] {
        let [(mut end, peer), (mut other, _)] = End::pair(IPV4);
        if has_met {
            end.send_up_to(peer, 1, Notify::Arrived);
            until(|| other.poll().lost.is_empty() && !end.poll().done.is_empty());
        }
        drop(other);
        end.verbs.watch(peer);
        until(|| !end.poll().lost.is_empty());
        assert_eq!(end.heard.lost, [cause]);
    }
}
