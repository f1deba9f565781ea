use super::prelude::*;

/// It needs no estimate of its own, since every projection takes a batch size.
pub const REMEDY: Remedy = Remedy {
    id: "batch-size",
    label: "a smaller batch",
    summary: "Use a smaller batch, without accumulation",
    conditions: &[SEVERAL_SAMPLES],
    results: Results::ChangedIf("the run trains", |_, facts| {
        facts.trains().then_some("Each update will then see fewer samples.")
    }),
    shrinks: &[Role::Activations, Role::Inputs, Role::Temporaries, Role::KvCache],
    plan: Some((Cost::SmallerBatch, &[""])),
    words: |facts, _| {
        let Some(batch) = facts.smaller_batch else { return "Use a smaller batch.".into() };
        let words = [
            (Ultralytics, format!("Pass `batch={batch}`.")),
            (Lightning, format!("Give the DataLoader `batch_size={batch}`.")),
        ];
        facts.pick(&words, format!("Use a batch size of {batch}.")) + &if_batch_is_guessed(facts)
    },
    ..Remedy::DEFAULT
};

/// A sentence to add where only a tensor's first dimension told the batch size. That dimension may
/// hold several frames, beams or crops of each sample.
pub fn if_batch_is_guessed(facts: &Facts) -> String {
    match facts.batch.filter(|_| facts.is_batch_guessed) {
        Some(guess) => format!(
            " Your present batch size seems to be {guess}. If it is another, lower it in proportion."
        ),
        None => String::new(),
    }
}
