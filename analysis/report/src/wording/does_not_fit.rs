//! One step needs more than there is.

use std::cmp::Reverse;

use whyoom_model::digest::{Breakdown, Group, Role};
use whyoom_rules::{Case, Shortfall};

use super::{inference, remedies::Remedy};
use crate::{
    finding::Finding,
    words::{self, code, list, percent, size},
};

pub fn describe(found: Finding, case: Case, shortfall: Shortfall) -> Finding {
    let moment = case.device.worst();
    let leaks = if shortfall.has_leak { "No leak explains this." } else { "No leak was found." };
    let at_least = if case.device.oom.is_some() { "at least " } else { "" };
    let room =
        case.capacity.map_or("more than the device had".into(), |capacity| match case.outside() {
            _ if case.allowance().is_some() => format!(
                "and `set_per_process_memory_fraction` allows it {} of the device's {}",
                size(case.room().unwrap_or(0)),
                size(capacity)
            ),
            0 => format!("and there is {}", size(capacity)),
            outside => {
                format!("and there is {}, less {} outside PyTorch", size(capacity), size(outside))
            }
        });
    let mut summary = format!(
        "{leaks} The program needs {at_least}{} {}, {room}.",
        size(case.demand()),
        words::when(case.digest, moment)
    );
    summary.extend(still_to_come(case, shortfall));
    let rest = case.demand().saturating_sub(shortfall.fixes_save);
    if shortfall.fixes_save > case.demand() / 100 && case.room().is_some_and(|room| rest > room) {
        summary += &format!(
            " The other fixes here save {}, and the {} that is left still does not fit.",
            size(shortfall.fixes_save),
            size(rest)
        );
    }
    let mut largest = Vec::from(moment.breakdown.parts());
    largest.retain(|&(_, bytes)| bytes > moment.allocated / 20);
    largest.sort_by_key(|&(_, bytes)| Reverse(bytes));
    if let Some(budget) = inference::budget(case) {
        summary += &format!(" {budget}");
    } else if !largest.is_empty() {
        let parts = largest
            .iter()
            .take(3)
            .map(|&(role, bytes)| format!("{} ({})", words::role(role), size(bytes)));
        summary += &format!(" Most of what it holds is {}.", list(parts));
    }
    if shortfall.was_caught {
        summary += " It caught the error and went on.";
    }
    Finding {
        title: "One step needs more memory than there is".into(),
        summary,
        fix: fix(case, shortfall),
        evidence: evidence(case),
        ..found
    }
}

fn still_to_come(case: Case, shortfall: Shortfall) -> Option<String> {
    let to_come = case.device.oom.as_ref()?.to_come.as_ref()?;
    let gradients = Some(to_come.gradients)
        .filter(|&bytes| bytes > 0)
        .map(|bytes| format!("{} of gradients", size(bytes)));
    let state = to_come
        .optimizer_state
        .filter(|&bytes| bytes > 0)
        .map(|bytes| format!("{} of {}'s state", size(bytes), code(&to_come.optimizer)));
    let parts: Vec<String> = gradients.into_iter().chain(state).collect();
    let floor = shortfall.floor.map_or(String::new(), |floor| {
        format!(" So training needs {} before any activation.", size(floor))
    });
    (!parts.is_empty()).then(|| {
        format!(" Still to come before the first optimizer step ends: {}.{floor}", list(parts))
    })
}

fn fix(case: Case, shortfall: Shortfall) -> String {
    let (trains, moment) = (case.digest.training_steps > 0, case.device.worst());
    let has_bfloat16 = whyoom_projection::has_bfloat16(case.digest, None) == Some(true);
    let remedy = |remedy: Remedy| remedy.text_for_card(case.digest.frameworks, has_bfloat16);
    let step = case.device.steps.iter().rfind(|step| Some(step.index) <= moment.step);
    let generates = !trains && case.device.cache.is_some();
    match shortfall.main_role {
        _ if case.allowance().is_some() && Some(case.demand()) < case.capacity => {
            "Allow a larger fraction, or use a smaller batch. `whyoom whatif` gives the largest that fits.".into()
        }
        _ if shortfall.floor.is_some() => format!("No batch size fits. {}", remedy(Remedy::LessState)),
        _ if shortfall.is_one_request && !generates => {
            "One tensor is larger than everything else together. Check its shape, or compute it in pieces.".into()
        }
        Role::Parameters if !trains => remedy(Remedy::SmallerWeights).into(),
        Role::Parameters | Role::OptimizerState | Role::Gradients => {
            format!("Most of it does not depend on the batch size. {}", remedy(Remedy::LessState))
        }
        Role::Communication => remedy(Remedy::LessGathered).into(),
        Role::SetUp => "Most of it was made before the first step. Keep what a step does not need on the CPU.".into(),
        Role::KvCache => remedy(Remedy::SmallerCache).into(),
        Role::Unknown => "This file cannot tell what most of the memory is. Record the program with `whyoom run`.".into(),
        _ if generates => remedy(Remedy::SmallerPrefill).into(),
        _ if !trains => "Use a smaller batch, smaller inputs or lower precision. `whyoom whatif` gives the largest batch that fits.".into(),
        _ if step.is_some_and(|step| !step.trains()) => remedy(Remedy::SmallerEvaluationBatch).into(),
        _ if case.digest.axes.batch_size == Some(1) => {
            format!("The batch size is already 1. {} `whyoom whatif` ranks these.", remedy(Remedy::FewerActivations))
        }
        _ => format!("{} `whyoom whatif` gives the largest batch that fits.", remedy(Remedy::SmallerBatch)),
    }
}

fn evidence(case: Case) -> Vec<String> {
    let (device, moment) = (case.device, case.device.worst());
    let (mut evidence, notable) = (Vec::new(), moment.allocated / 100);
    let modules = moment.modules.iter().filter(|group| group.bytes > notable).take(4);
    let modules: Vec<String> = modules
        .map(|group| format!("{} ({})", code(&group.place.module), size(group.bytes)))
        .collect();
    if !modules.is_empty() {
        evidence.push(format!("The most activations are saved by {}.", list(modules)));
    }
    let fitted = |first: &Breakdown| device.oom.is_some() || case.room() >= Some(first.total());
    if let Some(first) =
        device.first_step_peak.filter(|first| moment.step > Some(0) && fitted(first))
    {
        let state = [Role::OptimizerState, Role::Gradients]
            .map(|role| (role, moment.breakdown[role].saturating_sub(first[role])));
        let state = state
            .into_iter()
            .filter(|&(_, bytes)| bytes > notable)
            .map(|(role, bytes)| format!("{} of {}", size(bytes), words::role(role)));
        let carried = device.carried.iter().filter(|group| group.bytes > notable).take(2);
        let carried = carried.filter_map(|group| {
            Some(format!(
                "the previous {} ({})",
                code(&words::path(&group.holder.as_ref()?.path)),
                size(group.bytes)
            ))
        });
        let added: Vec<String> = state.chain(carried).collect();
        evidence.extend(
            (!added.is_empty())
                .then(|| format!("The first step fitted. Later steps add {}.", list(added))),
        );
    }
    evidence.extend(device.oom.iter().map(|oom| {
        if oom.requested == 0 {
            return format!(
                "{} failed, at {}.",
                words::request(oom),
                code(&words::place(&oom.place))
            );
        }
        format!(
            "The request that failed was for {}, at {}.",
            words::tensor(&Group {
                bytes: oom.requested,
                shape: oom.shape.clone(),
                ..Group::default()
            }),
            code(&words::place(&oom.place))
        )
    }));
    evidence.extend(moment.holders.first().and_then(|group| {
        Some(format!(
            "The largest holder is {}, with {}.",
            code(&words::path(&group.holder.as_ref()?.path)),
            percent(group.bytes, moment.allocated)
        ))
    }));
    evidence
}
