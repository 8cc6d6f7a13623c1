//! The scale suite: what many addresses, peers, messages, regions, ranks and threads cost.

use anyhow::Result;
use clap::ValueEnum;
use fabtests_integration::plugin;

use crate::job::{Job, Output, Runner, name};
use crate::report::{KIB, MIB, Report, Target, median, number, ratio, scaled};
use crate::stack::Stack;
use crate::user::{Launch, Mpi, allowed_cpus};

/// Ten times the size costs 10 times as much if growth is linear, and 100 if it is quadratic.
/// A table that doubles can be twice as empty at one size as at another, hence 20.
const LINEAR: Target = Target::AtMost(20.0);
/// A large table misses the caches, so the same work may take this many times as long.
const CONSTANT: Target = Target::AtMost(3.0);
/// Resident memory grows by pages and by the allocator's steps; less than this is not resolved.
const SMALLEST_GAIN: f64 = 64.0 * KIB as f64;

const WHOLE_JOB_RANKS: usize = 64;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// 1,000,000 addresses inserted
    Addresses,
    /// An endpoint's shared memory with 2 and 1,000 peers
    Segments,
    /// 1,000,000 unexpected messages, received last first
    Flood,
    /// Peers, queues and regions at a usual size and ten times that
    Growth,
    /// Insert, remove, cancel and close beside 1,000 and 1,000,000 entries
    Tables,
    /// Every pair of 260 ranks exchanges a message
    AllPairs,
    /// The CPU time of rsmlx's calls in MPI_Init, among as many ranks
    StartUp,
    /// An all-pairs job of 64 ranks from launch to exit, under `rsmlx run` and on each MPI alone
    WholeJob,
    /// 16 ranks on 2 cores
    Allreduce,
    /// 4 threads a rank on one core
    Threads,
}

#[derive(clap::Args)]
pub struct Options {
    /// [default: all]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    parts: Vec<Part>,
    /// The size of the all-pairs and start-up jobs
    #[arg(long, default_value_t = 260)]
    ranks: usize,
    /// Runs behind each median; those two jobs run once
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// The stack that is held to the targets
    #[arg(long, default_value = "rsmlx", ignore_case = true)]
    subject: Stack,
}

/// The runs of one job.
struct Runs(Vec<Output>);

impl Runs {
    fn median(&self, name: &str) -> Option<f64> {
        median(self.0.iter().filter_map(|output| output.value(name)).collect())
    }
}

struct Suite<'a> {
    options: &'a Options,
    runner: &'a mut Runner,
    /// What was measured, how it came out, and the verdict.
    rows: Vec<Vec<String>>,
    growth: Vec<Vec<String>>,
    tables: Vec<Vec<String>>,
}

pub fn run(options: &Options, runner: &mut Runner) -> Result<Report> {
    let mut suite =
        Suite { options, runner, rows: Vec::new(), growth: Vec::new(), tables: Vec::new() };
    for part in if options.parts.is_empty() { Part::value_variants() } else { &options.parts } {
        match part {
            Part::Addresses => suite.addresses(),
            Part::Segments => suite.segments(),
            Part::Flood => suite.flood(),
            Part::Growth => suite.growth(),
            Part::Tables => suite.tables(),
            Part::AllPairs => suite.all_pairs(),
            Part::StartUp => suite.start_up()?,
            Part::WholeJob => suite.whole_job(),
            Part::Allreduce => suite.allreduce(),
            Part::Threads => suite.threads(),
        }
    }
    let mut report = Report::new(&format!("{} at scale", options.subject.title()));
    report.table(&["Figure", "Measured beside it", "Result"], &suite.rows);
    let header = ["Growth", "Sizes", "Time, ms", "Ratio", "Memory, KiB", "Ratio"];
    report.table(&header, &suite.growth);
    let header =
        ["Operation", "Among 1,000, ns", "Among 1,000,000, ns", "Ratio", "First batch, ns"];
    report.table(&header, &suite.tables);
    Ok(report)
}

impl Suite<'_> {
    /// Runs the jobs in turn, round after round. One that has failed has no runs.
    fn interleave<const N: usize>(&mut self, jobs: [Job; N], rounds: usize) -> [Runs; N] {
        let mut all = [(); N].map(|()| Some(Vec::new()));
        eprintln!("{}", jobs[0].arguments[0]);
        for _ in 0..rounds {
            for (job, runs) in jobs.iter().zip(&mut all) {
                *runs = runs.take().and_then(|mut runs| {
                    runs.push(self.runner.run(job)?);
                    Some(runs)
                });
            }
        }
        all.map(|runs| Runs(runs.unwrap_or_default()))
    }

    fn one_process<const N: usize>(&mut self, case: &str, counts: [usize; N]) -> [Runs; N] {
        let job =
            |n| Job::new(self.options.subject, 1, "fabric_scale", vec![format!("{case}:{n}")]);
        self.interleave(counts.map(job), self.options.rounds)
    }

    fn row(&mut self, figure: &str, beside: String, target: Target, value: Option<f64>) {
        self.rows.push(vec![figure.into(), beside, target.judge(value)]);
    }

    fn addresses(&mut self) {
        let [runs] = self.one_process("addresses", [1_000_000]);
        let each = runs.median("bytes").map(|bytes| bytes / 1e6);
        let seconds = runs.median("seconds");
        self.row("Inserting 1,000,000 addresses, s", String::new(), Target::Under(1.0), seconds);
        self.row("Bytes for each address", String::new(), Target::AtMost(96.0), each);
    }

    fn segments(&mut self) {
        let counts = [2, 1000];
        for (count, runs) in counts.iter().zip(self.one_process("peers", counts)) {
            // None at all means that the stack keeps its shared memory where this does not look.
            let kib = runs.median("segments").filter(|&bytes| bytes > 0.0).map(|b| b / KIB as f64);
            let figure = format!("An endpoint's shared memory with {count} peers, KiB");
            self.row(&figure, String::new(), Target::AtMost(1024.0), kib);
        }
    }

    fn flood(&mut self) {
        let [runs] = self.one_process("unexpected", [1_000_000]);
        let beside =
            format!("sent, and received last first, in {} s", number(runs.median("seconds")));
        let each = runs.median("bytes").map(|bytes| bytes / 1e6);
        self.row(
            "Bytes for each of 1,000,000 unexpected messages",
            beside,
            Target::AtMost(128.0),
            each,
        );
    }

    fn growth(&mut self) {
        for (title, case, usual) in [
            ("Peers", "peers", 100),
            ("Posted receives", "posted", 4096),
            ("Posted receives, any source", "posted-any-source", 4096),
            ("Posted receives, masked tag", "posted-masked-tag", 4096),
            ("Unexpected messages", "unexpected", 4096),
            ("Unexpected messages, any source", "unexpected-any-source", 4096),
            ("Unexpected messages, masked tag", "unexpected-masked-tag", 4096),
            ("Regions", "regions", 10_000),
        ] {
            let [small, large] = self.one_process(case, [usual, 10 * usual]);
            let mut row = vec![title.into(), format!("{usual}, {}", 10 * usual)];
            for (name, unit, floor) in
                [("seconds", 1e-3, 0.0), ("bytes", KIB as f64, SMALLEST_GAIN)]
            {
                let (small, large) = (small.median(name), large.median(name));
                row.push(format!("{}, {}", scaled(small, unit), scaled(large, unit)));
                row.push(LINEAR.judge(ratio(large, small.map(|small| small.max(floor)))));
            }
            self.growth.push(row);
        }
    }

    fn tables(&mut self) {
        let job =
            |n| Job::new(self.options.subject, 1, "fabric_tables", vec![format!("entries:{n}")]);
        let both = self.interleave([1000, 1_000_000].map(job), self.options.rounds);
        for (title, case) in [
            ("Insert an address", "insert"),
            ("Remove an address", "remove"),
            ("Insert an address, send to it and remove it", "remove-used"),
            ("Cancel the newest receive", "cancel-newest"),
            ("Cancel a receive in the middle", "cancel-middle"),
            ("Cancel the oldest receive", "cancel-oldest"),
            ("Close a region", "close-region"),
            ("Close an endpoint beside the addresses", "close-endpoint"),
            ("Close an address vector, for each address", "close-addresses"),
            ("Close an endpoint, for each posted receive", "close-posted"),
            ("Close an endpoint, for each unexpected message", "close-unexpected"),
        ] {
            let [small, large] = both.each_ref().map(|runs| runs.median(case));
            let first = both.each_ref().map(|runs| runs.median(&format!("{case}-first")));
            self.tables.push(vec![
                title.into(),
                scaled(small, 1e-9),
                scaled(large, 1e-9),
                CONSTANT.judge(ratio(large, small)),
                first.map(|seconds| scaled(seconds, 1e-9)).join(", "),
            ]);
        }
    }

    fn many_ranks(stack: Stack, ranks: usize, case: &str) -> Job<'static> {
        Job { limit_seconds: 300, ..Job::new(stack, ranks, "mpi_crowd", vec![case.into()]) }
    }

    /// A row for two figures of which the subject's should be no larger.
    fn no_more_than(
        &mut self,
        figure: &str,
        other: Stack,
        values: [Option<f64>; 2],
        unit: (f64, &str),
    ) {
        let [ours, theirs] = values.map(|value| format!("{} {}", scaled(value, unit.0), unit.1));
        let figure = format!("{figure}, as a ratio to {}", other.title());
        let beside = format!("{ours} against {theirs}");
        self.row(&figure, beside, Target::AtMost(1.0), ratio(values[0], values[1]));
    }

    fn all_pairs(&mut self) {
        let ranks = self.options.ranks;
        let job = |stack| Self::many_ranks(stack, ranks, "all-pairs:1");
        let both = self.interleave([self.options.subject, Stack::Intel].map(job), 1);
        let seconds = both.each_ref().map(|runs| runs.median("seconds"));
        let pss = both.each_ref().map(|runs| runs.median("pss"));
        self.no_more_than(
            &format!("{ranks} ranks, all pairs: time after MPI_Init"),
            Stack::Intel,
            seconds,
            (1.0, "s"),
        );
        let figure = format!("{ranks} ranks, all pairs: PSS a rank");
        self.no_more_than(&figure, Stack::Intel, pss, (MIB as f64, "MiB"));
    }

    fn start_up(&mut self) -> Result<()> {
        let timed = self.runner.build(Stack::Rsmlx, "timed_plugin")?;
        let settings = [
            format!("BENCH_PLUGIN={}", plugin().display()),
            format!("BENCH_TIMED_PLUGIN={timed}"),
            format!("FI_PROVIDER_PATH=+{timed}"),
        ];
        let ranks = self.options.ranks;
        let prefix = &settings.each_ref().map(String::as_str);
        let job = Job { prefix, ..Self::many_ranks(Stack::Rsmlx, ranks, "start-up:1") };
        let [runs] = self.interleave([job], 1);
        let figure = format!("{ranks} ranks: CPU a rank for rsmlx's calls in MPI_Init, ms");
        let ms = runs.median("seconds").map(|seconds| seconds * 1e3);
        self.row(&figure, String::new(), Target::Under(5.0), ms);
        Ok(())
    }

    fn whole_job(&mut self) {
        for mpi in [Mpi::Impi, Mpi::Mpich, Mpi::Ompi] {
            let figure = format!(
                "{WHOLE_JOB_RANKS} ranks, launch to exit, as a ratio to {} alone",
                mpi.title()
            );
            match self.time_whole_jobs(mpi) {
                Ok([ours, alone]) => {
                    let beside = format!("{} s against {} s", number(ours), number(alone));
                    self.rows.push(vec![figure, beside, number(ratio(ours, alone))]);
                }
                Err(error) => self.runner.fail(format!("{figure}: {error:#}")),
            }
        }
    }

    /// The median seconds under `rsmlx run`, and alone.
    fn time_whole_jobs(&mut self, mpi: Mpi) -> Result<[Option<f64>; 2]> {
        eprintln!("whole job, {}", mpi.title());
        let (program, cpus) = (self.runner.build_for(&name(&mpi), "mpi_crowd")?, allowed_cpus()?);
        let mut both = [Launch::Rsmlx(""), Launch::Alone].map(|launch| (launch, Vec::new()));
        for _ in 0..self.options.rounds {
            for (launch, seconds) in &mut both {
                let mut command = launch.command(mpi, WHOLE_JOB_RANKS, &cpus, 300);
                let output = Output::of(command.args([&program, "all-pairs:1"]))?;
                let sent = output.sent()?;
                launch.check_counters(mpi, WHOLE_JOB_RANKS, &output.text, sent)?;
                seconds.push(output.wall_seconds);
            }
        }
        Ok(both.map(|(_, seconds)| median(seconds)))
    }

    fn allreduce(&mut self) {
        let job = |stack| Self::many_ranks(stack, 16, "allreduce:1000");
        let yielding = Job { prefix: &["OMPI_MCA_mpi_yield_when_idle=1"], ..job(Stack::Ompi) };
        let both = self.interleave([job(self.options.subject), yielding], self.options.rounds);
        let seconds = both.map(|runs| runs.median("seconds"));
        self.no_more_than(
            "1,000 allreduces by 16 ranks on 2 cores",
            Stack::Ompi,
            seconds,
            (1e-3, "ms"),
        );
    }

    fn threads(&mut self) {
        let job = Self::many_ranks(self.options.subject, 2, "threads:10000");
        let [runs] = self.interleave([job], self.options.rounds);
        let us = runs.median("seconds").map(|seconds| seconds * 1e6);
        self.row(
            "Latency with 4 threads a rank on one core, us",
            String::new(),
            Target::Under(50.0),
            us,
        );
    }
}
