//! Which dimension of the model's input is the batch, and which the length or an image's sides.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;
use whyoom_trace::{Dtype, Phase, Result, SiteId, records};

use crate::{
    evidence::Evidence,
    facts,
    ledger::{self, Change},
    lifetimes::Step,
    stages::Stages,
    steps::StepKind,
};

/// A larger number in a trace is no batch size.
const LARGEST_BATCH: u64 = u32::MAX as u64;
/// Only this many of a step's allocations are looked at, which bounds the work on any trace.
const MOST_SHAPES: usize = 1 << 16;

records! {
    /// What the dimensions of the model's input mean.
    pub struct Axes {
        pub batch_size: Option<u64>,
        /// Inferred if nothing states the batch size, and the first dimension was taken for it.
        pub evidence: Evidence,
        /// The dimensions of the largest input that was sampled.
        pub input: Vec<u64>,
        /// An index into `input`, as are the `length_axes`.
        pub batch_axis: Option<usize>,
        /// One axis for a sequence, and two or three for an image or a volume.
        pub length_axes: Vec<usize>,
        /// The sampled inputs differ in some dimension other than the batch.
        pub length_varies: bool,
    }
}

impl Axes {
    /// The sequence's length, or the image's sides.
    pub fn lengths(&self) -> Vec<u64> {
        self.length_axes.iter().filter_map(|&axis| self.input.get(axis).copied()).collect()
    }
}

/// The first input of one sampled call of a model.
struct Sample<'a> {
    dims: &'a [u64],
    dtype: Dtype,
}

/// The batch is the dimension that has a DataLoader's size, or else the one that a convolution,
/// attention or a recurrent layer treats as its batch, or else the first.
pub fn find(stages: &Stages) -> Result<Axes> {
    let samples = samples(stages);
    let steps = stages.lifetimes.devices.first().map(|device| &device.steps);
    let usual = steps.and_then(|steps| steps.main_samples().quantile(0.5));
    let shapes = usual.map(|step| forward_shapes(stages, &step)).transpose()?.unwrap_or_default();
    let is_in_input =
        |size: &u64| samples.is_empty() || samples.iter().any(|one| one.dims.contains(size));
    let by_operator = shapes.iter().filter(|(_, dims)| dims.len() >= 3 && !samples.is_empty());
    let by_operator = by_operator.filter_map(|&(site, dims)| {
        dims.get(usize::from(stages.sites[site].operator.batch_axis?)).copied()
    });
    // The batch is the first dimension of an input, or the second in a time-major layout.
    let is_in_front =
        |size: &u64| samples.iter().any(|one| one.dims.iter().take(2).any(|dim| dim == size));
    let stated = facts!(stages.catalog, BatchSize)
        .copied()
        .find(is_in_input)
        .or(by_operator.into_iter().find(is_in_front));
    let first =
        || samples.first().map(|one| one.dims[0]).or_else(|| commonest_first_dimension(&shapes));
    let batch_size = stated.or_else(first).filter(|size| (1..=LARGEST_BATCH).contains(size));
    let evidence = match (stated, batch_size) {
        (_, None) => Evidence::Unknown,
        (None, _) => Evidence::Inferred,
        _ => Evidence::Measured,
    };
    let axis_of = |one: &Sample| one.dims.iter().position(|&dim| Some(dim) == batch_size);
    let Some((first_input, batch_axis)) = samples.iter().find_map(|one| Some((one, axis_of(one)?)))
    else {
        return Ok(Axes { batch_size, evidence, ..Axes::default() });
    };
    let alike: Vec<&Sample> = samples
        .iter()
        .filter(|one| {
            one.dims.len() == first_input.dims.len()
                && one.dtype == first_input.dtype
                && one.dims[batch_axis] == first_input.dims[batch_axis]
                // An image with other channels is another model's input, as a GAN's noise is.
                && (one.dims.len() <= 3 || one.dims[1] == first_input.dims[1])
        })
        .collect();
    let varies = |&axis: &usize| alike.iter().any(|one| one.dims[axis] != first_input.dims[axis]);
    let varying: Vec<usize> = (0..first_input.dims.len()).filter(varies).collect();
    let largest = alike
        .iter()
        .max_by_key(|one| one.dims.iter().fold(1u64, |all, &dim| all.saturating_mul(dim)));
    Ok(Axes {
        batch_size,
        evidence,
        input: largest.map_or(first_input.dims, |one| one.dims).to_vec(),
        batch_axis: Some(batch_axis),
        length_varies: !varying.is_empty(),
        length_axes: if varying.is_empty() || first_input.dims.len() > 3 {
            usual_length_axes(stages, first_input, batch_axis)
        } else {
            varying
        },
    })
}

/// The sampled calls in training steps, or if there are none, all sampled calls. Version 1 has no
/// calls, only tensors that are marked as inputs.
fn samples(stages: &Stages) -> Vec<Sample<'_>> {
    let of_calls = |chosen: &dyn Fn(Option<StepKind>) -> bool| -> Vec<Sample> {
        let calls = facts!(stages.catalog, Call)
            .filter(|call| chosen(stages.steps.at(call.position).and_then(|step| step.kind)));
        let inputs =
            calls.filter_map(|call| call.inputs.iter().find(|input| !input.dims.is_empty()));
        // A tensor that a model made is not the batch, though a loss module is called with it.
        let is_data = |site: SiteId| !stages.sites[site].context.in_model();
        inputs
            .filter(|input| input.site.is_none_or(is_data))
            .map(|input| Sample { dims: &input.dims, dtype: input.dtype })
            .collect()
    };
    let named = || {
        stages
            .catalog
            .input_dims()
            .map(|dims| Sample { dims, dtype: Dtype::UNKNOWN })
            .take(1)
            .collect()
    };
    let all = [of_calls(&|kind| kind == Some(StepKind::Training)), of_calls(&|_| true)];
    all.into_iter().find(|samples| !samples.is_empty()).unwrap_or_else(named)
}

/// The length axes by convention, for when the samples do not show which axes vary.
///
/// A dimension that some parameter also has is taken for channels or features. So a floating `[B,
/// 784]` has no length if a weight is 784 wide, while token ids `[B, T]` have one, and `[B, C, H,
/// W]` has two.
fn usual_length_axes(stages: &Stages, input: &Sample, batch_axis: usize) -> Vec<usize> {
    let widths: FxHashSet<u64> =
        stages.catalog.parameters().flat_map(|tensor| tensor.dims.iter().copied()).collect();
    let others: Vec<usize> = (0..input.dims.len()).filter(|&axis| axis != batch_axis).collect();
    let is_width = |axis: usize| widths.contains(&input.dims[axis]);
    let may_be_floating = input.dtype.is_floating() || input.dtype == Dtype::UNKNOWN;
    match others[..] {
        [features] if may_be_floating && is_width(features) => Vec::new(),
        [channels, length] if is_width(channels) && !is_width(length) => vec![length],
        [length] | [length, _] => vec![length],
        _ => others.into_iter().skip(1).collect(),
    }
}

/// The sites and dimensions of what a step's forward pass allocates, in order.
fn forward_shapes<'a>(stages: &'a Stages, step: &Step) -> Result<Vec<(SiteId, &'a [u64])>> {
    let mut shapes = Vec::new();
    ledger::replay(&stages.catalog.trace, step.start..step.end, |_, change, _| {
        if let Change::Alloc { block, .. } = change
            && matches!(stages.sites[block.site].phase, Phase::Forward | Phase::DataLoader)
            && let Some(dims @ [_, _, ..]) =
                stages.catalog.tables().shape(block.shape).dims.as_deref()
            && shapes.len() < MOST_SHAPES
        {
            shapes.push((block.site, dims));
        }
    })?;
    Ok(shapes)
}

fn commonest_first_dimension(shapes: &[(SiteId, &[u64])]) -> Option<u64> {
    let mut votes: BTreeMap<u64, u64> = BTreeMap::new();
    shapes.iter().for_each(|(_, dims)| *votes.entry(dims[0]).or_default() += 1);
    votes.into_iter().max_by_key(|&(_, count)| count).map(|(size, _)| size)
}

/// The commonest first dimension of the tensors that a step makes.
pub fn leading_dimension(stages: &Stages, step: &Step) -> Result<Option<u64>> {
    Ok(commonest_first_dimension(&forward_shapes(stages, step)?))
}
