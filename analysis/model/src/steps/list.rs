//! A run's steps.

use std::ops::Range;

use whyoom_trace::{BlockId, Position, Time, limits, open_enum, records};

use crate::evidence::Evidence;

/// Beyond this, only every second step's start is kept, then every fourth.
const MOST_BOUNDARIES: usize = 1 << 21;

open_enum! {
    pub enum StepKind {
        /// Any step that does not train, and is neither a prefill nor decoding.
        Evaluation,
        Training,
        /// The step fills a key-value cache that the next step extends.
        Prefill,
        /// The step extends a key-value cache, to generate a token.
        Decode,
    }
}

records! {
    /// Where a stretch of a thinned trace's events starts, and the index that its first step has in
    /// the whole run.
    pub struct FirstStep {
        pub position: Position,
        pub index: u64,
    }
}

/// The start of a step, or of a set-up between steps.
#[derive(Clone, Copy, PartialEq)]
pub struct Boundary {
    pub time: Time,
    /// The index of the step that starts here. For a set-up, that of the next step.
    pub index: u64,
    pub epoch: u32,
    /// `None` starts another set-up, as between the trials of a sweep.
    pub kind: Option<StepKind>,
}

#[derive(Clone, Default)]
pub struct Steps {
    pub boundaries: Vec<Boundary>,
    pub count: u64,
    pub training: u64,
    pub epochs: u64,
    /// The index of the last epoch's first step.
    pub last_epoch_start: u64,
    pub later_set_ups: u64,
    pub evidence: Evidence,
    /// The steps' loop is inside another, as when each request calls a model several times.
    pub are_nested: bool,
    /// How often `boundaries` has been thinned to every second one.
    halvings: u32,
}

impl Steps {
    pub(super) fn push(&mut self, time: Time, kind: Option<StepKind>, new_epoch: bool) {
        let index = self.count;
        if kind == Some(StepKind::Training) {
            self.training += 1;
            if new_epoch || self.epochs == 0 {
                (self.epochs, self.last_epoch_start) = (self.epochs + 1, index);
            }
        }
        self.count += u64::from(kind.is_some());
        self.later_set_ups += u64::from(kind.is_none());
        if index.trailing_zeros() >= self.halvings {
            let epoch = self.epochs.saturating_sub(1) as u32;
            self.boundaries.push(Boundary { time, index, epoch, kind });
        }
        if self.boundaries.len() >= MOST_BOUNDARIES {
            self.halvings += 1;
            self.boundaries.retain(|boundary| boundary.index.trailing_zeros() >= self.halvings);
        }
    }

    /// Adds the steps that fall in the gaps between `spans`, at the rate of the span before each
    /// gap. If a step allocates 100 blocks, a gap of 2,000 blocks is 20 steps.
    pub(super) fn with_missing_steps(
        mut self,
        spans: impl Iterator<Item = Range<Position>>,
    ) -> Self {
        let (spans, all): (Vec<_>, _) = (spans.collect(), &self.boundaries);
        let at = |position| all.partition_point(|one| one.time.position < position);
        let missing = |pair: &[Range<Position>]| {
            let (before, after) = (&all[at(pair[0].start)..at(pair[0].end)], at(pair[1].start));
            // A span's first boundary may start only the rest of a step, so it is skipped.
            let [_, first, .., last] = before else { return None };
            let next = all.get(after + 1)?;
            let blocks = |from: &Boundary, to: &Boundary| {
                to.time.next_block.0.saturating_sub(from.time.next_block.0).max(1) as f64
            };
            let steps =
                (last.index - first.index) as f64 * blocks(last, next) / blocks(first, last);
            Some((
                after,
                (steps.round() as u64).min(limits::EVENTS).saturating_sub(next.index - last.index),
            ))
        };
        let gaps: Vec<(usize, u64)> = spans
            .windows(2)
            .filter(|pair| pair[0].end < pair[1].start)
            .filter_map(missing)
            .collect();
        let (mut gaps, mut added) = (gaps.into_iter().peekable(), 0);
        for (number, boundary) in self.boundaries.iter_mut().enumerate() {
            while let Some((_, steps)) = gaps.next_if(|&(after, _)| after <= number) {
                added = limits::EVENTS.min(added + steps);
            }
            boundary.index += added;
        }
        let share = self.training as f64 / self.count.max(1) as f64;
        self.training += (added as f64 * share).round() as u64;
        self.count += added;
        self
    }

    /// Gives a thinned trace's steps the numbers that they have in the whole run.
    pub fn renumbered(mut self, first_steps: &[FirstStep]) -> Self {
        let mut first_steps = first_steps.to_vec();
        first_steps.sort_unstable_by_key(|first| first.position);
        let (mut first_steps, mut next) = (first_steps.into_iter().peekable(), 0);
        for boundary in &mut self.boundaries {
            while let Some(first) =
                first_steps.next_if(|first| first.position <= boundary.time.position)
            {
                next = first.index;
            }
            (boundary.index, next) = (next, next + u64::from(boundary.kind.is_some()));
        }
        self
    }

    fn before(&self, position: Position) -> Option<&Boundary> {
        self.boundaries[..self.boundaries.partition_point(|one| one.time.position < position)]
            .last()
    }

    /// The step in progress once `position` events have happened.
    pub fn at(&self, position: Position) -> Option<&Boundary> {
        self.before(position).filter(|boundary| boundary.kind.is_some())
    }

    pub fn kind_of(&self, index: u64) -> Option<StepKind> {
        self.boundaries[..self.boundaries.partition_point(|one| one.index <= index)].last()?.kind
    }

    pub fn index_at(&self, position: Position) -> Option<u64> {
        self.at(position).map(|step| step.index)
    }

    /// The first block of the step in progress at `position`. Earlier blocks are old then.
    pub fn first_young(&self, position: Position) -> BlockId {
        self.before(position).map_or(BlockId(0), |boundary| boundary.time.next_block)
    }

    /// The boundaries up to and including that of the step or set-up that made `block`.
    pub fn up_to(&self, block: BlockId) -> &[Boundary] {
        &self.boundaries[..self.boundaries.partition_point(|one| one.time.next_block <= block)]
    }

    /// The step that made a block.
    pub fn index_of(&self, block: BlockId) -> Option<u64> {
        self.up_to(block).last().map(|boundary| boundary.index)
    }

    /// The first block of the run's first step.
    pub fn first_block(&self) -> BlockId {
        self.boundaries.first().map_or(BlockId(u64::MAX), |first| first.time.next_block)
    }

    #[inline]
    pub fn is_set_up(&self, block: BlockId) -> bool {
        block < self.first_block()
            || (self.later_set_ups > 0
                && self.up_to(block).last().is_some_and(|one| one.kind.is_none()))
    }
}
