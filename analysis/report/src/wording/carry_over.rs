//! The words for carry-over: memory that is alive at the peak although nothing needs it any more.

use whyoom_model::digest::{Evidence, Frame, Group, Holder};
use whyoom_rules::Leftover;

use crate::{
    finding::Finding,
    words::{self, code, size},
};

/// The evidence lists this many holders at most.
const MOST_GROUPS: usize = 3;
/// It leaves out a holder of less than the finding's bytes divided by this.
const SMALLEST_GROUP_DIVISOR: u64 = 20;

pub fn describe(found: Finding, what: Leftover, groups: &[&Group]) -> Finding {
    let (name, largest) =
        groups.first().map_or((String::new(), 0), |group| (name(group), group.bytes));
    let (largest, saves) = (size(largest), size(found.saves.unwrap_or(0)));
    let is_large = |group: &&&Group| group.bytes > found.bytes / SMALLEST_GROUP_DIVISOR;
    let holds = |group: &&Group| {
        format!("{} holds {} of {}.", self::name(group), size(group.bytes), words::role(group.role))
    };
    let mut evidence: Vec<String> =
        groups.iter().take(MOST_GROUPS).filter(is_large).map(holds).collect();
    if found.evidence_level != Evidence::Measured {
        evidence
            .push("Reads were not watched at the peak, so the program may still need it.".into());
    }
    let is_users =
        groups.first().and_then(|group| group.holder.as_ref()).is_some_and(Holder::is_users);
    let deleting = deleting(&found, groups);
    let (title, summary, fix) = match what {
        Leftover::Traceback => (
            "A stored traceback keeps a failed call's variables",
            format!(
                "An exception is still stored or being handled, and its traceback keeps all the \
                 variables of the calls that it ended: {}.",
                size(found.bytes)
            ),
            "Retry after the `except` block and not inside it, and keep an error's message and not the error. \
             In a notebook or a console, Python keeps the last error: run `whyoom.release()` before you try again.",
        ),
        Leftover::ThisStep => (
            "A variable outlives its last use",
            format!("{name} holds {largest} at the peak, and is not read again."),
            &*format!("Add {deleting} after its last use, or do not give the result a name."),
        ),
        Leftover::Checkpoint => {
            evidence = vec![
                "These blocks were read from a file, have the sizes of the parameters, and are \
                 not the parameters."
                    .into(),
            ];
            (
                "A loaded checkpoint is kept in memory",
                format!(
                    "{name} still holds the loaded checkpoint during training: {largest}, a second copy of the weights."
                ),
                &*format!(
                    "Add {deleting} after `load_state_dict()`, or load with `map_location=\"cpu\"`."
                ),
            )
        }
        Leftover::RetainedGraph(_) => (
            "The previous step's memory is still alive in the next",
            format!(
                "`retain_graph=True` stops backward from freeing the graph, so {name} keeps {largest} of activations \
                 alive while the next step makes its own. Nothing grows, but the peak is {saves} higher."
            ),
            "Remove `retain_graph=True` from the last backward call through a graph. If PyTorch then complains, \
             `.detach()` the tensor that the two losses share.",
        ),
        Leftover::PreviousStep => (
            "The previous step's memory is still alive in the next",
            format!(
                "{name} still holds {largest} from an earlier step while the next step runs, and nothing reads it any more."
            ),
            &*format!("Add {deleting} once its step has used it."),
        ),
        Leftover::Gradients => (
            "The previous step's gradients are still alive at the peak",
            format!(
                "The optimizer has used {} of gradients, and they are cleared only after the peak.",
                size(found.bytes)
            ),
            "Call `zero_grad()` straight after the optimizer's `step()`.",
        ),
        Leftover::Finished => (
            "Memory that is not read again is alive at the peak",
            format!(
                "{name} holds {largest} that nothing read from before the peak until the recording ended."
            ),
            &*format!(
                "If the program has finished with it, add {deleting}. If it is needed later, keep it on the CPU until then."
            ),
        ),
    };
    let fix = match what {
        Leftover::RetainedGraph(call) if call.place.is_librarys => {
            "A library makes this backward call with `retain_graph=True`. Drop the loss once the step is over."
        }
        Leftover::Traceback | Leftover::RetainedGraph(_) | Leftover::Gradients => fix,
        _ if is_users => fix,
        _ if found.holder.is_some() => {
            "No line of yours was seen to set this variable, so it is probably a library's. Return \
             less from the code that the library calls, or look for a setting that makes it keep less."
        }
        _ => {
            "No variable of yours was seen to hold it. Look at what keeps this line's result: a \
             hook, a callback or a library's setting."
        }
    };
    let is_one_of_many =
        matches!(what, Leftover::PreviousStep | Leftover::ThisStep | Leftover::Finished)
            && largest != size(found.bytes);
    let others = is_one_of_many.then(|| {
        format!("With other leftovers, which the evidence lists, that is {}.", size(found.bytes))
    });
    let summary = words::sentences([Some(summary), others]);
    Finding { title: title.into(), summary, fix: fix.into(), evidence, ..found }
}

/// The statement that drops the holder. `outputs['logits']` goes with `outputs` if the line that made
/// the tensor sets that variable. A model or a table that outlives the tensor must stay.
fn deleting(found: &Finding, groups: &[&Group]) -> String {
    let name = words::deletable(&found.path);
    let variable = name.split('.').next().unwrap_or_default();
    let sets_it = |line: &Frame| {
        let targets = line.source.split_once('=').map_or("", |(targets, _)| targets);
        targets.split(',').any(|target| target.trim() == variable)
    };
    let is_set = groups.first().is_some_and(|group| group.place.frames.iter().any(sets_it));
    match found.path.variable().is_some() || is_set {
        true => code(&format!("del {variable}")),
        false => {
            format!("a line that sets {} to `None` or removes it", code(&words::path(&found.path)))
        }
    }
}

fn name(group: &Group) -> String {
    match &group.holder {
        Some(holder) => code(&words::path(&holder.path)),
        None => format!("Whatever keeps the result of {}", code(&words::place(&group.place))),
    }
}
