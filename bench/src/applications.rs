//! Debian's LAMMPS and HPCC with a core for each rank, under `rsmlx run` and on Open MPI 4 alone.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use fabtests_integration::{root, scratch};

use crate::job::{Output, Runner, name};
use crate::report::{Report, Target, median, number};
use crate::user::{Launch, Mpi, allowed_cpus};

const NO_SLOWER: Target = Target::AtLeast(1.0);
/// Starting and ending a job takes a few messages. Each rank of these jobs sends far more than this.
const FEWEST_MESSAGES: usize = 1000;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Application {
    Lammps,
    Hpcc,
}

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, value_delimiter = ',', ignore_case = true, default_value = "lammps,hpcc")]
    applications: Vec<Application>,
    /// How many times each job runs
    #[arg(long, default_value_t = 7)]
    rounds: usize,
}

/// What a figure is called in the report and in HPCC's summary, and whether more of it is better.
const HPCC_FIGURES: [(&str, &str, bool); 6] = [
    ("HPL, s", "HPL_time", false),
    ("PTRANS, GB/s", "PTRANS_GBs", true),
    ("RandomAccess, GUP/s", "MPIRandomAccess_GUPs", true),
    ("FFT, Gflop/s", "MPIFFT_Gflops", true),
    ("random ring, us", "RandomlyOrderedRingLatency_usec", false),
    ("random ring, GB/s", "RandomlyOrderedRingBandwidth_GBytes", true),
];

struct Figure {
    title: &'static str,
    value: f64,
    more_is_better: bool,
}

struct Run {
    figures: Vec<Figure>,
    /// A result that has to be the same on every stack.
    answer: f64,
}

fn after(text: &str, label: &str) -> Result<f64> {
    let rest = text.lines().rev().find_map(|line| line.strip_prefix(label));
    let word = rest.and_then(|rest| rest.split_whitespace().next());
    word.and_then(|word| word.parse().ok()).with_context(|| format!("no number after `{label}`"))
}

/// The two factors of `number` that are nearest to each other, the smaller first.
fn factors(number: usize) -> (usize, usize) {
    let small = (1..=number.isqrt()).rev().find(|&it| number.is_multiple_of(it)).unwrap_or(1);
    (small, number / small)
}

/// HPCC reads the first word of each line, and knows the lines by their order.
fn hpcc_input(ranks: usize) -> String {
    let (rows, columns) = factors(ranks);
    let order = (ranks * 500_000).isqrt();
    let problem = format!("title title out 8 1 {order} 1 64 0 1 {rows} {columns} 16.0");
    let algorithm = "1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8";
    format!("{problem} {algorithm} separator 0 0 0 0 ").replace(' ', " \n")
}

impl Application {
    fn run(self, launch: Launch, cpus: &[usize], folder: &Path) -> Result<Run> {
        let ranks = cpus.len();
        let mut command = launch.command(Mpi::Ompi4, ranks, cpus, 600);
        command.current_dir(folder).env("OMP_NUM_THREADS", "1");
        let summary = folder.join("hpccoutf.txt");
        match self {
            Self::Lammps => {
                let (x, y) = factors(ranks);
                command.args(["lmp", "-log", "none", "-in"]).arg(root().join("bench/lj.lammps"));
                for (side, ranks) in [("x", x), ("y", y), ("z", 1)] {
                    command.args(["-var", side, &(5 * ranks).to_string()]);
                }
            }
            Self::Hpcc => {
                fs::write(folder.join("hpccinf.txt"), hpcc_input(ranks))?;
                // HPCC appends to it.
                fs::write(&summary, "")?;
                command.arg("hpcc");
            }
        }
        let Output { text, wall_seconds } = Output::of(&mut command)?;
        launch.check_counters(Mpi::Ompi4, ranks, &text, (ranks * FEWEST_MESSAGES) as f64)?;
        let seconds = |title, value| Figure { title, value, more_is_better: false };
        let mut figures = vec![seconds("launch to exit, s", wall_seconds)];
        let answer = match self {
            Self::Lammps => {
                figures.push(seconds("3,000 steps, s", after(&text, "Loop time of ")?));
                after(&text, "energy ")?
            }
            Self::Hpcc => {
                let text = fs::read_to_string(summary)?;
                ensure!(after(&text, "Success=")? == 1.0, "HPCC's own checks failed");
                for (title, key, more_is_better) in HPCC_FIGURES {
                    let value = after(&text, &format!("{key}="))?;
                    figures.push(Figure { title, value, more_is_better });
                }
                after(&text, "HPL_Xnorm1=")?
            }
        };
        Ok(Run { figures, answer })
    }

    /// A row for each figure. The two jobs of a round run one after the other.
    fn compare(self, rounds: usize, cpus: &[usize]) -> Result<Vec<Vec<String>>> {
        let folder = scratch("bench-applications");
        let mut pairs = Vec::new();
        for round in 0..rounds {
            let run = |launch| self.run(launch, cpus, &folder);
            let first = (round % 2 == 1).then(|| run(Launch::Rsmlx(""))).transpose()?;
            let alone = run(Launch::Alone)?;
            let ours = first.map_or_else(|| run(Launch::Rsmlx("")), Ok)?;
            let same = (ours.answer - alone.answer).abs() <= 1e-6 * alone.answer.abs();
            ensure!(same, "the result was {} on rsmlx, and {} alone", ours.answer, alone.answer);
            pairs.push([alone.figures, ours.figures]);
        }
        let row = |(at, figure): (usize, &Figure)| {
            let values = |side: usize| pairs.iter().map(move |pair| pair[side][at].value);
            let ratio =
                |(alone, ours)| if figure.more_is_better { ours / alone } else { alone / ours };
            let ratios: Vec<f64> = values(0).zip(values(1)).map(ratio).collect();
            let [least, most] =
                [f64::min, f64::max].map(|pick| ratios.iter().copied().reduce(pick));
            vec![
                format!("{}: {}", name(&self).to_uppercase(), figure.title),
                number(median(values(0).collect())),
                number(median(values(1).collect())),
                NO_SLOWER.judge(median(ratios)),
                format!("{} to {}", number(least), number(most)),
            ]
        };
        Ok(pairs.first().context("--rounds takes 1 or more")?[0]
            .iter()
            .enumerate()
            .map(row)
            .collect())
    }
}

pub fn run(options: &Options, runner: &mut Runner) -> Result<Report> {
    let cpus = allowed_cpus()?;
    let mut rows = Vec::new();
    for application in &options.applications {
        match application.compare(options.rounds, &cpus) {
            Ok(more) => rows.extend(more),
            Err(error) => runner.fail(format!("{}: {error:#}", name(application))),
        }
    }
    let mut report = Report::new(&format!("Applications on {} ranks", cpus.len()));
    report.paragraph("Medians. A ratio is how many times better the job under `rsmlx run` is.");
    report.table(&["Figure", "Alone", "rsmlx", "Ratio", "Ratios of the rounds"], &rows);
    Ok(report)
}
