//! The plan that ends the report of a run that does not fit, and the Fix line that agrees with it.

use serde_json::{Value, json};
use whyoom_model::digest::Digest;
use whyoom_projection::{Assumption, Fit, gpus};
use whyoom_remedies::{Change, Plan, Target, With};
use whyoom_trace::Facility;

use crate::{
    document::Document,
    rehearsal,
    words::{self, code, list, size},
};

/// `None` if the plan has nothing for this GPU.
pub(crate) fn fix_line(plan: &Plan, digest: &Digest) -> Option<String> {
    match plan.changes.len() {
        _ if plan.target != Target::ThisGpu => None,
        _ if has_milder_way(plan) => Some(format!(
            "{} If that is not enough, follow the plan below.",
            plan.unestimated[0].instruction
        )),
        1 => Some(words::sentences([
            without_edit(&plan.changes[0], digest),
            Some(plan.changes[0].instruction.clone()),
        ])),
        2 => Some(format!(
            "Make two changes. First: {} Second: {}",
            plan.changes[0].instruction, plan.changes[1].instruction
        )),
        _ => Some(format!(
            "Use {}. The plan below says how.",
            list(plan.changes.iter().map(|it| it.choice.label()))
        )),
    }
}

/// The change as `--with` takes it. `None` if this very run had it, and it did not help.
pub(crate) fn at_run_time(Change { choice, .. }: &Change, digest: &Digest) -> Option<With> {
    let with: With = choice.to_string().parse().ok()?;
    let had_it = digest.applied.iter().any(|it| *it.remedy == *with.id());
    (!had_it && !digest.is_on_other_accelerator()).then_some(with)
}

fn without_edit(change: &Change, digest: &Digest) -> Option<String> {
    let with = at_run_time(change, digest)?;
    Some(format!(
        "Try your command as {}. If that changes nothing, make an edit:",
        code(&format!("whyoom run --with {with} YOUR-COMMAND"))
    ))
}

/// Whether the plan changes results, and a remedy with no estimate may do without that.
fn has_milder_way(plan: &Plan) -> bool {
    !plan.unestimated.is_empty() && plan.changes.iter().any(|it| it.changes_results)
}

/// As JSON spells it.
pub(crate) fn verdict(fit: Fit) -> &'static str {
    match fit {
        Fit::Yes => "fits",
        Fit::No(_) => "does-not-fit",
        Fit::TooClose => "too-close",
        Fit::TooWide | Fit::Unfinished | Fit::NoCapacity => "unknown",
    }
}

fn other_gpu(plan: &Plan) -> Option<&str> {
    if let Target::LargerGpu(name) = &plan.target { Some(name) } else { None }
}

/// The command that rehearses the program on the plan's GPU.
fn command(digest: &Digest, plan: &Plan) -> String {
    let asked = plan.gpu.as_deref().and_then(gpus::named).filter(|it| it.has_size(plan.capacity));
    rehearsal::command(digest, other_gpu(plan).and_then(gpus::named).or(asked), plan.capacity)
}

pub fn document(digest: &Digest, plan: &Plan) -> Document {
    let (mut out, capacity) = (Document::default(), size(plan.capacity));
    let bullets = |changes: &[Change]| {
        let mark = |it: &Change| {
            format!(
                "{}{}",
                if it.changes_results { "Changes the results: " } else { "" },
                it.instruction
            )
        };
        changes.iter().map(mark).collect()
    };
    let is_sure = plan.projection.as_ref().is_some_and(|it| it.fit == Fit::Yes);
    out.heading(match plan.target {
        Target::ThisGpu if is_sure => format!("A plan that is estimated to fit {capacity}"),
        Target::ThisGpu => format!("A plan to try for {capacity}"),
        _ => format!("No plan was found for {capacity}"),
    });
    if !plan.uncounted.is_empty() && plan.projection.is_some() {
        let kinds = list(plan.uncounted.iter().map(|&kind| words::kind(kind)));
        out.text(format!(
            "First fix {kinds}, as the report says. This plan does not count on what that saves."
        ));
    }
    if plan.target != Target::ThisGpu {
        out.text(match plan.why_lower_bound {
            Some(Assumption::WorkloadIsCut) => "Only the first million allocations were replayed, so this trace cannot tell what would fit.",
            Some(_) if digest.is_on_other_accelerator() || !digest.offers(Facility::VirtualGpu) => "Memory ran out before the run had shown all that it needs, so this trace cannot tell what would fit. Record it at a smaller batch size to see that.",
            Some(_) => "Memory ran out before the run had shown all that it needs, so this trace cannot tell what would fit. Rehearse it on a larger GPU to see that, or let `whyoom fit` try batch sizes.",
            None => "Only changes whose saving a trace can show were weighed, so another may still fit.",
        });
    }
    if !plan.unestimated.is_empty() {
        out.text("Worth trying first, although a trace cannot show the saving:");
        out.bullets(bullets(&plan.unestimated));
        if plan.target == Target::ThisGpu {
            out.text("Or else:");
        }
    }
    let Some(projection) = &plan.projection else { return out };
    if let Some(gpu) = other_gpu(plan) {
        let fits = if is_sure { "is estimated to fit" } else { "may fit" };
        let changes = if plan.changes.is_empty() { "as it is." } else { "with these changes:" };
        out.text(format!("The smallest GPU on which it {fits} is the {gpu}, {changes}"));
    }
    out.bullets(bullets(&plan.changes));
    let [low, high] = projection.peak_allocated_range.map(size);
    let peak = match plan.why_lower_bound {
        Some(Assumption::WorkloadIsCut) => {
            format!("By the first million allocations, the peak would be at least {low}.")
        }
        Some(_) => format!(
            "Memory ran out before the largest step had ended. The peak would be at least {low}, and about {high} by a guess at the rest of that step."
        ),
        None if low == high => format!("The peak would be about {low}."),
        None => format!(
            "The peak would be about {} ({low} to {high}).",
            size(projection.peak_allocated)
        ),
    };
    out.text(match digest.is_on_other_accelerator() {
        true => format!("{peak} This has not been tried."),
        false => format!(
            "{peak} This has not been tried. Make any changes, and try it {}: {}",
            rehearsal::where_to(digest),
            code(&command(digest, plan))
        ),
    });
    out
}

pub(crate) fn change(Change { choice, instruction, changes_results }: &Change) -> Value {
    json!({ "lever": choice, "label": choice.label(), "instruction": instruction, "changes_results": changes_results })
}

pub(crate) fn json(digest: &Digest, plan: &Plan) -> Value {
    let projection = plan.projection.as_ref();
    let fit = projection.filter(|_| plan.target == Target::ThisGpu).map(|it| it.fit);
    json!({
        "fits": fit.map_or(plan.why_lower_bound.is_none().then_some(false), Fit::as_bool),
        "verdict": fit.map(verdict),
        "is_estimate": true,
        "smallest_gpu": other_gpu(plan),
        "changes": plan.changes.iter().map(change).collect::<Value>(),
        "uncounted": plan.uncounted,
        "unestimated": plan.unestimated.iter().map(change).collect::<Value>(),
        "batch_size": projection.and_then(|it| it.batch_size),
        "peak_allocated": projection.map(|it| it.peak_allocated),
        "peak_allocated_range": projection.map(|it| it.peak_allocated_range),
        "is_guessed": plan.why_lower_bound.is_some(),
        "command": projection.filter(|_| !digest.is_on_other_accelerator()).map(|_| command(digest, plan)),
    })
}
