//! The answer to `whyoom whatif`.

use serde_json::json;
use whyoom_model::digest::Digest;
use whyoom_projection::{
    Advice, Assumption, Contexts, Need, Obstacle, Projection, Proposal, Refusal, Saving,
};

use crate::{
    document::{Document, Format, Part},
    proposal,
    words::{self, code, count, lever, list, number, percent, size},
};

pub fn headline(projection: &Projection) -> String {
    let batch = projection
        .batch_size
        .map_or("The recorded batch".into(), |batch| format!("Batch size {}", number(batch)));
    let needs = format!(
        "needs {}{}",
        if projection.is_lower_bound { "at least " } else { "" },
        size(projection.peak_allocated)
    );
    match (projection.fits, projection.capacity) {
        (Some(true), Some(capacity)) => format!("{batch} {needs}, and fits in {}", size(capacity)),
        (Some(false), Some(capacity)) => {
            format!("{batch} {needs}, and does not fit in {}", size(capacity))
        }
        _ => format!("{batch} {needs}"),
    }
}

pub fn figures(projection: &Projection, advice: Option<&Advice>) -> Vec<(&'static str, String)> {
    let [low, high] = projection.peak_allocated_range;
    let mut lines = vec![(
        "Allocated",
        format!(
            "{} ({} to {}), in {}",
            size(projection.peak_allocated),
            size(low),
            size(high),
            words::phase(projection.phase)
        ),
    )];
    if !projection.device.is_host() {
        lines.push((
            "Reserved",
            format!("{}, if there is room for it", size(projection.peak_reserved)),
        ));
    }
    lines.extend(projection.obstacle.map(|obstacle| ("Why not", why_not(projection, obstacle))));
    lines.extend(advice.map(|advice| {
        let largest = match (advice.largest_batch_size, projection.capacity, projection.batch_size)
        {
            (Some(largest), ..) => format!(
                "{}{}",
                if projection.is_lower_bound { "at most " } else { "" },
                number(largest)
            ),
            (_, None, _) => "unknown without a capacity or a GPU's name".into(),
            (.., None) => "unknown without the recorded batch size".into(),
            _ if advice.peaks.is_empty() => {
                "unknown: this file does not show what grows with the batch".into()
            }
            _ if advice.is_unbounded => "any: nothing here grows with the batch".into(),
            _ => "none: not even batch size 1 fits".into(),
        };
        ("Largest batch", largest)
    }));
    lines.extend(advice.and_then(|advice| advice.accumulation).map(|(batch, steps)| {
        (
            "Accumulation",
            format!(
                "batch size {} over {} keeps the effective batch of {}",
                number(batch),
                count(steps, "step"),
                number(batch * steps)
            ),
        )
    }));
    lines
}

fn why_not(projection: &Projection, obstacle: Obstacle) -> String {
    match obstacle {
        Obstacle::Outside if projection.outside > 0 => {
            format!("{} of the device is taken outside PyTorch", size(projection.outside))
        }
        Obstacle::Outside => "the recorded run itself needed more".into(),
        Obstacle::Fragmentation => {
            "the cache fragments, and has no block for a large request".into()
        }
        Obstacle::TooTight => "it would leave next to nothing to spare".into(),
        Obstacle::RanOut => "the recorded run ran out with this much room".into(),
    }
}

/// Peaks by batch size and context length.
pub fn contexts(Contexts { tokens, rows }: &Contexts) -> Part {
    let header = tokens.iter().map(|&length| format!("{} tokens", number(length)));
    let cell = |&(peak, fits): &(u64, Option<bool>)| {
        format!("{}{}", size(peak), if fits == Some(false) { " ✗" } else { "" })
    };
    let rows = rows
        .iter()
        .map(|(batch, cells)| [number(*batch)].into_iter().chain(cells.iter().map(cell)).collect());
    Part::Table(
        [["Batch".to_owned()].into_iter().chain(header).collect()]
            .into_iter()
            .chain(rows)
            .collect(),
    )
}

pub fn render(
    projection: &Projection,
    advice: &Advice,
    savings: &[Saving],
    plan: Option<(&Digest, &Proposal)>,
    format: Format,
) -> String {
    let assumptions = || projection.assumptions.iter().map(assumption).collect::<Vec<_>>();
    let document = || {
        let mut out = Document::default();
        out.heading(headline(projection));
        out.labelled(figures(projection, Some(advice)));
        let shown = projection
            .breakdown
            .parts()
            .into_iter()
            .filter(|&(_, bytes)| bytes > projection.peak_allocated / 1000);
        out.table(
            ["At the peak", "Size", "Share"],
            shown.map(|(role, bytes)| {
                [words::role(role).into(), size(bytes), percent(bytes, projection.peak_allocated)]
            }),
        );
        out.table(
            ["Other changes", "Saves", "Peak"],
            savings
                .iter()
                .map(|one| [lever(&one.lever), size(one.saves), size(one.peak_allocated)]),
        );
        out.0.extend(advice.contexts.as_ref().map(contexts));
        out.heading("Assumptions");
        out.bullets(assumptions());
        out.0
            .extend(plan.into_iter().flat_map(|(digest, plan)| proposal::document(digest, plan).0));
        out
    };
    let json = || {
        json!({
            "schema": 1,
            "device": projection.device.to_string(),
            "recorded_batch_size": projection.recorded_batch_size,
            "batch_size": projection.batch_size,
            "peak_allocated": projection.peak_allocated,
            "peak_allocated_range": projection.peak_allocated_range,
            "peak_reserved": (!projection.device.is_host()).then_some(projection.peak_reserved),
            "lower_bound": projection.is_lower_bound,
            "peak_phase": format!("{:?}", projection.phase).to_lowercase(),
            "peak_breakdown": crate::json::breakdown(&projection.breakdown),
            "capacity": projection.capacity,
            "outside": projection.outside,
            "fits": projection.fits,
            "largest_batch_size": advice.largest_batch_size,
            "accumulation": advice.accumulation.map(|(batch, steps)| json!({ "batch_size": batch, "steps": steps })),
            "levers": savings.iter().map(|one| json!({ "lever": lever(&one.lever), "saves": one.saves, "peak_allocated": one.peak_allocated })).collect::<Vec<_>>(),
            "assumptions": assumptions(),
            "why_not": projection.obstacle.map(|obstacle| why_not(projection, obstacle)),
            "contexts": advice.contexts.as_ref().map(|table| {
                let row = |(batch, cells): &(u64, Vec<(u64, Option<bool>)>)| {
                    let cell = |(tokens, (peak, fits)): (&u64, &(u64, Option<bool>))| json!({ "batch_size": batch, "tokens": tokens, "peak_allocated": peak, "fits": fits });
                    table.tokens.iter().zip(cells).map(cell).collect::<Vec<_>>()
                };
                table.rows.iter().flat_map(row).collect::<Vec<_>>()
            }),
            "plan": plan.map(|(digest, plan)| proposal::json(digest, plan)),
        })
    };
    format.render(document, json)
}

pub fn assumption(assumption: &Assumption) -> String {
    match *assumption {
        Assumption::ChangedNothing(ref one) => format!("\"{}\" changes nothing here: the run has nothing for it to act on, or uses it already.", lever(one)),
        Assumption::StateAdded => "The gradients and the optimizer's state that were still to come have been added. The top of the range also guesses at the layers that were not reached.".into(),
        Assumption::LengthIsAWidth => "The length equals one of the model's widths, so shapes may be misread, and the range is wide. Record another length.".into(),
        Assumption::TestBatchStays => "Evaluation has a larger batch of its own, which is taken to stay as it is.".into(),
        Assumption::UnknownMemory(bytes) => format!("{} has no known role, and may or may not grow with the batch. The range covers both.", size(bytes)),
        Assumption::PlanIsCut => "Only the first million allocations were replayed, so every figure is a lower bound.".into(),
        Assumption::DiedEarly => "The run died before its largest step had ended, so every figure is a lower bound, and the largest batch an upper one. Record a smaller batch for a real answer.".into(),
        Assumption::RecordedBatch(Some(batch)) => format!("The recorded batch size is {}. If that is wrong, so is everything here: correct it.", number(batch)),
        Assumption::RecordedBatch(None) => "The recorded batch size is unknown, so only the recorded size is shown.".into(),
        Assumption::ComparedWith(ref sizes) => format!("Call sites were compared with batch size {}.", list(sizes.iter().copied().map(number))),
        Assumption::AmbiguousUntil(batch) => format!(
            "Some dimensions may be the batch or a fixed size, which one trace cannot tell apart. A second run at batch size {} settles it: pass both traces.",
            number(batch)
        ),
        Assumption::InputsVary => "Input shapes vary, so this projects the worst recorded step. A larger batch may meet a longer input.".into(),
        Assumption::Growth { per_sample, lasts, full_at_step } => {
            let extent = if per_sample { "samples, which leak as much at any batch size" } else { "steps" };
            let until = full_at_step.map_or(String::new(), |step| format!(", until about step {}", number(step)));
            let growth = if lasts { format!("Memory leaks, so a smaller batch only delays the OOM{until}.") } else { "Memory piles up until it is released.".into() };
            format!("{growth} The figures are for the recorded number of {extent}.")
        }
        Assumption::WorkspacesScale => "cuDNN's workspaces are taken to grow with the batch. That is unverified on a real GPU.".into(),
        Assumption::TrialsLeftOut => "The workspaces in which `cudnn.benchmark` tries its algorithms are left out. They take only what is free.".into(),
        Assumption::PoolsShare => "Private pools, as CUDA graphs have, are replayed as part of the main one. The real run reserves more.".into(),
        Assumption::Allowance => "The capacity is what `set_per_process_memory_fraction` allows.".into(),
        Assumption::RecordedOnHost => "This was recorded on the CPU. A GPU's kernels need other scratch memory, and its allocator rounds and caches.".into(),
        Assumption::NoShapes => "This file has sizes and no shapes, so what grows with the batch is a guess. `whyoom run` records shapes.".into(),
        Assumption::SettingIgnored(ref setting) => format!("The allocator setting {} is not modelled.", code(setting)),
        Assumption::Context(bytes) => format!("The CUDA context and libraries are assumed to take {}, and other processes nothing.", size(bytes)),
        Assumption::OutsideMeasured(bytes) => format!("{} is used outside PyTorch, as measured.", size(bytes)),
        Assumption::OutsideUnmeasured => "Nothing is counted outside PyTorch, since none was measured.".into(),
        Assumption::Estimated(ref one) => format!("The effect of \"{}\" is estimated to within {:.0}%.", lever(one), 100.0 * one.error()),
    }
}

pub fn refusal(refusal: Refusal) -> String {
    match refusal {
        Refusal::NoAllocations => {
            "this trace has no allocations to project; record a run that trains".into()
        }
        Refusal::UnknownDevice { wanted, known } => format!(
            "this trace has nothing on {wanted}; it has {}",
            list(known.iter().map(ToString::to_string))
        ),
        Refusal::Thinned => {
            "this trace was thinned to its findings; projecting needs the full .whyoom file".into()
        }
        Refusal::UnknownBatch => {
            "the recorded batch size is not in this trace; give it with --recorded-batch-size"
                .into()
        }
        Refusal::BatchTooLarge => {
            "that batch size is beyond any device; ask for a smaller one".into()
        }
        Refusal::UnknownModule { name, known } => format!(
            "no module is called {}; this trace has {}",
            code(&name),
            list(known.iter().map(|name| code(name)))
        ),
        Refusal::Lacks { lever: one, need } => {
            let need = match need {
                Need::Shapes => "tensors' shapes, which this file lacks; record the program with whyoom",
                Need::Names => "the names of modules, which this trace lost when it was thinned; name none, or ask for the full file",
                Need::Training => "a run that trains; record one with a backward pass",
                Need::Weights => "the model's parameters, which this file does not show; record the program from its start",
                Need::FrozenWeights => "weights that are not trained; add LoRA",
                Need::Length => "an input with a length or sides, and none was seen; record the other size",
                Need::Sequence => "an input that is a sequence, and none was seen",
                Need::Image => "an input that is an image, and none was seen",
            };
            format!("\"{}\" needs {need}", lever(&one))
        }
        Refusal::BadSetting(setting) => format!("PyTorch would refuse the allocator setting {}; write one like expandable_segments:True", code(&setting)),
        Refusal::NothingScales => "this file does not show what grows with the batch; record the program with whyoom, or give a second file at another batch size".into(),
        Refusal::Trace(error) => error.to_string(),
    }
}
