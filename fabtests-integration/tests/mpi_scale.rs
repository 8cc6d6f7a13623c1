//! Every rank reaches every other, on both sides of the 256 peers at which libfabric's shm stops.

use fabtests_integration::{Job, Mpi};

fn all_pairs(mpi: Mpi, ranks: u32) {
    let outcome = Job::mpi(mpi, ranks, "all_pairs").time_limit(2 * ranks).run();
    outcome.assert_passed().assert_printed("PASS all_pairs");
    let peers = u64::from(ranks - 1);
    let reached_all = outcome.stats().each("shm_sent").filter(|&sent| sent >= peers).count();
    assert_eq!(reached_all, ranks as usize, "ranks that sent to all their peers\n{outcome}");
}

#[test]
fn all_pairs_at_255_ranks() {
    all_pairs(Mpi::Intel, 255);
}

#[test]
fn all_pairs_at_256_ranks() {
    all_pairs(Mpi::Intel, 256);
}

#[test]
fn all_pairs_at_257_ranks() {
    all_pairs(Mpi::Intel, 257);
}

#[test]
fn all_pairs_at_260_ranks() {
    all_pairs(Mpi::Intel, 260);
}

#[test]
#[ignore = "takes minutes on a small machine"]
fn all_pairs_at_520_ranks() {
    all_pairs(Mpi::Intel, 520);
}

#[test]
#[ignore = "takes about a minute on a small machine"]
fn all_pairs_at_260_ranks_under_mpich() {
    all_pairs(Mpi::Mpich, 260);
}

#[test]
#[ignore = "takes about a minute on a small machine"]
fn all_pairs_at_260_ranks_under_open_mpi() {
    all_pairs(Mpi::OpenMpi, 260);
}
