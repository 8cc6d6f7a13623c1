//! `ci/rxe-lab` ends with the cause when a guest panics. Each test makes host2 panic, since
//! host1 would then wait for it until the time limit.

use fabtests_integration::{Job, installed, root, scratch};

fn assert_fails_with(name: &str, commands: &str, message: &str) {
    installed("lab");
    let script = format!("cd \"$1\"; lab=(\"$2\" --hosts 2 --timeout 300 --)\n{commands}");
    let job = Job::shell(&script).args([scratch(name), root().join("ci/rxe-lab")]);
    let outcome = job.time_limit(240).run();
    assert_eq!(outcome.status, Some(125), "{outcome}");
    outcome.assert_printed(message);
}

#[test]
fn a_panic_at_boot_ends_the_lab() {
    // QEMU, but host2's kernel is told to start a program that it does not have.
    let commands = r#"
        printf '#!/bin/bash\nexec %q "${@/%%guest=2/rdinit=/missing}"\n' \
            "$(type -P qemu-system-x86_64)" >qemu-system-x86_64
        chmod +x qemu-system-x86_64
        PATH=$PWD:$PATH "${lab[@]}" true"#;
    assert_fails_with("panic-boot", commands, "host2 panicked: VFS: Unable to mount root fs");
}

#[test]
fn a_panic_during_the_command_ends_the_lab() {
    let commands = r#""${lab[@]}" rxe-rsh host2 'echo c >/proc/sysrq-trigger'"#;
    assert_fails_with("panic-later", commands, "host2 panicked: sysrq triggered crash");
}
