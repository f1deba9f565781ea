//! How the program is set up, as far as that decides which remedies it can take.

use rustc_hash::FxHashMap;
use whyoom_semantics::{Activity, Precision, is_launcher};
use whyoom_trace::{Dtype, Feature, Phase, Result, StackId, records};

use super::worst::MOST_EVENTS;
use crate::{
    breakdown::Role,
    facts,
    ledger::{self, Change},
    stages::Stages,
};

records! {
    pub struct Program {
        pub features: Vec<Feature>,
        /// The type that holds most of the weights' bytes.
        pub weights: Dtype,
        /// Its layers compute in 16 bits, although its weights are float32.
        pub autocasts: bool,
        pub checkpoints: bool,
        /// It is an installed command, such as `yolo train`, so its user has no line to change.
        pub has_no_own_code: bool,
    }
}

impl Program {
    pub(super) fn find(stages: &Stages) -> Result<Self> {
        let (catalog, tables) = (&stages.catalog, stages.catalog.tables());
        let device = stages.lifetimes.devices.first();
        let end = device.and_then(|it| it.steps.first.first()).map_or(u64::MAX, |step| step.end);
        let mut computes_in_half = false;
        let events = 0..end.min(MOST_EVENTS).min(catalog.trace.end());
        let replayed = ledger::replay(&catalog.trace, events, |_, change, _| {
            if let Change::Alloc { block, .. } = change {
                let (site, dtype) = (&stages.sites[block.site], tables.shape(block.shape).dtype);
                computes_in_half |= site.phase == Phase::Forward
                    && site.operator.autocast == Precision::Half
                    && dtype.is_half();
            }
        })?;
        let mut bytes = FxHashMap::<Dtype, u64>::default();
        for block in device.map_or(Vec::new(), |it| replayed.ledger.blocks_on(it.device)) {
            if stages.first_role(&block) == Role::Parameters {
                *bytes.entry(tables.shape(block.shape).dtype).or_default() += block.size;
            }
        }
        let most = bytes.into_iter().max_by_key(|&(dtype, bytes)| (bytes, dtype.0));
        let weights = most.map_or(Dtype::UNKNOWN, |(dtype, _)| dtype);
        let mut features: Vec<Feature> = facts!(catalog, Feature).copied().collect();
        features.sort();
        features.dedup();
        let stacks = (1..tables.stacks.len() as u32).map(StackId);
        let is_users = |at: StackId| {
            !catalog.is_library(at) && !is_launcher(tables.text(tables.frame(at).file))
        };
        Ok(Program {
            features,
            weights,
            autocasts: computes_in_half && weights == Dtype::FLOAT32,
            checkpoints: stages.sites.any_under(Activity::Checkpoints),
            has_no_own_code: stacks.len() > 0 && !stacks.clone().any(is_users),
        })
    }
}
