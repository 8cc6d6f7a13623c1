//! Other people's MPI suites, unmodified: mpi4py's tests and the Intel MPI Benchmarks.

use fabtests_integration::{Job, Mpi, installed};

fn mpi4py(ranks: u32) {
    let mpi4py = installed("mpi4py");
    // Spawning has a test of its own in `mpi.rs`. The three ABI cases send nothing, and one of
    // them fails on this MPICH build whatever the provider.
    let outcome = Job::mpi_command(Mpi::Mpich, ranks, "python3")
        .arg(mpi4py.join("test/main.py"))
        .args(["-q", "-x", "spawn", "-x", "dynproc", "-x", "mpiabi"])
        .env("PYTHONPATH", mpi4py.join("python"))
        .env("MPI4PY_LIBMPI", installed("mpich").join("lib/libmpi.so"))
        .time_limit(900)
        .run();
    outcome.assert_passed().assert_printed("Ran 2076 tests").assert_counted("shm_sent");
}

#[test]
#[ignore = "takes a minute"]
fn mpi4py_passes_on_2_ranks() {
    mpi4py(2);
}

#[test]
#[ignore = "takes over a minute with fewer than 3 cores"]
fn mpi4py_passes_on_3_ranks() {
    mpi4py(3);
}

/// Every benchmark of one IMB program, a few times at each size up to 1 MiB.
fn imb(program: &str, ranks: u32) {
    let job = Job::mpi_command(Mpi::Intel, ranks, program).args(["-npmin", &ranks.to_string()]);
    let outcome = job.args(["-iter", "4", "-msglog", "0:20"]).time_limit(600).run();
    outcome.assert_passed().assert_printed("All processes entering MPI_Finalize");
    outcome.assert_counted("shm_sent");
}

#[test]
fn imb_mpi1_finishes() {
    imb("IMB-MPI1", 4);
}

#[test]
fn imb_nbc_finishes() {
    imb("IMB-NBC", 2);
}

#[test]
fn imb_rma_finishes() {
    imb("IMB-RMA", 2);
}

#[test]
fn imb_mt_finishes() {
    let outcome = Job::mpi_command(Mpi::Intel, 2, "IMB-MT")
        .args(["-thread_level", "multiple", "-repeat", "10", "-warmup", "2"])
        .args(["-count", "1,1000,100000"])
        .env("LD_LIBRARY_PATH", installed("intel-openmp").join("lib"))
        .env("OMP_NUM_THREADS", "2")
        .time_limit(600)
        .run();
    outcome.assert_passed().assert_printed("AllReduceMT").assert_counted("shm_sent");
}
