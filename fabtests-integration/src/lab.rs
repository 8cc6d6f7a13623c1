//! Jobs on real verbs, in the two Soft-RoCE guests of `ci/rxe-lab`.
//!
//! A boot takes about 10 seconds, so one boot runs many jobs, one after another. A job starts on
//! host1; [`Job::mpi`] and [`Job::fabtest`] spread over both hosts, and a [`Job::shell`] reaches
//! the other with `rxe-rsh host2 COMMAND`. A job's changes to the network last until the boot ends.

use std::fs;

use crate::job::launcher;
use crate::workspace::{installed, scratch, script};
use crate::{Job, Mpi, Outcome};

/// The MPIs that are tried across hosts.
pub const MPIS: [Mpi; 3] = [Mpi::Intel, Mpi::Mpich, Mpi::OpenMpi];

const BOOT_SECONDS: u32 = 120;

/// Runs the jobs in one boot, and returns their outcomes in order.
///
/// `name` is a folder under `target/scratch`, where each job's output appears as it runs.
pub fn run(name: &str, jobs: &[Job]) -> Vec<Outcome> {
    run_with_adapters(1, name, jobs)
}

/// As [`run`], on hosts that have this many adapters, each on a link of its own.
pub fn run_with_adapters(adapters: u32, name: &str, jobs: &[Job]) -> Vec<Outcome> {
    installed("lab");
    let folder = scratch(name);
    let lines = jobs.iter().enumerate().map(|(n, job)| {
        format!("{} >{n}.stdout 2>{n}.stderr; echo $? >{n}.status\n", job.command_line())
    });
    fs::write(folder.join("jobs.sh"), lines.collect::<String>()).expect("scratch is writable");

    let limit = BOOT_SECONDS + jobs.iter().map(|job| job.seconds).sum::<u32>();
    let lab = launcher(script("rxe-lab"))
        .args(["--hosts", "2", "--adapters", &adapters.to_string()])
        .args(["--timeout", &limit.to_string(), "--", "bash", "jobs.sh"])
        .current_dir(&folder)
        .output()
        .expect("ci/rxe-lab starts");
    let console = String::from_utf8_lossy(&lab.stderr);
    assert!(lab.status.success(), "the lab failed; see {}\n{console}", folder.display());
    eprint!("{console}");

    let outcome = |(n, job)| {
        let read = |kind| fs::read(folder.join(format!("{n}.{kind}"))).unwrap_or_default();
        let status = String::from_utf8_lossy(&read("status")).trim().parse().ok();
        Outcome::new(job, status, &read("stdout"), &read("stderr"))
    };
    jobs.iter().enumerate().map(outcome).collect()
}

/// As [`run`], asserting that every job passed, and reporting all that did not.
#[track_caller]
pub fn run_passing(name: &str, jobs: &[Job]) -> Vec<Outcome> {
    let outcomes = run(name, jobs);
    Outcome::assert_all_passed(&outcomes);
    outcomes
}

/// Runs shell commands on host1 and then on host2.
pub fn on_both_hosts(commands: &str) -> Job {
    Job::shell(r#"bash -ec "$1"; rxe-rsh host2 "bash -ec ${1@Q}""#).arg(commands)
}

/// From now on each host loses this share of the RoCE packets that arrive. 0 ends the loss.
pub fn lose_packets(percent: u32) -> Job {
    // Dropping on the way out would give the sender an error, which real loss does not.
    on_both_hosts(&format!(
        "nft -f - <<<'flush ruleset
        table inet loss {{
            chain input {{
                type filter hook input priority 0
                udp dport 4791 numgen random mod 100 offset 1 <= {percent} counter drop
            }}
        }}'"
    ))
}

/// Fails unless both hosts have dropped packets since [`lose_packets`].
pub fn packets_were_lost() -> Job {
    on_both_hosts("nft list ruleset | grep 'counter packets [1-9]'")
}

/// Fails if Soft-RoCE has had no region for a read that it replayed, as happens after empty work.
/// Its other warning under loss, in `rxe_completer`, is for a half-done read, which any may become.
pub fn reads_could_be_replayed() -> Job {
    on_both_hosts("! dmesg | grep 'WARNING.*rxe_mr_copy'")
}

/// Gives each host an adapter whose port is down, which libibverbs lists before the live one.
pub fn dead_adapter_first() -> Job {
    on_both_hosts(
        "rdma link delete rxe0
        ip link add dead type dummy
        rdma link add rxe0 type rxe netdev dead
        rdma link add rxe1 type rxe netdev eth0
        ibv_devinfo | grep state: | tr -d '\\n' | grep 'PORT_DOWN.*PORT_ACTIVE'",
    )
}
