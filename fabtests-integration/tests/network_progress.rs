//! Progress while the application is away, between hosts.

use fabtests_integration::stand_in::{Cluster, Profile, assert_no_violation};
use fabtests_integration::{Job, api_program, lab};

/// The cases of a program that suit a network.
fn portable(program: &str, transports: &str) -> Job {
    Job::scaled_down(program, "--lab", transports)
}

#[test]
fn absent_peers_are_served_on_tcp() {
    let outcome = portable("progress", "tcp").run();
    outcome
        .assert_passed()
        .assert_zero("shm_sent")
        .assert_counted("tcp_sent")
        .assert_counted("helper_turns");
}

#[test]
fn absent_peers_are_served_and_regions_are_granted_on_the_stand_in() {
    for program in ["progress", "direct"] {
        let command = format!("standin 0 run '{}' --lab", api_program(program).display());
        let job =
            Cluster::new(Profile::ConnectX6, 1).shell(&command).env("FI_RSMLX_TRANSPORTS", "ud,rc");
        let outcome = job.env("RSMLX_TEST_SMALL", "1").run();
        outcome.assert_passed().assert_zero("shm_sent").assert_counted("ud_sent");
        assert_no_violation(&outcome);
    }
}

#[test]
fn a_stopped_target_is_read_and_written_on_soft_roce() {
    lab::run_passing("direct", &[portable("direct", "ud,rc")])[0].assert_counted("rma_direct");
}

#[test]
#[ignore = "takes minutes under emulation"]
fn absent_peers_are_served_on_soft_roce() {
    for outcome in
        lab::run_passing("absent", &["ud", "ud,rc"].map(|paths| portable("progress", paths)))
    {
        outcome.assert_zero("shm_sent").assert_counted("ud_sent").assert_counted("helper_turns");
    }
}
