//! Where the replay is: in which step, and in which backward call, optimizer step or collection.

use whyoom_trace::{Block, BlockId, Capability, Note, Phase, Position};

use crate::{
    catalog::Catalog,
    ledger::Ledger,
    sites::Sites,
    steps::{Boundary, Steps},
};

const MOST_COLLECTIONS_LISTED: usize = 1000;

/// A backward call or an optimizer step.
#[derive(Clone, Copy)]
pub struct Scope {
    pub phase: Phase,
    pub first_block: BlockId,
    /// The trace has notes for the scope's start and end. If not, the scope shows only in the
    /// phases of allocations, and may have ended already.
    pub is_noted: bool,
}

/// Counts of backward calls, optimizer steps and garbage collections.
#[derive(Clone, Default)]
pub struct Tally {
    pub backwards: u64,
    pub optimizer_steps: u64,
    /// Where the first optimizer step ended.
    pub first_optimizer_step: Option<Position>,
    pub last_optimizer_step: Option<Position>,
    pub collection_count: u64,
    pub collections: Vec<Position>,
    /// Where the last step or backward call began.
    pub last_work: Position,
}

#[derive(Clone, Default)]
pub struct Clock {
    pub scope: Option<Scope>,
    pub is_collecting: bool,
    /// The first block of the step in progress. Earlier blocks are old.
    pub first_young: BlockId,
    /// The first block of the step before that.
    pub first_of_last_step: BlockId,
    /// The first block of the run's first step. Earlier blocks are from the set-up.
    pub first_step_block: BlockId,
    pub tally: Tally,
    scopes_are_noted: bool,
    /// How many boundaries it has crossed, and the position of the next.
    crossed: usize,
    next_position: Position,
    /// The optimizer step around `scope`, while its closure calls backward.
    outer: Option<Scope>,
}

impl Clock {
    pub fn catch_up(&mut self, catalog: &Catalog, steps: &Steps) {
        self.first_step_block = steps.first_block();
        self.scopes_are_noted = catalog.has(Capability::Autograd);
        self.look_ahead(steps);
    }

    fn look_ahead(&mut self, steps: &Steps) {
        let next = steps.boundaries.get(self.crossed);
        self.next_position = next.map_or(Position::MAX, |next| next.time.position);
    }

    /// If a step boundary lies before the event that leads to `position`, crosses and returns it.
    #[inline(always)]
    pub fn crosses_boundary(&mut self, steps: &Steps, position: Position) -> Option<Boundary> {
        if position <= self.next_position {
            return None;
        }
        let boundary = *steps.boundaries.get(self.crossed)?;
        self.crossed += 1;
        self.look_ahead(steps);
        self.first_of_last_step =
            std::mem::replace(&mut self.first_young, boundary.time.next_block);
        self.tally.last_work = boundary.time.position;
        Some(boundary)
    }

    /// Returns whether the allocation shows that a scope has ended.
    #[inline(always)]
    pub fn alloc(&mut self, sites: &Sites, block: &Block) -> bool {
        !self.scopes_are_noted && self.follow_phase(sites[block.site].phase, block.id)
    }

    /// Opens and closes scopes by the phases of allocations, for a trace without notes of them.
    /// Returns whether one was closed.
    fn follow_phase(&mut self, phase: Phase, block: BlockId) -> bool {
        let stays =
            |scope: Scope| scope.phase == phase || (scope.is_noted && phase != Phase::Backward);
        if self.scope.is_some_and(stays) {
            return false;
        }
        let ended = self.scope.is_some_and(|scope| !scope.is_noted);
        if ended {
            self.scope = self.outer.take();
        }
        if phase == Phase::Backward || (phase == Phase::Optimizer && self.scope.is_none()) {
            self.open(phase, block, false);
        }
        ended
    }

    fn open(&mut self, phase: Phase, first_block: BlockId, is_noted: bool) {
        self.outer = self.scope.replace(Scope { phase, first_block, is_noted });
        self.outer.take_if(|outer| !outer.is_noted || phase == Phase::Optimizer);
        self.tally.backwards += u64::from(phase == Phase::Backward);
        self.tally.optimizer_steps += u64::from(phase == Phase::Optimizer);
    }

    pub fn note(&mut self, position: Position, note: &Note, ledger: &Ledger) {
        match note {
            Note::BackwardStart { .. } => {
                self.tally.last_work = position;
                self.open(Phase::Backward, ledger.next_block, true);
            }
            Note::OptimizerStart { .. } => self.open(Phase::Optimizer, ledger.next_block, true),
            Note::BackwardEnd { .. } => self.scope = self.outer.take(),
            Note::OptimizerEnd => {
                (self.scope, self.outer) = (None, None);
                self.tally.first_optimizer_step.get_or_insert(position);
                self.tally.last_optimizer_step = Some(position);
            }
            Note::CollectionStart { .. } => {
                self.is_collecting = true;
                self.tally.collection_count += 1;
                if self.tally.collections.len() < MOST_COLLECTIONS_LISTED {
                    self.tally.collections.push(position);
                }
            }
            Note::CollectionEnd => self.is_collecting = false,
            _ => {}
        }
    }
}
