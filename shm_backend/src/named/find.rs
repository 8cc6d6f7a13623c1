//! Finding a table among the system's segments, and making sure that a name has only one.
//!
//! There is no lock, which another user could hold or a dead process leave behind. A creator shows
//! its claim and then looks for others: of two that race, at least one sees the other and yields.

use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::{Layout, MAX_NAME, Table};
use crate::sysv::{self, Mapping};

const VERSION: u32 = 1;

/// In every version a table's length ends in these bits, so that no other segment gets attached.
const MARK: usize = 0xa7d;
const MARK_BITS: usize = 0xfff;
const LEN: usize = (size_of::<Layout>() | MARK_BITS) + 1 + MARK;

/// The values of `Layout::state`, apart from 0 for a table that is not to be looked at.
const CLAIMED: u64 = u64::from_le_bytes(*b"rsmlxAV?");
const OPEN: u64 = u64::from_le_bytes(*b"rsmlxAV!");

/// A claim stands for a moment only, unless its process is stopped.
const PATIENCE: Duration = Duration::from_secs(20);

type Name = [u8; MAX_NAME];

enum Found {
    Nothing,
    Claim,
    Open(Table),
}

pub fn open(name: &Name, create: bool) -> io::Result<Table> {
    let (deadline, mut longest_nap) = (Instant::now() + PATIENCE, 1000);
    loop {
        match search(name, None)? {
            Found::Open(table) => return Ok(table),
            _ if !create => return Err(ErrorKind::NotFound.into()),
            Found::Nothing => match claim(name)? {
                Some(table) => return Ok(table),
                None => longest_nap = (longest_nap * 2).min(100_000),
            },
            Found::Claim => {}
        }
        if Instant::now() > deadline {
            return Err(io::Error::new(ErrorKind::TimedOut, "its creator seems to be stopped"));
        }
        std::thread::sleep(Duration::from_micros(transport::random() % longest_nap));
    }
}

/// Makes the table, unless somebody else is doing so or has.
fn claim(name: &Name) -> io::Result<Option<Table>> {
    let table = Table(Mapping::create(LEN)?);
    let layout = table.layout().ok_or(ErrorKind::Other)?;
    // SAFETY: nobody reads the name while the state is 0.
    unsafe { *layout.name.get() = *name };
    layout.version.store(VERSION, Relaxed);
    layout.prepare_lock();
    // SeqCst: pairs with the load in a rival's `search`.
    layout.state.store(CLAIMED, SeqCst);
    let alone = search(name, Some(table.0.id)).map(|found| matches!(found, Found::Nothing));
    layout.state.store(if matches!(alone, Ok(true)) { OPEN } else { 0 }, SeqCst);
    Ok(alone?.then_some(table))
}

fn search(name: &Name, except: Option<sysv::Id>) -> io::Result<Found> {
    let mut found = Found::Nothing;
    for id in sysv::all().filter(|&id| Some(id) != except) {
        let Ok(sysv::Status { len, .. }) = sysv::status(id) else { continue };
        if len & MARK_BITS != MARK {
            continue;
        }
        let mapping = match Mapping::attach(id, len) {
            Ok(mapping) => mapping,
            // It may be the one that we want, so going on could give the name a second table.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => return Err(error),
            Err(_) => continue,
        };
        let head = mapping.start().cast::<Layout>().as_ptr();
        // SAFETY: these fields lie within the `MARK` bytes that the segment has at least, and the
        // name does not change once the state is set.
        let (state, version) = unsafe {
            let state = (*head).state.load(SeqCst);
            if ![CLAIMED, OPEN].contains(&state) || *(*head).name.get() != *name {
                continue;
            }
            (state, (*head).version.load(Relaxed))
        };
        if (version, len) != (VERSION, LEN) {
            return Err(io::Error::new(ErrorKind::InvalidData, "another version of rsmlx made it"));
        } else if state == OPEN {
            return Ok(Found::Open(Table(mapping)));
        }
        found = Found::Claim;
    }
    Ok(found)
}
