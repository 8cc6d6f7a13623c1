//! The harness for suites that load the built plugin into real programs.
//!
//! A test describes a [`Job`], runs it here or in the Soft-RoCE [`lab`], and asserts on its
//! [`Outcome`]. Whatever the job needs is installed, built and compiled on first use, and the
//! scripts in `ci/` do the running, so a failure prints a command that repeats it from the shell.
//!
//! ```no_run
//! use fabtests_integration::{Job, Mpi};
//!
//! Job::mpi(Mpi::Intel, 4, "p2p").run().assert_passed().assert_counted("shm_sent");
//! Job::api("probe").arg("a_claimed_message_can_be_truncated").run().assert_passed();
//! ```
//!
//! `RSMLX_PROFILE=quick` tests that Cargo profile's plugin, and `RSMLX_TEST_PROVIDER=tcp` tries a
//! program on another provider (where assertions on counters then fail). A fault of the harness
//! itself is a panic, like any failed test.

pub mod fabtests;
mod job;
pub mod lab;
mod needs;
mod outcome;
mod programs;
pub mod stand_in;
mod stats;
mod workspace;

pub use job::Job;
pub use needs::needs_root;
pub use outcome::Outcome;
pub use programs::{Mpi, api_program};
pub use stats::Stats;
pub use workspace::{documented, installed, plugin, plugin_dir, root, scratch};
