//! Chooses which numbers `whyoom fit` rehearses.
//!
//! If the number is the batch size, the projection says what to try. Any other is first measured
//! on a GPU of no limit, and a parabola through its peaks says the same.

use std::rc::Rc;

use whyoom_model::{digest::DeviceDigest, run::Run};
use whyoom_trace::Position;

use crate::{
    baseline::Baseline,
    scenario::{LARGEST_BATCH, Scenario},
};

pub const MOST_RUNS: usize = 5;
/// With one peak known, the next number is this many times larger or smaller.
const STRIDE: u64 = 8;
/// A run is not spent on a gain below one part in this many.
const SMALLEST_GAIN: u64 = 50;
/// After a failure, the next number is lower by at least this part; for the last run, twice that.
const RETREAT: u64 = 20;

#[derive(Clone, Copy)]
pub struct Trial {
    pub number: u64,
    pub only_measures: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Fits,
    RanOut,
    /// With no limit it reserved more than there is, which a tighter cache may or may not need.
    Measured,
}

pub struct Search {
    capacity: u64,
    first: u64,
    multiple_of: u64,
    tried: Vec<(u64, Outcome, Rc<Run>)>,
    /// The numbers that were too small for the program, as 1 is for batch normalisation.
    refused: Vec<u64>,
}

fn gpu(run: &Run) -> Option<&DeviceDigest> {
    let gpus = run.digest.devices.iter().filter(|one| !one.device.is_host());
    gpus.max_by_key(|one| (one.oom.is_some(), one.peak_reserved))
}

fn taken(run: &Run) -> u64 {
    gpu(run).map_or(0, |gpu| gpu.peak_reserved + gpu.outside_at(Position::MAX))
}

impl Search {
    pub fn new(capacity: u64, first: u64, multiple_of: u64) -> Self {
        Search {
            capacity,
            first: first.next_multiple_of(multiple_of),
            multiple_of,
            tried: Vec::new(),
            refused: Vec::new(),
        }
    }

    fn runs(&self) -> usize {
        self.tried.len() + self.refused.len()
    }

    /// For a run that failed, and not for memory. Returns whether the number may only be too small:
    /// it is 1, or below all that the program has taken.
    pub fn refuse(&mut self, number: u64) -> bool {
        let smallest = self.tried.iter().map(|it| it.0).min().unwrap_or(2);
        self.refused.extend((number < smallest).then_some(number));
        number < smallest
    }

    /// A program that caught an OOM has skipped some work, and does not count as fitting.
    pub fn add(&mut self, trial: Trial, run: Rc<Run>) -> Outcome {
        let outcome = match gpu(&run).is_some_and(|gpu| gpu.oom.is_some()) {
            true => Outcome::RanOut,
            false if trial.only_measures && taken(&run) > self.capacity => Outcome::Measured,
            false => Outcome::Fits,
        };
        self.tried.push((trial.number, outcome, run));
        outcome
    }

    fn with(&self, wanted: Outcome) -> impl Iterator<Item = (u64, &Rc<Run>)> {
        let all = self.tried.iter().filter(move |(_, outcome, _)| *outcome == wanted);
        all.map(|(number, _, run)| (*number, run))
    }

    pub fn best(&self) -> Option<(u64, &Rc<Run>)> {
        self.with(Outcome::Fits).max_by_key(|&(number, _)| number)
    }

    pub fn smallest_failure(&self) -> Option<u64> {
        self.with(Outcome::RanOut).map(|(number, _)| number).min()
    }

    /// The number that is expected to just fit, by all that has been seen.
    pub fn estimate(&self) -> u64 {
        self.projected().unwrap_or_else(|| self.interpolated())
    }

    pub fn next_trial(&self) -> Option<Trial> {
        let refused = self.refused.iter().copied().max().unwrap_or(0);
        let lowest = (refused + 1).next_multiple_of(self.multiple_of);
        if self.tried.is_empty() {
            return Some(Trial { number: self.first.max(lowest), only_measures: false });
        }
        let is_last = self.runs() + 1 == MOST_RUNS;
        let parts = if is_last { RETREAT / 2 } else { RETREAT };
        let highest =
            self.smallest_failure().map_or(LARGEST_BATCH, |failed| failed - failed.div_ceil(parts));
        // The last run has no second chance, so it aims a little low.
        let estimate = self.estimate() - if is_last { self.estimate() / SMALLEST_GAIN } else { 0 };
        let number = estimate.max(lowest).min(highest);
        let number = number - number % self.multiple_of;
        let best = self.best().map_or(0, |(number, _)| number);
        let only_measures = best > 0 && self.projected().is_none() && !is_last;
        (self.runs() < MOST_RUNS && number >= lowest && number > best + best / SMALLEST_GAIN)
            .then_some(Trial { number, only_measures })
    }

    fn projected(&self) -> Option<u64> {
        let is_batch = |(number, run): (u64, &Rc<Run>)| {
            (run.digest.axes.batch_size == Some(number)).then(|| (Rc::clone(run), Some(number)))
        };
        let runs: Vec<_> = self.with(Outcome::Fits).map(is_batch).collect::<Option<_>>()?;
        let baseline = Baseline::new(&runs, None).ok()?;
        let (workload, room) =
            (baseline.workload.clone(), baseline.room(None, Some(self.capacity)));
        let largest = Scenario { baseline: &baseline, workload, room }.largest_batch();
        largest.filter(|&batch| batch < LARGEST_BATCH)
    }

    fn interpolated(&self) -> u64 {
        let whole = self.tried.iter().filter(|(_, outcome, _)| *outcome != Outcome::RanOut);
        let mut points: Vec<_> =
            whole.map(|(number, _, run)| (*number as f64, taken(run) as f64)).collect();
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        points.dedup_by_key(|point| point.0);
        match points[..] {
            // Batch normalisation refuses a batch of 1, so 2 is tried before it.
            [] => (self.smallest_failure().unwrap_or(0) / STRIDE).max(2),
            [(number, _)] => number as u64 * STRIDE,
            _ => crossing(&points[points.len().saturating_sub(3)..], self.capacity as f64),
        }
    }
}

/// The largest whole number at which the line or parabola through the points is under `limit`.
/// Beyond the points, the curve is not trusted to bend down, nor to stay flat for long.
fn crossing(points: &[(f64, f64)], limit: f64) -> u64 {
    const FURTHEST: f64 = 64.0;
    let slope = |a: (f64, f64), b: (f64, f64)| (b.1 - a.1) / (b.0 - a.0);
    let (a, b) = (points[points.len() - 2], points[points.len() - 1]);
    let bend = if let [first, _, _] = *points {
        (slope(a, b) - slope(first, a)) / (b.0 - first.0)
    } else {
        0.0
    };
    let at = |x: f64| b.1 + (x - b.0) * (slope(a, b) + bend.max(0.0) * (x - a.0));
    let (mut under, mut over) = (points[0].0 as u64, (b.0 * FURTHEST) as u64 + 1);
    while over - under > 1 {
        let middle = (under + over) / 2;
        *(if at(middle as f64) <= limit { &mut under } else { &mut over }) = middle;
    }
    under
}

#[cfg(test)]
mod tests {
    use super::crossing;

    #[test]
    fn two_peaks_give_a_line_and_three_a_parabola() {
        assert_eq!(crossing(&[(4.0, 140.0), (16.0, 260.0)], 1000.0), 90);
        let square = |x: f64| (x, 100.0 + x * x);
        assert_eq!(crossing(&[square(4.0), square(16.0), square(90.0)], 1000.0), 30);
    }

    #[test]
    fn a_flat_start_does_not_lead_to_an_endless_number() {
        assert_eq!(crossing(&[(4.0, 100.0), (16.0, 100.0)], 1000.0), 1024);
    }
}
