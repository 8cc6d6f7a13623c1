//! `rsmlx qualify`: the steps that try rsmlx between two hosts, in their order.
//!
//! Each step is a process with a time limit and a log. The report is written again after each, so
//! that a run which is cut short still leaves one.

mod counters;
mod figures;
pub mod host;
mod jobs;
pub mod programs;
mod report;
mod runner;

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use settings::{Settings, Transports};
use verbs_device::{choose, survey};

use crate::{complain, ping, plugin, remote};
use jobs::Jobs;
use report::Report;
use runner::Runner;

/// The exit status when the steps could not be run, as `run` and env(1) have it.
const CANNOT_RUN: u8 = 125;

#[derive(clap::Args)]
pub struct Options {
    /// The other host, which has rsmlx and the MPI where this one does
    host: String,
    /// Ranks on each host
    #[arg(long, value_name = "N", default_value = "4")]
    ranks: std::num::NonZeroU16,
    /// What runs a command on the other host, such as 'srun --overlap -N1 -n1 -w'
    #[arg(long, value_name = "COMMAND", default_value = "ssh")]
    rsh: String,
    /// More options for mpiexec
    #[arg(long, value_name = "OPTIONS", allow_hyphen_values = true)]
    mpiflags: Option<String>,
    /// The data-checked MPI programs to run
    #[arg(long, value_name = "LIST", default_value = programs::USUAL)]
    programs: String,
    /// The percentage of their rounds and largest message, and of the time spent measuring
    #[arg(long, value_name = "PERCENT", default_value = "100")]
    scale: u16,
    /// The folder for the logs and the report [default: rsmlx-qualify]
    #[arg(long, value_name = "FOLDER")]
    logs: Option<PathBuf>,
    /// How long one step may take
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = ping::parse_timeout)]
    time_limit: Duration,
}

/// What the steps share.
struct Session<'a> {
    options: &'a Options,
    rsmlx: PathBuf,
    programs: Vec<&'static str>,
    mpiflags: Vec<String>,
    runner: Runner,
    report: Report,
}

pub fn run(options: &Options) -> ExitCode {
    let Ok(mut session) = Session::new(options).inspect_err(complain) else {
        return ExitCode::from(CANNOT_RUN);
    };
    let outcome = session.run_steps();
    let written = session.report.finish(outcome.as_ref().err()).inspect_err(complain);
    session.runner.end_if_interrupted();
    if outcome.is_err() || written.is_err() {
        ExitCode::from(CANNOT_RUN)
    } else {
        ExitCode::from(u8::from(session.report.failures() != 0))
    }
}

impl<'a> Session<'a> {
    /// Checks the user's input before anything is written.
    fn new(options: &'a Options) -> Result<Self> {
        let host = &options.host;
        // Launchers split a list of hosts at commas, and hand each name to a shell.
        let plain = |it: char| it.is_ascii_alphanumeric() || "._-@:%".contains(it);
        ensure!(host.chars().all(plain), "{host:?} is not a host name");
        remote::command(&options.rsh, host, "")?;
        let mpiflags = shlex::split(options.mpiflags.as_deref().unwrap_or_default());
        Ok(Self {
            options,
            rsmlx: plugin::this_program()?,
            programs: programs::select(&options.programs)?,
            mpiflags: mpiflags.context("--mpiflags has a quote that is not closed")?,
            runner: Runner::new()?,
            report: Report::create(options.logs.as_deref(), host)?,
        })
    }

    fn run_steps(&mut self) -> Result<()> {
        const DESCRIBE: [&str; 2] = ["internal", "describe-host"];
        // The steps that follow say what is wrong if these fail.
        _ = self.log("host", &self.here(&DESCRIBE))?;
        _ = self.log("host-there", &self.there(&DESCRIBE)?)?;
        self.step("doctor-here", &self.here(&["doctor"]))?;
        self.step("doctor-there", &self.there(&["doctor"])?)?;
        let rsh = format!("--rsh={}", self.options.rsh);
        self.step("ping", &self.here(&["ping", &rsh, &self.options.host]))?;
        self.report.say(self.report.read("ping").trim_end());
        if self.report.failures() != 0 {
            self.report.say("No MPI job was tried.");
            return Ok(());
        }
        // Since `ping` has passed, the other host has what this one has.
        let settings = Settings::from_env()?;
        let allowed = settings.transports;
        if allowed.has_verbs() && choose(&survey(), &(&settings).into()).chosen.is_ok() {
            return Jobs::prepare(self)?.run(self, allowed);
        }
        Jobs::prepare(self)?.run(self, Transports { ud: false, rc: false, ..allowed })?;
        self.report.say("All of this went by TCP. No RDMA hardware has been qualified.");
        ensure!(
            !allowed.has_verbs() || self.report.failures() != 0,
            "the RDMA steps need an adapter, and neither host has one: to qualify TCP alone, set \
             FI_RSMLX_TRANSPORTS=shm,tcp"
        );
        Ok(())
    }

    fn here(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.rsmlx);
        command.args(arguments);
        command
    }

    fn there(&self, arguments: &[&str]) -> Result<Command> {
        let Options { rsh, host, .. } = self.options;
        let mut command = remote::command(rsh, host, &self.rsmlx.to_string_lossy())?;
        command.args(arguments);
        Ok(command)
    }

    /// Runs a command that may ask for a password, with its output added to a log.
    fn log(&mut self, name: &str, command: &Command) -> Result<runner::Ending> {
        let log = self.report.open(name)?;
        self.runner.run_on_terminal(command, log, self.options.time_limit)
    }

    fn step(&mut self, name: &str, command: &Command) -> Result<()> {
        let ending = self.log(name, command)?;
        self.report.verdict(name, ending)
    }
}
