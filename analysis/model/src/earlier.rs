//! Infers roles from sizes, for the blocks that predate a snapshot or a profile and have no stack.
//!
//! A parameter has a gradient of its own size, and its optimizer's state is a few more such blocks.
//! So if backward makes 12 gradients of 4 MiB, and 36 blocks of 4 MiB were there all along, 12 are
//! parameters and 24 are optimizer state. If instead the optimizer makes state of that size and
//! backward makes no gradients, then the gradients were there all along too: half of the blocks are
//! parameters and half are gradients.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use whyoom_semantics::Activity;
use whyoom_trace::{BlockId, Capability, Device, Phase, Result};

use crate::{
    breakdown::Role,
    catalog::Catalog,
    ledger::{self, Change},
    lifetimes::{Fate, Lifetimes},
    sites::Sites,
};

/// How many blocks are alive, and the most that ever were.
#[derive(Default)]
struct LiveCount {
    now: usize,
    most: usize,
}

/// The blocks of one size on one device.
#[derive(Default)]
struct OfOneSize {
    /// Those that predate the recording and are still alive at its end.
    lasting: Vec<BlockId>,
    /// Those that predate the recording and are freed in it, outside the optimizer's step.
    freed: Vec<BlockId>,
    /// Those that the optimizer's step frees, as it does if it computes its state anew.
    replaced: Vec<BlockId>,
    /// How many parameters, and how many blocks of state, predate it and have a stack that says so.
    known_parameters: usize,
    known_state: usize,
    /// Those that outlive the backward call that made them.
    gradients: LiveCount,
    /// Those that outlive the optimizer step that made them.
    state: LiveCount,
}

pub fn roles(
    catalog: &Catalog,
    sites: &Sites,
    lifetimes: &Lifetimes,
) -> Result<FxHashMap<BlockId, Role>> {
    let tally = &lifetimes.autograd.tally;
    let has_earlier = catalog.site_ids().any(|id| sites[id].phase == Phase::Earlier);
    if catalog.has(Capability::Holders) || !has_earlier || tally.backwards == 0 {
        return Ok(FxHashMap::default());
    }
    let mut roles = FxHashMap::default();
    for all in by_size(catalog, sites, lifetimes)?.into_values() {
        let OfOneSize { lasting, freed, replaced, gradients, state, .. } = all;
        // Of the lasting blocks: how many are parameters, and the role and number of the next ones.
        let (parameters, rest_role, count) = match (gradients.most, state.most) {
            (0, 0) => continue,
            // With more than a parameter and a gradient for each, some of the state is there too.
            (0, made) if lasting.len() <= 2 * made => {
                (lasting.len().div_ceil(2), Role::Gradients, lasting.len() / 2)
            }
            (0, _) => continue,
            (made, 0) if tally.optimizer_steps > 0 => (made, Role::OptimizerState, 2 * made),
            (made, _) => (made, Role::Unknown, 0),
        };
        let order =
            std::iter::repeat_n(Role::Parameters, parameters.saturating_sub(all.known_parameters))
                .chain(std::iter::repeat_n(rest_role, count.saturating_sub(all.known_state)));
        roles.extend(replaced.into_iter().map(|id| (id, Role::OptimizerState)));
        roles.extend(lasting.into_iter().zip(order));
        roles.extend(freed.into_iter().take(gradients.most).map(|id| (id, Role::Gradients)));
    }
    Ok(roles)
}

fn by_size(
    catalog: &Catalog,
    sites: &Sites,
    lifetimes: &Lifetimes,
) -> Result<BTreeMap<(Device, u64), OfOneSize>> {
    let mut sizes: BTreeMap<_, OfOneSize> = BTreeMap::new();
    let mut optimizes = false;
    ledger::replay(&catalog.trace, 0..catalog.trace.end(), |_, change, ledger| {
        if let Change::Alloc { block, .. } = change {
            optimizes = sites[block.site].phase == Phase::Optimizer;
        }
        let mut count = |block: &whyoom_trace::Block, is_new: bool| {
            let (phase, fate) = (sites[block.site].phase, lifetimes.fates.of(block.id));
            let key = (ledger.device(block), catalog.tables().shape(block.shape).requested);
            let context = sites[block.site].context;
            // What is alive in a call that had not ended may be a temporary.
            let is_unfinished =
                lifetimes.fates.unfinished_from.is_some_and(|first| block.id >= first);
            let count = match (phase, fate) {
                (Phase::Earlier, _) if context.builds_model() => {
                    return sizes.entry(key).or_default().known_parameters += usize::from(is_new);
                }
                (Phase::Earlier, _) if context.is_under(Activity::Optimizes) => {
                    return sizes.entry(key).or_default().known_state += usize::from(is_new);
                }
                (Phase::Earlier, Some(Fate::Alive)) if is_new => {
                    return sizes.entry(key).or_default().lasting.push(block.id);
                }
                (Phase::Earlier, _) if is_new => return,
                (Phase::Earlier, _) => {
                    let all = sizes.entry(key).or_default();
                    // `zero_grad()` follows the optimizer too, but then that has made no state.
                    let is_replaced = optimizes && all.state.now > all.replaced.len();
                    return if is_replaced { &mut all.replaced } else { &mut all.freed }
                        .push(block.id);
                }
                (Phase::Optimizer, _) if is_unfinished => return,
                (Phase::Backward, Some(Fate::Alive | Fate::Kept)) => {
                    &mut sizes.entry(key).or_default().gradients
                }
                (Phase::Optimizer, Some(Fate::Alive | Fate::Kept)) => {
                    &mut sizes.entry(key).or_default().state
                }
                _ => return,
            };
            count.now = if is_new { count.now + 1 } else { count.now.saturating_sub(1) };
            count.most = count.most.max(count.now);
        };
        match change {
            Change::Alloc { block, .. } => count(&block, true),
            Change::Free { block, .. } => count(&block, false),
            Change::Restart => ledger.blocks().iter().for_each(|block| count(block, true)),
            Change::Note(_) => {}
        }
    })?;
    Ok(sizes)
}
