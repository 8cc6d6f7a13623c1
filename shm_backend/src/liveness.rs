//! Proof that a process lives.
//!
//! The proof is a tiny segment that only its owner attaches, so the kernel removes it when that
//! process dies and not before. It needs no process id, thread or timer: it works across process
//! namespaces, and a stopped process keeps it.

use std::io;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use platform::fork::PerProcess;
use transport::Fault;

use crate::sysv::{self, Mapping};

/// Odd enough that another program's segment under a reused id does not pass for ours.
const LEN: usize = 77;

/// This process's proof, which all its contexts share.
pub struct LivenessToken(Mapping);

impl LivenessToken {
    pub fn get() -> io::Result<Arc<Self>> {
        static TOKEN: PerProcess<Mutex<Weak<LivenessToken>>> = PerProcess::new();
        let mut current = TOKEN.get().lock();
        if let Some(liveness) = current.upgrade() {
            return Ok(liveness);
        }
        let liveness = Arc::new(Self(Mapping::create(LEN)?));
        *current = Arc::downgrade(&liveness);
        Ok(liveness)
    }

    /// What to give to [`is_alive`]; never 0.
    pub fn name(&self) -> u64 {
        self.0.id as u64 + 1
    }
}

pub fn is_alive(name: u64) -> bool {
    sysv::Id::try_from(name.wrapping_sub(1)).is_ok_and(|id| match sysv::status(id) {
        Ok(status) => status.len == LEN,
        // After `setuid` we may no longer look at it, but it is there.
        Err(cause) => cause == Fault::OtherUser,
    })
}
