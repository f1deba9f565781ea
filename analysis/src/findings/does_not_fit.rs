//! Nothing leaks; one step needs more than the capacity.

use whyoom_trace::Phase;

use super::{Case, Finding, Kind, Severity, is_explained, locations};
use crate::{
    categories::Category,
    words::{self, code, list, percent, size},
};

pub fn find(case: &Case, found: &[Finding]) -> Vec<Finding> {
    let device = case.device;
    if !(device.oom.is_some() || case.exceeds_capacity()) || is_explained(case, found) {
        return Vec::new();
    }
    let moment = device.worst();
    let mut largest: Vec<(Category, u64)> = Category::ALL
        .into_iter()
        .zip(moment.breakdown)
        .filter(|&(_, bytes)| bytes > moment.allocated / 20)
        .collect();
    largest.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
    let parts = list(
        largest
            .iter()
            .take(3)
            .map(|(category, bytes)| format!("{} ({})", category.name(), size(*bytes))),
    );
    let mut evidence = Vec::new();
    let modules = moment.modules.iter().filter(|share| share.bytes > moment.allocated / 100);
    let modules: Vec<String> = modules
        .take(4)
        .map(|share| format!("{} ({})", code(&share.place.module), size(share.bytes)))
        .collect();
    if !modules.is_empty() {
        evidence.push(format!("The most activations are saved by {}.", list(modules)));
    }
    if let Some(first) = device.first_step_peak.filter(|_| moment.step > Some(0)) {
        let added = Category::ALL.into_iter().zip(first).zip(moment.breakdown).filter(
            |&((category, before), now)| {
                matches!(category, Category::OptimizerState | Category::Gradients)
                    && now > before + moment.allocated / 100
            },
        );
        let mut added: Vec<String> = added
            .map(|((category, before), now)| {
                format!("{} of {}", size(now - before), category.name())
            })
            .collect();
        let carried =
            device.carried.iter().filter(|share| share.bytes > moment.allocated / 100).take(2);
        added.extend(carried.filter_map(|share| {
            Some(format!(
                "the previous {} ({})",
                code(&share.holder.as_ref()?.path),
                size(share.bytes)
            ))
        }));
        if !added.is_empty() {
            evidence.push(format!("The first step fitted. Later steps add {}.", list(added)));
        }
    }
    let request = device.oom.as_ref().filter(|oom| oom.requested > moment.allocated);
    evidence.extend(device.oom.iter().map(|oom| {
        format!(
            "The request that failed was for {}, at {}.",
            size(oom.requested),
            code(&oom.place.label())
        )
    }));
    evidence.extend(moment.holders.iter().take(1).filter_map(|share| {
        Some(format!(
            "The largest holder is {}, with {}.",
            code(&share.holder.as_ref()?.path),
            percent(share.bytes, moment.allocated)
        ))
    }));
    let batch = case.digest.batch_size;
    let fix = match largest.first().map(|&(category, _)| category) {
        _ if request.is_some() => {
            "One tensor is larger than everything else together. Check its shape for a broadcast that you did not mean, or compute it in pieces."
        }
        Some(Category::Parameters | Category::OptimizerState | Category::Gradients) => {
            "A smaller batch will not help much. Use a smaller model, lower precision, or an optimizer with less state. `whyoom whatif` ranks these."
        }
        Some(Category::SetUp) => "Keep the data on the CPU, and move one batch at a time.",
        _ if batch == Some(1) => {
            "The batch size is already 1. Use smaller inputs, mixed precision or activation checkpointing. `whyoom whatif` ranks these."
        }
        _ => {
            "Use a smaller batch, with gradient accumulation to keep the effective size. `whyoom whatif` gives the largest that fits."
        }
    };
    let room =
        case.capacity.map_or("more than the device had".into(), |capacity| match case.outside() {
            0 => format!("and there is {}", size(capacity)),
            outside => {
                format!("and there is {}, less {} outside PyTorch", size(capacity), size(outside))
            }
        });
    let failing = device.oom.iter().map(|oom| &oom.place).filter(|_| request.is_some());
    // Backward has no line worth changing: its sizes are chosen in the forward pass.
    let main = match largest.first() {
        Some(&(Category::Temporaries, _)) if moment.phase == Phase::Backward => {
            Category::Activations
        }
        first => first.map_or(Category::Activations, |&(category, _)| category),
    };
    let mut sites: Vec<_> = moment.sites.iter().collect();
    sites.sort_by_key(|share| (share.place.phase == Phase::Backward, share.category != main));
    let places = failing.chain(sites.into_iter().map(|share| &share.place));
    let caught =
        device.oom.as_ref().is_some_and(|oom| !oom.ended_the_work()) && case.digest.is_complete();
    let leaks = if found.iter().any(|one| one.kind.is_growth() && one.severity == Severity::Problem)
    {
        "No leak explains this"
    } else {
        "Nothing leaks"
    };
    vec![Finding {
        bytes: case.needed(),
        locations: locations(
            places
                .take(2)
                .flat_map(|place| place.innermost().into_iter().chain(place.outside_model())),
        ),
        summary: format!(
            "{leaks}. The program needs {}{} {}, {room}.{}{}",
            if device.oom.is_some() { "at least " } else { "" },
            size(case.needed()),
            words::when(case.digest, moment),
            if parts.is_empty() { parts } else { format!(" Most of what it holds is {parts}.") },
            if caught { " It caught the error and went on." } else { "" },
        ),
        fix: fix.into(),
        evidence,
        ..case.finding(
            Kind::DoesNotFit,
            if caught { Severity::Advice } else { Severity::Problem },
            "One step needs more memory than there is",
        )
    }]
}
