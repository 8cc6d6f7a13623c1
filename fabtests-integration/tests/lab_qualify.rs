//! `rsmlx qualify` from an installed tree, across two Soft-RoCE hosts.

mod cli_support;

use std::path::{Path, PathBuf};

use cli_support::as_a_user;
use fabtests_integration::{Job, Mpi, Outcome, installed, lab, root, scratch};

/// Installs under a path with a space in it. Both guests see it.
fn install(name: &str) -> PathBuf {
    let prefix = scratch(&format!("{name}-tree")).join("a prefix");
    as_a_user(r#""$1/packaging/install""#).arg(root()).env("PREFIX", &prefix).run().assert_passed();
    prefix
}

/// `commands` have a read-only tree and `mpi` on PATH, no sources, and a `qualify` function that
/// runs one rank on each host. They start in a folder that both hosts see.
fn as_an_installer(prefix: &Path, mpi: Mpi, commands: &str) -> Job {
    let prelude = r#"
        mount --bind -o ro "$1" "$1"
        for sources in cli fabtests-integration; do mount -t tmpfs empty "$3/$sources"; done
        PATH=$1/bin:$2/bin:$PATH
        unset FI_RSMLX_STATS
        export FI_PROVIDER=tcp FI_TCP_IFACE=eth0
        usual=(--rsh rxe-rsh --ranks 1 --scale 1 --mpiflags "$FLAGS" host2)
        qualify() { rsmlx qualify "$@" "${usual[@]}"; }
    "#;
    let is_open_mpi = matches!(mpi, Mpi::OpenMpi | Mpi::OpenMpi4);
    as_a_user(&format!("{prelude}{commands}"))
        .args([prefix, &installed(mpi.name()), root()])
        .env("FLAGS", if is_open_mpi { "" } else { "-iface eth0" })
        // This MPICH's default is UCX, which can hang as it ends.
        .env("MPIR_CVAR_CH4_NETMOD", "ofi")
        .env("MPICH_CC", "gcc")
        .env("OMPI_CC", "gcc")
        // conda-forge's MPICH leaves the run path to conda's own compilers.
        .env("LD_RUN_PATH", installed(mpi.name()).join("lib"))
        .time_limit(600)
}

/// The last three columns of each row of figures.
fn figures(outcome: &Outcome) -> Vec<Vec<Option<f64>>> {
    let rows = outcome.stdout.lines().skip_while(|line| !line.ends_with("rsmlx/baseline"));
    let columns = |row: &str| row[26..].split_whitespace().map(|it| it.parse().ok()).collect();
    let figures: Vec<_> = rows.skip(1).take(5).map(columns).collect();
    assert_eq!(figures.len(), 5, "{outcome}");
    figures
}

#[track_caller]
fn assert_measured_both(outcome: &Outcome) {
    outcome.assert_passed().assert_printed("passed  speed\n");
    for row in figures(outcome) {
        let [Some(ours), Some(theirs), Some(ratio)] = row[..] else { panic!("{outcome}") };
        assert!((ours / theirs / ratio - 1.0).abs() < 0.02, "{outcome}");
    }
}

const NO_PROGRAMS_ARE_LEFT: &str = r#"
    left='find /tmp/ "$PWD" -maxdepth 3 -name "rsmlx-programs-*"'
    [[ -z $(eval "$left"; rxe-rsh host2 "$left") ]]"#;

#[test]
fn an_installed_tree_qualifies_two_hosts_that_share_no_folder() {
    // Each guest has a /mnt of its own.
    let commands = r#"
        cd /mnt
        qualify --programs '' --logs 'my logs'
        cat 'my logs/report.txt' >&2"#;
    let commands = format!("{commands}{NO_PROGRAMS_ARE_LEFT}");
    let job = as_an_installer(&install("qualify"), Mpi::Mpich, &commands);
    let outcome = &lab::run("qualify", &[job])[0];
    assert_measured_both(outcome.assert_printed("passed  baseline\n"));
    outcome.assert_printed("The file to send back is /mnt/my logs/report.txt");
    let details = ["on host1\n", "on host2\n", "rxe0/ports/1/link_layer: Ethernet", "hca_id:"];
    let logs = ["host2 does not see /mnt/my logs/", "PASS speed", "from host1 to host2"];
    for text in ["passed  ping\n", "rsmlx/baseline"].into_iter().chain(details).chain(logs) {
        assert!(outcome.stderr.contains(text), "the report lacks {text:?}: {outcome}");
    }
}

#[test]
#[ignore = "compiles and runs under emulation for minutes"]
fn each_mpi_is_measured_with_and_without_rsmlx_from_a_shell_that_selects_it() {
    let prefix = install("qualify-mpis");
    let commands = r#"
        eval "$(rsmlx env --all-traffic)"
        qualify --programs all_pairs --logs "logs of ${2##*/}"
        grep 'host2 sees' "logs of ${2##*/}/programs.log""#;
    let jobs = Mpi::ALL.map(|mpi| as_an_installer(&prefix, mpi, commands));
    for outcome in lab::run("qualify-mpis", &jobs) {
        outcome.assert_printed("passed  all_pairs\npassed  all_pairs-ud\npassed  all_pairs-rc\n");
        // MPICH and MVAPICH default to UCX, and may then hang as they end.
        assert_measured_both(&outcome);
    }
}

#[test]
#[ignore = "compiles and runs under emulation for minutes"]
fn a_missing_compiler_a_bypass_a_bad_baseline_and_ctrl_c_each_leave_a_true_report() {
    // An mpiexec that first runs one line of shell if it is given the baseline's arguments.
    let before_baseline = |line: &str, then: &str| {
        format!(
            r#"mkdir /dev/shm/bin; export REAL=$2/bin/mpiexec; PATH=/dev/shm/bin:$PATH
            install /dev/stdin /dev/shm/bin/mpiexec <<'END'
#!/bin/bash
[[ $* != *--setenv* ]] || {{ {line}; }}
exec "$REAL" "$@"
END
            {then}"#
        )
    };
    let interrupt = format!(
        r#"cd /mnt; rsmlx qualify --programs '' "${{usual[@]}}" &
        until [[ -e /dev/shm/begun ]]; do sleep 0.5; done
        kill -INT $!; wait $! || echo "status $?"
        ! grep -qsx sleep /proc/*/comm || exit 1
        grep -c '^latency, 8 B' rsmlx-qualify/report.txt{NO_PROGRAMS_ARE_LEFT}"#
    );
    let cases = [
        r#"mkdir /dev/shm/bin
        ln -s "$2/bin/mpiexec" $(type -P timeout rxe-rsh bash cat) /dev/shm/bin
        PATH=$1/bin:/dev/shm/bin qualify || echo "status $?"
        grep -c 'mpicc on PATH' rsmlx-qualify/report.txt"#
            .to_owned(),
        before_baseline(
            r#""$REAL" "$@"; exit 3"#,
            r#"usual[7]+=' -genv FI_PROVIDER tcp -genv FI_TCP_IFACE eth0'; qualify --programs ''"#,
        ),
        before_baseline("exec sleep 1000", "qualify --programs ''"),
        before_baseline(
            r#"eval "$(rsmlx env "$REAL")""#,
            r#"qualify --programs ''; grep -c '^\$ .*FI_PROVIDER=tcp' rsmlx-qualify/baseline.log"#,
        ),
        before_baseline("sleep 1000 & touch /dev/shm/begun; wait", &interrupt),
        before_baseline(
            r#""$REAL" "$@" | grep -v PASS; exit 3"#,
            r#"qualify --programs ''; grep -c '^\$ .*FI_PROVIDER=tcp' rsmlx-qualify/baseline.log"#,
        ),
    ];
    let prefix = install("qualify-faults");
    let jobs = cases.map(|commands| as_an_installer(&prefix, Mpi::Mpich, &commands));
    let [no_compiler, bypass, hang, picks_rsmlx, ctrl_c, never_ends] =
        &lab::run("qualify-faults", &jobs)[..]
    else {
        unreachable!("each job has an outcome");
    };

    no_compiler.assert_passed().assert_printed("passed  ping").assert_printed("status 125\n1\n");
    assert_eq!(bypass.status, Some(1), "{bypass}");
    bypass.assert_printed("FAILED  speed\n        rsmlx counted no ud_sent or rc_sent");
    bypass.assert_printed("unclean baseline\n        it ended with exit status: 3");
    assert!(figures(bypass).iter().all(|row| matches!(row[..], [None, Some(_), None])), "{bypass}");
    hang.assert_passed().assert_printed("no data baseline\n        it was stopped after ");
    assert!(figures(hang).iter().all(|row| matches!(row[..], [Some(_), None, None])), "{hang}");
    assert_measured_both(picks_rsmlx.assert_printed("report.txt\n1\n"));
    ctrl_c.assert_passed().assert_printed("status 130\n1\n");
    never_ends.assert_printed("unclean baseline\n").assert_printed("report.txt\n1\n");
    assert_measured_both(never_ends);
}
