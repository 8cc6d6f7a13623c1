//! The lines of `FI_RSMLX_STATS`.
//!
//! An MPI may open endpoints that it never uses, and their zeros would look like a bypass. So such
//! a line is printed only at exit, and only by a process that has printed no other.

use std::fmt::Write as _;
use std::io::Write as _;

use parking_lot::Mutex;
use platform::fork::PerProcess;

use crate::worker::Context;

#[derive(Default)]
enum Printed {
    #[default]
    Nothing,
    /// Nothing yet, and this is the line of an unused endpoint.
    Withheld(String),
    Some,
}

static PRINTED: PerProcess<Mutex<Printed>> = PerProcess::new();

/// For a context that has closed.
pub fn report(context: &Context) {
    let (mut line, mut is_used) = (String::from("rsmlx:"), context.has_had_peers());
    context.counters(&mut |name, value| {
        is_used |= value != 0;
        _ = write!(line, " {name}={value}");
    });
    match &mut *PRINTED.get().lock() {
        printed if is_used => *printed = print(line),
        printed @ Printed::Nothing => *printed = Printed::Withheld(line),
        _ => {}
    }
}

pub fn report_at_exit() {
    let mut printed = PRINTED.get().lock();
    if let Printed::Withheld(line) = std::mem::take(&mut *printed) {
        *printed = print(line);
    }
}

fn print(line: String) -> Printed {
    // One write, so that the lines of ranks do not mix. Nowhere is left to report a failure.
    _ = std::io::stderr().write_all((line + "\n").as_bytes());
    Printed::Some
}
