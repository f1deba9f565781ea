//! The operator calls whose dataflow was noted, with the blocks that they read and made.

use rustc_hash::FxHashMap;
use whyoom_semantics::Operator;
use whyoom_trace::{Block, BlockId, Checkpoint, Dataflow, OperatorCall, ShapeId};

use crate::{catalog::Catalog, facts, ledger::Ledger};

/// A block's first readers stand for all of them, which bounds the work on any trace.
const MOST_READERS: usize = 16;

pub struct Call {
    pub operator: Operator,
    /// Each with the shape of the view that the operator was given.
    pub inputs: Vec<(Block, ShapeId)>,
    pub made: Vec<Block>,
}

#[derive(Default)]
pub struct Flow {
    /// In the order in which they returned.
    pub calls: Vec<Call>,
    /// Each is an index into `calls`, and the view that this call was given.
    readers: FxHashMap<BlockId, Vec<(usize, ShapeId)>>,
}

impl Flow {
    /// The calls that read a block, each with the shape of its view.
    pub fn readers(&self, block: BlockId) -> impl Iterator<Item = (&Call, ShapeId)> + Clone {
        let all = self.readers.get(&block).into_iter().flatten();
        all.map(|&(call, view)| (&self.calls[call], view))
    }
}

/// Collects the blocks that the calls name, as the replay passes their allocations.
#[derive(Clone, Default)]
pub struct FlowWatcher {
    /// How many facts of dataflow it knows of.
    facts: usize,
    /// Those still to come, the next one last.
    wanted: Vec<BlockId>,
    blocks: FxHashMap<BlockId, Block>,
}

fn aged(next_block: BlockId, age: u64) -> BlockId {
    BlockId(next_block.0.saturating_sub(age))
}

/// A replay finds all the blocks that these calls name, if it learns of them before this block.
pub fn first_needed(noted: &Dataflow) -> Option<BlockId> {
    let first = |(_, next_block, call): (_, _, &OperatorCall)| {
        aged(next_block, call.made.iter().copied().max().unwrap_or(0))
    };
    noted.numbered().map(first).min()
}

impl FlowWatcher {
    pub fn catch_up(&mut self, catalog: &Catalog, stopped: Option<&Checkpoint>) {
        for noted in facts!(catalog, Dataflow).skip(self.facts) {
            for (_, next_block, call) in noted.numbered() {
                let ages = call.inputs.iter().map(|view| view.age).chain(call.made.iter().copied());
                self.wanted.extend(ages.map(|age| aged(next_block, age)));
            }
            self.facts += 1;
        }
        self.wanted.sort_unstable_by(|one, other| other.cmp(one));
        self.wanted.dedup();
        stopped.iter().flat_map(|it| &it.blocks).for_each(|block| self.alloc(block));
    }

    #[cold]
    pub fn restart(&mut self, ledger: &Ledger) {
        ledger.blocks().iter().for_each(|block| self.alloc(block));
    }

    #[inline(always)]
    pub fn alloc(&mut self, block: &Block) {
        while let Some(id) = self.wanted.pop_if(|id| *id <= block.id) {
            self.blocks.extend((id == block.id).then_some((id, *block)));
        }
    }

    pub fn finish(self, catalog: &Catalog) -> Flow {
        let mut flow = Flow::default();
        for noted in facts!(catalog, Dataflow) {
            let operators: Vec<_> = noted.operators.iter().map(|it| Operator::named(it)).collect();
            for (_, next_block, call) in noted.numbered() {
                let block = |age: u64| self.blocks.get(&aged(next_block, age)).copied();
                let inputs = call.inputs.iter().filter_map(|it| Some((block(it.age)?, it.shape)));
                let inputs: Vec<_> = inputs.collect();
                for &(input, view) in &inputs {
                    let readers = flow.readers.entry(input.id).or_default();
                    let reader = (flow.calls.len(), view);
                    readers.extend((readers.len() < MOST_READERS).then_some(reader));
                }
                let made = call.made.iter().copied().filter_map(block).collect();
                flow.calls.push(Call { operator: operators[call.operator as usize], inputs, made });
            }
        }
        flow
    }
}
