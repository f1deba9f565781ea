//! Follows how much of one site is alive at the start of each step, and keeps its greatest rise.
//!
//! A slope through noisy totals would mislead, so this counts surviving blocks instead. A rise is a
//! series of new highs in the number of live blocks. It ends when half of what it gained is gone.

/// What a site has alive.
#[derive(Clone, Copy, Default, Debug, PartialEq)]
pub struct Level {
    pub blocks: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Default, Debug)]
pub struct Rise {
    pub base: Level,
    pub top: Level,
    pub increases: u64,
    pub first_step: u64,
    pub last_step: u64,
    /// The most steps between two increases: a leak in validation increases once an epoch.
    pub longest_gap: u64,
    /// The step at which the rise ended, as half of it had been freed.
    pub released_at: Option<u64>,
}

impl Rise {
    fn from(level: Level) -> Self {
        Rise { base: level, top: level, ..Rise::default() }
    }

    fn increase(&mut self, step: u64, level: Level) {
        if self.increases == 0 {
            self.first_step = step;
        } else {
            self.longest_gap = self.longest_gap.max(step.saturating_sub(self.last_step));
        }
        (self.top, self.last_step, self.increases) = (level, step, self.increases + 1);
    }

    pub fn gain(&self) -> u64 {
        self.top.bytes.saturating_sub(self.base.bytes)
    }

    /// The number of steps that the gain is averaged over. It includes one gap, so that a leak in
    /// validation is spread over whole epochs.
    pub fn steps(&self) -> u64 {
        self.last_step.saturating_sub(self.first_step) + self.longest_gap.max(1)
    }

    /// Whether all stayed alive for far longer after the last increase than any gap between
    /// increases.
    pub fn levelled_off(&self, final_step: u64) -> bool {
        self.is_long_pause(self.released_at.unwrap_or(final_step).saturating_sub(self.last_step))
    }

    /// Whether this many steps without an increase are out of the rise's rhythm: over twice its
    /// longest gap, with two steps of slack.
    fn is_long_pause(&self, steps: u64) -> bool {
        steps > 2 * self.longest_gap + 2
    }
}

#[derive(Clone, Default)]
pub struct Trend {
    current: Rise,
    /// The current rise without its first increase, and without its first two. These find a leak's
    /// real start: a variable that gets one block in step 1 is no part of a leak from step 31 on.
    later: [Rise; 2],
    best: Rise,
    /// How many rises were long enough to be growth, and were then released.
    pub resets: u64,
}

impl Trend {
    /// Fewer increases than this are a variable filling up, not growth.
    pub const FEWEST_INCREASES: u64 = 3;

    /// Takes the site's level after a step. A site that `concatenates` replaces one block with a
    /// larger one, so its bytes are followed instead of its number of blocks.
    pub fn observe(&mut self, step: u64, level: Level, concatenates: bool) {
        let height = |level: Level| if concatenates { level.bytes } else { level.blocks };
        let rise = &mut self.current;
        let (now, base, top) = (height(level), height(rise.base), height(rise.top));
        if now > top {
            rise.increase(step, level);
            for (skipped, later) in (1..).zip(&mut self.later) {
                match rise.increases > skipped {
                    true => later.increase(step, level),
                    false => *later = Rise::from(level),
                }
            }
        } else if 2 * now < base + top {
            rise.released_at = Some(step);
            self.resets += u64::from(rise.increases >= Self::FEWEST_INCREASES);
            self.best = self.greatest();
            (self.current, self.later) = (Rise::from(level), Default::default());
        }
    }

    /// The rise with the most bytes, preferring those with enough increases to be growth.
    pub fn greatest(&self) -> Rise {
        let merit = |rise: &Rise| (rise.increases.min(Self::FEWEST_INCREASES), rise.gain());
        let starts_late = |later: &&Rise| {
            later.increases >= 2 * Self::FEWEST_INCREASES
                && later.is_long_pause(self.current.longest_gap)
        };
        let later = self.later.iter().find(starts_late);
        let current = later
            .map_or(self.current, |&later| Rise { released_at: self.current.released_at, ..later });
        if merit(&current) >= merit(&self.best) { current } else { self.best }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn follow(counts: &[u64]) -> Trend {
        let mut trend = Trend::default();
        for (step, &blocks) in counts.iter().enumerate() {
            trend.observe(step as u64, Level { blocks, bytes: 100 * blocks }, false);
        }
        trend
    }

    #[test]
    fn a_variable_that_comes_and_goes_never_rises() {
        assert_eq!(follow(&[1, 0, 1, 1, 0, 1]).greatest().increases, 1);
    }

    #[test]
    fn a_list_that_resets_each_epoch_keeps_its_highest_rise() {
        let trend = follow(&[1, 2, 3, 4, 0, 1, 2, 3, 4, 5, 0, 1]);
        assert_eq!((trend.greatest().gain(), trend.resets), (500, 2));
    }

    #[test]
    fn a_leak_in_validation_is_averaged_over_whole_epochs() {
        let rise = follow(&[0, 0, 1, 2, 2, 2, 3, 4, 4, 4]).greatest();
        assert_eq!((rise.gain() / rise.steps(), rise.levelled_off(9)), (50, false));
    }

    #[test]
    fn a_leak_is_measured_from_where_it_starts() {
        let counts: Vec<u64> = std::iter::repeat_n(1, 30).chain(2..10).collect();
        let rise = follow(&counts).greatest();
        assert_eq!((rise.first_step, rise.steps(), rise.gain()), (30, 8, 800));
    }

    #[test]
    fn a_buffer_that_fills_and_stays_full_has_levelled_off() {
        assert!(follow(&[1, 2, 3, 3, 3, 3, 3, 3, 3]).greatest().levelled_off(8));
    }
}
