//! Cuts the sequence of visits into steps.

use whyoom_trace::{Ending, ModuleId, StackId, Tables, Time};

use super::{
    list::{StepKind, Steps},
    loops::{self, Loop, LoopKind},
    visits::{Action, Counts, Visit, Visits},
};
use crate::{catalog::Catalog, evidence::Evidence};

/// A step that has begun. If it ends with no work done, as the round after a loader's last batch
/// does, it is not counted.
#[derive(Clone, Default)]
struct OpenStep {
    time: Time,
    /// The loop that it is a round of. `None` outside any loop.
    round_of: Option<Loop>,
    new_epoch: bool,
    has_work: bool,
    has_fetched: bool,
    /// A model was called with gradients on.
    has_grad: bool,
    has_trained: bool,
    has_optimized: bool,
    /// The statement and module of its first model call. Outside any loop, a second such call
    /// starts the next step.
    first_call: Option<(u32, ModuleId)>,
}

#[derive(Clone, Default)]
pub struct Cutter {
    loops: Vec<Loop>,
    /// A bit for each of `loops` whose round has ended, so that its next statement starts a step.
    rounds_ended: u64,
    open: Option<OpenStep>,
    /// Since when the program has done nothing but fetch.
    fetching_since: Option<Time>,
    /// When the program began to build a model after some steps, if no step has been counted since.
    set_up_since: Option<Time>,
    /// A DataLoader has started a pass since the last step began.
    loader_started: bool,
    /// The next training step starts a new epoch.
    epoch_ended: bool,
    /// The loop of the last training step.
    last_training: Option<Loop>,
    has_training: bool,
    steps: Steps,
}

impl Cutter {
    /// Those that have ended.
    pub fn steps(&self) -> &Steps {
        &self.steps
    }

    /// Cuts the waiting visits into steps, and empties the list.
    pub fn cut(&mut self, tables: &Tables, statements: &[StackId], visits: &mut Visits) {
        let Visits { waiting, counts, .. } = visits;
        let training = loops::training_action(counts);
        self.has_training = training.is_some();
        self.change_loops(if counts.has(Action::Mark) {
            Vec::new()
        } else {
            loops::choose(tables, statements, counts)
        });
        // Caches: the loops whose rounds each jump ends, and the loop that each statement is in.
        let (mut ends, mut loop_of) =
            (vec![None; counts.jumps.len()], vec![None; statements.len()]);
        for visit in waiting.drain(..) {
            let stack = statements[visit.statement as usize];
            let in_loop_index = *loop_of[visit.statement as usize].get_or_insert_with(|| {
                self.loops
                    .iter()
                    .position(|one| one.body.spans(tables, stack))
                    .map(|index| index as u8)
            });
            if let Some(index) = visit.jump {
                let (jump, count) = counts.jumps[index as usize];
                let ends = *ends[index as usize].get_or_insert_with(|| {
                    loops_where(&self.loops, |one| {
                        count <= one.jumps && jump.spans(tables, one.anchor)
                    })
                });
                self.rounds_ended |= ends;
                if in_loop_index.is_none() && ends != 0 {
                    self.leave_training(tables, stack);
                }
            }
            match in_loop_index {
                Some(index) => self.in_loop(tables, index.into(), &visit),
                None => self.outside_loops(tables, &visit, counts),
            }
            // With no model to call, whatever a loop does with its batch is its work.
            let is_work = visit.action == Action::Other
                && in_loop_index.is_some()
                && !counts.has(Action::Call)
                && !self.has_training;
            self.add_to_open_step(&visit, training, is_work);
        }
    }

    /// Switches to a new choice of loops. A round that has begun goes on, if its loop is still
    /// chosen.
    fn change_loops(&mut self, loops: Vec<Loop>) {
        let is_running = |new: &Loop| {
            let index = self.loops.iter().position(|old| old.anchor == new.anchor);
            index.is_some_and(|index| self.rounds_ended >> index & 1 == 0)
        };
        self.rounds_ended = loops_where(&loops, |new| !is_running(new));
        self.loops = loops;
    }

    #[inline]
    fn in_loop(&mut self, tables: &Tables, index: usize, visit: &Visit) {
        let entered = &self.loops[index];
        let is_one_statement =
            entered.kind == LoopKind::Recurring && entered.body.to == entered.body.from;
        if (self.rounds_ended >> index & 1 == 1 || is_one_statement)
            && entered.kind != LoopKind::AroundTraining
        {
            self.rounds_ended &= !(1 << index);
            self.start(tables, visit.time, Some(*entered));
        }
    }

    /// Handles a visit that is in no chosen loop. A model's call there starts a step, unless it is
    /// the next part of the open one.
    fn outside_loops(&mut self, tables: &Tables, visit: &Visit, counts: &Counts) {
        if counts.has(Action::Mark) {
            return if visit.action == Action::Mark {
                self.start(tables, visit.time, None)
            };
        }
        // In a trace without frames or modules, only the order of phases shows where a training
        // step ends.
        let has_only_phases =
            !counts.has(Action::Call) && self.has_training && self.loops.is_empty();
        let is_over = |open: &OpenStep| {
            let is_again = open.first_call == Some((visit.statement, visit.module));
            open.round_of.is_some()
                || open.has_optimized
                || (is_again && (open.has_trained || !self.has_training))
        };
        let starts = match visit.action {
            Action::Call => self.open.as_ref().is_none_or(is_over),
            Action::Other if has_only_phases => self.open.as_ref().is_some_and(|open| {
                open.has_optimized || (open.has_trained && !counts.has(Action::Optimizes))
            }),
            Action::Backward | Action::Optimizes => self.open.is_none(),
            // If a model is built after the `Recurring` loop, that loop was preparing data, and its
            // rounds were no steps.
            Action::Builds if self.loops.iter().any(|one| one.kind == LoopKind::Recurring) => {
                (self.open, self.steps) = (None, Steps::default());
                false
            }
            Action::Builds if self.open.is_some() => {
                self.close(tables, None);
                self.set_up_since = self.set_up_since.or(Some(visit.time));
                false
            }
            _ => false,
        };
        if starts {
            self.start(tables, self.fetching_since.unwrap_or(visit.time), None);
        }
    }

    #[inline]
    fn add_to_open_step(&mut self, visit: &Visit, training: Option<Action>, is_work: bool) {
        let is_fetch = visit.action == Action::Fetch;
        match visit.action {
            Action::Fetch => self.fetching_since = self.fetching_since.or(Some(visit.time)),
            Action::Other => {}
            _ => self.fetching_since = None,
        }
        self.loader_started |= visit.action == Action::StartsLoader;
        let Some(open) = &mut self.open else { return };
        open.has_work |= is_work
            || !matches!(visit.action, Action::Other | Action::Fetch | Action::StartsLoader);
        open.has_fetched |= is_fetch;
        // A loader that is a generator, as Accelerate's is, starts inside its first round.
        open.new_epoch |= is_fetch && std::mem::take(&mut self.loader_started) && !open.has_work;
        open.has_trained |= Some(visit.action) == training;
        open.has_optimized |= visit.action == Action::Optimizes;
        if visit.action == Action::Call {
            open.has_grad |= visit.grad_enabled;
            open.first_call = open.first_call.or(Some((visit.statement, visit.module)));
        }
    }

    /// In a training loop with no DataLoader, an epoch ends when the program runs a statement `at`
    /// outside that loop.
    fn leave_training(&mut self, tables: &Tables, at: StackId) {
        let is_outside = |one: Loop| !one.fetches && !one.extent.spans(tables, at);
        self.epoch_ended |= self.last_training.is_some_and(is_outside);
    }

    fn start(&mut self, tables: &Tables, time: Time, round_of: Option<Loop>) {
        self.close(tables, round_of);
        let (loader_started, mut new_epoch) = (std::mem::take(&mut self.loader_started), false);
        match round_of {
            Some(one) if one.kind == LoopKind::Training => {
                new_epoch =
                    std::mem::take(&mut self.epoch_ended) || (loader_started && one.fetches);
                self.last_training = round_of;
            }
            Some(one) => self.leave_training(tables, one.anchor),
            None => {}
        }
        self.open = Some(OpenStep { time, round_of, new_epoch, ..OpenStep::default() });
        self.fetching_since = None;
    }

    /// Ends the open step. `next` is the loop of the step that follows.
    fn close(&mut self, tables: &Tables, next: Option<Loop>) {
        let Some(open) = self.open.take() else { return };
        let training = open.round_of.filter(|one| one.kind == LoopKind::Training);
        let is_interrupted = training.zip(next).is_some_and(|(outer, next)| {
            next.kind == LoopKind::Evaluation && outer.body.spans(tables, next.anchor)
        });
        if is_interrupted && !open.has_trained {
            // This round of the training loop validates before it trains. Its training step starts
            // after the validation.
            self.rounds_ended |= loops_where(&self.loops, |one| {
                Some(one.anchor) == training.map(|outer| outer.anchor)
            });
            self.epoch_ended |= open.new_epoch;
            return;
        }
        if !open.has_work {
            self.epoch_ended |= open.new_epoch || (training.is_some() && open.has_fetched);
            return;
        }
        self.push(&open, training.is_some() || (open.round_of.is_none() && open.has_trained));
    }

    fn push(&mut self, open: &OpenStep, trains: bool) {
        if let Some(time) = self.set_up_since.take().filter(|_| self.steps.count > 0) {
            self.steps.push(time, None, false);
        }
        let kind = if trains { StepKind::Training } else { StepKind::Evaluation };
        self.steps.push(open.time, Some(kind), open.new_epoch);
        if open.round_of.is_some_and(|one| one.kind == LoopKind::Recurring) {
            self.steps.evidence = Evidence::Inferred;
        }
    }

    pub fn finish(mut self, catalog: &Catalog, counts: &Counts) -> Steps {
        let tables = catalog.tables();
        // A first step that dies in its forward pass never comes to its backward call.
        let died = catalog.ended(Ending::OutOfMemory);
        if let Some(open) =
            self.open.as_mut().filter(|open| died && open.has_grad && !self.has_training)
        {
            open.has_trained = true;
        }
        self.close(tables, None);
        self.steps.are_nested = loops::are_nested(tables, &self.loops, counts);
        self.steps
    }
}

/// A bit for each loop that passes the test.
fn loops_where(loops: &[Loop], test: impl Fn(&Loop) -> bool) -> u64 {
    loops
        .iter()
        .enumerate()
        .filter(|(_, one)| test(one))
        .fold(0, |loops_where, (index, _)| loops_where | 1 << index)
}
