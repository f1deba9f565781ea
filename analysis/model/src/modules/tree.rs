//! The modules' names as a tree, in which repeated layers are folded into one node.
//!
//! `net.blocks.0.mlp` to `net.blocks.23.mlp` become the one node `net.blocks.*.mlp`. If only some
//! of a list's items are alike, their node has a range, as in `net.down.1-2`.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

/// A name with more parts than this counts for its ancestor at this depth.
const DEEPEST: usize = 16;

/// An index into [`Tree::nodes`]. Parents come before their children.
pub type NodeId = usize;

/// One module of the program, before folding. It is an index into the tree's list of them.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Module(usize);

#[derive(Default)]
pub struct Node {
    /// Such as `net.blocks.*.mlp`.
    pub path: String,
    /// What it adds to its parent's path, such as `mlp`, `blocks` or `1-2`.
    pub label: String,
    /// Empty unless all its modules are known to be of one class.
    pub class: String,
    pub parent: NodeId,
    pub children: Vec<NodeId>,
    /// How many neighbours were folded at this node: 24 for `net.blocks.*`, and 1 for its `mlp`.
    pub repeats: u64,
    /// How many modules it stands for: 24 for both.
    pub copies: u64,
}

pub struct Tree {
    pub nodes: Vec<Node>,
    /// Each module's name and node.
    modules: Vec<(String, NodeId)>,
    by_name: FxHashMap<String, Module>,
}

/// What is known of one module, and of those inside it.
#[derive(Default)]
pub(super) struct Branch {
    name: String,
    /// Only a module that has allocated has one. Two objects may go by one name.
    pub classes: BTreeSet<String>,
    /// The dimensions of its own parameters.
    pub parameters: BTreeSet<Vec<u64>>,
    children: BTreeMap<String, Branch>,
}

impl Branch {
    /// The branch with that dotted name. It is added if it is new.
    pub fn at(&mut self, name: &str) -> &mut Branch {
        name.split('.').take(DEEPEST).fold(self, |parent, key| {
            let name = || joined(&parent.name, key);
            let new = || Branch { name: name(), ..Branch::default() };
            parent.children.entry(key.into()).or_insert_with(new)
        })
    }

    fn has_weights(&self) -> bool {
        !self.parameters.is_empty() || self.children.values().any(Branch::has_weights)
    }

    /// A layer that the run never reached has no class, so its weights are compared instead.
    fn is_like(&self, other: &Branch) -> bool {
        if !self.classes.is_empty() && !other.classes.is_empty() {
            return self.classes == other.classes;
        }
        let weighted = |it: &Branch| -> Vec<String> {
            let children = it.children.iter().filter(|(_, child)| child.has_weights());
            children.map(|(key, _)| key.clone()).collect()
        };
        self.has_weights()
            && self.parameters == other.parameters
            && weighted(self) == weighted(other)
    }
}

fn joined(parent: &str, key: &str) -> String {
    if parent.is_empty() { key.into() } else { format!("{parent}.{key}") }
}

/// The children that become one node.
struct Siblings<'a> {
    keys: Vec<&'a str>,
    branches: Vec<&'a Branch>,
}

/// The children of all the `parents`: one group for each name, and for each run of numbered ones
/// that are alike.
fn grouped<'a>(parents: &[&'a Branch]) -> Vec<Siblings<'a>> {
    let mut by_key: BTreeMap<(Option<u32>, &str), Vec<&Branch>> = BTreeMap::new();
    for (key, child) in parents.iter().flat_map(|parent| &parent.children) {
        by_key.entry((key.parse().ok(), key)).or_default().push(child);
    }
    let (mut groups, mut follows_number) = (Vec::<Siblings>::new(), false);
    for ((number, key), branches) in by_key {
        let run = groups.last_mut().filter(|_| follows_number);
        match run.filter(|run| run.is_continued_by(number, branches[0])) {
            Some(run) => {
                run.keys.push(key);
                run.branches.extend(branches);
            }
            None => groups.push(Siblings { keys: vec![key], branches }),
        }
        follows_number = number.is_some();
    }
    groups
}

impl Siblings<'_> {
    fn is_continued_by(&self, number: Option<u32>, next: &Branch) -> bool {
        let last = self.keys.last().and_then(|key| key.parse::<u32>().ok());
        last.and_then(|last| last.checked_add(1)) == number && self.branches[0].is_like(next)
    }

    fn label(&self) -> String {
        match self.keys[..] {
            [first, .., last] => format!("{first}-{last}"),
            _ => self.keys[0].into(),
        }
    }
}

impl Tree {
    /// The node above all models. Its own blocks are those of no module.
    pub const ROOT: NodeId = 0;

    pub(super) fn new(all: &Branch) -> Self {
        let root = Node { repeats: 1, copies: 1, ..Node::default() };
        let mut tree =
            Tree { nodes: vec![root], modules: Vec::new(), by_name: FxHashMap::default() };
        grouped(&[all]).into_iter().for_each(|model| tree.add(Tree::ROOT, model));
        tree
    }

    fn add(&mut self, parent: NodeId, siblings: Siblings) {
        let (id, label, mut repeats) = (self.nodes.len(), siblings.label(), siblings.keys.len());
        let (mut path, mut branches) =
            (joined(&self.nodes[parent].path, &label), siblings.branches);
        self.register(&branches, id);
        let mut children = grouped(&branches);
        // A list whose items are all alike is one node with them, and not a level of its own.
        if repeats == 1 && children.len() == 1 && children[0].keys.len() > 1 {
            let items = children.remove(0);
            (path, repeats, branches) = (path + ".*", items.keys.len(), items.branches);
            self.register(&branches, id);
            children = grouped(&branches);
        }
        let classes: BTreeSet<&String> = branches.iter().flat_map(|it| &it.classes).collect();
        let class = classes.first().filter(|_| classes.len() == 1);
        self.nodes.push(Node {
            path,
            label,
            class: class.map(|it| it.to_string()).unwrap_or_default(),
            parent,
            children: Vec::new(),
            repeats: repeats as u64,
            copies: branches.len() as u64,
        });
        self.nodes[parent].children.push(id);
        children.into_iter().for_each(|child| self.add(id, child));
    }

    fn register(&mut self, branches: &[&Branch], node: NodeId) {
        for branch in branches {
            self.by_name.insert(branch.name.clone(), Module(self.modules.len()));
            self.modules.push((branch.name.clone(), node));
        }
    }

    pub fn module(&self, name: &str) -> Option<Module> {
        let end = name.match_indices('.').nth(DEEPEST - 1).map_or(name.len(), |(at, _)| at);
        self.by_name.get(&name[..end]).copied()
    }

    pub fn name(&self, module: Module) -> &str {
        &self.modules[module.0].0
    }

    pub fn node_of(&self, module: Option<Module>) -> NodeId {
        module.map_or(Tree::ROOT, |module| self.modules[module.0].1)
    }

    /// The node with that path. The root's is empty.
    pub fn find(&self, path: &str) -> Option<NodeId> {
        self.nodes.iter().position(|node| node.path == path)
    }

    /// A node and each one above it, up to the root.
    pub fn ancestry(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(id), |&id| (id != Tree::ROOT).then(|| self.nodes[id].parent))
    }

    /// The node of the outermost model that has the module.
    pub fn model_of(&self, module: Option<Module>) -> Option<NodeId> {
        self.ancestry(self.node_of(module)).filter(|&node| node != Tree::ROOT).last()
    }

    /// Which of the layers that were folded at `node` the module is in: 7 for `net.blocks.7.mlp`.
    pub fn layer_number(&self, module: Module, node: NodeId) -> Option<u32> {
        let level = self.nodes[node].path.matches('.').count();
        self.name(module).split('.').nth(level)?.parse().ok()
    }
}
