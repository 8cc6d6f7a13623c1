//! A checked job of messages, puts and atomics across two Soft-RoCE hosts that have two adapters
//! each, with no setting. `ci/lab-cuts` cuts the links, and sees to it that both carry the job.

use fabtests_integration::{Job, Mpi, Outcome, lab, root};

const ADAPTERS: u32 = 2;

fn run(name: &str, jobs: &[Job]) -> Vec<Outcome> {
    let outcomes = lab::run_with_adapters(ADAPTERS, name, jobs);
    Outcome::assert_all_passed(&outcomes);
    outcomes
}

fn mixed(mpi: Mpi, ranks: u32) -> Job {
    Job::mpi(mpi, ranks, "mixed").time_limit(240)
}

fn with_cuts(job: Job, count: u32, seed: u32) -> Job {
    let job = job.under([count, seed].map(|number| number.to_string()));
    job.under([root().join("ci/lab-cuts")]).time_limit(240 + 30 * count)
}

fn warnings(outcome: &Outcome) -> usize {
    outcome.assert_printed("PASS mixed");
    assert!(!outcome.output().contains("rsmlx error"), "an error was logged\n{outcome}");
    outcome.output().matches("rsmlx warning").count()
}

#[track_caller]
fn assert_striped_undisturbed(outcome: &Outcome) {
    assert_eq!(warnings(outcome), 0, "{outcome}");
    outcome.assert_printed("both links are in use").assert_counted("rdma_striped");
    outcome.assert_zero("tcp_sent").assert_zero("failovers");
}

#[track_caller]
fn assert_outlasted(outcome: &Outcome, cuts: u32) {
    let most = ADAPTERS as usize * outcome.stats().endpoints();
    assert!((1..=most).contains(&warnings(outcome)), "not one warning for a port\n{outcome}");
    outcome.assert_printed(&format!("cut {cuts},")).assert_printed("in use at the end");
    outcome.assert_counted("failovers").assert_counted("rdma_striped").assert_zero("tcp_sent");
}

#[track_caller]
fn assert_fell_to_tcp(outcome: &Outcome, ranks: usize) {
    assert!((1..=ranks).contains(&warnings(outcome)), "not one warning for each\n{outcome}");
    outcome.assert_printed("reached by TCP").assert_counted("tcp_sent");
    outcome.assert_zero("rc_sent").assert_zero("rdma_reads");
}

/// A little of the long tests below, in one boot.
#[test]
fn a_job_uses_both_links_outlasts_cuts_and_does_without_rdma() {
    let job = mixed(Mpi::Mpich, 2);
    let jobs =
        [with_cuts(job.clone(), 2, 1), lab::lose_packets(100), job, lab::reads_could_be_replayed()];
    let outcomes = run("rails-short", &jobs);
    assert_outlasted(&outcomes[0], 2);
    assert_fell_to_tcp(&outcomes[2], 2);
}

/// With one rank on each host, only striping can share the traffic between the links.
#[test]
#[ignore = "takes a minute under emulation"]
fn long_messages_use_both_adapters() {
    let jobs = lab::MPIS.map(|mpi| with_cuts(mixed(mpi, 2), 0, 0));
    run("rails-striped", &jobs).iter().for_each(assert_striped_undisturbed);
}

#[test]
#[ignore = "takes minutes under emulation"]
fn a_job_outlasts_twenty_cuts() {
    assert_outlasted(&run("rails-cuts", &[with_cuts(mixed(Mpi::Mpich, 2), 20, 2)])[0], 20);
}

#[test]
#[ignore = "takes minutes under emulation"]
fn two_ranks_on_each_host_outlast_twenty_cuts() {
    assert_outlasted(&run("rails-cuts-4", &[with_cuts(mixed(Mpi::Intel, 4), 20, 3)])[0], 20);
}

/// Each subnet has a lower number than the common ones, so its host's address names it.
#[test]
#[ignore = "takes a minute under emulation"]
fn a_subnet_that_only_one_host_has_misleads_nobody() {
    let vlan = "ip link add link eth0 name storage up type vlan id 5
        ip address add 10.2.0.2/24 dev storage";
    let job = |mpi| with_cuts(mixed(mpi, 2), 0, 0);
    let jobs = [
        Job::shell("ip address add 10.1.0.1/24 dev eth1"),
        job(Mpi::Mpich),
        Job::new("rxe-rsh").args(["host2", &format!("set -e; {vlan}")]),
        job(Mpi::Intel),
        Job::shell("ip address delete 10.1.0.1/24 dev eth1"),
        job(Mpi::OpenMpi),
    ];
    run("rails-subnets", &jobs).iter().skip(1).step_by(2).for_each(assert_striped_undisturbed);
}

#[test]
#[ignore = "takes minutes under emulation"]
fn with_all_rdma_traffic_dropped_a_job_finishes_over_tcp() {
    let mut jobs = vec![lab::lose_packets(100)];
    jobs.extend(lab::MPIS.map(|mpi| mixed(mpi, 4)));
    jobs.push(lab::packets_were_lost());
    for outcome in &run("rails-tcp", &jobs)[1..=lab::MPIS.len()] {
        assert_fell_to_tcp(outcome, 4);
    }
}
