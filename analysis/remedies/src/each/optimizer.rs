use super::prelude::*;
use crate::state;

const NAMES: &[&[&str]] =
    &[&["sgd"], &["momentum"], &["adam", "adamw"], &["adam8bit", "adamw8bit"], &["adafactor"]];

pub const REMEDY: Remedy = Remedy {
    id: "optimizer",
    label: "the optimizer {}",
    summary: "Use this optimizer: sgd, momentum, adam, adam8bit or adafactor",
    value: Some(Value {
        name: "NAME",
        parse: |text| one_of(text, NAMES),
        offered: &["sgd", "adam8bit", "adafactor"],
    }),
    needs: &[TRAINING, WEIGHTS],
    conditions: &[
        Condition {
            text: "the Trainer, or a script of your own",
            holds: |it, _| it.uses(Trainer) || it.has_own_code(),
        },
        Condition {
            text: "an unsharded run with Adam or its like, if it is adam8bit",
            holds: |it, name| {
                name != "adam8bit"
                    || !it.uses(Fsdp)
                        && whyoom_semantics::most_state_per_parameter(
                            it.digest.optimizers.iter().map(|it| &**it),
                        ) == 2
            },
        },
    ],
    results: Results::Changed,
    shrinks: &[Role::OptimizerState],
    plan: Some((Cost::Rounding, &["adam8bit"])),
    words,
    estimate: by_blocks(0.03, |_, draft, _, name| {
        state::replace(draft, name);
        Ok(())
    }),
    run_time: Some(RunTime {
        value: "adam8bit",
        parse: |text| one_of(text, &[&["adam8bit", "adamw8bit"]]),
        does: "The Trainer uses the 8-bit AdamW of bitsandbytes",
        edit: None,
    }),
    ..Remedy::DEFAULT
};

fn words(facts: &Facts, name: &str) -> String {
    let (class, trainers) = match name {
        "adam8bit" => ("bitsandbytes.optim.AdamW8bit", "adamw_bnb_8bit"),
        "adafactor" => ("torch.optim.Adafactor", "adafactor"),
        "adam" => ("torch.optim.AdamW", "adamw_torch"),
        _ => ("torch.optim.SGD", "sgd"),
    };
    let words = facts.pick(
        &[(Trainer, format!("Set `optim=\"{trainers}\"`."))],
        format!("Use the optimizer `{class}`."),
    );
    words + if name == "adam8bit" { " It needs bitsandbytes." } else { "" }
}
