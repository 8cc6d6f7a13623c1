//! Memory that the adapter may touch: our own pools, and the application's buffers.

mod cache;
mod maps;
mod monitor;
mod pool;
mod region;
mod registrar;
#[cfg(test)]
mod tests;

pub use pool::Pool;
pub use region::MemoryAccess;
pub use registrar::{Registrar, Registration};
