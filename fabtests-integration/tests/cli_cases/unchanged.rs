//! With no flag, a program sees and may call what it would without rsmlx.

use fabtests_integration::{Mpi, Outcome};

use super::{with_mpi, with_mpi_on_two_nodes};

/// The number on the line `view: WHAT NUMBER`.
fn view(outcome: &Outcome, what: &str) -> u64 {
    let prefix = format!("view: {what} ");
    let mut lines = outcome.assert_passed().assert_printed(&prefix).stdout.lines();
    lines.find_map(|line| line.strip_prefix(&prefix)?.parse().ok()).expect("a number follows")
}

/// The same tests under each MPI. `$alone` keeps its job without rsmlx on shared memory.
macro_rules! under {
    ($module:ident, $mpi:expr, $alone:expr) => {
        mod $module {
            use super::*;

            #[test]
            fn ranks_share_a_node_and_make_every_kind_of_window() {
                let outcome = with_mpi($mpi, "node", r#"rsmlx run -- "${job[@]}""#).run();
                outcome.assert_passed().assert_printed("PASS node");
                assert!(!outcome.stderr.contains("rsmlx warning"), "{outcome}");
                // These two keep all traffic within a node to themselves.
                if !matches!($mpi, Mpi::Mpich | Mpi::Mvapich) {
                    outcome.assert_counted("shm_sent");
                }
            }

            #[test]
            fn the_same_holds_on_two_nodes_with_rsmlx_between_them() {
                let commands = r#"rsmlx run -- "${job[@]}" --nodes 2"#;
                let outcome = with_mpi_on_two_nodes($mpi, "node", commands).run();
                outcome.assert_passed().assert_printed("PASS node").assert_counted("shm_sent");
            }

            #[test]
            fn the_thread_level_and_every_tag_of_the_mpi_alone_are_there() {
                let run = |prefix: &str| {
                    let commands = format!(r#"{prefix} "${{job[@]}}" --only attributes"#);
                    with_mpi($mpi, "node", &commands).run()
                };
                let (with, alone) = (run("rsmlx run --"), run($alone));
                assert_eq!(view(&with, "thread level"), view(&alone, "thread level"));
                assert!(view(&with, "largest tag") >= view(&alone, "largest tag"), "{with}{alone}");
            }
        }
    };
}

under!(intel, Mpi::Intel, "PATH=$1/bin:$PATH I_MPI_ROOT=$1 I_MPI_FABRICS=shm");
under!(mpich, Mpi::Mpich, "");
under!(open_mpi, Mpi::OpenMpi, "");
under!(open_mpi_4, Mpi::OpenMpi4, "");
under!(mvapich, Mpi::Mvapich, "");

#[test]
fn env_leaves_the_view_of_the_node_alone_too() {
    let commands = r#"PATH=$1/bin:$PATH; eval "$(rsmlx env)"; "${job[@]}""#;
    for mpi in [Mpi::Mpich, Mpi::OpenMpi4] {
        with_mpi(mpi, "node", commands).run().assert_passed().assert_printed("PASS node");
    }
}

#[test]
fn open_mpi_4_has_windows_at_every_thread_level() {
    for flag in ["", "--mpi-shm"] {
        for level in ["single", "funneled", "serialized", "multiple"] {
            let commands = format!(r#"rsmlx run {flag} -- "${{job[@]}}" --threads {level}"#);
            let on_one = with_mpi(Mpi::OpenMpi4, "node", &commands);
            let on_two = with_mpi_on_two_nodes(Mpi::OpenMpi4, "node", &(commands + " --nodes 2"));
            for job in [on_one, on_two] {
                job.run().assert_passed().assert_printed("PASS node");
            }
        }
    }
}

#[test]
fn open_mpis_windows_give_the_right_data_on_one_node_and_on_two() {
    let commands = r#"rsmlx run -- "${job[@]}""#;
    for mpi in [Mpi::OpenMpi, Mpi::OpenMpi4] {
        for job in [with_mpi, with_mpi_on_two_nodes].map(|job| job(mpi, "windows", commands)) {
            job.run().assert_passed().assert_printed("PASS windows").assert_counted("shm_sent");
        }
    }
}
