//! Follows how much of one site is alive at the start of each step, and keeps its greatest rise.
//!
//! Slope misleads, so this counts what survives: a rise is a run of new highs in the number of
//! live blocks, and it ends when half of what it gained is gone.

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
    pub released_at: Option<u64>,
}

impl Rise {
    pub fn gain(&self) -> u64 {
        self.top.bytes.saturating_sub(self.base.bytes)
    }

    pub fn steps(&self) -> u64 {
        self.last_step.saturating_sub(self.first_step) + self.longest_gap.max(1)
    }

    /// Whether the program went on for long after the last rise, with everything still alive.
    pub fn levelled_off(&self, final_step: u64) -> bool {
        self.released_at.unwrap_or(final_step).saturating_sub(self.last_step)
            > 2 * self.longest_gap + 2
    }
}

#[derive(Clone, Default)]
pub struct Trend {
    current: Rise,
    best: Rise,
    /// Rises that were released again.
    pub resets: u64,
}

impl Trend {
    /// Fewer increases than this are a variable filling up, not growth.
    pub const FEWEST_INCREASES: u64 = 3;

    /// `concatenates` sites grow by replacing one block with a larger one.
    pub fn observe(&mut self, step: u64, level: Level, concatenates: bool) {
        let height = |level: Level| if concatenates { level.bytes } else { level.blocks };
        let rise = &mut self.current;
        let (now, base, top) = (height(level), height(rise.base), height(rise.top));
        if now > top {
            if rise.increases == 0 {
                rise.first_step = step;
            } else {
                rise.longest_gap = rise.longest_gap.max(step.saturating_sub(rise.last_step));
            }
            (rise.top, rise.last_step, rise.increases) = (level, step, rise.increases + 1);
        } else if 2 * now < base + top {
            rise.released_at = Some(step);
            self.resets += u64::from(rise.increases >= Self::FEWEST_INCREASES);
            self.best = self.greatest();
            self.current = Rise { base: level, top: level, ..Rise::default() };
        }
    }

    pub fn greatest(&self) -> Rise {
        let merit = |rise: &Rise| (rise.increases.min(Self::FEWEST_INCREASES), rise.gain());
        if merit(&self.current) >= merit(&self.best) { self.current } else { self.best }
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
    fn a_buffer_that_fills_and_stays_full_has_levelled_off() {
        assert!(follow(&[1, 2, 3, 3, 3, 3, 3, 3, 3]).greatest().levelled_off(8));
    }
}
