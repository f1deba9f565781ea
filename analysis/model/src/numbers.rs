//! Arithmetic that several stages share.

/// The bound on a request that failed. Such a request may be absurdly large, so this is far above
/// the bound on other sizes.
pub const LARGEST_REQUEST: u64 = 1 << 60;

/// `part / whole`, with a `whole` of 0 taken as 1.
pub fn ratio(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

/// Every nth item, with n chosen so that at most `most` are taken, and the last item too.
pub fn thin_evenly<T: Clone>(items: &[T], most: usize) -> Vec<T> {
    let stride = items.len().div_ceil(most.max(1)).max(1);
    let kept = items.iter().enumerate().filter(|(at, _)| at % stride == 0 || at + 1 == items.len());
    kept.map(|(_, item)| item.clone()).collect()
}
