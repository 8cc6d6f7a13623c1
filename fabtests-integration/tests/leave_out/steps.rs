//! What the tests of `ci/leave-out` give it to run.

use std::env;

use fabtests_integration::{Job, installed, needs_root};

#[test]
fn conda() {
    assert!(installed("mpich").join("bin/mpiexec").exists());
}

#[test]
fn namespaces() {
    Job::new("true").run().assert_passed();
}

#[test]
fn nothing() {
    assert_eq!(env::var_os("BROKEN"), None);
}

#[test]
fn root() {
    needs_root();
}

#[test]
#[ignore = "it must not be counted as passed"]
fn slow() {
    panic!("an ignored test ran");
}
