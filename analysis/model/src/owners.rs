//! Which module each block belongs to.
//!
//! A parameter or an optimizer's state belongs to the module that a search saw it in. Most other
//! blocks belong to the module that was being called when they were made. Gradients are made anew
//! in each backward pass, outside any module, so they are matched with parameters.

use rustc_hash::FxHashMap;
use whyoom_trace::{Block, BlockId, ModuleId, TensorKind};

use crate::{breakdown::Role, modules::Module, stages::Stages};

/// A parameter that is trained.
struct Trained {
    /// `None` once it is freed. Its gradient may live on.
    block: Option<BlockId>,
    module: Module,
    turn: ModuleId,
    gradient: Option<BlockId>,
}

/// Follows one device's blocks as they come and go, and tells each one's module.
///
/// A gradient that no search saw goes to a parameter of its size that has none yet. Backward goes
/// through the layers in reverse, so of those it takes the one that the forward pass reached last.
pub struct Owners<'a> {
    stages: &'a Stages,
    /// By size, in the order in which backward reaches them.
    trained: FxHashMap<u64, Vec<Trained>>,
}

impl<'a> Owners<'a> {
    pub fn new(stages: &'a Stages) -> Self {
        Owners { stages, trained: FxHashMap::default() }
    }

    fn of_size(&mut self, block: &Block) -> &mut Vec<Trained> {
        self.trained.entry(self.stages.catalog.tables().shape(block.shape).requested).or_default()
    }

    fn seen(&self, block: &Block) -> Option<(Module, ModuleId)> {
        self.stages.modules.of_block(block.id)
    }

    /// Takes in a block that has been allocated. Blocks that are alive already must come oldest first.
    pub fn add(&mut self, block: &Block) -> Option<Module> {
        let (stages, seen) = (self.stages, self.seen(block));
        let module = seen.map(|(module, _)| module);
        if stages.first_role(block) == Role::Gradients {
            let mut waiting = self.of_size(block).iter_mut().filter(|it| it.gradient.is_none());
            if let Some(parameter) = waiting.find(|it| module.is_none_or(|own| own == it.module)) {
                parameter.gradient = Some(block.id);
                return Some(parameter.module);
            }
        } else if let Some((module, turn)) = seen
            && stages.holders.kinds.get(&block.id) == Some(&TensorKind::Parameter)
        {
            let all = self.of_size(block);
            let at = all.partition_point(|other| other.turn > turn);
            all.insert(at, Trained { block: Some(block.id), module, turn, gradient: None });
        }
        module.or(stages.modules.of_site(block.site))
    }

    /// Gives the same module for a block that is freed as [`Owners::add`] gave.
    pub fn remove(&mut self, block: &Block) -> Option<Module> {
        let (stages, id) = (self.stages, Some(block.id));
        let mut module = self.seen(block).map(|(module, _)| module);
        if module.is_some() || stages.first_role(block) == Role::Gradients {
            let all = self.of_size(block);
            for parameter in all.iter_mut() {
                parameter.block.take_if(|own| Some(*own) == id);
                if parameter.gradient.take_if(|own| Some(*own) == id).is_some() {
                    module = Some(parameter.module);
                }
            }
            all.retain(|it| it.block.is_some() || it.gradient.is_some());
        }
        module.or(stages.modules.of_site(block.site))
    }
}
