//! The verbs suite: on Soft-RoCE, packets, instructions and memory, which emulation leaves as they
//! are; and on the stand-in, latency. The driver starts a copy of itself in the lab, so one boot
//! serves all parts.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use fabtests_integration::root;

use crate::job::{Job, Output, Runner};
use crate::report::{MIB, Report, Target, number, parse_size, ratio, scaled, size_name};
use crate::stack::{Site, Stack};

/// Enough round trips to take in the work that stacks do once in 32 or 64 messages.
const COUNTED_TRIPS: usize = 64;
const DUMPS: &str = "/tmp/rsmlx-bench.callgrind";
/// Carries what was measured on the stand-in to the copy in the lab, which writes the report.
const LATENCY_OUTPUT: &str = "BENCH_LATENCY_OUTPUT";
const PINNED: Target = Target::Under(0.25);
const RATIOS: [&str; 2] = ["Ratio to the leaner of rxm and rxd", "Ratio to UCX"];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Packets,
    Instructions,
    Memory,
    Latency,
}

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, value_delimiter = ',', ignore_case = true, default_value = "rsmlx,rxm,rxd,ucx")]
    stacks: Vec<Stack>,
    #[arg(
        long,
        value_delimiter = ',',
        ignore_case = true,
        default_value = "packets,instructions,memory,latency"
    )]
    parts: Vec<Part>,
    /// For packets
    #[arg(long, value_delimiter = ',', value_parser = parse_size, default_value = "8,256,2K,4K,16K,64K,1M")]
    sizes: Vec<usize>,
    /// For memory
    #[arg(long, value_delimiter = ',', default_value = "2,8,32")]
    ranks: Vec<usize>,
}

/// Boots the lab, runs this same command line in it, and exits as that did.
fn enter_lab(options: &Options, runner: &mut Runner, latency: String) -> Result<Report> {
    runner.site = Site::Lab;
    for program in ["mpi_lean", "mpi_crowd"] {
        runner.build(Stack::Ucx, program)?;
    }
    if let Some(stack) = options
        .stacks
        .iter()
        .find(|s| !matches!(s, Stack::Rsmlx | Stack::Rxm | Stack::Rxd | Stack::Ucx))
    {
        bail!("{} does not use verbs; the stacks are rsmlx, rxm, rxd and ucx", stack.title());
    }
    let error = Command::new(root().join("ci/rxe-lab"))
        .args(["--hosts", "2", "--timeout", "3600", "--"])
        .arg(std::env::current_exe()?)
        .args(std::env::args_os().skip(1))
        .env(LATENCY_OUTPUT, latency)
        .current_dir(root())
        .exec();
    Err(error.into())
}

pub fn run(options: &Options, runner: &mut Runner) -> Result<Report> {
    let mut latency = std::env::var(LATENCY_OUTPUT).unwrap_or_default();
    if std::env::var_os("RXE_LAB_HOSTS").is_none() {
        if options.parts.contains(&Part::Latency) {
            runner.site = Site::StandIn;
            let output = runner.run(&Job::new(Stack::Rsmlx, 2, "fabric_verbs", Vec::new()));
            latency = output.context("the job on the stand-in failed")?.text;
        }
        if options.parts.iter().any(|&part| part != Part::Latency) {
            return enter_lab(options, runner, latency);
        }
    }
    runner.site = Site::Lab;
    let mut report = Report::new("Verbs");
    report.paragraph(
        "Latency is that of the stand-in for libibverbs. The rest is from two emulated Soft-RoCE \
         hosts, every stack under MPICH. None of it is from an adapter.",
    );
    let latency = Output { text: latency, wall_seconds: 0.0 };
    let mut suite = Suite { options, runner, report };
    for part in &options.parts {
        match part {
            Part::Packets => suite.packets(),
            Part::Instructions => suite.instructions(),
            Part::Memory => suite.memory(),
            Part::Latency => suite.latency(&latency),
        }
    }
    Ok(suite.report)
}

struct Suite<'a> {
    options: &'a Options,
    runner: &'a mut Runner,
    report: Report,
}

impl Suite<'_> {
    fn run(&mut self, job: Job) -> Option<Output> {
        eprintln!("{} on {} ranks: {}", job.stack.title(), job.ranks, job.arguments.join(" "));
        self.runner.run(&Job { limit_seconds: 400, ..job })
    }

    /// A column for each stack, between `first` and `last`.
    fn table(&mut self, first: &str, last: &[&str], rows: &[Vec<String>]) {
        let stacks = self.options.stacks.iter().map(|stack| stack.title());
        let header: Vec<_> =
            [first].into_iter().chain(stacks).chain(last.iter().copied()).collect();
        self.report.table(&header, rows);
    }

    /// The one of `values` that belongs to `stack`.
    fn of(&self, stack: Stack, values: &[Option<f64>]) -> Option<f64> {
        values[self.options.stacks.iter().position(|&other| other == stack)?]
    }

    /// One value for each stack, of which rsmlx's should be below both rxm's and rxd's, and meet
    /// any target `against_ucx`.
    fn leanest_row(
        &self,
        label: String,
        values: &[Option<f64>],
        unit: f64,
        against_ucx: Option<Target>,
    ) -> Vec<String> {
        let [ours, rxm, rxd] = [Stack::Rsmlx, Stack::Rxm, Stack::Rxd].map(|s| self.of(s, values));
        let verdict = Target::Under(1.0).judge(ratio(ours, rxm.zip(rxd).map(|(a, b)| a.min(b))));
        let cells = values.iter().map(|&value| scaled(value, unit));
        let to_ucx = ratio(ours, self.of(Stack::Ucx, values));
        let to_ucx = against_ucx.map_or_else(|| number(to_ucx), |target| target.judge(to_ucx));
        [label].into_iter().chain(cells).chain([verdict, to_ucx]).collect()
    }

    fn packets(&mut self) {
        let Options { stacks, sizes, .. } = self.options;
        let cases: Vec<_> = sizes.iter().map(|size| format!("packets:{size}")).collect();
        let outputs: Vec<_> = stacks
            .iter()
            .map(|&stack| self.run(Job::new(stack, 2, "mpi_lean", cases.clone())))
            .collect();
        let mut rows = Vec::new();
        for &size in sizes {
            let (mut row, mut totals) = (vec![size_name(size)], Vec::new());
            for output in &outputs {
                let count = |way| output.as_ref()?.value(&format!("{way}:{size}"));
                row.push(format!("{} + {}", number(count("out")), number(count("back"))));
                totals.push(count("out").zip(count("back")).map(|(out, back)| out + back));
            }
            // One packet, and an ack for no more than every fourth.
            let ours = self.of(Stack::Rsmlx, &totals);
            row.push(if size <= 256 { Target::AtMost(1.25).judge(ours) } else { number(ours) });
            rows.push(row);
        }
        self.report.heading("Packets for each message of a one-way stream, out + back");
        self.table("Size", &["rsmlx in all"], &rows);
    }

    fn instructions(&mut self) {
        let wrapper = root().join("bench/under-callgrind");
        // Callgrind slows a rank past rxd's fixed 1 ms timer, and the resends would count against it.
        let prefix = ["FI_OFI_RXD_RETRY=0", &*wrapper.to_string_lossy(), DUMPS];
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for &stack in &self.options.stacks {
            let job = Job::new(stack, 2, "mpi_lean", vec![format!("instructions:{COUNTED_TRIPS}")]);
            let ran = self.run(Job { prefix: &prefix, ..job });
            let dumps = ran.and_then(|_| std::fs::read_to_string(DUMPS).ok()).unwrap_or_default();
            let mean = |label| mean_of_dumps(&dumps, label);
            sends.push(mean("send"));
            receives.push(mean("post").zip(mean("poll")).map(|(post, poll)| post + poll));
        }
        let rows = [
            self.leanest_row("MPI_Send".into(), &sends, 1.0, Some(Target::AtMost(1.0))),
            self.leanest_row(
                "MPI_Irecv and the MPI_Test that ends it".into(),
                &receives,
                1.0,
                Some(Target::AtMost(1.0)),
            ),
        ];
        self.report.heading("User-space instructions for an 8 B message, MPICH's included");
        self.table("Mean", &RATIOS, &rows);
    }

    fn memory(&mut self) {
        let Options { stacks, ranks, .. } = self.options;
        let mut rows = Vec::new();
        for &ranks in ranks {
            let job = |stack| Job::new(stack, ranks, "mpi_crowd", vec!["all-pairs:1".into()]);
            let outputs: Vec<_> = stacks.iter().map(|&stack| self.run(job(stack))).collect();
            for kind in ["pinned", "resident"] {
                let bytes: Vec<_> =
                    outputs.iter().map(|output| output.as_ref()?.value(kind)).collect();
                let target = (kind == "pinned").then_some(PINNED);
                rows.push(self.leanest_row(
                    format!("{ranks} ranks, {kind}"),
                    &bytes,
                    MIB as f64,
                    target,
                ));
            }
        }
        self.report.heading("Memory a rank after every pair has exchanged a message");
        self.table("MiB", &RATIOS, &rows);

        let job = |stack| Job::new(stack, 2, "mpi_lean", vec!["pinned:2048".into()]);
        let bytes: Vec<_> =
            stacks.iter().map(|&stack| self.run(job(stack))?.value("pinned")).collect();
        let to_ucx =
            PINNED.judge(ratio(self.of(Stack::Rsmlx, &bytes), self.of(Stack::Ucx, &bytes)));
        let cells = bytes.iter().map(|&bytes| scaled(bytes, MIB as f64));
        let row = ["Pinned".into()].into_iter().chain(cells).chain([to_ucx]).collect();
        self.report.heading("Memory of a rank that has sent a stream of 2 KiB messages");
        self.table("MiB", &RATIOS[1..], &[row]);
    }

    fn latency(&mut self, output: &Output) {
        let nanoseconds = |name| output.value(name).map(|seconds| seconds * 1e9);
        let mut row = ["bare-ud", "bare-rc", "api"].map(|name| number(nanoseconds(name))).to_vec();
        row.push(Target::AtMost(150.0).judge(nanoseconds("excess")));
        self.report.heading("One way for 8 B on the stand-in, in ns");
        self.report
            .table(&["Bare UD", "Bare RC", "libfabric API", "Above the faster bare one"], &[row]);
    }
}

/// The mean instruction count of the dumps that the program asked for under `label`.
fn mean_of_dumps(file: &str, label: &str) -> Option<f64> {
    let counts: Vec<f64> = file
        .split("desc: Trigger: Client Request: ")
        .filter(|dump| dump.lines().next() == Some(label))
        .filter_map(|dump| {
            dump.lines().find_map(|line| line.strip_prefix("totals: ")?.parse().ok())
        })
        .collect();
    (!counts.is_empty()).then(|| counts.iter().sum::<f64>() / counts.len() as f64)
}
