//! Chooses the loops whose rounds are steps.

use std::cmp::Reverse;

use whyoom_trace::{StackId, Tables};

use super::{
    jump::Jump,
    visits::{Counts, Deed, StatementCounts},
};

/// Each has a bit in a `u64`.
const MOST_LOOPS: usize = 64;
/// Only the busiest jumps and statements are weighed, which bounds the work on any trace.
const MOST_CANDIDATES: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LoopKind {
    Evaluation,
    Training,
    /// It trains around a busier training loop, as a GAN's generator does around its critic's. Its
    /// work is part of that loop's steps.
    AroundTraining,
    /// The program has no model, loader or backward call, and this is where it spends its time.
    Recurring,
}

#[derive(Clone, Copy)]
pub struct Loop {
    pub kind: LoopKind,
    pub body: Jump,
    pub jumps: u64,
    /// A jump back across this statement ends a round, unless it is a busier loop's.
    pub pivot: StackId,
    /// Under gradient accumulation, the wider loop that has the optimizer's step too.
    pub extent: Jump,
    pub fetches: bool,
}

/// What makes a step a training step: the first of these that the run has.
pub fn training_deed(counts: &Counts) -> Option<Deed> {
    [Deed::Backward, Deed::Optimizes, Deed::Grad].into_iter().find(|&deed| counts.has(deed))
}

/// Where loops nest, the inner one comes first.
pub fn choose(tables: &Tables, statements: &[StackId], counts: &Counts) -> Vec<Loop> {
    let mut jumps = counts.jumps.clone();
    jumps.sort_unstable_by_key(|&(jump, count)| (Reverse(count), Reverse(jump.to), jump.from));
    jumps.truncate(MOST_CANDIDATES);
    let chooser = Chooser { tables, statements, counts, jumps };
    let (fetches, trainers) =
        (chooser.doing(Some(Deed::Fetch)), chooser.doing(training_deed(counts)));
    let mut loops = chooser.training_loops(&trainers, &fetches);
    let workers = if counts.has(Deed::Call) { Deed::Call } else { Deed::Fetch };
    for worker in chooser.doing(Some(workers)) {
        let found = chooser.evaluation_loop(&worker, &trainers, &fetches);
        let is_new = |new: &Loop| {
            !loops.iter().any(|old| old.body == new.body)
                && !chooser.is_part_of_training(new, &worker, &loops)
        };
        loops.extend(found.filter(is_new));
    }
    if trainers.is_empty() && !counts.has(workers) {
        loops.extend(chooser.recurring_loop());
    }
    loops.sort_by_key(|one| (one.kind, Reverse(one.jumps)));
    loops.truncate(MOST_LOOPS);
    loops
}

struct Statement<'a> {
    stack: StackId,
    counts: &'a StatementCounts,
}

struct Chooser<'a> {
    tables: &'a Tables,
    statements: &'a [StackId],
    counts: &'a Counts,
    /// Busiest first.
    jumps: Vec<(Jump, u64)>,
}

impl<'a> Chooser<'a> {
    /// Busiest first.
    fn doing(&self, deed: Option<Deed>) -> Vec<Statement<'a>> {
        let count = |one: &Statement| deed.map_or(0, |deed| one.counts.of(deed));
        let all = self.statements.iter().zip(&self.counts.statements);
        let all = all.map(|(&stack, counts)| Statement { stack, counts });
        let mut found: Vec<Statement> = all.filter(|one| count(one) > 0).collect();
        found.sort_by_key(|one| Reverse(count(one)));
        found.truncate(MOST_CANDIDATES);
        found
    }

    fn around(&self, stack: StackId) -> impl Iterator<Item = (Jump, u64)> {
        self.jumps.iter().copied().filter(move |(jump, _)| jump.spans(self.tables, stack))
    }

    fn first_in(&self, jump: Jump, statements: &[Statement]) -> Option<StackId> {
        statements.iter().map(|one| one.stack).find(|&stack| jump.spans(self.tables, stack))
    }

    fn training_loops(&self, trainers: &[Statement], fetches: &[Statement]) -> Vec<Loop> {
        let (optimizers, mut loops) = (self.doing(Some(Deed::Optimizes)), Vec::<Loop>::new());
        for pivot in trainers.iter().map(|trainer| trainer.stack) {
            let Some((body, jumps)) = self.around(pivot).next() else { continue };
            let known = loops.iter().find(|known| body.spans(self.tables, known.pivot));
            if known.is_some_and(|known| known.body == body) {
                continue;
            }
            let kind = if known.is_some() { LoopKind::AroundTraining } else { LoopKind::Training };
            let optimizes =
                self.around(pivot).find(|&(jump, _)| self.first_in(jump, &optimizers).is_some());
            let extent = optimizes.map_or(body, |(jump, _)| jump);
            let fetches = self.first_in(extent, fetches).is_some();
            loops.push(Loop { kind, body, jumps, pivot, extent, fetches });
        }
        loops
    }

    /// The loop over batches around a model's call, or with no loader, the busiest.
    ///
    /// `for layer in layers: x = layer(x)` with 12 layers, run 5 times, makes 60 calls and jumps 55
    /// times. Only a loop that jumps fewer than 60 / 12 times can be one over steps.
    fn evaluation_loop(
        &self,
        worker: &Statement,
        trainers: &[Statement],
        fetches: &[Statement],
    ) -> Option<Loop> {
        let (calls, counts) = (worker.counts.of(Deed::Call), worker.counts);
        let is_over_layers = |jumps: u64| {
            counts.modules > 1
                && 2 * counts.module_changes > calls
                && jumps.saturating_mul(counts.modules) >= calls
        };
        let candidates = || {
            (self.around(worker.stack)).filter(|&(jump, count)| {
                self.first_in(jump, trainers).is_none() && !is_over_layers(count)
            })
        };
        let fetching =
            candidates().find_map(|found| Some((found, self.first_in(found.0, fetches)?)));
        let ((body, jumps), pivot) =
            fetching.or_else(|| Some((candidates().next()?, worker.stack)))?;
        Some(Loop {
            kind: LoopKind::Evaluation,
            body,
            jumps,
            pivot,
            extent: body,
            fetches: fetching.is_some(),
        })
    }

    /// A loop over time steps or an episode's moves is entered in every training step, or with
    /// gradients on in most of them. Validation has a loader of its own, or is rare.
    fn is_part_of_training(&self, inner: &Loop, worker: &Statement, loops: &[Loop]) -> bool {
        let with_grad = worker.counts.calls_with_grad > 0;
        let mut training = loops.iter().filter(|one| one.kind != LoopKind::Evaluation).peekable();
        if training.peek().is_none() {
            return !inner.fetches && with_grad && training_deed(self.counts).is_some();
        }
        let entries = worker.counts.of(Deed::Call).saturating_sub(inner.jumps);
        !inner.fetches
            && training.any(|outer| {
                outer.body.spans(self.tables, inner.pivot)
                    && entries * (1 + u64::from(with_grad)) >= outer.jumps
            })
    }

    /// Of the loops with nearly all the work, the one with the most rounds: batches, not epochs.
    fn recurring_loop(&self) -> Option<Loop> {
        const FEWEST_JUMPS: u64 = 2;
        let (builders, workers) = (self.doing(Some(Deed::Builds)), self.doing(Some(Deed::Other)));
        let inside =
            |jump: Jump| workers.iter().filter(move |one| jump.spans(self.tables, one.stack));
        let work = |jump: Jump| inside(jump).map(|one| one.counts.of(Deed::Other)).sum::<u64>();
        let may_be = |&(jump, count): &(Jump, u64)| {
            count >= FEWEST_JUMPS && self.first_in(jump, &builders).is_none()
        };
        let candidates = || self.jumps.iter().copied().filter(may_be);
        let most = candidates().map(|(jump, _)| work(jump)).max().unwrap_or(0);
        let alone =
            workers.iter().map(|one| (Jump { to: one.stack, from: one.stack }, one.counts.repeats));
        let alone = || {
            alone
                .filter(|found| found.0.to != StackId::NONE && may_be(found))
                .max_by_key(|found| found.1)
        };
        let (body, jumps) =
            candidates().find(|&(jump, _)| 5 * work(jump) >= 4 * most).or_else(alone)?;
        Some(Loop {
            kind: LoopKind::Recurring,
            body,
            jumps,
            pivot: body.from,
            extent: body,
            fetches: false,
        })
    }
}
