//! Tensors that are square where they need not be: attention matrices and accidental broadcasts.

use whyoom_semantics::Activity;
use whyoom_trace::{Operand, Phase, Result, Shape, ShapeId, SiteId, Tables};

use super::worst::Worst;
use crate::{
    digest::{Attention, AttentionSource, Broadcast, Group},
    facts,
    ledger::{self, Change},
    live_set::Alive,
};

/// The first matrix of each size that is a product, goes through a softmax, and is multiplied again.
///
/// A classifier's softmax comes from a linear layer, and no product follows it. In a step that ran
/// out, the second product may not have had its turn, and a square shape stands in for it.
fn attention_matrices(worst: &Worst) -> Result<Vec<(SiteId, ShapeId)>> {
    const MOST: usize = 64;
    /// Events after the peak, which may fall between the softmax and the second product.
    const LOOK_AHEAD: u64 = 64;
    let Worst { stages, live, .. } = worst;
    let tables = stages.catalog.tables();
    let (mut found, mut product, mut weights) = (Vec::new(), 0, None);
    let mut visit =
        |site: SiteId, id: ShapeId| {
            let (meaning, shape) = (&stages.sites[site], tables.shape(id));
            let is_batched = shape.dims.as_ref().is_some_and(|dims| dims.len() >= 3);
            let mut matrix = None;
            if meaning.phase != Phase::Forward || !is_batched {
                return;
            } else if meaning.operator.multiplies_matrices {
                matrix = weights.take_if(|_| shape.elements() != product);
                product = shape.elements();
            } else if meaning.operator.is_softmax && shape.elements() == product {
                weights = Some((site, id));
            } else if meaning.operator.is_fused_attention && !tables.site(site).device.is_host() {
                // On the CPU, dropout alone rules the fused kernel out.
                matrix =
                    Some((site, id)).filter(|_| is_square(shape) && is_product(worst, site, shape));
            }
            found.extend(matrix.filter(|new| {
                found.len() < MOST && found.iter().all(|old: &(_, _)| old.1 != new.1)
            }));
        };
    let start = stages.steps.at(live.position).map_or(0, |step| step.time.position);
    let end = if worst.failed.is_some() {
        live.position
    } else {
        live.position.saturating_add(LOOK_AHEAD)
    };
    ledger::replay(&stages.catalog.trace, start..end, |_, change, _| {
        if let Change::Alloc { block, .. } = change {
            visit(block.site, block.shape);
        }
    })?;
    worst.failed.iter().for_each(|failed| visit(failed.site, failed.shape));
    found.extend(weights.filter(|&(_, id)| worst.failed.is_some() && is_square(tables.shape(id))));
    Ok(found)
}

fn is_square(shape: &Shape) -> bool {
    matches!(shape.dims.as_deref(), Some([.., rows, columns]) if rows == columns)
}

/// A fused kernel's result is square too, where the length equals a head's size. It makes no other
/// block of that size, and the fallback's products and softmax do.
fn is_product(worst: &Worst, site: SiteId, shape: &Shape) -> bool {
    let (stages, length) = (worst.stages, shape.dims.iter().flatten().last());
    let is_another = |alive: &Alive| {
        let other = stages.catalog.tables().shape(alive.block.shape);
        let dims = other.dims.as_deref().unwrap_or_default();
        alive.block.site == site
            && dims.len() >= 3
            && dims.iter().rev().nth(1) == length
            && !is_square(other)
    };
    worst.live.blocks.iter().any(is_another)
}

pub fn attention(worst: &Worst) -> Result<Option<Attention>> {
    let (stages, found) = (worst.stages, attention_matrices(worst)?);
    let shapes: Vec<&Shape> =
        found.iter().map(|&(_, id)| stages.catalog.tables().shape(id)).collect();
    let largest = found.iter().zip(&shapes).max_by_key(|(_, shape)| shape.requested);
    let Some((&(site, _), &shape)) = largest else { return Ok(None) };
    let meaning = &stages.sites[site];
    let source = match () {
        () if meaning.operator.is_fused_attention => AttentionSource::Fallback,
        () if meaning.context.is_under(Activity::AttendsWithWeights) => AttentionSource::Weights,
        () => AttentionSource::Written,
    };
    Ok(Some(Attention { matrices: all_like(worst, site, shape, &shapes), source }))
}

/// Described by `site` and `shape`. A product is allocated with its batch's dimensions as one.
fn all_like(worst: &Worst, site: SiteId, shape: &Shape, shapes: &[&Shape]) -> Group {
    let key = |shape: &Shape| (shape.elements(), shape.dims.iter().flatten().last().copied());
    let keys: Vec<_> = shapes.iter().map(|shape| key(shape)).collect();
    let is_like = |id: ShapeId| keys.contains(&key(worst.stages.catalog.tables().shape(id)));
    let alive = worst.live.blocks.iter().filter(|alive| alive.role.is_per_step());
    let blocks =
        alive.map(|alive| alive.block).chain(worst.failed).filter(|block| is_like(block.shape));
    Group {
        bytes: blocks.clone().map(|block| block.size).sum(),
        blocks: blocks.count() as u64,
        place: worst.stages.place(site),
        shape: shape.clone(),
        ..Group::default()
    }
}

pub fn broadcast(worst: &Worst) -> Option<Broadcast> {
    let (stages, tables) = (worst.stages, worst.stages.catalog.tables());
    let largest = |site: SiteId| tables.shape(stages.lifetimes.sites.uses[site.index()].largest.1);
    let found = facts!(stages.catalog, Broadcast).take(256).filter_map(|fact| {
        let operator = stages.sites[fact.site].operator;
        let operands: Vec<Shape> =
            fact.operands.iter().map(|one| tables.shape(one.block).clone()).collect();
        let is_slip = operator.is_loss
            || (operator.is_elementwise && differ_by_a_one(tables, &fact.operands));
        // Where the batch varies, the first result is not the largest.
        let asked = worst.failed.filter(|failed| failed.site == fact.site);
        let results =
            [tables.shape(asked.map_or(fact.result, |failed| failed.shape)), largest(fact.site)];
        let result = results.into_iter().max_by_key(|shape| shape.requested)?;
        // Squared distances are `x2 + y2 - 2 * x @ y.T`, with the same shapes on purpose.
        let is_pairwise = |site: SiteId| {
            stages.sites[site].operator.multiplies_matrices && largest(site).dims == result.dims
        };
        (is_slip
            && stages.sites[fact.site].phase == Phase::Forward
            && !stages.catalog.site_ids().any(is_pairwise))
        .then(|| Broadcast {
            results: all_like(worst, fact.site, result, &[result]),
            elements: fact.elements,
            operands,
        })
    });
    found.max_by_key(|one| one.results.bytes)
}

/// `[N, 1]` beside `[N]`, or `[B, 1, H, W]` beside `[B, H, W]`, where the first was allocated with
/// its 1. Whoever means a broadcast makes a view such as `x[:, None]`, whose block has no such 1.
fn differ_by_a_one(tables: &Tables, operands: &[Operand]) -> bool {
    let has_one_more = |long: &Operand, short: &Operand| {
        let dims = tables.shape(long.block).dims.as_deref().unwrap_or_default();
        dims.get(1) == Some(&1)
            && dims.len() == long.dimensions
            && dims.len() - 1 == short.dimensions
    };
    matches!(operands, [first, second] if has_one_more(first, second) || has_one_more(second, first))
}
