//! Chooses the loops whose rounds are steps.

use std::cmp::Reverse;

use whyoom_trace::{StackId, Tables};

use super::{
    jump::Jump,
    visits::{Action, Counts, StatementCounts},
};

/// The cutter keeps one bit for each loop, in a `u64`.
const MOST_LOOPS: usize = 64;
/// Only the busiest jumps and statements are weighed, which bounds the work on any trace.
const MOST_CANDIDATES: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LoopKind {
    Evaluation,
    Training,
    /// A training loop that contains a busier one, as a GAN's generator loop contains its critic's.
    /// Its work counts as part of the inner loop's steps.
    AroundTraining,
    /// The program has no model, loader or backward call, and this loop is where it allocates most.
    Recurring,
}

#[derive(Clone, Copy)]
pub struct Loop {
    pub kind: LoopKind,
    pub body: Jump,
    /// How often it jumped back.
    pub jumps: u64,
    /// The statement that makes this a loop over steps, such as its backward call or its fetch. A
    /// jump back across it ends a round, unless that jump belongs to a busier loop.
    pub anchor: StackId,
    /// The same as `body`, or under gradient accumulation, the wider loop that also has the
    /// optimizer's step.
    pub extent: Jump,
    /// It takes batches from a DataLoader.
    pub fetches: bool,
}

/// The action that makes a step a training step: the first of these that the run has.
pub fn training_action(counts: &Counts) -> Option<Action> {
    [Action::Backward, Action::Optimizes, Action::Grad]
        .into_iter()
        .find(|&action| counts.has(action))
}

/// The loops whose rounds are steps. Where they nest, the inner one comes first.
pub fn choose(tables: &Tables, statements: &[StackId], counts: &Counts) -> Vec<Loop> {
    let mut jumps = counts.jumps.clone();
    jumps.sort_unstable_by_key(|&(jump, count)| (Reverse(count), Reverse(jump.to), jump.from));
    jumps.truncate(MOST_CANDIDATES);
    let chooser = Chooser { tables, statements, counts, jumps };
    let (fetches, trainers) =
        (chooser.doing(Some(Action::Fetch)), chooser.doing(training_action(counts)));
    let mut loops = chooser.training_loops(&trainers, &fetches);
    let workers = if counts.has(Action::Call) { Action::Call } else { Action::Fetch };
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

/// Whether the program has more than once jumped further back than one of these loops goes.
pub fn are_nested(tables: &Tables, loops: &[Loop], counts: &Counts) -> bool {
    let encloses =
        |jump: Jump, one: &Loop| jump.spans(tables, one.anchor) && !one.body.spans(tables, jump.to);
    let mut repeated = counts.jumps.iter().filter(|(_, count)| *count > 1).take(MOST_CANDIDATES);
    repeated.any(|&(jump, _)| loops.iter().any(|one| encloses(jump, one)))
}

struct Statement<'a> {
    stack: StackId,
    counts: &'a StatementCounts,
}

struct Chooser<'a> {
    tables: &'a Tables,
    statements: &'a [StackId],
    counts: &'a Counts,
    /// Each jump and how often it was taken, busiest first.
    jumps: Vec<(Jump, u64)>,
}

impl<'a> Chooser<'a> {
    /// The statements that do `action`, busiest first.
    fn doing(&self, action: Option<Action>) -> Vec<Statement<'a>> {
        let count = |one: &Statement| action.map_or(0, |action| one.counts.of(action));
        let all = self.statements.iter().zip(&self.counts.statements);
        let all = all.map(|(&stack, counts)| Statement { stack, counts });
        let mut found: Vec<Statement> = all.filter(|one| count(one) > 0).collect();
        found.sort_by_key(|one| Reverse(count(one)));
        found.truncate(MOST_CANDIDATES);
        found
    }

    /// The jumps of the loops that contain `stack`, busiest first.
    fn around(&self, stack: StackId) -> impl Iterator<Item = (Jump, u64)> {
        self.jumps.iter().copied().filter(move |(jump, _)| jump.spans(self.tables, stack))
    }

    /// The first of `statements` that is inside the jump's loop.
    fn first_in(&self, jump: Jump, statements: &[Statement]) -> Option<StackId> {
        statements.iter().map(|one| one.stack).find(|&stack| jump.spans(self.tables, stack))
    }

    /// The busiest loop around each statement that trains.
    fn training_loops(&self, trainers: &[Statement], fetches: &[Statement]) -> Vec<Loop> {
        let (optimizers, mut loops) = (self.doing(Some(Action::Optimizes)), Vec::<Loop>::new());
        for anchor in trainers.iter().map(|trainer| trainer.stack) {
            let Some((body, jumps)) = self.around(anchor).next() else { continue };
            let known = loops.iter().find(|known| body.spans(self.tables, known.anchor));
            if known.is_some_and(|known| known.body == body) {
                continue;
            }
            let kind = if known.is_some() { LoopKind::AroundTraining } else { LoopKind::Training };
            let optimizes =
                self.around(anchor).find(|&(jump, _)| self.first_in(jump, &optimizers).is_some());
            let extent = optimizes.map_or(body, |(jump, _)| jump);
            let fetches = self.first_in(extent, fetches).is_some();
            loops.push(Loop { kind, body, jumps, anchor, extent, fetches });
        }
        loops
    }

    /// The loop over batches around a model's call: the one that fetches, or else the busiest.
    ///
    /// A loop over layers must not be taken for it. `for layer in layers: x = layer(x)` with 12
    /// layers, run 5 times, makes 60 calls and jumps 55 times. Only a loop that jumps fewer than 60
    /// / 12 times can be one over steps.
    fn evaluation_loop(
        &self,
        worker: &Statement,
        trainers: &[Statement],
        fetches: &[Statement],
    ) -> Option<Loop> {
        let (calls, counts) = (worker.counts.of(Action::Call), worker.counts);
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
        let ((body, jumps), anchor) =
            fetching.or_else(|| Some((candidates().next()?, worker.stack)))?;
        Some(Loop {
            kind: LoopKind::Evaluation,
            body,
            jumps,
            anchor,
            extent: body,
            fetches: fetching.is_some(),
        })
    }

    /// Whether a loop around a model's call is part of the training steps, as one over a sequence's
    /// time steps or an episode's moves is. Such a loop is entered in every training step, or with
    /// gradients on in at least half. Validation has a loader of its own, or is entered more
    /// rarely.
    fn is_part_of_training(&self, inner: &Loop, worker: &Statement, loops: &[Loop]) -> bool {
        let with_grad = worker.counts.calls_with_grad > 0;
        let mut training = loops.iter().filter(|one| one.kind != LoopKind::Evaluation).peekable();
        if training.peek().is_none() {
            return !inner.fetches && with_grad && training_action(self.counts).is_some();
        }
        let entries = worker.counts.of(Action::Call).saturating_sub(inner.jumps);
        !inner.fetches
            && training.any(|outer| {
                outer.body.spans(self.tables, inner.anchor)
                    && entries * (1 + u64::from(with_grad)) >= outer.jumps
            })
    }

    /// Of the loops that have four fifths of the most work, the one with the most rounds. So the
    /// loop over batches is taken, and not the one over epochs around it.
    fn recurring_loop(&self) -> Option<Loop> {
        const FEWEST_JUMPS: u64 = 2;
        let (builders, workers) =
            (self.doing(Some(Action::Builds)), self.doing(Some(Action::Other)));
        let inside =
            |jump: Jump| workers.iter().filter(move |one| jump.spans(self.tables, one.stack));
        let work = |jump: Jump| inside(jump).map(|one| one.counts.of(Action::Other)).sum::<u64>();
        let may_be_steps = |&(jump, count): &(Jump, u64)| {
            count >= FEWEST_JUMPS && self.first_in(jump, &builders).is_none()
        };
        let candidates = || self.jumps.iter().copied().filter(may_be_steps);
        let most = candidates().map(|(jump, _)| work(jump)).max().unwrap_or(0);
        let single_statement =
            workers.iter().map(|one| (Jump { to: one.stack, from: one.stack }, one.counts.repeats));
        let single_statement = || {
            single_statement
                .filter(|found| found.0.to != StackId::NONE && may_be_steps(found))
                .max_by_key(|found| found.1)
        };
        let (body, jumps) =
            candidates().find(|&(jump, _)| 5 * work(jump) >= 4 * most).or_else(single_statement)?;
        Some(Loop {
            kind: LoopKind::Recurring,
            body,
            jumps,
            anchor: body.from,
            extent: body,
            fetches: false,
        })
    }
}
