//! Longer sequences, or larger images.

use crate::{baseline::Baseline, plan::Planned, scaling::Shapes};

impl Baseline {
    pub(super) fn resize_input(&self, blocks: &mut [Planned], factor: f64) {
        let (axes, fixed) =
            (&self.run.digest.axes, Shapes::of_parameters(&self.run, &self.plan).parameter_dims);
        let lengths = axes.lengths();
        for block in blocks.iter_mut().filter(|block| self.follows_batch(block)) {
            let dims = self.dims(block);
            let power = match lengths[..] {
                [length] if length > 0 => {
                    let is_time = |at: usize, dim: u64| match at {
                        0 => {
                            dim.is_multiple_of(length)
                                && (dim > self.batch || axes.length_axes == [0])
                        }
                        _ => dim == length,
                    };
                    let count =
                        dims.iter().enumerate().filter(|&(at, &dim)| is_time(at, dim)).count();
                    // Only attention has the length twice. Otherwise the second is a width.
                    count.min(if dims.len() >= 4 || !fixed.contains(&length) { 2 } else { 1 })
                }
                // Images and their labels: every dimension after the channels is a side.
                _ if dims.len() + 1 >= axes.input.len() => lengths.len(),
                _ => 0,
            };
            block.bytes *= factor.powi(power as i32);
        }
    }
}
