//! What a model's set-up means for memory: checkpointing, unoptimized weights, state yet to come,
//! and the key-value cache.

use rustc_hash::FxHashSet;
use whyoom_semantics::{Activity, state_per_parameter};
use whyoom_trace::{Phase, SiteId, limits};

use super::worst::Worst;
use crate::{
    digest::{Cache, Checkpointing, Frame, Holder, Moment, Role, StepKind, ToCome, Unoptimized},
    facts,
    live_set::Alive,
};

pub fn checkpointing(Worst { stages, live, .. }: &Worst) -> Option<Checkpointing> {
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
    // The last block that the first layer makes is its result, which the second one saves.
    let saved = live.blocks.iter().filter(|alive| is_saved(alive));
    let per_layer = saved.clone().count().div_ceil(fact.layers.max(1) as usize);
    let input = saved.take(per_layer).last()?;
    Some(Checkpointing {
        path: fact.path.clone(),
        lines: fact.lines.iter().take(3).map(Frame::from).collect(),
        is_training: fact.is_training,
        layers: fact.layers,
        saved: live.groups(is_saved, 1, |_| ()).pop()?.1,
        input_bytes: input.block.size,
    })
}

/// Until an optimizer has stepped, nothing shows that no other one, or no code of the program's,
/// updates them. Then only an OOM makes it worth saying.
pub fn unoptimized(Worst { stages, failed, .. }: &Worst) -> Option<Unoptimized> {
    let first_step = stages.lifetimes.autograd.tally.first_optimizer_step;
    let is_settled = |position| first_step.map_or(failed.is_some(), |first| position > first);
    let all = facts!(stages.catalog, Unoptimized).filter(|fact| is_settled(fact.position));
    let fact = all.max_by_key(|fact| fact.parameter_bytes + fact.saved_bytes)?;
    Some(Unoptimized {
        holder: Holder::written_at(&fact.path, &fact.writes),
        gradient_bytes: fact.parameter_bytes,
        saved_bytes: fact.saved_bytes,
    })
}

/// Each trainable parameter gets a gradient of its size, and under AdamW two more such tensors.
pub fn to_come(worst: &Worst, moment: &Moment) -> Option<ToCome> {
    let Worst { stages, failed, .. } = worst;
    let has_stepped =
        stages.lifetimes.autograd.tally.first_optimizer_step.is_some_and(|at| at < moment.position);
    let trains = stages.steps.at(moment.position)?.kind == Some(StepKind::Training);
    let trainable = moment.parameters.trainable;
    if failed.is_none() || has_stepped || !trains || trainable == 0 {
        return None;
    }
    let optimized =
        trainable.saturating_sub(unoptimized(worst).map_or(0, |found| found.gradient_bytes));
    // With several optimizers, the one with the least state gives a lower bound.
    let optimizer = facts!(stages.catalog, Optimizer).min_by_key(|name| state_per_parameter(name));
    let state = optimizer.and_then(|name| state_per_parameter(name)).map(|times| times * optimized);
    Some(ToCome {
        gradients: optimized.saturating_sub(moment.breakdown[Role::Gradients]),
        optimizer_state: state
            .map(|state| state.saturating_sub(moment.breakdown[Role::OptimizerState])),
        optimizer: optimizer.cloned().unwrap_or_default(),
    })
}

/// Its tokens are along the dimension that decoding extends, or else the one before the last.
pub fn cache(Worst { stages, live, failed }: &Worst) -> Option<Cache> {
    let (tables, uses) = (stages.catalog.tables(), &stages.lifetimes.sites.uses);
    let blocks =
        live.blocks.iter().filter(|alive| alive.role == Role::KvCache).map(|alive| alive.block);
    let dims = tables
        .shape(blocks.clone().max_by_key(|block| (block.size, block.id))?.shape)
        .dims
        .as_deref()?;
    let extension = uses.iter().find_map(|site| site.extension);
    let extended_axis = extension.and_then(|shapes| {
        let [old, new] =
            shapes.map(|shape| tables.shape(shape).dims.as_deref().unwrap_or_default());
        old.iter().zip(new).position(|(old, new)| old != new)
    });
    let axis = extended_axis.or(dims.len().checked_sub(2))?;
    // While a layer's block is copied into a longer one, both are alive. A prefill has no old ones.
    let is_decoding =
        blocks.clone().any(|block| block.id < stages.steps.first_young(live.position));
    let newest = live.blocks.last().filter(|newest| newest.role == Role::KvCache && is_decoding);
    let present = blocks.clone().map(|block| block.size).sum::<u64>()
        - newest.map_or(0, |newest| newest.block.size);
    let layers = |sites: &mut dyn Iterator<Item = SiteId>| {
        sites.map(|site| tables.site(site).module).collect::<FxHashSet<_>>().len() as u64
    };
    let all_layers = layers(
        &mut stages.catalog.site_ids().filter(|site| uses[site.index()].extension.is_some()),
    );
    let reached = layers(&mut blocks.clone().map(|block| block.site));
    let to_come =
        (present / reached).saturating_mul(all_layers.saturating_sub(reached)).min(limits::SIZE);
    Some(Cache {
        bytes: present + to_come,
        to_come,
        largest_block: blocks.map(|block| block.size).max()?,
        sequences: *dims.get(usize::from(axis == 0))?,
        tokens: *dims.get(axis)?,
        is_extended: extension.is_some(),
        is_partial: failed.is_some() && extension.is_none(),
    })
}
