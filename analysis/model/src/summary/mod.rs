//! The last stage: the digest, from the earlier stages and the live sets of a few moments.

mod coverage;
mod device;
mod graphs;
mod host;
mod kept;
mod matrices;
mod models;
mod unusual;
mod worst;

use whyoom_semantics::Activity;
use whyoom_trace::{Environment, Fact, Omission, Result};

use crate::{axes, digest::Digest, facts, stages::Stages};

const MOST_MARKS: usize = 200;
const MOST_REMARKS: usize = 400;
const MOST_EDITS: usize = 32;
const MOST_INPUTS: usize = 3;

pub fn digest(stages: &Stages) -> Result<Digest> {
    let Stages { catalog, steps, lifetimes, .. } = stages;
    let (tally, axes) = (&lifetimes.autograd.tally, axes::find(stages)?);
    let mut input_dims: Vec<Vec<u64>> = match axes.input.is_empty() {
        true => catalog.input_dims().take(MOST_INPUTS).cloned().collect(),
        false => vec![axes.input.clone()],
    };
    input_dims.dedup();
    let decoding = if steps.training == 0 { &lifetimes.sites.decoding[..] } else { &[] };
    let mut omissions: Vec<Omission> = facts!(catalog, Omitted).copied().take(8).collect();
    omissions.extend(catalog.trace.has_gaps().then_some(Omission::Events));
    Ok(Digest {
        environment: Environment { private: Vec::new(), ..catalog.environment.clone() },
        ending: catalog.end.clone().filter(|_| catalog.trace.intact),
        events: lifetimes.devices.iter().map(|device| device.events).sum(),
        end: catalog.trace.end(),
        ticks: lifetimes.ticks.clone(),
        rank: catalog.trace.rank(),
        membership: catalog.trace.membership().cloned(),
        omissions,
        remarks: facts!(catalog, Remark).take(MOST_REMARKS).cloned().collect(),
        sandbox: facts!(catalog, Sandbox).next_back().cloned(),
        safe_edits: facts!(catalog, SafeEdit).take(MOST_EDITS).cloned().collect(),
        axes,
        input_dims,
        optimizers: facts!(catalog, Optimizer).take(4).cloned().collect(),
        marks: facts!(catalog, Mark).take(MOST_MARKS).cloned().collect(),
        peak_resident: (catalog.trace.facts.iter())
            .filter_map(|fact| match fact {
                Fact::Resident { bytes, .. } => Some(*bytes),
                Fact::Host(reading) => Some(reading.resident),
                _ => None,
            })
            .max(),
        unseen_weights: facts!(catalog, UnseenWeights).copied().max().unwrap_or(0),
        host: host::digest(stages),
        is_moment: catalog.is_moment(),
        frameworks: stages.sites.frameworks(),
        steps: steps.count,
        steps_evidence: steps.evidence,
        training_steps: steps.training,
        prefill_steps: decoding.iter().filter(|&&(first, _)| first > 0).count() as u64,
        decode_steps: decoding.iter().map(|(first, last)| last.saturating_sub(*first) + 1).sum(),
        epochs: steps.epochs,
        steps_per_epoch: (steps.epochs > 1)
            .then(|| steps.last_epoch_start as f64 / (steps.epochs - 1) as f64),
        later_set_ups: steps.later_set_ups,
        optimizer_steps: tally.optimizer_steps,
        has_hidden_kernels: stages.sites.any_under(Activity::RunsHiddenKernels),
        searches: facts!(catalog, Search).count() as u64,
        unfinished_searches: facts!(catalog, Search).filter(|search| !search.finished).count()
            as u64,
        collection_count: tally.collection_count,
        collections: tally.collections.clone(),
        autograd: graphs::autograd(stages),
        devices: lifetimes
            .devices
            .iter()
            .map(|life| device::digest(stages, life, decoding))
            .collect::<Result<_>>()?,
        excerpts: None,
    })
}
