//! One device's steps, kept in bounded memory however many there are.

use whyoom_trace::{Phase, Position, records};

use crate::steps::StepKind;

/// Beyond this, neighbouring steps merge into buckets that keep their extremes.
const MOST_BUCKETS: usize = 4096;
/// How many single steps are kept, to tell the usual step from an unusual one.
const MOST_SAMPLES: usize = 1024;

records! {
    /// One step, or on a long run a bucket of `count` steps with their extremes.
    #[derive(Copy)]
    pub struct Step {
        pub index: u64,
        pub count: u64,
        pub epoch: u64,
        pub kind: StepKind,
        pub start: Position,
        pub end: Position,
        /// The bytes allocated when the step began.
        pub at_start: u64,
        pub peak: u64,
        pub peak_at: Position,
        pub peak_phase: Phase,
        /// The most that was reserved during the step.
        pub reserved: u64,
        pub backwards: u64,
        pub nodes_made: u64,
        pub nodes_run: u64,
    }
}

impl Step {
    /// How far the step's peak is above its start.
    pub fn rise(&self) -> u64 {
        self.peak.saturating_sub(self.at_start)
    }

    pub fn trains(&self) -> bool {
        self.kind == StepKind::Training
    }

    /// Extends this bucket with the step or bucket that follows it.
    pub(crate) fn absorb(&mut self, next: &Step) {
        if next.peak > self.peak {
            (self.peak, self.peak_at, self.peak_phase) = (next.peak, next.peak_at, next.peak_phase);
        }
        if next.trains() {
            self.kind = next.kind;
        }
        (self.end, self.count) = (next.end, self.count.saturating_add(next.count));
        self.reserved = self.reserved.max(next.reserved);
        self.backwards = self.backwards.max(next.backwards);
        self.nodes_made = self.nodes_made.max(next.nodes_made);
        self.nodes_run = self.nodes_run.max(next.nodes_run);
    }
}

/// Merges neighbours until at most `most` are left.
pub fn merge_steps(steps: &[Step], most: usize) -> Vec<Step> {
    let merge = |group: &[Step]| {
        let mut merged = group[0];
        group[1..].iter().for_each(|next| merged.absorb(next));
        merged
    };
    steps.chunks(steps.len().div_ceil(most.max(1)).max(1)).map(merge).collect()
}

#[derive(Clone, Default)]
pub struct StepLog {
    /// The whole run: single steps, or on a long run buckets of `width` steps.
    pub buckets: Vec<Step>,
    width: u64,
    /// Evenly spread over the run: the steps that do not train, then those that do.
    pub samples: [Samples; 2],
    /// The step that rose highest over its own start. The first step is left out, since it
    /// allocates state that lasts.
    pub steepest: Option<Step>,
    pub highest: Option<Step>,
    pub highest_evaluation: Option<Step>,
    /// The earliest steps, and the earliest that do not train.
    pub first: Vec<Step>,
    pub first_evaluation: Vec<Step>,
    pub last: Option<Step>,
}

/// Single steps, evenly spread over the run.
#[derive(Clone, Default)]
pub struct Samples {
    pub steps: Vec<Step>,
    /// How many steps they were taken from.
    pub seen: u64,
    /// Every step is kept, or after one halving every second, and so on.
    halvings: u32,
}

impl Samples {
    fn add(&mut self, step: Step) {
        if self.seen.trailing_zeros() >= self.halvings {
            self.steps.push(step);
        }
        self.seen += 1;
        if self.steps.len() >= MOST_SAMPLES {
            self.steps = self.steps.iter().copied().step_by(2).collect();
            self.halvings += 1;
        }
    }

    /// The step at this quantile of [`Step::rise`]: 0.5 gives the median step.
    pub fn quantile(&self, share: f64) -> Option<Step> {
        let mut steps = self.steps.clone();
        steps.sort_by_key(Step::rise);
        steps.get(((steps.len() as f64 - 1.0) * share) as usize).copied()
    }
}

impl StepLog {
    /// The second step is the first with optimizer state, so three steps show a run's steady state.
    const FIRST: usize = 3;
    /// The second is the first that runs beside what an earlier one has left.
    const FIRST_EVALUATION: usize = 2;

    pub fn add(&mut self, step: Step) {
        match self.buckets.last_mut() {
            Some(last) if last.count < self.width => last.absorb(&step),
            _ => self.buckets.push(step),
        }
        if self.buckets.len() >= MOST_BUCKETS {
            self.buckets = merge_steps(&self.buckets, MOST_BUCKETS / 2);
            self.width = 2 * self.width.max(1);
        }
        self.samples[usize::from(step.trains())].add(step);
        let keep_greater = |kept: &mut Option<Step>, measure: fn(&Step) -> u64| {
            if kept.as_ref().is_none_or(|kept| measure(&step) > measure(kept)) {
                *kept = Some(step);
            }
        };
        if step.index > 0 {
            keep_greater(&mut self.steepest, Step::rise);
        }
        keep_greater(&mut self.highest, |step| step.peak);
        if !step.trains() {
            keep_greater(&mut self.highest_evaluation, |step| step.peak);
            if self.first_evaluation.len() < Self::FIRST_EVALUATION {
                self.first_evaluation.push(step);
            }
        }
        if self.first.len() < Self::FIRST {
            self.first.push(step);
        }
        self.last = Some(step);
    }

    /// The training steps' samples, or if nothing trains, the others'.
    pub fn main_samples(&self) -> &Samples {
        &self.samples[usize::from(self.samples[1].seen > 0)]
    }
}

/// A high-water mark, and when it was first reached.
#[derive(Clone, Copy, Default)]
pub struct Peak {
    pub bytes: u64,
    pub position: Position,
    pub phase: Phase,
}

impl Peak {
    #[inline]
    pub fn raise(&mut self, bytes: u64, position: Position, phase: Phase) {
        if bytes > self.bytes {
            *self = Peak { bytes, position, phase };
        }
    }
}
