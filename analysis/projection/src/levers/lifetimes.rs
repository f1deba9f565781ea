//! Levers that free blocks sooner.

use std::collections::BTreeSet;

use std::collections::BTreeMap;

use whyoom_model::{digest::Role, facts};
use whyoom_trace::Phase;

use crate::{
    baseline::Baseline,
    maker::Trait,
    plan::{NEVER, Planned, TICK, Time},
    question::Refusal,
};

/// Whether a module is the chosen one, or a part of it. `encoder` chooses `net.encoder.0`.
fn is_inside(name: &str, chosen: &str) -> bool {
    format!(".{name}.").contains(&format!(".{chosen}."))
}

impl Baseline {
    /// The modules that are called so, or are of such a class.
    fn modules_named<'a>(&'a self, chosen: &'a str) -> Vec<&'a str> {
        let all = facts!(self.run.stages.catalog, Module);
        let of_class = all.filter(|module| &*module.class == chosen && !module.name.is_empty());
        of_class.map(|module| &*module.name).chain([chosen]).collect()
    }

    /// A name that matches nothing would read as "checkpointing does not help".
    pub fn check_modules(&self, chosen: &[String]) -> Result<(), Refusal> {
        let catalog = &self.run.stages.catalog;
        let sites = || self.plan.blocks.iter().map(|block| block.site);
        let called: BTreeSet<&str> = sites().map(|site| catalog.module(site)).collect();
        let is_called = |module: &&str| called.iter().any(|name| is_inside(name, module));
        let is_known = |chosen: &&String| self.modules_named(chosen).iter().any(is_called);
        let Some(unknown) = chosen.iter().find(|chosen| !is_known(chosen)) else { return Ok(()) };
        let known: BTreeSet<&str> = sites().map(|site| catalog.outer_module(site)).collect();
        let known =
            known.into_iter().filter(|name| !name.is_empty()).take(8).map(String::from).collect();
        Err(Refusal::UnknownModule { name: unknown.clone(), known })
    }

    pub(super) fn end_with_step(&self, blocks: &mut [Planned], chosen: impl Fn(&Planned) -> bool) {
        blocks
            .iter_mut()
            .filter(|block| chosen(block))
            .for_each(|block| block.died = block.died.min(self.plan.step_end(block)));
    }

    /// Without a graph, a result lives until the next layer has made its own.
    pub(super) fn drop_unused_graphs(&self, blocks: &mut [Planned]) {
        let mut next_birth = NEVER;
        for block in blocks
            .iter_mut()
            .rev()
            .filter(|block| block.is(Trait::UnusedGraph) && block.role != Role::Workspaces)
        {
            block.died =
                block.died.min(next_birth.saturating_add(1)).min(self.plan.step_end(block));
            if self.follows_batch(block) {
                next_birth = block.born;
            }
        }
    }

    /// A checkpoint goes before the first step, and a retained graph during its backward call.
    pub(super) fn drop_carried(&self, blocks: &mut [Planned]) {
        let loaded =
            |block: &Planned| block.role == Role::SetUp && block.is(Trait::LoadsCheckpoint);
        self.end_with_step(blocks, loaded);
        let retains = self.run.digest.autograd.retaining_call().is_some();
        for step in
            blocks.chunk_by_mut(|a, b| a.step == b.step).filter(|step| step[0].step.is_some())
        {
            let end = self.plan.step_end(&step[0]);
            let last_backward = step
                .iter()
                .rposition(|block| block.phase == Phase::Backward)
                .map_or(0, |at| at + 1);
            let from = step[..last_backward]
                .iter()
                .rposition(|block| block.phase != Phase::Backward)
                .map_or(0, |at| at + 1);
            let gradients: Vec<_> = step[from..last_backward]
                .iter()
                .filter(|block| retains && self.follows_batch(block))
                .map(|block| block.born)
                .collect();
            let carried = |block: &&mut Planned| {
                self.is_forward(block) && block.died >= end && !block.is(Trait::Grows)
            };
            let mut dead: Vec<&mut Planned> = step.iter_mut().filter(carried).collect();
            let count = dead.len();
            // Backward frees what was saved in the reverse order, at about the pace that it allocates.
            for (index, block) in dead.iter_mut().rev().enumerate() {
                let freed = gradients
                    .get(
                        ((index + 1) * gradients.len() / count)
                            .min(gradients.len().saturating_sub(1)),
                    )
                    .filter(|_| block.role == Role::Activations);
                block.died = freed.map_or(end, |born| born + 1);
            }
        }
    }

    /// The activation's result takes its input's place.
    pub(super) fn run_in_place(&self, blocks: &mut [Planned]) {
        const LOOK_BACK: usize = 8;
        for index in 0..blocks.len() {
            let result = blocks[index];
            if result.phase != Phase::Forward || !result.is(Trait::CanRunInPlace) {
                continue;
            }
            let mut earlier = blocks[index.saturating_sub(LOOK_BACK)..index].iter_mut().rev();
            if let Some(input) =
                earlier.find(|block| block.bytes == result.bytes && block.died > result.born)
            {
                (input.died, input.role) = (input.died.max(result.died), result.role);
                blocks[index].bytes = 0.0;
            }
        }
    }

    /// What a module saves is freed as it goes, and made again when backward reaches it.
    pub(super) fn checkpoint(&self, blocks: &mut Vec<Planned>, modules: &[String]) {
        let has_layers = blocks.iter().any(|block| block.is(Trait::InLayer));
        let chosen: Vec<&str> = modules.iter().flat_map(|name| self.modules_named(name)).collect();
        let segment = |block: &Planned| match modules {
            [] => Some(block.segment as usize)
                .filter(|&part| part > 0 && block.is(Trait::InLayer) == has_layers),
            _ => chosen
                .iter()
                .position(|module| is_inside(self.run.stages.catalog.module(block.site), module)),
        };
        let mut recomputed: BTreeMap<Time, Vec<Planned>> = BTreeMap::new();
        for call in blocks.chunk_by_mut(|a, b| a.phase == b.phase && segment(a) == segment(b)) {
            let output = call.iter().rposition(|block| {
                self.follows_batch(block) && block.died > call[call.len() - 1].born + 8 * TICK
            });
            let (Some(output), Some(_), Phase::Forward) =
                (output, segment(&call[0]), call[0].phase)
            else {
                continue;
            };
            let end = call[call.len() - 1].born;
            let is_saved = |block: &Planned| {
                block.role == Role::Activations
                    && block.died > end + 8 * TICK
                    && !block.is(Trait::Leaks)
            };
            let Some(needed) =
                call[..output].iter().filter(|block| is_saved(block)).map(|block| block.died).min()
            else {
                continue;
            };
            let mut again = vec![Planned {
                born: needed - 1,
                died: needed,
                phase: Phase::Backward,
                ..call[output]
            }];
            for index in (0..output).filter(|&index| is_saved(&call[index])).collect::<Vec<_>>() {
                // All are alive together until backward frees the first of them.
                again.push(Planned { born: needed - 1, phase: Phase::Backward, ..call[index] });
                call[index].died = call.get(index + 2).map_or(end, |later| later.born) + 1;
            }
            // In a run that died, all calls end at one instant. Backward would take them in turn.
            let total = |blocks: &[Planned]| blocks.iter().map(|block| block.bytes).sum::<f64>();
            let largest = recomputed.entry(needed).or_default();
            if total(&again) > total(largest) {
                *largest = again;
            }
        }
        recomputed.remove(&NEVER);
        blocks.extend(recomputed.into_values().flatten());
    }
}
