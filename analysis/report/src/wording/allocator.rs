//! Memory that no tensor of the program's holds: the cache, workspaces, and what is not PyTorch's.

use whyoom_model::digest::{EmptyCache, Group, Oom, Reading};
use whyoom_rules::{Case, Outsider};
use whyoom_trace::Facility;

use crate::{
    finding::Finding,
    words::{self, code, count, percent, size},
};

const CACHE: &str = "the caching allocator";

pub fn fragmentation(found: Finding, case: Case, oom: Option<&Oom>) -> Finding {
    let device = case.device;
    let is_expandable =
        case.digest.environment.allocator_settings.contains("expandable_segments:True");
    let fix = match is_expandable || !case.digest.offers(Facility::ExpandableSegments) {
        true => {
            "Make the sizes repeat: pad to a few fixed sizes, or multiply by a mask and do not index with it."
        }
        false => {
            "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`, or pad tensors to a few fixed sizes."
        }
    };
    let found = Finding { holder: Some(CACHE.into()), fix: fix.into(), ..found };
    let Some(oom) = oom else {
        let found = match device.peak_awaiting > found.bytes / 2 {
            true => Finding {
                fix: "Let the CPU run less far ahead of the GPU, with `wait_stream` in place of `record_stream`.".into(),
                evidence: vec![format!(
                    "Up to {} was freed, and still waited for another stream.",
                    size(device.peak_awaiting)
                )],
                ..found
            },
            false => found,
        };
        return Finding {
            title: "The cache is much larger than what is in use".into(),
            summary: format!(
                "PyTorch reserved {} to hold a peak of {}. nvidia-smi shows the larger figure.",
                size(device.peak_reserved),
                size(device.peak_allocated)
            ),
            ..found
        };
    };
    if oom.requested == 0 {
        return Finding {
            title: "PyTorch's cache leaves a CUDA library no room".into(),
            summary: format!(
                "A CUDA library's own request failed {}. It cannot use the {} that is free in PyTorch's cache.",
                words::when(case.digest, &oom.moment),
                size(found.bytes)
            ),
            fix: "Call `torch.cuda.empty_cache()` before this line.".into(),
            ..found
        };
    }
    let mut evidence = vec![format!(
        "At the OOM, {} was allocated and {} reserved. Segments that are partly in use cannot be given back, even by `empty_cache()`.",
        size(oom.moment.allocated),
        size(oom.moment.reserved)
    )];
    evidence.extend(device.usual.iter().map(|usual| {
        let inputs = if usual.inputs_vary { "The inputs' shapes vary. " } else { "" };
        format!(
            "{inputs}The usual step allocates {} and reserves {}.",
            size(usual.step.peak),
            size(usual.step.reserved)
        )
    }));
    evidence.push(format!("The request came from {}.", code(&words::place(&oom.place))));
    Finding {
        // A run that died in its first steps may have had more to come than any setting makes room for.
        follows_plan: oom.ended_the_work() && oom.moment.step <= Some(1),
        title: "Enough memory is free, but in no single block".into(),
        summary: format!(
            "A request for {} failed {}, with {} free in PyTorch's cache. That memory is in pieces, the largest of them {}.",
            size(oom.requested),
            words::when(case.digest, &oom.moment),
            size(found.bytes),
            size(oom.largest_free_block)
        ),
        evidence,
        ..found
    }
}

pub fn private_pools(found: Finding, case: Case, oom: &Oom) -> Finding {
    Finding {
        title: "The free memory is in a private pool".into(),
        holder: Some("a CUDA graph's or a MemPool's private pool".into()),
        summary: format!(
            "{} failed {}, with {} free in private pools. A CUDA graph or a `MemPool` keeps all that it ever needed, and lends none of it.",
            words::request(oom),
            words::when(case.digest, &oom.moment),
            size(found.bytes)
        ),
        fix: "Delete the graphs and pools that you have finished with, and their tensors. Let graphs share one `pool=`, or compile without `reduce-overhead`.".into(),
        evidence: vec![format!("The request came from {}.", code(&words::place(&oom.place)))],
        ..found
    }
}

pub fn spilled(found: Finding, case: Case, is_only_cache: bool) -> Finding {
    let (device, capacity) = (case.device, case.capacity.unwrap_or(0));
    // Other programs' share of a desktop's GPU changes, and may not have been measured.
    const MOST_PERCENT: u64 = 90;
    let percent = (100 * case.room().unwrap_or(0) / capacity.max(1)).min(MOST_PERCENT);
    let limit =
        format!("`torch.cuda.set_per_process_memory_fraction(0.{percent:02})` at the start");
    let (cause, fix) = match (is_only_cache, device.has_caching_allocator()) {
        (true, true) => (
            "The tensors alone would fit. PyTorch empties its cache only when the driver refuses it memory, and this driver never does.",
            format!(
                "Call {limit}, so that the cache is emptied in time. That has not been tried. If it then runs out for the gaps between tensors, pad them to a few fixed sizes."
            ),
        ),
        (true, false) => (
            "The tensors alone would fit, and the rest is the allocator's own reserve.",
            format!(
                "Call `torch.{}.empty_cache()` after each large step.",
                device.device.torch_name()
            ),
        ),
        (false, true) => (
            "The tensors themselves do not fit.",
            format!(
                "Make the program fit, as the other findings say. To get an error in place of a slow run, call {limit}."
            ),
        ),
        (false, false) => (
            "The tensors themselves do not fit.",
            "Make the program fit, as the other findings say.".into(),
        ),
    };
    let outside = match device.outside {
        Some(_) => {
            format!("{} was in use outside PyTorch before the GPU was full", size(case.outside()))
        }
        None => "the memory outside PyTorch was not measured".into(),
    };
    Finding {
        title: "The GPU's memory has spilled into the host's".into(),
        summary: format!(
            "PyTorch reserved {} on a GPU of {}. The driver then puts the rest in RAM, which gives no error but can make each step many times slower. {cause}",
            size(device.peak_reserved),
            size(capacity)
        ),
        fix,
        evidence: vec![format!(
            "The tensors took up to {}, and {outside}.",
            size(device.peak_allocated)
        )],
        ..found
    }
}

pub fn outside(found: Finding, case: Case, reading: Reading, outsider: Outsider) -> Finding {
    let (holder, who, fix) = match outsider {
        Outsider::OtherProcesses(bytes) => (
            "other processes",
            format!("Other processes hold {} of it.", size(bytes)),
            "Find them with `nvidia-smi`. An old notebook kernel is the usual one. Or choose a free GPU with `CUDA_VISIBLE_DEVICES`.",
        ),
        Outsider::ThisProcess => (
            "this process, outside PyTorch",
            "It is in this process: the CUDA context and other libraries.".into(),
            "Look for another library that uses the GPU. TensorFlow and JAX take most of it when they start.",
        ),
        Outsider::Unknown => (
            "another process or library",
            "The driver does not say whose it is, which is usual in a container.".into(),
            "Run `nvidia-smi` on the host to see other processes, and look for TensorFlow or JAX in this one.",
        ),
    };
    let mut evidence = vec![format!(
        "The driver saw {} in use while PyTorch had reserved {}.",
        size(reading.used),
        size(reading.reserved)
    )];
    let least = case.device.least_outside.filter(|&least| least < found.bytes / 2);
    evidence.extend(least.map(|least| {
        format!("It was {} at its lowest, so it arrived during the run.", size(least))
    }));
    let capacity = case.capacity.unwrap_or(0);
    Finding {
        title: "Much of the GPU is used outside PyTorch".into(),
        holder: Some(holder.into()),
        summary: format!(
            "{} of the device's {} ({}) is not PyTorch's. {who}",
            size(found.bytes),
            size(capacity),
            percent(found.bytes, capacity)
        ),
        fix: fix.into(),
        evidence,
        ..found
    }
}

pub fn workspace(found: Finding, case: Case, largest: &Group, only_at_first: bool) -> Finding {
    let (why, fix) = match only_at_first {
        true => (
            " Only the first step needs it, which is how `cudnn.benchmark` tries its algorithms. It takes only what is free.",
            "To leave that memory to others, set `torch.backends.cudnn.benchmark = False`.",
        ),
        false => (
            "",
            "For convolutions of images, try `.to(memory_format=torch.channels_last)` on the model and its inputs, so that cuDNN need not transpose them. Otherwise, use a smaller batch.",
        ),
    };
    let (peak, place) = (&case.device.peak, words::place(&largest.place));
    Finding {
        title: "A workspace sets the peak".into(),
        holder: Some(format!("workspace of {place}")),
        summary: format!(
            "{} of the peak ({}) is a library's scratch memory, and no tensor of yours.{why}",
            size(found.bytes),
            percent(found.bytes, peak.allocated)
        ),
        fix: fix.into(),
        evidence: vec![format!(
            "{} took {} {}.",
            code(&place),
            size(largest.bytes),
            words::when(case.digest, peak)
        )],
        ..found
    }
}

pub fn empty_cache(found: Finding, calls: &EmptyCache) -> Finding {
    Finding {
        title: "The cache is emptied in every step".into(),
        holder: Some(CACHE.into()),
        summary: format!(
            "`empty_cache()` ran in {}. It frees no tensor and cannot lower the peak, and it makes each step slower.",
            count(calls.steps, "step")
        ),
        fix: "Remove the call.".into(),
        ..found
    }
}
