//! Works out how each block grows with a sequence's length or an image's side, call by call.
//!
//! A block's size goes as the length to some power, which is passed on from the inputs of its call.
//! So it survives being folded into another axis. In a Swin, `[8, 56, 56, 96]` has power 2, and so
//! has the same data as windows, `[512, 49, 96]`. No axis of that is a known length, so the growth is
//! in the first, and the scores `[1536, 49, 49]` have power 2 as well. In a ViT the 196 of
//! `[8, 196, 768]` is known to be 14 × 14, and its scores have power 4.

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_model::digest::{Axes, Role};
use whyoom_projection::{Block, BlockId, Call, Draft, Input, Trait, Workload, product};
use whyoom_trace::Dtype;

/// Fused attention pads a length to a multiple of one of these.
const PADDINGS: [u64; 3] = [8, 16, 32];

pub fn resize(
    workload: &Workload,
    draft: &mut Draft,
    axes: &Axes,
    factor: f64,
) -> Result<(), String> {
    let mut reader = Reader {
        workload,
        factor,
        sides: axes.length_axes.len(),
        widths: workload.weights().flat_map(|(_, weight)| weight.dims().to_vec()).collect(),
        batch: workload.batch,
        lengths: FxHashMap::default(),
        powers: vec![None; workload.blocks.len()],
        positions_read: FxHashMap::default(),
    };
    let mut others: Vec<_> = workload
        .blocks
        .iter()
        .enumerate()
        .filter(|(_, it)| it.follows_batch() || it.role == Role::Workspaces)
        .collect();
    others.sort_by_key(|(_, block)| block.born);
    let (mut others, mut next_call) = (others.into_iter().peekable(), 0..workload.calls.len());
    for calls in workload.calls.chunk_by(|a, b| a.origin.step == b.origin.step) {
        reader.start_step(calls, axes);
        for (call, id) in calls.iter().zip(&mut next_call) {
            reader.visit(call)?;
            for input in &mut draft.calls[id].inputs {
                input.share *=
                    factor.powf(reader.of_view(input) - reader.powers[input.block].unwrap_or(0.0));
            }
        }
        // What no call made: a batch from the set-up or a loader, and the request that failed.
        while let Some((id, block)) =
            others.next_if(|(_, it)| it.origin.step <= calls[0].origin.step)
        {
            // One with no shape is taken to grow as the block before it does.
            let unshaped = reader.powers[id.saturating_sub(1)].filter(|_| block.scaling.best > 0);
            let power = block.dims.as_deref().map(|dims| reader.by_value(dims)).or(unshaped);
            reader.powers[id] = reader.powers[id].or(power);
        }
    }
    for (block, power) in draft.blocks.iter_mut().zip(reader.powers) {
        block.resize(factor.powf(power.unwrap_or(0.0)));
    }
    draft.has_longer_inputs |= factor > 1.0;
    Ok(())
}

struct Reader<'a> {
    workload: &'a Workload,
    factor: f64,
    /// 1 for a sequence, and 2 or 3 for an image.
    sides: usize,
    /// The dimensions of parameters.
    widths: FxHashSet<u64>,
    batch: u64,
    /// The power of each size that an axis was seen to have. The first reading of a size stays.
    lengths: FxHashMap<u64, f64>,
    /// By block.
    powers: Vec<Option<f64>>,
    /// How often the step has read one position of a block, as in `x[:, t]`.
    positions_read: FxHashMap<BlockId, u64>,
}

impl Reader<'_> {
    /// Each step has its own length. One that decodes a single token keeps its prompt's.
    fn start_step(&mut self, calls: &[Call], axes: &Axes) {
        self.batch = self.workload.step(&calls[0].origin).batch;
        self.positions_read.clear();
        let read = calls.iter().filter(|call| call.is(Trait::InModel)).flat_map(|it| &it.inputs);
        // The model may first read its input through a view with another number of axes.
        let inputs = read.filter_map(|input| {
            let block = &self.workload.blocks[input.block];
            let shapes = [&input.dims[..], block.dims()];
            shapes.into_iter().find(|it| !block.role.is_state() && it.len() == axes.input.len())
        });
        let is_like_input = |dims: &&[u64]| {
            (0..dims.len()).all(|axis| {
                axes.length_axes.contains(&axis)
                    || Some(axis) == axes.batch_axis
                    || dims[axis] == axes.input[axis]
            })
        };
        let is_recorded = !self.workload.step(&calls[0].origin).has_inferred_calls;
        let dims =
            inputs.take(4).find(is_like_input).filter(|_| is_recorded).unwrap_or(&axes.input);
        let lengths: Vec<u64> =
            axes.length_axes.iter().filter_map(|&axis| dims.get(axis).copied()).collect();
        if lengths.iter().any(|&length| length > 1) {
            self.lengths.clear();
            lengths.iter().for_each(|&length| self.learn(length, 1.0));
            self.learn(
                lengths.iter().fold(1, |all: u64, &it| all.saturating_mul(it)),
                self.sides as f64,
            );
        }
    }

    fn learn(&mut self, length: u64, power: f64) {
        if length > 1 && !self.lengths.contains_key(&length) {
            // Labels are shifted by one token, and a cache is a token longer at each step.
            let padded = PADDINGS.map(|to| length.checked_next_multiple_of(to).unwrap_or(length));
            let near = padded.into_iter().chain([length - 1, length + 1]);
            for size in near
                .filter(|it| self.sides == 1 && *it > 1 && !self.widths.contains(it))
                .chain([length])
            {
                self.lengths.entry(size).or_insert(power);
            }
        }
    }

    /// Of one axis, by its size alone. It may have the batch in it, as `[batch * tokens, width]` has.
    fn of_size(&self, size: u64, is_first: bool) -> f64 {
        let per_sample = (is_first && size.is_multiple_of(self.batch)).then(|| size / self.batch);
        let known = per_sample.and_then(|it| self.lengths.get(&it)).or(self.lengths.get(&size));
        known.copied().filter(|_| per_sample != Some(1)).unwrap_or(0.0)
    }

    fn by_value(&self, dims: &[u64]) -> f64 {
        let is_image = self.sides > 1 && dims.len() == self.sides + 2;
        let all = dims.iter().enumerate().map(|(axis, &size)| self.of_size(size, axis == 0));
        all.sum::<f64>().min(if is_image { self.sides } else { 2 * self.sides } as f64)
    }

    /// Shares a tensor's `power` out among its axes. The second value is what no known length
    /// explains, which is folded into the first axis. Images have their sides last.
    fn by_axis(&self, dims: &[u64], mut power: f64, has_sides_last: bool) -> (Vec<f64>, f64) {
        let mut axes = vec![0.0; dims.len()];
        for nth in 0..dims.len() {
            let axis = if has_sides_last { dims.len() - 1 - nth } else { nth };
            axes[axis] = self.of_size(dims[axis], axis == 0).min(power);
            power -= axes[axis];
        }
        (axes, if power < 0.1 { 0.0 } else { power })
    }

    fn of_view(&self, input: &Input) -> f64 {
        let (block, power) = (&self.workload.blocks[input.block], self.powers[input.block]);
        let gained = || self.by_value(&input.dims) - self.by_value(block.dims());
        match power {
            None if block.role.is_state() && input.share == 1.0 => 0.0,
            // A batch from the set-up, or a slice of a corpus or of a table of positions.
            None => self.by_value(&input.dims),
            Some(power) if input.share > 1.0 => power + gained().max(0.0),
            // One position of many, as in `x[:, 0]`.
            Some(power) if input.share < 1.0 && gained() < 0.0 => {
                (power - self.of_size((1.0 / input.share).round() as u64, false)).max(0.0)
            }
            Some(power) => power,
        }
    }

    /// Where a call's inputs are only inferred, its blocks are read by their sizes alone.
    fn visit_inferred(&mut self, call: &Call) {
        for &id in call.made.iter().filter(|&&id| self.workload.blocks[id].follows_batch()) {
            let dims = self.workload.blocks[id].dims();
            if call.is(Trait::Convolves) && dims.len() == self.sides + 2 {
                dims[2..].iter().for_each(|&side| self.learn(side, 1.0));
                // As patches, with a class token or without.
                let patches = product(&dims[2..]) as u64;
                [patches, patches.saturating_add(1)]
                    .into_iter()
                    .for_each(|it| self.learn(it, self.sides as f64));
            }
            let is_image = self.sides > 1 && dims.len() == self.sides + 2 && dims.last() > Some(&1);
            self.powers[id] = Some(if is_image { self.sides as f64 } else { self.by_value(dims) });
        }
    }

    fn visit(&mut self, call: &Call) -> Result<(), String> {
        if self.workload.step(&call.origin).has_inferred_calls {
            self.visit_inferred(call);
            return Ok(());
        }
        if call.is_forward() && call.inputs.iter().any(|input| self.completes_loop(input)) {
            return Err("cannot be estimated: the program loops over the positions, so it would make more tensors, and not larger ones. Record the other size".into());
        }
        let forward = call.forward.map(|id| &self.workload.calls[id]);
        let inputs = call.inputs.iter().chain(forward.iter().flat_map(|it| &it.inputs));
        let views: Vec<(&Input, f64)> = inputs.map(|input| (input, self.of_view(input))).collect();
        views.iter().for_each(|&(input, power)| self.learn_from_view(&input.dims, power));
        for &id in &call.made {
            let block = &self.workload.blocks[id];
            let special = match call.is_forward() && self.workload.result(call) == Some(id) {
                true => self.of_result(call, &views, block.dims())?,
                false => None,
            };
            self.powers[id] = Some(special.unwrap_or_else(|| self.of_block(call, &views, block)));
        }
        Ok(())
    }

    /// Whether the step has now read a block's positions one at a time, or in equal pieces as
    /// `split` gives them: all of them, or all but one.
    fn completes_loop(&mut self, input: &Input) -> bool {
        let (block, positions) = (&self.workload.blocks[input.block], input.share.recip().round());
        // A block may be flat, so a piece is known by an axis that is its share of a length.
        let is_share = |&size: &u64| {
            let whole = size.saturating_mul(positions as u64);
            let is_length = self.lengths.get(&whole) == Some(&1.0) && !self.widths.contains(&whole);
            size > 1 && is_length && !input.dims.contains(&whole)
        };
        let is_piece = self.sides == 1 && input.dims.iter().skip(1).any(is_share);
        let is_one_position = self.of_size(positions as u64, false) > 0.0
            && self.by_value(&input.dims) < self.by_value(block.dims());
        positions > 2.0 && !block.role.is_state() && (is_piece || is_one_position) && {
            let read = self.positions_read.entry(input.block).or_default();
            *read += 1;
            *read + 1 >= positions as u64
        }
    }

    /// Patches that were made by reshaping: if the first axis is the batch alone, growth that no known
    /// length explains is in the axes that are no widths.
    fn learn_from_view(&mut self, dims: &[u64], power: f64) {
        let is_unexplained =
            dims.len() > 2 && dims[0] == self.batch && self.by_axis(dims, power, false).1 == power;
        let others: Vec<u64> =
            dims.iter().skip(1).copied().filter(|it| !self.widths.contains(it)).collect();
        if is_unexplained && power > 0.0 && [1, self.sides].contains(&others.len()) {
            others.iter().for_each(|&size| self.learn(size, power / others.len() as f64));
            self.learn(product(&others) as u64, power);
        }
    }

    /// As an input of its size grows, or else as the fastest input does, with the axes that differ.
    fn of_block(&self, call: &Call, views: &[(&Input, f64)], block: &Block) -> f64 {
        let alike = views.iter().filter(|(it, _)| product(&it.dims) == product(block.dims()));
        let (dims, power) =
            fastest(views.iter()).map_or((&[][..], 0.0), |(it, power)| (&it.dims, power));
        let explained =
            if power > 0.0 { self.by_value(dims).min(power) } else { self.by_value(dims) };
        let is_scratch =
            block.dims.is_none() || (block.dtype == Dtype::UINT8 && block.dims().len() == 1);
        match fastest(alike) {
            _ if is_scratch && block.scaling.best > 0 => power,
            _ if is_scratch => 0.0,
            _ if !call.is_forward() && !block.follows_batch() => 0.0,
            Some((_, power)) => power,
            None if call.is(Trait::Concatenates) || call.is(Trait::CutsIntoFrames) => power,
            None => (power + self.by_value(block.dims()) - explained).max(0.0),
        }
    }

    /// For the operators that change a tensor's axes. `None` for any other.
    fn of_result(
        &mut self,
        call: &Call,
        views: &[(&Input, f64)],
        dims: &[u64],
    ) -> Result<Option<f64>, String> {
        let Some((data, power)) = fastest(views.iter()).filter(|it| it.1 > 0.0) else {
            return Ok(None);
        };
        if call.is(Trait::IsLinear) && self.has_growth_in_width(&data.dims, power) {
            return Err("cannot be estimated: a linear layer is as wide as a size that seems to grow, so its weights might change too. Record the other size".into());
        }
        if call.is(Trait::TakesSize) && !self.is_in_proportion(&data.dims, dims) {
            return Err("cannot be estimated: the model resizes its data, perhaps to a fixed size. Record the other size".into());
        }
        let has_new_size = views.iter().all(|(it, _)| product(&it.dims) != product(dims));
        let is_resampled =
            dims.len() == data.dims.len() && (has_new_size || call.is(Trait::Convolves));
        Ok(if call.is(Trait::PoolsToFixedSize) {
            Some(0.0)
        } else if call.is(Trait::IsLinear) || call.is(Trait::Embeds) {
            Some(power)
        } else if call.is(Trait::MultipliesMatrices) {
            self.of_product(views)
        } else {
            is_resampled.then(|| self.of_resampled(call, views, (&data.dims, power), dims))
        })
    }

    /// Whether each new size is a known length, or a whole multiple or fraction of the old size. A
    /// real Fourier transform gives half and one more.
    fn is_in_proportion(&self, before: &[u64], after: &[u64]) -> bool {
        before.iter().zip(after).all(|(&old, &new)| {
            let (small, large) = (old.min(new).max(1), old.max(new));
            let is_fraction = new < old && (old / (old / small)).abs_diff(new) <= 1;
            let is_real_transform = small == large / 2 + 1;
            self.lengths.contains_key(&new)
                || large.is_multiple_of(small)
                || is_fraction
                || is_real_transform
        })
    }

    /// As in a flattened image, `[batch, channels * height * width]`.
    fn has_growth_in_width(&self, dims: &[u64], power: f64) -> bool {
        let (axes, folded) = self.by_axis(dims, power, false);
        axes.last() > Some(&0.0) || (folded > 0.0 && dims.len() == 2 && dims[0] == self.batch)
    }

    /// `a @ b` loses the axis that it sums over, and gains the columns of `b`.
    fn of_product(&mut self, views: &[(&Input, f64)]) -> Option<f64> {
        let [.., (a, of_a), (b, of_b)] = *views else { return None };
        let (&[.., rows, inner], &[.., other, columns]) = (&*a.dims, &*b.dims) else { return None };
        let [.., of_rows, summed] = self.by_axis(&a.dims, of_a, false).0[..] else { return None };
        (inner == other).then_some(())?;
        self.lengths.entry(rows).or_insert(of_rows);
        Some(of_a - summed + self.of_size(columns, false).min((of_b - summed).max(0.0)))
    }

    /// After a convolution, pooling, padding or joining, an axis that was a length is one still.
    fn of_resampled(
        &mut self,
        call: &Call,
        views: &[(&Input, f64)],
        (before, power): (&[u64], f64),
        dims: &[u64],
    ) -> f64 {
        let is_image = self.sides > 1 && dims.len() == self.sides + 2;
        let ends_in_side =
            is_image && before.last().is_some_and(|it| self.lengths.contains_key(it));
        let (axes, folded) = self.by_axis(before, power, ends_in_side || call.is(Trait::Convolves));
        // Joined tensors grow apart: one class token stays one, beside ever more patches.
        let grown: f64 =
            views.iter().map(|(it, power)| product(&it.dims) * self.factor.powf(*power)).sum();
        let is_joined = call.is(Trait::Concatenates) && self.factor != 1.0;
        let joined = is_joined.then(|| (grown / product(dims)).log(self.factor));
        let kept = dims.iter().copied().zip(axes).filter(|&(size, power)| size > 1 && power > 0.0);
        let (sizes, powers): (Vec<u64>, Vec<f64>) = kept.unzip();
        for (&size, &own) in sizes.iter().zip(&powers) {
            self.learn(size, joined.filter(|_| sizes.len() == 1).unwrap_or(own));
        }
        let total: f64 = powers.iter().sum();
        self.learn(product(&sizes) as u64, total);
        let may_broadcast = views.iter().filter(|it| it.1 > 0.0).count() > 1;
        joined.unwrap_or((total + folded).max(if may_broadcast {
            self.by_value(dims)
        } else {
            0.0
        }))
    }
}

/// The input that grows fastest, and of several, the largest.
fn fastest<'a: 'b, 'b>(
    views: impl Iterator<Item = &'b (&'a Input, f64)>,
) -> Option<(&'a Input, f64)> {
    views
        .copied()
        .max_by(|a, b| a.1.total_cmp(&b.1).then(product(&a.0.dims).total_cmp(&product(&b.0.dims))))
}
