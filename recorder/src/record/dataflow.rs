//! Notes which blocks each operator reads and makes, so that projections know what feeds what.
//!
//! Steps repeat, so this is done only for a few passes after each new call site.

use rustc_hash::FxHashMap;
use whyoom_trace::{BlockId, Dataflow, Fact, Journal, OperatorCall, ShapeId, View};

/// After a new call site, calls are noted until this many model calls or backward calls have begun.
/// With one model, that is the rest of the step and all of the next.
const PASSES: u8 = 4;
/// Bounds the time and the trace's size. A step of a model of 70 billion weights takes a fifth of it.
const MOST_ENTRIES: usize = 300_000;
const CALLS_PER_FACT: usize = 4096;

/// An operator that has not returned yet.
pub struct RunningCall {
    /// The address of its RecordFunction.
    pub scope: usize,
    pub name: String,
    pub inputs: Vec<(BlockId, ShapeId)>,
    pub made: Vec<BlockId>,
    /// It is noted even if it allocates nothing, unlike a view.
    pub is_always_noted: bool,
    pub is_recomputed: bool,
    pub casts_inside: bool,
    /// The sequence number of the first autograd node that it may make.
    pub first_node: u64,
    /// The sequence number of the backward node that calls it.
    pub in_node: Option<u64>,
}

#[derive(Default)]
pub struct DataflowNotes {
    passes_left: u8,
    entries: usize,
    /// At most one for each thread.
    running: Vec<RunningCall>,
    /// The number of the call that made each autograd node: of those that the program's thread made,
    /// and of those made in backward. Each thread numbers its own, so the first have precedence.
    node_makers: [FxHashMap<u64, u64>; 2],
    unwritten: Dataflow,
    /// The id that the next block had when the last call returned.
    next_block: BlockId,
}

impl DataflowNotes {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.passes_left > 0
    }

    pub fn new_site_appears(&mut self) {
        self.passes_left = if self.entries < MOST_ENTRIES { PASSES } else { 0 };
    }

    /// A model or the autograd engine is called.
    pub fn pass_begins(&mut self, journal: &mut Journal) {
        self.passes_left = self.passes_left.saturating_sub(1);
        self.write(journal);
    }

    pub fn call_starts(&mut self, call: RunningCall) {
        self.running.push(call);
    }

    #[inline]
    pub fn running(&mut self, scope: usize) -> Option<&mut RunningCall> {
        self.running.iter_mut().find(|call| call.scope == scope)
    }

    /// `next_node` is the sequence number that the thread's next autograd node will have.
    pub fn call_ends(&mut self, scope: usize, next_node: u64, journal: &mut Journal) {
        let Some(at) = self.running.iter().position(|call| call.scope == scope) else { return };
        let call = self.running.swap_remove(at);
        if call.made.is_empty() && (!call.is_always_noted || call.inputs.is_empty()) {
            return;
        }
        let number = self.unwritten.first_call + self.unwritten.calls.len() as u64;
        let forward =
            call.in_node.and_then(|node| self.node_makers.iter().find_map(|all| all.get(&node)));
        let forward = forward.map_or(0, |maker| number - maker);
        let makers = &mut self.node_makers[usize::from(call.is_recomputed)];
        makers.extend((call.first_node..next_node).map(|node| (node, number)));
        let operators = &mut self.unwritten.operators;
        let operator = operators.iter().position(|known| **known == call.name);
        let operator = operator.unwrap_or_else(|| {
            operators.push(call.name.as_str().into());
            operators.len() - 1
        });
        let next_block = journal.next_block();
        let age = |block: BlockId| next_block.0 - block.0;
        let view = |&(block, shape)| View { age: age(block), shape };
        self.unwritten.calls.push(OperatorCall {
            operator: operator as u32,
            allocations: age(std::mem::replace(&mut self.next_block, next_block)),
            inputs: call.inputs.iter().map(view).collect(),
            made: call.made.iter().copied().map(age).collect(),
            is_recomputed: call.is_recomputed,
            casts_inside: call.casts_inside,
            forward,
        });
        self.entries += 1 + call.inputs.len() + call.made.len();
        if self.entries >= MOST_ENTRIES {
            self.passes_left = 0;
        }
        if self.unwritten.calls.len() == CALLS_PER_FACT {
            self.write(journal);
        }
    }

    pub fn write(&mut self, journal: &mut Journal) {
        if self.unwritten.calls.is_empty() {
            return;
        }
        let first_call = self.unwritten.first_call + self.unwritten.calls.len() as u64;
        let next = Dataflow { first_call, next_block: self.next_block, ..Dataflow::default() };
        journal.fact(Fact::Dataflow(std::mem::replace(&mut self.unwritten, next)));
    }
}
