//! What projections need to know of a block or a call, as flags, since a shared workload has no names.

use enumset::{EnumSet, EnumSetType};
use whyoom_model::{digest::Growth, run::Run};
use whyoom_rules::{Cause, Kind};
use whyoom_semantics::{Activity, Operator, Precision};
use whyoom_trace::SiteId;

/// Shared workloads store these bits, so a number is never reused.
#[derive(Debug, EnumSetType)]
pub enum Trait {
    // Of the operator, as `whyoom_semantics::Operator` describes them.
    Casts = 0,
    Convolves = 1,
    CanRunInPlace = 2,
    SavesResult = 3,
    RunsInHalf = 4,
    RunsInFull = 5,
    Embeds = 8,
    IsLinear = 9,
    NormalizesBatch = 10,
    Attends = 22,
    MultipliesMatrices = 23,
    IsSoftmax = 24,
    StartsLoss = 25,
    Concatenates = 26,
    Reduces = 27,
    IsAdditive = 28,
    Scales = 29,
    PoolsToFixedSize = 30,
    RelatesEntries = 37,
    CutsIntoFrames = 38,
    TakesSize = 39,

    // Of the call site.
    InModel = 11,
    /// In one of a model's numbered layers, such as `net.blocks.3`.
    InLayer = 12,
    LoadsCheckpoint = 13,
    /// Its blocks pile up, up to a bound or not.
    Grows = 14,
    /// They pile up without a bound. The next three say which finding that leak is.
    Leaks = 15,
    RetainsGraphs = 16,
    Accumulates = 17,
    IsGarbage = 18,
    /// It builds a graph that no backward call runs.
    BuildsUnusedGraph = 19,
    /// Its kernels bypass the dispatcher, as those of `torch.compile` do.
    HidesKernels = 31,

    // Of one block.
    /// A weight that is not trained, or a buffer.
    IsFrozen = 20,
    /// A weight of a model that was never called.
    IsUncalled = 36,
    /// A step that is not replayed left it behind.
    IsLeftOver = 21,
    /// A backward call freed it, so no variable held it that long.
    IsFreedByGraph = 32,
    /// It holds samples, but not as many as the training batch says: an evaluation's, or a leak's.
    HasOwnBatch = 33,
    /// In a draft: its end is still to be worked out from its readers.
    EndsWithReaders = 34,

    /// Of one call: a checkpointed block runs it again, in backward.
    IsRecomputed = 35,
}

pub type Traits = EnumSet<Trait>;

/// The traits that say where a call is, and not which operator it is.
pub const PLACE: Traits = enumset::enum_set!(Trait::InModel | Trait::InLayer);

fn those_that_hold(all: impl IntoIterator<Item = (Trait, bool)>) -> Traits {
    all.into_iter().filter_map(|(one, holds)| holds.then_some(one)).collect()
}

impl Trait {
    pub fn of_leak(kind: Kind) -> Trait {
        match kind {
            Kind::GraphRetained => Trait::RetainsGraphs,
            Kind::ReferenceCycle => Trait::IsGarbage,
            _ => Trait::Accumulates,
        }
    }
}

/// The run's leaks, largest first.
pub(crate) fn leaks(run: &Run) -> Vec<(Kind, &Growth)> {
    let found = whyoom_rules::find(&run.digest, None).into_iter();
    found
        .filter_map(|one| {
            if let Cause::Growth(growth, _) = one.cause { Some((one.kind(), growth)) } else { None }
        })
        .collect()
}

pub(crate) fn of_operator(operator: Operator) -> Traits {
    use Trait::*;
    those_that_hold([
        (Casts, operator.casts),
        (Convolves, operator.convolves),
        (CanRunInPlace, operator.can_run_in_place),
        (SavesResult, operator.saves_result),
        (RunsInHalf, operator.autocast == Precision::Half),
        (RunsInFull, operator.autocast == Precision::Full),
        (Embeds, operator.embeds),
        (IsLinear, operator.is_linear),
        (NormalizesBatch, operator.normalizes_batch),
        (Attends, operator.is_fused_attention),
        (MultipliesMatrices, operator.multiplies_matrices),
        (IsSoftmax, operator.is_softmax),
        (StartsLoss, operator.starts_loss),
        (Concatenates, operator.concatenates),
        (Reduces, operator.reduces),
        (IsAdditive, operator.is_additive),
        (Scales, operator.scales),
        (PoolsToFixedSize, operator.pools_to_fixed_size),
        (RelatesEntries, operator.relates_entries),
        (CutsIntoFrames, operator.cuts_into_frames),
        (TakesSize, operator.takes_size),
    ])
}

pub(crate) fn of_site(run: &Run, site: SiteId, leaks: &[(Kind, &Growth)]) -> Traits {
    use Trait::*;
    let stages = &run.stages;
    let (meaning, role) = (&stages.sites[site], &stages.roles.sites[site.index()]);
    let mut traits = those_that_hold([
        (InModel, meaning.context.in_model()),
        (InLayer, stages.catalog.is_in_layer(site)),
        (LoadsCheckpoint, meaning.context.is_under(Activity::LoadsCheckpoint)),
        (HidesKernels, meaning.context.is_under(Activity::RunsHiddenKernels)),
        (Grows, role.grows),
        (Leaks, role.leaks),
        (BuildsUnusedGraph, role.unused_graph),
    ]);
    if role.leaks {
        // A finding lists only its largest sites. The others are most likely a graph's.
        let place = stages.place(site);
        let listed =
            leaks.iter().find(|(_, growth)| growth.sites.iter().any(|one| one.place == place));
        let likely = listed.or(leaks.iter().find(|(_, growth)| growth.has_graph)).or(leaks.first());
        traits.extend(likely.map(|&(kind, _)| Trait::of_leak(kind)));
    }
    traits | of_operator(meaning.operator)
}
