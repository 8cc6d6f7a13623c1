//! What every layer needs in order to be a good guest in a process: the application's buffers,
//! copies, locks, threads, forks, the scheduler, the heap, the network interfaces and the launcher.

pub mod buffer;
pub mod copy;
pub mod fork;
pub mod gate;
pub mod heap;
pub mod interfaces;
pub mod launcher;
mod lock;
pub mod scheduler;
pub mod thread;

pub use buffer::{Destination, Shared, Source};
pub use lock::{Guard, Lock, Overlap, Poisonable, Poisoned, Threading, try_with};
