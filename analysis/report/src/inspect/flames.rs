//! A flame graph of the live blocks.
//!
//! Its levels are the role, then the user's frames from the outermost, then the modules with their
//! repeated layers folded, and the operator. Libraries' frames are left out.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::{Deserialize, Serialize};
use whyoom_model::{digest::Role, modules::NodeId, stages::Stages};
use whyoom_trace::SiteId;

use super::rows::Member;
use crate::words;

/// It shows this many of the user's innermost frames.
const MOST_FRAMES: usize = 8;
/// Neighbours that are each narrower than the whole divided by this share one box.
const NARROWEST_DIVISOR: u64 = 200;

/// One box. Offsets and sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flame {
    pub label: String,
    pub depth: usize,
    pub offset: u64,
    pub bytes: u64,
    pub role: Role,
}

#[derive(Default)]
struct Level {
    bytes: u64,
    role: Role,
    below: BTreeMap<String, Level>,
}

fn labels(stages: &Stages, role: Role, site: SiteId, module: NodeId) -> Vec<String> {
    let (catalog, tables) = (&stages.catalog, stages.catalog.tables());
    let users = tables.ancestry(tables.site(site).stack).filter(|&at| !catalog.is_library(at));
    let frame = |at| format!("{} {}", catalog.function(at), catalog.frame(at).label());
    let tree = &stages.modules.tree;
    let modules = tree.ancestry(module).map(|node| match tree.nodes[node].repeats {
        1 => tree.nodes[node].label.clone(),
        repeats => format!("{} × {repeats}", tree.nodes[node].label),
    });
    let mut labels = vec![catalog.op(site).trim_start_matches("aten::").into()];
    labels.extend(modules.chain(users.take(MOST_FRAMES).map(frame)));
    labels.push(words::role(role).into());
    labels.reverse();
    labels.retain(|label| !label.is_empty());
    labels
}

pub(super) fn of(stages: &Stages, members: &[Member]) -> Vec<Flame> {
    let mut sums: BTreeMap<(Role, SiteId, NodeId), u64> = BTreeMap::new();
    for Member { alive, module, .. } in members {
        let key = (alive.role, alive.block.site, stages.modules.tree.node_of(*module));
        *sums.entry(key).or_default() += alive.block.size;
    }
    let mut top = Level::default();
    for ((role, site, module), bytes) in sums {
        top.bytes += bytes;
        labels(stages, role, site, module).into_iter().fold(&mut top, |level, label| {
            let next = level.below.entry(label).or_default();
            (next.bytes, next.role) = (next.bytes + bytes, role);
            next
        });
    }
    let mut flames = Vec::new();
    lay_out(&top, 0, 0, top.bytes / NARROWEST_DIVISOR, &mut flames);
    flames
}

/// Adds the boxes below `level`, the widest first.
fn lay_out(level: &Level, depth: usize, mut offset: u64, narrowest: u64, out: &mut Vec<Flame>) {
    let mut all: Vec<(&String, &Level)> = level.below.iter().collect();
    all.sort_by_key(|(_, it)| Reverse(it.bytes));
    let wide = all.partition_point(|(_, it)| it.bytes >= narrowest);
    let narrow = if all.len() - wide > 1 { all.split_off(wide) } else { Vec::new() };
    for (label, it) in all {
        out.push(Flame { label: label.clone(), depth, offset, bytes: it.bytes, role: it.role });
        lay_out(it, depth + 1, offset, narrowest, out);
        offset += it.bytes;
    }
    if let Some((_, first)) = narrow.first() {
        let label = format!("{} smaller ones", words::number(narrow.len() as u64));
        let bytes = narrow.iter().map(|(_, it)| it.bytes).sum();
        out.push(Flame { label, depth, offset, bytes, role: first.role });
    }
}
