//! Reads from each block's shape how it grows with the batch size.
//!
//! At batch size 8, `[8, 197, 768]` is linear and a weight's `[768, 768]` is constant. `[64, 300]`
//! may be either, so its scaling has a least and a most, which become the ends of the range.

use rustc_hash::FxHashSet;
use whyoom_model::digest::{Digest, Role};
use whyoom_trace::{Capability, Phase};

use crate::{
    sample_loops,
    scaling::Scaling,
    traits::Trait,
    workload::{Block, Draft, NEVER},
};

const MIB: u64 = 1 << 20;
/// What cuBLAS and cuBLASLt take, by version and GPU, whatever the batch.
const BLAS_WORKSPACES: [u64; 5] = [MIB, 4 * MIB, 8 * MIB + (128 << 10), 32 * MIB, 128 * MIB];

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
    fn of_parameters(digest: &Digest, draft: &Draft) -> Self {
        let blocks = draft.blocks.iter().filter(|block| block.role == Role::Parameters);
        let named = draft.model.shapes.iter().map(Vec::as_slice);
        let shapes = blocks.clone().filter_map(|block| block.dims.as_deref()).chain(named);
        let parameters: FxHashSet<Vec<u64>> = shapes.map(canonical).collect();
        Shapes {
            parameter_dims: parameters.iter().flatten().copied().collect(),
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

    fn shaped(&self, block: &Block, dims: &[u64], batch: u64, outlives_backward: bool) -> Scaling {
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
        let power = if exact == 3 { 3 } else { 2 };
        match () {
            () if !dims.iter().any(|dim| dim % batch == 0)
                || (batch == 1 && dims.len() <= 1 && is_parameters) =>
            {
                Scaling::CONSTANT
            }
            () if is_parameters
                && block.origin.phase == Phase::Backward
                && (outlives_backward || !is_activations) =>
            {
                Scaling::CONSTANT
            }
            () if is_parameters
                && block.origin.phase != Phase::Backward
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
                Scaling::between(1, power, power)
            }
            () if square.is_some() => Scaling::between(u8::from(!is_parameters), 1, power),
            () if is_parameters && block.origin.phase == Phase::Backward => {
                Scaling::between(0, 1, 1)
            }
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

    /// cuDNN sums a filter's gradient in a workspace of its size, which is allocated right after it.
    fn sums_filter_gradient(&self, block: &Block, previous: &Block) -> bool {
        let is_filter = |dims: &[u64]| self.parameters.contains(&canonical(dims));
        block.role == Role::Workspaces
            && block.origin.phase == Phase::Backward
            && block.bytes == previous.bytes
            && previous.dims.as_deref().is_some_and(is_filter)
    }

    /// For scratch memory, and for imports, which have no shapes at all.
    fn shapeless(
        &self,
        block: &Block,
        batch: u64,
        is_workspace: bool,
        outlives_backward: bool,
    ) -> Scaling {
        let bytes = block.bytes as u64;
        let is_parameters = self.parameter_bytes.contains(&bytes);
        let is_activations = self.activation_bytes.contains(&bytes);
        let convolves = block.is(Trait::Convolves);
        match () {
            () if block.died == NEVER && block.origin.step == Some(0) && is_workspace => {
                Scaling::CONSTANT
            }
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

/// Sets the scaling of each block, from one trace.
pub fn set_scalings(draft: &mut Draft, digest: &Digest) {
    let mut shapes = Shapes::of_parameters(digest, draft);
    let has_shapes = digest.environment.has(Capability::Shapes);
    // When each block's backward call ends: at the next allocation that is not backward's.
    let mut backward_ends = vec![NEVER; draft.blocks.len()];
    let mut next = NEVER;
    for (end, block) in backward_ends.iter_mut().zip(&draft.blocks).rev() {
        next = if block.origin.phase == Phase::Backward { next } else { block.born };
        *end = next;
    }
    for (id, backward_end) in backward_ends.into_iter().enumerate() {
        let block = &draft.blocks[id];
        let (phase, batch) = (block.origin.phase, draft.step(&block.origin).batch);
        let is_workspace = block.role == Role::Workspaces;
        let dims = block.dims.as_deref().filter(|_| !is_workspace);
        let outlives_backward = phase == Phase::Backward && block.died >= backward_end;
        let is_state = block.role.is_state() && !is_workspace;
        let is_set_up =
            block.role == Role::SetUp || (block.origin.step.is_none() && !draft.steps.is_empty());
        let scaling = match dims {
            _ if is_state || phase == Phase::Optimizer => Scaling::CONSTANT,
            _ if id > 0 && shapes.sums_filter_gradient(block, &draft.blocks[id - 1]) => {
                Scaling::CONSTANT
            }
            // It was there before the recording began, and may be anything.
            _ if block.role == Role::Unknown && phase == Phase::Earlier => {
                Scaling::between(0, 0, 1)
            }
            // One batch may be made once and used in every step. A dataset is not the batch's size.
            Some([first, _, ..])
                if is_set_up
                    && *first == batch
                    && block.died > draft.step_end(block)
                    && !shapes.parameter_dims.contains(first) =>
            {
                Scaling::LINEAR
            }
            _ if is_set_up => Scaling::CONSTANT,
            Some(dims) => shapes.shaped(block, dims, batch, outlives_backward),
            None => shapes.shapeless(block, batch, is_workspace, outlives_backward),
        };
        if scaling.best > 0 && phase != Phase::Backward && (dims.is_some() || !has_shapes) {
            shapes.saw_activation(block.bytes as u64, dims, batch);
        }
        draft.blocks[id].scaling = scaling;
    }
    sample_loops::widen(draft, |block| shapes.parameters.contains(&canonical(block.dims())));
}

/// Holds at their recorded size the blocks that grow with some batch, but not with the one asked about.
pub fn pin_other_batches(draft: &mut Draft) {
    for id in 0..draft.blocks.len() {
        let block = &draft.blocks[id];
        // A DataLoader takes more steps over smaller batches, so a leak has the dataset's size.
        let has_datasets_size = draft.is_leaked(block) && draft.model.has_loader;
        let keeps_batch = draft.step(&block.origin).keeps_batch;
        let block = &mut draft.blocks[id];
        if block.scaling.most > 0 && (has_datasets_size || keeps_batch) {
            block.origin.traits.insert(Trait::HasOwnBatch);
            block.scaling = match has_datasets_size {
                true => Scaling::CONSTANT,
                false => Scaling { least: 0, best: 0, ..block.scaling },
            };
        }
    }
}
