//! Each lever as a change to the plan's blocks.

mod input;
mod lifetimes;
mod optimizer;
mod precision;
mod results;
mod sharding;
mod weights;

pub use results::CHUNKS;
use whyoom_model::digest::{Growth, Role};
use whyoom_rules::Kind;
use whyoom_trace::Capability;

use crate::{
    allocator::Settings,
    baseline::{Baseline, Variant},
    lever::{Lever, Weights},
    maker::Trait,
    plan::Planned,
    question::{Need, Refusal},
};

impl Baseline {
    /// A lever that this trace lacks the facts for would otherwise read as "it does not help".
    pub fn check(&self, lever: &Lever, others: &[Lever]) -> Result<(), Refusal> {
        let digest = &self.run.digest;
        let (lengths, trains) = (digest.axes.lengths().len(), digest.training_steps > 0);
        let has_weights = self.weights(&self.plan.blocks).next().is_some();
        let is_frozen =
            self.has_frozen_weights() || others.iter().any(|one| matches!(one, Lever::Lora(_)));
        let need = match lever {
            Lever::Allocator(text) => return Settings::check(text).map_err(Refusal::BadSetting),
            Lever::Fix(_) | Lever::Scope | Lever::Dataset(_) => return Ok(()),
            Lever::Optimizer(_)
            | Lever::Lora(_)
            | Lever::Accumulation
            | Lever::Checkpoint(_)
            | Lever::Shard { .. }
                if !trains =>
            {
                Need::Training
            }
            Lever::Optimizer(_) | Lever::Accumulation | Lever::Shard { .. } if !has_weights => {
                Need::Weights
            }
            Lever::Optimizer(_) | Lever::Accumulation => return Ok(()),
            _ if !digest.environment.has(Capability::Shapes) => Need::Shapes,
            Lever::Checkpoint(modules) if !modules.is_empty() && self.is_nameless() => Need::Names,
            Lever::Checkpoint(modules) => return self.check_modules(modules),
            Lever::Input(_) if lengths == 0 => Need::Length,
            Lever::Tokens(_) if lengths != 1 => Need::Sequence,
            Lever::Side(_) if lengths < 2 => Need::Image,
            Lever::Weights(_) | Lever::Lora(_) if !has_weights => Need::Weights,
            Lever::Weights(Weights::Int8 | Weights::Nf4) if trains && !is_frozen => {
                Need::FrozenWeights
            }
            _ => return Ok(()),
        };
        Err(Refusal::Lacks { lever: lever.clone(), need })
    }

    pub fn variant(&self, levers: &[Lever]) -> Variant<'_> {
        let mut variant = self.unchanged();
        let mut levers: Vec<&Lever> = levers.iter().collect();
        levers.sort_by_key(|lever| lever.order());
        for &lever in &levers {
            if let (Lever::Allocator(text), Some(settings)) = (lever, &mut variant.settings) {
                *settings =
                    Settings { tie_break: settings.tie_break.clone(), ..Settings::parse(text) };
                continue;
            }
            let blocks = variant.blocks.to_mut();
            let footprint = |blocks: &[Planned]| {
                blocks.iter().map(|block| (block.bytes, block.died)).collect::<Vec<_>>()
            };
            let before = footprint(blocks);
            self.pull(lever, blocks);
            if footprint(blocks) == before {
                variant.idle.push(lever.clone());
            }
            blocks.sort_by_key(|block| block.born);
        }
        if !levers.is_empty() {
            variant.actions = self.plan.schedule(&variant.blocks).into();
        }
        variant
    }

    fn pull(&self, lever: &Lever, blocks: &mut Vec<Planned>) {
        let longest = self.run.digest.axes.lengths().into_iter().max().unwrap_or(1).max(1) as f64;
        match *lever {
            Lever::Fix(Kind::GradInEval) => {
                self.drop_unused_graphs(blocks);
                // The inputs that those graphs saved go with them.
                if self.digest().growths.first().is_some_and(Growth::has_unused_graph) {
                    self.end_with_step(blocks, |block| {
                        block.is(Trait::Leaks) && block.role == Role::Inputs
                    });
                }
            }
            Lever::Fix(Kind::CarryOver) => self.drop_carried(blocks),
            Lever::Fix(kind) => self.end_with_step(blocks, |block| block.is(Trait::of_leak(kind))),
            Lever::Scope => self
                .end_with_step(blocks, |block| !block.is(Trait::Grows) && self.is_forward(block)),
            Lever::InPlace => self.run_in_place(blocks),
            Lever::Dataset(factor) => {
                blocks
                    .iter_mut()
                    .filter(|block| self.is_leaked(block))
                    .for_each(|block| block.resize(factor));
            }
            Lever::Input(factor) => self.resize_input(blocks, factor),
            Lever::Tokens(length) | Lever::Side(length) => {
                self.resize_input(blocks, length as f64 / longest)
            }
            Lever::Checkpoint(ref modules) => self.checkpoint(blocks, modules),
            Lever::MixedPrecision => self.autocast(blocks),
            Lever::Optimizer(optimizer) => self.swap_optimizer(blocks, optimizer),
            Lever::Accumulation => self.accumulate(blocks),
            Lever::FusedAttention => self.fuse_attention(blocks),
            Lever::ChunkedLoss => self.chunk_loss(blocks),
            Lever::Weights(weights) => self.store_weights(blocks, weights),
            Lever::Lora(rank) => self.add_adapters(blocks, rank),
            Lever::Shard { gpus, stage } => self.shard(blocks, gpus, stage),
            Lever::Allocator(_) => {}
        }
    }
}
