//! Completes a run that died before training had all its state.
//!
//! Gradients and the optimizer's state follow from the parameters. The rest of an unfinished forward
//! pass does not, so it counts only towards the top of the range.

use whyoom_model::digest::Role;
use whyoom_semantics::state_per_parameter;
use whyoom_trace::Phase;

use crate::{
    baseline::Baseline,
    maker::Trait,
    plan::{NEVER, Planned, TICK},
    scaling::Scaling,
};

/// What backward has beside the saved tensors: the logits or the largest result, and its gradients.
const COPIES_IN_BACKWARD: f64 = 4.0;
/// For an optimizer that was not seen, Adam's.
const USUAL_STATE: u64 = 2;

impl Baseline {
    /// Whether a part of the step is a guess.
    pub(crate) fn is_unfinished(&self) -> bool {
        self.is_completed || self.plan.blocks.iter().any(|block| block.doubt > 0.0)
    }

    fn add(&mut self, blocks: Vec<(Planned, Scaling)>) {
        for (block, scaling) in blocks {
            self.plan.blocks.push(Planned { origin: self.scalings.len(), ..block });
            self.scalings.push(scaling);
        }
        self.plan.blocks.sort_by_key(|block| block.born);
    }

    pub(crate) fn complete(&mut self) {
        let died_at_once = self.fatal_oom().is_some_and(|oom| oom.moment.step == Some(0));
        if died_at_once && self.run.digest.training_steps == 0 {
            let added = self.rest_of_step(Phase::Forward);
            return self.add(added);
        }
        let Some(oom) =
            self.fatal_oom().filter(|oom| oom.to_come.is_some() || oom.moment.step == Some(1))
        else {
            return;
        };
        let (phase, is_first) = (oom.moment.phase, oom.moment.step == Some(0));
        let Some(&start) =
            self.plan.step_starts.first().filter(|_| self.run.digest.training_steps > 0)
        else {
            return;
        };
        let mut added = if is_first && phase != Phase::Optimizer {
            self.rest_of_step(phase)
        } else {
            Vec::new()
        };
        let end = self.plan.blocks.last().map_or(0, |block| block.born) + 2 * TICK;
        let is_state =
            |block: &Planned| block.role == Role::OptimizerState || block.phase == Phase::Optimizer;
        let has_stepped = self.fatal_oom().is_some_and(|oom| oom.to_come.is_none());
        for block in &mut self.plan.blocks {
            match block.role {
                // The second step has the state from its start.
                Role::OptimizerState if has_stepped => block.born = start + 1,
                _ if has_stepped => {}
                _ if is_state(block) => block.bytes = 0.0,
                Role::Activations | Role::Temporaries | Role::Gradients => {
                    block.died = block.died.min(end)
                }
                _ => {}
            }
        }
        if !has_stepped {
            added.extend(
                self.state(start + 1, end + TICK)
                    .into_iter()
                    .map(|block| (block, Scaling::CONSTANT)),
            );
        }
        self.add(added);
        self.plan.is_whole_run = false;
        self.is_completed = true;
    }

    /// Each trained weight's gradient, the optimizer's state, and what its update needs for a moment.
    fn state(&self, start: u64, end: u64) -> Vec<Planned> {
        let optimizers = self.run.digest.optimizers.iter();
        let known =
            optimizers.map(|name| state_per_parameter(name).unwrap_or(u64::from(&**name == "SGD")));
        let copies = known.max().unwrap_or(USUAL_STATE);
        let last = self.plan.step_starts.len().checked_sub(1);
        let mut added = Vec::new();
        for weight in self.weights(&self.plan.blocks).filter(|weight| !weight.is(Trait::IsFrozen)) {
            let made = Planned { phase: Phase::Optimizer, died: NEVER, step: last, ..*weight };
            let state = Planned { role: Role::OptimizerState, born: start, step: Some(0), ..made };
            added.extend((0..copies).map(|_| state));
            added.push(Planned {
                role: Role::Gradients,
                phase: Phase::Backward,
                born: end,
                ..made
            });
            added.extend((copies > 1).then_some(Planned {
                role: Role::Temporaries,
                born: end + 9 * TICK,
                ..made
            }));
        }
        added
    }

    /// The layers that were not reached are taken to save as much as those that were.
    fn rest_of_step(&mut self, phase: Phase) -> Vec<(Planned, Scaling)> {
        let model = &self.plan.model;
        let times = match phase {
            Phase::Backward => 1.0,
            _ => {
                model.modules.max(1) as f64
                    / model.modules_reached.clamp(1, model.modules.max(1)) as f64
            }
        };
        let in_step = |block: &&Planned| self.follows_batch(block) && block.step.is_some();
        let largest =
            self.plan.blocks.iter().filter(in_step).max_by(|a, b| a.bytes.total_cmp(&b.bytes));
        let Some((&largest, &last)) = largest.zip(self.plan.blocks.last()) else {
            return Vec::new();
        };
        // A model of tokens ends with a score for each, as many as its widest weight has rows.
        let embedding =
            self.plan.blocks.iter().filter(in_step).find(|block| block.is(Trait::Embeds));
        let widest = model.shapes.iter().filter(|dims| dims.len() == 2).map(|dims| dims[0]).max();
        let tokens = embedding
            .and_then(|block| Some(self.elements(block) / *self.dims(block).last()? as f64));
        // Generation, which has a cache, scores only its last token.
        let trains = self.run.digest.training_steps > 0;
        let generates = !trains && self.plan.blocks.iter().any(|block| block.role == Role::KvCache);
        let logits = tokens
            .filter(|_| !generates)
            .zip(widest)
            .map_or(0.0, |(tokens, rows)| tokens * rows as f64 * 4.0);
        let unseen = Planned {
            bytes: 0.0,
            doubt: COPIES_IN_BACKWARD * largest.bytes.max(logits),
            born: last.born + TICK,
            died: last.born + 2 * TICK,
            role: Role::Unknown,
            traits: Default::default(),
            segment: 0,
            ..largest
        };
        let scaling = self.scalings[largest.origin];
        for block in self
            .plan
            .blocks
            .iter_mut()
            .filter(|block| block.died == NEVER && block.is(Trait::InModel))
        {
            if block.role == Role::KvCache || (trains && block.role.is_per_step()) {
                block.doubt = block.bytes * (times - 1.0);
            }
        }
        vec![(unseen, scaling)]
    }
}
