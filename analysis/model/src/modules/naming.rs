//! Reads the modules from a trace's facts: those that were called, and those that hold tensors.

use rustc_hash::{FxHashMap, FxHashSet};
use whyoom_trace::{BlockId, ModuleId, NamedTensor, SiteId, TensorKind};

use super::tree::{Branch, Module, Tree};
use crate::{catalog::Catalog, facts};

pub struct Modules {
    pub tree: Tree,
    by_site: Vec<Option<Module>>,
    by_block: FxHashMap<BlockId, (Module, Turn)>,
}

/// A module's place in the forward pass that backward retraces. The later one is the greater.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    /// False for one whose result is not in the loss, such as an unused head.
    is_in_graph: bool,
    first_call: ModuleId,
}

impl Turn {
    pub const LAST: Turn = Turn { is_in_graph: true, first_call: ModuleId(u32::MAX) };
}

/// The modules that have a node in a sampled graph, or were seen with a gradient or an optimizer's state.
fn in_graphs(catalog: &Catalog) -> FxHashSet<&str> {
    let nodes = facts!(catalog, Graph).flat_map(|graph| &graph.groups);
    let trained = facts!(catalog, Tensor)
        .filter(|it| matches!(it.kind, TensorKind::Gradient | TensorKind::OptimizerState));
    nodes.map(|group| catalog.module(group.site)).chain(trained.filter_map(module_name)).collect()
}

/// `net.fc` for each of `net.fc.weight`, `net.fc.weight.grad` and `net.fc.weight exp_avg`.
fn module_name(tensor: &NamedTensor) -> Option<&str> {
    let parameter = match tensor.kind {
        TensorKind::Gradient => tensor.name.rsplit_once('.')?.0,
        TensorKind::OptimizerState => tensor.name.rsplit_once(' ')?.0,
        TensorKind::Input => return None,
        _ => &tensor.name,
    };
    Some(parameter.rsplit_once('.')?.0)
}

/// `a.b.c`, `a.b` and `a`.
fn outwards(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| Some(name.rsplit_once('.')?.0))
}

/// The modules that were called or have a called one inside, each with the earliest id among those.
/// Ids are given out in the order in which modules first allocate.
struct Calls<'a>(FxHashMap<&'a str, ModuleId>);

impl<'a> Calls<'a> {
    fn new(catalog: &'a Catalog) -> Self {
        let mut calls = FxHashMap::default();
        for (id, name) in catalog.module_names() {
            for outer in outwards(name) {
                calls
                    .entry(outer)
                    .and_modify(|first: &mut ModuleId| *first = id.min(*first))
                    .or_insert(id);
            }
        }
        Calls(calls)
    }

    /// How far out from `name` the nearest called module is, and its id.
    fn nearest(&self, name: &str) -> Option<(usize, ModuleId)> {
        outwards(name).enumerate().find_map(|(steps, outer)| Some((steps, *self.0.get(outer)?)))
    }

    /// The module of a block that searches saw as these tensors.
    ///
    /// A model has other names while it is built, or once it is wrapped, so the name that agrees
    /// best with the called modules counts. Tensors of several shapes in one block are views of a
    /// flat parameter, which belongs to the module that contains them all.
    fn choose(&self, tensors: &[(&'a str, &NamedTensor)]) -> Option<&'a str> {
        let distance = |name: &str| self.nearest(name).map_or(usize::MAX, |(steps, _)| steps);
        let &(best, seen_as) = tensors.iter().rev().min_by_key(|(name, _)| distance(name))?;
        let model = outwards(best).last();
        let views = (tensors.iter())
            .filter(|(name, it)| it.dims != seen_as.dims && outwards(name).last() == model);
        outwards(best)
            .find(|outer| views.clone().all(|view| outwards(view.0).any(|it| it == *outer)))
    }
}

impl Modules {
    pub fn new(catalog: &Catalog) -> Self {
        let (calls, mut all) = (Calls::new(catalog), Branch::default());
        let classes: FxHashMap<_, _> =
            facts!(catalog, Module).map(|it| (it.id, &it.class)).collect();
        for (id, name) in catalog.module_names() {
            all.at(name).classes.extend(classes.get(&id).map(ToString::to_string));
        }
        let mut seen: FxHashMap<BlockId, Vec<(&str, &NamedTensor)>> = FxHashMap::default();
        for tensor in facts!(catalog, Tensor) {
            if let Some((block, name)) = tensor.block.zip(module_name(tensor)) {
                seen.entry(block).or_default().push((name, tensor));
            }
        }
        let mut names = Vec::new();
        for (&block, tensors) in &seen {
            let Some(name) = calls.choose(tensors) else { continue };
            let parameter = tensors.iter().find(|(_, tensor)| tensor.kind.is_parameter());
            all.at(name).parameters.extend(parameter.map(|(_, tensor)| tensor.dims.clone()));
            names.push((block, name));
        }
        let (tree, in_graphs) = (Tree::new(&all), in_graphs(catalog));
        let owned = |(block, name): (BlockId, &str)| {
            let first_call = calls.nearest(name).map_or(ModuleId::NONE, |(_, id)| id);
            let turn = Turn { is_in_graph: in_graphs.contains(name), first_call };
            Some((block, (tree.module(name)?, turn)))
        };
        let of_site = |site| Some(catalog.module(site)).filter(|it| !it.is_empty());
        Modules {
            by_block: names.into_iter().filter_map(owned).collect(),
            by_site: catalog.site_ids().map(|site| tree.module(of_site(site)?)).collect(),
            tree,
        }
    }

    /// The module in which a search saw a block, and that module's turn in the forward pass.
    pub fn of_block(&self, block: BlockId) -> Option<(Module, Turn)> {
        self.by_block.get(&block).copied()
    }

    /// The module that was being called at a site.
    pub fn of_site(&self, site: SiteId) -> Option<Module> {
        self.by_site.get(site.index()).copied().flatten()
    }
}
