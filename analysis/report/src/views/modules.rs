//! The Modules view: the tree of modules at one instant.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use whyoom_model::{
    digest::{Breakdown, DeviceDigest, Moment},
    live_set::LiveSet,
    modules::{NodeId, Part, Tally, Tree},
    stages::Stages,
};
use whyoom_trace::{Position, Result};

use crate::{
    inspect,
    modules::{self, OTHER_MODULES},
    words::code,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModuleTree {
    pub moment: Moment,
    /// Each row is followed by those inside it, the largest first. The top ones sum to the moment.
    pub rows: Vec<ModuleRow>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModuleRow {
    /// As [`Part::key`] gives it.
    pub key: String,
    /// Its name in the tree, such as `` `layers` × 24 ``, and its whole name.
    pub label: String,
    pub name: String,
    pub class: String,
    /// The index of the row that it is inside.
    pub parent: Option<usize>,
    pub depth: usize,
    /// The bytes of all that comes before it at its depth, and so where its box starts.
    pub offset: u64,
    pub breakdown: Breakdown,
    pub has_children: bool,
    /// One of the largest parts is inside it, so it is worth showing open.
    pub starts_open: bool,
    /// If layers were folded here: each one's number and bytes.
    pub layers: Vec<(u64, u64)>,
}

/// The rows that are open at first lead to this many parts.
const PARTS_SHOWN: usize = 4;

struct Lister<'a> {
    tree: &'a Tree,
    tally: Tally<'a>,
    largest: Vec<Part>,
    layers: BTreeMap<NodeId, BTreeMap<u64, u64>>,
    rows: Vec<ModuleRow>,
}

impl Lister<'_> {
    fn add_inside(&mut self, node: NodeId, parent: Option<usize>) {
        let (depth, mut offset) =
            parent.map_or((0, 0), |at| (self.rows[at].depth + 1, self.rows[at].offset));
        for part in self.tally.inside(node) {
            let row = ModuleRow { parent, depth, offset, ..self.row(part) };
            offset += row.breakdown.total();
            self.rows.push(row);
            if !part.is_own {
                self.add_inside(part.node, Some(self.rows.len() - 1));
            }
        }
    }

    fn row(&self, part: Part) -> ModuleRow {
        let node = &self.tree.nodes[part.node];
        let (key, name, breakdown) =
            (part.key(self.tree), name(self.tree, part), self.tally.of(part));
        if part.is_own {
            let label = if part == Part::NO_MODULE { name.clone() } else { "itself".into() };
            return ModuleRow { key, label, name, breakdown, ..ModuleRow::default() };
        }
        let layers = self.layers.get(&part.node).into_iter().flatten();
        ModuleRow {
            key,
            name,
            breakdown,
            label: code(&node.label) + &modules::times(node.repeats),
            class: node.class.clone(),
            has_children: !self.tally.inside(part.node).is_empty(),
            starts_open: self.largest.iter().any(|it| *it != part && part.has(self.tree, it.node)),
            layers: layers.map(|(&number, &bytes)| (number, bytes)).collect(),
            ..ModuleRow::default()
        }
    }
}

pub fn at(stages: &Stages, device: &DeviceDigest, position: Position) -> Result<ModuleTree> {
    let (live, tree) = (LiveSet::at(stages, device.device, position)?, &stages.modules.tree);
    let mut layers: BTreeMap<NodeId, BTreeMap<u64, u64>> = BTreeMap::new();
    let blocks = live.sizes_by_module();
    for &(module, _, bytes) in &blocks {
        let folds = tree.ancestry(tree.node_of(module)).filter(|&it| tree.nodes[it].repeats > 1);
        for fold in folds {
            if let Some(number) = module.and_then(|module| tree.layer_number(module, fold)) {
                *layers.entry(fold).or_default().entry(number.into()).or_default() += bytes;
            }
        }
    }
    let tally = Tally::new(tree, blocks);
    let largest = tally.largest(Tree::ROOT, PARTS_SHOWN);
    let mut lister = Lister { tree, tally, largest, layers, rows: Vec::new() };
    lister.add_inside(Tree::ROOT, None);
    Ok(ModuleTree { moment: inspect::moment(device, &live), rows: lister.rows })
}

fn name(tree: &Tree, part: Part) -> String {
    modules::name(&tree.nodes[part.node].path, tree.nodes[part.node].copies, part.is_own)
}

/// The legend of a timeline by the modules inside `within`, whose series have these `keys`.
pub fn legend<'a>(tree: &Tree, within: NodeId, keys: impl Iterator<Item = &'a str>) -> Vec<String> {
    let (others, last) = match within {
        Tree::ROOT => (OTHER_MODULES.into(), name(tree, Part::NO_MODULE)),
        _ => (format!("the rest of {}", code(&tree.nodes[within].path)), "all else".into()),
    };
    let named = |key: &str| {
        let part = Part::with_key(tree, key).filter(|_| !key.is_empty());
        part.map_or(others.clone(), |part| name(tree, part))
    };
    keys.map(named).chain([last]).map(|name| name.replace('`', "")).collect()
}
