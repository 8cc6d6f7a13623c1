//! The `rsmlx` command across two Soft-RoCE hosts: a healthy link, and each way to break it.

mod cli_support;

use cli_support::as_a_user;
use fabtests_integration::{Job, Mpi, Outcome, installed, lab, root};

const PING: &str = "rsmlx ping --rsh rxe-rsh --timeout 2s host2";
const DOCTOR: &str = "rsmlx doctor";

/// A wrapper that limits locked memory, and takes away root's right to pass the limit.
fn locking_at_most(kibibytes: u32) -> String {
    format!("prlimit --memlock={} setpriv --bounding-set -ipc_lock", kibibytes << 10)
}

/// On libfabric 2.1, which has fewer providers than the system's and so loads sooner.
fn diagnosis(command: &str) -> Job {
    as_a_user(command).env("LD_LIBRARY_PATH", installed("fabtests").join("lib"))
}

/// One rank on each host, whose environment holds only what the launcher forwards.
fn across_hosts(mpi: Mpi, flags: &str) -> Job {
    program_across_hosts(mpi, flags, "all_pairs")
}

fn program_across_hosts(mpi: Mpi, flags: &str, program: &str) -> Job {
    let hosts = match mpi {
        Mpi::OpenMpi | Mpi::OpenMpi4 => "--host host1,host2",
        _ => "-iface eth0 -hosts host1,host2 -ppn 1",
    };
    as_a_user(&format!(r#"rsmlx run {flags} -- "$1/bin/mpirun" {hosts} -n 2 "${{@:2}}""#))
        .args([installed(mpi.name()), mpi.program(program)])
}

fn assert_both_ranks_used_the_network(outcome: &Outcome) {
    let stats = outcome.assert_passed().assert_printed("PASS").stats();
    assert_eq!(stats.each("ud_sent").filter(|&sent| sent > 0).count(), 2, "{outcome}");
}

/// Drops the arriving RoCE packets that match, on the hosts where `test` holds.
fn drop_packets(test: &str, matching: &str) -> Job {
    lab::on_both_hosts(&format!(
        "nft flush ruleset
        ! {test} || nft -f - <<<'table inet broken {{
            chain input {{ type filter hook input priority 0; udp dport 4791 {matching} drop; }}
        }}'"
    ))
}

/// Puts the adapter on an interface that is down. The remote shell needs the one that it had.
const DEAD_ADAPTER: &str =
    "rdma link delete rxe0; ip link add dead type dummy; rdma link add rxe0 type rxe netdev dead";

const PORTS: [&str; 2] = ["from rxe0:1 (RoCE v2 10.77.0.1", "to   rxe0:1 (RoCE v2 10.77.0.2"];

#[test]
#[ignore = "takes over a minute under emulation"]
fn run_spans_two_hosts_and_doctor_and_ping_name_each_fault() {
    let limited = locking_at_most(64);
    let jobs = [
        diagnosis(DOCTOR),
        diagnosis(PING),
        across_hosts(Mpi::OpenMpi, ""),
        diagnosis(&format!("{limited} {DOCTOR}")),
        diagnosis(&format!("{limited} {PING}")),
        drop_packets("true", ""),
        diagnosis(PING),
        diagnosis("rsmlx doctor --rsh rxe-rsh --timeout 1s --peer host2"),
        Job::shell(DEAD_ADAPTER),
        diagnosis(DOCTOR),
        diagnosis(PING),
    ];
    let outcomes = lab::run("cli-short", &jobs);
    let [doctor, ping, job, low_doctor, low_ping, cut, lost_ping, lost_doctor, _, dead @ ..] =
        &outcomes[..]
    else {
        unreachable!("each job has an outcome");
    };

    doctor.assert_ends(0, &["chosen for first contact", "32 MiB can be pinned"]);
    assert!(!doctor.stdout.contains("WARNING"), "{doctor}");
    ping.assert_ends(0, &["UD  ok", "RC  ok", "us for 8 B", "MB/s", PORTS[0], PORTS[1]]);
    ping.assert_ends(0, &["TCP ok", "job ok      a job would use RDMA"]);
    ping.assert_counted("ud_sent").assert_counted("rc_sent").assert_zero("shm_sent");
    assert_both_ranks_used_the_network(job);

    low_doctor.assert_ends(0, &["`ulimit -l` is 64 KiB: too little", "LimitMEMLOCK"]);
    low_ping.assert_ends(1, &["UD  FAILED", "rxe0:1", "`ulimit -l` is 64 KiB"]);

    cut.assert_passed();
    let dropped = "both ports are up, but the link drops UD packets";
    lost_ping.assert_ends(1, &["UD  FAILED", dropped, "RC  FAILED", PORTS[0], PORTS[1]]);
    lost_ping.assert_ends(1, &["TCP ok", "job SLOW    a job would use TCP"]);
    lost_doctor.assert_ends(0, &[dropped, "UDP port 4791"]);

    dead[0].assert_ends(0, &["WARNING  port rxe0:1", "the link is down"]);
    dead[1].assert_ends(1, &["UD  FAILED", "rxe0:1: the link is down"]);
}

#[test]
#[ignore = "takes minutes under emulation"]
fn ping_tells_which_packets_a_link_drops_and_what_is_wrong_on_the_far_host() {
    // The first byte after the UDP header is the opcode: below 32 on RC, and 100 for a UD send.
    let cases = [
        (drop_packets("true", "@th,64,8 100"), vec!["the link drops UD packets"]),
        (drop_packets("true", "@th,64,8 < 32"), vec!["UD  ok", "RC  FAILED"]),
        (drop_packets("true", "udp length > 1500"), vec!["the link drops large packets"]),
        (drop_packets("[[ $HOSTNAME == host1 ]]", ""), vec!["the link drops its answers"]),
        (
            Job::shell(&format!("rxe-rsh host2 '{DEAD_ADAPTER}'")),
            vec!["host2: no RDMA port is usable: rxe0:1: the link is down"],
        ),
    ];
    let jobs: Vec<_> =
        cases.iter().flat_map(|(fault, _)| [fault.clone(), diagnosis(PING)]).collect();
    for (outcomes, (_, texts)) in lab::run("cli-links", &jobs).chunks(2).zip(&cases) {
        outcomes[0].assert_passed();
        outcomes[1].assert_ends(1, texts);
    }
}

#[test]
#[ignore = "takes minutes under emulation"]
fn locked_memory_that_is_enough_only_for_ud_is_named_on_either_host() {
    let limited = locking_at_most(3072);
    let far = r#"rsmlx ping host2 --rsh "bash -c 'rxe-rsh \$0 $1 \$@'""#;
    let jobs = [
        diagnosis(&format!("{limited} {DOCTOR}")),
        diagnosis(&format!("{limited} {PING}")),
        diagnosis(far).arg(&limited),
    ];
    let outcomes = lab::run("cli-memlock", &jobs);
    outcomes[0].assert_ends(0, &["`ulimit -l` is 3072 KiB: large messages will be copied"]);
    outcomes[1].assert_ends(1, &["UD  ok", "RC  FAILED  this host:", "`ulimit -l`"]);
    outcomes[2].assert_ends(1, &["UD  ok", "RC  FAILED", "host2: ", "`ulimit -l`"]);
}

#[test]
#[ignore = "10 jobs under emulation take minutes"]
fn run_spans_two_hosts_under_each_mpi_with_and_without_its_own_shared_memory() {
    let jobs = Mpi::ALL.map(|mpi| [across_hosts(mpi, ""), across_hosts(mpi, "--mpi-shm")]);
    lab::run("cli-mpis", jobs.as_flattened()).iter().for_each(assert_both_ranks_used_the_network);
}

#[test]
#[ignore = "compiles and runs under emulation for minutes"]
fn qualification_passes_on_a_healthy_link_and_fails_on_a_dead_one() {
    let qualify = as_a_user(r#"PATH=$1/bin:$PATH LOGS=logs "$2/ci/qualify" host2"#)
        .args([&installed("mpich"), root()])
        .env("MPICH_CC", "gcc")
        .env("LD_RUN_PATH", installed("mpich").join("lib"))
        .env("SCALE", "1")
        .env("MPIFLAGS", "-iface eth0")
        .env("RSH", "rxe-rsh")
        .env("RANKS", "1")
        .env("PROGRAMS", "all_pairs")
        .time_limit(600);
    let outcomes = lab::run("cli-qualify", &[qualify.clone(), drop_packets("true", ""), qualify]);
    outcomes[0].assert_ends(0, &["passed  all_pairs-ud", "passed  all_pairs-rc"]);
    outcomes[0].assert_ends(0, &["passed  all_pairs-tcp"]);
    outcomes[2].assert_ends(1, &["FAILED  ping"]);
}

/// Each job sends one short message that is lost on the way, and then waits for any source. TCP is
/// off, or it would carry the message.
fn assert_jobs_end_without_a_path(name: &str, jobs: &[(Mpi, &str)]) {
    let cut_off = jobs.iter().map(|&(mpi, flags)| {
        let job = program_across_hosts(mpi, flags, "unreachable").args(["--call", "any"]);
        job.env("FI_RSMLX_PEER_TIMEOUT", "3s").env("FI_RSMLX_TRANSPORTS", "shm,ud,rc")
    });
    let jobs: Vec<_> = [drop_packets("true", "")].into_iter().chain(cut_off).collect();
    for outcome in &lab::run(name, &jobs)[1..] {
        outcome.assert_printed(" on host1)").assert_printed(" on host2)");
        assert!(!matches!(outcome.status, Some(0 | 124)), "{outcome}");
    }
}

#[test]
fn a_host_that_cannot_be_reached_ends_the_job_and_both_hosts_are_named() {
    assert_jobs_end_without_a_path("cut-off", &[(Mpi::Intel, ""), (Mpi::OpenMpi4, "--mpi-shm")]);
}

#[test]
#[ignore = "10 jobs under emulation take minutes"]
fn so_it_is_under_each_mpi_with_and_without_its_own_shared_memory() {
    let jobs = Mpi::ALL.map(|mpi| [(mpi, ""), (mpi, "--mpi-shm")]);
    assert_jobs_end_without_a_path("cut-off-mpis", jobs.as_flattened());
}
