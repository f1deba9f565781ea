//! The batch size that a program states, in its DataLoaders and its settings.

use std::collections::{BTreeMap, BTreeSet};

use whyoom_semantics::{Activity, Framework};
use whyoom_trace::{BatchOf, BatchSetting};

use crate::{facts, stages::Stages};

/// A larger number in a trace is no batch size.
pub const LARGEST_BATCH: u64 = u32::MAX as u64;
/// A name with more values than this is a counter. A setting has one for training and validation each.
const MOST_VALUES: usize = 2;
/// Only this many settings are tried, which bounds the work on any trace.
const MOST_CANDIDATES: usize = 64;

fn settings(stages: &Stages) -> Vec<&BatchSetting> {
    let mut values: BTreeMap<u32, BTreeSet<u64>> = BTreeMap::new();
    for setting in facts!(stages.catalog, BatchSetting) {
        values.entry(setting.name).or_default().insert(setting.size);
    }
    let is_constant = |it: &&BatchSetting| {
        let values = &values[&it.name];
        values.len() <= MOST_VALUES && values.iter().all(|size| (1..=LARGEST_BATCH).contains(size))
    };
    facts!(stages.catalog, BatchSetting).filter(is_constant).take(MOST_CANDIDATES).collect()
}

fn loader_sizes(stages: &Stages) -> impl Iterator<Item = u64> {
    let sizes = facts!(stages.catalog, BatchSize).copied();
    sizes.filter(|size| (1..=LARGEST_BATCH).contains(size)).take(MOST_CANDIDATES)
}

/// Every number that the program has as a batch size of some kind.
pub fn stated_sizes(stages: &Stages) -> impl Iterator<Item = u64> {
    loader_sizes(stages).chain(settings(stages).into_iter().map(|it| it.size))
}

/// How many images a pipeline makes in one call, in a run that does not train.
pub fn images(stages: &Stages) -> Option<u64> {
    let all = facts!(stages.catalog, BatchSetting).filter(|it| it.of == BatchOf::Images);
    let sizes = all.map(|it| it.size).filter(|size| (1..=LARGEST_BATCH).contains(size));
    sizes.max().filter(|_| stages.steps.training == 0)
}

/// Whether it is the first dimension, or the second of a sequence, which may be time-major.
pub fn has_in_front(dims: &[u64], size: u64) -> bool {
    dims[0] == size || (dims.len() <= 3 && dims.get(1) == Some(&size))
}

/// The stated size that the model's inputs bear out. A program may state several, and may give its
/// model several rows for each sample: DPO's batch of 8 pairs is an input of 16 rows.
pub fn stated_size(stages: &Stages, inputs: &[&[u64]]) -> Option<u64> {
    let (settings, loaders) = (settings(stages), Vec::from_iter(loader_sizes(stages)));
    let of = |kind: BatchOf| settings.iter().filter(move |it| it.of == kind).map(|it| it.size);
    let trains = stages.steps.training > 0;
    if let Some(images) = images(stages) {
        return Some(images);
    }
    if inputs.is_empty() {
        return loaders.first().copied();
    }
    let is_first = |size: &u64| inputs.iter().any(|dims| dims[0] == *size);
    let is_in_front = |size: &u64| inputs.iter().any(|dims| has_in_front(dims, *size));
    let divides = |size: &u64| inputs.iter().any(|dims| dims[0].is_multiple_of(*size));
    // Under `DataParallel`, the Trainer's loader has the setting times the number of GPUs.
    let gpus = stages.lifetimes.devices.iter().filter(|it| !it.device.is_host()).count() as u64;
    let replicas =
        if stages.sites.frameworks().contains(Framework::DataParallel) { gpus } else { 1 };
    let training = || of(BatchOf::Training).filter(|_| trains).map(|size| size * replicas.max(1));
    let all = || loaders.iter().copied().chain(of(BatchOf::Any));
    // 1 divides everything, so it counts only where the program states nothing else.
    let is_telling = |size: &u64| *size > 1 || all().all(|other| other == 1);
    let fetched = loaders.iter().copied().filter(|_| stages.sites.any_under(Activity::Fetches));
    let largest_divisor =
        |sizes: Vec<u64>| sizes.into_iter().filter(divides).filter(is_telling).max();
    (training().find(|size| loaders.contains(size) && divides(size)))
        .or_else(|| training().chain(all()).find(is_first))
        .or_else(|| training().chain(all()).find(is_in_front))
        .or_else(|| largest_divisor(fetched.collect()))
        .or_else(|| largest_divisor(training().chain(all()).collect()))
}
