//! Changes to the program other than its batch size, each as a change to the plan's blocks.

use serde::{Deserialize, Serialize};
use whyoom_trace::{Dtype, Phase};

use super::{
    Projector,
    plan::{NEVER, Planned, TICK},
    scaling::Shapes,
};
use crate::{
    categories::Category,
    digest::moment::outer_module,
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

/// Autocast keeps these in float32.
const FULL_PRECISION: [&str; 10] = [
    "softmax",
    "layer_norm",
    "layernorm",
    "group_norm",
    "groupnorm",
    "loss",
    "entropy",
    "sum",
    "pow",
    "embedding",
];
/// It runs these in half precision, on copies of their inputs and weights.
const HALF_PRECISION: [&str; 5] = ["linear", "conv", "matmul", "mm", "attention"];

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
            Lever::Fix(Kind::GradInEval) => self.drop_unused_graphs(blocks),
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

    fn end_with_step(&self, blocks: &mut [Planned], chosen: impl Fn(&Planned) -> bool) {
        blocks
            .iter_mut()
            .filter(|block| chosen(block))
            .for_each(|block| block.died = block.died.min(self.plan.step_end(block)));
    }

    /// Without a graph, a result lives until the next layer has made its own.
    fn drop_unused_graphs(&self, blocks: &mut [Planned]) {
        let mut next_birth = NEVER;
        for block in blocks.iter_mut().rev().filter(|block| {
            self.analysis.profiles[block.site.index()].unused_graph
                && block.category != Category::Workspaces
        }) {
            block.died =
                block.died.min(next_birth.saturating_add(1)).min(self.plan.step_end(block));
            if self.follows_batch(block) {
                next_birth = block.born;
            }
        }
    }

    /// A checkpoint goes before the first step, and a retained graph during its backward call.
    fn drop_carried(&self, blocks: &mut [Planned]) {
        let loaded = |block: &Planned| {
            block.category == Category::SetUp && self.analysis.catalog.is_loading(block.site)
        };
        self.end_with_step(blocks, loaded);
        let retains = self
            .analysis
            .digest
            .autograd
            .calls
            .iter()
            .any(|call| call.retain_graph && !call.create_graph);
        for step in
            blocks.chunk_by_mut(|a, b| a.step == b.step).filter(|step| step[0].step.is_some())
        {
            let end = self.plan.step_end(&step[0]);
            let last_backward = step
                .iter()
                .rposition(|block| block.phase == Phase::Backward)
                .map_or(0, |at| at + 1);
            let from = step[..last_backward]
                .iter()
                .rposition(|block| block.phase != Phase::Backward)
                .map_or(0, |at| at + 1);
            let gradients: Vec<_> = step[from..last_backward]
                .iter()
                .filter(|block| retains && self.follows_batch(block))
                .map(|block| block.born)
                .collect();
            let carried = |block: &&mut Planned| {
                self.is_forward(block)
                    && block.died >= end
                    && !self.analysis.profiles[block.site.index()].grows
            };
            let mut dead: Vec<&mut Planned> = step.iter_mut().filter(carried).collect();
            let count = dead.len();
            // Backward frees what was saved in the reverse order, at about the pace that it allocates.
            for (index, block) in dead.iter_mut().rev().enumerate() {
                let freed = gradients
                    .get(
                        ((index + 1) * gradients.len() / count)
                            .min(gradients.len().saturating_sub(1)),
                    )
                    .filter(|_| block.category == Category::Activations);
                block.died = freed.map_or(end, |born| born + 1);
            }
        }
    }

    /// The activation's result takes its input's place.
    fn run_in_place(&self, blocks: &mut [Planned]) {
        const LOOK_BACK: usize = 8;
        for index in 0..blocks.len() {
            let result = blocks[index];
            let op = self.analysis.catalog.op(result.site).trim_start_matches("aten::");
            if result.phase != Phase::Forward
                || !["relu", "leaky_relu", "elu", "selu", "celu"].contains(&op)
            {
                continue;
            }
            let mut earlier = blocks[index.saturating_sub(LOOK_BACK)..index].iter_mut().rev();
            if let Some(input) =
                earlier.find(|block| block.bytes == result.bytes && block.died > result.born)
            {
                (input.died, input.category) = (input.died.max(result.died), result.category);
                blocks[index].bytes = 0.0;
            }
        }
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

    /// What a module saves is freed as it goes, and made again when backward reaches it.
    fn checkpoint(&self, blocks: &mut Vec<Planned>, modules: &[String]) {
        let segment = |block: &Planned| {
            let name = self.analysis.catalog.module(block.site);
            let is_inside = |chosen: &&String| format!(".{name}.").contains(&format!(".{chosen}."));
            match modules {
                [] => Some(outer_module(name)).filter(|part| part.contains('.')),
                _ => modules.iter().find(is_inside).map(String::as_str),
            }
        };
        let mut recomputed = Vec::new();
        for call in blocks.chunk_by_mut(|a, b| a.phase == b.phase && segment(a) == segment(b)) {
            let output = call.iter().rposition(|block| {
                self.follows_batch(block) && block.died > call[call.len() - 1].born + 8 * TICK
            });
            let (Some(output), Some(_), Phase::Forward) =
                (output, segment(&call[0]), call[0].phase)
            else {
                continue;
            };
            let end = call[call.len() - 1].born;
            let is_saved = |block: &Planned| {
                block.category == Category::Activations
                    && block.died > end + 8 * TICK
                    && block.died != NEVER
            };
            let Some(needed) =
                call[..output].iter().filter(|block| is_saved(block)).map(|block| block.died).min()
            else {
                continue;
            };
            for index in (0..output).filter(|&index| is_saved(&call[index])).collect::<Vec<_>>() {
                // Its gradients are allocated a few events before the first saved tensor goes.
                recomputed.push(Planned { born: needed - 4 * TICK - 1, ..call[index] });
                call[index].died = call.get(index + 2).map_or(end, |later| later.born) + 1;
            }
        }
        blocks.extend(recomputed);
    }

    fn autocast(&self, blocks: &mut Vec<Planned>) {
        let tables = self.analysis.catalog.tables();
        let is_float32 = |block: &Planned| tables.shape(block.shape).dtype == Dtype::FLOAT32;
        let is_one_of = |names: &[&str], block: &Planned| {
            let op = self.analysis.catalog.op(block.site).to_lowercase();
            names.iter().any(|name| op.contains(name))
        };
        let in_steps = || {
            blocks
                .iter()
                .filter(|block| self.is_forward(block) && block.category == Category::Activations)
        };
        let halves = |block: &&Planned| tables.shape(block.shape).dtype.bytes() == Some(2);
        if in_steps().filter(halves).count() * 4 > in_steps().count() {
            return;
        }
        let weights: f64 = blocks
            .iter()
            .filter(|block| block.category == Category::Parameters && block.died == NEVER)
            .map(|block| block.bytes)
            .sum();
        let mut copies = Vec::new();
        for step in
            blocks.chunk_by_mut(|a, b| a.step == b.step).filter(|step| step[0].step.is_some())
        {
            // Half-precision copies of the weights are saved for backward, like activations.
            let forward = step.iter().find(|block| block.category == Category::Activations);
            let backward = step
                .iter()
                .filter(|block| block.phase == Phase::Backward)
                .map(|block| block.born)
                .collect::<Vec<_>>();
            if let Some((first, &halfway)) = forward.zip(backward.get(backward.len() / 2)) {
                copies.push(Planned {
                    bytes: weights / 2.0,
                    died: halfway + 1,
                    origin: self.constant_origin(),
                    ..*first
                });
            }
            // The last result in each precision, which the next operator may have to convert.
            let mut last: Option<(usize, bool)> = None;
            for index in 0..step.len() {
                let block = step[index];
                if !is_float32(&block)
                    || !self.follows_batch(&block)
                    || block.category == Category::Inputs
                    || self.dims(&block).len() < 2
                {
                    continue;
                }
                let (wants_half, wants_full) =
                    (is_one_of(&HALF_PRECISION, &block), is_one_of(&FULL_PRECISION, &block));
                let is_half = !wants_full
                    && (wants_half
                        || block.phase == Phase::Backward
                        || last.is_some_and(|(_, half)| half));
                if is_half {
                    step[index].bytes /= 2.0;
                }
                if block.phase != Phase::Forward
                    || block.bytes < step[last.map_or(index, |(at, _)| at)].bytes / 16.0
                {
                    continue;
                }
                // A converted input is saved in place of the original.
                if let Some((input, _)) = last.filter(|&(at, half)| {
                    half != is_half && (wants_half || wants_full) && step[at].site != block.site
                }) {
                    let original = step[input];
                    copies.push(Planned {
                        born: block.born - 1,
                        bytes: original.bytes * if is_half { 0.5 } else { 2.0 },
                        ..original
                    });
                    if !self.analysis.catalog.op(original.site).contains("relu")
                        && !self.analysis.catalog.op(original.site).contains("softmax")
                    {
                        step[input].died = original.died.min(block.born + 1);
                    }
                }
                last = Some((index, is_half));
            }
        }
        blocks.extend(copies);
    }

    /// A block whose law is constant, for a lever's own blocks that are.
    fn constant_origin(&self) -> usize {
        self.laws.iter().position(|law| law.most == 0).unwrap_or(0)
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
