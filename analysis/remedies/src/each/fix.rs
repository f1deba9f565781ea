use whyoom_model::digest::Growth;

use super::prelude::*;

const KINDS: &[&str] =
    &["graph-retained", "tensors-accumulated", "reference-cycle", "grad-in-eval", "carry-over"];

pub const REMEDY: Remedy = Remedy {
    id: "fix",
    label: "the fix of {}",
    summary: "Fix the findings of these kinds: graph-retained, tensors-accumulated, reference-cycle, grad-in-eval or carry-over",
    value: Some(Value { name: "KIND,…", parse, offered: KINDS }),
    takes_several: true,
    conditions: &[Condition {
        text: "a finding of that kind",
        holds: |facts, value| {
            let found = whyoom_rules::find(facts.digest, None);
            kinds(value).all(|kind| found.iter().any(|one| one.kind() == kind))
        },
    }],
    cures: |kind, value| kinds(value).any(|it| it == kind),
    plan: Some((Cost::Nothing, KINDS)),
    words: |_, value| format!("Fix {value}, as that finding says."),
    estimate: by_blocks(0.05, apply),
    ..Remedy::DEFAULT
};

fn parse(text: &str) -> Result<String, String> {
    let is_known = text.split(',').all(|kind| KINDS.contains(&kind));
    is_known.then(|| text.into()).ok_or_else(|| format!("write one of {}", KINDS.join(", ")))
}

fn kinds(value: &str) -> impl Iterator<Item = Kind> {
    value.split(',').filter_map(|name| name.parse().ok())
}

fn apply(workload: &Workload, draft: &mut Draft, facts: &Facts, value: &str) -> Applied {
    let growth = facts.device.growths.first();
    let leaks_unused_graphs = growth.is_some_and(Growth::has_unused_graph);
    let retains_graph = facts.digest.autograd.retaining_call().is_some();
    for kind in kinds(value) {
        for (id, block) in draft.blocks.iter_mut().enumerate() {
            let readers = workload.readers(id).iter().map(|&it| &workload.calls[it]);
            let last = readers.rev().find(|it| it.origin.step == block.origin.step);
            let step_end = workload.step_end(block);
            let end = match kind {
                // Without a graph, a result inside the model lives until the next layer has read it.
                Kind::GradInEval
                    if block.is(Trait::BuildsUnusedGraph) && block.role != Role::Workspaces =>
                {
                    last.filter(|it| it.is(Trait::InModel)).map_or(step_end, |it| it.end + 1)
                }
                Kind::GradInEval
                    if leaks_unused_graphs
                        && block.is(Trait::Leaks)
                        && block.role == Role::Inputs =>
                {
                    step_end
                }
                Kind::CarryOver
                    if block.role == Role::SetUp && block.is(Trait::LoadsCheckpoint) =>
                {
                    step_end
                }
                // Without `retain_graph`, each node frees what it saved.
                Kind::CarryOver if super::scoped::is_local(block) && block.died >= step_end => {
                    let node = last.filter(|it| {
                        retains_graph && !it.is_forward() && block.role == Role::Activations
                    });
                    node.map_or(step_end, |it| it.end + 1)
                }
                _ if kind.is_growth() && block.is(Trait::of_leak(kind)) => step_end,
                _ => NEVER,
            };
            block.died = block.died.min(end);
        }
    }
    Ok(())
}
