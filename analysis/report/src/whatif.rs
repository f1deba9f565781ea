//! The answer to `whyoom whatif`.

use serde_json::json;
use whyoom_model::digest::Digest;
use whyoom_projection::{Assumption, Fit, Obstacle, Projection, Refusal};
use whyoom_remedies::{Advice, Change, Grid, Offer, Plan};

use crate::{
    document::{Document, Format, Part},
    plan,
    words::{self, code, count, list, number, percent, size},
};

pub fn headline(projection: &Projection) -> String {
    let batch = projection
        .batch_size
        .map_or("The recorded batch".into(), |batch| format!("Batch size {}", number(batch)));
    let at_least = if projection.is_lower_bound { "at least " } else { "" };
    let needs = format!("{batch} needs {at_least}{}", size(projection.peak_allocated));
    let capacity = size(projection.room.map_or(0, |room| room.capacity));
    match projection.fit {
        Fit::Yes => format!("{needs}, and fits in {capacity}"),
        Fit::No(_) => format!("{needs}, and does not fit in {capacity}"),
        Fit::TooClose => format!("{needs}, which is too close to tell for {capacity}"),
        Fit::TooWide | Fit::Unfinished if projection.is_lower_bound => {
            format!("{needs}, and how much more is not known")
        }
        Fit::TooWide => format!("{batch} cannot be judged from this trace"),
        Fit::Unfinished | Fit::NoCapacity => needs,
    }
}

/// What would give a verdict, where there is none.
fn next_step(projection: &Projection) -> Option<String> {
    let second_run = projection.assumptions.iter().find_map(|it| match *it {
        Assumption::AmbiguousUntil(batch) => Some(batch),
        _ => None,
    });
    Some(match (projection.fit, second_run) {
        (Fit::Yes | Fit::No(_) | Fit::NoCapacity, _) => return None,
        _ if projection.assumptions.contains(&Assumption::DiedEarly) => {
            "run or rehearse it on a GPU that is large enough for its first steps".into()
        }

        (Fit::TooWide, _) if projection.assumptions.contains(&Assumption::NoShapes) => {
            "record the program with `whyoom run`".into()
        }
        (_, Some(batch)) => {
            format!("record batch size {} too, and pass both traces", number(batch))
        }
        _ => "make the changes, and run it, or on Linux `whyoom rehearse`".into(),
    })
}

fn has_reserved(projection: &Projection) -> bool {
    !projection.device.is_host()
        && !projection.assumptions.contains(&Assumption::AllocatorNotModelled)
}

pub fn figures(projection: &Projection, advice: Option<&Advice>) -> Vec<(&'static str, String)> {
    let [low, high] = projection.peak_allocated_range;
    let range = match () {
        () if projection.is_lower_bound && projection.fit == Fit::TooWide => {
            " (or much more)".into()
        }
        () if low == high => String::new(),
        () => format!(" ({} to {})", size(low), size(high)),
    };
    let allocated = format!(
        "{}{range}, in {}",
        size(projection.peak_allocated),
        words::phase(projection.phase)
    );
    let mut lines = vec![("Allocated", allocated)];
    if has_reserved(projection) {
        lines.push((
            "Reserved",
            format!("{}, if there is room for it", size(projection.peak_reserved)),
        ));
    }
    lines.extend(why_not(projection).map(|reason| ("Why not", reason)));
    lines.extend(next_step(projection).map(|step| ("To be sure", step)));
    lines.extend(advice.map(|advice| {
        let largest = match (advice.largest_batch_size, projection.room, projection.batch_size) {
            (Some(largest), ..) if projection.is_lower_bound => {
                format!("{}, by a guess at the rest of the step", number(largest))
            }
            (Some(largest), ..) if projection.fit == Fit::TooWide => {
                format!("at least {}", number(largest))
            }
            (Some(largest), ..) => number(largest),
            (_, None, _) => "unknown without a capacity or a GPU's name".into(),
            (.., None) => "unknown without the recorded batch size".into(),
            _ if advice.peaks.is_empty() => {
                "unknown: this file does not show what grows with the batch".into()
            }
            _ if advice.is_unbounded => "any: nothing here grows with the batch".into(),
            _ if projection.is_lower_bound => {
                "unknown: on Linux, `whyoom fit` finds it by trying".into()
            }
            _ => "none: not even batch size 1 is known to fit".into(),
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

/// For a peak that is under the capacity, and still does not fit.
fn why_not(projection: &Projection) -> Option<String> {
    let (Fit::No(obstacle), Some(room)) = (projection.fit, projection.room) else { return None };
    let reason = match obstacle {
        Obstacle::Size if room.outside > 0 => {
            format!("{} of the device is taken outside PyTorch", size(room.outside))
        }
        Obstacle::Size => "the recorded run itself needed more".into(),
        Obstacle::Fragmentation => {
            "the cache fragments, and has no block for a large request".into()
        }
        Obstacle::RanOut => "the recorded run ran out with this much room".into(),
    };
    (projection.peak_allocated <= room.capacity).then_some(reason)
}

/// Peaks by batch size and context length.
fn by_context(Grid { lengths: tokens, rows }: &Grid) -> Part {
    let header = tokens.iter().map(|&length| format!("{} tokens", number(length)));
    let cell = |&(peak, fit): &(u64, Fit)| match fit {
        Fit::Yes | Fit::NoCapacity => size(peak),
        Fit::No(_) => format!("{} ✗", size(peak)),
        _ => format!("{} ?", size(peak)),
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
    contexts: Option<&Grid>,
    plan: Option<(&Digest, &Plan)>,
    format: Format,
) -> String {
    let assumptions = || projection.assumptions.iter().map(assumption).collect::<Vec<_>>();
    let savings =
        || advice.offers.iter().filter_map(|offer: &Offer| Some((&offer.change, offer.saving?)));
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
            savings()
                .map(|(change, (saves, peak))| [change.choice.label(), size(saves), size(peak)]),
        );
        out.0.extend(contexts.map(by_context));
        out.heading("Assumptions");
        out.bullets(assumptions());
        out.0.extend(plan.into_iter().flat_map(|(digest, plan)| plan::document(digest, plan).0));
        out
    };
    let saving = |(change, (saves, peak)): (&Change, (u64, u64))| {
        let mut json = plan::change(change);
        (json["saves"], json["peak_allocated"]) = (saves.into(), peak.into());
        json
    };
    let cells = |Grid { lengths: tokens, rows }: &Grid| -> Vec<_> {
        let cells = rows
            .iter()
            .flat_map(|(batch, row)| tokens.iter().zip(row).map(move |cell| (batch, cell)));
        let cell = |(batch, (tokens, (peak, fit))): (_, (_, &(u64, Fit)))| json!({ "batch_size": batch, "tokens": tokens, "peak_allocated": peak, "fits": fit.as_bool() });
        cells.map(cell).collect()
    };
    let json = || {
        json!({
            "schema": 1,
            "device": projection.device.to_string(),
            "recorded_batch_size": projection.recorded_batch_size,
            "batch_size": projection.batch_size,
            "peak_allocated": projection.peak_allocated,
            "peak_allocated_range": projection.peak_allocated_range,
            "peak_reserved": has_reserved(projection).then_some(projection.peak_reserved),
            "lower_bound": projection.is_lower_bound,
            "peak_phase": format!("{:?}", projection.phase).to_lowercase(),
            "peak_breakdown": crate::json::breakdown(&projection.breakdown),
            "capacity": projection.room.map(|room| room.capacity),
            "outside": projection.room.map_or(0, |room| room.outside),
            "fits": projection.fit.as_bool(),
            "verdict": plan::verdict(projection.fit),
            "to_be_sure": next_step(projection),
            "largest_batch_size": advice.largest_batch_size,
            "accumulation": advice.accumulation.map(|(batch, steps)| json!({ "batch_size": batch, "steps": steps })),
            "levers": savings().map(saving).collect::<Vec<_>>(),
            "assumptions": assumptions(),
            "why_not": why_not(projection),
            "contexts": contexts.map(cells),
            "plan": plan.map(|(digest, plan)| plan::json(digest, plan)),
        })
    };
    format.render(document, json)
}

pub fn assumption(assumption: &Assumption) -> String {
    match *assumption {
        Assumption::OfRemedy(ref text) => text.clone(),
        Assumption::StateAdded => "The gradients and the optimizer's state that were still to come have been added. The top of the range also guesses at the layers that were not reached.".into(),
        Assumption::TestBatchStays => "Evaluation has a batch size of its own, which is taken to stay as it is.".into(),
        Assumption::UnknownMemory(bytes) => format!("{} has no known role, and may or may not grow with the batch. The range covers both.", size(bytes)),
        Assumption::WorkloadIsCut => "Only the first million allocations were replayed, so every figure is a lower bound.".into(),
        Assumption::DiedEarly => "Memory ran out before the largest step had ended, so the estimate is a lower bound, and the top of the range a guess.".into(),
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
        Assumption::WorkspacesScale => "cuDNN's workspaces are taken to grow with the batch. At another size, it may choose another algorithm.".into(),
        Assumption::TrialsLeftOut => "The workspaces in which `cudnn.benchmark` tries its algorithms are left out. They take only what is free.".into(),
        Assumption::PoolsShare => "Private pools, as CUDA graphs have, are replayed as part of the main one. The real run reserves more.".into(),
        Assumption::Allowance => "The capacity is what `set_per_process_memory_fraction` allows.".into(),
        Assumption::RecordedOnHost => "This was recorded on the CPU. A GPU's kernels need other scratch memory, and its allocator rounds and caches.".into(),
        Assumption::AllocatorNotModelled => "This device's allocator is not modelled: the tensors' sizes are only added up, and it may reserve more.".into(),
        Assumption::NoShapes => "This file has sizes and no shapes, so what grows with the batch is a guess. `whyoom run` records shapes.".into(),
        Assumption::SettingIgnored(ref setting) => format!("The allocator setting {} is not modelled.", code(setting)),
        Assumption::Context(bytes) => format!("The CUDA context and libraries are assumed to take {}, and other processes nothing.", size(bytes)),
        Assumption::OutsideMeasured(bytes) => format!("{} is used outside PyTorch, as measured.", size(bytes)),
        Assumption::OutsideUnmeasured => "Nothing is counted outside PyTorch, since none was measured.".into(),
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
        Refusal::OfRemedy(reason) => whyoom_trace::text::printable(&reason),
        Refusal::NothingScales => "this file does not show what grows with the batch; record the program with whyoom, or give a second file at another batch size".into(),
        Refusal::Trace(error) => error.to_string(),
    }
}
