//! The MPI jobs of a qualification: the data-checked programs on each path, and then the
//! measurement with rsmlx and without it.

use std::ffi::OsString;
use std::io::Write;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use settings::Transports;

use super::figures::{self, Figures};
use super::programs::{Programs, SPEED};
use super::runner::Ending;
use super::{Session, counters, host};
use crate::environment::{Environment, OnNode, variable};
use crate::mpi::{Kind, Mpi};
use crate::plugin;
use crate::stats::{BY_RDMA, BY_TCP, TO_STDERR};

const BASELINE: &str = "baseline";

/// The measurement runs for a set time on any link, so a baseline hangs if it takes this long and
/// also several times as long as rsmlx did.
const BASELINE_PATIENCE: Duration = Duration::from_secs(60);

/// What is added to a step's name, its `FI_RSMLX_TRANSPORTS`, and the counters that prove it.
type Path = (&'static str, &'static str, &'static [&'static str]);

fn paths(usable: Transports) -> Vec<Path> {
    let all = if usable.tcp { "all" } else { "shm,ud,rc" };
    let rdma: [Path; 3] =
        [("", all, BY_RDMA), ("-ud", "shm,ud", &["ud_sent"]), ("-rc", "shm,rc", &["rc_sent"])];
    let rdma = rdma.into_iter().filter(|_| usable.has_verbs());
    rdma.chain(usable.tcp.then_some(("-tcp", "shm,tcp", BY_TCP))).collect()
}

pub struct Jobs {
    is_open_mpi: bool,
    /// The options for variables that `rsmlx run` cannot get to the other host by itself.
    forwarding: Vec<String>,
    without_rsmlx: Environment,
    programs: Programs,
}

impl Jobs {
    pub(super) fn prepare(session: &mut Session) -> Result<Self> {
        for tool in ["mpicc", "mpiexec"] {
            let found = which::which(tool).ok();
            found.with_context(|| format!("the MPI jobs need your MPI's {tool} on PATH"))?;
        }
        let (plugin, mpi) = (plugin::find()?, Mpi::on_path());
        let name = mpi.as_ref().map_or("not one that rsmlx knows".into(), Mpi::to_string);
        session.report.say(format!("The MPI is {name}."));
        let kinds = Kind::candidates(mpi.as_ref(), true);
        let with_rsmlx = Environment::for_job(&plugin, mpi.as_ref(), &kinds, OnNode::Rsmlx);
        let forwarding = with_rsmlx.not_forwarded.into_iter().flat_map(|name| ["-x".into(), name]);
        let without_rsmlx = Environment::without_rsmlx(&plugin, mpi.as_ref());
        Ok(Self {
            is_open_mpi: matches!(kinds[..], [Kind::OpenMpi { .. }]),
            forwarding: forwarding.collect(),
            programs: Programs::build(session, &without_rsmlx)?,
            without_rsmlx,
        })
    }

    pub(super) fn run(self, session: &mut Session, usable: Transports) -> Result<()> {
        let limit = session.options.time_limit;
        for program in session.programs.clone() {
            for (suffix, transports, counters) in paths(usable) {
                let mut job = self.on_rsmlx(session, program, session.options.ranks.get());
                let name = format!("{program}{suffix}");
                let (ending, output) =
                    launch(session, &name, job.env("FI_RSMLX_TRANSPORTS", transports), limit)?;
                let ending = ending.and(counters::judge_job(&output, program, counters));
                session.report.verdict(&name, ending)?;
            }
        }
        let (job, start) = (self.on_rsmlx(session, SPEED, 1), Instant::now());
        let (ending, output) = launch(session, SPEED, &job, limit)?;
        let patience = BASELINE_PATIENCE.max(Duration::from_secs(5 * start.elapsed().as_secs()));
        let expected = if usable.has_verbs() { BY_RDMA } else { BY_TCP };
        let ours =
            ending.and(counters::judge_job(&output, SPEED, expected)).and(Figures::parse(&output));
        session.report.verdict(SPEED, ours.as_ref().map(drop).map_err(String::clone))?;
        // It comes last, so that an MPI which hangs without rsmlx spoils nothing else.
        let theirs = self.baseline(session, patience.min(limit));
        let baseline = theirs.as_ref().ok().and_then(Option::as_ref);
        session.report.say(figures::table(ours.as_ref().ok(), baseline));
        theirs.map(drop)
    }

    /// A failure here is the MPI's own, so it does not count against rsmlx.
    fn baseline(&self, session: &mut Session, limit: Duration) -> Result<Option<Figures>> {
        let mut job = Command::new("mpiexec");
        job.args(self.arguments(session, SPEED, 1));
        for (name, value) in TO_STDERR {
            job.args(["--setenv", &format!("{name}={value}")]);
        }
        self.without_rsmlx.apply(&mut job);
        let (mut ending, mut output) = launch(session, BASELINE, &job, limit)?;
        // MPICH on UCX can hang as it ends. If rank 0 does, it has printed its figures and no
        // counters, so nothing says what carried the messages.
        let is_unproven =
            Figures::parse(&output).is_ok() && counters::finished(&output, SPEED).is_err();
        if is_unproven || counters::used_rsmlx(&output) {
            // libfabric finds an installed plugin unasked. Ruling it out from the start would keep
            // an MPI that reads `FI_PROVIDER` from making its usual choice.
            let others = excluding_rsmlx(variable("FI_PROVIDER"));
            job.args(["--setenv", &format!("FI_PROVIDER={others}")]);
            (ending, output) = launch(session, BASELINE, &job, limit)?;
        }
        let figures = counters::judge_baseline(&output).and(Figures::parse(&output));
        let otherwise = if figures.is_ok() { "unclean" } else { "no data" };
        let ending = ending.and(counters::finished(&output, SPEED));
        let ending = ending.and(figures.as_ref().map(drop).map_err(String::clone));
        session.report.verdict_or(otherwise, BASELINE, ending)?;
        Ok(figures.ok())
    }

    fn on_rsmlx(&self, session: &Session, program: &str, ranks: u16) -> Command {
        let mut job = session.here(&["run", "--all-traffic", "--", "mpiexec"]);
        job.args(&self.forwarding).args(self.arguments(session, program, ranks));
        job.envs(TO_STDERR);
        job
    }

    /// What follows `mpiexec`, for this many ranks on each host.
    fn arguments(&self, session: &Session, program: &str, ranks: u16) -> Vec<OsString> {
        let (here, there, folder) = (host::name(), &session.options.host, self.programs.folder());
        let mut words = session.mpiflags.clone();
        if self.is_open_mpi {
            words.extend(["--host".into(), format!("{here}:{ranks},{there}:{ranks}")]);
        } else {
            let hosts = format!("{here},{there}");
            words.extend(["-hosts".into(), hosts, "-ppn".into(), ranks.to_string()]);
        }
        words.extend(["-n".into(), (2 * u32::from(ranks)).to_string()]);
        let mut words: Vec<OsString> = words.into_iter().map(Into::into).collect();
        // Ranks would start in our working folder, which the other host may not have.
        if !session.mpiflags.iter().any(|flag| matches!(flag.trim_matches('-'), "wdir" | "wd")) {
            words.extend(["-wdir".into(), folder.into()]);
        }
        let scale = session.options.scale.to_string();
        words.extend([folder.join(program).into(), "--scale".into(), scale.into()]);
        words
    }
}

/// How the job ended, and what it added to the log after its command line.
fn launch(
    session: &mut Session,
    name: &str,
    job: &Command,
    limit: Duration,
) -> Result<(Ending, String)> {
    let mut log = session.report.open(name)?;
    writeln!(log, "$ {job:?}")?;
    let before = session.report.read(name).len();
    let ending = session.runner.run_job(job, log, limit)?;
    Ok((ending, session.report.read(name).get(before..).unwrap_or_default().into()))
}

/// A value of `FI_PROVIDER` that allows what `old` does, but for rsmlx.
fn excluding_rsmlx(old: Option<OsString>) -> String {
    let old = old.unwrap_or_default().to_string_lossy().into_owned();
    if old.starts_with('^') {
        return format!("{old},rsmlx");
    }
    let others = old.split_terminator(',').filter(|name| !name.eq_ignore_ascii_case("rsmlx"));
    Some(others.collect::<Vec<_>>().join(","))
        .filter(|it| !it.is_empty())
        .unwrap_or("^rsmlx".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ruling_rsmlx_out_keeps_the_sites_own_choice_of_providers() {
        let values = [None, Some("rsMLX"), Some("rsmlx,verbs"), Some("^psm3")];
        let excluding = values.map(|old| excluding_rsmlx(old.map(Into::into)));
        assert_eq!(excluding, ["^rsmlx", "^rsmlx", "verbs", "^psm3,rsmlx"]);
    }
}
