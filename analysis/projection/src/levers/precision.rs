//! Mixed precision: which blocks autocast halves, and which copies it adds.

use whyoom_model::digest::Role;
use whyoom_trace::{Dtype, Phase};

use crate::{baseline::Baseline, maker::Trait, plan::Planned};

/// A result this many times smaller than the one before it is a statistic, and no layer's output.
const STATISTIC: f64 = 16.0;

impl Baseline {
    fn is_activation(&self, block: &Planned) -> bool {
        self.dtype(block).is_floating() && self.follows_batch(block) && self.dims(block).len() > 1
    }

    /// The indexes of a forward pass's results, in the order in which data flows through them.
    fn results(&self, step: &[Planned]) -> Vec<usize> {
        let mut all: Vec<usize> = Vec::new();
        for (index, block) in step
            .iter()
            .enumerate()
            .filter(|(_, block)| block.phase == Phase::Forward && self.is_activation(block))
        {
            if all.last().is_none_or(|&last| {
                self.elements(block) * STATISTIC > self.elements(&step[last])
                    || block.is(Trait::RunsInHalf)
            }) {
                all.push(index);
            }
        }
        all
    }

    /// Each result that linear layers read, and how many do. Queries, keys and values come in a
    /// row. A gated unit's two layers have the same shape, with an activation between them.
    pub(super) fn inputs_of_layers(&self, step: &[Planned]) -> Vec<(usize, usize)> {
        let (results, mut inputs) = (self.results(step), Vec::<(usize, usize)>::new());
        let at = |nth: usize| &step[results[nth]];
        for nth in (1..results.len()).filter(|&nth| at(nth).is(Trait::IsLinear)) {
            let is_gated = nth > 2
                && at(nth - 2).is(Trait::IsLinear)
                && at(nth - 2).shape == at(nth).shape
                && self.elements(at(nth - 3)) < self.elements(at(nth));
            match inputs.last_mut() {
                Some((_, readers)) if at(nth - 1).is(Trait::IsLinear) || is_gated => *readers += 1,
                _ => inputs.push((results[nth - 1], 1)),
            }
        }
        inputs
    }

    pub(super) fn autocast(&self, blocks: &mut Vec<Planned>) {
        let products = || {
            blocks.iter().filter(|block| block.is(Trait::RunsInHalf) && self.is_activation(block))
        };
        let is_full = |block: &Planned| self.dtype(block) == Dtype::FLOAT32;
        if 2 * products().filter(|block| is_full(block)).count() <= products().count() {
            return;
        }
        let weights: Vec<Planned> =
            self.weights(blocks).filter(|weight| is_full(weight)).copied().collect();
        let mut copies = Vec::new();
        for step in
            blocks.chunk_by_mut(|a, b| a.step == b.step).filter(|step| step[0].step.is_some())
        {
            copies.extend(self.copies_of_weights(step, &weights));
            let readers = self.inputs_of_layers(step);
            let mut last: Option<(usize, bool)> = None;
            for index in self.results(step) {
                let block = step[index];
                // A stream of tokens starts in float32, and adding to it keeps it so.
                let stays = block.is(Trait::RunsInFull)
                    || (block.is(Trait::Adds) && self.dims(&block).len() == 3);
                let is_half =
                    !stays && (block.is(Trait::RunsInHalf) || last.is_some_and(|(_, half)| half));
                let converts =
                    block.is(if is_half { Trait::RunsInHalf } else { Trait::RunsInFull });
                if let Some((input, _)) = last.filter(|&(_, half)| converts && half != is_half) {
                    // A converted input is saved in place of the original.
                    let original = step[input];
                    let count =
                        readers.iter().find(|(at, _)| *at == input).map_or(1, |&(_, count)| count);
                    let mut copy = Planned { born: block.born - 1, ..original };
                    copy.resize(if is_half { 0.5 * count as f64 } else { 2.0 });
                    if block.is(Trait::SavesResult) {
                        copy.died = copy.died.min(block.born + 1);
                    }
                    copies.push(copy);
                    if !original.is(Trait::SavesResult) && original.role == Role::Activations {
                        step[input].died = original.died.min(block.born + 1);
                    }
                }
                if is_half && is_full(&block) {
                    step[index].resize(0.5);
                }
                last = Some((index, is_half));
            }
            let is_gradient = |block: &&mut Planned| {
                block.phase == Phase::Backward && is_full(block) && self.is_activation(block)
            };
            step.iter_mut()
                .filter(is_gradient)
                .filter(|block| !block.is(Trait::RunsInFull))
                .for_each(|block| block.resize(0.5));
            copies.extend(self.transposing_workspaces(step));
        }
        blocks.extend(copies);
    }

    /// They are made as forward goes, saved like activations, and freed as backward comes back.
    fn copies_of_weights(&self, step: &[Planned], weights: &[Planned]) -> Vec<Planned> {
        let in_phase = |phase| {
            step.iter()
                .filter(move |block| block.phase == phase && block.is(Trait::RunsInHalf))
                .collect::<Vec<_>>()
        };
        let (forward, backward) = (in_phase(Phase::Forward), in_phase(Phase::Backward));
        let copy = |(nth, weight): (usize, &Planned)| {
            let user = forward.get(nth * forward.len() / weights.len())?;
            let freer = backward
                .get((weights.len() - 1 - nth) * backward.len() / weights.len())
                .or(forward.last())?;
            Some(Planned {
                bytes: weight.bytes / 2.0,
                born: user.born - 1,
                died: freer.born + 1,
                origin: weight.origin,
                shape: weight.shape,
                role: Role::Activations,
                doubt: 0.0,
                segment: 0,
                ..**user
            })
        };
        weights.iter().enumerate().filter_map(copy).collect()
    }

    /// cuDNN transposes a half-precision convolution's input and output, taken to be of one size.
    fn transposing_workspaces(&self, step: &[Planned]) -> Vec<Planned> {
        let convolutions = step.iter().filter(|block| {
            block.is(Trait::Convolves) && self.is_activation(block) && self.settings.is_some()
        });
        let workspace = |block: &Planned| Planned {
            role: Role::Workspaces,
            bytes: 2.0 * block.bytes,
            doubt: 0.0,
            born: block.born + 1,
            died: block.born + 2,
            ..*block
        };
        convolutions.map(workspace).collect()
    }
}
