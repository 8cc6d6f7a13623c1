//! Launches the C programs of this folder on rsmlx and its peers, and reports the ratios.
//!
//! A missed target is a result and exits 0. A job that fails, delivers wrong data or bypasses
//! rsmlx is reported as such, the other jobs still run, and the exit status is 1.

mod applications;
mod away;
mod connections;
mod job;
mod load;
mod many;
mod pair;
mod placement;
mod plot;
mod report;
mod scale;
mod stack;
mod tables;
mod turns;
mod user;
mod verbs;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use fabtests_integration::root;

#[derive(Parser)]
#[command(about)]
struct Options {
    #[command(subcommand)]
    suite: Suite,
    /// The folder for reports [default: target/bench]
    #[arg(long, global = true)]
    out: Option<PathBuf>,
    /// The two CPUs that ranks are pinned to. `many` and `applications` take all that they may use
    #[arg(long, global = true, default_value = "0,1")]
    cpus: String,
}

#[derive(Subcommand)]
enum Suite {
    /// Latency, bandwidth, rate and matching between two pinned ranks
    Pair(pair::Options),
    /// Incast, all-to-all, halo, collectives and streams under `rsmlx run`, beside the MPI alone
    Many(many::Options),
    /// LAMMPS and HPCC under `rsmlx run`, beside the MPI alone
    Applications(applications::Options),
    /// One-sided operations, and overlap, while a rank polls, sleeps or computes
    Away(away::Options),
    /// Connected endpoints: latency beside RDM, and the memory of a server
    Connections(connections::Options),
    /// Time and memory with many addresses, peers, messages, regions, ranks and threads
    Scale(scale::Options),
    /// Packets, instructions and memory on Soft-RoCE
    Verbs(verbs::Options),
}

fn main() -> ExitCode {
    let Err(error) = run(Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("rsmlx-bench: {error:#}");
    ExitCode::FAILURE
}

fn run(options: Options) -> anyhow::Result<()> {
    let out = std::path::absolute(options.out.unwrap_or_else(|| root().join("target/bench")))?;
    std::fs::create_dir_all(&out)?;
    let mut runner = job::Runner::new(options.cpus);
    let (name, mut report) = match options.suite {
        Suite::Pair(options) => ("pair.md", pair::run(&options, &mut runner, &out)?),
        Suite::Many(options) => ("many.md", many::run(&options, &mut runner)?),
        Suite::Applications(options) => {
            ("applications.md", applications::run(&options, &mut runner)?)
        }
        Suite::Away(options) => ("away.md", away::run(&options, &mut runner)?),
        Suite::Connections(options) => ("connections.md", connections::run(&options, &mut runner)?),
        Suite::Scale(options) => ("scale.md", scale::run(&options, &mut runner)?),
        Suite::Verbs(options) => ("verbs.md", verbs::run(&options, &mut runner)?),
    };
    if !runner.failures.is_empty() {
        report.heading("Failed jobs");
        report.paragraph(&format!("- {}", runner.failures.join("\n- ")));
    }
    print!("{report}");
    std::fs::write(out.join(name), report.to_string())?;
    eprintln!("wrote {}", out.join(name).display());
    anyhow::ensure!(runner.failures.is_empty(), "failed jobs: {}", runner.failures.len());
    Ok(())
}
