//! What is known of the model from its parameters' names and shapes.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use whyoom_model::{catalog::up_to_index, facts, run::Run};
use whyoom_trace::{BlockId, SiteId};

/// Released posts hold this, so a change needs a new version in `stored.rs`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// Each different shape of a parameter.
    pub shapes: Vec<Vec<u64>>,
    /// Counts of elements that only version 1 has.
    unused: [u64; 3],
    /// How many modules have parameters, and how many of them were called, outside the last layer.
    pub modules: u64,
    pub modules_reached: u64,
    pub has_loader: bool,
    pub has_pools: bool,
}

fn root(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

/// The blocks of the named parameters that belong to no model among those that allocated.
pub fn uncalled_weights(run: &Run, sites: impl Iterator<Item = SiteId>) -> BTreeSet<BlockId> {
    let catalog = &run.stages.catalog;
    let called: BTreeSet<&str> = sites.map(|site| root(catalog.module(site))).collect();
    let blocks = |are_called: bool| -> BTreeSet<BlockId> {
        let tensors =
            catalog.parameters().filter(|it| called.contains(root(&it.name)) == are_called);
        tensors.filter_map(|tensor| tensor.block).collect()
    };
    let known = blocks(true);
    if known.is_empty() { known } else { &blocks(false) - &known }
}

impl Model {
    /// `forward` are the sites that allocated in the last step's forward pass.
    pub fn of(run: &Run, forward: impl Iterator<Item = SiteId>) -> Self {
        let catalog = &run.stages.catalog;
        let calls: Vec<&str> = forward.map(|site| catalog.module(site)).collect();
        // A search during the set-up names the same parameters after another variable or class.
        let roots: BTreeSet<&str> = calls.iter().map(|name| root(name)).collect();
        let has_called = catalog.parameters().any(|tensor| roots.contains(root(&tensor.name)));
        let parameters =
            catalog.parameters().filter(|tensor| !has_called || roots.contains(root(&tensor.name)));
        let modules: BTreeSet<&str> = parameters
            .map(|it| it.name.rsplit_once('.').map_or("", |(module, _)| module))
            .collect();
        // The last layer may be unfinished, so it counts only if it is the first.
        let mut called_layers = calls.iter().filter_map(|name| up_to_index(name));
        let last = calls
            .last()
            .and_then(|name| up_to_index(name))
            .filter(|&last| called_layers.any(|it| it != last));
        let done: BTreeSet<&str> = calls
            .iter()
            .copied()
            .filter(|name| last.is_none() || up_to_index(name) != last)
            .collect();
        let shapes: BTreeSet<&Vec<u64>> = catalog.parameters().map(|tensor| &tensor.dims).collect();
        Model {
            shapes: shapes.into_iter().cloned().collect(),
            unused: [0; 3],
            modules: modules.len() as u64,
            modules_reached: modules.intersection(&done).count() as u64,
            has_loader: facts!(catalog, BatchSize).next().is_some(),
            has_pools: facts!(catalog, Pool).any(|it| it.pool != 0),
        }
    }
}
