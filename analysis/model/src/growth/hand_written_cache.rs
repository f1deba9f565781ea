//! Recognises a key-value cache by what is done with it, where no library's frame shows it.

use rustc_hash::FxHashSet;
use whyoom_trace::{Block, SiteId};

use crate::{
    catalog::Catalog,
    lifetimes::{Call, Flow},
    steps::Steps,
};

/// The sites whose blocks a later step joins into the keys or values that attention reads, or
/// into the states that it computes them from.
pub fn sites(catalog: &Catalog, steps: &Steps, flow: &Flow) -> FxHashSet<SiteId> {
    let mut sites = FxHashSet::default();
    let attends = |call: &Call| {
        call.operator.is_fused_attention
            || call.operator.multiplies_matrices
            || call.operator.is_linear
    };
    let is_attended = |block: &Block| flow.readers(block.id).any(|(call, _)| attends(call));
    // Heads that share their keys get a copy each, between the cache and the attention.
    let is_copied_for_heads = |block: &Block| {
        let mut copies = flow.readers(block.id).filter(|(call, _)| call.inputs.len() == 1);
        copies.any(|(call, _)| call.made.last().is_some_and(is_attended))
    };
    let joins = |call: &&Call| call.operator.concatenates || call.operator.stacks;
    for call in flow.calls.iter().filter(joins).filter(|_| steps.training == 0) {
        let Some(joined) = call.made.last() else { continue };
        // A matrix of features that is searched for neighbours has two dimensions.
        let dims = catalog.tables().shape(joined.shape).dims.as_deref().unwrap_or_default();
        if dims.len() >= 3 && (is_attended(joined) || is_copied_for_heads(joined)) {
            let is_old = |block: &&Block| {
                steps.index_of(block.id).is_some_and(|made| Some(made) < steps.index_of(joined.id))
            };
            let old: Vec<SiteId> =
                call.inputs.iter().map(|it| &it.0).filter(is_old).map(|it| it.site).collect();
            sites.extend(old.first().map(|_| joined.site).into_iter().chain(old));
        }
    }
    sites
}
