//! The live blocks as rows of a table. Blocks that differ only in their layer's number share one.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use whyoom_model::{
    digest::Group,
    facts,
    live_set::Alive,
    modules::{Module, Tree},
    stages::Stages,
};
use whyoom_trace::{BlockId, SiteId};

const MOST_ROWS: usize = 2000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub group: Group,
    /// The name of a parameter, gradient or input.
    pub name: String,
    pub site: SiteId,
    pub is_dead: bool,
    /// Every frame of its stack, to search in.
    pub frames: String,
}

impl Row {
    pub(super) fn of(group: Group, site: SiteId) -> Self {
        let frames = group.place.frames.iter().map(|frame| frame.label() + " ").collect();
        Row { group, name: String::new(), site, is_dead: false, frames }
    }
}

/// A live block, with what the rows and the flames need to know of it.
pub(super) struct Member<'a> {
    pub alive: &'a Alive<'a>,
    pub module: Option<Module>,
    pub is_dead: bool,
}

/// The end of a tensor's name that follows its module's: `.weight exp_avg`. A name that does not
/// start with the module's is given whole.
fn own_name<'a>(tree: &Tree, module: Option<Module>, name: &'a str) -> &'a str {
    module.and_then(|module| name.strip_prefix(tree.name(module))).unwrap_or(name)
}

pub(super) fn largest(stages: &Stages, members: &[Member]) -> Vec<Row> {
    let (tables, tree) = (stages.catalog.tables(), &stages.modules.tree);
    let names: FxHashMap<BlockId, &str> = facts!(stages.catalog, Tensor)
        .filter_map(|tensor| Some((tensor.block?, &*tensor.name)))
        .collect();
    let name = |member: &Member| names.get(&member.alive.block.id).copied().unwrap_or_default();
    let (mut indexes, mut groups) = (FxHashMap::default(), Vec::<Vec<&Member>>::new());
    for member @ &Member { alive, module, is_dead } in members {
        let site = tables.site(alive.block.site);
        let place = (site.stack, site.op, tree.node_of(module));
        let key = (
            place,
            alive.block.shape,
            alive.role.index(),
            own_name(tree, module, name(member)),
            is_dead,
        );
        let index = *indexes.entry(key).or_insert(groups.len());
        groups.resize_with(groups.len().max(index + 1), Vec::new);
        groups[index].push(member);
    }
    let bytes = |group: &[&Member]| group.iter().map(|it| it.alive.block.size).sum::<u64>();
    groups.sort_by_cached_key(|group| Reverse(bytes(group)));
    let row = |members: &Vec<&Member>| {
        let (first, site) = (members[0], members[0].alive.block.site);
        let (bytes, blocks) = (bytes(members), members.len() as u64);
        let (mut group, mut name) =
            (Group { bytes, blocks, ..first.alive.group(stages) }, name(first).to_owned());
        let is_folded = members.iter().any(|it| it.module != first.module);
        if let Some(module) = first.module {
            let path = &tree.nodes[tree.node_of(first.module)].path;
            let shown = if is_folded { path } else { tree.name(module) };
            match name.strip_prefix(tree.name(module)) {
                Some(own) => name = format!("{shown}{own}"),
                None => group.place.module = shown.into(),
            }
        }
        let frames = stages.catalog.stack(site);
        let frames = frames.iter().map(|frame| format!("{} {} ", frame.label(), frame.function));
        Row { group, name, site, is_dead: first.is_dead, frames: frames.collect() }
    };
    groups.iter().take(MOST_ROWS).map(row).collect()
}
