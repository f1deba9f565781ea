//! Version 1's facts, with those of its records that have changed since. These definitions must
//! never change.

use serde::Deserialize;

use super::{digest, paths, run};
use crate::{
    self as now, Device, DriverReading, Mark, Membership, Module, Name, NamedTensor, NodeGroup,
    Occasion, Position, Result, SiteId, SourceLine, Tables, TensorKind, Text, TextId,
};

#[derive(Deserialize)]
pub enum Fact {
    Tables(Tables),
    Environment(run::Environment),
    SiteOp(SiteId, TextId),
    Module(Module),
    Source(SourceLine),
    Gpu(Device, Text, u64),
    Driver(DriverReading),
    Resident(Position, u64),
    Search(Position, Occasion, bool, Vec<Holder>),
    Graph(Position, bool, Vec<NodeGroup>, Vec<Held>),
    Tensor(NamedTensor),
    BatchSize(u64),
    Optimizer(Name),
    Rank(u32),
    Mark(Mark),
    End(run::Ending),
    Digest(String),
}

#[derive(Deserialize)]
pub struct Holder {
    path: String,
    kind: TensorKind,
    unreachable: bool,
    tensors: u64,
    visible_bytes: u64,
    length: Option<u64>,
    max_length: Option<u64>,
    nodes: u64,
    backwards_since: u32,
    blocks: Vec<Held>,
    writes: Vec<SourceLine>,
}

/// The fields of today's [`now::Held`], in order, without its ids.
#[derive(Deserialize)]
pub struct Held(SiteId, bool, u64, u64, u64);

impl Fact {
    pub const KNOWN: u32 = 17;

    pub fn upgrade(self) -> Result<now::Fact> {
        Ok(match self {
            Fact::Tables(tables) => now::Fact::Tables(tables),
            Fact::Environment(environment) => now::Fact::Environment(environment.into()),
            Fact::SiteOp(site, op) => now::Fact::SiteOp { site, op },
            Fact::Module(module) => now::Fact::Module(module),
            Fact::Source(line) => now::Fact::Source(line),
            Fact::Gpu(device, name, capacity) => {
                now::Fact::Gpu(now::Gpu { device, name, capacity, is_virtual: false })
            }
            Fact::Driver(reading) => now::Fact::Driver(reading),
            Fact::Resident(position, bytes) => now::Fact::Resident { position, bytes },
            Fact::Search(position, occasion, finished, holders) => {
                let holders = holders.into_iter().map(Holder::upgrade).collect::<Result<_>>()?;
                now::Fact::Search(now::Search { position, occasion, finished, holders })
            }
            Fact::Graph(position, finished, groups, inputs) => {
                let inputs_requiring_grad = inputs.into_iter().map(Held::upgrade).collect();
                now::Fact::Graph(now::Graph { position, finished, groups, inputs_requiring_grad })
            }
            Fact::Tensor(tensor) => now::Fact::Tensor(tensor),
            Fact::BatchSize(size) => now::Fact::BatchSize(size),
            Fact::Optimizer(name) => now::Fact::Optimizer(name),
            Fact::Rank(rank) => now::Fact::Membership(Membership { rank, ..Membership::default() }),
            Fact::Mark(mark) => now::Fact::Mark(mark),
            Fact::End(ending) => now::Fact::End(ending.into()),
            Fact::Digest(json) => now::Fact::Digest(digest::upgrade(&json)?),
        })
    }
}

impl Holder {
    fn upgrade(self) -> Result<now::Holder> {
        Ok(now::Holder {
            path: paths::parse(&self.path)?,
            kind: self.kind,
            unreachable: self.unreachable,
            tensors: self.tensors,
            visible_bytes: self.visible_bytes,
            length: self.length,
            max_length: self.max_length,
            nodes: self.nodes,
            backwards_since: self.backwards_since,
            blocks: self.blocks.into_iter().map(Held::upgrade).collect(),
            writes: self.writes,
            ..now::Holder::default()
        })
    }
}

impl Held {
    fn upgrade(self) -> now::Held {
        let Held(site, through_graph, count, bytes, age) = self;
        now::Held { site, through_graph, count, bytes, age, ids: Default::default() }
    }
}
