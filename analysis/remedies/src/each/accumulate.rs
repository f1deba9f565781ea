use rustc_hash::FxHashSet;

use super::{batch_size::if_batch_is_guessed, prelude::*};

pub const SEES_SMALLER_BATCHES: &str = "Batch normalisation will see the smaller batches.";

pub const REMEDY: Remedy = Remedy {
    id: "accumulate",
    label: "a smaller batch with gradient accumulation",
    summary: "Sum the gradients over several smaller batches",
    needs: &[TRAINING, WEIGHTS],
    conditions: &[
        SEVERAL_SAMPLES,
        Condition {
            text: "the Trainer, Lightning's automatic optimization, or a loop of your own",
            holds: |it, _| {
                it.uses(Trainer)
                    || it.has(Feature::AutomaticOptimization)
                        && !it.has(Feature::ManualOptimization)
                    || it.has_own_loop()
            },
        },
    ],
    results: Results::ChangedIf(
        "samples depend on each other, as under batch normalisation or a contrastive loss",
        how_results_change,
    ),
    shrinks: &[Role::Activations, Role::Inputs, Role::Temporaries],
    plan: Some((Cost::SmallerBatch, &[""])),
    words,
    estimate: by_blocks(0.02, apply),
    run_time: Some(RunTime {
        value: "N",
        parse: |text| whole_number(text, 2, 1 << 20),
        does: "The Trainer, TRL and Lightning divide their batch by N, and accumulate N times as many. **It may change the results**",
        edit: Some(|facts, times| match facts.uses(Lightning) {
            true => format!(
                "Divide the DataLoader's `batch_size` by {times}, and multiply the Trainer's `accumulate_grad_batches` by {times}."
            ),
            false => format!(
                "Divide `per_device_train_batch_size` by {times}, and multiply `gradient_accumulation_steps` by {times}."
            ),
        }),
    }),
    ..Remedy::DEFAULT
};

fn words(facts: &Facts, _: &str) -> String {
    let digest = facts.digest;
    let recorded = facts.batch.unwrap_or(1);
    let batch = facts.smaller_batch.unwrap_or(recorded.div_ceil(2)).max(1);
    // The program may accumulate already.
    let times = recorded.div_ceil(batch);
    let finished = digest.training_steps.saturating_sub(digest.unfinished_accumulation);
    let steps =
        times.saturating_mul(finished.checked_div(digest.optimizer_steps).unwrap_or(1).max(1));
    let words = [
        (
            Trainer,
            format!(
                "Set `per_device_train_batch_size={}` and `gradient_accumulation_steps={steps}`.",
                batch / digest.replicas()
            ),
        ),
        (
            Lightning,
            format!(
                "Give the DataLoader `batch_size={batch}`, and the Trainer `accumulate_grad_batches={steps}`."
            ),
        ),
        (
            Accelerate,
            format!(
                "Give the DataLoader `batch_size={batch}`, use `Accelerator(gradient_accumulation_steps={steps})`, and run each step inside `with accelerator.accumulate(model):`, with `zero_grad()` after the optimizer's `step()`."
            ),
        ),
    ];
    let plain = format!(
        "Use a batch size of {batch}, divide the loss by {steps}, and step the optimizer once in {steps} batches."
    );
    let already = format!(" If you accumulate already, multiply your number by {times}.");
    facts.pick(&words, plain)
        + &if_batch_is_guessed(facts)
        + if digest.optimizer_steps == 0 { &already } else { "" }
}

pub fn normalizes_batch(workload: &Workload) -> bool {
    workload.blocks.iter().any(|block| block.is(Trait::NormalizesBatch))
}

/// Whether a result has an entry for each pair of samples. A length or a width that is a multiple of
/// the batch size looks the same, so the result must also have the form of a table of pairs.
fn pairs_samples(call: &Call, result: &Block) -> bool {
    let dims = result.dims();
    let is_table = matches!(dims, [rows, columns, ..] if rows == columns)
        || (dims.len() == 2 && call.is(Trait::MultipliesMatrices));
    result.scaling.least > 1 || (result.scaling.most > 1 && is_table)
}

/// Accumulation gives the same gradients only if the loss is a mean of each sample's own.
fn how_results_change(workload: &Workload, _: &Facts) -> Option<&'static str> {
    // Values that trained weights led to, and those of them that are sums over the batch.
    let (mut learnt, mut summed) = (FxHashSet::default(), FxHashSet::default());
    let (mut is_mean, mut compares) = (true, false);
    for (id, call) in workload.forward_calls() {
        let sums = call.inputs.iter().filter(|it| summed.contains(&it.block)).count();
        let is_scaled =
            call.is(Trait::Scales) && sums == 1 && summed.contains(&call.inputs[0].block);
        is_mean &= sums == 0
            || call.is(Trait::IsAdditive)
            || is_scaled
            || workload.backward(id).is_empty();
        let block = |input: &Input| &workload.blocks[input.block];
        let is_learnt = call
            .inputs
            .iter()
            .any(|it| learnt.contains(&it.block) || block(it).role == Role::Parameters);
        let has_samples = sums > 0
            || call.inputs.iter().any(|it| learnt.contains(&it.block) && block(it).follows_batch());
        if let Some(result) = workload.result(call).filter(|_| is_learnt) {
            learnt.insert(result);
            summed.extend(
                (has_samples && workload.blocks[result].scaling.most == 0).then_some(result),
            );
            compares |= pairs_samples(call, &workload.blocks[result]);
            // As when a loss keeps the hardest samples, or ranks them.
            let readers = call.made.iter().flat_map(|&it| workload.readers(it));
            compares |= call.is(Trait::RelatesEntries)
                && readers.chain([&id]).any(|&it| !workload.backward(it).is_empty())
                && call.inputs.iter().any(|it| it.dims.len() == 1 && block(it).follows_batch());
        }
    }
    if normalizes_batch(workload) {
        Some(SEES_SMALLER_BATCHES)
    } else if compares {
        Some(
            "The program seems to compare a batch's samples with each other, as a contrastive or ranking loss does, so each will meet fewer others.",
        )
    } else {
        (!is_mean).then_some("The loss is no plain mean over the samples, so the smaller batches add up to other gradients.")
    }
}

/// The gradients are there through every forward pass, and new ones are added to them as their node ends.
fn apply(workload: &Workload, draft: &mut Draft, _: &Facts, _: &str) -> Applied {
    for gradient in draft.blocks.iter_mut().filter(|block| block.is_weights_gradient()) {
        (gradient.died, gradient.unseen) = (gradient.born + 1, 0.0);
    }
    for call in &workload.calls {
        for &id in call.made.iter().filter(|&&id| workload.blocks[id].is_weights_gradient()) {
            draft.blocks[id].died =
                call.forward.and_then(|it| workload.backward_end(it)).unwrap_or(call.end);
        }
    }
    let Some(first) = workload.steps.first() else { return Ok(()) };
    let origin = Origin { phase: Phase::Backward, step: Some(0), ..Origin::default() };
    let sum = |weight: &Block| Block {
        role: Role::Gradients,
        origin,
        ..weight.temporary(first.start + 1, NEVER)
    };
    draft.blocks.extend(workload.trained_weights().map(sum));
    Ok(())
}
