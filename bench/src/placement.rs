//! Sorting samples by where the host had put the two cores.
//!
//! The bare line times of a run gather around one value for each placement. A sample belongs to a
//! placement only if the line had that value both before and after it. Nothing here looks at a
//! sample's own result, so the choice favours no stack.

use std::collections::{BTreeMap, BTreeSet};

use clap::ValueEnum;

use crate::load::{Gauge, Load, Mix};
use crate::pair::Figure;
use crate::stack::Stack;

/// Line times within this factor of a placement's centre belong to it.
const SPREAD: f64 = 1.4;
/// A group with less than this share of the line times is noise.
const RAREST_SHARE: f64 = 0.02;
/// A sample is dropped if other programs had the ranks' cores for more than this share of it.
const MOST_WAITED: f64 = 0.05;
/// Two hardware threads of one core pass a line faster than this.
const SIBLING_SECONDS: f64 = 0.04e-6;
/// Cores that share a cache pass a line faster than this.
pub const NEAR_SECONDS: f64 = 0.15e-6;
/// A median of fewer samples is not given.
pub const FEWEST_SAMPLES: usize = 3;

pub struct Sample {
    stack: Stack,
    figure: Figure,
    size: usize,
    seconds: f64,
    lines: [f64; 2],
    waited: f64,
    loops: [f64; 2],
}

impl Sample {
    /// Reads a line that a program printed, with the name of its stack in place of `sample`.
    pub fn parse(line: &str) -> Option<Self> {
        let [stack, figure, size, seconds, before, after, waited, loop_0, loop_1] =
            line.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Self {
            stack: Stack::from_str(stack, true).ok()?,
            figure: Figure::from_str(figure, true).ok()?,
            size: size.parse().ok()?,
            seconds: seconds.parse().ok()?,
            lines: [before.parse().ok()?, after.parse().ok()?],
            waited: waited.parse().ok()?,
            loops: [loop_0.parse().ok()?, loop_1.parse().ok()?],
        })
    }

    pub fn is_on_tcp(&self) -> bool {
        self.stack.is_on_tcp()
    }
}

pub struct Placement {
    /// The median bare line time; `None` between hosts.
    pub line: Option<f64>,
    cases: BTreeMap<(Figure, usize, Stack), Vec<(f64, Load)>>,
    pub mix: Mix,
}

impl Placement {
    pub fn name(&self) -> String {
        let Some(line) = self.line else { return "Two hosts".into() };
        let distance = match line {
            ..SIBLING_SECONDS => "Threads of one core",
            SIBLING_SECONDS..NEAR_SECONDS => "Near cores",
            _ => "Far cores",
        };
        format!("{distance} (bare line {:.3} us)", line * 1e6)
    }

    pub fn samples(&self) -> usize {
        self.cases.values().map(Vec::len).sum()
    }

    /// The median seconds per operation, given enough samples.
    pub fn seconds(&self, stack: Stack, figure: Figure, size: usize) -> Option<f64> {
        let samples = self.cases.get(&(figure, size, stack))?;
        self.mix.median(samples.clone()).filter(|_| samples.len() >= FEWEST_SAMPLES)
    }

    /// From whichever stacks' jobs measured it.
    pub fn memcpy_seconds(&self, size: usize) -> Option<f64> {
        let of_size =
            self.cases.iter().filter(|(case, _)| (case.0, case.1) == (Figure::Memcpy, size));
        self.mix.median(of_size.flat_map(|(_, samples)| samples).copied().collect())
    }
}

pub struct Results {
    /// Nearest first.
    pub placements: Vec<Placement>,
    pub taken: usize,
    /// Every case that ran.
    cases: BTreeSet<(Figure, usize, Stack)>,
}

impl Results {
    pub fn group(samples: &[Sample]) -> Self {
        let centres = centres(samples.iter().flat_map(|sample| sample.lines).collect());
        let empty = |&line: &f64| Placement {
            line: (line > 0.0).then_some(line),
            cases: BTreeMap::new(),
            mix: Mix::default(),
        };
        let mut placements: Vec<_> = centres.iter().map(empty).collect();
        let gauge = Gauge::new(samples.iter().flat_map(|sample| sample.loops).collect());
        let mut cases = BTreeSet::new();
        for sample in samples {
            let case = (sample.figure, sample.size, sample.stack);
            cases.insert(case);
            let held =
                |&centre: &f64| sample.lines.iter().all(|&line| within(line, centre, SPREAD));
            if let Some(at) = centres.iter().position(held).filter(|_| sample.waited <= MOST_WAITED)
            {
                let load = gauge.read(sample.loops);
                placements[at].cases.entry(case).or_default().push((sample.seconds, load));
                placements[at].mix.add(load);
            }
        }
        placements.retain(|placement| placement.samples() > 0);
        Self { placements, taken: samples.len(), cases }
    }

    pub fn ran(&self, stack: Stack, figure: Figure, size: usize) -> bool {
        self.cases.contains(&(figure, size, stack))
    }

    pub fn stacks(&self, figure: Figure) -> Vec<Stack> {
        let ran =
            |&stack: &Stack| self.cases.iter().any(|case| (case.0, case.2) == (figure, stack));
        Stack::value_variants().iter().copied().filter(ran).collect()
    }

    pub fn sizes(&self, figure: Figure) -> Vec<usize> {
        let mut sizes: Vec<_> =
            self.cases.iter().filter(|case| case.0 == figure).map(|case| case.1).collect();
        sizes.dedup();
        sizes
    }

    /// Whether `placement` has medians for too few of the cases to be worth showing.
    pub fn is_rare(&self, placement: &Placement) -> bool {
        4 * self.starved(placement) > 3 * self.cases.len()
    }

    /// How many of the cases that ran have no median in `placement`.
    pub fn starved(&self, placement: &Placement) -> usize {
        self.cases
            .iter()
            .filter(|&&(figure, size, stack)| placement.seconds(stack, figure, size).is_none())
            .count()
    }
}

fn within(line: f64, centre: f64, factor: f64) -> bool {
    (centre / factor..=centre * factor).contains(&line)
}

/// Takes the median of the densest band of line times, sets its surroundings aside, and repeats.
fn centres(mut lines: Vec<f64>) -> Vec<f64> {
    let fewest = lines.len() as f64 * RAREST_SHARE;
    let mut centres = Vec::new();
    lines.sort_by(f64::total_cmp);
    loop {
        let band =
            |from: usize| &lines[from..lines.partition_point(|&l| l <= lines[from] * SPREAD)];
        let densest = (0..lines.len()).map(band).max_by_key(|band| band.len());
        let Some(band) = densest.filter(|band| band.len() as f64 >= fewest) else { break };
        let centre = band[band.len() / 2];
        centres.push(centre);
        lines.retain(|&line| !within(line, centre, SPREAD * SPREAD));
    }
    centres.sort_by(f64::total_cmp);
    centres
}

#[cfg(test)]
mod tests {
    use super::*;

    fn group(lines: &[(&str, usize)]) -> Results {
        let lines = lines.iter().flat_map(|&(line, copies)| std::iter::repeat_n(line, copies));
        let on_idle_cores = |line| Sample::parse(&format!("{line} 2e-5 2e-5")).unwrap();
        Results::group(&lines.map(on_idle_cores).collect::<Vec<_>>())
    }

    #[test]
    fn a_sample_counts_only_where_its_placement_held_and_it_kept_its_cores() {
        let results = group(&[
            ("shm echo 8 1 7.5e-8 8e-8 0", 3),
            ("shm echo 8 4 3.1e-7 3e-7 0", 3),
            ("shm echo 8 99 7.5e-8 3.1e-7 0", 5),
            ("shm echo 8 99 3e-7 8e-8 0", 5),
            ("shm echo 8 99 3e-7 3e-7 0.4", 5),
        ]);
        let medians = results.placements.iter().map(|p| p.seconds(Stack::Shm, Figure::Echo, 8));
        assert_eq!(medians.collect::<Vec<_>>(), [Some(1.0), Some(4.0)]);
    }

    #[test]
    fn too_few_samples_give_no_median_and_are_counted() {
        let results = group(&[("shm echo 8 1 8e-8 8e-8 0", 3), ("ucx echo 8 1 8e-8 8e-8 0", 2)]);
        assert_eq!(results.placements[0].seconds(Stack::Ucx, Figure::Echo, 8), None);
        assert_eq!(results.starved(&results.placements[0]), 1);
    }

    #[test]
    fn two_hosts_are_one_placement() {
        let results = group(&[("rxm echo 8 1 0 0 0", 3)]);
        assert_eq!(
            results.placements.iter().map(Placement::name).collect::<Vec<_>>(),
            ["Two hosts"]
        );
    }
}
