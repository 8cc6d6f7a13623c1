//! `rsmlx status`: what the user's processes on this host wait for, and why. `docs/status.md` is the
//! manual.

mod answer;
mod ask;
mod findings;
mod jobs;
mod model;
mod phrases;
mod procfs;
mod rates;
mod screen;
mod tags;
mod waits;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Args;

use self::ask::Asker;
use self::model::Job;
use self::rates::Meter;
use self::screen::Detail;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
pub struct Options {
    /// Show every rank and all that it lists, however large the job
    #[arg(long, conflicts_with = "watch")]
    all: bool,
    /// Print everything as JSON; with --watch, one line each time
    #[arg(long)]
    json: bool,
    /// Look again and again, and show the rates on each path
    #[arg(long)]
    watch: bool,
    /// The seconds from one look to the next
    #[arg(long, default_value = "1", value_name = "SECONDS", value_parser = seconds, requires = "watch")]
    interval: Duration,
    /// Ranks to show in full, or launchers whose jobs to show [default: all of yours]
    #[arg(value_name = "PID")]
    pids: Vec<u32>,
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds: f64 = text.trim().parse()?;
    ensure!((0.01..=86400.0).contains(&seconds), "use a number from 0.01 to 86400");
    Ok(Duration::from_secs_f64(seconds))
}

pub fn run(options: &Options) -> Result<()> {
    let (mut asker, mut meter) = (Asker::new(!options.pids.is_empty()), Meter::default());
    let mut is_first = true;
    loop {
        let mut jobs = jobs::assemble(asker.ask_all()?);
        jobs.iter_mut().for_each(|job| job.findings = findings::of(job));
        let unknown = select(&mut jobs, &options.pids);
        if !is_first && jobs.is_empty() && !options.pids.is_empty() {
            return Ok(());
        }
        if options.watch {
            meter.measure(&mut jobs);
        }
        if !jobs.is_empty() || unknown.is_none() {
            match print(&jobs, options) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
                result => result?,
            }
        }
        if let Some(pid) = unknown.filter(|_| is_first) {
            bail!(
                "process {pid} is not yours, or neither it nor a process that it started has an \
                 endpoint of rsmlx that can be seen from here"
            );
        }
        if !options.watch {
            return Ok(());
        }
        is_first = false;
        std::thread::sleep(options.interval);
    }
}

/// Keeps the processes that are among `pids` or descend from one, and returns a pid that kept none.
fn select(jobs: &mut Vec<Job>, pids: &[u32]) -> Option<u32> {
    if pids.is_empty() {
        return None;
    }
    let mut unknown = pids.to_vec();
    jobs.retain_mut(|job| {
        job.processes.retain(|process| {
            let lineage = Vec::from_iter(procfs::lineage(process.pid));
            unknown.retain(|pid| !lineage.contains(pid));
            lineage.iter().any(|pid| pids.contains(pid))
        });
        !job.processes.is_empty()
    });
    unknown.first().copied()
}

fn print(jobs: &[Job], options: &Options) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    if options.json {
        #[derive(serde::Serialize)]
        struct Document<'a> {
            jobs: &'a [Job],
        }
        serde_json::to_writer(&mut out, &Document { jobs })?;
        writeln!(out)?;
        return out.flush();
    }
    if options.watch {
        write!(out, "{}", if io::stdout().is_terminal() { CLEAR_SCREEN } else { "\n" })?;
    }
    if jobs.is_empty() {
        writeln!(out, "No process of yours on this host has an endpoint of rsmlx.")?;
        if rustix::process::geteuid().is_root() {
            writeln!(out, "To look into another user's job, name its launcher's PID or a rank's.")?;
        }
    }
    let processes = || jobs.iter().flat_map(|job| &job.processes);
    let detail = match processes().count() {
        _ if options.watch => Detail::Summary,
        _ if options.all || processes().all(|it| options.pids.contains(&it.pid)) => Detail::Full,
        ..=screen::FEW_PROCESSES => Detail::Brief,
        _ => Detail::Summary,
    };
    for (position, job) in jobs.iter().enumerate() {
        write!(out, "{}", if position == 0 { "" } else { "\n" })?;
        screen::job(&mut out, job, detail)?;
    }
    out.flush()
}
