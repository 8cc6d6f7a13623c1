//! Connected endpoints: their latency beside RDM's, and a server's memory.

use anyhow::Result;

use crate::job::{Job, Output, Runner};
use crate::report::{KIB, Report, Target, median, number, scaled};
use crate::stack::Stack;

const PASSES: usize = 201;
const CONNECTIONS: usize = 10_000;
const CYCLES: usize = 100_000;

/// A title, and the program's name for the case.
const LATENCIES: [(&str, &str); 4] = [
    ("Untagged, `FI_THREAD_DOMAIN`", "untagged-domain"),
    ("Tagged, `FI_THREAD_DOMAIN`", "tagged-domain"),
    ("Untagged, `FI_THREAD_SAFE`", "untagged-safe"),
    ("Tagged, `FI_THREAD_SAFE`", "tagged-safe"),
];

#[derive(clap::Args)]
pub struct Options {
    /// How many times the job is started
    #[arg(long, default_value_t = 3)]
    rounds: usize,
}

pub fn run(options: &Options, runner: &mut Runner) -> Result<Report> {
    let arguments = [PASSES, CONNECTIONS, CYCLES].map(|count| count.to_string());
    let job = Job::new(Stack::Rsmlx, 2, "fabric_connections", arguments.into());
    let rounds: Vec<Output> = (0..options.rounds).map_while(|_| runner.run(&job)).collect();
    let value = |case: &str, figure: &str| {
        median(rounds.iter().filter_map(|it| it.value(&format!("{case}-{figure}"))).collect())
    };

    let mut report = Report::new("Connected endpoints");
    let rows = LATENCIES.map(|(title, case)| {
        let [rdm, msg] = ["rdm", "msg"].map(|figure| scaled(value(case, figure), 1e-6));
        vec![title.into(), rdm, msg, Target::AtMost(1.1).judge(value(case, "ratio"))]
    });
    report.table(&["8 B latency", "RDM, us", "Connected, us", "Ratio"], &rows);

    // Under a byte a cycle, no cycle can have left an allocation behind.
    let memory = [
        (
            format!("For each of {CONNECTIONS} connections"),
            "hold",
            Target::AtMost(4.0 * KIB as f64),
        ),
        (format!("Growth over {CYCLES} cycles"), "cycle", Target::Under(CYCLES as f64)),
    ];
    let rows = memory.map(|(title, case, target)| {
        vec![title, target.judge(value(case, "heap")), target.judge(value(case, "resident"))]
    });
    report.table(&["The server's memory, bytes", "Heap in use", "Resident"], &rows);
    let rate = number(value("cycle", "seconds").map(f64::recip));
    report.paragraph(&format!("The server makes and ends {rate} connections a second."));
    Ok(report)
}
