//! The words for a rehearsal: whether it fits, how sure that is, and what was not real.

mod cards;
mod command;
pub mod estimate;
mod reach;
mod remarks;
mod verdict;

use serde_json::{Value, json};
use whyoom_model::digest::Digest;
use whyoom_projection::search::Search;
use whyoom_trace::{Bytes, RemarkKind};

pub use self::cards::gpus;
use self::remarks::{lines, remarks, subjects};
pub(crate) use self::{
    command::{card, command, to_learn_demand, where_to},
    reach::in_brief as reach_in_brief,
    verdict::{ran_out, range, verdict},
};
use crate::{
    document::Document,
    sandbox,
    words::{code, count, number, sentences},
};

/// The paragraphs on what was not real in a rehearsal. The first, one for each device, give
/// the figures behind its verdict.
pub(crate) fn caveats(digest: &Digest) -> Vec<String> {
    use RemarkKind::*;
    if !digest.has_remark(Began) {
        let is_virtual = digest.devices.iter().any(|device| device.is_virtual);
        let caveat = "The GPU was virtual: PyTorch's allocator was real, and no kernel ran.";
        return is_virtual.then(|| caveat.into()).into_iter().collect();
    }
    let mut all: Vec<String> =
        digest.devices.iter().filter_map(|device| verdict::figures(digest, device)).collect();
    if digest.devices.iter().all(|device| !device.is_virtual) {
        all.push("This was a rehearsal, but the program put nothing on the virtual GPU.".into());
    }
    let world = digest.membership.as_ref().and_then(|place| place.world_size).unwrap_or(1);
    let paragraph =
        |all: &[Option<String>]| Some(sentences(all.to_vec())).filter(|text| !text.is_empty());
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
        digest.has_remark(StandsForAll)
            .then(|| format!("Rank 0 ran alone, for all {}.", count(world.into(), "rank"))),
        lines(digest, RanksDiffer).map(|at| {
            format!("At {at} it exchanges data with one other rank, so the others may need more.")
        }),
        digest.has_remark(Compiled)
            .then(|| "torch.compile made its real buffers, without tuning its kernels.".into()),
        subjects(digest, LeftOut).map(|what| format!("Not counted: {what}.")),
        subjects(digest, Estimated).map(|what| format!("Only estimated: {what}.")),
        subjects(digest, Refused).map(|what| format!("The virtual GPU lacks {what}.")),
        digest.has_remark(NoKernels).then(|| {
            "This build of torch has no kernels for that card, so a real run needs another, such as one for CUDA 12.6.".into()
        }),
        digest.has_remark(NotDownloaded).then(|| {
            "Weights from the Hub were not downloaded, only their names and shapes, so they give no real results on the CPU either.".into()
        }),
        digest.has_remark(Downloaded).then(|| {
            "Some weights had to be downloaded whole. To keep them, run `hf download` first.".into()
        }),
        lines(digest, Diverted).map(|at| format!("What {at} wrote was thrown away.")),
        subjects(digest, Silenced).map(|what| format!("Nothing was logged to {what}.")),
    ]);
    let obstacles =
        digest.sandbox.iter().flat_map(|it| sandbox::obstacles(it, digest.has_failed()));
    let changes = digest.sandbox.as_ref().and_then(sandbox::changes);
    all.extend(obstacles.chain(reach::paragraphs(digest)));
    all.extend([values, model, changes].into_iter().flatten());
    all
}

pub(crate) fn json(digest: &Digest) -> Value {
    use RemarkKind::*;
    let places = |kind| {
        let all = remarks(digest, kind).filter_map(|remark| remark.line.as_ref());
        all.map(|at| json!({ "file": at.file, "line": at.line })).collect::<Value>()
    };
    let names = |kind| remarks(digest, kind).map(|remark| json!(remark.subject)).collect::<Value>();
    let stops =
        [(Settled, "settled"), (Unsettled, "unsettled"), (Limited, "steps"), (OutOfTime, "time")];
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
        "stopped": stops.iter().find(|(kind, _)| digest.has_remark(*kind)).map(|(_, name)| name),
        "made_up": { "shapes": places(Shape), "branches": places(Branch), "numbers": places(Number) },
        "not_counted": names(LeftOut), "estimated": names(Estimated), "refused": names(Refused),
        "diverted": diverted, "silenced": names(Silenced),
        "one_rank_for_all": digest.has_remark(StandsForAll), "ranks_differ": places(RanksDiffer),
        "compiled": digest.has_remark(Compiled),
        "reached": reach::activities(digest), "short_loops": digest.short_loops.iter().map(reach::json).collect::<Value>(),
        "failed_after_short_loop": digest.failure_after_short_loop(),
        "skipped_tokens": places(SkippedTokens), "not_downloaded": digest.has_remark(NotDownloaded),
        "torch_has_kernels": !digest.has_remark(NoKernels),
    });
    if digest.has_remark(Began) { all } else { Value::Null }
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
