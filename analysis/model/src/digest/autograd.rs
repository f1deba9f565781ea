//! A run's backward calls and the sizes of its autograd graphs.

use std::{cmp::Reverse, collections::BTreeMap};

use whyoom_trace::{Graph, Name, NodeGroup, OperatorName, records};

use crate::{
    breakdown::Role,
    evidence::Evidence,
    facts,
    group::Group,
    modules::{ModuleUse, Part, Tally, Tree},
    numbers::thin_evenly,
    sites::Place,
    stages::Stages,
};

/// How many modules, and how many node types, are kept of the largest graph. The others' sum is its
/// total less these.
const MOST_PARTS: usize = 12;
const MOST_CALLS: usize = 8;
const MOST_SAMPLES: usize = 64;

records! {
    pub struct Autograd {
        pub nodes_made: u64,
        pub backwards: u64,
        pub calls: Vec<BackwardCall>,
        pub samples: Vec<GraphSample>,
        /// The largest sampled graph, and its largest parts by module and by node type.
        pub largest: Option<GraphSample>,
        pub by_module: Vec<GraphPart>,
        pub by_node: Vec<GraphPart>,
        /// Leaves that require grad and are not parameters.
        pub inputs_requiring_grad: Option<Group>,
    }

    /// A line that calls backward, and the options that it last used.
    pub struct BackwardCall {
        pub place: Place,
        pub count: u64,
        pub retain_graph: bool,
        pub create_graph: bool,
        /// True for `backward()`, which fills `.grad`, and false for `torch.autograd.grad()`.
        pub accumulates: bool,
    }

    /// The size of the graph that one sampled backward call ran.
    pub struct GraphSample {
        pub step: u64,
        /// The recorder ran out of time while it walked the graph, so the figures are too low.
        pub is_partial: bool,
        pub nodes: u64,
        pub saved_bytes: Option<u64>,
    }

    /// The nodes of one module or of one type. The other name is empty.
    pub struct GraphPart {
        pub module: Name,
        /// As in [`ModuleUse`].
        pub copies: u64,
        pub is_own: bool,
        pub op: OperatorName,
        pub nodes: u64,
        pub saved_bytes: Option<u64>,
    }
}

impl Autograd {
    /// The last call that passes `retain_graph=True`, other than for a second derivative.
    pub fn retaining_call(&self) -> Option<&BackwardCall> {
        self.calls.iter().rfind(|call| call.retain_graph && !call.create_graph)
    }
}

pub(super) fn find(stages: &Stages) -> Autograd {
    let (catalog, measured) = (&stages.catalog, &stages.lifetimes.autograd);
    let calls = measured.callers.iter().take(MOST_CALLS).map(|(&site, caller)| BackwardCall {
        place: stages.place(site),
        count: caller.count,
        retain_graph: caller.options.retain_graph,
        create_graph: caller.options.create_graph,
        accumulates: caller.options.accumulates,
    });
    let sample = |graph: &Graph| GraphSample {
        step: stages.steps.index_at(graph.position).unwrap_or(0),
        is_partial: !graph.finished,
        nodes: nodes(&graph.groups),
        saved_bytes: saved_bytes(&graph.groups),
    };
    let largest = facts!(catalog, Graph)
        .max_by_key(|graph| (saved_bytes(&graph.groups), nodes(&graph.groups)));
    // Only leaves that steps allocate are inputs. One from the set-up is being optimized directly.
    let inputs = facts!(catalog, Graph).flat_map(|graph| &graph.inputs_requiring_grad);
    let inputs =
        inputs.filter(|held| stages.lifetimes.sites.histories[held.site.index()].finished_a_step);
    Autograd {
        nodes_made: measured.nodes_made,
        backwards: measured.tally.backwards,
        calls: calls.collect(),
        samples: thin_evenly(&facts!(catalog, Graph).map(sample).collect::<Vec<_>>(), MOST_SAMPLES),
        largest: largest.map(sample),
        by_module: largest.map(|graph| by_module(stages, graph)).unwrap_or_default(),
        by_node: largest.map(by_node).unwrap_or_default(),
        inputs_requiring_grad: inputs.max_by_key(|held| held.bytes).map(|held| Group {
            bytes: held.bytes,
            blocks: held.count,
            place: stages.place(held.site),
            holder: (stages.holders.of_site(catalog, held.site))
                .find(|one| one.is_users() && !one.held.through_graph)
                .map(|one| one.describe(Evidence::Inferred)),
            ..Group::default()
        }),
    }
}

fn saved_bytes<'a>(groups: impl IntoIterator<Item = &'a NodeGroup>) -> Option<u64> {
    groups.into_iter().map(|group| group.saved_bytes).sum()
}

fn nodes<'a>(groups: impl IntoIterator<Item = &'a NodeGroup>) -> u64 {
    groups.into_iter().map(|group| group.nodes).sum()
}

fn part(groups: &[&NodeGroup]) -> GraphPart {
    let groups = || groups.iter().copied();
    GraphPart { nodes: nodes(groups()), saved_bytes: saved_bytes(groups()), ..GraphPart::default() }
}

fn by_module(stages: &Stages, graph: &Graph) -> Vec<GraphPart> {
    let (modules, tree) = (&stages.modules, &stages.modules.tree);
    // Where torch does not tell what was saved, the modules with the most nodes are taken.
    let weigh = |group: &NodeGroup| {
        (modules.of_site(group.site), Role::Activations, group.saved_bytes.unwrap_or(group.nodes))
    };
    let tally = Tally::new(tree, graph.groups.iter().map(weigh));
    let mut parts = tally.largest(Tree::ROOT, MOST_PARTS - 1);
    parts.push(Part::NO_MODULE);
    let describe = |one: Part| {
        let is_inside =
            |group: &&NodeGroup| one.has(tree, tree.node_of(modules.of_site(group.site)));
        let ModuleUse { path, copies, is_own, .. } = tally.describe(one);
        let groups: Vec<_> = graph.groups.iter().filter(is_inside).collect();
        GraphPart { module: path, copies, is_own, ..part(&groups) }
    };
    parts.into_iter().map(describe).filter(|it| it.nodes > 0).collect()
}

fn by_node(graph: &Graph) -> Vec<GraphPart> {
    let mut by_type: BTreeMap<&str, Vec<&NodeGroup>> = BTreeMap::new();
    graph.groups.iter().for_each(|group| by_type.entry(&group.node).or_default().push(group));
    let named = |(op, groups): (&str, Vec<_>)| GraphPart { op: op.into(), ..part(&groups) };
    let mut parts: Vec<GraphPart> = by_type.into_iter().map(named).collect();
    parts.sort_by_key(|part| Reverse((part.saved_bytes, part.nodes)));
    parts.truncate(MOST_PARTS);
    parts
}
