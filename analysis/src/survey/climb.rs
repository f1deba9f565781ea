//! Follows how much of one site is alive at the start of each step, and keeps its greatest climb.
//!
//! Slope misleads, so this counts what survives: a climb is a run of new highs in the number of
//! live blocks, and it ends when half of what it gained is gone.

#[derive(Clone, Copy, Default, Debug, PartialEq)]
pub struct Level {
    pub blocks: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Default, Debug)]
pub struct Climb {
    pub base: Level,
    pub top: Level,
    pub rises: u64,
    pub first_step: u64,
    pub last_step: u64,
    /// The most steps between two rises: a leak in validation rises once an epoch.
    pub longest_gap: u64,
    pub released_at: Option<u64>,
}

impl Climb {
    pub fn gain(&self) -> u64 {
        self.top.bytes.saturating_sub(self.base.bytes)
    }

    pub fn steps(&self) -> u64 {
        self.last_step - self.first_step + self.longest_gap.max(1)
    }

    /// Whether the program went on for long after the last rise, with everything still alive.
    pub fn levelled_off(&self, final_step: u64) -> bool {
        self.released_at.unwrap_or(final_step).saturating_sub(self.last_step)
            > 2 * self.longest_gap + 2
    }
}

#[derive(Clone, Default)]
pub struct Climbs {
    current: Climb,
    best: Climb,
    /// Climbs that were released again.
    pub resets: u64,
}

impl Climbs {
    /// Fewer rises than this are a variable filling up, not growth.
    pub const RISES: u64 = 3;

    /// `concatenates` sites grow by replacing one block with a larger one.
    pub fn observe(&mut self, step: u64, level: Level, concatenates: bool) {
        let height = |level: Level| if concatenates { level.bytes } else { level.blocks };
        let climb = &mut self.current;
        let (now, base, top) = (height(level), height(climb.base), height(climb.top));
        if now > top {
            if climb.rises == 0 {
                climb.first_step = step;
            } else {
                climb.longest_gap = climb.longest_gap.max(step - climb.last_step);
            }
            (climb.top, climb.last_step, climb.rises) = (level, step, climb.rises + 1);
        } else if 2 * now < base + top {
            climb.released_at = Some(step);
            self.resets += u64::from(climb.rises >= Self::RISES);
            self.best = self.greatest();
            self.current = Climb { base: level, top: level, ..Climb::default() };
        }
    }

    pub fn greatest(&self) -> Climb {
        let rank = |climb: &Climb| (climb.rises.min(Self::RISES), climb.gain());
        if rank(&self.current) >= rank(&self.best) { self.current } else { self.best }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn follow(counts: &[u64]) -> Climbs {
        let mut climbs = Climbs::default();
        for (step, &blocks) in counts.iter().enumerate() {
            climbs.observe(step as u64, Level { blocks, bytes: 100 * blocks }, false);
        }
        climbs
    }

    #[test]
    fn a_variable_that_comes_and_goes_never_climbs() {
        assert_eq!(follow(&[1, 0, 1, 1, 0, 1]).greatest().rises, 1);
    }

    #[test]
    fn a_pile_that_resets_each_epoch_keeps_its_highest_climb() {
        let climbs = follow(&[1, 2, 3, 4, 0, 1, 2, 3, 4, 5, 0, 1]);
        assert_eq!((climbs.greatest().gain(), climbs.resets), (500, 2));
    }

    #[test]
    fn a_leak_in_validation_is_averaged_over_whole_epochs() {
        let climb = follow(&[0, 0, 1, 2, 2, 2, 3, 4, 4, 4]).greatest();
        assert_eq!((climb.gain() / climb.steps(), climb.levelled_off(9)), (50, false));
    }

    #[test]
    fn a_buffer_that_fills_and_stays_full_has_levelled_off() {
        assert!(follow(&[1, 2, 3, 3, 3, 3, 3, 3, 3]).greatest().levelled_off(8));
    }
}
