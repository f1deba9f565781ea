//! Arithmetic that several stages share.

pub fn ratio(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

/// At most `most` items and the last, evenly spread.
pub fn thin_evenly<T: Clone>(items: &[T], most: usize) -> Vec<T> {
    let stride = items.len().div_ceil(most.max(1)).max(1);
    let kept = items.iter().enumerate().filter(|(at, _)| at % stride == 0 || at + 1 == items.len());
    kept.map(|(_, item)| item.clone()).collect()
}
