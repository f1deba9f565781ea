//! The maximum of the needed memory, which is a curve whose past keeps changing.
//!
//! A block turns out to have been dead only when it is freed, which lowers the curve from its last
//! read until now. That never lifts a point above an earlier one. So a point that was no record
//! high when it was added can never be the maximum, and only record highs are kept.

use std::collections::BTreeMap;

#[derive(Clone, Default)]
pub struct Highs {
    /// By time: how far each record high is above the one before.
    gains: BTreeMap<u64, u64>,
    /// The maximum, which is the sum of the gains.
    pub top: u64,
    /// The time of the last record high.
    latest: u64,
}

impl Highs {
    /// Adds a point at the curve's end.
    #[inline]
    pub fn add_point(&mut self, time: u64, height: u64) {
        if height > self.top {
            self.gains.insert(time, height - self.top);
            (self.top, self.latest) = (height, time);
        }
    }

    /// Forgets every point from `time` on.
    pub fn truncate(&mut self, time: u64) {
        self.top -= self.gains.split_off(&time).values().sum::<u64>();
    }

    /// Lowers every point from `time` on.
    #[inline]
    pub fn lower(&mut self, time: u64, mut by: u64) {
        while by > 0
            && time <= self.latest
            && let Some((&at, gain)) = self.gains.range_mut(time..).next()
        {
            let taken = by.min(*gain);
            (*gain, by, self.top) = (*gain - taken, by - taken, self.top - taken);
            if *gain == 0 {
                self.gains.remove(&at);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_top_is_that_of_the_whole_curve_lowered_point_by_point() {
        let (mut highs, mut curve, mut seed) = (Highs::default(), Vec::<u64>::new(), 1u64);
        let mut random = |below: u64| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
            (seed >> 33) % below
        };
        for time in 0..500 {
            curve.push(10_000 + random(100));
            highs.add_point(time, curve[time as usize]);
            let (from, by) = (time.saturating_sub(random(30)), random(20));
            curve[from as usize..].iter_mut().for_each(|point| *point -= by);
            highs.lower(from, by);
            assert_eq!(Some(&highs.top), curve.iter().max());
        }
    }
}
