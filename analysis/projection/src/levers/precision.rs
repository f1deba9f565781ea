//! Mixed precision: which blocks autocast halves, and which copies it adds.

use whyoom_model::digest::Role;
use whyoom_semantics::Precision;
use whyoom_trace::{Dtype, Phase};

use crate::{
    baseline::Baseline,
    plan::{NEVER, Planned},
};

impl Baseline {
    pub(super) fn autocast(&self, blocks: &mut Vec<Planned>) {
        let tables = self.run.stages.catalog.tables();
        let is_float32 = |block: &Planned| tables.shape(block.shape).dtype == Dtype::FLOAT32;
        let in_steps = || {
            blocks.iter().filter(|block| self.is_forward(block) && block.role == Role::Activations)
        };
        let halves = |block: &&Planned| tables.shape(block.shape).dtype.bytes() == Some(2);
        if in_steps().filter(halves).count() * 4 > in_steps().count() {
            return;
        }
        let weights: f64 = blocks
            .iter()
            .filter(|block| block.role == Role::Parameters && block.died == NEVER)
            .map(|block| block.bytes)
            .sum();
        let mut copies = Vec::new();
        for step in
            blocks.chunk_by_mut(|a, b| a.step == b.step).filter(|step| step[0].step.is_some())
        {
            // Half-precision copies of the weights are saved for backward, like activations.
            let forward = step.iter().find(|block| block.role == Role::Activations);
            let backward = step
                .iter()
                .filter(|block| block.phase == Phase::Backward)
                .map(|block| block.born)
                .collect::<Vec<_>>();
            if let Some((first, &halfway)) = forward.zip(backward.get(backward.len() / 2)) {
                copies.push(Planned {
                    bytes: weights / 2.0,
                    died: halfway + 1,
                    origin: self.constant_origin(),
                    ..*first
                });
            }
            // The last result in each precision, which the next operator may have to convert.
            let mut last: Option<(usize, bool)> = None;
            for index in 0..step.len() {
                let block = step[index];
                if !is_float32(&block)
                    || !self.follows_batch(&block)
                    || block.role == Role::Inputs
                    || self.dims(&block).len() < 2
                {
                    continue;
                }
                let wanted = self.operator(&block).autocast;
                let (wants_half, wants_full) =
                    (wanted == Precision::Half, wanted == Precision::Full);
                let is_half = !wants_full
                    && (wants_half
                        || block.phase == Phase::Backward
                        || last.is_some_and(|(_, half)| half));
                if is_half {
                    step[index].bytes /= 2.0;
                }
                if block.phase != Phase::Forward
                    || block.bytes < step[last.map_or(index, |(at, _)| at)].bytes / 16.0
                {
                    continue;
                }
                // A converted input is saved in place of the original.
                if let Some((input, _)) = last.filter(|&(at, half)| {
                    half != is_half && (wants_half || wants_full) && step[at].site != block.site
                }) {
                    let original = step[input];
                    copies.push(Planned {
                        born: block.born - 1,
                        bytes: original.bytes * if is_half { 0.5 } else { 2.0 },
                        ..original
                    });
                    if !self.operator(&original).saves_result {
                        step[input].died = original.died.min(block.born + 1);
                    }
                }
                last = Some((index, is_half));
            }
        }
        blocks.extend(copies);
    }

    /// A block whose scaling is constant, for a lever's own blocks that are.
    fn constant_origin(&self) -> usize {
        self.scalings.iter().position(|scaling| scaling.most == 0).unwrap_or(0)
    }
}
