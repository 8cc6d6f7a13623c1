//! A stand-in for libibverbs, for tests only. It is a model of adapters, and no hardware.
//!
//! A [`Fabric`] is a file that processes share. A program that is started on one of its hosts
//! loads the library of `standin/verbs` as `libibverbs.so.1`, and finds that host's adapter.
//!
//! ```no_run
//! use standin::{Fabric, Profile};
//!
//! let fabric = Fabric::new(Profile::ConnectX3, 2);
//! fabric.host(1).set_lid(40);
//! assert!(fabric.host(1).command("ibv_devinfo").status().unwrap().success());
//! assert_eq!(fabric.counters().violations, 0);
//! ```
//!
//! A test that calls verbs itself wraps its body in [`preloaded`], and picks a host for each
//! thread with [`Host::enter`]. docs/stand-in.md says what is modelled.

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks, reason = "generated")]
#[path = "../../verbs_backend/device/src/abi.rs"]
pub mod abi;
mod counters;
mod fabric;
mod host;
mod launch;
pub mod profile;
pub mod shared;
mod sysfs;

pub use counters::Counters;
pub use fabric::Fabric;
pub use host::{Host, Neighbours};
pub use launch::{FABRIC_VARIABLE, HOST_VARIABLE, LIBRARY_VARIABLE, library, preloaded};
pub use profile::{Profile, QpType};
pub use sysfs::adapter_folder;
