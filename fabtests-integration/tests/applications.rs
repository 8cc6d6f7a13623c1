//! Debian's applications on Debian's Open MPI give the same results with `rsmlx run` as without.

mod cli_support;

use std::path::PathBuf;

use cli_support::as_a_user;
use fabtests_integration::{Job, Outcome, installed, root, scratch};

const RANKS: usize = 3;

/// Starting and ending a job takes a few messages. Each rank of these jobs sends hundreds.
const BUSY: u64 = 100;

fn input(name: &str) -> PathBuf {
    root().join("fabtests-integration/applications").join(name)
}

/// The numbers on the lines that start with one of `labels`.
fn results(outcome: &Outcome, labels: &[&str]) -> Vec<f64> {
    let lines = outcome.assert_passed().stdout.lines().map(str::trim_start);
    let labelled = lines.filter_map(|line| labels.iter().find_map(|it| line.strip_prefix(it)));
    labelled.flat_map(str::split_whitespace).filter_map(|word| word.parse().ok()).collect()
}

/// Runs `command` on the MPI alone and in each of the launcher's modes, and compares its `count`
/// results. The order of a floating-point sum may differ from run to run.
fn assert_same_results(name: &str, command: &[PathBuf], labels: &[&str], count: usize) {
    let mpirun = installed("ompi4").join("bin/mpirun");
    let run = |launcher: &str| {
        let script = format!(r#"cd "$1"; {launcher} "$2" --oversubscribe -n {RANKS} "${{@:3}}""#);
        as_a_user(&script).arg(scratch(name)).arg(&mpirun).args(command).time_limit(600).run()
    };
    let alone = run("");
    let expected = results(&alone, labels);
    assert_eq!(expected.len(), count, "{alone}");
    assert_eq!(alone.stats().endpoints(), 0, "the reference ran on rsmlx\n{alone}");

    for launcher in ["rsmlx run --", "rsmlx run --all-traffic --"] {
        let outcome = run(launcher);
        let found = results(&outcome, labels);
        let close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-9 * b.abs();
        let same = found.len() == count && found.iter().zip(&expected).all(close);
        assert!(same, "{found:?} should be {expected:?}\n{outcome}");
        let busy = outcome.stats().each("shm_sent").filter(|&sent| sent > BUSY).count();
        assert!(busy >= RANKS, "a rank's traffic went past rsmlx\n{outcome}");
    }
}

#[test]
#[ignore = "installs LAMMPS"]
fn lammps_melts_a_crystal() {
    installed("lammps");
    let command = ["/usr/bin/lmp".into(), "-in".into(), input("argon.lammps")];
    assert_same_results("lammps", &command, &["result "], 4);
}

#[test]
#[ignore = "installs NWChem"]
fn nwchem_finds_the_energy_of_water() {
    installed("nwchem");
    let command = ["/usr/bin/nwchem.openmpi".into(), input("water.nw")];
    assert_same_results("nwchem", &command, &["Total SCF energy", "Total MP2 energy"], 2);
}

#[test]
#[ignore = "installs a Fortran compiler and OpenCoarrays"]
fn a_coarray_program_diffuses_heat() {
    installed("opencoarrays");
    let program = scratch("coarrays-build").join("diffusion");
    let compiler = Job::new("gfortran").args(["-fcoarray=lib", "-O2", "-Wall", "-Werror", "-o"]);
    compiler.arg(&program).arg(input("diffusion.f90")).arg("-lcaf_openmpi").run().assert_passed();
    assert_same_results("coarrays", &[program], &["result "], 2);
}
