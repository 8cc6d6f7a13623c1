//! The doctor's checks of shared memory and of cross-memory attach (CMA).
//!
//! They run between two children, because ranks are siblings too: Yama lets a parent read its
//! child where it stops one sibling from reading another.

use std::fs;
use std::io::{self, BufRead, BufReader, Read};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use platform::Destination;
use settings::Settings;
use shm_backend::Shm;
use transport::{Address, Copied, Identity, Memory, RemoteKey, Transport};
use zerocopy::{FromBytes, IntoBytes};

use super::report::{Report, Status};
use crate::{plugin, provider_log};

const LENT: &[u8] = b"read by a sibling";
const READ: &str = "read";

/// Returns whether an endpoint would have shared memory.
pub fn check(report: &mut Report, settings: &Settings) -> bool {
    const SUBJECT: &str = "shared memory";
    if !settings.transports.shm {
        report.add(Status::Note, SUBJECT, "FI_RSMLX_TRANSPORTS rules out shm");
        return false;
    }
    let own = Shm::open(Identity::fresh(), false).map(drop).map_err(Into::into);
    let copied = match own.and_then(|()| introduce()) {
        Ok(copied) => copied,
        Err(error) => {
            report.add(Status::Warning, SUBJECT, error);
            return false;
        }
    };
    let text = format!(
        "processes can attach each other's System V segments ({} KiB each); kernel.shmmni is {}",
        Shm::SEGMENT_LEN >> 10,
        sysctl("kernel/shmmni").as_deref().unwrap_or("unknown"),
    );
    report.add(Status::Ok, SUBJECT, text);
    if !settings.cma {
        report.add(Status::Note, "CMA", "FI_RSMLX_CMA turns it off");
    } else if copied == READ {
        report.add(Status::Ok, "CMA", "processes can read each other's memory");
    } else {
        let text = format!("{copied}; jobs work, but ranks that share a core lose speed");
        let remedy = match sysctl("kernel/yama/ptrace_scope").as_deref() {
            Some("1" | "2" | "3") => "set the sysctl kernel.yama.ptrace_scope to 0",
            _ => "allow process_vm_readv in this container, as with --cap-add SYS_PTRACE",
        };
        report.add(Status::Warning, "CMA", text).remedy(remedy);
    }
    true
}

fn sysctl(name: &str) -> Option<String> {
    Some(fs::read_to_string(format!("/proc/sys/{name}")).ok()?.trim().to_owned())
}

/// Runs [`lend`] and [`borrow`], and returns what the second printed.
fn introduce() -> Result<String> {
    let program = plugin::this_program()?;
    let mut lender = Command::new(&program)
        .args(["internal", "lend"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start a process")?;
    let offer = lender.stdout.take().and_then(|out| BufReader::new(out).lines().next()?.ok());
    let borrower =
        Command::new(&program).args(["internal", "borrow"]).arg(offer.unwrap_or_default()).output();
    // This closes its input, which is what it waits for.
    lender.wait()?;
    let borrower = borrower.context("cannot start a process")?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim().replace("rsmlx error: ", "");
    ensure!(borrower.status.success(), "{} ({})", text(&borrower.stderr), borrower.status);
    Ok(text(&borrower.stdout))
}

/// Prints where its segment and a buffer are, and keeps them until its input ends.
pub fn lend() -> Result<()> {
    let who = Identity::fresh();
    let (mut shm, mut address) = (Shm::open(who, true)?, Address::new(who));
    shm.describe(&mut address);
    let itself = shm.connect(&address)?;
    let key = shm.register(itself, Memory::Source(LENT.into()));
    let key = key.context("the transport lends no memory")?;
    println!("{}", hex::encode([address.as_bytes(), key.as_bytes()].concat()));
    io::stdin().read_to_end(&mut Vec::new())?;
    Ok(())
}

/// Fails if it cannot attach the lender's segment. Prints [`READ`], or why CMA failed.
pub fn borrow(offer: &str) -> Result<()> {
    let offer = hex::decode(offer)?;
    let Ok((address, key)) = RemoteKey::read_from_suffix(&offer) else {
        bail!("a second process could not make a segment");
    };
    let mut shm = Shm::open(Identity::fresh(), true)?;
    let lender = shm.connect(&Address::parse(address)?);
    let lender = lender.context("cannot attach another process's segment; allow shmat")?;
    let mut copy = [0; LENT.len()];
    // SAFETY: a copy on one host is never left pending.
    let into = Memory::Destination(unsafe { Destination::new(copy.as_mut_ptr(), copy.len()) });
    match provider_log::during(|| shm.copy(lender, into, key, 0, 0)) {
        (Copied::Done, _) if copy == LENT => println!("{READ}"),
        (_, why) => println!("{}", why.as_deref().unwrap_or("the wrong bytes were read")),
    }
    Ok(())
}
