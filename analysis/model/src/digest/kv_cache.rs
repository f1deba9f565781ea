//! A language model's key-value cache.

use rustc_hash::FxHashSet;
use whyoom_trace::{SiteId, limits, records};

use super::worst::Worst;
use crate::breakdown::Role;

records! {
    /// A key-value cache.
    pub struct Cache {
        /// The cache's size once every layer has its part.
        pub bytes: u64,
        /// The part of `bytes` that was not allocated yet, because the prefill ran out of memory.
        pub to_come: u64,
        /// The largest block of the cache. Extending it needs a second copy for a moment.
        pub largest_block: u64,
        pub sequences: u64,
        pub tokens: u64,
        /// Decoding has extended it.
        pub is_extended: bool,
        /// The run died before any decoding, so the model may have more layers than were seen.
        pub is_partial: bool,
    }
}

impl Cache {
    /// What one more token costs, for all the sequences together.
    pub fn bytes_per_token(&self) -> u64 {
        self.bytes / self.tokens.max(1)
    }
}

/// The cache at the worst moment. Its tokens lie along the dimension that decoding extends, or if
/// nothing extends it, along the one before the last.
pub(super) fn find(Worst { stages, live, failed }: &Worst) -> Option<Cache> {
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
    // While decoding copies a layer's block into a longer one, both are alive, and only one is
    // counted. A prefill has no older blocks, and none that were made between the model's calls.
    let is_decoding = blocks.clone().any(|block| {
        block.id < stages.steps.first_young(live.position)
            || !stages.sites[block.site].context.in_model()
    });
    let newest = live.blocks.last().filter(|newest| newest.role == Role::KvCache && is_decoding);
    let present = blocks.clone().map(|block| block.size).sum::<u64>()
        - newest.map_or(0, |newest| newest.block.size);
    let layers = |sites: &mut dyn Iterator<Item = SiteId>| {
        sites.map(|site| tables.site(site).module).collect::<FxHashSet<_>>().len() as u64
    };
    let device = blocks.clone().next().map(|block| tables.site(block.site).device);
    let all_layers = layers(&mut stages.catalog.site_ids().filter(|&site| {
        uses[site.index()].extension.is_some() && Some(tables.site(site).device) == device
    }));
    let reached = layers(&mut blocks.clone().map(|block| block.site));
    let unreached = if is_decoding { 0 } else { all_layers.saturating_sub(reached) };
    let to_come = (present / reached).saturating_mul(unreached).min(limits::SIZE);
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
