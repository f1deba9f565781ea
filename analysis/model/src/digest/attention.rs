//! Attention matrices, which a fused kernel would not allocate.

use whyoom_semantics::Activity;
use whyoom_trace::{Phase, Result, Shape, ShapeId, SiteId, open_enum, records};

use super::{
    fallback::{self, Fallback},
    worst::Worst,
};
use crate::{
    group::Group,
    ledger::{self, Change},
    lifetimes::Call,
    live_set::Alive,
    stages::Stages,
};

open_enum! {
    /// The code that allocated the matrices.
    pub enum AttentionSource {
        /// The model computes the two products and the softmax itself.
        Written,
        /// `nn.MultiheadAttention`, asked for its weights.
        Weights,
        /// `scaled_dot_product_attention`, with arguments that no fused kernel takes.
        Fallback,
    }
}

records! {
    pub struct Attention {
        pub matrices: Group,
        pub source: AttentionSource,
        pub fallback: Fallback,
    }
}

pub(super) fn find(worst: &Worst) -> Result<Option<Attention>> {
    let (stages, found) = (worst.stages, attention_matrices(worst)?);
    let shapes: Vec<&Shape> =
        found.iter().map(|&(_, id)| stages.catalog.tables().shape(id)).collect();
    let largest = found.iter().zip(&shapes).max_by_key(|(_, shape)| shape.requested);
    let Some((&(site, _), &shape)) = largest else { return Ok(None) };
    let meaning = &stages.sites[site];
    let source = if meaning.operator.is_fused_attention {
        AttentionSource::Fallback
    } else if meaning.context.is_under(Activity::AttendsWithWeights) {
        AttentionSource::Weights
    } else {
        AttentionSource::Written
    };
    let call = fused_calls(stages).rfind(|call| is_matrix_of(stages, call, shape));
    let fallback = call.map(|call| fallback::reason(stages, call)).unwrap_or_default();
    Ok(Some(Attention { matrices: worst.all_like(site, shape, &shapes), source, fallback }))
}

fn fused_calls(stages: &Stages) -> impl DoubleEndedIterator<Item = &Call> {
    stages.lifetimes.flow.calls.iter().filter(|call| call.operator.is_fused_attention)
}

/// A call's numbers of queries and of keys, unless its result has those dimensions too.
fn matrix_sides(stages: &Stages, call: &Call) -> Option<[u64; 2]> {
    let dims =
        |input: usize| stages.catalog.tables().shape(call.inputs.get(input)?.1).dims.as_deref();
    let ([.., queries, head_size], [.., keys, _]) = (dims(0)?, dims(1)?) else { return None };
    let is_like_an_input = keys == head_size || dims(2)?.last() == Some(keys);
    (!is_like_an_input).then_some([*queries, *keys])
}

fn is_matrix_of(stages: &Stages, call: &Call, shape: &Shape) -> bool {
    matrix_sides(stages, call).is_some_and(|sides| shape.dims.iter().any(|it| it.ends_with(&sides)))
}

/// The site and shape of the first attention matrix of each shape, in the worst moment's step. An
/// attention matrix is a product of two tensors that goes through a softmax and is multiplied
/// again.
///
/// A classifier's softmax differs: it follows a linear layer, and no product follows it. If the
/// step ran out of memory before the second product, a square softmax result is taken as enough.
fn attention_matrices(worst: &Worst) -> Result<Vec<(SiteId, ShapeId)>> {
    const MOST_SHAPES: usize = 64;
    /// How many events after the peak are looked at too, since the peak may fall between the
    /// softmax and the second product.
    const LOOK_AHEAD: u64 = 64;
    let Worst { stages, live, .. } = worst;
    let tables = stages.catalog.tables();
    let (mut found, mut product_elements, mut softmax_result) = (Vec::new(), 0, None);
    // On the CPU, dropout alone rules the fused kernel out. Only a reason that a GPU shares counts.
    let is_on_cpu = worst.last_block().is_some_and(|it| tables.site(it.site).device.is_host());
    let counts =
        |call: &&Call| !is_on_cpu || fallback::reason(stages, call) == Fallback::Dimensions;
    // A fused kernel copies or pads a mask, which has these sides too, and four dimensions. The
    // fallback's product has three.
    let multiplies = |call: &&Call| {
        let mut shapes = call.made.iter().chain(&worst.failed).map(|it| tables.shape(it.shape));
        shapes.any(|it| {
            it.dims.as_ref().is_some_and(|dims| dims.len() == 3) && is_matrix_of(stages, call, it)
        })
    };
    let mut sides: Vec<_> = fused_calls(stages)
        .filter(counts)
        .filter(multiplies)
        .filter_map(|call| matrix_sides(stages, call))
        .collect();
    sides.dedup();
    sides.truncate(MOST_SHAPES);
    let mut visit = |site: SiteId, id: ShapeId| {
        let (meaning, shape) = (&stages.sites[site], tables.shape(id));
        let is_batched = shape.dims.as_ref().is_some_and(|dims| dims.len() >= 3);
        let mut matrix = None;
        if meaning.phase != Phase::Forward || !is_batched {
            return;
        } else if meaning.operator.multiplies_matrices {
            matrix = softmax_result.take_if(|_| shape.elements() != product_elements);
            product_elements = shape.elements();
        } else if meaning.operator.is_softmax && shape.elements() == product_elements {
            softmax_result = Some((site, id));
        } else if meaning.operator.is_fused_attention {
            let is_noted = sides.iter().any(|it| shape.dims.iter().any(|dims| dims.ends_with(it)));
            matrix = Some((site, id)).filter(|_| {
                is_noted
                    || (!is_on_cpu && is_square(shape) && is_fallback_matrix(worst, site, shape))
            });
        }
        found.extend(matrix.filter(|new| {
            found.len() < MOST_SHAPES && found.iter().all(|old: &(_, _)| old.1 != new.1)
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
    found.extend(
        softmax_result.filter(|&(_, id)| worst.failed.is_some() && is_square(tables.shape(id))),
    );
    Ok(found)
}

fn is_square(shape: &Shape) -> bool {
    matches!(shape.dims.as_deref(), Some([.., rows, columns]) if rows == columns)
}

/// Whether a square block from `scaled_dot_product_attention` is an attention matrix.
///
/// A fused kernel's result is square too, where the sequence's length equals a head's size. So the
/// block counts only if its site has another live block, with as many rows, that is not square.
fn is_fallback_matrix(worst: &Worst, site: SiteId, shape: &Shape) -> bool {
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
