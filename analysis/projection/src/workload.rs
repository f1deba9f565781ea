//! What a program asks of a device: its blocks, and the operator calls that read and make them.
//!
//! A [`Workload`] never changes. A remedy copies it to a [`Draft`], edits that, and finishes it
//! as a new workload, in which the next remedy finds the same kinds of facts.

use std::{ops::Deref, rc::Rc};

use whyoom_model::digest::Role;
use whyoom_trace::{Dtype, Phase, SiteId};

use crate::{
    allocator::Settings,
    model::Model,
    scaling::{MOST_REDUCTION_SCRATCH, Scaling},
    traits::{Trait, Traits},
};

/// The order of events. A workload's lie a [`TICK`] apart, so `time + 1` is just after an event.
pub type Time = u64;
pub const TICK: Time = 1 << 20;
pub const NEVER: Time = Time::MAX;

/// An index into [`Draft::blocks`], which stays the same from one workload to the next.
pub type BlockId = usize;
/// An index into [`Draft::calls`].
pub type CallId = usize;

/// One allocation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Block {
    /// At the recorded batch size. A block that a remedy has removed has none.
    pub bytes: f64,
    /// The further bytes that it may stand for, in layers or a step that the run did not live to
    /// finish, or as scratch memory that only larger tensors need.
    pub unseen: f64,
    pub dtype: Dtype,
    /// As they were recorded, even once a remedy has resized it. `None` for scratch memory.
    pub dims: Option<Rc<[u64]>>,
    pub scaling: Scaling,
    pub role: Role,
    pub origin: Origin,
    pub stream: u64,
    pub born: Time,
    pub died: Time,
    /// Something other than an operator needs it until then, as a checkpoint needs its input.
    pub held_until: Time,
    /// If another stream still uses it once it is freed: when that ends. Otherwise 0.
    pub reusable: Time,
}

/// Where in the program a block is made, or an operator is called.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Origin {
    /// For the module's name. A workload that was shared in a post has no sites.
    pub site: SiteId,
    pub traits: Traits,
    /// The same number throughout one top-level part of the model, and 0 outside any.
    pub part: u32,
    pub phase: Phase,
    /// An index into [`Draft::steps`], or `None` in the set-up.
    pub step: Option<usize>,
}

/// One call of an operator, in a forward or a backward pass.
#[derive(Clone, Debug, Default)]
pub struct Call {
    pub origin: Origin,
    /// When it returns.
    pub end: Time,
    pub inputs: Vec<Input>,
    pub made: Vec<BlockId>,
    /// In a backward pass: the call whose gradients it computes.
    pub forward: Option<CallId>,
}

/// A tensor that a call reads: a view of a block.
#[derive(Clone, Debug, Default)]
pub struct Input {
    pub block: BlockId,
    pub dims: Rc<[u64]>,
    /// Its elements for each of the block's: below 1 for a slice, and above for an expanded view.
    pub share: f64,
    /// The program has just converted it to the type that it already had, as with `.float()`.
    pub was_cast: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Step {
    pub start: Time,
    /// Its own batch size. A search for the batch size runs ever larger ones.
    pub batch: u64,
    /// It evaluates with a batch size of its own, which need not follow the training batch.
    pub keeps_batch: bool,
    /// Its calls were not recorded, and are inferred from the order of its blocks.
    pub has_inferred_calls: bool,
}

#[derive(Clone, Default)]
pub struct Draft {
    pub blocks: Vec<Block>,
    /// A workload has them in the order in which they return.
    pub calls: Vec<Call>,
    pub steps: Vec<Step>,
    /// The usual batch size. 1 where it is unknown, and nothing is then rescaled.
    pub batch: u64,
    pub model: Model,
    /// When the program calls `empty_cache()`.
    pub cache_emptied: Vec<Time>,
    /// `None` on the CPU.
    pub allocator: Option<Settings>,
    /// Its sequences or images are larger than those that were recorded.
    pub has_longer_inputs: bool,
    /// The share of the peak by which each remedy so far may be off.
    pub errors: Vec<f64>,
}

/// At the same time, frees come first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Action {
    Free(u32),
    StreamIsDone(u32),
    EmptyCache,
    Allocate(u32),
}

pub struct Workload {
    parts: Draft,
    /// By block.
    readers: Vec<Vec<CallId>>,
    /// By forward call.
    backward: Vec<Vec<CallId>>,
    pub(crate) actions: Vec<Action>,
}

pub fn product(dims: &[u64]) -> f64 {
    dims.iter().map(|&dim| dim as f64).product()
}

impl Origin {
    pub fn is(&self, wanted: Trait) -> bool {
        self.traits.contains(wanted)
    }
}

impl Block {
    pub fn is(&self, wanted: Trait) -> bool {
        self.origin.is(wanted)
    }

    pub fn dims(&self) -> &[u64] {
        self.dims.as_deref().unwrap_or_default()
    }

    pub fn elements(&self) -> f64 {
        self.bytes / self.dtype.bytes().unwrap_or(1) as f64
    }

    pub fn resize(&mut self, factor: f64) {
        let is_capped = self.scaling.is_scratch;
        let most = if is_capped { self.bytes.max(MOST_REDUCTION_SCRATCH) } else { f64::MAX };
        self.bytes = most.min(self.bytes * factor);
        self.unseen *= factor;
    }

    pub fn set_dtype(&mut self, dtype: Dtype) {
        self.resize(dtype.bytes().unwrap_or(1) as f64 / self.dtype.bytes().unwrap_or(1) as f64);
        self.dtype = dtype;
    }

    /// A short-lived block of the same size.
    pub fn temporary(&self, born: Time, died: Time) -> Block {
        let role = Role::Temporaries;
        Block { role, born, died, unseen: 0.0, held_until: 0, reusable: 0, ..self.clone() }
    }

    pub fn is_removed(&self) -> bool {
        self.bytes + self.unseen == 0.0
    }

    /// Whether it is a tensor that grows with the batch.
    pub fn follows_batch(&self) -> bool {
        (self.scaling.best > 0 || self.is(Trait::HasOwnBatch)) && self.role != Role::Workspaces
    }

    pub fn is_weights_gradient(&self) -> bool {
        self.role == Role::Gradients && !self.follows_batch()
    }
}

impl Call {
    pub fn is(&self, wanted: Trait) -> bool {
        self.origin.is(wanted)
    }

    /// Whether it computes results, and not gradients. A checkpointed block does so in backward too.
    pub fn is_forward(&self) -> bool {
        self.origin.phase != Phase::Backward || self.is(Trait::IsRecomputed)
    }

    /// Makes it read `new` wherever it read `old`.
    pub fn redirect(&mut self, old: BlockId, new: BlockId) {
        self.inputs.iter_mut().filter(|it| it.block == old).for_each(|it| it.block = new);
    }
}

impl Draft {
    pub fn add(&mut self, block: Block) -> BlockId {
        self.blocks.push(block);
        self.blocks.len() - 1
    }

    pub fn add_call(&mut self, call: Call) -> CallId {
        self.calls.push(call);
        self.calls.len() - 1
    }

    /// All of a block, as an input.
    pub fn whole(&self, block: BlockId) -> Input {
        let dims = self.blocks[block].dims.clone().unwrap_or_default();
        Input { block, dims, share: 1.0, was_cast: false }
    }

    /// Says that a block's readers have changed. If only the graph kept it, it now ends with its
    /// last reader. One that a variable kept longer than the graph stays as it was recorded.
    pub fn release(&mut self, id: BlockId) {
        if self.blocks[id].is(Trait::IsFreedByGraph) {
            self.blocks[id].origin.traits.insert(Trait::EndsWithReaders);
        }
    }

    /// Makes the calls that read `old` read `new`, which lives as long as both did.
    pub fn merge(&mut self, old: BlockId, new: BlockId, readers: &[CallId]) {
        readers.iter().for_each(|&call| self.calls[call].redirect(old, new));
        let (gone, kept) = (self.blocks[old].clone(), &mut self.blocks[new]);
        if gone.died > kept.died {
            (kept.died, kept.role) = (gone.died, gone.role);
            kept.origin.traits |= gone.origin.traits & Trait::IsFreedByGraph;
        }
        self.blocks[old].resize(0.0);
    }

    /// When a call first allocates.
    pub fn start(&self, call: &Call) -> Time {
        call.made.iter().map(|&id| self.blocks[id].born).fold(call.end, Time::min)
    }

    /// A call's last tensor that is no mere statistic: at least as large as any after it.
    pub fn result(&self, call: &Call) -> Option<BlockId> {
        let mut tensors = call.made.iter().copied().filter(|&id| self.blocks[id].dims.is_some());
        let outlives = |id: BlockId| self.blocks[id].died > call.end;
        let size = |id: BlockId| (outlives(id), product(self.blocks[id].dims()) as u64);
        match call.is(Trait::IsLinear) || call.is(Trait::MultipliesMatrices) {
            // What comes before the result are copies of the inputs.
            true => tensors.next_back(),
            false => tensors.max_by_key(|&id| (size(id), self.blocks[id].dtype.is_floating())),
        }
    }

    /// cuDNN's workspaces, each with its convolution. They are not among what a call made.
    pub fn convolutions_workspaces(&self) -> Vec<(CallId, BlockId)> {
        let convolutions = self.calls.iter().enumerate().filter(|(_, it)| it.is(Trait::Convolves));
        let starts: Vec<_> = convolutions.map(|(id, call)| (self.start(call), id)).collect();
        let with_call = |(id, block): (BlockId, &Block)| {
            let (_, call) = *starts[..starts.partition_point(|it| it.0 <= block.born)].last()?;
            (self.calls[call].origin.step == block.origin.step).then_some((call, id))
        };
        let is_one = |it: &Block| it.role == Role::Workspaces && it.is(Trait::Convolves);
        self.blocks.iter().enumerate().filter(|(_, it)| is_one(it)).filter_map(with_call).collect()
    }

    /// A layer's matrix or filter.
    pub fn weight<'a>(&self, call: &'a Call) -> Option<&'a Input> {
        call.inputs.iter().find(|it| it.dims.len() > 1 && self.blocks[it.block].role.is_state())
    }

    /// The parameters that are there in the steps, unlike those that were moved or converted before.
    pub fn weights(&self) -> impl Iterator<Item = (BlockId, &Block)> {
        let start = self.steps.first().map_or(0, |step| step.start);
        self.blocks.iter().enumerate().filter(move |(_, block)| {
            block.role == Role::Parameters && block.died > start && block.bytes > 0.0
        })
    }

    pub fn trained_weights(&self) -> impl Iterator<Item = &Block> {
        self.weights().map(|(_, weight)| weight).filter(|weight| !weight.is(Trait::IsFrozen))
    }

    /// When the step that a block was born in ends.
    pub fn step_end(&self, block: &Block) -> Time {
        if block.is(Trait::IsLeftOver) {
            return block.born;
        }
        let next = block.origin.step.map_or(0, |step| step + 1);
        self.steps.get(next).map_or(NEVER, |step| step.start)
    }

    pub fn step(&self, origin: &Origin) -> Step {
        let set_up = Step { batch: self.batch, ..Step::default() };
        origin.step.map_or(set_up, |step| self.steps[step])
    }

    pub fn is_leaked(&self, block: &Block) -> bool {
        block.is(Trait::Leaks) && block.died > self.step_end(block)
    }

    /// Orders the calls, works out the lifetimes that have changed, and spaces the events out.
    pub fn finish(mut self) -> Workload {
        self.sort_calls();
        let mut readers = vec![Vec::new(); self.blocks.len()];
        let mut backward = vec![Vec::new(); self.calls.len()];
        for (id, call) in self.calls.iter().enumerate() {
            call.inputs.iter().for_each(|input| readers[input.block].push(id));
            call.forward.into_iter().for_each(|forward| backward[forward].push(id));
        }
        for (block, readers) in self.blocks.iter_mut().zip(&readers) {
            if block.origin.traits.remove(Trait::EndsWithReaders) {
                end_with_readers(block, readers, &self.calls);
            }
            block.died = block.died.max(block.born + 1).max(block.held_until);
        }
        self.space_out();
        Workload { actions: self.actions(), parts: self, readers, backward }
    }

    fn sort_calls(&mut self) {
        let mut numbered: Vec<_> = self.calls.drain(..).enumerate().collect();
        numbered.sort_by_key(|(_, call)| call.end);
        let mut new_ids = vec![0; numbered.len()];
        numbered.iter().enumerate().for_each(|(new, &(old, _))| new_ids[old] = new);
        let renumber =
            |(_, call): (_, Call)| Call { forward: call.forward.map(|id| new_ids[id]), ..call };
        self.calls = numbered.into_iter().map(renumber).collect();
    }

    fn space_out(&mut self) {
        let of_blocks = self.blocks.iter_mut().flat_map(|block| {
            [&mut block.born, &mut block.died, &mut block.held_until, &mut block.reusable]
        });
        let mut times: Vec<&mut Time> = of_blocks
            .chain(self.calls.iter_mut().map(|call| &mut call.end))
            .chain(self.steps.iter_mut().map(|step| &mut step.start))
            .chain(&mut self.cache_emptied)
            .filter(|time| !matches!(**time, 0 | NEVER))
            .collect();
        times.sort_unstable();
        let (mut old, mut new) = (0, 0);
        for time in times {
            new += if *time == old { 0 } else { TICK };
            old = std::mem::replace(time, new);
        }
    }

    fn actions(&self) -> Vec<Action> {
        let mut timed: Vec<_> =
            self.cache_emptied.iter().map(|&at| (at, Action::EmptyCache)).collect();
        for (block, id) in self.blocks.iter().zip(0..).filter(|(block, _)| !block.is_removed()) {
            timed.extend([(block.born, Action::Allocate(id)), (block.died, Action::Free(id))]);
            let done = (block.reusable.max(block.died), Action::StreamIsDone(id));
            timed.extend((block.reusable > 0).then_some(done));
        }
        timed.sort_unstable();
        timed.into_iter().filter(|&(time, _)| time != NEVER).map(|(_, action)| action).collect()
    }
}

/// A backward node frees what it saved once all of its calls have run. A sum or a join is what a
/// module hands to its layers, and its variable lasts until that part of the model returns.
fn end_with_readers(block: &mut Block, readers: &[CallId], calls: &[Call]) {
    /// Bounds the work. No node or layer has more calls.
    const LONGEST: usize = 512;
    let last =
        readers.last().map(|&id| &calls[id..calls.len().min(id + LONGEST)]).unwrap_or_default();
    let is_same_node = |a: &Call, b: &Call| a.forward.is_some() && a.forward == b.forward;
    let is_same_part = |a: &Call, b: &Call| {
        a.is_forward()
            && a.origin.part > 0
            && (a.origin.part, a.origin.phase) == (b.origin.part, b.origin.phase)
    };
    let is_argument = block.is(Trait::IsAdditive);
    let node = last
        .chunk_by(|a, b| is_same_node(a, b) || (is_argument && is_same_part(a, b)))
        .next()
        .unwrap_or_default();
    block.died = node.last().map_or(block.born, |call| call.end) + 1;
    if node.iter().all(Call::is_forward) && block.held_until == 0 {
        *block = block.temporary(block.born, block.died);
    }
}

impl Deref for Workload {
    type Target = Draft;

    fn deref(&self) -> &Draft {
        &self.parts
    }
}

impl Workload {
    pub fn edit(&self) -> Draft {
        self.parts.clone()
    }

    /// The calls that read a block, in order.
    pub fn readers(&self, block: BlockId) -> &[CallId] {
        &self.readers[block]
    }

    /// The backward calls that compute a forward call's gradients, in order.
    pub fn backward(&self, call: CallId) -> &[CallId] {
        &self.backward[call]
    }

    /// When a forward call's last backward node has run, and has freed what it used.
    pub fn backward_end(&self, call: CallId) -> Option<Time> {
        let last = *self.backward[call].last()?;
        let next = self.calls.get(last + 1).filter(|next| next.origin.phase == Phase::Backward);
        Some(
            next.map_or(self.calls[last].end + 1, |next| self.start(next).saturating_sub(TICK / 2)),
        )
    }

    pub fn forward_calls(&self) -> impl DoubleEndedIterator<Item = (CallId, &Call)> {
        self.calls.iter().enumerate().filter(|(_, call)| call.is_forward())
    }

    /// The calls of linear layers, each with its weight's block.
    pub fn linear_layers(&self) -> impl DoubleEndedIterator<Item = (CallId, BlockId)> {
        let calls = self.forward_calls().filter(|(_, call)| call.is(Trait::IsLinear));
        calls.filter_map(|(id, call)| Some((id, self.weight(call)?.block)))
    }

    /// Those that PEFT and bitsandbytes replace: all but the model's last, which makes its output.
    pub fn inner_linear_layers(&self) -> impl Iterator<Item = (CallId, BlockId)> {
        let is_first_pass = |&(id, _): &(CallId, BlockId)| !self.calls[id].is(Trait::IsRecomputed);
        let output = self.linear_layers().rfind(is_first_pass).map(|(_, weight)| weight);
        self.linear_layers().filter(move |&(_, weight)| Some(weight) != output)
    }
}
