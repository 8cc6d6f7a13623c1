//! The data-checked MPI programs across the hosts of the stand-in for libibverbs, on each profile
//! and through changes to the fabric in mid-job.

use fabtests_integration::lab::MPIS;
use fabtests_integration::stand_in::{Cluster, Profile, assert_no_violation, counters};
use fabtests_integration::{Job, Mpi, Outcome};

const PROGRAMS: [&str; 5] = ["p2p", "matching", "collectives", "windows", "threads"];

/// Four ranks on three hosts, of which the first has two.
fn job(cluster: Cluster<'_>, mpi: Mpi, program: &str) -> Job {
    cluster.mpi(mpi, 4, program).args(["--scale", "10"]).time_limit(90)
}

/// Or else TCP could hide a fault in the verbs code.
fn without_tcp(job: Job) -> Job {
    job.env("FI_RSMLX_TRANSPORTS", "shm,ud,rc")
}

#[track_caller]
fn passes(job: Job) -> Outcome {
    let outcome = job.run();
    outcome.assert_passed().assert_printed("PASS").assert_counted("ud_sent");
    assert_no_violation(&outcome);
    outcome
}

/// rsmlx's counters and the adapters' must both show the traffic.
#[track_caller]
fn uses_every_path(job: Job) -> Outcome {
    let outcome = passes(job);
    outcome.assert_counted("shm_sent").assert_counted("rc_sent").assert_counted("rdma_reads");
    for counter in ["datagrams_sent", "rc_sends", "rdma_reads"] {
        assert!(counters(&outcome).sum(counter) > Some(0), "no adapter saw {counter}\n{outcome}");
    }
    outcome
}

/// A short test and a long one for each profile. The short ones take the MPIs in turn.
macro_rules! profiles {
    ($($name:ident: $profile:ident under $mpi:ident,)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn point_to_point_messages_take_every_path() {
                let outcome = uses_every_path(job(Cluster::new(Profile::$profile, 3), Mpi::$mpi, "p2p"));
                outcome.assert_zero("peers_lost").assert_zero("tcp_sent");
            }

            #[test]
            #[ignore = "15 jobs take minutes"]
            fn every_program_passes_under_every_mpi() {
                for (mpi, program) in MPIS.into_iter().flat_map(|mpi| PROGRAMS.map(|it| (mpi, it))) {
                    let job = without_tcp(job(Cluster::new(Profile::$profile, 3), mpi, program));
                    passes(job).assert_counted("shm_sent");
                }
            }
        }
    )*};
}

profiles! {
    connectx3: ConnectX3 under Intel,
    connectx6: ConnectX6 under Mpich,
    connectx6_roce: ConnectX6Roce under OpenMpi,
    e810: E810 under Intel,
    broadcom: Broadcom under Mpich,
    omnipath: OmniPath under OpenMpi,
}

#[test]
#[ignore = "takes minutes on a small machine"]
fn all_pairs_at_260_ranks_on_connectx3() {
    let (ranks, hosts) = (260, 13);
    let job = Cluster::new(Profile::ConnectX3, hosts).mpi(Mpi::Intel, ranks, "all_pairs");
    let outcome = passes(without_tcp(job).time_limit(900));
    let (stats, elsewhere) = (outcome.stats(), u64::from(ranks - ranks / hosts));
    let by_network = stats.each("ud_sent").zip(stats.each("rc_sent")).map(|(ud, rc)| ud + rc);
    let reached_all = by_network.filter(|&sent| sent >= elsewhere).count();
    assert_eq!(reached_all, ranks as usize, "ranks that sent to all on other hosts\n{outcome}");
}

#[test]
fn datagrams_alone_carry_a_job_through_loss() {
    let lossy = Cluster::new(Profile::ConnectX3, 3).first("standin all lose 0.02 1");
    let outcome = passes(job(lossy, Mpi::Intel, "matching").env("FI_RSMLX_TRANSPORTS", "ud"));
    outcome.assert_counted("ud_resent").assert_zero("rc_sent");
    assert!(counters(&outcome).sum("lost") > Some(0), "nothing was lost\n{outcome}");
}

#[test]
#[ignore = "needs io_uring"]
fn cached_keys_never_reach_pages_that_were_freed() {
    let pinning = Cluster::new(Profile::ConnectX6, 3).first("standin pin-pages");
    uses_every_path(job(pinning, Mpi::Intel, "p2p")).assert_counted("mr_registered");
}

/// Rank 0 runs the commands once the ranks have exchanged messages, and while they go on.
fn disturbed(profile: Profile, commands: &str) -> Job {
    let job = job(Cluster::new(profile, 3), Mpi::Intel, "disturbed").args(["--command", commands]);
    job.env("FI_LOG_LEVEL", "warn").time_limit(60)
}

#[track_caller]
fn recovers(profile: Profile, commands: &str) {
    let outcome = uses_every_path(without_tcp(disturbed(profile, commands)));
    outcome.assert_zero("peers_lost");
    // After a change that takes no time, the peers may know the new address before they next send.
    if commands.contains("sleep") {
        let cut_off = counters(&outcome).sum("undeliverable");
        assert!(cut_off > Some(0), "the outage stopped no packet\n{outcome}");
    }
}

const FLAP: &str = "standin 1 down && sleep 1 && standin 1 up";

#[test]
fn a_job_outlasts_a_port_flap_on_infiniband() {
    recovers(Profile::ConnectX3, FLAP);
}

#[test]
fn a_job_outlasts_a_port_flap_on_roce() {
    recovers(Profile::ConnectX6Roce, FLAP);
}

#[test]
fn a_job_outlasts_a_change_of_lid() {
    recovers(Profile::ConnectX6, "standin 1 lid 77");
}

const GID_RETURNS: &str = "standin 1 remove-address && sleep 1 && standin 1 add-address 10.77.0.2";

#[test]
fn a_job_outlasts_a_gid_that_comes_back_at_another_index() {
    recovers(Profile::ConnectX6Roce, GID_RETURNS);
}

const GID_CHANGES: &str = "standin 1 remove-address && standin 1 add-address 10.77.0.77";

#[test]
fn a_job_outlasts_a_change_of_gid() {
    recovers(Profile::Broadcom, GID_CHANGES);
}

#[test]
#[ignore = "18 jobs take minutes"]
fn every_profile_outlasts_every_change() {
    for profile in Profile::ALL {
        let in_place = "standin 1 change-address 10.77.0.77";
        let changes: &[_] = match profile.is_roce() {
            true => &[FLAP, GID_RETURNS, GID_CHANGES, in_place],
            false => &[FLAP, "standin 1 lid 77"],
        };
        changes.iter().for_each(|commands| recovers(profile, commands));
    }
}

#[test]
fn a_job_outlasts_a_fatal_device_event_over_tcp() {
    let outcome = disturbed(Profile::ConnectX6, "standin 1 fatal").run();
    outcome.assert_passed().assert_printed("fatal error").assert_counted("tcp_sent");
    assert_no_violation(&outcome);
}

#[test]
fn without_tcp_a_fatal_device_event_ends_the_job_with_an_error_that_names_it() {
    let outcome = without_tcp(disturbed(Profile::ConnectX6, "standin 1 fatal")).run();
    assert!(!matches!(outcome.status, Some(0 | 124)), "the job did not end in an error\n{outcome}");
    let names_it = |line: &str| line.contains("rsmlx") && line.contains("fatal error");
    assert!(outcome.output().lines().any(names_it), "rsmlx did not name the event\n{outcome}");
    assert_no_violation(&outcome);
}
