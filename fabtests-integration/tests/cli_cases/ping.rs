//! `ping` tries each path by itself, and passes only if none is dead.

use fabtests_integration::Outcome;
use fabtests_integration::stand_in::Profile::{self, ConnectX6, ConnectX6Roce};

use super::two_hosts::{on_ethernet, on_the_stand_in};

const PING: &str = r#"rsmlx ping --rsh "$RSH" --timeout 500ms far"#;
const TWO_RAILS: &str = "link 1; ours=$(rail 0 10.77.1.1) theirs=$(rail 1 10.77.1.2)";

fn by_ethernet(first: &str) -> Outcome {
    on_ethernet(&format!("{first}\n{PING}")).run()
}

fn by_adapters(profile: Profile, first: &str) -> Outcome {
    on_the_stand_in(profile, &format!("{first}\n{PING}")).run()
}

/// `verdicts` has the path and the verdict of every finding, in order.
#[track_caller]
fn assert_finds(outcome: &Outcome, status: i32, verdicts: &str, texts: &[&str]) {
    let findings = outcome.stdout.lines().filter(|line| !line.starts_with(' '));
    let found = findings.map(|line| Vec::from_iter(line.split_whitespace().take(2)).join(" "));
    assert_eq!(Vec::from_iter(found).join(", "), verdicts, "{outcome}");
    outcome.assert_ends(status, texts);
}

#[test]
fn hosts_with_no_adapter_pass_by_each_tcp_address() {
    let outcome = by_ethernet(
        "link 1
        ip address add fd00::1/64 dev link1 nodad; far ip address add fd00::2/64 dev link1 nodad",
    );
    let texts = ["to   10.77.0.2 on", "to   10.77.1.2 on", "to   fd00::2 on", "would use TCP\n"];
    assert_finds(&outcome, 0, "UD note, TCP ok, TCP ok, TCP ok, job ok", &texts);
    outcome.assert_counted("tcp_sent").assert_zero("shm_sent");
}

#[test]
fn a_dead_network_beside_a_working_one_fails() {
    let outcome =
        by_ethernet("link 1; ip neighbour add 10.77.1.2 lladdr 02:00:00:00:00:09 dev link1");
    let texts = ["far listens, but the link drops TCP packets", "do without what failed above"];
    assert_finds(&outcome, 1, "UD note, TCP ok, TCP FAILED, job note", &texts);
}

#[test]
fn an_address_that_no_job_needs_is_no_fault() {
    let outcome = by_ethernet(
        "far ip address add 10.88.0.2/24 dev link0
        ip address add 172.17.0.1/16 dev link0; far ip address add 172.17.0.1/16 dev link0",
    );
    let texts = ["10.88.0.2 on far is on no subnet of this host", "this host has it too"];
    assert_finds(&outcome, 0, "UD note, TCP ok, TCP note, TCP note, job ok", &texts);
}

#[test]
fn hosts_with_no_path_fail_and_the_cause_is_named() {
    for (first, verdicts, cause) in [
        ("ip route delete 10.77.0.0/24", "UD note, TCP FAILED, job FAILED", "no route leads to"),
        (
            "export FI_RSMLX_NETWORK=10.77.0.1",
            "UD note, TCP FAILED, job FAILED",
            "far: no running interface has an address in FI_RSMLX_NETWORK",
        ),
        ("export FI_RSMLX_TRANSPORTS=shm,ud", "UD note, TCP note, job FAILED", "rules out tcp"),
        ("RSH=false", "UD FAILED, RC FAILED, TCP FAILED", "far: the test did not start"),
    ] {
        assert_finds(&by_ethernet(first), 1, verdicts, &[cause]);
    }
}

#[test]
fn each_rail_is_tried_and_a_job_would_use_both() {
    let outcome = by_adapters(ConnectX6Roce, TWO_RAILS);
    let texts = ["to   rail1:1 (RoCE v1 and v2 10.77.1.2", "long messages over several ports"];
    assert_finds(&outcome, 0, "UD ok, RC ok, UD ok, RC ok, TCP ok, TCP ok, job ok", &texts);
    outcome.assert_counted("ud_sent").assert_counted("rc_sent").assert_counted("tcp_sent");
}

#[test]
fn a_dead_rail_beside_a_working_one_fails() {
    let outcome = by_adapters(ConnectX6Roce, &format!("{TWO_RAILS}; standin $theirs lose 1 1"));
    let verdicts = "UD ok, RC ok, UD FAILED, RC FAILED, TCP ok, TCP ok, job note";
    assert_finds(&outcome, 1, verdicts, &["the link drops UD packets", "would use RDMA, and do"]);

    let outcome = by_adapters(ConnectX6, "ours=$(rail 0) theirs=$(rail 1); standin $theirs down");
    let verdicts = "UD ok, RC ok, UD ok, RC ok, UD FAILED, TCP ok, job note";
    assert_finds(
        &outcome,
        1,
        verdicts,
        &["this host uses rail1:1, and far cannot: the link is down"],
    );
}

#[test]
fn a_subnet_that_only_one_host_has_is_no_fault() {
    let outcome = by_adapters(ConnectX6Roce, "ours=$(rail 0 10.66.0.1)");
    let texts = ["far has no port on its subnet", "would use RDMA\n"];
    assert_finds(&outcome, 0, "UD ok, RC ok, UD note, TCP ok, job ok", &texts);
}

#[test]
fn tcp_hides_no_broken_rdma() {
    for (first, cause) in [
        ("standin all lose 1 1", "the link drops UD packets"),
        ("standin 1 down", "far: no RDMA port is usable"),
        ("standin 1 unplug", "far: no RDMA adapter"),
        ("standin 1 partitions 8002", "they are in different partitions"),
    ] {
        let verdicts = "UD FAILED, RC FAILED, TCP ok, job SLOW";
        assert_finds(&by_adapters(ConnectX6, first), 1, verdicts, &[cause, "would use TCP, which"]);
    }
}

#[test]
fn an_adapter_that_only_the_kernel_shows_is_a_fault() {
    let outcome = by_ethernet("mount -t tmpfs made /sys/class; mkdir -p /sys/class/infiniband/a0");
    let cause = "though /sys/class/infiniband lists one";
    assert_finds(&outcome, 1, "UD FAILED, RC FAILED, TCP ok, job SLOW", &[cause]);
}

#[test]
fn tcp_alone_passes_where_it_is_asked_for() {
    let outcome = by_adapters(ConnectX6, "export FI_RSMLX_TRANSPORTS=shm,tcp");
    assert_finds(&outcome, 0, "UD note, TCP ok, job ok", &["rules out ud and rc"]);
}

#[test]
fn paths_that_first_contact_cannot_find_do_not_save_a_job() {
    // An InfiniBand port leaves room in an address for one IPv4 address.
    let first = "link 1; ip neighbour add 10.77.0.2 lladdr 02:00:00:00:00:09 dev link0
        standin all lose 1 1";
    let verdicts = "UD FAILED, RC FAILED, TCP FAILED, TCP ok, job FAILED";
    assert_finds(&by_adapters(ConnectX6, first), 1, verdicts, &["first contact fails"]);
}
