//! What the provider's crates log when this program calls them, kept to explain a failure.

use std::cell::RefCell;

use log::{LevelFilter, Log, Metadata, Record};

thread_local!(static LAST: RefCell<Option<String>> = const { RefCell::new(None) });

struct Keeper;

impl Log for Keeper {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        LAST.set(Some(record.args().to_string()));
    }

    fn flush(&self) {}
}

pub fn install() {
    if log::set_logger(&Keeper).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

/// The result of `call`, and the last thing that it logged.
pub fn during<T>(call: impl FnOnce() -> T) -> (T, Option<String>) {
    LAST.take();
    (call(), LAST.take())
}
