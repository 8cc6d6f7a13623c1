//! `qualify` says which path carried its jobs, and never takes TCP for RDMA.

use fabtests_integration::stand_in::Profile;
use fabtests_integration::{Job, Outcome, installed};

use super::two_hosts::{on_ethernet, on_the_stand_in};

/// One rank of MPICH on each host. `FLAGS` has more options for its launcher.
fn qualify(hosts: impl FnOnce(&str) -> Job, first: &str) -> Outcome {
    let commands = format!(
        r#"cd "$TMPDIR"; PATH=$1/bin:$PATH
        {first}
        unshare --uts bash -c 'hostname 10.77.0.1; exec "$@"' - ${{ON_FAR:+standin 0 run}} \
            rsmlx qualify --rsh "$RSH" --ranks 1 --scale 1 --programs all_pairs 10.77.0.2 \
            --mpiflags "-launcher rsh -launcher-exec $RSH -iface link0 ${{FLAGS:-}}""#
    );
    hosts(&commands)
        .arg(installed("mpich"))
        .env("MPICH_CC", "gcc")
        .env("LD_RUN_PATH", installed("mpich").join("lib"))
        // The baseline's. This MPICH's default is UCX, which can hang as it ends.
        .env("MPIR_CVAR_CH4_NETMOD", "ofi")
        .env("FI_TCP_IFACE", "link0")
        .run()
}

#[test]
fn hosts_with_no_adapter_run_over_tcp_and_qualify_no_hardware() {
    let steps = "passed  all_pairs-tcp\npassed  speed\n";
    let texts = [steps, "No RDMA hardware has been qualified", "0 steps failed"];
    qualify(on_ethernet, "").assert_ends(125, &texts);
    qualify(on_ethernet, "export FI_RSMLX_TRANSPORTS=shm,tcp").assert_ends(0, &texts);
}

#[test]
fn a_job_that_falls_back_to_tcp_fails_though_ping_passed() {
    // Only the ranks lose their adapter.
    let hosts = |commands: &str| on_the_stand_in(Profile::ConnectX6, commands);
    let outcome = qualify(hosts, "FLAGS='-genv FI_RSMLX_DEVICE absent0'");
    let texts = ["passed  ping", "FAILED  all_pairs\n", "passed  all_pairs-tcp", "FAILED  speed\n"];
    outcome.assert_ends(1, &texts);
    assert_eq!(outcome.stdout.matches("fell back from RDMA to TCP").count(), 2, "{outcome}");
}
