//! Chooses a timeline's series: the roles, or the largest modules or lines.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use whyoom_trace::{Device, Name, Result, SiteId};

use crate::{
    breakdown::Role,
    live_set::LiveSet,
    modules::{NodeId, Part, Tally, Tree},
    stages::Stages,
};

/// More series than this cannot be told apart by colour. The last series sums all the rest.
const MOST_SERIES: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Grouping {
    #[default]
    Role,
    /// By the largest modules inside this one.
    Module(NodeId),
    Site,
}

pub struct Series {
    /// As in [`crate::timeline::Timeline::series`]. The last series, the rest, has no name here.
    pub names: Vec<Name>,
    pub sorting: Sorting,
}

/// How to find the index of a block's series.
pub enum Sorting {
    Role,
    Site(Vec<usize>),
    /// By the node of the block's module.
    Node(Vec<usize>),
}

impl Series {
    pub fn new(stages: &Stages, device: Device, grouping: Grouping) -> Result<Self> {
        Ok(match grouping {
            Grouping::Role => Series { names: Vec::new(), sorting: Sorting::Role },
            Grouping::Module(within) => by_module(stages, device, within)?,
            Grouping::Site => by_line(stages, device),
        })
    }

    pub fn count(&self) -> usize {
        match self.sorting {
            Sorting::Role => Role::ALL.len(),
            _ => self.names.len() + 1,
        }
    }
}

/// The device's sites, each with the most that it ever had alive.
fn site_weights(stages: &Stages, device: Device) -> impl Iterator<Item = (SiteId, u64)> {
    let ours = stages
        .catalog
        .site_ids()
        .filter(move |&id| stages.catalog.tables().site(id).device == device);
    ours.map(|id| (id, stages.lifetimes.sites.uses[id.index()].most_live_bytes))
}

fn by_line(stages: &Stages, device: Device) -> Series {
    let label =
        |site| stages.place(site).innermost().map(|frame| frame.label()).unwrap_or_default();
    let labels: Vec<String> = stages.catalog.site_ids().map(label).collect();
    let mut weights: FxHashMap<&str, u64> = FxHashMap::default();
    for (site, bytes) in site_weights(stages, device) {
        let weight = weights.entry(&labels[site.index()]).or_default();
        *weight = weight.saturating_add(bytes);
    }
    let mut largest: Vec<(&str, u64)> = weights.into_iter().collect();
    largest.retain(|&(label, weight)| !label.is_empty() && weight > 0);
    largest.sort_unstable_by_key(|&(label, weight)| (Reverse(weight), label));
    largest.truncate(MOST_SERIES - 1);
    let series =
        |label: &String| largest.iter().position(|one| one.0 == label).unwrap_or(largest.len());
    Series {
        names: largest.iter().map(|one| one.0.into()).collect(),
        sorting: Sorting::Site(labels.iter().map(series).collect()),
    }
}

/// The keys of the parts that are largest at the peak, and then, with an empty name, all else that
/// is inside `within`. A model that is not on the device then still counts, with what its calls
/// allocate at other times.
fn by_module(stages: &Stages, device: Device, within: NodeId) -> Result<Series> {
    let (modules, tree) = (&stages.modules, &stages.modules.tree);
    let peak = stages.device(device).map_or(0, |life| life.peak.position);
    let at_peak = LiveSet::at(stages, device, peak)?.sizes_by_module();
    let tally = Tally::new(tree, at_peak.iter().copied());
    let is_absent = |module| {
        tree.model_of(module)
            .is_some_and(|node| tally.of(Part { node, is_own: false }).total() == 0)
    };
    let elsewhen = site_weights(stages, device)
        .map(|(site, bytes)| (modules.of_site(site), Role::Unknown, bytes))
        .filter(|&(module, ..)| is_absent(module));
    let tally = Tally::new(tree, at_peak.iter().copied().chain(elsewhen));
    let parts = tally.largest(within, MOST_SERIES - 2);
    let whole = Part { node: within, is_own: false };
    let series = |node: NodeId| match parts.iter().position(|part| part.has(tree, node)) {
        Some(index) => index,
        None if node != Tree::ROOT && whole.has(tree, node) => parts.len(),
        None => parts.len() + 1,
    };
    let names = parts.iter().map(|part| Name(part.key(tree)));
    Ok(Series {
        names: names.chain([Name::default()]).collect(),
        sorting: Sorting::Node((0..tree.nodes.len()).map(series).collect()),
    })
}
