//! Cuts the sequence of visits into steps.

use whyoom_trace::{Ending, ModuleId, StackId, Tables, Time};

use super::{
    list::{StepKind, Steps},
    loops::{self, Loop, LoopKind},
    visits::{Counts, Deed, Visit, Visits},
};
use crate::{catalog::Catalog, evidence::Evidence, sites::Sites};

/// A step that has begun. If it ends with no work done, as after a loader's last batch, it was none.
#[derive(Default)]
struct Open {
    time: Time,
    /// `None` outside any loop.
    round_of: Option<Loop>,
    new_epoch: bool,
    has_work: bool,
    has_fetched: bool,
    has_grad: bool,
    has_trained: bool,
    has_optimized: bool,
    /// Outside any loop: its first call's statement and module.
    first_call: Option<(u32, ModuleId)>,
}

pub struct Cutter<'a> {
    catalog: &'a Catalog,
    statements: &'a [StackId],
    loops: Vec<Loop>,
    /// A bit for each loop whose next statement starts a round.
    ended: u64,
    open: Option<Open>,
    /// Since when the program has done nothing but fetch.
    fetching_since: Option<Time>,
    /// Since when a model has been built, and no step has begun.
    set_up_since: Option<Time>,
    /// A loader has started since the last step, or the last epoch is known to be over.
    loader_started: bool,
    epoch_ended: bool,
    last_training: Option<Loop>,
    has_training: bool,
    steps: Steps,
}

impl<'a> Cutter<'a> {
    pub fn new(catalog: &'a Catalog, sites: &'a Sites) -> Self {
        Cutter {
            catalog,
            statements: &sites.statements,
            loops: Vec::new(),
            ended: 0,
            open: None,
            fetching_since: None,
            set_up_since: None,
            loader_started: false,
            epoch_ended: false,
            last_training: None,
            has_training: false,
            steps: Steps::default(),
        }
    }

    fn tables(&self) -> &'a Tables {
        self.catalog.tables()
    }

    /// Takes the waiting visits.
    pub fn cut(&mut self, Visits { waiting, counts, .. }: &mut Visits) {
        let (tables, training) = (self.tables(), loops::training_deed(counts));
        self.has_training = training.is_some();
        self.adopt(if counts.has(Deed::Mark) {
            Vec::new()
        } else {
            loops::choose(tables, self.statements, counts)
        });
        let (mut ends, mut places) =
            (vec![None; counts.jumps.len()], vec![None; self.statements.len()]);
        for visit in waiting.drain(..) {
            let stack = self.statements[visit.statement as usize];
            let place = *places[visit.statement as usize].get_or_insert_with(|| {
                self.loops
                    .iter()
                    .position(|one| one.body.spans(tables, stack))
                    .map(|index| index as u8)
            });
            if let Some(index) = visit.jump {
                let (jump, count) = counts.jumps[index as usize];
                let ends = *ends[index as usize].get_or_insert_with(|| {
                    bits(&self.loops, |one| count <= one.jumps && jump.spans(tables, one.pivot))
                });
                self.ended |= ends;
                if place.is_none() && ends != 0 {
                    self.leave_training(stack);
                }
            }
            match place {
                Some(index) => self.in_loop(index.into(), &visit),
                None => self.outside_loops(&visit, counts),
            }
            // With no model to call, whatever a loop does with its batch is its work.
            let works = visit.deed == Deed::Other
                && place.is_some()
                && !counts.has(Deed::Call)
                && !self.has_training;
            self.note(&visit, training, works);
        }
    }

    /// A round that has begun goes on under the new choice of loops.
    fn adopt(&mut self, loops: Vec<Loop>) {
        let is_running = |new: &Loop| {
            let index = self.loops.iter().position(|old| old.pivot == new.pivot);
            index.is_some_and(|index| self.ended >> index & 1 == 0)
        };
        self.ended = bits(&loops, |new| !is_running(new));
        self.loops = loops;
    }

    #[inline]
    fn in_loop(&mut self, index: usize, visit: &Visit) {
        let entered = &self.loops[index];
        let is_one_statement =
            entered.kind == LoopKind::Recurring && entered.body.to == entered.body.from;
        if (self.ended >> index & 1 == 1 || is_one_statement)
            && entered.kind != LoopKind::AroundTraining
        {
            self.ended &= !(1 << index);
            self.start(visit.time, Some(*entered));
        }
    }

    /// A model's call outside any loop starts a step, unless it is the next part of one.
    fn outside_loops(&mut self, visit: &Visit, counts: &Counts) {
        if counts.has(Deed::Mark) {
            return if visit.deed == Deed::Mark {
                self.start(visit.time, None)
            };
        }
        // Without frames or modules, only the phases show where training goes round.
        let has_only_phases = !counts.has(Deed::Call) && self.has_training && self.loops.is_empty();
        let is_over = |open: &Open| {
            let is_again = open.first_call == Some((visit.statement, visit.module));
            open.round_of.is_some()
                || open.has_optimized
                || (is_again && (open.has_trained || !self.has_training))
        };
        let starts = match visit.deed {
            Deed::Call => self.open.as_ref().is_none_or(is_over),
            Deed::Other if has_only_phases => self.open.as_ref().is_some_and(|open| {
                open.has_optimized || (open.has_trained && !counts.has(Deed::Optimizes))
            }),
            Deed::Backward | Deed::Optimizes => self.open.is_none(),
            // A loop that only recurs, and comes before the model is built, was preparing data.
            Deed::Builds if self.loops.iter().any(|one| one.kind == LoopKind::Recurring) => {
                (self.open, self.steps) = (None, Steps::default());
                false
            }
            Deed::Builds if self.open.is_some() => {
                self.close(None);
                self.set_up_since = self.set_up_since.or(Some(visit.time));
                false
            }
            _ => false,
        };
        if starts {
            self.start(self.fetching_since.unwrap_or(visit.time), None);
        }
    }

    #[inline]
    fn note(&mut self, visit: &Visit, training: Option<Deed>, works: bool) {
        let is_fetch = visit.deed == Deed::Fetch;
        match visit.deed {
            Deed::Fetch => self.fetching_since = self.fetching_since.or(Some(visit.time)),
            Deed::Other => {}
            _ => self.fetching_since = None,
        }
        self.loader_started |= visit.deed == Deed::StartsLoader;
        let Some(open) = &mut self.open else { return };
        open.has_work |=
            works || !matches!(visit.deed, Deed::Other | Deed::Fetch | Deed::StartsLoader);
        open.has_fetched |= is_fetch;
        // A loader that is a generator, as Accelerate's is, starts inside its first round.
        open.new_epoch |= is_fetch && std::mem::take(&mut self.loader_started) && !open.has_work;
        open.has_trained |= Some(visit.deed) == training;
        open.has_optimized |= visit.deed == Deed::Optimizes;
        if visit.deed == Deed::Call {
            open.has_grad |= visit.grad_enabled;
            open.first_call = open.first_call.or(Some((visit.statement, visit.module)));
        }
    }

    /// Without a loader to say so, an epoch ends when the program leaves the training loop.
    fn leave_training(&mut self, at: StackId) {
        let is_outside = |one: Loop| !one.fetches && !one.extent.spans(self.tables(), at);
        self.epoch_ended |= self.last_training.is_some_and(is_outside);
    }

    fn start(&mut self, time: Time, round_of: Option<Loop>) {
        self.close(round_of);
        let (loader_started, mut new_epoch) = (std::mem::take(&mut self.loader_started), false);
        match round_of {
            Some(one) if one.kind == LoopKind::Training => {
                new_epoch =
                    std::mem::take(&mut self.epoch_ended) || (loader_started && one.fetches);
                self.last_training = round_of;
            }
            Some(one) => self.leave_training(one.pivot),
            None => {}
        }
        self.open = Some(Open { time, round_of, new_epoch, ..Open::default() });
        self.fetching_since = None;
    }

    /// `next` is the loop of the step that follows.
    fn close(&mut self, next: Option<Loop>) {
        let Some(open) = self.open.take() else { return };
        let training = open.round_of.filter(|one| one.kind == LoopKind::Training);
        let is_interrupted = training.zip(next).is_some_and(|(outer, next)| {
            next.kind == LoopKind::Evaluation && outer.body.spans(self.tables(), next.pivot)
        });
        if is_interrupted && !open.has_trained {
            // Validation comes first in this round, whose step starts after it.
            self.ended |=
                bits(&self.loops, |one| Some(one.pivot) == training.map(|outer| outer.pivot));
            self.epoch_ended |= open.new_epoch;
            return;
        }
        if !open.has_work {
            self.epoch_ended |= open.new_epoch || (training.is_some() && open.has_fetched);
            return;
        }
        self.push(&open, training.is_some() || (open.round_of.is_none() && open.has_trained));
    }

    fn push(&mut self, open: &Open, trains: bool) {
        if let Some(time) = self.set_up_since.take().filter(|_| self.steps.count > 0) {
            self.steps.push(time, None, false);
        }
        let kind = if trains { StepKind::Training } else { StepKind::Evaluation };
        self.steps.push(open.time, Some(kind), open.new_epoch);
        if open.round_of.is_some_and(|one| one.kind == LoopKind::Recurring) {
            self.steps.evidence = Evidence::Inferred;
        }
    }

    pub fn finish(mut self) -> Steps {
        // A first step that dies in its forward pass never comes to its backward call.
        let died = self.catalog.ended(Ending::OutOfMemory);
        if let Some(open) =
            self.open.as_mut().filter(|open| died && open.has_grad && !self.has_training)
        {
            open.has_trained = true;
        }
        self.close(None);
        self.steps
    }
}

fn bits(loops: &[Loop], test: impl Fn(&Loop) -> bool) -> u64 {
    loops
        .iter()
        .enumerate()
        .filter(|(_, one)| test(one))
        .fold(0, |bits, (index, _)| bits | 1 << index)
}
