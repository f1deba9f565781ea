//! Which blocks each operator read and made, for a few steps of a run.
//!
//! Blocks are given by their age, so that a layer that repeats is the same bytes, which compress.

use crate::{BlockId, OperatorName, ShapeId, records};

records! {
    /// Successive calls of operators, in the order in which they returned.
    pub struct Dataflow {
        /// How many calls the recording had noted before these.
        pub first_call: u64,
        /// The id that the next block had, just before the first of them.
        pub next_block: BlockId,
        pub operators: Vec<OperatorName>,
        pub calls: Vec<OperatorCall>,
    }

    pub struct OperatorCall {
        /// An index into [`Dataflow::operators`].
        pub operator: u32,
        /// The allocations, by any thread, since the call before it returned.
        pub allocations: u64,
        pub inputs: Vec<View>,
        /// The ages of the blocks that it allocated. The newest block when it returned has age 1.
        pub made: Vec<u64>,
        /// It ran inside a backward call, and with gradients on, as a checkpointed block does there.
        pub is_recomputed: bool,
        /// A cast ran inside it, as in a softmax that is given a `dtype`.
        pub casts_inside: bool,
        /// In a backward node: how many calls ago the node's operator ran. 0 if that is not known.
        pub forward: u64,
    }

    /// A tensor that an operator was given.
    pub struct View {
        /// The age of the block that it lies in.
        pub age: u64,
        /// The tensor's own dimensions, which may differ from those of its block.
        pub shape: ShapeId,
    }
}

impl Dataflow {
    /// Each call with its number in the recording, and the block id that its ages count back from.
    pub fn numbered(&self) -> impl Iterator<Item = (u64, BlockId, &OperatorCall)> {
        let mut next_block = self.next_block.0;
        self.calls.iter().enumerate().map(move |(index, call)| {
            next_block = next_block.saturating_add(call.allocations);
            (self.first_call.saturating_add(index as u64), BlockId(next_block), call)
        })
    }
}
