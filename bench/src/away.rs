//! One-sided operations at the libfabric API, and what goes on while a rank makes no call.

use std::collections::HashMap;

use anyhow::{Context, Result};

use crate::job::{Job, Output, Runner, name};
use crate::pair::Figure;
use crate::placement::{Results, Sample};
use crate::report::{MIB, Report, Target, median, number, ratio, scaled, size_name};
use crate::stack::Stack;

const ACCESSES: [(&str, Figure); 3] =
    [("Put", Figure::Put), ("Get", Figure::Get), ("Fetch-add", Figure::FetchAdd)];
const PASSES: usize = 100;

/// A title, the program's name for the case, and whether it has a target.
const OVERLAPS: [(&str, &str, bool); 3] = [
    ("`MPI_Isend`", "isend", true),
    ("`MPI_Irecv`", "irecv", true),
    ("`MPI_Irecv` of a message that waits", "late-irecv", false),
];
const OVERLAP_SIZE: usize = 4 * MIB;
const TURNS: usize = 81;
const OVERLAP_STACKS: [Stack; 3] = [Stack::Rsmlx, Stack::Intel, Stack::Ompi];

#[derive(clap::Args)]
pub struct Options {
    /// How many times each job is started
    #[arg(long, default_value_t = 3)]
    rounds: usize,
}

/// The outputs of each job's rounds.
struct Rounds(HashMap<(Stack, &'static str), Vec<Output>>);

impl Rounds {
    fn of(&self, stack: Stack, program: &'static str) -> impl Iterator<Item = &Output> {
        self.0.get(&(stack, program)).into_iter().flatten()
    }

    fn median(
        &self,
        stack: Stack,
        program: &'static str,
        figure: impl Fn(&Output) -> Option<f64>,
    ) -> Option<f64> {
        median(self.of(stack, program).filter_map(figure).collect())
    }
}

fn job(
    stack: Stack,
    program: &'static str,
    (repeats, size): (usize, usize),
    cases: [String; 3],
) -> Job<'static> {
    let cases = cases.map(|case| format!("{case}:{size}"));
    Job::new(stack, 2, program, [repeats.to_string()].into_iter().chain(cases).collect())
}

pub fn run(options: &Options, runner: &mut Runner) -> Result<Report> {
    let accesses = job(Stack::Rsmlx, "fabric_access", (PASSES, 8), ACCESSES.map(|it| name(&it.1)));
    let mut jobs = vec![accesses];
    let overlaps =
        |stack| job(stack, "mpi_overlap", (TURNS, OVERLAP_SIZE), OVERLAPS.map(|it| it.1.into()));
    jobs.extend(OVERLAP_STACKS.map(overlaps));
    let mut rounds = Rounds(HashMap::new());
    for _ in 0..options.rounds {
        jobs.retain(|job| {
            let outputs = rounds.0.entry((job.stack, job.program)).or_default();
            runner.run(job).map(|output| outputs.push(output)).is_some()
        });
    }
    let mut report = Report::new("One-sided operations, and overlap");
    polling(&mut report, &rounds)?;
    absent(&mut report, &rounds);
    overlap(&mut report, &rounds);
    Ok(report)
}

fn polling(report: &mut Report, rounds: &Rounds) -> Result<()> {
    let lines = rounds.of(Stack::Rsmlx, "fabric_access").flat_map(|output| output.text.lines());
    let parse = |line| {
        Sample::parse(&format!("rsmlx {line}"))
            .with_context(|| format!("this is not a sample: {line}"))
    };
    let samples: Result<Vec<_>> =
        lines.filter_map(|line| line.strip_prefix("sample ")).map(parse).collect();
    for placement in Results::group(&samples?).placements {
        let rows = ACCESSES.map(|(title, figure)| {
            let seconds = placement.seconds(Stack::Rsmlx, figure, 8);
            let trips = ratio(seconds, placement.line.map(|line| 2.0 * line));
            vec![title.into(), scaled(seconds, 1e-6), Target::AtMost(1.3).judge(trips)]
        });
        report.heading(&placement.name());
        report.table(&["The target polls", "us", "Ratio to a bare round trip"], &rows);
    }
    Ok(())
}

fn absent(report: &mut Report, rounds: &Rounds) {
    let rows = ACCESSES.map(|(title, figure)| {
        let [asleep, spinning] = ["asleep", "spinning"].map(|conduct| {
            let value = format!("{}-{conduct}", name(&figure));
            let us = |output: &Output| Some(output.value(&value)? * 1e6);
            Target::Under(200.0).judge(rounds.median(Stack::Rsmlx, "fabric_access", us))
        });
        vec![title.into(), asleep, spinning]
    });
    report.heading("While a rank makes no call");
    report.table(&["8 B at the libfabric API, us", "The target sleeps", "The target spins"], &rows);
}

fn overlap(report: &mut Report, rounds: &Rounds) {
    let rows = OVERLAPS.map(|(title, case, has_target)| {
        let value = |output: &Output, figure| output.value(&format!("{case}-{figure}"));
        let hidden = |output: &Output| {
            let exposed = ratio(value(output, "exposed"), value(output, "alone"))?;
            Some(100.0 * (1.0 - exposed).max(0.0))
        };
        let shares =
            OVERLAP_STACKS.map(|stack| match rounds.median(stack, "mpi_overlap", hidden) {
                share if stack == Stack::Rsmlx && has_target => Target::AtLeast(80.0).judge(share),
                share => number(share),
            });
        let alone = rounds.median(Stack::Rsmlx, "mpi_overlap", |output| value(output, "alone"));
        [title.into(), scaled(alone, 1e-6)].into_iter().chain(shares).collect()
    });
    let first = format!("Overlap of {}, %", size_name(OVERLAP_SIZE));
    let header = [&first, "rsmlx alone, us"].into_iter().chain(OVERLAP_STACKS.map(Stack::title));
    report.table(&header.collect::<Vec<_>>(), &rows);
}
