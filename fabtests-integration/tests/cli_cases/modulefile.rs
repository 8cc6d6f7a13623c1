//! Loading the module hides nothing that was found before, and unloading it leaves nothing behind.

use fabtests_integration::{Job, installed, root};

use crate::cli_support::as_a_user;

/// A script that has `module load` and `module unload` for a fresh installation in `$PREFIX`.
fn with_module(commands: &str) -> Job {
    installed("apt");
    let prelude = r#"
        export PREFIX=$TMPDIR/prefix
        CARGO_TARGET_DIR=${BUILT%/*} RSMLX_PROFILE=${BUILT##*/} "$1/packaging/install" >&2
        PATH=/usr/bin:/bin
        module() { eval "$(modulecmd bash "$1" "$PREFIX/share/modulefiles/rsmlx")"; }"#;
    as_a_user(&format!("{prelude}\n{commands}")).arg(root())
}

#[test]
fn the_systems_manual_stays_visible() {
    for before in ["unset MANPATH", "export MANPATH=", "export MANPATH=/usr/share/man"] {
        let outcome =
            with_module(&format!("{before}; module load; manpath; man -w fi_rsmlx")).run();
        outcome.assert_passed().assert_printed("/prefix/share/man/man7/fi_rsmlx.7");
        assert!(outcome.stdout.split([':', '\n']).any(|it| it == "/usr/share/man"), "{outcome}");
    }
}

#[test]
fn libfabrics_own_plugins_stay_visible() {
    let commands = r#"
        mkdir -p "$TMPDIR/core/libfabric"
        touch "$TMPDIR/core/libfabric.so.1"
        LD_LIBRARY_PATH=$TMPDIR/core module load
        [[ $FI_PROVIDER_PATH == "$PREFIX/lib/libfabric:$TMPDIR/core/libfabric" ]]"#;
    with_module(commands).run().assert_passed();
}

#[test]
fn unloading_restores_the_search_paths() {
    let commands = r#"
        paths() { env | grep -E '^(PATH|MANPATH|FI_PROVIDER_PATH|RSMLX_MODULE_\w+)=' | sort; }
        diff <(paths) <(module load; type rsmlx >&2 && module unload && paths)"#;
    for before in ["unset MANPATH", "export MANPATH=/theirs: FI_PROVIDER_PATH=/theirs"] {
        with_module(&format!("{before}{commands}")).run().assert_passed();
    }
}
