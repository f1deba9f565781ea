//! Work without a backward pass that is done on all its rows at once: frames, masks or queries.

use whyoom_semantics::Activity;
use whyoom_trace::{Block, Phase, Result, records};

use super::worst::Worst;
use crate::{batch_size, breakdown::Role, group::Group, lifetimes::Fate, live_set::Alive};

/// A block smaller than the largest divided by this says nothing about the rows. It may be a mask
/// or a table of positions, which all rows share.
const SMALL_BLOCK_DIVISOR: u64 = 8;

records! {
    pub struct AllAtOnce {
        /// The results that would be smaller in pieces, with the request that failed.
        pub group: Group,
        /// The first dimension of each is a multiple of this.
        pub rows: u64,
        /// The program has this number as a batch size, so it takes pieces already.
        pub is_batch: bool,
        pub is_autoencoder: bool,
    }
}

pub(super) fn find(worst: &Worst) -> Result<Option<AllAtOnce>> {
    let Worst { stages, live, failed } = worst;
    let Some(last) = worst.last_block().filter(|block| is_without_graph(worst, block)) else {
        return Ok(None);
    };
    let dims = |block: &Block| {
        stages.catalog.tables().shape(block.shape).dims.as_deref().unwrap_or_default()
    };
    let call = worst.blocks_of_model_call()?;
    let is_piecewise = |block: &Block| {
        let meaning = &stages.sites[block.site];
        let computes = !meaning.operator.is_factory && !meaning.operator.casts;
        dims(block).len() >= 2
            && is_without_graph(worst, block)
            && call.first().map_or(computes, |first| block.id >= first.id)
    };
    let is_result = |alive: &Alive| {
        let is_passing = stages.lifetimes.fates.of(alive.block.id) == Some(Fate::Passing);
        let is_sets_up_own = alive.role == Role::SetUp && is_passing && !alive.is_old;
        (is_sets_up_own || (alive.role == Role::Temporaries && !alive.is_old))
            && is_piecewise(&alive.block)
    };
    let failed = failed.filter(|block| dims(block).len() >= 2);
    let results = live.blocks.iter().filter(|alive| is_result(alive)).map(|alive| alive.block);
    let results: Vec<Block> = results.chain(failed).collect();
    let Some(largest) = results.iter().max_by_key(|block| block.size) else { return Ok(None) };
    // A linear layer's result is allocated with its rows and their tokens as one dimension, so a
    // model's rows show best in its blocks of more dimensions.
    let mut telling: Vec<Block> = call.iter().copied().filter(|it| dims(it).len() >= 3).collect();
    if telling.is_empty() {
        telling.clone_from(&results);
    }
    // The first dimension is the time in a recurrent layer, and has the heads inside attention.
    telling.retain(|block| !stages.sites[block.site].operator.is_fused_attention);
    if telling.iter().any(|block| stages.sites[block.site].operator.batch_axis == Some(1)) {
        return Ok(None);
    }
    let least = telling.iter().map(|block| block.size).max().unwrap_or(0) / SMALL_BLOCK_DIVISOR;
    let large = telling.iter().filter(|block| block.size >= least);
    let rows = large.map(|block| dims(block)[0]).fold(0, greatest_common_divisor);
    if rows == 0 {
        return Ok(None);
    }
    let has_rows = results.iter().filter(|block| dims(block)[0].is_multiple_of(rows));
    Ok(Some(AllAtOnce {
        group: Group {
            bytes: has_rows.clone().map(|block| block.size).sum(),
            blocks: has_rows.count() as u64,
            ..Alive::young(stages, *largest).group(stages)
        },
        rows,
        is_batch: batch_size::stated_sizes(stages).any(|size| size == rows),
        is_autoencoder: stages.sites[last.site].context.is_under(Activity::Autoencodes),
    }))
}

/// Checkpointing runs a forward pass without a graph, and a backward pass follows all the same.
fn is_without_graph(Worst { stages, .. }: &Worst, block: &Block) -> bool {
    let (meaning, nodes) =
        (&stages.sites[block.site], stages.lifetimes.autograd.sites[block.site.index()]);
    meaning.phase == Phase::Forward
        && (nodes.made == 0 || nodes.may_only_cast_weights)
        && !meaning.context.is_under(Activity::Checkpoints)
}

fn greatest_common_divisor(one: u64, other: u64) -> u64 {
    if other == 0 { one } else { greatest_common_divisor(other, one % other) }
}
