//! The words for tensors that the program needs, and that could be smaller: by their rows, their
//! type or their sharding.

use whyoom_model::digest::{AllAtOnce, Role, Widened, WidenedKind};
use whyoom_remedies::{
    Facts,
    each::{narrow_type, pieces, sync_gradients},
};
use whyoom_rules::Case;
use whyoom_trace::Feature;

use super::avoidable::made;
use crate::{
    finding::Finding,
    words::{number, size},
};

pub fn all_at_once(found: Finding, case: Case, work: &AllAtOnce) -> Finding {
    let facts = Facts::of(case.digest, case.device);
    let (what, fix) = match work.is_autoencoder {
        true if facts.has(Feature::CanSlice) => ("images or frames", pieces::SLICING.text(&facts)),
        true => (
            "images or frames",
            pieces::SPLIT.text(&facts)
                + " A video pipeline may take `decode_chunk_size=1` for that.",
        ),
        false => (
            "rows, such as samples, frames or masks,",
            pieces::SPLIT.text(&facts)
                + " That gives the same results if no row depends on another.",
        ),
    };
    Finding {
        title: "Everything is processed at once".into(),
        summary: format!(
            "This line works on {} {what} at the same time, and its intermediate results take {}. No backward pass needs them, so a few at a time would do.",
            number(work.rows),
            size(found.bytes)
        ),
        fix,
        evidence: vec![made(&work.group)],
        ..found
    }
}

pub fn needless_precision(found: Finding, case: Case, widened: &Widened) -> Finding {
    let [from, to] =
        [widened.from, widened.group.shape.dtype].map(|it| it.name().unwrap_or("another type"));
    let found = Finding {
        title: "Tensors are converted to a larger type for nothing".into(),
        evidence: vec![made(&widened.group)],
        ..found
    };
    let (what, why, more) = match widened.kind {
        WidenedKind::Counted => return Finding {
            summary: format!("`sum` first copies its whole input from {from} to {to}, which takes {}.", size(found.bytes)),
            fix: "To ask whether any or all are true, use `.any(dim)` or `.all(dim)`, which copy nothing. To count, sum a few rows at a time.".into(),
            ..found
        },
        WidenedKind::Weights => (
            "weights",
            "They are not trained, so they get no more exact.",
            format!(
                " The model then computes in {from}, so check that its loss or output is not NaN."
            ),
        ),
        WidenedKind::Data => (
            "data",
            "It is only read, so it gets no more exact.",
            format!(" Convert only a small piece at a time. Where all of it is used at once, as in a product, convert the other tensor to {from}."),
        ),
        WidenedKind::Results => (
            "results",
            "They are then only compared, picked from or used as a mask, which needs no more digits.",
            " If the wide type is needed later, convert the smaller result.".into(),
        ),
    };
    let facts = match widened.kind {
        WidenedKind::Weights => Facts::of(case.digest, case.device),
        _ => Facts { frameworks: Default::default(), ..Facts::of(case.digest, case.device) },
    };
    Finding {
        summary: format!(
            "This line converts {what} from {from} to {to}, which takes {}. {why}",
            size(found.bytes)
        ),
        fix: narrow_type::REMEDY.text(&facts) + &more,
        ..found
    }
}

pub fn unsharded_gradients(found: Finding, case: Case) -> Finding {
    Finding {
        title: "Each rank keeps the whole model's gradients".into(),
        summary: format!(
            "The gradients take {}, where this rank's share of the weights takes {}. FSDP splits gradients among the GPUs only when it synchronises them, and the program puts that off while it accumulates batches.",
            size(found.bytes),
            size(case.device.worst().breakdown[Role::Parameters])
        ),
        fix: sync_gradients::REMEDY.text(&Facts::of(case.digest, case.device))
            + " The gradients still add up, with more communication.",
        ..found
    }
}
