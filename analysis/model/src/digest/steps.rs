//! A step's figures.

use whyoom_trace::{Phase, Position, open_enum, records};

open_enum! {
    pub enum StepKind {
        /// Any step that does not train and is neither of the last two kinds.
        Evaluation,
        Training,
        /// It fills a key-value cache that the next step extends.
        Prefill,
        Decode,
    }
}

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
        pub at_start: u64,
        pub peak: u64,
        pub peak_at: Position,
        pub peak_phase: Phase,
        pub reserved: u64,
        pub backwards: u64,
        pub nodes_made: u64,
        pub nodes_run: u64,
    }
}

impl Step {
    pub fn rise(&self) -> u64 {
        self.peak.saturating_sub(self.at_start)
    }

    pub fn trains(&self) -> bool {
        self.kind == StepKind::Training
    }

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

/// At most `most` items and the last, evenly spread.
pub fn thin_evenly<T: Clone>(items: &[T], most: usize) -> Vec<T> {
    let stride = items.len().div_ceil(most.max(1)).max(1);
    let kept = items.iter().enumerate().filter(|(at, _)| at % stride == 0 || at + 1 == items.len());
    kept.map(|(_, item)| item.clone()).collect()
}
