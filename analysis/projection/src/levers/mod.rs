//! Each lever as a change to the plan's blocks.

mod input;
mod lifetimes;
mod optimizer;
mod precision;

use whyoom_model::digest::{Growth, Role};
use whyoom_rules::Kind;

use crate::{
    allocator::Settings,
    baseline::{Baseline, Variant},
    lever::Lever,
    plan::Planned,
};

impl Baseline {
    pub fn variant(&self, levers: &[Lever]) -> Variant<'_> {
        let mut variant = self.unchanged();
        let mut levers: Vec<&Lever> = levers.iter().collect();
        levers.sort_by_key(|lever| lever.order());
        for &lever in &levers {
            self.pull(lever, variant.blocks.to_mut());
            variant.blocks.to_mut().sort_by_key(|block| block.born);
            if let (Lever::Allocator(text), Some(settings)) = (lever, &mut variant.settings) {
                *settings =
                    Settings { tie_break: settings.tie_break.clone(), ..Settings::parse(text) };
            }
        }
        if !levers.is_empty() {
            variant.actions = self.plan.schedule(&variant.blocks).into();
        }
        variant
    }

    fn pull(&self, lever: &Lever, blocks: &mut Vec<Planned>) {
        match lever {
            Lever::Fix(Kind::GradInEval) => {
                self.drop_unused_graphs(blocks);
                // The inputs that those graphs saved go with them.
                if self.digest().growths.first().is_some_and(Growth::has_unused_graph) {
                    self.end_with_step(blocks, |block| {
                        self.site(block).leaks && block.role == Role::Inputs
                    });
                }
            }
            Lever::Fix(Kind::CarryOver) => self.drop_carried(blocks),
            Lever::Fix(_) => self.end_with_step(blocks, |block| self.site(block).leaks),
            Lever::Scope => self
                .end_with_step(blocks, |block| !self.site(block).grows && self.is_forward(block)),
            Lever::InPlace => self.run_in_place(blocks),
            Lever::Dataset(factor) => {
                let kept = blocks.iter_mut().filter(|block| {
                    self.site(block).leaks && block.died > self.plan.step_end(block)
                });
                kept.for_each(|block| block.bytes *= factor);
            }
            Lever::Input(factor) => self.resize_input(blocks, *factor),
            Lever::Checkpoint(modules) => self.checkpoint(blocks, modules),
            Lever::MixedPrecision => self.autocast(blocks),
            Lever::Optimizer(optimizer) => self.swap_optimizer(blocks, *optimizer),
            Lever::Allocator(_) => {}
        }
    }
}
