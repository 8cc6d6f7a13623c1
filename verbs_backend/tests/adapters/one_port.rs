//! One port: the adapters' quirks, and what can happen to it.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use standin::{Fabric, Neighbours, Profile, QpType, preloaded};
use transport::{Fault, Notify, Transport};

use crate::end::until;
use crate::{Pair, assert_logged, on_each, open, roce};

#[test]
fn every_adapter_carries_frames_by_ud_and_rc_and_reads_with_no_empty_write() {
    on_each(Profile::ALL.into_iter().chain([Profile::SoftRoce]), |fabric, profile| {
        Pair::new(fabric, "TRANSPORTS=ud").exchange(1000);
        let mut pair = Pair::busy(fabric, "");
        pair.exchange(1000);
        assert!(pair.read(3 << 20));

        let counted = fabric.counters();
        assert!(counted.rc_sends > 1000, "{counted}");
        assert_eq!((counted.refusals, counted.not_ready, counted.no_receive_drops), (0, 0, 0));
        assert_eq!(counted.zero_length_writes, 0);
        // That is 6 chunks, and on Soft-RoCE a short read follows each.
        assert_eq!(counted.rdma_reads, if profile == Profile::SoftRoce { 12 } else { 6 });
    });
}

#[test]
fn packets_have_the_ports_traffic_class_unless_the_user_names_one() {
    preloaded(|| {
        for (changes, level, class) in [("", 0, 162), ("SERVICE_LEVEL=5 TRAFFIC_CLASS=96", 5, 96)] {
            let fabric = Fabric::new(Profile::ConnectX6Roce, 2);
            fabric.hosts().for_each(|host| host.set_traffic_class(Some(162)));
            Pair::busy(&fabric, changes).exchange(100);
            let counted = fabric.counters();
            assert_eq!(
                (counted.service_levels, counted.traffic_classes),
                ([level].into(), [class].into())
            );
        }
    });
}

#[test]
fn failed_ud_queue_pairs_come_back_under_their_address_where_the_adapter_allows() {
    on_each(Profile::ALL, |fabric, profile| {
        let mut pair = Pair::new(fabric, "TRANSPORTS=ud");
        pair.exchange(100);
        fabric.host(0).fail_queue_pairs(QpType::Ud);
        pair.exchange(100);
        if profile == Profile::E810 {
            return assert_logged("has replaced UD queue pair");
        }
        let (mut newcomer, (first, _)) = (open(fabric, 2, ""), &mut pair.0[0]);
        let peer = newcomer.connect(&first.address);
        newcomer.send_up_to(peer, 1, |_| Notify::No);
        until(|| newcomer.poll().lost.is_empty() && first.poll().frames.len() == 2);
    });
}

#[test]
fn failed_connections_are_cleared_away_and_lose_no_receive_buffer() {
    on_each(Profile::ALL, |fabric, _| {
        let mut pair = Pair::busy(fabric, "TRANSPORTS=rc");
        for round in 0..20 {
            let total = pair.0[0].0.received() + 16;
            pair.0
                .iter_mut()
                .for_each(|(end, peer)| _ = end.send_up_to(*peer, total, Notify::Arrived));
            fabric.host(round % 2).fail_queue_pairs(QpType::Rc);
            pair.exchange(100);
            until(|| {
                pair.0.iter_mut().for_each(|(end, _)| _ = end.poll());
                fabric.counters().rc_queue_pairs == 2
            });
        }
        pair.exchange(2000);
        assert_eq!(fabric.counters().not_ready, 0);
    });
}

#[test]
fn a_fatal_event_ends_every_session_and_refuses_new_ones() {
    on_each(Profile::ALL, |fabric, _| {
        let (mut pair, other) = (Pair::busy(fabric, ""), open(fabric, 2, ""));
        fabric.host(0).raise_fatal();
        assert_eq!(pair.loss(), Fault::AdapterFailed);
        assert_logged("fatal error");
        assert_eq!(pair.0[0].0.verbs.connect(&other.address), Err(Fault::AdapterFailed));
        pair.0[0].0.close();
    });
}

#[test]
fn traffic_follows_a_new_lid_gid_or_partition_index() {
    on_each(Profile::ALL, |fabric, profile| {
        let (mut pair, host) = (Pair::busy(fabric, ""), fabric.host(0));
        if let Some(address) = host.address() {
            let index = host.gid_index();
            host.remove_address();
            host.add_address(address);
            assert_ne!(host.gid_index(), index);
            pair.exchange(100);
            host.change_address(Ipv4Addr::new(10, 77, 0, 99));
        } else {
            let key = profile.model().limits.partitions.iter().find(|&&key| key & 0x8000 != 0);
            host.set_partitions(&[0x1234, 0x1235, 0x1236, *key.unwrap()]);
            pair.exchange(100);
            host.set_lid(99);
        }
        pair.exchange(100);
        assert_logged("LID or GID");
        pair.promote();
    });
}

#[test]
fn an_address_that_does_not_come_back_is_named() {
    on_each([Profile::ConnectX6Roce], |fabric, _| {
        let mut pair = Pair::busy(fabric, "");
        fabric.host(0).remove_address();
        assert_eq!(pair.loss(), Fault::Readdressed);
        assert_logged("GID");
    });
}

#[test]
fn other_peers_are_served_while_a_neighbour_is_looked_up() {
    on_each(roce().take(1), |fabric, _| {
        let (mut pair, mut late) = (Pair::new(fabric, "TRANSPORTS=ud"), open(fabric, 2, ""));
        pair.exchange(10);
        let handles = fabric.host(0).counters().address_handles;
        fabric.host(0).set_neighbours(Neighbours::Slow(Duration::from_secs(3)));
        let first = &mut pair.0[0].0;
        let peer = first.connect(&late.address);
        first.send_up_to(peer, 1, |_| Notify::No);
        pair.exchange(100);
        assert_eq!(fabric.host(0).counters().address_handles, handles);
        until(|| late.poll().frames.values().sum::<usize>() == 1);
    });
}

#[test]
fn a_neighbour_may_leave_many_look_ups_unanswered() {
    on_each(roce().take(1), |fabric, _| {
        fabric.host(0).set_neighbours(Neighbours::TimeOut(Duration::from_millis(100)));
        let (mut pair, start) = (Pair::new(fabric, ""), Instant::now());
        let (end, peer) = &mut pair.0[0];
        end.send_up_to(*peer, 1, Notify::Arrived);
        // Longer than any other outage is ridden out.
        while start.elapsed() < Duration::from_secs(8) {
            assert_eq!(end.poll().lost, []);
            std::thread::sleep(Duration::from_millis(10));
        }
        fabric.host(0).set_neighbours(Neighbours::Normal);
        pair.exchange(100);
    });
}
