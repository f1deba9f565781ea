//! Enough is free in the cache, but in no single block.

use super::{Case, Finding, Kind, MARKED_SHARE, Severity, locations};
use crate::words::{self, code, size};

/// Some memory is always stranded. With less than this share, the device was simply full.
const STRANDED_SHARE: f64 = 0.15;
/// Without an OOM, a cache is worth a word only when it is this large, and half again the peak.
const NOTABLE_CACHE: u64 = 1 << 30;

pub fn find(case: &Case, found: &[Finding]) -> Vec<Finding> {
    let device = case.device;
    let fix = match case.digest.environment.allocator_settings.contains("expandable_segments:True")
    {
        true => {
            "Make the sizes repeat: pad to a few fixed sizes, or multiply by a mask and do not index with it."
        }
        false => {
            "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`, or pad tensors to a few fixed sizes."
        }
    };
    let Some(oom) = &device.oom else {
        let cached = device.peak_reserved.saturating_sub(device.peak_allocated);
        let advice = Finding {
            bytes: cached,
            holder: Some(super::CACHE.into()),
            summary: format!(
                "PyTorch reserved {} to hold a peak of {}. nvidia-smi shows the larger figure.",
                size(device.peak_reserved),
                size(device.peak_allocated)
            ),
            fix: fix.into(),
            ..case.finding(
                Kind::Fragmentation,
                Severity::Advice,
                "The cache is much larger than what is in use",
            )
        };
        return Vec::from_iter(
            (cached >= NOTABLE_CACHE.max(device.peak_allocated / 2)).then_some(advice),
        );
    };
    let cached = oom.moment.reserved.saturating_sub(oom.moment.allocated);
    let would_fit = cached + oom.device_free.unwrap_or(0) >= oom.requested;
    let is_leak = found.iter().any(|one| {
        one.kind.is_growth() && words::ratio(one.bytes, device.peak_allocated) >= MARKED_SHARE
    });
    if !would_fit
        || words::ratio(cached, oom.moment.reserved) < STRANDED_SHARE
        || cached < 64 << 20
        || is_leak
    {
        return Vec::new();
    }
    let mut evidence = vec![format!(
        "At the OOM, {} was allocated and {} reserved. Segments that are partly in use cannot be given back, even by `empty_cache()`.",
        size(oom.moment.allocated),
        size(oom.moment.reserved)
    )];
    if let Some(usual) = &device.usual {
        let inputs = if usual.inputs_vary {
            "The inputs' shapes vary"
        } else {
            "The inputs' shapes are always the same"
        };
        evidence.push(format!(
            "{inputs}. The usual step allocates {} and reserves {}.",
            size(usual.step.peak),
            size(usual.step.reserved)
        ));
    }
    evidence.push(format!("The request came from {}.", code(&oom.place.label())));
    vec![Finding {
        bytes: cached,
        holder: Some(super::CACHE.into()),
        locations: locations(&oom.place.frames),
        summary: format!(
            "A request for {} failed {}, with {} free in PyTorch's cache. That memory is in pieces, the largest of them {}.",
            size(oom.requested),
            words::when(case.digest, &oom.moment),
            size(cached),
            size(oom.largest_free_block)
        ),
        fix: fix.into(),
        saves: Some(cached),
        evidence,
        ..case.finding(
            Kind::Fragmentation,
            Severity::Problem,
            "Enough memory is free, but in no single block",
        )
    }]
}
