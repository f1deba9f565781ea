//! Sums bytes up the tree of modules, and picks the few parts that say most about them.

use std::cmp::Reverse;

use whyoom_trace::{Name, records};

use super::tree::{Module, NodeId, Tree};
use crate::breakdown::{Breakdown, Role};

records! {
    /// What one part of the models has. With an empty `path`, it is what no module has.
    pub struct ModuleUse {
        pub path: Name,
        /// How many modules were folded into it.
        pub copies: u64,
        /// It leaves out the modules inside it.
        pub is_own: bool,
        pub breakdown: Breakdown,
    }
}

/// A node with all that is inside it, or with `is_own`, without its children.
#[derive(Clone, Copy, PartialEq)]
pub struct Part {
    pub node: NodeId,
    pub is_own: bool,
}

/// Bytes by node and role.
pub struct Tally<'a> {
    tree: &'a Tree,
    own: Vec<Breakdown>,
    all: Vec<Breakdown>,
}

impl<'a> Tally<'a> {
    pub fn new(
        tree: &'a Tree,
        blocks: impl IntoIterator<Item = (Option<Module>, Role, u64)>,
    ) -> Self {
        let empty = vec![Breakdown::default(); tree.nodes.len()];
        let mut tally = Tally { tree, own: empty.clone(), all: empty };
        let add = |sum: &mut u64, bytes: u64| {
            *sum = sum.saturating_add(bytes).min(whyoom_trace::limits::SIZE)
        };
        for (module, role, bytes) in blocks {
            let node = tree.node_of(module);
            add(&mut tally.own[node][role], bytes);
            tree.ancestry(node).for_each(|outer| add(&mut tally.all[outer][role], bytes));
        }
        tally
    }

    pub fn of(&self, part: Part) -> Breakdown {
        if part.is_own { self.own[part.node] } else { self.all[part.node] }
    }

    /// A node's children and its own bytes, which together are all that it has. The largest comes
    /// first, and empty ones are left out. A node with nothing in its children has no parts.
    pub fn inside(&self, node: NodeId) -> Vec<Part> {
        let children = self.tree.nodes[node].children.iter();
        let mut parts: Vec<Part> = children.map(|&node| Part { node, is_own: false }).collect();
        parts.retain(|&part| self.of(part).total() > 0);
        let has_own = self.own[node].total() > 0 && (!parts.is_empty() || node == Tree::ROOT);
        parts.extend(has_own.then_some(Part { node, is_own: true }));
        self.sort(&mut parts);
        parts
    }

    fn sort(&self, parts: &mut [Part]) {
        parts.sort_by_key(|&part| Reverse(self.of(part).total()));
    }

    /// The `most` largest modules under `node`, none of which is inside another.
    ///
    /// A part with more than half of the bytes says little, so its own parts replace it. That
    /// stops once the list is full, and would leave out more than its largest part has. A language
    /// model thus gives its layers' `mlp` and `self_attn`, and a pipeline gives the halves of its
    /// `unet` beside its other models.
    pub fn largest(&self, node: NodeId, most: usize) -> Vec<Part> {
        let mut parts = self.inside(node);
        parts.retain(|&part| part != Part::NO_MODULE);
        if parts.is_empty() && node != Tree::ROOT {
            return vec![Part { node, is_own: false }];
        }
        let whole: u64 = parts.iter().map(|&part| self.of(part).total()).sum();
        while let Some(&first) = parts.first()
            && !first.is_own
            && self.of(first).total() > whole / 2
            && !self.inside(first.node).is_empty()
        {
            let mut finer = [&self.inside(first.node), &parts[1..]].concat();
            self.sort(&mut finer);
            let unlisted: u64 = finer.iter().skip(most).map(|&part| self.of(part).total()).sum();
            if parts.len() >= most && unlisted > self.of(finer[0]).total() {
                break;
            }
            parts = finer;
        }
        parts.truncate(most);
        parts
    }

    pub fn describe(&self, part: Part) -> ModuleUse {
        let node = &self.tree.nodes[part.node];
        let (path, copies) = (node.path.as_str().into(), node.copies);
        ModuleUse { path, copies, is_own: part.is_own, breakdown: self.of(part) }
    }
}

impl Part {
    /// What no module has.
    pub const NO_MODULE: Part = Part { node: Tree::ROOT, is_own: true };

    /// Its name in an address: the node's path, and for its own bytes a point after that.
    pub fn key(self, tree: &Tree) -> String {
        tree.nodes[self.node].path.clone() + if self.is_own { "." } else { "" }
    }

    pub fn with_key(tree: &Tree, key: &str) -> Option<Part> {
        let own = key.strip_suffix('.');
        Some(Part { node: tree.find(own.unwrap_or(key))?, is_own: own.is_some() })
    }

    /// Whether the blocks of `node` count for this part.
    pub fn has(self, tree: &Tree, node: NodeId) -> bool {
        node == self.node || (!self.is_own && tree.ancestry(node).any(|outer| outer == self.node))
    }
}
