//! The two-rank report: every figure by placement, and the targets that rsmlx is held to.

use clap::ValueEnum;

use crate::job::name;
use crate::pair::{Figure, IDLE_PEERS, MATCH_DEPTH};
use crate::placement::{FEWEST_SAMPLES, Placement, Results};
use crate::report::{KIB, MIB, Report, Target, number, ratio, scaled, size_name};
use crate::stack::Stack;

#[derive(Clone, Copy)]
enum Unit {
    Microseconds,
    MillionsPerSecond,
    GigabytesPerSecond,
}

impl Unit {
    fn of(figure: Figure, size: usize) -> Self {
        match figure {
            Figure::Rate => Self::MillionsPerSecond,
            Figure::Echo | Figure::Exchange if size >= 64 * KIB => Self::GigabytesPerSecond,
            _ => Self::Microseconds,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Microseconds => "us",
            Self::MillionsPerSecond => "M/s",
            Self::GigabytesPerSecond => "GB/s",
        }
    }

    fn convert(self, seconds: f64, size: usize) -> f64 {
        match self {
            Self::Microseconds => seconds * 1e6,
            Self::MillionsPerSecond => 1e-6 / seconds,
            Self::GigabytesPerSecond => size as f64 * 1e-9 / seconds,
        }
    }
}

/// Within a tenth.
pub const LEVEL: f64 = 0.9;

/// A name, a case, how many times better than libfabric's shm rsmlx should be, and how many times
/// better than the best of the MPIs' own paths.
type Headline = (&'static str, Figure, usize, Option<f64>, Option<f64>);

const HEADLINES: [Headline; 10] = [
    ("8 B latency", Figure::Echo, 8, Some(1.3), Some(1.1)),
    ("4 KiB latency", Figure::Echo, 4 * KIB, Some(1.1), Some(LEVEL)),
    ("8 B message rate", Figure::Rate, 8, Some(1.5), Some(LEVEL)),
    ("64 KiB echo", Figure::Echo, 64 * KIB, Some(2.5), Some(LEVEL)),
    ("1 MiB echo", Figure::Echo, MIB, Some(2.5), Some(1.0)),
    ("16 MiB echo", Figure::Echo, 16 * MIB, Some(2.0), Some(1.1)),
    ("Match against 4,096", Figure::Match, MATCH_DEPTH, Some(20.0), Some(LEVEL)),
    // libfabric's shm does not wait for delivery. `away` holds a put to a round trip.
    ("8 B put", Figure::Put, 8, None, None),
    ("8 B get", Figure::Get, 8, Some(1.0), None),
    ("Fetch-add", Figure::FetchAdd, 8, Some(1.0), None),
];

/// On TCP: latency and bandwidth against the best other, and message rate against libfabric's tcp.
const WITHIN_A_TENTH: Target = Target::AtLeast(0.91);
const TCP_RATE: Target = Target::AtLeast(1.5);

struct Section<'a> {
    results: &'a Results,
    placement: &'a Placement,
    ours: Stack,
    /// The provider that rsmlx would replace here.
    baseline: Stack,
    /// The other stacks that it is measured against.
    rivals: &'a [Stack],
}

pub fn write(results: &Results) -> Report {
    let mut report = Report::new("Two ranks");
    report.paragraph("Medians. A ratio to another stack is how many times better rsmlx is.");
    count_samples(&mut report, results);
    for placement in &results.placements {
        let (baseline, rivals) = match placement.line {
            Some(_) => (Stack::Shm, &[Stack::Intel, Stack::Ompi, Stack::Ucx][..]),
            None => (Stack::Rxm, &[Stack::Ucx][..]),
        };
        let section = Section { results, placement, ours: Stack::Rsmlx, baseline, rivals };
        if !section.open(&mut report, &placement.name()) {
            continue;
        }
        section.headlines(&mut report);
        section.api(&mut report);
        section.by_size(&mut report, Figure::Echo, "Echo");
        section.by_size(&mut report, Figure::Exchange, "Both ways at once (each way)");
        section.by_size(&mut report, Figure::Stream, "A blocking stream, one way");
    }
    report
}

/// Adds the stacks that ran between network namespaces.
pub fn add_tcp(report: &mut Report, results: &Results) {
    let [ours, rivals @ ..] = &Stack::ON_TCP;
    for placement in &results.placements {
        let section = Section { results, placement, ours: *ours, baseline: Stack::Tcp, rivals };
        if section.open(report, &format!("TCP between namespaces: {}", placement.name())) {
            section.tcp(report);
        }
    }
    count_samples(report, results);
}

fn count_samples(report: &mut Report, results: &Results) {
    let (kept, taken) = (results.placements.iter().map(Placement::samples), results.taken);
    if taken != 0 {
        report.paragraph(&format!(
            "The ranks kept their cores, in one placement, through {} of {taken} samples.",
            kept.sum::<usize>()
        ));
    }
    if let [Placement { line: Some(_), .. }] = results.placements[..] {
        report.paragraph("Only one placement occurred often enough to be reported.");
    }
}

impl Section<'_> {
    /// Writes the heading and what the samples are worth. False if they are too few to report.
    fn open(&self, report: &mut Report, heading: &str) -> bool {
        let Self { results, placement, .. } = self;
        report.heading(heading);
        if results.is_rare(placement) {
            report.paragraph(&format!("**Too few samples to report**: {}.", placement.samples()));
            return false;
        }
        let mut note = format!(
            "{} samples, {:.0}% of them with a busy thread beside a rank on its core.",
            placement.samples(),
            100.0 * placement.mix.busy_share()
        );
        if let starved @ 1.. = results.starved(placement) {
            note += &format!(
                " **Too few in this placement for {starved} cases** (under {FEWEST_SAMPLES}), \
                 which show a dash: run more rounds."
            );
        }
        report.paragraph(&note);
        true
    }

    fn advantage(&self, over: Stack, figure: Figure, size: usize) -> Option<f64> {
        let seconds = |stack| self.placement.seconds(stack, figure, size);
        ratio(seconds(over), seconds(self.ours))
    }

    /// The advantage over the best rival that ran, unless one of them lacks samples.
    fn against_best(&self, figure: Figure, size: usize) -> Option<f64> {
        let ran = self.rivals.iter().filter(|&&rival| self.results.ran(rival, figure, size));
        let all: Option<Vec<_>> = ran.map(|&rival| self.advantage(rival, figure, size)).collect();
        all?.into_iter().reduce(f64::min)
    }

    /// The targets are for one host. Between hosts a ratio stands alone.
    fn judge(&self, target: Target, value: Option<f64>) -> String {
        if self.placement.line.is_some() { target.judge(value) } else { number(value) }
    }

    fn header(&self, first: &str, stacks: &[Stack]) -> Vec<String> {
        let mut header = vec![first.to_owned()];
        header.extend(stacks.iter().map(|stack| stack.title().to_owned()));
        header.push(format!("Against {}", self.baseline.title()));
        let rivals = self.rivals.iter().filter(|rival| stacks.contains(rival)).map(|r| r.title());
        header.push(match rivals.collect::<Vec<_>>()[..] {
            [only] => format!("Against {only}"),
            _ => "Against the best other".into(),
        });
        header
    }

    fn figures(&self, label: &str, stacks: &[Stack], figure: Figure, size: usize) -> Vec<String> {
        let unit = Unit::of(figure, size);
        let cell = |&stack| {
            number(self.placement.seconds(stack, figure, size).map(|s| unit.convert(s, size)))
        };
        [format!("{label}, {}", unit.name())].into_iter().chain(stacks.iter().map(cell)).collect()
    }

    fn headlines(&self, report: &mut Report) {
        let mut stacks: Vec<_> = HEADLINES.iter().flat_map(|h| self.results.stacks(h.1)).collect();
        stacks.sort_unstable();
        stacks.dedup();
        let mut rows = Vec::new();
        for (label, figure, size, over_baseline, over_best) in HEADLINES {
            if !self.results.sizes(figure).contains(&size) {
                continue;
            }
            let mut row = self.figures(label, &stacks, figure, size);
            let best = self.against_best(figure, size);
            let advantage = self.advantage(self.baseline, figure, size);
            for (least, value) in [(over_baseline, advantage), (over_best, best)] {
                row.push(least.map_or(number(value), |it| self.judge(Target::AtLeast(it), value)));
            }
            rows.push(row);
        }
        report.table(&self.header("Through MPI", &stacks), &rows);
    }

    fn tcp(&self, report: &mut Report) {
        let mut stacks = Stack::ON_TCP.to_vec();
        stacks.retain(|stack| {
            Figure::value_variants().iter().any(|&it| self.results.stacks(it).contains(stack))
        });
        let mut rows = Vec::new();
        for &figure in Figure::value_variants() {
            for size in self.results.sizes(figure) {
                let label = format!("{} {}", size_name(size), name(&figure));
                let mut row = self.figures(&label, &stacks, figure, size);
                let provider = self.advantage(self.baseline, figure, size);
                let best = self.against_best(figure, size);
                row.extend(match (figure, size) {
                    (Figure::Echo, 8 | MIB) => [number(provider), WITHIN_A_TENTH.judge(best)],
                    (Figure::Rate, _) => [TCP_RATE.judge(provider), number(best)],
                    _ => [provider, best].map(number),
                });
                rows.push(row);
            }
        }
        report.table(&self.header("Through MPI", &stacks), &rows);
    }

    fn api(&self, report: &mut Report) {
        let ours = |figure, size| self.placement.seconds(Stack::Rsmlx, figure, size);
        let plain = ours(Figure::Api, 0);
        let cases = [
            (
                "FI_THREAD_DOMAIN",
                Figure::Api,
                0,
                "bare line",
                self.placement.line,
                Target::AtMost(2.0),
            ),
            (
                "1,000 idle peers",
                Figure::ApiIdle,
                IDLE_PEERS,
                "first row",
                plain,
                Target::Under(1.1),
            ),
            ("FI_THREAD_SAFE", Figure::ApiSafe, 0, "first row", plain, Target::Under(1.2)),
        ];
        let rows: Vec<_> = cases
            .into_iter()
            .filter(|case| !self.results.sizes(case.1).is_empty())
            .map(|(label, figure, size, reference, seconds, target)| {
                vec![
                    format!("{label}, us"),
                    scaled(ours(figure, size), 1e-6),
                    scaled(self.placement.seconds(self.baseline, figure, size), 1e-6),
                    reference.into(),
                    self.judge(target, ratio(ours(figure, size), seconds)),
                ]
            })
            .collect();
        let header = [
            "8 B latency at the libfabric API",
            "rsmlx",
            self.baseline.title(),
            "Divided by",
            "Ratio",
        ];
        report.table(&header, &rows);
    }

    fn by_size(&self, report: &mut Report, figure: Figure, title: &str) {
        let (stacks, sizes) = (self.results.stacks(figure), self.results.sizes(figure));
        let (mut rows, mut slower, mut unknown) = (Vec::new(), Vec::new(), 0);
        for &size in &sizes {
            let advantage = self.advantage(self.baseline, figure, size);
            match advantage {
                Some(..1.0) => slower.push(size_name(size)),
                Some(_) => {}
                None => unknown += 1,
            }
            let mut row = self.figures(&size_name(size), &stacks, figure, size);
            let best = self.against_best(figure, size);
            row.push(number(advantage));
            row.push(match figure {
                Figure::Exchange => self.judge(Target::AtLeast(LEVEL), best),
                _ => number(best),
            });
            rows.push(row);
        }
        report.table(&self.header(title, &stacks), &rows);
        if unknown == sizes.len() || self.placement.line.is_none() {
            return;
        }
        let verdict = match (&slower[..], unknown) {
            ([], 0) => "met".into(),
            ([], _) => format!("none is, but {unknown} had too few samples"),
            _ => format!("**missed** at {}", slower.join(", ")),
        };
        report.paragraph(&format!("None of these sizes slower than libfabric shm: {verdict}."));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::Sample;

    fn latency_row(stacks: &[(&str, f64, usize)]) -> String {
        let samples = stacks.iter().flat_map(|&(stack, us, copies)| {
            (0..copies).map(move |_| {
                Sample::parse(&format!("{stack} echo 8 {us}e-6 8e-8 8e-8 0 2e-5 2e-5")).unwrap()
            })
        });
        let report = write(&Results::group(&samples.collect::<Vec<_>>())).to_string();
        report.lines().find(|line| line.starts_with("| 8 B latency")).unwrap().to_owned()
    }

    #[test]
    fn rsmlx_is_held_to_the_fastest_rival() {
        let row =
            latency_row(&[("rsmlx", 0.2, 3), ("shm", 0.3, 3), ("ompi", 0.1, 3), ("ucx", 1.0, 3)]);
        assert!(row.contains("1.50 (at least 1.3): met"), "{row}");
        assert!(row.contains("0.500 (at least 1.1): **missed**"), "{row}");
    }

    #[test]
    fn on_tcp_the_provider_is_one_of_the_rivals() {
        let line = |(stack, us)| format!("{stack} echo 8 {us}e-6 8e-8 8e-8 0 2e-5 2e-5");
        let lines = [("rsmlx-tcp", 4), ("tcp", 3), ("ucx-tcp", 5)].repeat(3).into_iter().map(line);
        let samples: Vec<_> = lines.map(|line| Sample::parse(&line).unwrap()).collect();
        let mut report = Report::default();
        add_tcp(&mut report, &Results::group(&samples));
        assert!(report.to_string().contains("0.750 (at least 0.91): **missed**"), "{report}");
    }

    #[test]
    fn a_rival_with_too_few_samples_is_not_beaten_by_default() {
        let row =
            latency_row(&[("rsmlx", 0.2, 3), ("shm", 0.3, 3), ("ompi", 0.1, 1), ("ucx", 1.0, 3)]);
        assert!(row.contains("not measured"), "{row}");
    }
}
