//! The Allocator view: how full PyTorch's cache is at an instant, and why a request did not fit.

use whyoom_model::digest::{CacheMiss, DeviceDigest, Digest};
use whyoom_rules::Case;
use whyoom_trace::Position;

use crate::{inspect::Inspection, words::size};

/// The cache's sizes, each with its label.
pub fn totals(inspection: &Inspection) -> Vec<(&'static str, String)> {
    let moment = &inspection.moment;
    let mut lines = vec![
        ("Reserved", size(moment.reserved)),
        ("Free in the cache", size(moment.reserved.saturating_sub(moment.allocated))),
    ];
    if !inspection.segments.listed.is_empty() {
        lines.push(("Largest free block", size(inspection.segments.largest_free_block)));
    }
    lines
}

/// `None` unless the device's last OOM is at `position`.
pub fn why_it_failed(digest: &Digest, device: &DeviceDigest, position: Position) -> Option<String> {
    let oom = device.oom.as_ref().filter(|oom| oom.moment.position == position)?;
    let cache = match oom.cache_miss() {
        CacheMiss::OutsidePytorch => {
            return Some(
                "A CUDA library's own request failed here. It cannot use PyTorch's cache.".into(),
            );
        }
        CacheMiss::OtherStreamOrPool => {
            "The free blocks that are large enough belong to another stream or pool".into()
        }
        CacheMiss::NoBlockLargeEnough => {
            format!("The largest free block had {}", size(oom.largest_free_block))
        }
    };
    // It ran out of the memory that it had, whatever capacity it is judged against now.
    let limit = match (Case { digest, device, capacity: device.capacity }).allowance() {
        Some(allowed) => format!(
            "`set_per_process_memory_fraction` allows {}, which left {}",
            size(allowed),
            size(allowed.saturating_sub(oom.moment.reserved))
        ),
        None => format!("the driver had {} left", oom.device_free.map_or("no room".into(), size)),
    };
    Some(format!(
        "A request for {} failed here. {cache}, and {limit} for a new segment.",
        size(oom.requested)
    ))
}

#[cfg(test)]
mod tests {
    use whyoom_model::digest::Oom;

    use super::*;

    #[test]
    fn a_failed_request_is_explained_at_its_own_position_only() {
        let why = |requested, position| {
            let oom = Oom { requested, largest_free_block: 2048, ..Oom::default() };
            why_it_failed(
                &Digest::default(),
                &DeviceDigest { oom: Some(oom), ..DeviceDigest::default() },
                position,
            )
        };
        assert!(why(0, 0).unwrap().contains("CUDA library's own request"));
        assert!(why(2048, 0).unwrap().contains("another stream or pool"));
        assert!(why(2049, 0).unwrap().contains("The largest free block had"));
        assert_eq!(why(2049, 1), None);
    }
}
