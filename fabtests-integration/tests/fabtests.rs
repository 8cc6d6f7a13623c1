//! The unmodified fabtests programs, on shared memory and across two Soft-RoCE hosts.

use fabtests_integration::fabtests::{Case, cases};
use fabtests_integration::{Job, Outcome, lab};

/// Asserts that every case passed, and returns the outcomes of those that send to peers.
fn with_peers<'a>(cases: &[Case], outcomes: &'a [Outcome]) -> Vec<&'a Outcome> {
    assert_eq!(outcomes.len(), 104, "all but one of fabtests 2.1's 105 cases must pass");
    Outcome::assert_all_passed(outcomes);
    cases.iter().zip(outcomes).filter(|(case, _)| case.sends()).map(|(_, it)| it).collect()
}

#[test]
fn every_case_passes_on_shared_memory() {
    let cases = cases();
    let run = |case: &Case| Job::fabtest(case.command).time_limit(60).run();
    let outcomes: Vec<_> = cases.iter().map(run).collect();
    for outcome in with_peers(&cases, &outcomes) {
        outcome.assert_counted("shm_sent");
    }
}

/// The program passes even if it skips a sub-case.
#[test]
fn the_getinfo_test_is_granted_both_kinds_of_progress() {
    Job::fabtest("fi_getinfo_test -s ADDRESS ADDRESS")
        .run()
        .assert_passed()
        .assert_printed("[Test data manual progress]...PASS!")
        .assert_printed("[Test data auto progress]...PASS!");
}

#[test]
#[ignore = "its hundreds of tests take a few minutes"]
fn ubertest_passes_for_every_capability() {
    Job::fabtest("fi_ubertest").time_limit(900).run().assert_passed().assert_counted("shm_sent");
}

/// Its clients exit in mid-transfer and its server never closes, so nobody reports counters.
#[test]
fn a_server_outlives_clients_that_vanish() {
    Job::fabtest("fi_rdm_stress").run().assert_passed();
}

fn pingpongs() -> [Job; 3] {
    ["rdm", "msg", "dgram"].map(|kind| Job::fabtest(&format!("fi_pingpong -e {kind} -c")))
}

#[test]
fn pingpong_finds_its_peer_and_checks_its_data() {
    for job in pingpongs() {
        job.run().assert_passed().assert_counted("shm_sent");
    }
}

/// Runs every case in the lab: those with peers between the hosts, and the rest on host1.
fn across_two_hosts(name: &str, with_peers_on: Option<&str>, alone_on: &str) -> Vec<Outcome> {
    let job = |case: &Case| {
        let job = Job::fabtest(case.command).time_limit(240);
        match if case.has_peers { with_peers_on } else { Some(alone_on) } {
            Some(transports) => job.env("FI_RSMLX_TRANSPORTS", transports),
            None => job,
        }
    };
    lab::run(name, &cases().iter().map(job).collect::<Vec<_>>())
}

#[test]
#[ignore = "104 cases under emulation take many minutes"]
fn every_case_passes_across_two_hosts() {
    let outcomes = across_two_hosts("fabtests-default", None, "ud,rc");
    for outcome in with_peers(&cases(), &outcomes) {
        outcome.assert_counted("ud_sent").assert_zero("tcp_sent");
    }
    assert!(outcomes.iter().any(|it| it.stats().sum("rc_sent") > Some(0)), "no case used RC");
}

#[test]
#[ignore = "104 cases under emulation take many minutes"]
fn every_case_passes_across_two_hosts_on_ud_alone() {
    let outcomes = across_two_hosts("fabtests-ud", Some("ud"), "ud");
    for outcome in with_peers(&cases(), &outcomes) {
        outcome.assert_counted("ud_sent").assert_zero("rc_sent").assert_zero("shm_sent");
    }
}

#[test]
#[ignore = "boots the lab for one program"]
fn pingpong_finds_its_peer_on_another_host() {
    for outcome in lab::run_passing("pingpong", &pingpongs()) {
        outcome.assert_counted("ud_sent").assert_zero("shm_sent");
    }
}
