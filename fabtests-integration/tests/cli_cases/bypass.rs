//! `run` and `doctor` say in one line that a job will bypass rsmlx, or that its MPI cannot use it.

use fabtests_integration::{Mpi, Outcome, installed};

use super::with_mpi;
use crate::cli_support::as_a_user;
use crate::doctor;

fn warnings(outcome: &Outcome) -> Vec<&str> {
    outcome.stderr.lines().filter_map(|line| line.strip_prefix("rsmlx warning: ")).collect()
}

#[test]
fn run_names_the_option_that_bypasses_rsmlx_and_runs_the_job() {
    for (mpi, option, what) in [
        (Mpi::OpenMpi, "--mca pml ob1", "traffic within a node"),
        (Mpi::OpenMpi4, "--mca pml ob1", "traffic within a node"),
        (Mpi::Intel, "-genv I_MPI_FABRICS shm", "the job"),
        (Mpi::Mpich, "-genv MPIR_CVAR_CH4_NETMOD ucx", "the job"),
    ] {
        let commands = format!(r#"rsmlx run -- "${{job[0]}}" {option} "${{job[@]:1}}""#);
        let outcome = with_mpi(mpi, "all_pairs", &commands).run();
        let sent = outcome.assert_passed().assert_printed("PASS").stats().sum("shm_sent");
        assert_eq!(sent.unwrap_or(0), 0, "the warning must be true\n{outcome}");
        assert_eq!(warnings(&outcome), [format!("`{option}` lets {what} bypass rsmlx")]);
    }
}

#[test]
fn run_names_the_file_that_bypasses_rsmlx() {
    let commands = r#"
        cd "$TMPDIR"
        echo "-genv FI_PROVIDER tcp" >options
        HYDRA_CONFIG_FILE=options rsmlx run -- "${job[@]}""#;
    let outcome = with_mpi(Mpi::Mpich, "all_pairs", commands).env("FI_TCP_IFACE", "lo").run();
    assert_eq!(outcome.assert_passed().stats().endpoints(), 0, "{outcome}");
    assert_eq!(
        warnings(&outcome),
        ["`-genv FI_PROVIDER tcp` in options lets the job bypass rsmlx"]
    );
}

#[test]
fn doctor_names_the_variable_that_bypasses_rsmlx() {
    for variable in ["FI_PROVIDER=tcp", "OMPI_MCA_pml=ucx", "I_MPI_FABRICS=shm"] {
        // With no MPI on PATH, the variables of all of them count.
        let outcome = doctor(&format!(
            "mkdir $TMPDIR/bin; ln -s /bin/false $TMPDIR/bin/mpiexec; PATH=$TMPDIR/bin:$PATH {variable}"
        ));
        let line = format!("warning bypass: `{variable}` lets the job bypass rsmlx");
        outcome.assert_passed().assert_printed(&line);
    }
    let outcome = doctor("");
    assert!(!outcome.assert_passed().stdout.contains("bypass"), "{outcome}");
}

#[test]
fn doctor_checks_a_command_without_running_it() {
    let commands = r#"rsmlx doctor -- "${job[0]}" --mca mtl psm2 "${job[@]:1}""#;
    let outcome = with_mpi(Mpi::OpenMpi4, "all_pairs", commands).run();
    outcome.assert_passed().assert_printed("`--mca mtl psm2` lets the job bypass rsmlx");
    assert!(!outcome.stdout.contains("PASS"), "{outcome}");
}

/// Leaves Debian's Open MPI on PATH, with every component but those that use libfabric.
const WITHOUT_OFI: &str = r#"
    components=$(realpath "$1/lib/openmpi3")
    cp -a "$components" "$TMPDIR/components"
    rm "$TMPDIR"/components/mca_*_ofi.so
    mount --bind "$TMPDIR/components" "$components"
    PATH=$1/bin:$PATH"#;

const NO_OFI: &str = "was built without mtl/ofi and cannot use libfabric";

#[test]
fn doctor_warns_of_an_open_mpi_without_ofi() {
    let commands = format!("{WITHOUT_OFI}\nrsmlx doctor | grep '^WARNING *MPI'");
    as_a_user(&commands).arg(installed("ompi4")).run().assert_passed().assert_printed(NO_OFI);
}

#[test]
fn run_refuses_an_open_mpi_without_ofi() {
    let commands = format!("{WITHOUT_OFI}\nrsmlx run -- \"${{job[@]}}\"");
    let outcome = with_mpi(Mpi::OpenMpi4, "all_pairs", &commands).run();
    outcome.assert_printed("rsmlx error: Open MPI 4").assert_printed(NO_OFI);
    assert_eq!(outcome.status, Some(125), "{outcome}");
}

#[test]
fn env_warns_of_an_open_mpi_without_ofi_and_leaves_it_working() {
    let commands = format!("{WITHOUT_OFI}\neval \"$(rsmlx env)\"; \"${{job[@]}}\"");
    let outcome = with_mpi(Mpi::OpenMpi4, "all_pairs", &commands).run();
    outcome.assert_passed().assert_printed("PASS");
    assert!(matches!(warnings(&outcome)[..], [line] if line.contains(NO_OFI)), "{outcome}");
}
