use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use whyoom_model::facts;

use super::{accumulate::normalizes_batch, prelude::*};

pub const REMEDY: Remedy = Remedy {
    id: "checkpoint",
    label: "activation checkpointing",
    summary: "Recompute in backward the modules of these names or classes, or with none, each of the model's blocks",
    value: Some(Value { name: "MODULE,…", parse: |names| Ok(names.into()), offered: &[""] }),
    takes_several: true,
    needs: &[TRAINING, SHAPES],
    conditions: &[
        Condition {
            text: "a model that does not checkpoint yet",
            holds: |facts, _| !facts.digest.program.checkpoints,
        },
        Condition {
            text: "a model with its library's switch for it, or a script of your own",
            holds: |it, _| has_switch(it) || it.has_own_code(),
        },
    ],
    results: Results::ChangedIf("the model has batch normalisation", |workload, _| {
        normalizes_batch(workload)
            .then_some("Batch normalisation will update its running statistics twice in each step.")
    }),
    shrinks: &[Role::Activations],
    plan: Some((Cost::Time, &[""])),
    words: |facts, _| {
        let plain = "For each of the model's repeated blocks, or its direct children if it has none, set `block.forward = functools.partial(torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=False)`.";
        let words = [
            (Trainer, "Set `gradient_checkpointing=True`."),
            (Transformers, "Call `model.gradient_checkpointing_enable()`."),
        ];
        facts.pick(if has_switch(facts) { &words } else { &[] }, plain)
    },
    estimate: by_dataflow(0.04, apply),
    run_time: Some(RunTime {
        value: "[MODULE,…]",
        parse: |names| Ok(names.into()),
        does: "Each block, or each module of these names or classes, keeps only its inputs and is computed again in backward. The Trainer uses its own switch",
        edit: Some(|facts, _| match facts.uses(Diffusers) {
            true => "Call `enable_gradient_checkpointing()` on the model that is trained.".into(),
            false if has_switch(facts) => (REMEDY.words)(facts, ""),
            false => {
                (REMEDY.words)(facts, "")
                    + " Unlike `--with`, that updates any batch normalisation's statistics twice."
            }
        }),
    }),
    ..Remedy::DEFAULT
};

fn has_switch(facts: &Facts) -> bool {
    facts.has(Feature::CanCheckpoint)
        && !facts.has(Feature::CannotCheckpoint)
        && !facts.uses(Diffusers)
}

/// Whether a module is the chosen one, or a part of it. `encoder` chooses `net.encoder.0`.
fn is_inside(name: &str, chosen: &str) -> bool {
    format!(".{name}.").contains(&format!(".{chosen}."))
}

/// For each call, the checkpointed module that it is in, as some number.
fn segments(workload: &Workload, facts: &Facts, names: &str) -> Result<Vec<Option<usize>>, String> {
    let origins = workload.calls.iter().map(|call| call.origin);
    if names.is_empty() {
        let has_layers = origins.clone().any(|it| it.is(Trait::InLayer));
        return Ok(origins
            .map(|it| {
                (it.part > 0 && it.is(Trait::InLayer) == has_layers).then_some(it.part as usize)
            })
            .collect());
    }
    let run = facts.run.filter(|run| !run.is_thinned);
    let catalog = &run.ok_or("needs the names of modules, which this trace lost when it was thinned; name none, or ask for the full file")?.stages.catalog;
    let mut chosen: Vec<&str> = Vec::new();
    for name in names.split(',') {
        let of_class =
            facts!(catalog, Module).filter(|it| *it.class == *name && !it.name.is_empty());
        let modules: Vec<&str> = of_class.map(|it| &*it.name).chain([name]).collect();
        // A name that matches nothing would read as "checkpointing does not help".
        if !origins
            .clone()
            .any(|it| modules.iter().any(|module| is_inside(catalog.module(it.site), module)))
        {
            let known: BTreeSet<&str> = origins.map(|it| catalog.outer_module(it.site)).collect();
            let known: Vec<_> = known
                .iter()
                .filter(|it| !it.is_empty())
                .take(8)
                .map(|it| format!("`{it}`"))
                .collect();
            return Err(format!(
                "found no module called `{name}`; this trace has {}",
                known.join(", ")
            ));
        }
        chosen.extend(modules);
    }
    Ok(origins
        .map(|it| chosen.iter().position(|module| is_inside(catalog.module(it.site), module)))
        .collect())
}

fn apply(workload: &Workload, draft: &mut Draft, facts: &Facts, names: &str) -> Applied {
    let segments = segments(workload, facts, names)?;
    let segment =
        |id: CallId| segments[id].filter(|_| workload.calls[id].origin.phase == Phase::Forward);
    let ids: Vec<CallId> = (0..workload.calls.len()).collect();
    for calls in
        ids.chunk_by(|&a, &b| segment(a) == segment(b)).filter(|it| segment(it[0]).is_some())
    {
        recompute(workload, draft, calls);
    }
    Ok(())
}

/// The calls save nothing but their input. When the first of their nodes needs a tensor, they run
/// again as far as the last one that saved any, and the nodes read those copies.
fn recompute(workload: &Workload, draft: &mut Draft, calls: &[CallId]) -> Option<()> {
    let nodes: BTreeSet<CallId> =
        calls.iter().flat_map(|&id| workload.backward(id)).copied().collect();
    let is_saved = |block: BlockId| {
        workload.blocks[block].origin.phase != Phase::Backward
            && workload.readers(block).iter().any(|it| nodes.contains(it))
    };
    let saves = |&node: &CallId| workload.calls[node].inputs.iter().any(|it| is_saved(it.block));
    let first_node = nodes.iter().copied().find(saves)?;
    // An operator saves its inputs before it runs, so the last one runs only if it saves a result.
    let last = calls.iter().rposition(|&id| workload.backward(id).iter().any(saves))?;
    let runs_last = workload.calls[calls[last]].made.iter().any(|&id| is_saved(id));
    let again = &calls[..last + usize::from(runs_last)];
    let made: Vec<BlockId> = again.iter().flat_map(|&id| workload.calls[id].made.clone()).collect();
    let end = workload.calls[*again.last()?].end;
    let lives = made
        .iter()
        .flat_map(|&id| [workload.blocks[id].born, workload.blocks[id].died.min(end + 1)]);
    let times: BTreeSet<Time> =
        lives.chain(again.iter().map(|&id| workload.calls[id].end)).collect();
    let start = workload.start(&workload.calls[first_node]).saturating_sub(TICK / 2);
    let later: BTreeMap<Time, Time> = times.into_iter().zip(start..).collect();
    let in_backward = |origin: Origin| Origin {
        phase: Phase::Backward,
        traits: origin.traits | Trait::IsRecomputed,
        ..origin
    };
    let mut copies = FxHashMap::default();
    for &id in &made {
        let block = &workload.blocks[id];
        let mut copy = Block {
            origin: in_backward(block.origin),
            ..block.temporary(later[&block.born], later[&block.died.min(end + 1)])
        };
        if is_saved(id) {
            copy.role = Role::Activations;
            copy.origin.traits |= Trait::EndsWithReaders;
            draft.release(id);
        }
        copies.insert(id, draft.add(copy));
    }
    let copy_of = |id: BlockId| copies.get(&id).copied().unwrap_or(id);
    for &node in &nodes {
        draft.calls[node].inputs.iter_mut().for_each(|input| input.block = copy_of(input.block));
    }
    let done = workload.calls[*nodes.last()?].end;
    for &id in again {
        let mut call = workload.calls[id].clone();
        for input in &mut call.inputs {
            let block = &mut draft.blocks[input.block];
            if !copies.contains_key(&input.block) && !block.role.is_state() {
                (block.held_until, block.role) =
                    (block.held_until.max(done), block.role.min(Role::Activations));
            }
            input.block = copy_of(input.block);
        }
        let made = call.made.iter().copied().map(copy_of).collect();
        draft.add_call(Call {
            origin: in_backward(call.origin),
            end: later[&call.end],
            made,
            ..call
        });
    }
    Some(())
}
