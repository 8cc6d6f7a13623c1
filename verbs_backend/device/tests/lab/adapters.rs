//! The choice among real adapters, their events, and a peer to which there is no route.

use verbs_device::*;

use crate::loopback::best_port;
use crate::{eventually, sh};

/// A second adapter, on the dummy interface spare0, which sorts before the lab's own.
struct Spare;

impl Spare {
    fn add() -> Self {
        assert!(std::env::var_os("RXE_LAB_HOSTS").is_some(), "this changes the host's network");
        sh("ip link add spare0 type dummy; rdma link add a_spare type rxe netdev spare0");
        Self
    }

    fn verdict(&self) -> String {
        choose(&survey(), &Wanted::default()).verdicts[0].to_string()
    }

    #[track_caller]
    fn comes_to_be(&self, reason: &str) {
        eventually(|| self.verdict().contains(reason).then_some(()));
        assert_eq!(best_port().device, "rxe0");
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        sh("rdma link delete a_spare; ip link delete spare0");
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_ipv4_gid_is_chosen_over_the_link_local_one() {
    let port = best_port();
    assert_eq!(port.to_string(), "rxe0:1 (RoCE v2 10.77.0.1, pkey 0xffff, MTU 4096)");
    assert_eq!(port.gid_indices, [(GidKind::RoceV2, 1)]);
    let host = survey();
    let netdev = host.adapters[0].ports[0].gids[1].netdev.as_ref().unwrap();
    assert_eq!((netdev.name.as_str(), netdev.prefix_len), ("eth0", 120));
    assert_eq!(host.nodes.iter().filter(|node| node.cpus.contains(host.cpu)).count(), 1);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_dead_adapter_is_passed_over_however_alive_it_looks() {
    let spare = Spare::add();
    // With one guest the live interface is a dummy too, so make it look as a real one does.
    sh("ip link set eth0 arp on");
    spare.comes_to_be("a_spare:1: the link is down");
    sh("ip link set spare0 up");
    spare.comes_to_be("rxe0:1 leads to other hosts");
    sh("ip link set spare0 arp on");
    spare.comes_to_be("rxe0:1, which has more than a link-local address");
    sh("ip address add 10.99.0.1/24 dev spare0");
    spare.comes_to_be("rxe0:1, which is on a subnet with a lower number");
    sh("ip link set spare0 arp off; ip address add 10.1.0.1/24 dev spare0");
    spare.comes_to_be("rxe0:1 leads to other hosts");
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_port_reports_going_down_and_coming_back() {
    let _spare = Spare::add();
    sh("ip link set spare0 up; ip address add 10.99.0.1/24 dev spare0");
    let devices = &[settings::Device { name: "a_spare".into(), port: None }];
    let wanted = Wanted { devices, ..Wanted::default() };
    let port = Port::open(&eventually(|| choose(&survey(), &wanted).chosen.ok())).unwrap();
    for (state, event) in [("down", Event::PortDown), ("up", Event::PortUp)] {
        sh(&format!("ip link set spare0 {state}"));
        eventually(|| port.next_event().filter(|&next| next == event));
        assert_eq!(port.is_active(), event == Event::PortUp);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_peer_with_no_route_is_unreachable() {
    let port = Port::open(&best_port()).unwrap();
    let mut route = route(port.local(), &port.local().address).unwrap();
    route.global.as_mut().unwrap().gid = "::ffff:10.88.0.2".parse().unwrap();
    let error = AddressHandle::new(&port, &route).err().unwrap();
    assert_eq!(error.fault(), transport::Fault::Unreachable, "{error}");
}
