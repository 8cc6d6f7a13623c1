//! The doctor's account of which ranks on this host can reach each other.
//!
//! System V segments are visible in one IPC namespace, and open to their owner alone. Ranks that
//! differ in either need an adapter.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::parent_id;

use super::report::{Report, Status};

/// `PROC_IPC_INIT_INO`: the kernel gives this inode to the namespace that the host boots with.
const HOSTS_NAMESPACE: u64 = 0xEFFF_FFFF;

/// For a host on which shared memory works.
pub fn check(report: &mut Report, has_adapter: bool) {
    report.local_only = !has_adapter;
    if !has_adapter {
        let text = "with no adapter, only ranks of one user in one IPC namespace of this host \
                    reach each other; a rank of another user, IPC namespace or host has no path";
        report.add(Status::Note, "reach", text);
    }
    let Some(own) = ipc_namespace("self") else { return };
    let whose = match ipc_namespace(&parent_id().to_string()) {
        Some(parents) if parents != own => "its parent's",
        _ if own != HOSTS_NAMESPACE => "the host's",
        _ => return,
    };
    let (status, effect) = match has_adapter {
        true => (Status::Note, "are reached through the adapter, which is slower"),
        false => (Status::Warning, "cannot be reached"),
    };
    let text = format!("this process's is not {whose}, and ranks outside it {effect}");
    report
        .add(status, "IPC namespace", text)
        .remedy("start all of a host's ranks in one, as with --ipc=host for their containers");
}

fn ipc_namespace(process: &str) -> Option<u64> {
    Some(fs::metadata(format!("/proc/{process}/ns/ipc")).ok()?.ino())
}
