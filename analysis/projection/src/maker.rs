//! What levers and scaling need to know of where a block comes from, without any name.

use whyoom_model::{digest::Growth, run::Run};
use whyoom_rules::{Cause, Kind};
use whyoom_semantics::{Activity, Precision};
use whyoom_trace::SiteId;

/// Shared traces store these bits, so they never change.
#[derive(Clone, Copy)]
pub enum Trait {
    Casts = 0,
    Convolves = 1,
    CanRunInPlace = 2,
    SavesResult = 3,
    /// Under autocast.
    RunsInHalf = 4,
    RunsInFull = 5,
    Adds = 6,
    /// It multiplies two activations, or takes a softmax, as attention does.
    Scores = 7,
    Embeds = 8,
    IsLinear = 9,
    NormalizesBatch = 10,
    InModel = 11,
    /// In one of a model's numbered layers.
    InLayer = 12,
    LoadsCheckpoint = 13,
    /// Its blocks pile up, bounded or not; and without a bound.
    Grows = 14,
    Leaks = 15,
    /// Which finding that leak is.
    RetainsGraphs = 16,
    Accumulates = 17,
    IsGarbage = 18,
    UnusedGraph = 19,
    /// Of a block: it is a weight that is not trained, or a buffer.
    IsFrozen = 20,
    /// Of a block: a step that is not replayed left it behind.
    IsLeftOver = 21,
    Attends = 22,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Traits(pub u32);

impl Traits {
    pub fn has(self, wanted: Trait) -> bool {
        self.0 >> wanted as u32 & 1 == 1
    }

    pub fn with(self, new: Trait, is_so: bool) -> Self {
        Traits(self.0 | u32::from(is_so) << new as u32)
    }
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
pub fn leaks(run: &Run) -> Vec<(Kind, &Growth)> {
    let found = whyoom_rules::find(&run.digest, None).into_iter();
    found
        .filter_map(|one| {
            if let Cause::Growth(growth, _) = one.cause { Some((one.kind(), growth)) } else { None }
        })
        .collect()
}

pub fn of_site(run: &Run, site: SiteId, leaks: &[(Kind, &Growth)]) -> Traits {
    use Trait::*;
    let stages = &run.stages;
    let (meaning, role) = (&stages.sites[site], &stages.roles.sites[site.index()]);
    let (op, context) = (meaning.operator, meaning.context);
    let mut all = vec![
        (Casts, op.casts),
        (Convolves, op.convolves),
        (CanRunInPlace, op.can_run_in_place),
        (SavesResult, op.saves_result),
        (RunsInHalf, op.autocast == Precision::Half),
        (RunsInFull, op.autocast == Precision::Full),
        (Adds, op.adds),
        (Scores, op.scores),
        (Attends, op.is_fused_attention),
        (Embeds, op.embeds),
        (IsLinear, op.is_linear),
        (NormalizesBatch, op.normalizes_batch),
        (InModel, context.in_model()),
        (InLayer, stages.catalog.is_in_layer(site)),
        (LoadsCheckpoint, context.is_under(Activity::LoadsCheckpoint)),
        (Grows, role.grows),
        (Leaks, role.leaks),
        (UnusedGraph, role.unused_graph),
    ];
    if role.leaks {
        // A finding lists only its largest sites. The others are most likely a graph's.
        let place = stages.place(site);
        let listed =
            leaks.iter().find(|(_, growth)| growth.sites.iter().any(|one| one.place == place));
        let likely = listed.or(leaks.iter().find(|(_, growth)| growth.has_graph)).or(leaks.first());
        all.extend(likely.map(|&(kind, _)| (Trait::of_leak(kind), true)));
    }
    all.into_iter().fold(Traits::default(), |traits, (one, is_so)| traits.with(one, is_so))
}
