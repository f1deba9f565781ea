//! Another process, the context or a library holds the memory.

use super::{Case, Finding, Kind, Severity, locations};
use crate::{
    projection::gpus::LARGEST_CONTEXT,
    words::{self, percent, size},
};

const MARKED_SHARE_OF_DEVICE: f64 = 0.25;

pub fn find(case: &Case, _: &[Finding]) -> Vec<Finding> {
    let device = case.device;
    let (Some(reading), Some(capacity)) = (device.outside, case.capacity) else {
        return Vec::new();
    };
    let outside = reading.outside();
    let others = reading.other_processes.filter(|&bytes| bytes >= outside / 2);
    if words::ratio(outside, capacity) < MARKED_SHARE_OF_DEVICE
        || (others.is_none() && outside <= LARGEST_CONTEXT)
    {
        return Vec::new();
    }
    let failed = (device.oom.is_some() || case.exceeds_capacity()) && case.needed() <= capacity;
    let (holder, who, fix) = match (others, reading.other_processes) {
        (Some(bytes), _) => (
            "other processes",
            format!("Other processes hold {} of it.", size(bytes)),
            "Find them with `nvidia-smi`. An old notebook kernel is the usual one. Or choose a free GPU with `CUDA_VISIBLE_DEVICES`.",
        ),
        (_, Some(_)) => (
            "this process, outside PyTorch",
            "It is in this process: the CUDA context and other libraries.".into(),
            "Look for another library that uses the GPU. TensorFlow and JAX take most of it when they start.",
        ),
        _ => (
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
    evidence.extend(device.least_outside.filter(|&least| least < outside / 2).map(|least| {
        format!("It was {} at its lowest, so it arrived during the run.", size(least))
    }));
    vec![Finding {
        bytes: outside,
        holder: Some(holder.into()),
        locations: locations(device.oom.iter().flat_map(|oom| oom.place.innermost())),
        summary: format!(
            "{} of the device's {} ({}) is not PyTorch's. {who}",
            size(outside),
            size(capacity),
            percent(outside, capacity)
        ),
        fix: fix.into(),
        saves: Some(others.unwrap_or(outside)),
        evidence,
        ..case.finding(
            Kind::OutsidePytorch,
            if failed { Severity::Problem } else { Severity::Advice },
            "Much of the GPU is used outside PyTorch",
        )
    }]
}
