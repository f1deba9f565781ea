//! The words for a rehearsal: whether it fits, how sure that is, and what was not real.

use serde_json::{Value, json};
use whyoom_model::digest::{DeviceDigest, Digest, Role};
use whyoom_projection::{gpus::GPUS, search::Search};
use whyoom_trace::{Bytes, Position, Remark, RemarkKind};

use crate::{
    document::{Document, Format},
    sandbox,
    words::{code, count, list, number, plain, size},
};

/// The error allowed for in every rehearsed peak. Most peaks that others have published from real
/// GPUs are matched to within this; docs/benchmarks.md lists them.
const BASE_ERROR: f64 = 0.05;
/// The further error if a made-up value decided a shape, as a share of the memory that is no model
/// state. Such a shape may be off by half.
const SHAPE_ERROR: f64 = 0.5;
/// The same if a made-up value decided a branch. A branch usually skips or adds little.
const BRANCH_ERROR: f64 = 0.1;
const MOST_LINES: usize = 12;

fn remarks(digest: &Digest, kind: RemarkKind) -> impl Iterator<Item = &Remark> {
    digest.remarks.iter().filter(move |remark| remark.kind == kind)
}

fn has(digest: &Digest, kind: RemarkKind) -> bool {
    remarks(digest, kind).next().is_some()
}

/// The range in which a real GPU's peak of allocated memory is expected. `None` unless the run is a
/// rehearsal.
pub(crate) fn range(digest: &Digest, device: &DeviceDigest) -> Option<[u64; 2]> {
    let is_state = |role| matches!(role, Role::Parameters | Role::OptimizerState | Role::Gradients);
    let parts = device.peak.breakdown.parts().into_iter();
    let state: u64 = parts.filter(|&(role, _)| is_state(role)).map(|(_, bytes)| bytes).sum();
    let further_errors = [(RemarkKind::Shape, SHAPE_ERROR), (RemarkKind::Branch, BRANCH_ERROR)];
    let further_error: f64 =
        further_errors.iter().filter(|(kind, _)| has(digest, *kind)).map(|(_, part)| part).sum();
    let peak = device.peak_allocated;
    let error =
        (BASE_ERROR * peak as f64 + further_error * peak.saturating_sub(state) as f64) as u64;
    (device.is_virtual && has(digest, RemarkKind::Began)).then_some([peak - error, peak + error])
}

fn fit(digest: &Digest, device: &DeviceDigest) -> Option<String> {
    let ([low, high], capacity) = (range(digest, device)?, device.capacity?);
    let gpu = format!("a virtual {} ({})", plain(&device.gpu), size(capacity));
    let outside = device.outside_at(Position::MAX);
    let verdict = match &device.oom {
        Some(oom) if oom.fatal => return Some(format!("Rehearsed on {gpu}: it does not fit.")),
        Some(_) => "it ran out of memory, and went on",
        None if !digest.ran_well() => "it fits as far as it got",
        None if high + outside > capacity => "it only just fits, and a real one may run out",
        None => "it fits",
    };
    Some(format!(
        "Rehearsed on {gpu}: {verdict}. It allocates {} at most (expect {} to {} on a real one) and reserves {}, beside {} outside PyTorch.",
        size(device.peak_allocated),
        size(low),
        size(high),
        size(device.peak_reserved),
        size(outside)
    ))
}

fn lines(digest: &Digest, kind: RemarkKind) -> Option<String> {
    let all: Vec<_> = remarks(digest, kind).filter_map(|remark| remark.line.as_ref()).collect();
    let shown = all.iter().take(MOST_LINES).map(|at| {
        code(&format!("{}:{}", at.file.rsplit(['/', '\\']).next().unwrap_or_default(), at.line))
    });
    let more = (all.len() > MOST_LINES).then(|| format!("{} more", all.len() - MOST_LINES));
    (!all.is_empty()).then(|| list(shown.chain(more)))
}

fn subjects(digest: &Digest, kind: RemarkKind) -> Option<String> {
    has(digest, kind)
        .then(|| list(remarks(digest, kind).take(MOST_LINES).map(|remark| plain(&remark.subject))))
}

/// Why the rehearsal was ended early, and what it may have missed.
fn stop(digest: &Digest) -> Option<String> {
    let steps = count(digest.training_steps, "training step");
    let why = if has(digest, RemarkKind::Settled) {
        format!("It stopped after {steps}, as the peak had settled.")
    } else if has(digest, RemarkKind::Unsettled) {
        format!("It stopped after {steps}, and the peak had not settled.")
    } else if has(digest, RemarkKind::Limited) {
        "It stopped where `--steps` said.".into()
    } else {
        return None;
    };
    let missed = [
        (digest.training_steps > 0 && digest.optimizer_steps < 2, "an optimizer's second step"),
        (digest.training_steps == digest.steps, "validation"),
        (digest.axes.length_varies, "a longer batch"),
    ];
    let missed = missed.into_iter().filter(|(is, _)| *is).map(|(_, what)| what.to_owned());
    let missed = Some(list(missed)).filter(|text| !text.is_empty());
    let example = missed.map(|what| format!(", such as {what}")).unwrap_or_default();
    Some(format!("{why} `--steps all` would reach the rest of the program{example}."))
}

/// The paragraphs that open a rehearsal's report. The first, one for each device, say whether it
/// fits.
pub(crate) fn caveats(digest: &Digest) -> Vec<String> {
    use RemarkKind::*;
    if !has(digest, Began) {
        let is_virtual = digest.devices.iter().any(|device| device.is_virtual);
        let caveat = "The GPU was virtual: PyTorch's allocator was real, and no kernel ran.";
        return is_virtual.then(|| caveat.into()).into_iter().collect();
    }
    let mut all: Vec<String> =
        digest.devices.iter().filter_map(|device| fit(digest, device)).collect();
    if all.is_empty() {
        all.push("This was a rehearsal, but the program put nothing on the virtual GPU.".into());
    }
    let world = digest.membership.as_ref().and_then(|place| place.world_size).unwrap_or(1);
    let paragraph = |sentences: &[Option<String>]| {
        Some(sentences.iter().flatten().cloned().collect::<Vec<_>>().join(" "))
            .filter(|text| !text.is_empty())
    };
    let values = paragraph(&[
        lines(digest, Shape)
            .map(|at| format!("Made-up values decided a shape at {at}, so the range is wide.")),
        lines(digest, Branch)
            .map(|at| format!("Made-up values decided a branch at {at}, which widens the range.")),
        lines(digest, Number).map(|at| {
            format!(
                "The numbers read at {at} were made up, and so is any choice that rests on them."
            )
        }),
    ]);
    let model = paragraph(&[
        has(digest, StandsForAll)
            .then(|| format!("Rank 0 ran alone, for all {}.", count(world.into(), "rank"))),
        lines(digest, RanksDiffer).map(|at| {
            format!("At {at} it exchanges data with one other rank, so the others may need more.")
        }),
        has(digest, Compiled)
            .then(|| "torch.compile made its real buffers, without tuning its kernels.".into()),
        subjects(digest, LeftOut).map(|what| format!("Not counted: {what}.")),
        subjects(digest, Estimated).map(|what| format!("Only estimated: {what}.")),
        subjects(digest, Refused).map(|what| format!("The virtual GPU lacks {what}.")),
        lines(digest, Diverted).map(|at| format!("What {at} wrote was thrown away.")),
        subjects(digest, Silenced).map(|what| format!("Nothing was logged to {what}.")),
    ]);
    let obstacles =
        digest.sandbox.iter().flat_map(|it| sandbox::obstacles(it, digest.has_failed()));
    let changes = digest.sandbox.as_ref().and_then(sandbox::changes);
    all.extend(obstacles.chain([stop(digest), values, model, changes].into_iter().flatten()));
    all
}

pub(crate) fn json(digest: &Digest) -> Value {
    use RemarkKind::*;
    let places = |kind| {
        let all = remarks(digest, kind).filter_map(|remark| remark.line.as_ref());
        all.map(|at| json!({ "file": at.file, "line": at.line })).collect::<Value>()
    };
    let names = |kind| remarks(digest, kind).map(|remark| json!(remark.subject)).collect::<Value>();
    let stops = [(Settled, "settled"), (Unsettled, "unsettled"), (Limited, "steps")];
    let diverted = digest.sandbox.as_ref().map_or_else(
        || places(Diverted),
        |it| {
            let files =
                it.written.first.iter().chain(&it.removed.first).filter(|file| !file.is_empty());
            files.map(|file| json!({ "file": file, "line": null })).collect()
        },
    );
    let all = json!({
        "sandbox": digest.sandbox.as_ref().map(sandbox::json),
        "stopped": stops.iter().find(|(kind, _)| has(digest, *kind)).map(|(_, name)| name),
        "made_up": { "shapes": places(Shape), "branches": places(Branch), "numbers": places(Number) },
        "not_counted": names(LeftOut), "estimated": names(Estimated), "refused": names(Refused),
        "diverted": diverted, "silenced": names(Silenced),
        "one_rank_for_all": has(digest, StandsForAll), "ranks_differ": places(RanksDiffer),
        "compiled": has(digest, Compiled),
    });
    if has(digest, Began) { all } else { Value::Null }
}

/// The answer of `whyoom fit`. `margin` is in percent of the GPU, and `spare` is the same in bytes.
pub fn found(search: &Search, gpu: &str, margin: u64, spare: Bytes, command: &str) -> String {
    let Some((best, run)) = search.best() else { return String::new() };
    let mut out = Document::default();
    out.heading(format!("{best} fits a virtual {gpu}"));
    let above = match search.smallest_failure() {
        Some(failed) => format!("With {}, it ran out.", number(failed)),
        None => format!("The limit is estimated at {}.", number(search.estimate().max(best))),
    };
    out.text(format!(
        "It was rehearsed with a margin of {margin}% of the GPU ({spare}) taken away. {above}"
    ));
    out.text(code(command));
    caveats(&run.digest).into_iter().skip(1).for_each(|caveat| out.text(caveat));
    out.to_text()
}

/// `whyoom gpus`.
pub fn gpus(format: Format) -> String {
    let capability = |(major, minor)| format!("{major}.{minor}");
    let document = || {
        let mut out = Document::default();
        let rows = GPUS.map(|gpu| {
            [
                gpu.name.into(),
                size(gpu.capacity),
                capability(gpu.capability),
                gpu.multiprocessors.to_string(),
                size(gpu.context),
            ]
        });
        out.table(["GPU", "Memory", "Capability", "Multiprocessors", "Usual context"], rows);
        out
    };
    let describe = |gpu: &whyoom_projection::gpus::Gpu| {
        json!({
            "name": gpu.name, "model": gpu.model, "capacity": gpu.capacity, "context": gpu.context,
            "capability": capability(gpu.capability), "multiprocessors": gpu.multiprocessors,
        })
    };
    format.render(document, || GPUS.iter().map(describe).collect())
}
