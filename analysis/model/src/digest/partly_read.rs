//! Blocks of which only a small part is read.

use rustc_hash::FxHashMap;
use whyoom_semantics::Activity;
use whyoom_trace::{Block, BlockId, Phase, Result, SiteId, records};

use super::worst::Worst;
use crate::{
    breakdown::Role, facts, group::Group, live_set::Alive, numbers::ratio, stages::Stages,
};

/// A block is partly read if at most this share of it is. One of two or three chunks is more, and
/// does not count.
const MOST_SHARE_READ: f64 = 0.25;

records! {
    pub struct PartlyRead {
        pub group: Group,
        /// The share of its elements that is read: in all, or for a dataset, in one step.
        pub share: f64,
    }
}

/// The largest result of the forward pass that is partly read, together with the tensor that it was
/// cast from. In `logits.float()[:, -1]` the cast reads all of `logits`, but only to make a copy
/// that is hardly read. The worst moment may come just before that copy.
pub(super) fn result(worst: &Worst) -> Result<Option<PartlyRead>> {
    let Worst { stages, live, .. } = worst;
    let shares = small_shares(stages);
    if shares.is_empty() || stages.sites.any_under(Activity::RunsHiddenKernels) {
        return Ok(None);
    }
    let is_result = |alive: &&Alive| {
        alive.role == Role::Temporaries && stages.sites[alive.block.site].phase == Phase::Forward
    };
    let results = || live.blocks.iter().filter(is_result);
    let elements = |block: &Block| stages.catalog.tables().shape(block.shape).elements();
    let source = |copy: &Block| {
        let found = results()
            .rfind(|alive| alive.block.id < copy.id && elements(&alive.block) == elements(copy));
        found.filter(|_| stages.sites[copy.site].operator.casts)
    };
    // Both are a partly read block, and the live block that the finding shows for it.
    let made = results().filter(|alive| shares.contains_key(&alive.block.site));
    let largest = made.max_by_key(|alive| alive.block.size);
    let made = largest.map(|alive| (alive.block, source(&alive.block).unwrap_or(alive)));
    let next = worst.next_block()?.filter(|block| shares.contains_key(&block.site));
    let next = next.and_then(|block| Some((block, source(&block)?)));
    let Some((block, shown)) = next.into_iter().chain(made).max_by_key(|(block, _)| block.size)
    else {
        return Ok(None);
    };
    let mut group = shown.group(stages);
    let sites = [block.site, shown.block.site];
    let all = results().map(|alive| alive.block).chain(worst.failed);
    let all = all.filter(|block| sites.contains(&block.site));
    (group.bytes, group.blocks) = (all.clone().map(|block| block.size).sum(), all.count() as u64);
    Ok(Some(PartlyRead { group, share: shares[&block.site] }))
}

/// The sites whose results are partly read, with the share that is.
fn small_shares(stages: &Stages) -> FxHashMap<SiteId, f64> {
    let mut sums: FxHashMap<SiteId, (u64, u64)> = FxHashMap::default();
    for site in facts!(stages.catalog, Coverage).flat_map(|coverage| &coverage.sites) {
        let (read, made) = sums.entry(site.site).or_default();
        (*read, *made) = (read.saturating_add(site.read), made.saturating_add(site.made));
    }
    let seen = sums.into_iter().filter(|&(_, (_, made))| made > 0);
    let shares = seen.map(|(site, (read, made))| (site, ratio(read, made)));
    shares.filter(|&(_, share)| share <= MOST_SHARE_READ).collect()
}

/// The set-up data of which each step reads only a small part.
pub(super) fn dataset(Worst { stages, live, .. }: &Worst) -> Option<PartlyRead> {
    let steps = |coverage: &whyoom_trace::Coverage| {
        let first = stages.steps.index_at(coverage.start + 1).unwrap_or(0);
        Some(stages.steps.index_at(coverage.end)?.saturating_sub(first) + 1)
    };
    let all = facts!(stages.catalog, Coverage).filter(|coverage| coverage.start < coverage.end);
    // Each block's share read per step. Longer stretches come later, and so replace shorter ones.
    let mut stretches: Vec<_> = all.filter_map(|one| Some((steps(one)?, one))).collect();
    stretches.sort_by_key(|&(steps, _)| steps);
    let shares = stretches.into_iter().flat_map(|(steps, coverage)| {
        coverage
            .blocks
            .iter()
            .map(move |one| (one.block, ratio(one.read, one.elements) / steps as f64))
    });
    let mut shares: FxHashMap<BlockId, f64> = shares.collect();
    shares.retain(|_, share| *share > 0.0 && *share <= MOST_SHARE_READ);
    let is_data = |alive: &Alive| alive.role == Role::SetUp && shares.contains_key(&alive.block.id);
    let largest =
        live.blocks.iter().filter(|alive| is_data(alive)).max_by_key(|alive| alive.block.size)?;
    let (_, group) = live.groups(is_data, 1, |_| ()).pop()?;
    Some(PartlyRead { group, share: shares[&largest.block.id] })
}
