//! The digest's facts about autograd.

use std::{cmp::Reverse, collections::BTreeMap};

use whyoom_trace::{Graph, NodeGroup, SiteId};

use super::{Autograd, BackwardCall, GraphPart, GraphSample, Share};
use crate::Analysis;

const MOST_PARTS: usize = 12;
const MOST_CALLS: usize = 8;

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

impl Analysis {
    pub(super) fn autograd(&self) -> Autograd {
        let (catalog, survey) = (&self.catalog, &self.survey);
        let callers =
            survey.histories.iter().enumerate().filter(|(_, history)| history.backwards > 0);
        let calls = callers.take(MOST_CALLS).map(|(site, history)| BackwardCall {
            place: catalog.place(SiteId(site as u32)),
            count: history.backwards,
            retain_graph: history.backward_options.retain_graph,
            create_graph: history.backward_options.create_graph,
            accumulates: history.backward_options.accumulates,
        });
        let samples = catalog.graphs().map(|graph| GraphSample {
            step: survey.step_at(graph.position).map_or(0, |start| start.index),
            is_partial: !graph.finished,
            nodes: nodes(&graph.groups),
            saved_bytes: saved_bytes(&graph.groups),
        });
        let largest =
            catalog.graphs().max_by_key(|graph| (saved_bytes(&graph.groups), nodes(&graph.groups)));
        // A tensor that is optimized directly is made once. An input is made in every step.
        let inputs = catalog.graphs().flat_map(|graph| &graph.inputs_requiring_grad);
        let input = inputs
            .filter(|held| survey.histories[held.site.index()].first_step.is_some())
            .max_by_key(|held| held.bytes);
        Autograd {
            nodes_made: survey.nodes_made,
            backwards: survey.backwards,
            calls: calls.collect(),
            samples: super::thin_evenly(&samples.collect::<Vec<_>>(), 64),
            by_module: parts(largest, |group| (catalog.outer_module(group.site), "")),
            by_node: parts(largest, |group| ("", &group.node)),
            inputs_requiring_grad: input.map(|held| Share {
                bytes: held.bytes,
                blocks: held.count,
                place: catalog.place(held.site),
                holder: self.profiles[held.site.index()].young_holder.clone(),
                ..Share::default()
            }),
        }
    }
}
