//! One step needs more than there is.

use std::cmp::Reverse;

use whyoom_model::digest::{Breakdown, Group, Role};
use whyoom_remedies::{Facts, suggestions};
use whyoom_rules::{Case, Shortfall};
use whyoom_trace::Device;

use super::inference;
use crate::{
    finding::Finding,
    words::{self, code, list, percent, size},
};

pub fn describe(found: Finding, case: Case, shortfall: Shortfall) -> Finding {
    let moment = case.device.worst();
    let leaks = if shortfall.has_leak {
        "The leak is too small to explain this."
    } else {
        "No leak was found."
    };
    let mut summary = leaks.to_owned();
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
    } else if let Some(oom) = case.device.oom.as_ref().filter(|_| shortfall.is_one_request) {
        summary += &format!(
            " Most of the memory needed is the one request that failed ({}).",
            size(oom.requested)
        );
    } else if !largest.is_empty() {
        let parts = largest
            .iter()
            .take(3)
            .map(|&(role, bytes)| format!("{} ({})", words::role(role), size(bytes)));
        summary += &format!(" Most of the memory is {}.", list(parts));
        summary.extend(largest.first().and_then(|&(role, _)| what_it_is(role)));
    }
    Finding {
        title: "One step needs more memory than there is".into(),
        summary,
        fix: special_fix(case, shortfall)
            .map_or_else(|| suggested_fix(case, shortfall), String::from),
        follows_plan: special_fix(case, shortfall).is_none(),
        evidence: evidence(case),
        ..found
    }
}

/// For a reader who does not know the word.
fn what_it_is(role: Role) -> Option<&'static str> {
    match role {
        Role::Activations => Some(
            " Saved activations are what the forward pass keeps for backward, and they grow with the batch and the input's size.",
        ),
        Role::Temporaries => Some(
            " Temporaries are the layers' intermediate results, and they grow with the batch and the input's size.",
        ),
        Role::Parameters => {
            Some(" Parameters are the model's weights, which no smaller batch shrinks.")
        }
        Role::OptimizerState => {
            Some(" The optimizer's state grows with the model, and no smaller batch shrinks it.")
        }
        _ => None,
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
        format!(" So training needs {} before any activation, and no batch size fits.", size(floor))
    });
    (!parts.is_empty()).then(|| {
        format!(" Still to come before the first optimizer step ends: {}.{floor}", list(parts))
    })
}

/// What a plan cannot say, since it changes sizes only.
fn special_fix(case: Case, shortfall: Shortfall) -> Option<&'static str> {
    let generates = case.digest.training_steps == 0 && case.device.cache.is_some();
    let largest = case
        .device
        .worst()
        .sites
        .iter()
        .find(|group| group.role == shortfall.main_role)
        .map(|group| &group.place);
    let has_no_batch = case.digest.axes.batch_size <= Some(1) || case.device.worst().step.is_none();
    let is_in_metric = largest.is_some_and(|place| place.computes_metric);
    match shortfall.main_role {
        _ if case.allowance().is_some() && Some(case.demand()) < case.capacity => {
            Some("Allow a larger fraction with `set_per_process_memory_fraction`.")
        }
        Role::Temporaries if is_in_metric => Some(
            "This metric keeps every prediction, and `compute()` then works on all at once. If it takes `thresholds=200`, that makes it small, and slightly less exact. Otherwise give it `compute_on_cpu=True`.",
        ),
        Role::SetUp if !case.device.device.is_host() => Some(
            "Most of it was made before the first step. Keep what a step does not need on the CPU.",
        ),
        Role::Unknown => Some(
            "This file cannot tell what most of the memory is. Record the program with `whyoom run`.",
        ),
        _ if shortfall.is_one_request && !generates && has_no_batch => Some(
            "One tensor is larger than everything else together. Check its shape, or compute it in pieces.",
        ),
        _ => None,
    }
}

/// Where no plan is found: the mildest remedy for what takes the most.
fn suggested_fix(case: Case, shortfall: Shortfall) -> String {
    let facts = Facts::of(case.digest, case.device);
    let all = match shortfall.floor {
        Some(_) => suggestions(&facts, &[Role::OptimizerState, Role::Parameters]),
        None => suggestions(&facts, &facts.large_roles()),
    };
    let last_resort = || "Use a smaller model or smaller inputs, or a larger GPU.".into();
    all.first().map_or_else(last_resort, |choice| choice.words(&facts))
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
    let gathers = device.device == Device::Cuda(0) && case.digest.replicas() > 1;
    evidence.extend(gathers.then(|| "`nn.DataParallel` gathers every GPU's outputs on this one. If they are large, compute the loss inside the model's `forward`, or use `DistributedDataParallel`.".into()));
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
        group.holder.as_ref().filter(|holder| holder.is_users())?;
        Some(format!(
            "The largest holder is {}, with {}.",
            code(&words::path(&group.holder.as_ref()?.path)),
            percent(group.bytes, moment.allocated)
        ))
    }));
    evidence
}
