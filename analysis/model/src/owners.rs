//! Which module each block belongs to.
//!
//! A parameter or an optimizer's state belongs to the module that a search saw it in. Most other
//! blocks belong to the module that was being called when they were made. Gradients are made anew
//! in each backward pass, outside any module, so they are matched with parameters.

use std::{cmp::Reverse, collections::BTreeSet};

use rustc_hash::FxHashMap;
use whyoom_trace::{Block, BlockId, TensorKind};

use crate::{
    breakdown::Role,
    modules::{Module, Turn},
    stages::Stages,
};

/// A parameter that is trained. Those of one size sort in the order in which backward reaches them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Trained {
    size: u64,
    turn: Reverse<Turn>,
    module: Module,
    block: BlockId,
}

/// Follows one device's blocks as they come and go, and tells each one's module.
///
/// A gradient that no search saw goes to a parameter of its size that has none yet. Backward goes
/// through the layers in reverse, so of those it takes the one that the forward pass reached last.
pub struct Owners<'a> {
    stages: &'a Stages,
    /// The live parameters, and those of them that have no gradient.
    parameters: FxHashMap<BlockId, Trained>,
    waiting: BTreeSet<Trained>,
    /// The parameter of each live gradient.
    gradients: FxHashMap<BlockId, Trained>,
}

impl<'a> Owners<'a> {
    pub fn new(stages: &'a Stages) -> Self {
        let (parameters, waiting, gradients) = Default::default();
        Owners { stages, parameters, waiting, gradients }
    }

    /// Takes in a block that has been allocated. Blocks that are alive already must come oldest first.
    pub fn add(&mut self, block: &Block) -> Option<Module> {
        let (stages, seen) = (self.stages, self.stages.modules.of_block(block.id));
        let size = stages.catalog.tables().shape(block.shape).requested;
        if stages.first_role(block) == Role::Gradients {
            if let Some(parameter) = self.waiting_for(size, seen) {
                self.waiting.remove(&parameter);
                self.gradients.insert(block.id, parameter);
                return Some(parameter.module);
            }
        } else if let Some((module, turn)) = seen
            && stages.holders.kinds.get(&block.id) == Some(&TensorKind::Parameter)
        {
            let parameter = Trained { size, turn: Reverse(turn), module, block: block.id };
            self.parameters.insert(block.id, parameter);
            self.waiting.insert(parameter);
        }
        self.unmatched(block)
    }

    /// The first parameter of that size with no gradient, in the module where one was `seen` if any.
    fn waiting_for(&self, size: u64, seen: Option<(Module, Turn)>) -> Option<Trained> {
        let (module, turn) = seen.unwrap_or((Module::default(), Turn::LAST));
        let from = Trained { size, turn: Reverse(turn), module, block: BlockId(0) };
        let first = self.waiting.range(from..).next().copied();
        first.filter(|it| it.size == size && (seen.is_none() || it.module == module))
    }

    /// Gives the same module for a block that is freed as [`Owners::add`] gave.
    pub fn remove(&mut self, block: &Block) -> Option<Module> {
        if let Some(parameter) = self.gradients.remove(&block.id) {
            // A gradient may outlive its parameter.
            self.waiting.extend(self.parameters.get(&parameter.block));
            return Some(parameter.module);
        }
        if let Some(parameter) = self.parameters.remove(&block.id) {
            self.waiting.remove(&parameter);
        }
        self.unmatched(block)
    }

    fn unmatched(&self, block: &Block) -> Option<Module> {
        let modules = &self.stages.modules;
        modules.of_block(block.id).map(|(module, _)| module).or(modules.of_site(block.site))
    }
}
