//! Tells whether a loss makes a batch's samples depend on each other, from its graph at two sizes.
//!
//! With 16 samples and then 4, a result of `[16, 512]` and then `[4, 512]` follows the batch. One of
//! `[16, 16]` and then `[4, 4]` compares samples. And one of `[512]` both times, made from the first,
//! is a statistic of the batch.

use std::collections::BTreeMap;

use crate::survey::{Node, NodeResult};

/// The axes that are `factor` times larger than in the closest result of that name in `smaller`.
/// `None` if there is no such result, as when the batches are padded to other lengths.
fn scaled_axes(
    smaller: &BTreeMap<&str, Vec<&[u64]>>,
    (name, shape): &NodeResult,
    factor: u64,
) -> Option<Vec<usize>> {
    let against = |other: &&[u64]| {
        let differing: Vec<usize> =
            (0..shape.len()).filter(|&axis| other.get(axis) != Some(&shape[axis])).collect();
        let is_scaled = |&axis: &usize| other[axis].checked_mul(factor) == Some(shape[axis]);
        (other.len() == shape.len() && differing.iter().all(is_scaled)).then_some(differing)
    };
    smaller.get(name.as_str())?.iter().filter_map(against).min_by_key(Vec::len)
}

/// `factor` is how many times as many samples the `larger` graph has.
pub fn mixes_samples(larger: &[Node], smaller: &[Node], factor: u64) -> bool {
    let mut shapes = BTreeMap::<&str, Vec<&[u64]>>::new();
    for (name, shape) in smaller.iter().flat_map(|it| it.inputs.iter().chain([&it.result])) {
        shapes.entry(name).or_default().push(shape);
    }
    shapes.values_mut().for_each(|all| {
        all.sort();
        all.dedup();
    });
    let axes = |result| scaled_axes(&shapes, result, factor);
    larger.iter().any(|node| {
        let inputs: Vec<Vec<usize>> =
            node.inputs.iter().filter_map(axes).filter(|it| !it.is_empty()).collect();
        let is_along_batch =
            node.axis.is_some_and(|axis| inputs.iter().any(|it| it.contains(&axis)));
        let is_statistic = axes(&node.result).is_some_and(|it| it.is_empty())
            && !inputs.is_empty()
            && !node.sums_loss;
        is_along_batch
            || is_statistic
            || inputs.iter().any(|it| it.len() > 1)
            || node.result.0.starts_with("Pdist")
    })
}
