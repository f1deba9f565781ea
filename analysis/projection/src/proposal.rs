//! The least invasive combination of changes that makes a run fit.
//!
//! Changes are added, mildest first, until it fits. Each earlier one is then dropped if it is not needed.

use serde::{Deserialize, Serialize};
use whyoom_model::digest::Digest;
use whyoom_rules::{Case, Kind};
use whyoom_semantics::Framework;

use crate::{
    effects::has_bfloat16,
    gpus::GPUS,
    lever::{Lever, Optimizer, Weights},
    projector::Projector,
    question::Question,
    scaling::Estimate,
};

/// What is kept free beside the levers' allowances, for a cache that fragments differently.
const SPARE: f64 = 0.03;
const LORA_RANK: u64 = 16;
const LARGEST_DIVIDED: u64 = 1 << 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    pub levers: Vec<Lever>,
    pub recorded_batch_size: Option<u64>,
    /// With [`Lever::Accumulation`], it divides the recorded one.
    pub batch_size: Option<u64>,
    pub peak_allocated: u64,
    pub capacity: u64,
    /// Nothing fits the capacity, and these changes fit this GPU.
    pub other_gpu: Option<String>,
    /// Nothing fits any GPU. The changes are all that there are.
    pub is_hopeless: bool,
    /// The run died early, and the rest of its step is a cautious guess.
    pub is_guessed: bool,
    /// A smaller batch then changes the statistics.
    pub normalizes_batch: bool,
    /// A smaller batch then gives each sample fewer others to be compared with.
    pub compares_samples: bool,
    /// Those of the levers that change this program's results.
    pub changing_results: Vec<Lever>,
}

#[derive(Clone, PartialEq)]
enum Change {
    Pull(Lever),
    SmallerBatch,
}

/// And not adapters alone, which PEFT keeps in float32.
pub fn trains_all_weights(digest: &Digest, levers: &[Lever]) -> bool {
    let has_adapters =
        digest.uses(Framework::Peft) || levers.iter().any(|lever| matches!(lever, Lever::Lora(_)));
    digest.training_steps > 0 && !has_adapters
}

impl Projector {
    fn changes(&self) -> Vec<Change> {
        let digest = &self.baseline.run.digest;
        let trains = digest.training_steps > 0;
        let fixes = self.levers().into_iter().filter(|lever| matches!(lever, Lever::Fix(_)));
        let found = whyoom_rules::find(digest, None);
        let is_fragmented = found.iter().any(|one| one.kind() == Kind::Fragmentation)
            && digest.can_expand_segments();
        let expandable = is_fragmented.then(|| Lever::Allocator("expandable_segments:True".into()));
        let mildest = fixes.chain(expandable).chain([Lever::Checkpoint(Vec::new())]);
        let later = [Lever::FusedAttention, Lever::ChunkedLoss]
            .into_iter()
            .filter(|lever| trains || *lever != Lever::ChunkedLoss);
        let invasive = match trains {
            true => vec![
                Lever::MixedPrecision,
                Lever::Optimizer(Optimizer::Adam8bit),
                Lever::Lora(LORA_RANK),
                Lever::Weights(Weights::Bf16),
                Lever::Weights(Weights::Nf4),
            ],
            false => [Weights::Bf16, Weights::Int8, Weights::Nf4].map(Lever::Weights).into(),
        };
        let smaller = (self.baseline.batch > 1).then_some(Change::SmallerBatch);
        mildest
            .map(Change::Pull)
            .chain(smaller)
            .chain(later.chain(invasive).map(Change::Pull))
            .collect()
    }

    /// With the largest batch that the changes allow, if they fit.
    fn attempt(&self, changes: &[Change], question: &Question) -> Option<Proposal> {
        let (baseline, (capacity, outside)) = (&self.baseline, self.room(question));
        let (shrinks, trains) =
            (changes.contains(&Change::SmallerBatch), baseline.run.digest.training_steps > 0);
        let pulled = changes.iter().filter_map(|change| {
            if let Change::Pull(lever) = change { Some(lever.clone()) } else { None }
        });
        let mut levers: Vec<Lever> =
            pulled.chain((shrinks && trains).then_some(Lever::Accumulation)).collect();
        // In its place there would be float16, in which Adam's first step makes most weights NaN.
        let digest = &baseline.run.digest;
        if trains_all_weights(digest, &levers)
            && has_bfloat16(digest, question.gpu.as_deref()) == Some(false)
        {
            levers.retain(|lever| *lever != Lever::Weights(Weights::Bf16));
        }
        let all = levers.clone();
        levers.retain(|lever| baseline.check(lever, &all).is_ok());
        let variant = baseline.variant(&levers);
        levers.retain(|lever| !variant.idle.contains(lever));
        // The levers' errors have nothing to do with each other, so they add as squares.
        let doubt = levers.iter().map(|lever| lever.error().powi(2)).sum::<f64>().sqrt();
        let room = capacity?.saturating_sub(outside);
        let safe = (room as f64 * (1.0 - SPARE - doubt)) as u64;
        let estimate = if baseline.is_unfinished() { Estimate::Unfinished } else { self.trusted() };
        let largest = if shrinks {
            self.largest(&variant, estimate, safe, room)?.min(baseline.batch - 1)
        } else {
            baseline.batch
        };
        let mut sizes =
            (if shrinks { 1 } else { largest }..=largest).rev().take(LARGEST_DIVIDED as usize);
        let batch = sizes.find(|&size| {
            (!trains || baseline.batch.is_multiple_of(size))
                && (!shrinks || size.is_multiple_of(digest.replicas()))
                && self.gets_through(&variant, size, estimate, safe, room)
        })?;
        (shrinks || !levers.is_empty() || question.gpu.is_some()).then(|| Proposal {
            recorded_batch_size: baseline.knows_batch.then_some(baseline.batch),
            batch_size: baseline.knows_batch.then_some(batch),
            peak_allocated: baseline
                .replay(&variant, batch, estimate, room)
                .map_or(0, |outcome| outcome.allocated),
            capacity: capacity.unwrap_or(0),
            is_guessed: baseline.is_lower_bound(),
            normalizes_batch: self.normalizes_batch(),
            compares_samples: self.compares_samples(),
            changing_results: levers.iter().filter(|it| !self.keeps_results(it)).cloned().collect(),
            levers,
            ..Proposal::default()
        })
    }

    fn mildest(&self, question: &Question) -> Option<Proposal> {
        let all = self.changes();
        let (count, mut best) = (0..=all.len())
            .find_map(|count| Some((count, self.attempt(&all[..count], question)?)))?;
        let mut kept = all[..count].to_vec();
        for index in (0..count.saturating_sub(1)).rev() {
            // A leak is fixed in any case, since it would fill the device later.
            if !matches!(kept[index], Change::Pull(Lever::Fix(_))) {
                let without = [&kept[..index], &kept[index + 1..]].concat();
                if let Some(proposal) = self.attempt(&without, question) {
                    (kept, best) = (without, proposal);
                }
            }
        }
        Some(best)
    }

    /// `None` if the run fits, or if the capacity is unknown.
    pub fn propose(&self, question: &Question) -> Option<Proposal> {
        let (baseline, capacity) = (&self.baseline, self.room(question).0?);
        let is_short = match question.gpu {
            Some(_) => {
                self.project(&Question { levers: Vec::new(), batch_size: None, ..question.clone() })
                    .ok()?
                    .fits
                    != Some(true)
            }
            None => {
                Case::new(&baseline.run.digest, baseline.digest(), question.capacity).falls_short()
            }
        };
        if !is_short {
            return None;
        }
        self.mildest(question).or_else(|| {
            let mut larger: Vec<_> =
                GPUS.into_iter().filter(|gpu| gpu.capacity > capacity).collect();
            larger.sort_by_key(|gpu| gpu.capacity);
            let on = |name: &str| Question { gpu: Some(name.into()), ..Question::default() };
            let first = larger
                .partition_point(|gpu| self.attempt(&self.changes(), &on(gpu.name)).is_none());
            let found = larger.get(first).and_then(|gpu| {
                Some(Proposal {
                    other_gpu: Some(gpu.name.into()),
                    capacity,
                    ..self.mildest(&on(gpu.name))?
                })
            });
            found.or(Some(Proposal { capacity, is_hopeless: true, ..Proposal::default() }))
        })
    }
}
