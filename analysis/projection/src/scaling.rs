//! How each allocation grows with the batch size: not at all, in proportion, or as its square.

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_model::{
    digest::{Digest, Role},
    run::Run,
};
use whyoom_trace::{Capability, Phase};

use crate::{
    batch::StepBatches,
    maker::Trait,
    plan::{NEVER, Plan, Planned},
};

const MIB: u64 = 1 << 20;
/// What cuBLAS and cuBLASLt take, by version and GPU, whatever the batch.
const BLAS_WORKSPACES: [u64; 5] = [MIB, 4 * MIB, 8 * MIB + (128 << 10), 32 * MIB, 128 * MIB];
/// A reduction's scratch stops growing at about 1 MiB for each multiprocessor of a large GPU.
pub const MOST_REDUCTION_SCRATCH: f64 = 132.0 * MIB as f64;

/// Powers of the batch size: the best guess, and the least and the most that the trace allows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scaling {
    pub guess: u8,
    pub least: u8,
    pub most: u8,
    pub is_scratch: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Estimate {
    Low,
    Best,
    /// The best scalings, and all that an unfinished step may have gone on to need.
    Unfinished,
    High,
}

impl Scaling {
    pub const CONSTANT: Scaling = Scaling::sure(0);
    const LINEAR: Scaling = Scaling::sure(1);

    pub const fn sure(power: u8) -> Scaling {
        Scaling::between(power, power, power)
    }

    const fn between(least: u8, guess: u8, most: u8) -> Scaling {
        Scaling { guess, least, most, is_scratch: false }
    }

    pub fn power(&self, ratio: f64, estimate: Estimate) -> u8 {
        match (estimate, ratio >= 1.0) {
            (Estimate::Best | Estimate::Unfinished, _) => self.guess,
            (Estimate::High, true) | (Estimate::Low, false) => self.most,
            _ => self.least,
        }
    }

    pub fn apply(&self, bytes: f64, ratio: f64, estimate: Estimate) -> f64 {
        let scaled = bytes * [1.0, ratio, ratio * ratio][usize::from(self.power(ratio, estimate))];
        if self.is_scratch { scaled.min(bytes.max(MOST_REDUCTION_SCRATCH)) } else { scaled }
    }
}

/// Dimensions without their order and their ones, so that a transposed weight matches its own.
fn canonical(dims: &[u64]) -> Vec<u64> {
    let mut dims: Vec<u64> = dims.iter().copied().filter(|&dim| dim != 1).collect();
    dims.sort_unstable();
    dims
}

/// What the rules know of the model, and have seen of the step so far.
#[derive(Default)]
struct Shapes {
    parameters: FxHashSet<Vec<u64>>,
    parameter_dims: FxHashSet<u64>,
    parameter_bytes: FxHashSet<u64>,
    activations: FxHashSet<Vec<u64>>,
    activation_bytes: FxHashSet<u64>,
    /// The batch dimension times those after it, as in a flattened `[batch * time, channels]`.
    flattened: FxHashSet<u64>,
    /// Then `[B, B, channels]` is a batch of sequences, and not of pairs.
    has_square_input: bool,
    /// The input's own dimensions after the first.
    input_dims: FxHashSet<u64>,
}

impl Shapes {
    fn of_parameters(digest: &Digest, plan: &Plan) -> Self {
        let blocks = plan.blocks.iter().filter(|block| block.role == Role::Parameters);
        let parameters: FxHashSet<Vec<u64>> = plan.parameter_shapes().map(canonical).collect();
        Shapes {
            parameter_dims: plan.widths(),
            parameter_bytes: blocks.map(|block| block.bytes as u64).collect(),
            has_square_input: digest
                .input_dims
                .iter()
                .any(|dims| matches!(dims[..], [a, b, ..] if a == b)),
            input_dims: digest
                .input_dims
                .iter()
                .flat_map(|dims| dims.iter().skip(1))
                .copied()
                .collect(),
            parameters,
            ..Shapes::default()
        }
    }

    fn shaped(
        &self,
        block: &Planned,
        dims: &[u64],
        batch: u64,
        outlives_backward: bool,
    ) -> Scaling {
        let shape = canonical(dims);
        let (is_parameters, is_activations) =
            (self.parameters.contains(&shape), self.activations.contains(&shape));
        let exact = dims.iter().filter(|&&dim| dim == batch).count();
        let is_cast = block.is(Trait::Casts) && block.role != Role::Inputs;
        let square = match dims {
            [a, b] | [a, b, _] if a == b && batch > 1 && (*a == batch || *a == 2 * batch) => {
                Some(*a)
            }
            _ => None,
        };
        match () {
            () if !dims.iter().any(|dim| dim % batch == 0)
                || (batch == 1 && dims.len() <= 1 && is_parameters) =>
            {
                Scaling::CONSTANT
            }
            () if is_parameters
                && block.phase == Phase::Backward
                && (outlives_backward || !is_activations) =>
            {
                Scaling::CONSTANT
            }
            () if is_parameters
                && block.phase != Phase::Backward
                && (is_cast
                    || (dims[0] != batch && !self.flattened.contains(&dims[0]))
                    || (batch == 1 && !is_activations && dims[0] != 1)) =>
            {
                Scaling::CONSTANT
            }
            () if square.is_some_and(|side| {
                !self.parameter_dims.contains(&side) && (dims.len() == 2 || !self.has_square_input)
            }) =>
            {
                Scaling::between(1, 2, 2)
            }
            () if square.is_some() => Scaling::between(u8::from(!is_parameters), 1, 2),
            () if is_parameters && block.phase == Phase::Backward => Scaling::between(0, 1, 1),
            () if self.may_be_pairs(dims, batch) => Scaling::between(1, 1, 2),
            () if exact > 0 || dims.iter().any(|dim| self.flattened.contains(dim)) => {
                Scaling::LINEAR
            }
            () => Scaling::between(0, 1, 1),
        }
    }

    /// Whether the batch may be in it twice, as in `[2B, 2B - 2]` or `[B * B, k]`: a contrastive
    /// loss's pairs, less some. A width or the input's own size would explain such a dimension.
    fn may_be_pairs(&self, dims: &[u64], batch: u64) -> bool {
        const MOST_LEFT_OUT: u64 = 2;
        let unexplained = || {
            dims.iter()
                .filter(|dim| !self.parameter_dims.contains(dim) && !self.input_dims.contains(dim))
        };
        let is_near = |dim: u64| {
            dim + MOST_LEFT_OUT >= batch
                && (0..=MOST_LEFT_OUT).any(|more| (dim + more).is_multiple_of(batch))
        };
        let is_product = |&dim: &u64| {
            dim.is_multiple_of(batch)
                && is_near(dim / batch)
                && !self.input_dims.contains(&(dim / batch))
        };
        let is_twice = unexplained().filter(|&&dim| is_near(dim)).count() > 1
            || dims.first().is_some_and(|first| {
                unexplained()
                    .any(|dim| dim == first && !self.flattened.contains(dim) && is_product(dim))
            });
        batch > 2 * MOST_LEFT_OUT && dims.len() <= 3 && is_twice
    }

    /// For scratch memory, and for imports, which have no shapes at all.
    fn shapeless(
        &self,
        block: &Planned,
        batch: u64,
        is_workspace: bool,
        outlives_backward: bool,
    ) -> Scaling {
        let bytes = block.bytes as u64;
        let is_parameters = self.parameter_bytes.contains(&bytes);
        let is_activations = self.activation_bytes.contains(&bytes);
        let convolves = block.is(Trait::Convolves);
        match () {
            () if block.died == NEVER && block.step == Some(0) && is_workspace => Scaling::CONSTANT,
            () if is_workspace && !convolves && BLAS_WORKSPACES.contains(&bytes) => {
                Scaling::CONSTANT
            }
            () if is_workspace => Scaling { is_scratch: !convolves, ..Scaling::between(0, 1, 1) },
            () if !bytes.is_multiple_of(batch)
                || (is_parameters && (outlives_backward || !is_activations)) =>
            {
                Scaling::CONSTANT
            }
            () if is_activations && !is_parameters => Scaling::LINEAR,
            () => Scaling::between(0, 1, 1),
        }
    }

    fn saw_activation(&mut self, bytes: u64, dims: Option<&[u64]>, batch: u64) {
        self.activation_bytes.insert(bytes);
        let Some(dims) = dims else { return };
        self.activations.insert(canonical(dims));
        if dims.first() == Some(&batch) {
            self.flattened.extend((1..=dims.len().min(3)).map(|count| {
                dims[..count].iter().fold(1, |all: u64, &dim| all.saturating_mul(dim))
            }));
        }
    }
}

/// The scaling of each of the plan's blocks, from one trace.
pub fn of_blocks(digest: &Digest, plan: &Plan, batches: &StepBatches) -> Vec<Scaling> {
    let mut shapes = Shapes::of_parameters(digest, plan);
    let has_shapes = digest.environment.has(Capability::Shapes);
    // When each block's backward call ends: at the next allocation that is not backward's.
    let mut backward_ends = vec![NEVER; plan.blocks.len()];
    let mut next = NEVER;
    for (end, block) in backward_ends.iter_mut().zip(&plan.blocks).rev() {
        next = if block.phase == Phase::Backward { next } else { block.born };
        *end = next;
    }
    let scalings = plan.blocks.iter().zip(backward_ends).map(|(block, backward_end)| {
        let is_workspace = block.role == Role::Workspaces;
        let (dims, batch) =
            (plan.shape(block).dims.as_deref().filter(|_| !is_workspace), batches.of(block));
        let outlives_backward = block.phase == Phase::Backward && block.died >= backward_end;
        let is_state = block.role.is_state() && !is_workspace;
        let is_set_up =
            block.role == Role::SetUp || (block.step.is_none() && !plan.step_starts.is_empty());
        let scaling = match dims {
            _ if is_state || block.phase == Phase::Optimizer => Scaling::CONSTANT,
            // It was there before the recording began, and may be anything.
            _ if block.role == Role::Unknown && block.phase == Phase::Earlier => {
                Scaling::between(0, 0, 1)
            }
            // One batch may be made once and used in every step. A dataset is not the batch's size.
            Some([first, _, ..])
                if is_set_up
                    && *first == batch
                    && block.died > plan.step_end(block)
                    && !shapes.parameter_dims.contains(first) =>
            {
                Scaling::LINEAR
            }
            _ if is_set_up => Scaling::CONSTANT,
            Some(dims) => shapes.shaped(block, dims, batch, outlives_backward),
            None => shapes.shapeless(block, batch, is_workspace, outlives_backward),
        };
        if scaling.guess > 0 && block.phase != Phase::Backward && (dims.is_some() || !has_shapes) {
            shapes.saw_activation(block.bytes as u64, dims, batch);
        }
        // A DataLoader takes more steps over smaller batches, so a leak has the dataset's size.
        let leaks = block.is(Trait::Leaks) && block.died > plan.step_end(block);
        match scaling.guess {
            1 if leaks && plan.model.has_loader => Scaling::CONSTANT,
            _ if batches.is_set_apart(block) => Scaling { least: 0, guess: 0, ..scaling },
            _ => scaling,
        }
    });
    scalings.collect()
}

/// The nth block that a call site makes in a step, with that site's count of them. It is the same
/// in two runs of one program.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Call {
    site: u64,
    dimensions: Option<usize>,
    nth: u32,
    of: u32,
}

/// The call of each block in a step.
pub fn calls(run: &Run, plan: &Plan) -> Vec<Option<Call>> {
    use std::hash::BuildHasher;
    let (catalog, tables) = (&run.stages.catalog, run.stages.catalog.tables());
    let mut site_keys = FxHashMap::default();
    let mut counts: FxHashMap<(usize, u64, Option<usize>), u32> = FxHashMap::default();
    let numbered: Vec<_> = (plan.blocks.iter())
        .map(|block| {
            let site = *site_keys.entry(block.site).or_insert_with(|| {
                let lines: Vec<_> = tables
                    .ancestry(tables.site(block.site).stack)
                    .map(|at| (catalog.function(at), tables.frame(at).line))
                    .collect();
                rustc_hash::FxBuildHasher.hash_one((lines, catalog.op(block.site), block.phase))
            });
            let key = (block.step?, site, plan.shape(block).dims.as_ref().map(Vec::len));
            let count = counts.entry(key).or_default();
            *count += 1;
            Some((key, *count))
        })
        .collect();
    numbered
        .into_iter()
        .map(|one| {
            one.map(|(key, nth)| Call { site: key.1, dimensions: key.2, nth, of: counts[&key] })
        })
        .collect()
}

/// The power that two sizes of one call show, if it is a whole one.
pub fn measured(bytes: f64, other_bytes: f64, batch_ratio: f64) -> Option<u8> {
    let power = (bytes / other_bytes).ln() / batch_ratio.ln();
    ((power - power.round()).abs() < 0.01 && (0.0..=2.0).contains(&power.round()))
        .then(|| power.round() as u8)
}
