//! The device layer on Soft-RoCE. These change the guest's network and the process's address
//! space, so `ci/lab-device-tests` runs them there, one at a time.

mod adapters;
mod loopback;
mod pages;
mod queues;
mod registration;

use std::process::Command;

fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Waits for something that the kernel does in its own time.
#[track_caller]
fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = std::time::Instant::now();
    loop {
        match attempt() {
            Some(value) => return value,
            None => assert!(start.elapsed().as_secs() < 20, "it never happened"),
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}
