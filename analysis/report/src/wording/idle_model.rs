//! The words for models and optimizers that are on the device and not in use.

use std::collections::BTreeSet;

use whyoom_model::digest::{IdleModel, Idleness, Role};
use whyoom_remedies::{Facts, each::offload};
use whyoom_rules::Case;
use whyoom_trace::{Link, Path};

use crate::{
    finding::Finding,
    words::{self, code, list, size},
};

pub fn describe(found: Finding, case: Case, models: &[&IdleModel]) -> Finding {
    let Some(why) = models.iter().map(|it| it.why).min() else { return found };
    let name = |model: &&IdleModel| {
        code(&match can_be_deleted(&model.variable) {
            true => words::deletable(&model.variable),
            false => words::path(&model.variable),
        })
    };
    let (take, it_is) = if models.len() == 1 { ("takes", "it is") } else { ("take", "they are") };
    let idle = match why {
        Idleness::Finished => format!("{it_is} never used again"),
        Idleness::Waits => format!("{it_is} not used in the training steps that were watched"),
        Idleness::TakesTurns => format!("{it_is} not in use while another model runs"),
    };
    let fix = match why {
        Idleness::Finished => deleting(models),
        Idleness::Waits => format!(
            "Call `.cpu()` on {} before training. If the program uses a model later, move it back to the GPU for that.",
            list(models.iter().map(name))
        ),
        Idleness::TakesTurns => offload::MODELS.text(&Facts::of(case.digest, case.device)),
    };
    let is_optimizer = models.iter().all(|it| it.group.role == Role::OptimizerState);
    Finding {
        title: format!(
            "{} that is not in use takes up memory",
            if is_optimizer { "An optimizer" } else { "A model" }
        ),
        summary: format!(
            "{} {take} {} at the peak, and {idle}.",
            list(models.iter().map(name)),
            size(found.bytes)
        ),
        holder: Some(words::path(&models[0].variable)),
        fix,
        evidence: models.iter().map(|model| evidence(model)).collect(),
        ..found
    }
}

/// Whether the path is a variable, its attribute, or a list that holds the model itself. Deleting
/// the start of a longer path would take much else with it.
fn can_be_deleted(path: &Path) -> bool {
    let local = usize::from(path.parts.get(1).is_some_and(|second| second.link == Link::Local));
    let links: Vec<Link> = path.parts[local..].iter().map(|part| part.link).collect();
    match links.strip_suffix(&[Link::Items]).unwrap_or(&links) {
        [Link::Root | Link::Local, rest @ ..] => rest.iter().all(|&link| link == Link::Attribute),
        _ => false,
    }
}

fn deleting(models: &[&IdleModel]) -> String {
    let calls = models
        .iter()
        .filter(|it| !it.is_part && can_be_deleted(&it.variable))
        .filter_map(|it| it.last_call.as_ref());
    let when = match calls.max_by_key(|frame| frame.line) {
        Some(last) => format!(
            "After the last use, which is at {} or the end of the loop around it,",
            code(&last.label())
        ),
        None => "After the last use,".into(),
    };
    let paths =
        || models.iter().flat_map(|model| [&model.variable].into_iter().chain(&model.others));
    // Whatever else refers to a model, its weights go with it to the CPU.
    let can_move = models.iter().all(|it| {
        can_be_deleted(&it.variable)
            && !it.variable.has(Link::Items)
            && it.group.role == Role::Parameters
    });
    if can_move && (models.iter().any(|it| it.is_part) || !paths().all(can_be_deleted)) {
        let moves =
            models.iter().map(|it| code(&format!("{}.cpu()", words::deletable(&it.variable))));
        return format!(
            "{when} call {}, which frees the GPU. `del` may not, since other objects refer to the same weights.",
            list(moves)
        );
    }
    let (plain, deep): (Vec<&Path>, Vec<&Path>) = paths().partition(|path| can_be_deleted(path));
    let names = distinct(plain.into_iter().map(words::deletable));
    let del =
        (!names.is_empty()).then(|| format!("run {}", code(&format!("del {}", names.join(", ")))));
    let steps =
        del.into_iter().chain(distinct(deep.into_iter().map(|path| removing(path, models))));
    let all = if names.len() > models.len() {
        " All these names refer to the same weights, and any one keeps them."
    } else {
        ""
    };
    format!("{when} {}. Then run `import gc; gc.collect()`.{all}", list(steps))
}

/// For a path that `del` cannot be given.
fn removing(path: &Path, models: &[&IdleModel]) -> String {
    // A memoised function's entries have the path `f.cache[*]`, and its decorator for their line.
    let mut lines = models.iter().flat_map(|it| &it.group.holder).flat_map(|it| &it.writes);
    let start = words::deletable(path);
    match start.strip_suffix(".cache").filter(|_| lines.any(|line| line.source.starts_with('@'))) {
        Some(function) => format!(
            "call {}, since that cache keeps its function's arguments",
            code(&format!("{function}.cache_clear()"))
        ),
        None => format!("take it out of {}", code(&start)),
    }
}

fn distinct(all: impl Iterator<Item = String>) -> Vec<String> {
    let mut seen = BTreeSet::new();
    all.filter(|one| seen.insert(one.clone())).collect()
}

fn evidence(model: &IdleModel) -> String {
    let name = |path: &Path| code(&words::path(path));
    let others = match model.others.is_empty() {
        true => String::new(),
        false => format!(" It is also kept by {}.", list(model.others.iter().map(name))),
    };
    format!(
        "{} has {} of {}.{others}",
        name(&model.variable),
        size(model.group.bytes),
        words::role(model.group.role)
    )
}
