//! `ci/leave-out`, for a user who has no micromamba, no root and no namespaces.

use std::process::Command;

use fabtests_integration::{Job, root, scratch};

const CONDA: &str = "installing from conda-forge needs micromamba on PATH";

/// The status and output of a script, in which `"${tests[@]}"` runs `steps.rs`. It is not a `Job`,
/// which would take what a step lacks for its own.
fn run(name: &str, commands: &str) -> (i32, String) {
    // Ends this test if no user namespace can be had.
    Job::new("true").run().assert_passed();
    // A user namespace with no map makes anyone an ordinary user, who cannot create another.
    let as_that_user = r#"
        steps=$("$CARGO" test -p fabtests-integration --test steps --no-run --message-format json |
            sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')
        mkdir "$RSMLX_DEPS/bin"
        for tool in awk cat dirname flock grep mkdir mktemp readlink rm sed sort tail tee unshare; do
            ln -s "$(type -P $tool)" "$RSMLX_DEPS/bin"
        done
        PATH=$RSMLX_DEPS/bin
        unshare --user "$BASH" -c "tests=(ci/leave-out tests ${steps@Q}); $0" 2>&1"#;
    let output = Command::new("bash")
        .args(["-euo", "pipefail", "-c", as_that_user, commands])
        .current_dir(root())
        .env("CARGO", env!("CARGO"))
        .env("RSMLX_DEPS", scratch(name))
        .env("RSMLX_PLUGIN_DIR", "unused")
        .env_remove("CI")
        .env_remove("RSMLX_LEFT_OUT")
        .output()
        .expect("bash starts");
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    (output.status.code().expect("bash exits"), text)
}

#[test]
fn what_cannot_run_is_named_last_and_is_not_counted_as_passed() {
    let both = r#""$BASH" -c 'ci/leave-out step ci/setup ompi && "$@"' - "${tests[@]}""#;
    let (status, text) = run("leave-out-named", &format!("ci/leave-out allow {both}"));
    let ending = format!(
        "
test conda ... left out: {CONDA}
test namespaces ... left out: isolating a job needs root or user namespaces
test nothing ... ok
test root ... left out: changing user needs root
test slow ... ignored
1 passed, 0 failed, 4 skipped


Left out, because changing user needs root:
    steps: root

Left out, because {CONDA}:
    ci/setup ompi
    steps: conda

Left out, because isolating a job needs root or user namespaces:
    steps: namespaces

This run is incomplete: 4 left out.
"
    );
    assert!(status == 0 && text.ends_with(&ending), "status {status}\n{text}");
}

#[test]
fn a_failure_beside_what_is_left_out_is_still_a_failure() {
    let (status, text) = run("leave-out-failure", r#"BROKEN=1 ci/leave-out allow "${tests[@]}""#);
    assert!(status == 1 && text.contains("0 passed, 1 failed, 4 skipped"), "{status}\n{text}");
    assert!(text.ends_with("3 left out.\n"), "{text}");

    let no_reason = r#"ci/leave-out allow ci/leave-out step "$BASH" -c 'exit 77'"#;
    assert_eq!(run("leave-out-failure", no_reason), (77, String::new()));
}

#[test]
fn nothing_is_left_out_in_ci_or_unless_it_is_allowed() {
    for prefix in ["CI=true ci/leave-out allow", ""] {
        for step in [r#""${tests[@]}""#, "ci/leave-out step ci/setup ompi"] {
            let (status, text) = run("leave-out-strict", &format!("{prefix} {step}"));
            let failed = status != 0 && text.contains(CONDA) && !text.contains("Left out");
            assert!(failed, "{prefix} {step}: status {status}\n{text}");
        }
    }
}
