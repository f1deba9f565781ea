use super::prelude::*;

pub const REMEDY: Remedy = Remedy {
    id: "dataset-scale",
    label: "{}× the dataset",
    summary: "Multiply the dataset's size, where a leak grows with it",
    value: Some(Value { name: "FACTOR", parse: factor, offered: &["0.5"] }),
    results: Results::Changed,
    words: |_, value| format!("Use {value} times as many samples."),
    estimate: by_blocks(0.05, |workload, draft, _, value| {
        draft
            .blocks
            .iter_mut()
            .filter(|it| workload.is_leaked(it))
            .for_each(|it| it.resize(number(value)));
        Ok(())
    }),
    ..Remedy::DEFAULT
};
