//! Accidental broadcasts, such as `[N, 1] - [N]`, whose result is `[N, N]`.

use whyoom_trace::{Operand, Phase, Shape, SiteId, Tables, records};

use super::worst::Worst;
use crate::{facts, group::Group};

/// Only this many recorded broadcasts are judged, which bounds the work on any trace.
const MOST_CANDIDATES: usize = 256;

records! {
    pub struct Broadcast {
        pub results: Group,
        /// The number of elements in each of the two operands.
        pub elements: u64,
        /// The shapes that the operands' blocks were allocated with.
        pub operands: Vec<Shape>,
    }
}

pub(super) fn find(worst: &Worst) -> Option<Broadcast> {
    let (stages, tables) = (worst.stages, worst.stages.catalog.tables());
    let largest = |site: SiteId| tables.shape(stages.lifetimes.sites.uses[site.index()].largest.1);
    let found = facts!(stages.catalog, Broadcast).take(MOST_CANDIDATES).filter_map(|fact| {
        let operator = stages.sites[fact.site].operator;
        let operands: Vec<Shape> =
            fact.operands.iter().map(|one| tables.shape(one.block).clone()).collect();
        // A loss never means to broadcast its prediction against its target.
        let is_accidental = operator.is_loss
            || (operator.is_elementwise && differ_by_a_one(tables, &fact.operands));
        // The recorded result is the site's first. Where the batch varies, a later one or the
        // failed request may be larger.
        let asked = worst.failed.filter(|failed| failed.site == fact.site);
        let results =
            [tables.shape(asked.map_or(fact.result, |failed| failed.shape)), largest(fact.site)];
        let result = results.into_iter().max_by_key(|shape| shape.requested)?;
        // Squared distances are computed as `x2 + y2 - 2 * x @ y.T`, which broadcasts on purpose. A
        // matrix product of the same shape shows that.
        let is_pairwise = |site: SiteId| {
            stages.sites[site].operator.multiplies_matrices && largest(site).dims == result.dims
        };
        (is_accidental
            && stages.sites[fact.site].phase == Phase::Forward
            && !stages.catalog.site_ids().any(is_pairwise))
        .then(|| Broadcast {
            results: worst.all_like(fact.site, result, &[result]),
            elements: fact.elements,
            operands,
        })
    });
    found.max_by_key(|one| one.results.bytes)
}

/// Whether the operands are like `[N, 1]` and `[N]`, or `[B, 1, H, W]` and `[B, H, W]`, and the
/// first was allocated with its dimension of 1. A broadcast that is meant uses a view such as `x[:,
/// None]`, whose block has no such dimension.
fn differ_by_a_one(tables: &Tables, operands: &[Operand]) -> bool {
    let has_one_more = |long: &Operand, short: &Operand| {
        let dims = tables.shape(long.block).dims.as_deref().unwrap_or_default();
        dims.get(1) == Some(&1)
            && dims.len() == long.dimensions
            && dims.len() - 1 == short.dimensions
    };
    matches!(operands, [first, second] if has_one_more(first, second) || has_one_more(second, first))
}
