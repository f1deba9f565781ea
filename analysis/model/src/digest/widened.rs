//! Large tensors that were cast to a wider type, and gain nothing by it.

use rustc_hash::FxHashMap;
use whyoom_trace::{Block, BlockId, Dtype, ShapeId, SiteId, TensorKind, open_enum, records};

use super::worst::Worst;
use crate::{breakdown::Role, group::Group, lifetimes::Call, live_set::Alive, stages::Stages};

/// A reader takes a piece of a tensor if it is given no more than the whole divided by this.
const PIECE_DIVISOR: u64 = 4;

open_enum! {
    pub enum WidenedKind {
        /// What a step computes, and then only compares, picks from or converts again.
        Results,
        /// Weights that are not trained.
        Weights,
        /// Data that is kept, and is never written to.
        Data,
        /// The copy in 64 bits that `sum` makes of a mask, or of small whole numbers.
        Counted,
    }
}

records! {
    pub struct Widened {
        pub group: Group,
        pub kind: WidenedKind,
        /// The type that the tensors had before.
        pub from: Dtype,
    }
}

/// The largest group of one kind and one earlier type.
pub(super) fn find(worst: &Worst) -> Option<Widened> {
    let Worst { stages, live, .. } = worst;
    let sources = sources(stages);
    // Dataflow is noted in a few steps only, so a site's noted blocks speak for its others. Each
    // site has the type of the source, and whether that would have served all the readers.
    let mut by_site: FxHashMap<(SiteId, Dtype), (Dtype, bool)> = FxHashMap::default();
    for (block, from) in sources.values() {
        let mut readers = stages.lifetimes.flow.readers(block.id).peekable();
        if readers.peek().is_some() {
            let serves = readers.all(|(call, _)| takes_as_it_is(call, *from));
            by_site.entry((block.site, dtype(stages, block))).or_insert((*from, true)).1 &= serves;
        }
    }
    let judge = |alive: &Alive| {
        let block = &alive.block;
        if alive.role == Role::Temporaries && !alive.is_old {
            let &(from, serves) = by_site.get(&(block.site, dtype(stages, block)))?;
            return serves.then_some((WidenedKind::Results, from.0));
        }
        let from = sources.get(&block.id)?.1;
        Some((kind_of_lasting(stages, alive, from)?, from.0))
    };
    let largest = live.groups(|alive| judge(alive).is_some(), 1, judge).pop();
    let cast = largest.and_then(|(found, group)| {
        found.map(|(kind, from)| Widened { group, kind, from: Dtype(from) })
    });
    cast.into_iter().chain(counted(worst)).max_by_key(|found| found.group.bytes)
}

/// The copy that a running `sum` has made of its input, or has asked for.
fn counted(Worst { stages, live, failed }: &Worst) -> Option<Widened> {
    let newest = live.blocks.iter().rev().take(2).map(|alive| alive.block);
    let copy = newest.chain(*failed).max_by_key(|block| block.size)?;
    let shape = |id: ShapeId| stages.catalog.tables().shape(id);
    (stages.sites[copy.site].operator.reduces && !shape(copy.shape).dtype.is_floating())
        .then_some(())?;
    let sums = stages.lifetimes.flow.calls.iter().filter(|call| call.operator.reduces);
    let mut inputs = sums.filter_map(|call| call.inputs.first());
    let (input, _) = inputs.rfind(|(_, view)| shape(*view).dims == shape(copy.shape).dims)?;
    let (group, from) = (Alive::young(stages, copy).group(stages), dtype(stages, input));
    (from.bytes() < group.shape.dtype.bytes()).then_some(Widened {
        group,
        kind: WidenedKind::Counted,
        from,
    })
}

fn dtype(stages: &Stages, block: &Block) -> Dtype {
    stages.catalog.tables().shape(block.shape).dtype
}

/// Each block that a cast has made wider than its values first were, with that first type. A move
/// to the GPU is a cast too, and passes the type on.
fn sources(stages: &Stages) -> FxHashMap<BlockId, (Block, Dtype)> {
    let mut sources: FxHashMap<BlockId, (Block, Dtype)> = FxHashMap::default();
    for call in stages.lifetimes.flow.calls.iter().filter(|call| call.operator.casts) {
        let Some(((input, _), made)) = call.inputs.first().zip(call.made.first()) else { continue };
        let from = sources.get(&input.id).map_or(dtype(stages, input), |known| known.1);
        if from.bytes().is_some() && from.bytes() < dtype(stages, made).bytes() {
            sources.insert(made.id, (*made, from));
        }
    }
    sources
}

/// Whether the call would give the same values from the narrow type. A product promotes a mask or
/// whole numbers by itself.
fn takes_as_it_is(call: &Call, from: Dtype) -> bool {
    call.operator.is_exact || (call.operator.scales && !from.is_floating() && call.inputs.len() > 1)
}

fn kind_of_lasting(stages: &Stages, alive: &Alive, from: Dtype) -> Option<WidenedKind> {
    let mut readers = stages.lifetimes.flow.readers(alive.block.id);
    // A running average or a master copy needs the digits that it has gained.
    if readers.clone().any(|(call, _)| call.operator.writes_in_place) {
        return None;
    }
    let elements = |shape: ShapeId| stages.catalog.tables().shape(shape).elements();
    let is_frozen = stages.steps.training == 0
        || stages.holders.kinds.get(&alive.block.id) == Some(&TensorKind::FrozenParameter);
    let can_stay_narrow = |(call, view): (&Call, ShapeId)| {
        takes_as_it_is(call, from)
            || (call.operator.gathers && call.inputs[0].0.id == alive.block.id)
            || from.is_half()
            || elements(view) <= elements(alive.block.shape) / PIECE_DIVISOR
    };
    match alive.role {
        Role::Parameters if is_frozen && from.is_floating() => Some(WidenedKind::Weights),
        Role::SetUp | Role::Temporaries if readers.all(can_stay_narrow) => Some(WidenedKind::Data),
        _ => None,
    }
}
