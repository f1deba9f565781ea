//! What a projection takes for granted, in words.

use whyoom_trace::Origin;

use super::{Lever, Projection, Projector, Question, gpus};
use crate::{
    findings::{self, Severity},
    words::{self, code, list, number, size},
};

/// A spread between the laws' extremes that is worth a second run to settle.
const WIDE: f64 = 1.1;
/// Less is a few scalars, which fill no device.
const SMALLEST_LEAK_PER_STEP: f64 = 4096.0;

impl Projector {
    /// `spread` is the peak under the least and the most that the laws allow.
    pub(super) fn assumptions(
        &self,
        question: &Question,
        projection: &Projection,
        spread: (u64, u64),
    ) -> Vec<String> {
        let (digest, device) = (&self.analysis.digest, self.digest());
        let mut all = Vec::new();
        if self.plan.is_cut {
            all.push("Only the first million allocations were replayed, so every figure is a lower bound.".into());
        } else if self.is_lower_bound() {
            all.push("The run died before its largest step had ended, so every figure is a lower bound, and the largest batch an upper one. Record a smaller batch for a real answer.".into());
        }
        all.push(match self.knows_batch {
            true => format!("The recorded batch size is {}. If that is wrong, so is everything here: correct it.", number(self.batch)),
            false => "The recorded batch size is unknown, so only the recorded size is shown.".into(),
        });
        if !self.paired_with.is_empty() {
            all.push(format!(
                "Call sites were compared with batch size {}.",
                list(self.paired_with.iter().map(|&batch| number(batch)))
            ));
        }
        if words::ratio(spread.1, spread.0) > WIDE {
            let prime = (self.batch + 1..).find(|&size| {
                size > 2 && (2..size).take_while(|by| by * by <= size).all(|by| size % by != 0)
            });
            all.push(format!(
                "Some dimensions may be the batch or a fixed size, which one trace cannot tell apart. A second run at batch size {} settles it: pass both traces.",
                number(prime.unwrap_or(self.batch))
            ));
        }
        if device.usual.as_ref().is_some_and(|usual| usual.inputs_vary) {
            all.push("Input shapes vary, so this projects the worst recorded step. A larger batch may meet a longer input.".into());
        }
        all.extend(self.leak(question, projection));
        all.push(match (digest.environment.origin, &self.settings) {
            (Origin::Hooks, Some(_)) => "cuDNN's workspaces are taken to grow with the batch. That is unverified on a real GPU.".into(),
            (Origin::Hooks, None) => "This was recorded on the CPU. A GPU's kernels need other scratch memory, and its allocator rounds and caches.".into(),
            _ => "This file has sizes and no shapes, so what grows with the batch is a guess. `whyoom run` records shapes.".into(),
        });
        let ignored = self.settings.iter().flat_map(|settings| &settings.ignored);
        all.extend(
            ignored
                .map(|setting| format!("The allocator setting {} is not modelled.", code(setting))),
        );
        if projection.capacity.is_some() {
            let is_assumed = question.gpu.is_some()
                || (self.settings.is_none() && projection.outside == gpus::CONTEXT);
            all.push(match device.outside {
                _ if is_assumed => format!(
                    "The CUDA context is assumed to take {}, and other processes nothing.",
                    size(gpus::CONTEXT)
                ),
                Some(_) => {
                    format!("{} is used outside PyTorch, as measured.", size(projection.outside))
                }
                None => "Nothing is counted outside PyTorch, since none was measured.".into(),
            });
        }
        let estimated = question.levers.iter().filter(|lever| lever.error() > 0.0);
        all.extend(estimated.map(|lever| {
            format!(
                "The effect of \"{}\" is estimated to within {:.0}%.",
                lever.describe(),
                100.0 * lever.error()
            )
        }));
        all
    }

    fn leak(&self, question: &Question, projection: &Projection) -> Option<String> {
        let found = findings::find(&self.analysis.digest, None);
        let unfixed = found.iter().filter(|one| {
            one.kind.is_growth()
                && one.severity == Severity::Problem
                && !question.levers.contains(&Lever::Fix(one.kind))
        });
        let ratio = words::ratio(projection.batch_size.unwrap_or(1), self.batch);
        let per_step = unfixed.filter_map(|one| one.bytes_per_step).sum::<u64>() as f64 * ratio;
        if per_step < SMALLEST_LEAK_PER_STEP {
            return None;
        }
        let (steps, device) = (self.analysis.digest.steps as f64, self.digest());
        let (steps, extent) = match self.analysis.catalog.loader_batch_sizes().next() {
            Some(_) => (
                steps / ratio,
                "the recorded number of samples, which leak as much at any batch size",
            ),
            None => (steps, "the recorded number of steps"),
        };
        if !device.growths.iter().any(|one| one.lasts() && device.leaks(one)) {
            return Some(format!(
                "Memory piles up until it is released. The figures are for {extent}."
            ));
        }
        let spare = projection.capacity.map(|capacity| {
            capacity as f64 - projection.outside as f64 - projection.peak_allocated as f64
        });
        let until = spare.map(|spare| {
            format!(", until about step {}", number((steps + spare / per_step).max(1.0) as u64))
        });
        Some(format!(
            "Memory leaks, so a smaller batch only delays the OOM{}. The figures are for {extent}.",
            until.unwrap_or_default()
        ))
    }
}
