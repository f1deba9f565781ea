//! The words for models and optimizers that are on the device and not in use.

use whyoom_model::digest::{IdleModel, Idleness, Role};
use whyoom_remedies::{Facts, each::offload};
use whyoom_rules::Case;
use whyoom_trace::Path;

use crate::{
    finding::Finding,
    words::{self, code, list, size},
};

pub fn describe(found: Finding, case: Case, models: &[&IdleModel]) -> Finding {
    let Some(why) = models.iter().map(|it| it.why).min() else { return found };
    let name = |model: &&IdleModel| code(&words::deletable(&model.variable));
    let (take, it_is) = if models.len() == 1 { ("takes", "it is") } else { ("take", "they are") };
    let idle = match why {
        Idleness::Finished => format!("{it_is} never used again"),
        Idleness::Waits => format!("{it_is} not used in the training steps"),
        Idleness::TakesTurns => format!("{it_is} not in use while another model runs"),
    };
    let fix = match why {
        Idleness::Finished => deleting(models),
        Idleness::Waits => format!(
            "If the program uses {} later, call `.cpu()` on each before training, and move it back for its turn. Otherwise: {}",
            if models.len() == 1 { "it" } else { "them" },
            deleting(models)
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

fn deleting(models: &[&IdleModel]) -> String {
    let paths = models.iter().flat_map(|model| [&model.variable].into_iter().chain(&model.others));
    let mut names: Vec<String> = Vec::new();
    for name in paths.map(words::deletable) {
        names.extend((!names.contains(&name)).then_some(name));
    }
    let all = if names.len() > models.len() {
        " Every one of these names must go, since any one keeps the memory."
    } else {
        ""
    };
    format!(
        "After the last use, run {} and then `gc.collect()`.{all}",
        code(&format!("del {}", names.join(", ")))
    )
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
