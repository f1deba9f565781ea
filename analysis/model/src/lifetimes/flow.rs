//! The operator calls whose dataflow was noted, with the blocks that they read and made.

use rustc_hash::FxHashMap;
use whyoom_semantics::Operator;
use whyoom_trace::{Block, BlockId, ShapeId};

use crate::{catalog::Catalog, facts};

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
pub struct FlowWatcher<'a> {
    catalog: &'a Catalog,
    /// Those still to come, the next one last.
    wanted: Vec<BlockId>,
    blocks: FxHashMap<BlockId, Block>,
}

fn aged(next_block: BlockId, age: u64) -> BlockId {
    BlockId(next_block.0.saturating_sub(age))
}

impl<'a> FlowWatcher<'a> {
    pub fn new(catalog: &'a Catalog) -> Self {
        let mut wanted = Vec::new();
        for (_, next_block, call) in facts!(catalog, Dataflow).flat_map(|it| it.numbered()) {
            let ages = call.inputs.iter().map(|view| view.age).chain(call.made.iter().copied());
            wanted.extend(ages.map(|age| aged(next_block, age)));
        }
        wanted.sort_unstable_by(|one, other| other.cmp(one));
        wanted.dedup();
        FlowWatcher { catalog, wanted, blocks: FxHashMap::default() }
    }

    #[inline(always)]
    pub fn alloc(&mut self, block: &Block) {
        while let Some(id) = self.wanted.pop_if(|id| *id <= block.id) {
            self.blocks.extend((id == block.id).then_some((id, *block)));
        }
    }

    pub fn finish(self) -> Flow {
        let mut flow = Flow::default();
        for noted in facts!(self.catalog, Dataflow) {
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
