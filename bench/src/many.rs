//! The many-rank suite: the patterns of applications under `rsmlx run`, beside the same MPI alone.

use std::iter;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::job::{Runner, name};
use crate::placement::{FEWEST_SAMPLES, NEAR_SECONDS};
use crate::report::{KIB, MIB, Report, Target, median, number, parse_size, scaled, size_name};
use crate::tables;
use crate::turns::{LiveJob, Sample};
use crate::user::{Launch, Mpi, allowed_cpus};

const LEVEL: Target = Target::AtLeast(tables::LEVEL);
const MEAN: Target = Target::AtLeast(1.1);

/// A turn counts only if all its bare line times lie within this factor.
const ONE_PLACEMENT: f64 = 2.0;
/// A turn is dropped if other programs left a job less than this share of its cores.
const FEWEST_CORES: f64 = 0.9;
/// How many turns of a case may be dropped in a round.
const MOST_DROPPED: usize = 40;
/// No turn of a case begins after this time in a round.
const LONGEST_CASE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Figure {
    /// Windows of 8 from every rank to rank 0
    Incast,
    Alltoall,
    /// 26 neighbours; the size is that of a face
    Halo,
    Allreduce,
    Broadcast,
    /// Windows of 64 both ways, between pairs of ranks
    Window,
    /// Blocking sends and receives one way, between pairs of ranks
    Stream,
}

impl Figure {
    fn sizes(self) -> &'static [usize] {
        match self {
            Self::Incast => &[8, 64 * KIB],
            Self::Alltoall => &[8, 256 * KIB],
            Self::Halo => &[KIB, 64 * KIB],
            Self::Allreduce | Self::Broadcast => &[8, 64 * KIB, MIB],
            Self::Window => &[4 * KIB],
            Self::Stream => &[8, 64, 512, 4 * KIB, 64 * KIB, MIB],
        }
    }
}

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, value_delimiter = ',', ignore_case = true, default_value = "impi,mpich,ompi")]
    mpis: Vec<Mpi>,
    /// [default: all]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    figures: Vec<Figure>,
    /// Multiples of 8 B [default: a few for each figure]
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    sizes: Vec<usize>,
    /// [default: one for each CPU, and 16 and 64 if those are more]
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u16).range(2..=2048))]
    ranks: Vec<u16>,
    /// How many times each job is started [default: 5 with a core for each rank, else 1]
    #[arg(long)]
    rounds: Option<usize>,
    /// Turns of each case in a round; slow cases take fewer, down to 3
    #[arg(long, default_value_t = 9)]
    turns: usize,
    /// Also run rsmlx with these settings and flags, as in 'FI_RSMLX_CMA=no --all-traffic'
    #[arg(long, value_name = "WORDS", allow_hyphen_values = true)]
    variant: Vec<String>,
}

impl Options {
    fn cases(&self) -> Vec<Case> {
        let figures =
            if self.figures.is_empty() { Figure::value_variants() } else { &self.figures };
        let cases = |&figure: &Figure| {
            let sizes = if self.sizes.is_empty() { figure.sizes() } else { &self.sizes };
            sizes.iter().map(move |&size| Case { figure, size, turns: Vec::new() })
        };
        figures.iter().flat_map(cases).collect()
    }

    fn rank_counts(&self, cores: usize) -> Vec<usize> {
        match &self.ranks[..] {
            [] => iter::once(cores).chain([16, 64].into_iter().filter(|&n| n > cores)).collect(),
            chosen => chosen.iter().map(|&ranks| ranks.into()).collect(),
        }
    }

    fn launches(&self) -> Vec<Launch<'_>> {
        let variants = self.variant.iter().map(|words| Launch::Rsmlx(words));
        [Launch::Alone, Launch::Rsmlx("")].into_iter().chain(variants).collect()
    }

    fn header(&self, columns: &[&str]) -> Vec<String> {
        let variants = self.variant.iter().map(|words| format!("`{words}`"));
        columns.iter().map(ToString::to_string).chain(variants).collect()
    }
}

/// How to sample the cases of one comparison.
struct Plan {
    sample: Duration,
    turns: usize,
    /// How many the ranks should keep busy.
    cores: usize,
}

struct Case {
    figure: Figure,
    size: usize,
    /// A sample of each launch, the MPI alone first.
    turns: Vec<Vec<Sample>>,
}

impl Case {
    /// Takes turns, between two steps that are checked in full.
    fn measure(&mut self, jobs: &mut [LiveJob], plan: &Plan) -> Result<()> {
        let (figure, size) = (name(&self.figure), self.size);
        let mut turn = |repeats, reversed: bool| -> Result<Vec<_>> {
            let sample = |job: &mut LiveJob| job.sample(&figure, size, repeats);
            if !reversed {
                return jobs.iter_mut().map(sample).collect();
            }
            let samples: Vec<_> = jobs.iter_mut().rev().map(sample).collect();
            samples.into_iter().rev().collect()
        };
        turn(0, false)?;
        let start = Instant::now();
        let (mut repeats, mut kept) = (1, 0);
        for taken in 1..=MOST_DROPPED + plan.turns {
            let samples = turn(repeats, taken % 2 == 0)?;
            let slowest = samples.iter().map(|sample| sample.seconds).fold(0.0, f64::max);
            let fitting = (plan.sample.as_secs_f64() / slowest).ceil() as usize;
            let undisturbed = samples.iter().all(|it| it.cores >= FEWEST_CORES * plan.cores as f64);
            // A much shorter one than intended is mostly start-up.
            if undisturbed && 2 * repeats >= fitting {
                self.turns.push(samples);
                kept += 1;
            }
            if kept == plan.turns
                || kept >= FEWEST_SAMPLES && start.elapsed() > 40 * plan.sample
                || start.elapsed() > LONGEST_CASE
            {
                break;
            }
            repeats = if undisturbed { fitting } else { repeats.max(fitting) };
        }
        if repeats > 1 {
            turn(0, false)?;
        }
        Ok(())
    }

    fn seconds(&self, launch: usize) -> Option<f64> {
        median(self.turns.iter().map(|turn| turn[launch].seconds).collect())
    }

    /// How many times faster than the MPI alone, over the turns whose line time `counts`.
    fn advantage_where(&self, launch: usize, counts: impl Fn(f64) -> bool) -> Option<f64> {
        let ratio = |turn: &Vec<Sample>| {
            let lines = [turn[0].lines, turn[launch].lines].concat();
            let least = lines.iter().copied().fold(f64::INFINITY, f64::min);
            let held = lines.iter().all(|&line| line <= ONE_PLACEMENT * least);
            (held && counts(least)).then(|| turn[0].seconds / turn[launch].seconds)
        };
        let ratios: Vec<_> = self.turns.iter().filter_map(ratio).collect();
        (ratios.len() >= FEWEST_SAMPLES).then(|| median(ratios))?
    }

    /// Long samples seldom keep one placement. They all count then, as each has seen both.
    fn advantage(&self, launch: usize) -> Option<f64> {
        let ratio = |turn: &Vec<Sample>| turn[0].seconds / turn[launch].seconds;
        let of_all = || median(self.turns.iter().map(ratio).collect());
        self.advantage_where(launch, |_| true).or_else(of_all)
    }
}

/// One MPI at one number of ranks.
struct Comparison<'a> {
    options: &'a Options,
    cpus: &'a [usize],
    mpi: Mpi,
    ranks: usize,
    cases: Vec<Case>,
}

impl Comparison<'_> {
    fn is_oversubscribed(&self) -> bool {
        self.ranks > self.cpus.len()
    }

    fn title(&self) -> String {
        format!("{}, {} ranks", self.mpi.title(), self.ranks)
    }

    fn measure(&mut self, runner: &mut Runner) -> Result<()> {
        let program = runner.build_for(&name(&self.mpi), "mpi_many")?;
        let (rounds, milliseconds) = if self.is_oversubscribed() { (1, 20) } else { (5, 3) };
        let plan = Plan {
            sample: Duration::from_millis(milliseconds),
            turns: self.options.turns,
            cores: self.ranks.min(self.cpus.len()),
        };
        for _ in 0..self.options.rounds.unwrap_or(rounds) {
            self.round(&program, &plan)?;
        }
        Ok(())
    }

    fn round(&mut self, program: &str, plan: &Plan) -> Result<()> {
        let launches = self.options.launches();
        let mut jobs = Vec::new();
        for launch in &launches {
            let mut command = launch.command(self.mpi, self.ranks, self.cpus, 900);
            command.arg(program);
            let mut job = LiveJob::start(command)?;
            // It has to be asleep before the next one starts.
            job.sample("allreduce", 8, 0)?;
            jobs.push(job);
        }
        for case in &mut self.cases {
            case.measure(&mut jobs, plan)?;
        }
        for (launch, job) in launches.iter().zip(&mut jobs) {
            let output = job.finish()?;
            let sent = output.sent()?;
            launch.check_counters(self.mpi, self.ranks, &output.text, sent)?;
        }
        Ok(())
    }

    fn geometric_mean(&self, launch: usize) -> Option<f64> {
        let logarithms = self.cases.iter().map(|case| Some(case.advantage(launch)?.ln()));
        Some((logarithms.sum::<Option<f64>>()? / self.cases.len() as f64).exp())
    }

    fn summary(&self) -> Vec<String> {
        let ratios: Option<Vec<_>> =
            self.cases.iter().map(|case| Some((case.advantage(1)?, case))).collect();
        let lowest = ratios.and_then(|all| all.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)));
        // By default MPICH keeps what stays within a node.
        let has_target = !self.is_oversubscribed() && self.mpi != Mpi::Mpich;
        let mean = self.geometric_mean(1);
        let mut row = vec![
            self.title(),
            if has_target { MEAN.judge(mean) } else { number(mean) },
            LEVEL.judge(lowest.map(|(ratio, _)| ratio)),
            lowest.map_or(String::new(), |(_, case)| label(case)),
        ];
        row.extend((0..self.options.variant.len()).map(|at| number(self.geometric_mean(2 + at))));
        row
    }

    fn details(&self, report: &mut Report) {
        let row = |case: &Case| {
            let mut row = vec![
                label(case),
                scaled(case.seconds(0), 1e-6),
                scaled(case.seconds(1), 1e-6),
                LEVEL.judge(case.advantage(1)),
                number(case.advantage_where(1, |line| line < NEAR_SECONDS)),
                number(case.advantage_where(1, |line| line >= NEAR_SECONDS)),
            ];
            row.extend((0..self.options.variant.len()).map(|at| number(case.advantage(2 + at))));
            row
        };
        let header = ["Step", "Alone, us", "rsmlx, us", "Ratio", "Near", "Far"];
        report.heading(&self.title());
        report
            .table(&self.options.header(&header), &self.cases.iter().map(row).collect::<Vec<_>>());
    }
}

fn label(case: &Case) -> String {
    format!("{} {}", name(&case.figure), size_name(case.size))
}

pub fn run(options: &Options, runner: &mut Runner) -> Result<Report> {
    let fits = |&size: &usize| (8..=16 * MIB).contains(&size) && size.is_multiple_of(8);
    ensure!(options.sizes.iter().all(fits), "--sizes takes multiples of 8, from 8 to 16M");
    ensure!(options.turns > 0, "--turns takes 1 or more");
    let cpus = &allowed_cpus()?;
    ensure!(cpus.len() > 1, "this takes at least two CPUs");
    let mut comparisons = Vec::new();
    for ranks in options.rank_counts(cpus.len()) {
        for &mpi in &options.mpis {
            let mut comparison = Comparison { options, cpus, mpi, ranks, cases: options.cases() };
            let start = Instant::now();
            let outcome = comparison.measure(runner);
            eprintln!("{}: {} s", comparison.title(), start.elapsed().as_secs());
            match outcome {
                Ok(()) => comparisons.push(comparison),
                Err(error) => runner.fail(format!("{}: {error:#}", comparison.title())),
            }
        }
    }
    let mut report = Report::new("Many ranks");
    report.paragraph(
        "A ratio is how many times faster a job is under `rsmlx run` than on the same MPI alone: \
         the median over turns, in which both take one sample.",
    );
    let header = options.header(&["Job", "Geometric mean", "Lowest ratio", "Which is"]);
    report.table(&header, &comparisons.iter().map(Comparison::summary).collect::<Vec<_>>());
    comparisons.iter().for_each(|comparison| comparison.details(&mut report));
    Ok(report)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn case(turns: &[([f64; 2], [f64; 2], usize)]) -> Case {
        let turn = |&(seconds, lines, copies): &([f64; 2], [f64; 2], usize)| {
            let sample =
                |at: usize| Sample { seconds: seconds[at], lines: [lines[at]; 2], cores: 2.0 };
            iter::repeat_n(vec![sample(0), sample(1)], copies)
        };
        Case { figure: Figure::Halo, size: 8, turns: turns.iter().flat_map(turn).collect() }
    }

    #[test]
    fn a_turn_in_which_the_cores_moved_does_not_count_while_enough_others_do() {
        let moved = ([9.0, 1.0], [3e-7, 8e-8], 5);
        assert_eq!(case(&[moved, ([1.0, 2.0], [8e-8; 2], 3)]).advantage(1), Some(0.5));
        assert_eq!(case(&[moved, ([1.0, 2.0], [8e-8; 2], 2)]).advantage(1), Some(9.0));
        assert_eq!(case(&[]).advantage(1), None);
    }
}
