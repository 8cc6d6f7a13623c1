//! The programs of `api/` on real verbs, with shared memory off.

use std::env;

use fabtests_integration::{Job, Outcome, lab};

/// The programs whose portable cases send messages, but for those that other suites take to the lab.
const PROGRAMS: [&str; 18] = [
    "av",
    "completions",
    "messages",
    "probe",
    "multi_recv",
    "triggers",
    "rma",
    "atomics",
    "misuse",
    "scale",
    "buffers",
    "deaths",
    "departures",
    "guest",
    "floods",
    "network",
    "collectives",
    "shared_av",
];

const MESSAGES: usize = 2;

const SOAK: &str = "mixed_traffic_stays_correct_and_memory_stays_flat";

fn across_hosts(case: &str, transports: &str) -> Job {
    Job::scaled_down("soak", case, transports).env("RSMLX_TEST_REMOTE", "rxe-rsh host2")
}

fn run_every_program(name: &str, transports: &str) -> Vec<Outcome> {
    let jobs = PROGRAMS.map(|program| Job::scaled_down(program, "--lab", transports));
    let outcomes = lab::run_passing(name, &jobs);
    for outcome in &outcomes {
        outcome.assert_printed("passed ").assert_counted("ud_sent");
    }
    outcomes
}

#[test]
#[ignore = "takes minutes under emulation"]
fn every_portable_case_holds_on_ud_alone() {
    let outcomes = run_every_program("api-ud", "ud");
    outcomes[MESSAGES].assert_zero("shm_sent").assert_zero("rc_sent");
}

#[test]
#[ignore = "takes minutes under emulation"]
fn every_portable_case_holds_on_ud_and_rc() {
    let outcomes = run_every_program("api-rc", "ud,rc");
    outcomes[MESSAGES].assert_zero("shm_sent").assert_counted("rc_sent");
}

#[test]
#[ignore = "takes minutes under emulation"]
fn sixty_four_ranks_can_rush_one_that_sleeps() {
    let job = Job::scaled_down("floods", "many_ranks_can_rush_one_that_sleeps", "ud,rc");
    let job = job.env("RSMLX_TEST_RANKS", "64").env("RSMLX_TEST_PATIENCE", "600");
    lab::run_passing("rush", &[job])[0].assert_zero("shm_sent").assert_counted("ud_sent");
}

#[test]
fn match_completion_and_user_ids_hold_on_ud_and_on_rc() {
    let cases = [
        ("completions", "match_complete_waits_for_a_receive_at_every_size"),
        (
            "completions",
            "match_complete_holds_for_injected_claimed_truncated_and_discarded_messages",
        ),
        ("av", "an_id_given_at_insertion_names_the_source_until_the_address_is_removed"),
        ("av", "a_vector_opened_for_ids_names_no_source_until_it_is_given_one"),
    ];
    let jobs =
        ["ud", "ud,rc"].map(|paths| cases.map(|(file, case)| Job::scaled_down(file, case, paths)));
    for outcome in lab::run_passing("levels", jobs.as_flattened()) {
        outcome.assert_zero("shm_sent").assert_counted("ud_sent");
    }
}

#[test]
fn data_survives_loss_between_hosts_up_to_the_last_inject() {
    let jobs = [
        lab::lose_packets(5),
        across_hosts(SOAK, "all"),
        lab::lose_packets(30),
        across_hosts("the_last_injects_before_close_always_arrive", "ud,rc"),
        lab::packets_were_lost(),
        lab::reads_could_be_replayed(),
    ];
    let outcomes = lab::run_passing("lossy", &jobs);
    outcomes[1].assert_counted("shm_sent").assert_counted("ud_sent").assert_zero("tcp_sent");
    outcomes[3].assert_zero("shm_sent").assert_counted("ud_sent");
}

#[test]
#[ignore = "takes ten minutes, or RSMLX_TEST_SECONDS"]
fn a_long_soak_on_lossy_soft_roce_ends_with_flat_memory() {
    let seconds = env::var("RSMLX_TEST_SECONDS").map_or(600, |it| it.parse().expect("a number"));
    let soak = across_hosts(SOAK, "ud,rc").env("RSMLX_TEST_SECONDS", seconds.to_string());
    let jobs = [lab::lose_packets(2), soak.time_limit(seconds + 600), lab::packets_were_lost()];
    let outcomes = lab::run_passing("soak", &jobs);
    print!("{}", outcomes[1].assert_zero("shm_sent").assert_counted("ud_sent").stdout);
}
