//! Which dimension of the model's input is the batch, and which the length or an image's sides.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;
use whyoom_trace::{Dtype, Origin, Phase, Result, SiteId, records};

use crate::{
    batch_size::{LARGEST_BATCH, has_in_front, images, stated_size},
    evidence::Evidence,
    facts,
    ledger::{self, Change},
    lifetimes::Step,
    stages::Stages,
    steps::StepKind,
};

/// Only this many of a step's allocations are looked at, which bounds the work on any trace.
const MOST_SHAPES: usize = 1 << 16;

records! {
    /// What the dimensions of the model's input mean.
    pub struct Axes {
        pub batch_size: Option<u64>,
        /// The batch is the images that a pipeline makes in one call.
        pub counts_images: bool,
        /// Inferred if nothing states the batch size, and a dimension was taken for it.
        pub evidence: Evidence,
        /// The dimensions of the largest input that was sampled.
        pub input: Vec<u64>,
        /// An index into `input`, as are the `length_axes`. That dimension may be a multiple of the
        /// batch size, as with pairs of answers, beams or guidance.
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

/// An input of one sampled call of a model.
#[derive(Clone, Copy)]
struct Sample<'a> {
    dims: &'a [u64],
    dtype: Dtype,
}

/// The batch size is the one that the program states, in a DataLoader or a setting. Failing that it
/// is a guess: the dimension that a convolution, attention or a recurrent layer treats as its batch,
/// or else the first.
pub fn find(stages: &Stages) -> Result<Axes> {
    let calls = sampled_calls(stages);
    let stated = stated_size(stages, &calls.iter().flatten().map(|it| it.dims).collect::<Vec<_>>());
    // A detector's first input may be a list of boxes, whose length is no multiple of the batch.
    let has_batch = |one: &&Sample| {
        stated.is_none_or(|size| one.dims[0].is_multiple_of(size) || one.dims.get(1) == Some(&size))
    };
    let is_exact = |one: &&Sample| Some(one.dims[0]) == stated && one.dims.len() > 1;
    let main_inputs = calls.iter().filter_map(|inputs| {
        let first = inputs.first().filter(|one| one.dims.len() > 1 && has_batch(one));
        first.or(inputs.iter().find(is_exact)).or(inputs.iter().find(has_batch)).copied()
    });
    let mut samples: Vec<Sample> = main_inputs.collect();
    let counts_images = stated.is_some() && stated == images(stages);
    // A pipeline's first input is its prompt.
    let most_dimensions = samples.iter().map(|one| one.dims.len()).max();
    samples.retain(|one| !counts_images || Some(one.dims.len()) == most_dimensions);
    let batch_size = match stated {
        Some(size) => Some(size),
        None => guessed_size(stages, &samples)?.filter(|size| (1..=LARGEST_BATCH).contains(size)),
    };
    let evidence = match (stated, batch_size) {
        (_, None) => Evidence::Unknown,
        // A profile's importer states the first dimension of a convolution's input.
        (Some(_), _) if stages.catalog.environment.origin != Origin::Profiler => Evidence::Measured,
        _ => Evidence::Inferred,
    };
    let axis_of = |one: &Sample| one.dims.iter().take(2).position(|&dim| Some(dim) == batch_size);
    let exact = samples.iter().find_map(|one| Some((one, axis_of(one)?)));
    let multiple = samples.first().filter(|_| stated.is_some()).map(|one| (one, 0));
    let Some((first_input, batch_axis)) = exact.or(multiple) else {
        return Ok(Axes { batch_size, evidence, counts_images, ..Axes::default() });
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
        counts_images,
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

fn guessed_size(stages: &Stages, samples: &[Sample]) -> Result<Option<u64>> {
    let steps = stages.lifetimes.devices.first().map(|device| &device.steps);
    let usual = steps.and_then(|steps| steps.main_samples().quantile(0.5));
    let shapes = usual.map(|step| forward_shapes(stages, &step)).transpose()?.unwrap_or_default();
    let mut by_operator =
        shapes.iter().filter(|(_, dims)| dims.len() >= 3).filter_map(|&(site, dims)| {
            dims.get(usize::from(stages.sites[site].operator.batch_axis?)).copied()
        });
    let by_operator =
        by_operator.find(|&size| samples.iter().any(|one| has_in_front(one.dims, size)));
    let first = samples.first().map(|one| one.dims[0]);
    Ok(by_operator.or(first).or_else(|| commonest_first_dimension(&shapes)))
}

/// The inputs of the sampled calls in training steps, or if there are none, of all sampled calls.
/// Version 1 has no calls, only tensors that are marked as inputs.
fn sampled_calls(stages: &Stages) -> Vec<Vec<Sample<'_>>> {
    let of_calls = |chosen: &dyn Fn(Option<StepKind>) -> bool| -> Vec<Vec<Sample>> {
        let calls = facts!(stages.catalog, Call)
            .filter(|call| chosen(stages.steps.at(call.position).and_then(|step| step.kind)));
        // A tensor that a model made is not the batch, though a loss module is called with it.
        let is_data = |site: SiteId| !stages.sites[site].context.in_model();
        let data = calls.filter_map(|call| {
            let inputs = call.inputs.iter().filter(|input| !input.dims.is_empty());
            inputs.clone().next().filter(|first| first.site.is_none_or(is_data))?;
            Some(inputs.map(|input| Sample { dims: &input.dims, dtype: input.dtype }).collect())
        });
        data.collect()
    };
    let named = || {
        let inputs = stages.catalog.input_dims().take(1);
        inputs.map(|dims| vec![Sample { dims, dtype: Dtype::UNKNOWN }]).collect()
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
