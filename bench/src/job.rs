//! Running one program on one stack.
//!
//! An MPI that dislikes a provider carries on without it, so no output of an rsmlx job is handed
//! on unless rsmlx's own counters cover every message that the program says it sent.

use std::collections::HashMap;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use fabtests_integration::{Stats, root};

use crate::stack::{ABORT, Site, Stack};

/// As the command line and the C programs spell it.
pub fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().expect("no variant is hidden").get_name().to_owned()
}

pub struct Job<'a> {
    pub stack: Stack,
    pub ranks: usize,
    /// The name of a C file in this folder, without its ending.
    pub program: &'static str,
    pub arguments: Vec<String>,
    /// Goes between `env` and the program: more settings, then perhaps a wrapper.
    pub prefix: &'a [&'a str],
    pub limit_seconds: u32,
}

impl Job<'_> {
    pub fn new(stack: Stack, ranks: usize, program: &'static str, arguments: Vec<String>) -> Self {
        Self { stack, ranks, program, arguments, prefix: &[], limit_seconds: 120 }
    }
}

pub struct Output {
    pub text: String,
    pub wall_seconds: f64,
}

impl Output {
    /// Runs a job that has to succeed, and keeps both of its streams.
    pub fn of(command: &mut Command) -> Result<Self> {
        let start = Instant::now();
        let output = command.output()?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        Self { text, wall_seconds: start.elapsed().as_secs_f64() }.unless_failed(output.status)
    }

    pub fn unless_failed(self, status: ExitStatus) -> Result<Self> {
        if !status.success() {
            self.text.lines().take(20).for_each(|line| eprintln!("    {line}"));
        }
        ensure!(status.success(), "{status}");
        Ok(self)
    }

    /// The number that the program reported under `name`.
    pub fn value(&self, name: &str) -> Option<f64> {
        let start = format!("value {name} ");
        self.text.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok())
    }

    /// How many messages the program sent, which is the last thing that it reports.
    pub fn sent(&self) -> Result<f64> {
        self.value("sent").context("the program did not reach its end")
    }
}

pub struct Runner {
    pub site: Site,
    pub failures: Vec<String>,
    cpus: String,
    built: HashMap<(String, &'static str), String>,
}

impl Runner {
    pub fn new(cpus: String) -> Self {
        Self { site: Site::OneHost, failures: Vec::new(), cpus, built: HashMap::new() }
    }

    /// Compiles `program` for the MPI that runs `stack`, and returns its path.
    pub fn build(&mut self, stack: Stack, program: &'static str) -> Result<String> {
        self.build_for(self.site.mpi(stack), program)
    }

    pub fn build_for(&mut self, mpi: &str, program: &'static str) -> Result<String> {
        if let Some(path) = self.built.get(&(mpi.into(), program)) {
            return Ok(path.clone());
        }
        let output = Command::new(root().join("ci/mpicc"))
            .arg(mpi)
            .arg(root().join(format!("bench/{program}.c")))
            .args(program.starts_with("fabric").then_some("-lfabric"))
            .args(program.ends_with("verbs").then_some("-libverbs"))
            .args(if program.ends_with("plugin") { &["-shared", "-fPIC"][..] } else { &[] })
            .stderr(Stdio::inherit())
            .output()?;
        ensure!(output.status.success(), "{program}.c did not compile for {mpi}");
        let path = String::from_utf8(output.stdout)?.trim_end().to_owned();
        self.built.insert((mpi.into(), program), path.clone());
        Ok(path)
    }

    /// Runs a job. A failure is shown, remembered for the report, and gives `None`.
    pub fn run(&mut self, job: &Job) -> Option<Output> {
        self.try_run(job)
            .inspect_err(|error| {
                let what = match &job.arguments[..] {
                    [only] => only,
                    _ => job.program,
                };
                self.fail(format!("{what} on {}: {error:#}", job.stack.title()));
            })
            .ok()
    }

    pub fn fail(&mut self, failure: String) {
        eprintln!("{failure}");
        self.failures.push(failure);
    }

    fn try_run(&mut self, job: &Job) -> Result<Output> {
        let program = self.build(job.stack, job.program)?;
        let (mpi, provider) = (self.site.mpi(job.stack), job.stack.provider());
        let (ranks, limit) = (job.ranks.to_string(), job.limit_seconds.to_string());
        let site = if job.stack.is_on_tcp() { &Site::Namespaces } else { &self.site };
        let ci_mpi = root().join("ci/mpi").display().to_string();
        let mpi_options = [mpi, "--provider", provider, "--timeout", &limit, &ranks];
        let (launcher, options) = match site {
            Site::Namespaces => {
                ("ci/veth-hosts", [&["--timeout", &limit, "2", &ci_mpi][..], &mpi_options].concat())
            }
            Site::Cluster(hosts) => ("bench/on-hosts", vec![hosts, mpi, provider, &limit]),
            Site::StandIn => {
                ("ci/standin-mpi", vec!["--timeout", &limit, "connectx6", "2", mpi, &ranks])
            }
            _ => ("ci/mpi", mpi_options.into()),
        };
        let start = Instant::now();
        let output = Command::new(root().join(launcher))
            .args(options)
            .args(["env", &format!("BENCH_CPUS={}", self.cpus)])
            .args(self.site.settings(job.stack))
            .args(job.prefix)
            .arg(program)
            .args(&job.arguments)
            .output()?;
        let wall_seconds = start.elapsed().as_secs_f64();
        let errors = String::from_utf8_lossy(&output.stderr);
        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        let aborted =
            self.site.settings(job.stack).contains(&ABORT) && text.contains("value sent ");
        let ended = output.status.success() || aborted;
        if !ended {
            let said =
                errors.lines().chain(text.lines()).filter(|line| !line.starts_with("sample"));
            said.take(20).for_each(|line| eprintln!("    {line}"));
        }
        ensure!(ended, "{}", output.status);
        let output = Output { text, wall_seconds };
        let sent = output.sent()?;
        if matches!(job.stack, Stack::Rsmlx | Stack::RsmlxTcp) {
            check_counters(&format!("{}\n{errors}", output.text), sent, site, job.ranks)?;
        }
        Ok(output)
    }
}

fn check_counters(printed: &str, sent: f64, site: &Site, ranks: usize) -> Result<()> {
    let stats = Stats::parse(printed);
    let total = |counter| stats.sum(counter).unwrap_or(0) as f64;
    let local = total("shm_sent");
    let network = match site {
        Site::Namespaces => total("tcp_sent"),
        _ => total("ud_sent") + total("rc_sent"),
    };
    let covered = match site {
        Site::OneHost => local >= sent,
        _ if ranks == 2 => network >= sent,
        _ => network >= sent / 2.0 && local + network >= sent,
    };
    ensure!(
        covered,
        "the program sent {sent} messages, but rsmlx counted {local} in shared memory and \
         {network} on the network"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_that_bypassed_rsmlx_or_took_the_wrong_path_is_refused() {
        let two_ranks =
            "rsmlx: shm_sent=60 ud_sent=0 rc_sent=0\nrsmlx: shm_sent=40 ud_sent=0 rc_sent=0";
        assert!(check_counters(two_ranks, 100.0, &Site::OneHost, 2).is_ok());
        assert!(check_counters(two_ranks, 101.0, &Site::OneHost, 2).is_err());
        assert!(check_counters(two_ranks, 100.0, &Site::Lab, 2).is_err());
        let by_tcp = "rsmlx: shm_sent=0 ud_sent=0 rc_sent=0 tcp_sent=100";
        assert!(check_counters(by_tcp, 100.0, &Site::Namespaces, 2).is_ok());
        assert!(check_counters(by_tcp, 100.0, &Site::Lab, 2).is_err());
        assert!(check_counters("", 1.0, &Site::OneHost, 2).is_err());
    }
}
