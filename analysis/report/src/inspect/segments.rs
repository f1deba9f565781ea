//! The caching allocator's segments at one instant, with their free ranges.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};
use whyoom_model::live_set::LiveSet;

const MOST_SEGMENTS: usize = 400;
/// The most free ranges that are drawn in one segment. Any others are too narrow to see.
const MOST_FREE_RANGES: usize = 200;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Segments {
    /// Those with the most free bytes.
    pub listed: Vec<SegmentMap>,
    /// How many others there are, and their sums.
    pub others: u64,
    pub others_size: u64,
    pub others_free_bytes: u64,
    pub largest_free_block: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SegmentMap {
    pub size: u64,
    pub stream: u64,
    pub free_bytes: u64,
    /// The largest free ranges, each as its offset in the segment and its size.
    pub free: Vec<(u64, u64)>,
}

impl Segments {
    pub(super) fn of(live: &LiveSet) -> Self {
        let mut listed = Vec::new();
        for (segment, mut free) in live.free_blocks() {
            let free_bytes = free.iter().map(|&(_, size)| size).sum();
            free.sort_by_key(|&(_, size)| Reverse(size));
            let free = free.iter().take(MOST_FREE_RANGES);
            let free = free.map(|&(at, size)| (at - segment.address, size)).collect();
            listed.push(SegmentMap {
                size: segment.size,
                stream: segment.stream,
                free_bytes,
                free,
            });
        }
        let largest = listed.iter().filter_map(|it| it.free.first()).map(|&(_, size)| size).max();
        listed.sort_by_key(|it| Reverse((it.free_bytes, it.size)));
        let others = listed.split_off(listed.len().min(MOST_SEGMENTS));
        Segments {
            listed,
            others: others.len() as u64,
            others_size: others.iter().map(|it| it.size).sum(),
            others_free_bytes: others.iter().map(|it| it.free_bytes).sum(),
            largest_free_block: largest.unwrap_or(0),
        }
    }
}
