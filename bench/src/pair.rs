//! The two-rank suite: choosing the cases, and running the stacks in turn, round after round.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::job::{Job, Runner, name};
use crate::placement::{Results, Sample};
use crate::report::{KIB, MIB, Report, parse_size};
use crate::stack::{Site, Stack};
use crate::{plot, tables};

pub const MATCH_DEPTH: usize = 4096;
pub const IDLE_PEERS: usize = 1000;

/// Unless told otherwise, a run ends after this many rounds, and begins none after this time.
const MOST_ROUNDS: usize = 16;
const LAST_START: Duration = Duration::from_secs(220);

/// Sizes that no stack's thresholds and alignments were chosen for.
const ODD_SIZES: [usize; 5] = [43, 1000, 5001, 100_003, 3_000_001];

/// Sizes that every stack sends without waiting for the receive, so that a sender can run ahead.
const STREAM_SIZES: [usize; 4] = [8, 64, 512, 4000];

/// What the stacks on TCP measure unless told otherwise.
const TCP_FIGURES: [Figure; 2] = [Figure::Echo, Figure::Rate];
const TCP_SIZES: [usize; 5] = [8, 4 * KIB, 64 * KIB, MIB, 16 * MIB];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Figure {
    /// One message back and forth, at each size
    Echo,
    /// Both ways at once, at each size
    Exchange,
    /// Blocking sends and receives one way, of up to 4 KiB
    Stream,
    /// 8 B messages in windows of 64
    Rate,
    /// 4,096 posted receives, matched last first
    Match,
    Put,
    Get,
    FetchAdd,
    /// A copy by one core, at each size, for the plot
    Memcpy,
    /// 8 B latency at the libfabric API
    Api,
    /// The same with 1,000 idle local peers
    ApiIdle,
    /// The same with FI_THREAD_SAFE
    ApiSafe,
}

#[derive(clap::Args)]
pub struct Options {
    /// [default: all but rxm and rxd; with --hosts, rsmlx,rxm,ucx]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    stacks: Vec<Stack>,
    /// [default: all; on TCP, echo and rate]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    figures: Vec<Figure>,
    /// For echo, exchange and memcpy [default: 0, the powers of two to 16M, and five odd sizes]
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    sizes: Vec<usize>,
    /// How many times each stack is started [default: up to 16, for about four minutes]
    #[arg(long)]
    rounds: Option<usize>,
    /// Samples of each case in a round [default: 3, and more where the cases are few]
    #[arg(long)]
    passes: Option<usize>,
    /// Run one rank on each of two hosts
    #[arg(long, value_name = "HOST,HOST")]
    hosts: Option<String>,
    /// Run nothing, and report on the samples.txt of earlier runs
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["stacks", "figures", "sizes", "rounds", "passes", "hosts"])]
    from: Vec<PathBuf>,
}

impl Options {
    fn stacks(&self) -> Vec<Stack> {
        let on_node = [Stack::Rsmlx, Stack::Shm, Stack::Intel, Stack::Ompi, Stack::Ucx];
        match (&self.stacks[..], &self.hosts) {
            ([], None) => [&on_node[..], &Stack::ON_TCP].concat(),
            ([], Some(_)) => vec![Stack::Rsmlx, Stack::Rxm, Stack::Ucx],
            (chosen, _) => chosen.into(),
        }
    }

    fn sizes(&self, stack: Stack) -> Vec<usize> {
        if !self.sizes.is_empty() {
            return self.sizes.clone();
        } else if stack.is_on_tcp() {
            return TCP_SIZES.into();
        }
        let mut sizes: Vec<_> =
            (0..=24).map(|power| 1 << power).chain(ODD_SIZES).chain([0]).collect();
        sizes.sort_unstable();
        sizes
    }

    /// The jobs of one round on one stack.
    fn jobs(&self, stack: Stack) -> Vec<Job<'static>> {
        let figures = match &self.figures[..] {
            [] if stack.is_on_tcp() => &TCP_FIGURES,
            [] => Figure::value_variants(),
            chosen => chosen,
        };
        let (mut mpi, mut api) = (Vec::new(), Vec::new());
        for &figure in figures {
            let (cases, sizes) = match figure {
                Figure::Memcpy if stack != self.stacks()[0] => continue,
                Figure::Echo | Figure::Exchange | Figure::Memcpy => (&mut mpi, self.sizes(stack)),
                Figure::Rate | Figure::Put | Figure::Get | Figure::FetchAdd => (&mut mpi, vec![8]),
                Figure::Stream => (&mut mpi, STREAM_SIZES.into()),
                Figure::Match => (&mut mpi, vec![MATCH_DEPTH]),
                Figure::Api | Figure::ApiSafe if stack.is_provider() && !stack.is_on_tcp() => {
                    (&mut api, vec![0])
                }
                // libfabric's shm stops at 256 peers.
                Figure::ApiIdle if stack == Stack::Rsmlx && self.hosts.is_none() => {
                    (&mut api, vec![IDLE_PEERS])
                }
                Figure::Api | Figure::ApiSafe | Figure::ApiIdle => continue,
            };
            cases.extend(sizes.iter().map(|size| format!("{}:{size}", name(&figure))));
        }
        [("mpi_pair", mpi), ("fabric_pair", api)]
            .into_iter()
            .filter(|(_, cases)| !cases.is_empty())
            .map(|(program, mut cases)| {
                let passes = self.passes.unwrap_or((60 / cases.len()).max(3));
                cases.insert(0, passes.to_string());
                Job::new(stack, 2, program, cases)
            })
            .collect()
    }
}

fn measure(options: &Options, runner: &mut Runner) -> Result<String> {
    if let Some(hosts) = &options.hosts {
        let on_node = [Stack::Shm, Stack::Intel, Stack::Ompi];
        ensure!(hosts.split(',').count() == 2, "--hosts takes two names and a comma between them");
        ensure!(
            !options.stacks().iter().any(|stack| on_node.contains(stack) || stack.is_on_tcp()),
            "between hosts the stacks are rsmlx, rxm, rxd and ucx"
        );
        runner.site = Site::Cluster(hosts.clone());
    }
    let mut jobs: Vec<_> = options.stacks().iter().flat_map(|&stack| options.jobs(stack)).collect();
    ensure!(!jobs.is_empty(), "none of these figures applies to these stacks");
    for job in &jobs {
        runner.build(job.stack, job.program)?;
    }
    let mut samples = String::new();
    let start = Instant::now();
    for round in 1..=options.rounds.unwrap_or(MOST_ROUNDS) {
        if options.rounds.is_none() && start.elapsed() > LAST_START {
            break;
        }
        eprintln!("round {round}, after {} s", start.elapsed().as_secs());
        // A job that failed is not tried again: it may have done so by running out of time.
        jobs.retain(|job| {
            let Some(output) = runner.run(job) else { return false };
            for sample in output.text.lines().filter_map(|line| line.strip_prefix("sample ")) {
                samples += &format!("{} {sample}\n", name(&job.stack));
            }
            true
        });
        // So that no stack always runs in the wake of the same other one.
        jobs.reverse();
    }
    Ok(samples)
}

pub fn run(options: &Options, runner: &mut Runner, out: &Path) -> Result<Report> {
    let mut text = String::new();
    for file in &options.from {
        text +=
            &fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    }
    if options.from.is_empty() {
        text = measure(options, runner)?;
        fs::write(out.join("samples.txt"), &text)?;
    }
    let parse = |line| Sample::parse(line).with_context(|| format!("this is not a sample: {line}"));
    let samples = text.lines().map(parse).collect::<Result<Vec<_>>>()?;
    let (on_tcp, others): (Vec<_>, Vec<_>) = samples.into_iter().partition(Sample::is_on_tcp);
    let results = Results::group(&others);
    let mut report = tables::write(&results);
    if let Some(svg) = plot::draw(&results)? {
        fs::write(out.join("pair.svg"), svg)?;
        report.paragraph("![Latency and bandwidth against message size](pair.svg)");
    }
    tables::add_tcp(&mut report, &Results::group(&on_tcp));
    Ok(report)
}
