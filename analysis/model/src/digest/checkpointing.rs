//! Activation checkpointing that was asked for, and did not happen.

use rustc_hash::FxHashSet;
use whyoom_semantics::Activity;
use whyoom_trace::{Path, Phase, records};

use super::worst::Worst;
use crate::{breakdown::Role, catalog::Frame, facts, group::Group, live_set::Alive};

const MOST_LINES: usize = 3;

records! {
    /// Layers that were told to checkpoint, and did not.
    pub struct Checkpointing {
        /// The path to the module that has the layers.
        pub path: Path,
        /// The lines that may have switched checkpointing off, and those that ask for it.
        pub lines: Vec<Frame>,
        /// The layers are in training mode.
        pub is_training: bool,
        pub layers: u64,
        /// The activations that the layers have saved, at the worst moment.
        pub saved: Group,
        /// The size of one layer's input, which checkpointing would still keep.
        pub input_bytes: u64,
    }
}

pub(super) fn find(Worst { stages, live, .. }: &Worst) -> Option<Checkpointing> {
    let fact = facts!(stages.catalog, Checkpointing).next_back()?;
    let modules: FxHashSet<_> = fact.modules.iter().collect();
    let is_inside = |site| modules.contains(&stages.catalog.tables().site(site).module);
    let recomputes = |site| {
        stages.sites[site].context.is_under(Activity::Checkpoints)
            || stages.sites[site].phase == Phase::Backward
    };
    if stages.catalog.site_ids().any(|site| is_inside(site) && recomputes(site)) {
        return None;
    }
    let is_saved = |alive: &Alive| alive.role == Role::Activations && is_inside(alive.block.site);
    // The first layer's last saved block is its result, and so the second layer's input.
    let saved = live.blocks.iter().filter(|alive| is_saved(alive));
    let per_layer = saved.clone().count().div_ceil(fact.layers.max(1) as usize);
    let input = saved.take(per_layer).last()?;
    Some(Checkpointing {
        path: fact.path.clone(),
        lines: fact.lines.iter().take(MOST_LINES).map(Frame::from).collect(),
        is_training: fact.is_training,
        layers: fact.layers,
        saved: live.groups(is_saved, 1, |_| ()).pop()?.1,
        input_bytes: input.block.size,
    })
}
