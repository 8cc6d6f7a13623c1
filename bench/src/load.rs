//! Comparing stacks under the same load from the host's other work.
//!
//! A busy second hardware thread on a rank's core makes short messages up to twice as slow, and
//! comes and goes from one job to the next. A plain median would then favour whichever stack
//! happened to run in quiet seconds. So each case is weighted to the mix of loads of the whole run.

/// A loop that takes this many times its usual best had to share its core, with light work or with
/// heavy. Light work hardly slows the loop on a wide core, but slows messages nearly as much.
const SLOWED: [f64; 2] = [1.06, 1.3];
const LEVELS: usize = SLOWED.len() + 1;

/// A digit for each rank, which says how much it was slowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load(usize);

/// Tells the load from the ranks' times for a fixed loop.
pub struct Gauge {
    alone: f64,
}

impl Gauge {
    /// Takes all the loop times of a run.
    pub fn new(mut loops: Vec<f64>) -> Self {
        loops.sort_by(f64::total_cmp);
        Self { alone: loops.get(loops.len() / 50).copied().unwrap_or_default() }
    }

    pub fn read(&self, loops: [f64; 2]) -> Load {
        let level = |seconds| SLOWED.iter().filter(|&factor| seconds > factor * self.alone).count();
        Load(level(loops[0]) + LEVELS * level(loops[1]))
    }
}

/// How many samples had each load.
#[derive(Default)]
pub struct Mix([usize; LEVELS * LEVELS]);

impl Mix {
    pub fn add(&mut self, load: Load) {
        self.0[load.0] += 1;
    }

    pub fn busy_share(&self) -> f64 {
        1.0 - self.0[0] as f64 / self.0.iter().sum::<usize>() as f64
    }

    /// The median that `samples` would have if their loads were mixed like these.
    pub fn median(&self, mut samples: Vec<(f64, Load)>) -> Option<f64> {
        let mut own = Self::default();
        samples.iter().for_each(|&(_, load)| own.add(load));
        let weight = |&(_, Load(load)): &(f64, Load)| self.0[load] as f64 / own.0[load] as f64;
        let mut left = samples.iter().map(weight).sum::<f64>() / 2.0;
        samples.sort_by(|a, b| a.0.total_cmp(&b.0));
        let middle = samples.iter().find(|sample| {
            left -= weight(sample);
            left < 0.0
        });
        middle.map(|&(seconds, _)| seconds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_load_names_the_ranks_whose_loops_were_slow() {
        let gauge = Gauge::new(vec![40.0, 21.0, 42.0, 22.0]);
        let loops = [[21.0, 22.0], [24.0, 22.0], [40.0, 22.0], [22.0, 31.0], [40.0, 42.0]];
        assert_eq!(loops.map(|loops| gauge.read(loops)), [0, 1, 2, 6, 8].map(Load));
    }

    #[test]
    fn the_stack_that_ran_in_quiet_seconds_gains_nothing() {
        let (quiet, busy) = (Load(0), Load(8));
        let lucky = [vec![(1.5, quiet); 6], vec![(3.0, busy); 3]].concat();
        let unlucky = [vec![(1.0, quiet); 1], vec![(2.0, busy); 8]].concat();
        let mut mix = Mix::default();
        lucky.iter().chain(&unlucky).for_each(|&(_, load)| mix.add(load));
        assert_eq!([mix.median(lucky), mix.median(unlucky)], [Some(3.0), Some(2.0)]);
        assert_eq!(mix.median(vec![(3.0, busy), (1.0, busy), (2.0, busy)]), Some(2.0));
        assert_eq!(mix.median(Vec::new()), None);
    }
}
