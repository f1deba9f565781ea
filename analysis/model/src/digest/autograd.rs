//! A run's backward calls and the sizes of its autograd graphs.

use std::{cmp::Reverse, collections::BTreeMap};

use whyoom_trace::{Graph, Name, NodeGroup, OperatorName, records};

use crate::{
    evidence::Evidence, facts, group::Group, numbers::thin_evenly, sites::Place, stages::Stages,
};

/// How many modules, and how many node types, are kept of the largest graph.
const MOST_PARTS: usize = 12;
const MOST_CALLS: usize = 8;
const MOST_SAMPLES: usize = 64;

records! {
    pub struct Autograd {
        pub nodes_made: u64,
        pub backwards: u64,
        pub calls: Vec<BackwardCall>,
        pub samples: Vec<GraphSample>,
        /// The largest sampled graph, by module and by node type.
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
    let samples = facts!(catalog, Graph).map(|graph| GraphSample {
        step: stages.steps.index_at(graph.position).unwrap_or(0),
        is_partial: !graph.finished,
        nodes: nodes(&graph.groups),
        saved_bytes: saved_bytes(&graph.groups),
    });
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
        samples: thin_evenly(&samples.collect::<Vec<_>>(), MOST_SAMPLES),
        by_module: parts(largest, |group| (catalog.outer_module(group.site), "")),
        by_node: parts(largest, |group| ("", &group.node)),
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

/// A graph's groups summed by `key`, which gives a module and a node type.
fn parts<'a>(
    graph: Option<&'a Graph>,
    key: impl Fn(&'a NodeGroup) -> (&'a str, &'a str),
) -> Vec<GraphPart> {
    let mut by_key: BTreeMap<(&str, &str), Vec<&NodeGroup>> = BTreeMap::new();
    graph
        .iter()
        .flat_map(|graph| &graph.groups)
        .for_each(|group| by_key.entry(key(group)).or_default().push(group));
    let part = |((module, op), groups): ((&str, &str), Vec<&NodeGroup>)| GraphPart {
        module: module.into(),
        op: op.into(),
        nodes: nodes(groups.iter().copied()),
        saved_bytes: saved_bytes(groups),
    };
    let mut parts: Vec<GraphPart> = by_key.into_iter().map(part).collect();
    parts.sort_by_key(|part| Reverse((part.saved_bytes, part.nodes)));
    parts.truncate(MOST_PARTS);
    parts
}
