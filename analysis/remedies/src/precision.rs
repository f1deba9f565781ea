//! Carries new types through a workload's calls, for mixed precision and for 16-bit weights.
//!
//! Under autocast, `linear(x, w)` copies both to 16 bits, saves the copies in place of the originals,
//! and gives a 16-bit result. Its backward makes 16-bit gradients, which are then converted back.

use rustc_hash::FxHashMap;
use whyoom_model::digest::Role;
use whyoom_projection::{
    Block, BlockId, Call, CallId, Draft, Input, Origin, PLACE, Trait, Workload, product,
};
use whyoom_trace::{Dtype, Phase};

/// float16 and bfloat16 take the same memory, so one stands for both.
pub const HALF: Dtype = Dtype::BFLOAT16;
const FULL: Dtype = Dtype::FLOAT32;

/// `draft` has the weights' new types. `halves_data` says that the program's own tensors are 16-bit too.
pub fn propagate(old: &Workload, draft: &mut Draft, autocasts: bool, halves_data: bool) {
    let mut pass = Pass { old, draft, autocasts, halves_data, known: Known::default() };
    for (call, workspace) in old.convolutions_workspaces() {
        pass.known.workspaces.entry(old.calls[call].end).or_default().push(workspace);
    }
    for (id, call) in old.calls.iter().enumerate() {
        if call.is_forward() { pass.forward(id, call) } else { pass.backward(id, call) }
    }
    for (id, call) in old.forward_calls() {
        pass.convert_gradients(id, call);
    }
}

struct Pass<'a> {
    old: &'a Workload,
    draft: &'a mut Draft,
    autocasts: bool,
    halves_data: bool,
    known: Known,
}

#[derive(Default)]
struct Known {
    /// The type that each forward call computed in, and that it now does.
    types: FxHashMap<CallId, (Dtype, Dtype)>,
    /// What a forward call, and so its backward, reads in place of a block.
    replaced: FxHashMap<(CallId, BlockId), BlockId>,
    /// The results of the program's own casts, which stand for their inputs from then on.
    cast: FxHashMap<BlockId, BlockId>,
    /// Autocast's copies of trained weights, by step.
    cached: FxHashMap<(Option<usize>, BlockId), BlockId>,
    /// When each step leaves autocast, and its cache is emptied: after the loss.
    forward_ends: FxHashMap<Option<usize>, u64>,
    /// The convolutions' workspaces, by when their calls end.
    workspaces: FxHashMap<u64, Vec<BlockId>>,
}

/// `None` for integers and float64, which keep their type.
fn floating(block: &Block) -> Option<Dtype> {
    block.dtype.is_half().then_some(HALF).or((block.dtype == FULL).then_some(FULL))
}

impl Pass<'_> {
    fn now(&self, id: BlockId) -> Option<Dtype> {
        floating(&self.draft.blocks[id])
    }

    /// The widest type among some inputs. A scalar widens nothing.
    fn widest<'i>(&self, inputs: impl Iterator<Item = &'i Input>) -> Option<Dtype> {
        let types = inputs.filter(|it| !it.dims.is_empty()).filter_map(|it| self.now(it.block));
        types.max_by_key(|dtype| dtype.bytes())
    }

    fn set_results(&mut self, call: &Call, was: Dtype, now: Dtype) {
        for &id in &call.made {
            if was != now
                && floating(&self.old.blocks[id]) == Some(was)
                && !self.old.blocks[id].is_weights_gradient()
            {
                self.draft.blocks[id].set_dtype(now);
            }
        }
    }

    /// Adds a converted copy of the `nth` input, just before the call.
    fn copy(&mut self, call: &Call, nth: usize, input: &Input, dtype: Dtype) -> BlockId {
        let born = self.old.start(call).saturating_sub(2 * (call.inputs.len() - nth) as u64).max(1);
        let origin = Origin {
            traits: call.origin.traits & (PLACE | Trait::IsRecomputed) | Trait::Casts,
            ..call.origin
        };
        let source = &self.draft.blocks[input.block];
        let mut copy = Block {
            dims: Some(input.dims.clone()),
            origin,
            role: Role::Activations,
            unseen: source.unseen,
            ..source.temporary(born, born + 1)
        };
        copy.origin.traits |= Trait::IsFreedByGraph | Trait::EndsWithReaders;
        copy.resize(input.share);
        if let Some(result) = self.old.result(call).filter(|_| input.share > 1.0) {
            copy.scaling = self.old.blocks[result].scaling;
        }
        copy.set_dtype(dtype);
        self.draft.release(input.block);
        let made = vec![self.draft.add(copy)];
        self.draft.add_call(Call {
            origin,
            end: born + 1,
            inputs: vec![input.clone()],
            made,
            forward: None,
        });
        self.draft.blocks.len() - 1
    }

    /// A cast that changed nothing in float32 does now. Its type is not recorded, so it is read
    /// from what follows: `x.float()` precedes what needs the precision, as in a norm or a loss, a
    /// layer takes its weight's type, and any other cast goes back to the model's.
    fn programs_cast(&mut self, call: &Call, nth: usize, input: &Input) -> Option<BlockId> {
        let weight = self.old.weight(call).and_then(|weight| self.now(weight.block));
        let widens = call.is(Trait::RunsInFull) || call.is(Trait::StartsLoss);
        if !widens {
            self.known.cast.retain(|_, copy| self.draft.blocks[*copy].dtype != FULL);
        }
        let wanted =
            if widens { FULL } else { self.halves_data.then_some(weight.unwrap_or(HALF))? };
        let copy =
            (self.now(input.block)? != wanted).then(|| self.copy(call, nth, input, wanted))?;
        self.known
            .cast
            .extend((weight.is_none() && input.share == 1.0).then_some((input.block, copy)));
        Some(copy)
    }

    fn forward(&mut self, id: CallId, call: &Call) {
        let mut inputs = call.inputs.clone();
        for (nth, input) in inputs.iter_mut().enumerate() {
            let was_no_op = input.was_cast && self.old.blocks[input.block].dtype == FULL;
            if let Some(block) = was_no_op.then(|| self.programs_cast(call, nth, input)).flatten() {
                *input = Input { block, dims: input.dims.clone(), share: 1.0, was_cast: false };
            } else if let Some(&copy) = self.known.cast.get(&input.block) {
                input.block = copy;
            }
        }
        if let Some(was) = self.old.result(call).and_then(|it| floating(&self.old.blocks[it])) {
            let now = self.computes_in(call, &inputs).unwrap_or(was);
            self.set_results(call, was, now);
            self.known.types.insert(id, (was, now));
            if call.is(Trait::RunsInHalf) || call.is(Trait::RunsInFull) {
                inputs
                    .iter_mut()
                    .enumerate()
                    .for_each(|(nth, input)| self.convert(call, nth, input, (was, now)));
            }
            self.add_transposes(call, call, (was, now));
        }
        for (old, new) in
            call.inputs.iter().zip(&inputs).filter(|(old, new)| old.block != new.block)
        {
            self.known.replaced.insert((id, old.block), new.block);
        }
        self.draft.calls[id].inputs = inputs;
        if call.origin.phase == Phase::Forward
            && (call.is(Trait::InModel) || !self.old.backward(id).is_empty())
        {
            self.known.forward_ends.insert(call.origin.step, call.end + 1);
        }
    }

    /// `None` if it stays as it was.
    fn computes_in(&self, call: &Call, inputs: &[Input]) -> Option<Dtype> {
        let is_data = |it: &&Input| {
            !call.is(Trait::NormalizesBatch) || !self.old.blocks[it.block].role.is_state()
        };
        let has_changed = inputs
            .iter()
            .zip(&call.inputs)
            .any(|(new, old)| self.now(new.block) != floating(&self.old.blocks[old.block]));
        let widest = self.widest(inputs.iter().filter(is_data));
        if self.autocasts && call.is(Trait::RunsInHalf) {
            Some(HALF)
        } else if self.autocasts && call.is(Trait::RunsInFull) {
            Some(FULL)
        } else if widest.is_none() || call.is(Trait::Casts) {
            (self.halves_data && widest.is_none()).then_some(HALF)
        } else {
            let weight = self.old.weight(call).filter(|_| call.is(Trait::RunsInHalf));
            weight.and_then(|it| self.now(it.block)).or(widest).filter(|_| has_changed)
        }
    }

    /// Gives the `nth` input the type that the call computes in, where the recording has no such copy.
    /// Where it has one that is no longer needed, removes that.
    fn convert(&mut self, call: &Call, nth: usize, input: &mut Input, (was, now): (Dtype, Dtype)) {
        let recorded = &self.old.blocks[call.inputs[nth].block];
        let (Some(before), Some(after)) = (floating(recorded), self.now(input.block)) else {
            return;
        };
        let is_copy = |id: &&BlockId| {
            self.old.blocks[**id].dims() == &*input.dims && Some(**id) != self.old.result(call)
        };
        let own_copy = call.made.iter().find(is_copy).filter(|_| before != was);
        if let Some(&copy) = own_copy.filter(|_| after == now) {
            self.draft.merge(copy, input.block, self.old.readers(copy));
        } else if after != now && before == was && !input.dims.is_empty() {
            let is_cached = recorded.role == Role::Parameters
                && !recorded.is(Trait::IsFrozen)
                && now == HALF
                && !call.is(Trait::IsRecomputed);
            let key = (call.origin.step, input.block);
            let cached =
                self.known.cached.get(&key).copied().filter(|_| is_cached && input.share == 1.0);
            let block = cached.unwrap_or_else(|| self.copy(call, nth, input, now));
            self.known.cached.extend(is_cached.then_some((key, block)));
            // The caller holds its argument until the call returns.
            let original = &mut self.draft.blocks[input.block];
            original.held_until = original.held_until.max(call.end);
            // The call made a contiguous copy of a slice. The converted copy now serves as that.
            if let Some(&own) = call.made.iter().find(is_copy).filter(|_| input.share < 1.0) {
                self.draft.merge(own, block, self.old.readers(own));
            }
            *input = Input { block, dims: input.dims.clone(), share: 1.0, was_cast: false };
        }
    }

    fn backward(&mut self, id: CallId, call: &Call) {
        for input in &mut self.draft.calls[id].inputs {
            if let Some(&copy) =
                call.forward.and_then(|it| self.known.replaced.get(&(it, input.block)))
            {
                (input.block, input.share) = (copy, 1.0);
            }
        }
        let of_inputs = || {
            Some((
                floating(&self.old.blocks[self.old.result(call)?])?,
                self.widest(self.draft.calls[id].inputs.iter())?,
            ))
        };
        let has_changed =
            call.inputs.iter().any(|it| self.now(it.block) != floating(&self.old.blocks[it.block]));
        let forward = call.forward.filter(|&it| !self.old.calls[it].is(Trait::Casts));
        let types = forward
            .and_then(|it| self.known.types.get(&it).copied())
            .or_else(|| of_inputs().filter(|_| has_changed));
        if let Some((was, now)) = types {
            self.set_results(call, was, now);
            let forward = call
                .forward
                .filter(|_| call.is(Trait::Convolves) || call.origin.traits.is_subset(PLACE));
            forward
                .into_iter()
                .for_each(|it| self.add_transposes(&self.old.calls[it], call, (was, now)));
        }
    }

    /// A node's gradient has the node's type at first, and is converted to its input's as the node ends.
    fn convert_gradients(&mut self, id: CallId, call: &Call) {
        let nodes = self.old.backward(id).iter().map(|&node| &self.old.calls[node]);
        let mut made: Vec<BlockId> = nodes.flat_map(|node| node.made.clone()).collect();
        let (end, types) =
            (self.old.backward_end(id).unwrap_or(0), self.known.types.get(&id).copied());
        for input in &call.inputs {
            if let Some(&copy) = self.known.cached.get(&(call.origin.step, input.block)) {
                self.draft.blocks[copy].held_until =
                    self.known.forward_ends.get(&call.origin.step).copied().unwrap_or(0);
            }
            let (Some((was, now)), Some(own)) = (types, self.now(input.block)) else { continue };
            let is_gradient = |id: &&BlockId| {
                let block = &self.old.blocks[**id];
                product(block.dims()) == product(&input.dims)
                    && block.died > end
                    && floating(block).is_some()
            };
            let is_new = own != now
                && floating(&self.old.blocks[input.block]) == Some(was)
                && !call.is(Trait::Casts);
            let Some(&gradient) = made
                .iter()
                .filter(is_gradient)
                .max_by_key(|&&it| self.old.blocks[it].died)
                .filter(|_| is_new)
            else {
                continue;
            };
            made.retain(|&other| other != gradient);
            let block = &mut self.draft.blocks[gradient];
            let mut first = block.temporary(block.born, end + 2);
            first.set_dtype(now);
            block.set_dtype(own);
            block.born = end + 1;
            let (first, node) = (self.draft.add(first), self.old.backward(id)[0]);
            self.draft.calls[node].made.push(first);
        }
    }

    /// cuDNN transposes a 16-bit convolution's input, filter and result into a workspace, unless it
    /// is depthwise or its filter has one pixel. The virtual GPU does the same. That takes the place
    /// of the workspaces that float32 had.
    fn add_transposes(&mut self, forward: &Call, during: &Call, types: (Dtype, Dtype)) {
        let channels = forward.inputs.first().and_then(|input| input.dims.get(1).copied());
        let is_transposed = self.old.weight(forward).is_some_and(|filter| {
            let is_depthwise = filter.dims[1] == 1 && channels > Some(1);
            !is_depthwise && filter.dims[2..].iter().any(|&side| side > 1)
        });
        if forward.is(Trait::Convolves)
            && types == (FULL, HALF)
            && is_transposed
            && self.old.allocator.is_some()
        {
            for id in self.known.workspaces.remove(&during.end).unwrap_or_default() {
                self.draft.blocks[id].resize(0.0);
            }
            for id in forward.inputs.iter().map(|it| it.block).chain(self.old.result(forward)) {
                let mut part = self.old.blocks[id].temporary(during.end - 1, during.end);
                part.set_dtype(HALF);
                self.draft.add(Block {
                    role: Role::Workspaces,
                    origin: during.origin,
                    dims: None,
                    ..part
                });
            }
        }
    }
}
