//! With no adapter, `doctor` says which ranks of a host cannot reach each other.

use crate::{doctor, without_adapters};

#[test]
fn doctor_names_the_limits_of_a_host_with_no_adapter() {
    let outcome = without_adapters("rsmlx doctor").run();
    outcome
        .assert_passed()
        .assert_printed("a rank of another user, IPC namespace or host has no path");
    assert!(!outcome.stdout.contains("rsmlx works on this host."), "{outcome}");
}

#[test]
fn doctor_warns_of_an_ipc_namespace_of_its_own() {
    let warning = "warning IPC namespace: this process's is not its parent's";
    doctor("unshare --ipc").assert_passed().assert_printed(warning).assert_printed("--ipc=host");
    let outcome = doctor("");
    assert!(!outcome.assert_passed().stdout.contains(warning), "{outcome}");
}
