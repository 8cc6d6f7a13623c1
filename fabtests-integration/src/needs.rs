//! Ending a test that this machine cannot run, in the way that `ci/leave-out` understands.
//!
//! A test declares nothing: `ci/setup` and `ci/isolate` say what they lack, and the output of every
//! job and every step of preparation that fails is checked for those words.

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{env, fs, process};

const LACKS: &str = "cannot run here: ";

/// What the programs of `api/`, and `setpriv`, say when they may not become another user.
const CANNOT_CHANGE_USER: [&str; 2] = ["must start as root", "setresuid failed"];

/// The programs from `ci/setup apt` that a job may use without asking for that component.
const TOOLS: [&str; 3] = ["jq", "strace", "valgrind"];

/// Ends the test unless this is the machine's own root. A job is always root in its namespaces,
/// which is enough to mount and to unshare, but not to become another user.
pub fn needs_root() {
    if fs::metadata("/proc/self").expect("/proc is mounted").uid() != 0 {
        lacks("changing user needs root");
    }
}

/// Ends the test if the output of a failed command says that it cannot run here.
pub(crate) fn end_if_lacking(output: &str) {
    if let Some((_, reason)) = output.lines().find_map(|line| line.split_once(LACKS)) {
        lacks(reason);
    }
    if CANNOT_CHANGE_USER.iter().any(|words| output.contains(words)) {
        needs_root();
    }
    for tool in TOOLS {
        if output.contains(tool) && !Path::new("/usr/bin").join(tool).exists() {
            lacks(&format!("Debian's {tool} is not installed"));
        }
    }
}

/// Under `ci/leave-out` the test has this process to itself. Anywhere else it fails.
fn lacks(reason: &str) -> ! {
    assert!(env::var_os("RSMLX_LEFT_OUT").is_some(), "{LACKS}{reason}");
    // Rust's harness would capture `eprintln!`, and lose it at the exit.
    writeln!(io::stderr(), "{LACKS}{reason}").expect("stderr is open");
    process::exit(77)
}
