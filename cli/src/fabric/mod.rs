//! The real libfabric, loaded at run time as an MPI loads it.

mod core;
mod endpoint;
mod library;

pub use core::Core;
pub use endpoint::Endpoint;
pub use library::Library;
