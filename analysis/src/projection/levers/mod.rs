//! Changes to the program other than its batch size, each as a change to the plan's blocks.

mod lifetimes;
mod precision;

use serde::{Deserialize, Serialize};
use whyoom_trace::Phase;

use super::{
    Projector,
    plan::{NEVER, Planned, TICK},
    scaling::Shapes,
};
use crate::{
    categories::Category,
    digest::Growth,
    findings::{self, Kind, Severity},
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Optimizer {
    Sgd,
    Momentum,
    Adam,
}

/// In the order in which they combine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Lever {
    Fix(Kind),
    Scope,
    InPlace,
    /// A factor on the dataset's size.
    Dataset(f64),
    /// A factor on an image's side, or a sequence's length.
    Input(f64),
    /// Module names. With none, each top-level part of the model.
    Checkpoint(Vec<String>),
    MixedPrecision,
    Optimizer(Optimizer),
    /// As in `PYTORCH_CUDA_ALLOC_CONF`.
    Allocator(String),
}

impl Lever {
    pub fn describe(&self) -> String {
        match self {
            Lever::Fix(kind) => format!("fix {}", kind.name()),
            Lever::Scope => "put the step in a function".into(),
            Lever::InPlace => "in-place activations".into(),
            Lever::Dataset(factor) => format!("{factor}× the dataset"),
            Lever::Input(factor) => format!("{factor}× the image side or sequence length"),
            Lever::Checkpoint(_) => "activation checkpointing".into(),
            Lever::MixedPrecision => "mixed precision".into(),
            Lever::Optimizer(Optimizer::Sgd) => "plain SGD".into(),
            Lever::Optimizer(Optimizer::Momentum) => "SGD with momentum".into(),
            Lever::Optimizer(Optimizer::Adam) => "Adam".into(),
            Lever::Allocator(settings) => {
                format!("allocator setting {}", crate::words::code(settings))
            }
        }
    }

    /// The share of the peak by which it may be off: above the worst measured against real
    /// reruns, which `docs/what-if.md` lists.
    pub fn error(&self) -> f64 {
        match self {
            Lever::Allocator(_) => 0.0,
            Lever::Scope
            | Lever::InPlace
            | Lever::Dataset(_)
            | Lever::Optimizer(_)
            | Lever::Input(_) => 0.05,
            Lever::Fix(_) | Lever::Checkpoint(_) => 0.10,
            Lever::MixedPrecision => 0.15,
        }
    }

    pub(super) fn order(&self) -> u8 {
        match self {
            Lever::Checkpoint(_) => 2,
            Lever::MixedPrecision => 1,
            _ => 0,
        }
    }
}

impl Projector {
    /// The levers worth trying on this run.
    pub fn levers(&self) -> Vec<Lever> {
        let found = findings::find(&self.analysis.digest, None).into_iter();
        let mut fixes: Vec<Lever> = found
            .filter(|one| one.severity == Severity::Problem && one.kind.has_lever())
            .map(|one| Lever::Fix(one.kind))
            .collect();
        fixes.sort_by_key(Lever::describe);
        fixes.dedup();
        let has_shapes = self.analysis.digest.environment.origin == whyoom_trace::Origin::Hooks;
        let with_shapes = [
            Lever::InPlace,
            Lever::Input(0.5),
            Lever::Checkpoint(Vec::new()),
            Lever::MixedPrecision,
        ];
        let always = [
            Lever::Scope,
            Lever::Dataset(0.5),
            Lever::Optimizer(Optimizer::Sgd),
            Lever::Allocator("expandable_segments:True".into()),
        ];
        fixes
            .into_iter()
            .chain(with_shapes.into_iter().filter(|_| has_shapes))
            .chain(always)
            .collect()
    }

    pub(super) fn pull(&self, lever: &Lever, blocks: &mut Vec<Planned>) {
        let profile = |block: &Planned| &self.analysis.profiles[block.site.index()];
        match lever {
            Lever::Fix(Kind::GradInEval) => {
                self.drop_unused_graphs(blocks);
                // The inputs that those graphs saved go with them.
                if self.digest().growths.first().is_some_and(Growth::has_unused_graph) {
                    self.end_with_step(blocks, |block| {
                        profile(block).leaks && block.category == Category::Inputs
                    });
                }
            }
            Lever::Fix(Kind::CarryOver) => self.drop_carried(blocks),
            Lever::Fix(_) => self.end_with_step(blocks, |block| profile(block).leaks),
            Lever::Scope => {
                self.end_with_step(blocks, |block| !profile(block).grows && self.is_forward(block))
            }
            Lever::InPlace => self.run_in_place(blocks),
            Lever::Dataset(factor) => {
                let piled = blocks
                    .iter_mut()
                    .filter(|block| profile(block).leaks && block.died > self.plan.step_end(block));
                piled.for_each(|block| block.bytes *= factor);
            }
            Lever::Input(factor) => self.resize_input(blocks, *factor),
            Lever::Checkpoint(modules) => self.checkpoint(blocks, modules),
            Lever::MixedPrecision => self.autocast(blocks),
            Lever::Optimizer(optimizer) => self.swap_optimizer(blocks, *optimizer),
            Lever::Allocator(_) => {}
        }
    }

    fn dims(&self, block: &Planned) -> &[u64] {
        self.analysis.catalog.tables().shape(block.shape).dims.as_deref().unwrap_or_default()
    }

    fn is_forward(&self, block: &Planned) -> bool {
        block.step.is_some()
            && matches!(
                block.category,
                Category::Inputs | Category::Activations | Category::Temporaries
            )
            && matches!(block.phase, Phase::Forward | Phase::DataLoader)
    }

    fn follows_batch(&self, block: &Planned) -> bool {
        self.laws[block.origin].guess > 0 && block.category != Category::Workspaces
    }

    fn resize_input(&self, blocks: &mut [Planned], factor: f64) {
        let Some(input) = self.analysis.digest.input_dims.first() else { return };
        let fixed = Shapes::of_parameters(&self.analysis, &self.plan).parameter_dims;
        let length = match input[..] {
            [_, channels, length] if fixed.contains(&channels) && !fixed.contains(&length) => {
                Some(length)
            }
            [_, length] | [_, length, _] => Some(length),
            _ => None,
        };
        for block in blocks.iter_mut().filter(|block| self.follows_batch(block)) {
            let dims = self.dims(block);
            let power = match length {
                // Images and their labels: every dimension after the channels is a side.
                None if dims.len() + 1 >= input.len() => input.len().saturating_sub(2),
                None => 0,
                Some(length) => {
                    let is_time = |at: usize, dim: u64| {
                        dim.is_multiple_of(length)
                            && (at == 0 && dim > self.batch || at > 0 && dim == length)
                    };
                    let count =
                        dims.iter().enumerate().filter(|&(at, &dim)| is_time(at, dim)).count();
                    // Only attention has the length twice. Otherwise the second is a width.
                    if dims.len() >= 4 || !fixed.contains(&length) {
                        count.min(2)
                    } else {
                        count.min(1)
                    }
                }
            };
            block.bytes *= factor.powi(power as i32);
        }
    }

    /// State is a number of copies of the parameters. Adam's update also needs one for a moment.
    fn swap_optimizer(&self, blocks: &mut Vec<Planned>, optimizer: Optimizer) {
        let (state, temporary) = match optimizer {
            Optimizer::Sgd => (0, 0),
            Optimizer::Momentum => (1, 0),
            Optimizer::Adam => (2, 1),
        };
        blocks
            .iter_mut()
            .filter(|block| {
                block.phase == Phase::Optimizer || block.category == Category::OptimizerState
            })
            .for_each(|block| block.bytes = 0.0);
        let mut added = Vec::new();
        let steps = blocks.chunk_by(|a, b| a.step == b.step);
        for (nth, step) in steps
            .filter(|step| step.iter().any(|block| block.category == Category::Gradients))
            .enumerate()
        {
            let Some(last) = step.iter().rfind(|block| block.phase == Phase::Backward) else {
                continue;
            };
            // After backward has freed what it used, and before the gradients can be cleared.
            let gradients = || {
                step.iter().filter(|block| {
                    block.category == Category::Gradients && self.laws[block.origin].guess == 0
                })
            };
            let next = step
                .iter()
                .find(|block| block.born > last.born)
                .map_or(self.plan.step_end(last), |block| block.born);
            let born = gradients()
                .map(|block| block.died)
                .filter(|&died| died > last.born + 8 * TICK)
                .min()
                .unwrap_or(NEVER)
                .min(next)
                .min(NEVER - TICK)
                - 2;
            for gradient in gradients().filter(|block| block.died > born) {
                let made = Planned { born, phase: Phase::Optimizer, ..*gradient };
                added.extend((0..if nth == 0 { state } else { 0 }).map(|_| Planned {
                    died: NEVER,
                    category: Category::OptimizerState,
                    ..made
                }));
                added.extend((0..temporary).map(|_| Planned {
                    died: born + 1,
                    category: Category::Temporaries,
                    ..made
                }));
            }
        }
        blocks.extend(added);
    }
}
