//! `doctor` tries every port and subnet that an endpoint would use, and TCP.

use fabtests_integration::stand_in::Profile::{ConnectX6, ConnectX6Roce};

use super::two_hosts::{on_ethernet, on_the_stand_in};
use crate::doctor;

#[test]
fn each_subnet_of_each_port_is_opened() {
    let commands = "standin $(rail 0 10.77.1.1) add-address 10.77.2.1; rsmlx doctor";
    let outcome = on_the_stand_in(ConnectX6Roce, commands).run();
    let opened = Vec::from_iter(outcome.stdout.lines().filter(|line| line.contains(" opens, at ")));
    assert_eq!(opened.len(), 3, "{outcome}");
    for (line, ip) in opened.iter().zip(["10.77.0.1,", "10.77.1.1,", "10.77.2.1,"]) {
        assert!(line.starts_with("ok") && line.contains(ip), "{outcome}");
    }
    outcome.assert_ends(0, &["used for striping or failover", "rsmlx works on this host.\n"]);
}

#[test]
fn a_name_that_matches_nothing_is_named_beside_one_that_works() {
    let commands = "ours=$(rail 0); export FI_RSMLX_{DEVICE=RAIL1,NETWORK=link0}
        FI_RSMLX_DEVICE+=,rail1:2,rail7 FI_RSMLX_NETWORK+=,link9,10.9.0.0/16 rsmlx doctor";
    let outcome = on_the_stand_in(ConnectX6, commands).run();
    let names = ["names rail1:2, ", "names rail7, ", "names link9, ", "names 10.9.0.0/16, "];
    outcome.assert_ends(0, &names);
    assert_eq!(outcome.stdout.matches("WARNING").count(), names.len(), "{outcome}");
}

#[test]
fn the_addresses_that_peers_are_told_are_listed() {
    let outcome = on_the_stand_in(ConnectX6, "link 1; FI_RSMLX_TCP_PORTS=4000-4009 rsmlx doctor");
    let told = "a port from 4000 to 4009, and tells its peers 10.77.0.1/24, 10.77.1.1/24\n";
    outcome.run().assert_ends(0, &[told, "first contact can use only 10.77.0.1,"]);
}

#[test]
fn what_stands_in_the_way_of_tcp_is_named() {
    let unprivileged = "FI_RSMLX_TCP_PORTS=80 setpriv --bounding-set -net_bind_service";
    for (prelude, finding) in [
        ("ulimit -n 1024;", "ok descriptors: `ulimit -n` is 1024"),
        ("ulimit -n 256;", "warning descriptors: `ulimit -n` is 256"),
        ("ulimit -n 256; FI_RSMLX_TCP_CONNECTIONS=8", "ok descriptors"),
        ("FI_RSMLX_NETWORK=absent0", "warning TCP: no running interface has an address in"),
        (unprivileged, "warning TCP: no TCP port from 80 to 80 can be had"),
        ("FI_RSMLX_TRANSPORTS=shm,ud", "note TCP: FI_RSMLX_TRANSPORTS rules out tcp"),
        ("FI_RSMLX_TRANSPORTS=tcp", "ok TCP"),
    ] {
        doctor(prelude).assert_passed().assert_printed("usable=true").assert_printed(finding);
    }
}

#[test]
fn a_peer_adds_the_findings_of_ping() {
    let outcome = on_ethernet(r#"rsmlx doctor --rsh "$RSH" --peer far | tr -s ' '"#).run();
    outcome.assert_ends(0, &["note UD to far", "ok TCP to far", "ok job to far"]);
}
