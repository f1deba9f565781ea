//! Longer sequences, or larger images.

use rustc_hash::FxHashSet;
use whyoom_model::digest::Role;
use whyoom_trace::Phase;

use crate::{baseline::Baseline, lever::Lever, maker::Trait, plan::Planned};

/// Fused kernels round a length up to a multiple of at most this.
const PADDING: u64 = 128;

/// Tells which of a step's dimensions follow the input's length.
pub(super) struct Ruler<'a> {
    batch: u64,
    /// The dimensions of parameters.
    widths: &'a FxHashSet<u64>,
    /// This step's tokens in a sequence; or in an image that has been cut into patches.
    tokens: FxHashSet<u64>,
    /// How many tokens decoding may have added.
    decoded: u64,
    /// 0 for a sequence, or else an image's sides.
    sides: usize,
}

impl Ruler<'_> {
    fn is_tokens(&self, dim: u64) -> bool {
        let is_near = |&length: &u64| {
            let is_padded = dim.is_multiple_of(8) && dim <= length.next_multiple_of(PADDING);
            dim + 1 >= length && (dim <= length + 1 + self.decoded || is_padded)
        };
        self.tokens.contains(&dim)
            || (dim > 1 && !self.widths.contains(&dim) && self.tokens.iter().any(is_near))
    }

    /// As in `[batch * tokens, width]`. Labels may be shifted by one.
    fn has_tokens(&self, dim: u64) -> bool {
        let rows = |length: u64| length.saturating_mul(self.batch).max(1);
        let is_in = |&length: &u64| dim.is_multiple_of(rows(length)) || dim == rows(length - 1);
        self.tokens.iter().any(|length| *length > 1 && is_in(length))
    }

    /// How many of a block's dimensions are tokens. Only attention has two.
    pub fn token_axes(&self, block: &Planned, dims: &[u64]) -> i32 {
        let last = dims.len().saturating_sub(1);
        let counts = |&(at, &dim): &(usize, &u64)| match at {
            0 if dims.len() <= 2 && self.has_tokens(dim) => true,
            0 => (dim != self.batch || dims.get(1) == Some(&self.batch)) && self.is_tokens(dim),
            // A width may happen to equal the length.
            _ if at == last && self.widths.contains(&dim) && dims.len() > 1 => {
                let is_square = dims[at - 1] == dim
                    && (dims.len() > 3 || dims[0] != self.batch || block.is(Trait::Scores));
                let is_ids = dims.len() == 2 && dims[0] == self.batch;
                self.tokens.contains(&dim) && (is_square || is_ids)
            }
            _ => self.is_tokens(dim),
        };
        dims.iter().enumerate().filter(counts).count().min(2) as i32
    }

    /// The power of the factor by which a block grows.
    fn power(&self, block: &Planned, dims: &[u64]) -> i32 {
        let tokens = self.token_axes(block, dims);
        match self.sides {
            0 if tokens == 0 && self.tokens.is_empty() => i32::from(dims.len() == 3),
            0 => tokens,
            sides if tokens > 0 && (dims.len() != sides + 2 || !block.is(Trait::Convolves)) => {
                tokens * sides as i32
            }
            // Images and their labels end with their sides, unless those have been pooled away.
            sides if dims.len() > sides && dims.last() > Some(&1) => sides as i32,
            _ => 0,
        }
    }
}

impl Baseline {
    /// Calls `work` with each step's blocks, and the ruler for them.
    pub(super) fn by_length(
        &self,
        blocks: &mut [Planned],
        mut work: impl FnMut(&Ruler, &mut [Planned]),
    ) {
        let (digest, widths) = (&self.run.digest, self.plan.widths());
        let lengths = digest.axes.lengths();
        let sides = if lengths.len() > 1 { lengths.len() } else { 0 };
        let decoded =
            if digest.training_steps == 0 { digest.decode_steps.max(digest.steps) } else { 0 };
        let mut ruler = Ruler {
            batch: self.batch,
            widths: &widths,
            tokens: FxHashSet::default(),
            decoded,
            sides,
        };
        for step in
            blocks.chunk_by_mut(|a, b| a.step == b.step).filter(|step| step[0].step.is_some())
        {
            ruler.batch = self.own_batch(&step[0]);
            let in_model = || {
                step.iter()
                    .filter(|block| block.phase == Phase::Forward && block.is(Trait::InModel))
            };
            let is_strided =
                in_model().any(|block| block.is(Trait::Convolves) && self.dims(block).len() == 3);
            let tokens = |block: &Planned| match *self.dims(block) {
                [batch, _, length]
                    if is_strided && batch == ruler.batch && block.is(Trait::Convolves) =>
                {
                    Some(length)
                }
                [_, _, _] if is_strided => None,
                [batch, tokens, _] | [tokens, batch, _] if batch == ruler.batch && tokens > 1 => {
                    Some(tokens)
                }
                // An embedding's result is made flat, and viewed later.
                [rows, _]
                    if block.is(Trait::Embeds)
                        && rows > ruler.batch
                        && rows.is_multiple_of(ruler.batch) =>
                {
                    Some(rows / ruler.batch)
                }
                _ => None,
            };
            let is_source = |block: &&Planned| {
                block.is(Trait::Embeds) || block.is(Trait::Adds) || block.is(Trait::Convolves)
            };
            let found: FxHashSet<u64> = in_model().filter(is_source).filter_map(tokens).collect();
            // A step that decodes one token attends to those of the prompt before it.
            if !found.is_empty() {
                ruler.tokens = found;
            } else if decoded == 0 || ruler.tokens.is_empty() {
                let first = in_model().find_map(tokens).filter(|_| digest.axes.length_varies);
                ruler.tokens =
                    first.or(lengths.first().copied()).filter(|_| sides == 0).into_iter().collect();
            }
            work(&ruler, step);
        }
    }

    pub(super) fn resize_input(&self, blocks: &mut [Planned], factor: f64) {
        self.by_length(blocks, |ruler, step| {
            let mut last = 0;
            for block in step
                .iter_mut()
                .filter(|block| block.role.is_per_step() || self.grows_with_batch(block))
            {
                let dims = self.dims(block);
                let power = match self.grows_with_batch(block) {
                    // Scratch memory, or a request that failed, is for the result before it.
                    true if dims.is_empty() || block.role == Role::Workspaces => last,
                    true => ruler.power(block, dims),
                    // Masks and tables of positions.
                    false if block.phase == Phase::Forward && !block.is(Trait::Casts) => {
                        ruler.token_axes(block, dims) * ruler.sides.max(1) as i32
                    }
                    false => 0,
                };
                last = if self.follows_batch(block) { power } else { last };
                block.resize(factor.powi(power));
                // The length may be folded into the batch's axis, as windows of an image are.
                if power == 0 && self.follows_batch(block) && block.is(Trait::InLayer) {
                    let grown = factor.powi(ruler.sides.max(1) as i32);
                    block.doubt += block.bytes * (grown - 1.0).max(0.0);
                }
            }
        });
    }

    /// Whether the length equals a width, so that a shape cannot say which of them it has.
    pub(crate) fn doubts_length(&self, levers: &[Lever]) -> bool {
        levers.iter().any(|lever| matches!(lever, Lever::Input(_) | Lever::Tokens(_)))
            && matches!(self.run.digest.axes.lengths()[..], [length] if self.plan.widths().contains(&length))
    }
}
