//! Answers the questions that helpers on a forum always ask first: when it failed, the batch size,
//! the versions, and so on.

use whyoom_model::digest::{Digest, Evidence, Role};
use whyoom_rules::Case;

use crate::{
    rehearsal,
    wording::{host, inference},
    words::{self, code, count, list, number, plain, size},
};

/// If more than a tenth of the memory is leaked or of unknown purpose, no size is given for batch
/// 1.
const DECISIVE_DIVISOR: u64 = 10;

pub fn all(digest: &Digest, capacity: Option<u64>) -> Vec<(String, String)> {
    let case = digest.devices.first().map(|device| Case::new(digest, device, capacity));
    let case = case.as_ref();
    let has_history = !digest.is_moment;
    let answers = [
        ("When", case.and_then(when).filter(|_| has_history)),
        ("Whole need", rehearsal::to_learn_demand(digest)),
        ("Steps", (has_history && digest.steps > 0).then(|| steps(digest))),
        ("Batch", case.and_then(batch).filter(|_| has_history)),
        ("Batch size 1", case.and_then(batch_of_one).filter(|_| has_history)),
        (
            "Generation",
            case.and_then(|&case| inference::budget(case).filter(|_| !case.falls_short())),
        ),
        ("nvidia-smi", case.filter(|it| digest.is_nvidias(it.device)).and_then(driver)),
        ("cuDNN", case.and_then(refused_workspaces)),
        ("Autograd", autograd(digest)),
        ("Host", host::usage(digest)),
        ("Versions", versions(digest, case)),
    ];
    answers.into_iter().filter_map(|(question, answer)| Some((question.into(), answer?))).collect()
}

fn when(case: &Case) -> Option<String> {
    if let Some(first) = &case.device.ran_out_before {
        return Some(rehearsal::ran_out(first));
    }
    let Some(oom) = &case.device.oom else {
        return host::ending(case.digest).map(String::from);
    };
    let times = if oom.count > 1 {
        format!(" It ran out {} in all.", count(oom.count, "time"))
    } else {
        String::new()
    };
    let request = match oom.requested {
        0 => "inside CUDA or one of its libraries,".into(),
        bytes => format!("asking for {}", size(bytes)),
    };
    Some(format!(
        "It ran out of memory on {}, {}, {request} at {}.{times}",
        case.device.device,
        words::when(case.digest, &oom.moment),
        code(&words::place(&oom.place))
    ))
}

fn steps(digest: &Digest) -> String {
    let others = digest.steps.saturating_sub(digest.training_steps);
    let kinds = match (digest.training_steps, others) {
        (0, _) if digest.decode_steps > 0 => format!(
            "{}: {} and {}",
            count(others, "step"),
            count(digest.prefill_steps, "prefill"),
            count(digest.decode_steps, "decoding step")
        ),
        (0, _) if words::step_noun(digest) == "request" => count(others, "request"),
        (0, _) if digest.denoising_steps == others => count(others, "denoising step"),
        (0, _) if digest.denoising_steps > 0 => format!(
            "{}, among {}",
            count(digest.denoising_steps, "denoising step"),
            count(others, "step")
        ),
        (0, _) if digest.steps_evidence != Evidence::Measured => format!(
            "{}, taken from the busiest loop, since no model or backward call was seen",
            count(others, "step")
        ),
        (0, _) => format!("{} with no training", count(others, "step")),
        (training, 0) => count(training, "training step"),
        (training, _) => {
            format!("{} training and {}", number(training), count(others, "validation step"))
        }
    };
    let epochs = if digest.epochs > 1 {
        format!(" in {}", count(digest.epochs, "epoch"))
    } else {
        String::new()
    };
    let optimizer = match (digest.optimizer_steps, digest.autograd.backwards) {
        (0, 0 | 1) => String::new(),
        (0, _) => " No optimizer step was seen.".into(),
        (steps, _) if digest.optimizers.is_empty() => {
            format!(" {}.", count(steps, "optimizer step"))
        }
        (steps, _) => format!(
            " {} ({}).",
            count(steps, "optimizer step"),
            list(digest.optimizers.iter().map(|name| code(name)))
        ),
    };
    let sweep = match digest.later_set_ups {
        0 => String::new(),
        times => format!(" A new model is built between steps {}.", count(times, "time")),
    };
    format!("{kinds}{epochs}.{optimizer}{sweep}")
}

fn batch(case: &Case) -> Option<String> {
    let (axes, usual) =
        (&case.digest.axes, case.device.usual.as_ref().filter(|usual| !usual.inputs.is_empty()));
    let size = axes.batch_size?;
    let mut text =
        if axes.counts_images { count(size, "image") } else { format!("Size {}", number(size)) };
    let rows = axes.batch_axis.and_then(|axis| axes.input.get(axis)).filter(|&&rows| rows != size);
    text += &match (axes.evidence, axes.batch_axis, rows) {
        (Evidence::Inferred, ..) => ", which is a guess from the tensors' shapes: no DataLoader or setting was seen to state it.".into(),
        (.., Some(&rows)) => format!(", which the model gets as {}.", count(rows, "row")),
        (_, Some(1), _) => ", the second dimension.".into(),
        _ => ".".to_owned(),
    };
    let lengths = axes.lengths().into_iter().map(number).collect::<Vec<_>>();
    // A pipeline's models see latents, whose sides are not the image's.
    if lengths.iter().any(|length| length != "1") && !axes.counts_images {
        let (what, up_to) = (
            if lengths.len() == 1 { "Length" } else { "Sides" },
            if axes.length_varies { "up to " } else { "" },
        );
        text += &format!(" {what} {up_to}{}.", lengths.join(" × "));
    }
    let shapes: Vec<String> = match usual {
        Some(usual) => usual.inputs.iter().map(|shape| code(&shape.to_string())).collect(),
        None => case.digest.input_dims.iter().map(|dims| code(&format!("{dims:?}"))).collect(),
    };
    if !shapes.is_empty() {
        let vary = axes.length_varies || usual.is_some_and(|usual| usual.inputs_vary);
        text += &format!(
            " Inputs {}{}.",
            list(shapes),
            if vary { ", which vary from step to step" } else { "" }
        );
    }
    Some(text)
}

/// Whether batch size 1 would fit: a rough answer, which divides all that a step allocates by the
/// batch size. `whyoom whatif` gives a closer one.
fn batch_of_one(case: &Case) -> Option<String> {
    let (batch, moment) = (case.digest.axes.batch_size?.max(1), case.device.worst());
    let parts = moment
        .breakdown
        .parts()
        .into_iter()
        .filter(|&(role, _)| role.is_per_step() || role == Role::Leaked);
    let per_batch: u64 = parts.map(|(_, bytes)| bytes).sum();
    let needs = moment.allocated.saturating_sub(per_batch) + per_batch / batch;
    Some(match case.capacity {
        _ if case.floor() > case.room() && case.room().is_some() => {
            "It would not fit either.".into()
        }
        _ if batch == 1 => return None,
        _ if moment.breakdown[Role::Leaked] > moment.allocated / DECISIVE_DIVISOR => {
            "It would not cure this, since memory piles up from step to step.".into()
        }
        _ if moment.breakdown[Role::Unknown] > moment.allocated / DECISIVE_DIVISOR => {
            return None;
        }
        _ if case.device.oom.is_some() => {
            format!("It would have needed about {} up to the point of the OOM.", size(needs))
        }
        Some(capacity) if needs + case.outside() > capacity => {
            format!("It would need about {}, which does not fit either.", size(needs))
        }
        _ => format!("It would need about {}.", size(needs)),
    })
}

/// Why `nvidia-smi` shows more than PyTorch does.
fn driver(case: &Case) -> Option<String> {
    let device = Some(case.device).filter(|device| device.peak_reserved > 0)?;
    let ours = format!(
        "PyTorch's own peaks on {} are {} allocated and {} reserved.",
        device.device,
        size(device.peak_allocated),
        size(device.peak_reserved)
    );
    Some(match device.outside {
        Some(reading) => {
            let others = reading
                .other_processes
                .filter(|&bytes| bytes > 0)
                .map(|bytes| format!(", {} of it other processes'", size(bytes)));
            format!(
                "{ours} nvidia-smi shows reserved plus up to {} outside PyTorch{}.",
                size(reading.outside()),
                others.unwrap_or_default()
            )
        }
        None => format!(
            "{ours} nvidia-smi shows reserved plus the CUDA context, which was not measured."
        ),
    })
}

fn refused_workspaces(case: &Case) -> Option<String> {
    let refused = Some(case.device.workspaces_refused).filter(|&refused| refused > 0)?;
    Some(format!(
        "A workspace did not fit {}, so it tried another algorithm. That costs only speed, \
         though PyTorch's `num_ooms` counts it.",
        count(refused, "time")
    ))
}

fn autograd(digest: &Digest) -> Option<String> {
    let samples = &digest.autograd.samples;
    let (least, most) =
        (samples.iter().map(|one| one.nodes).min()?, samples.iter().map(|one| one.nodes).max()?);
    let nodes = if samples.iter().any(|one| one.is_partial) {
        format!("at least {}", count(most, "node"))
    } else if least == most {
        count(most, "node")
    } else {
        format!("{} to {}", number(least), count(most, "node"))
    };
    let saved = samples
        .iter()
        .filter_map(|one| one.saved_bytes)
        .max()
        .filter(|_| samples.iter().all(|one| !one.is_partial))
        .map(|bytes| format!(", and saves up to {}", size(bytes)));
    Some(format!("A backward call runs {nodes}{}.", saved.unwrap_or_default()))
}

fn versions(digest: &Digest, case: Option<&Case>) -> Option<String> {
    let environment = &digest.environment;
    let named = [
        ("torch", &environment.torch),
        ("CUDA", &environment.cuda),
        ("Python", &environment.python),
        ("", &environment.platform),
    ];
    let mut parts: Vec<String> = named
        .iter()
        .filter(|(_, version)| !version.is_empty())
        .map(|(name, version)| format!("{name} {}", plain(version)).trim().into())
        .collect();
    parts.extend(case.and_then(|case| {
        Some(format!("{} {}", plain(&case.device.gpu), size(case.device.capacity?)).trim().into())
    }));
    parts.extend(
        (!environment.allocator_settings.is_empty()).then(|| code(&environment.allocator_settings)),
    );
    (!parts.is_empty()).then(|| parts.join(", "))
}
