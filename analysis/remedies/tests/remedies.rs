//! Each remedy's conditions, words and estimate on built traces, and the manual's table of them.
//! `UPDATE_EXPECT=1` rewrites the snapshots and the table.

mod built;

use std::{fmt::Write, rc::Rc};

use built::Training;
use expect_test::expect_file;
use whyoom_model::run::Run;
use whyoom_projection::{Baseline, Fit, Projection, Refusal};
use whyoom_remedies::{
    Advisor, Choice, Condition, Facts, Question, REMEDIES, Remedy, Results, Target,
};
use whyoom_trace::{Bytes, Fact, Feature};

const TRAINER: &str = "../transformers/trainer.py/modeling_llama.py";

fn advisor(run: &Rc<Run>) -> Advisor {
    Advisor::new(Baseline::new(&[(run.clone(), None)], None).unwrap())
}

fn asking(choices: &[&str]) -> Question {
    Question {
        choices: choices.iter().map(|it| it.parse().unwrap()).collect(),
        ..Question::default()
    }
}

fn peak(training: &Training, choices: &[&str]) -> u64 {
    advisor(&training.run()).project(&asking(choices)).unwrap().peak_allocated
}

fn describe(answer: Result<Projection, Refusal>) -> String {
    let projection = match answer {
        Ok(projection) => projection,
        Err(refusal) => return format!("{refusal:?}"),
    };
    let parts = projection.breakdown.parts().into_iter().filter(|&(_, bytes)| bytes >= 1 << 20);
    let parts: Vec<_> = parts.map(|(role, bytes)| format!("{role:?} {}", Bytes(bytes))).collect();
    format!("{} in {:?}: {}", Bytes(projection.peak_allocated), projection.phase, parts.join(", "))
}

/// Those that What if offers, or else some that it would take.
fn values(remedy: &Remedy) -> Vec<&'static str> {
    match &remedy.value {
        None => vec![""],
        Some(value) if value.offered.is_empty() => {
            vec![if remedy.id == "zero" { "2" } else { "500" }]
        }
        Some(value) => value.offered.into(),
    }
}

#[test]
fn each_remedy_has_its_snapshot() {
    let plain = Training::default();
    let with = |caller, features: &[Feature]| Training {
        caller: Some(caller),
        features: features.into(),
        ..plain.clone()
    };
    let switches = [
        Feature::CanCheckpoint,
        Feature::CanFuseAttention,
        Feature::TakesLogitsToKeep,
        Feature::TakesUseCache,
    ];
    let programs = [
        ("plain", plain.clone()),
        ("on a T4", Training { generation: 7, ..plain.clone() }),
        ("at batch size 1", Training { batch: 1, ..plain.clone() }),
        ("with a guessed batch size", Training { has_loader: false, ..plain.clone() }),
        ("with a leak", Training { leaks: true, ..plain.clone() }),
        ("Trainer", with(TRAINER, &switches)),
        ("transformers", with("../transformers/modeling_llama.py", &switches)),
        (
            "transformers, refusing",
            with(
                "../transformers/modeling_x.py",
                &[Feature::CannotCheckpoint, Feature::CannotFuseAttention],
            ),
        ),
        ("Accelerate", with("../accelerate/accelerator.py", &[])),
        ("torchmetrics", with("../torchmetrics/metric.py", &[])),
        ("Lightning", with("../lightning/trainer/trainer.py", &[Feature::AutomaticOptimization])),
        (
            "Lightning, manual",
            with("../lightning/trainer/trainer.py", &[Feature::ManualOptimization]),
        ),
        ("Ultralytics", with("../ultralytics/engine/trainer.py", &[])),
    ]
    .map(|(name, training)| (name, training.run()));
    for remedy in REMEDIES {
        let mut text = String::new();
        for value in values(remedy) {
            let choice = Choice::new(remedy.id, value).unwrap();
            writeln!(text, "{choice}: {}", choice.label()).unwrap();
            let mut said = Vec::new();
            for (name, run) in &programs {
                let facts = Facts::of(&run.digest, &run.digest.devices[0]);
                let unmet = remedy
                    .unmet(&facts, value)
                    .map(|it| format!(" (Not advised: it needs {}.)", it.text));
                let advice = choice.words(&facts) + &unmet.unwrap_or_default();
                if said.first() != Some(&advice) {
                    writeln!(text, "  {name}: {advice}").unwrap();
                }
                said.push(advice);
            }
            let is_for_leaks = ["fix", "dataset-scale"].contains(&remedy.id);
            let name = if is_for_leaks { "with a leak" } else { "plain" };
            let (_, run) = programs.iter().find(|it| it.0 == name).unwrap();
            let own = choice.to_string();
            let mut questions = vec![vec![&*own]];
            let answer = |choices: &[&str]| describe(advisor(run).project(&asking(choices)));
            if answer(&[&own]) != answer(&[]) {
                let others = ["checkpoint", "mixed-precision", "lora=16"]
                    .into_iter()
                    .filter(|it| *it != own);
                questions.extend(others.map(|other| vec![&*own, other]));
                questions.insert(0, Vec::new());
            }
            for choices in questions.iter().filter(|_| remedy.estimate.is_some()) {
                writeln!(text, "  {choices:?} {}", answer(choices)).unwrap();
            }
        }
        expect_file![format!("snapshots/{}.txt", remedy.id)].assert_eq(&text);
    }
}

#[test]
fn the_table_of_run_time_remedies_is_made_from_them() {
    let mut table = String::new();
    for (remedy, it) in REMEDIES.iter().filter_map(|it| Some((it, it.run_time.as_ref()?))) {
        let value = match it.value.strip_prefix('[') {
            Some(optional) => format!("[={optional}"),
            None if it.value.is_empty() => String::new(),
            None => format!("={}", it.value),
        };
        let is_lossy = matches!(remedy.results, Results::Changed);
        let mark = if is_lossy { ". **It changes the results**" } else { "" };
        writeln!(table, "| `{}{value}` | {}{mark} |", remedy.id, it.does).unwrap();
    }
    let header = "| `--with` | Does |\n|---|---|\n";
    let (before, rest) =
        include_str!("../../../docs/run-time-remedies.md").split_once(header).unwrap();
    let (_, after) = rest.split_once("\n\n").unwrap();
    expect_file!["../../../docs/run-time-remedies.md"]
        .assert_eq(&format!("{before}{header}{table}\n{after}"));
}

#[test]
fn the_manuals_table_is_made_from_the_remedies() {
    let texts = |all: &[Condition]| all.iter().map(|it| it.text).collect::<Vec<_>>().join("; ");
    let mut table = String::new();
    for remedy in REMEDIES {
        let value = remedy.value.as_ref().map_or(String::new(), |it| format!(" {}", it.name));
        let name =
            if remedy.has_flag() { format!("--{}{value}", remedy.id) } else { remedy.id.into() };
        let results = match remedy.results {
            Results::Same => "No".into(),
            Results::Changed => "Yes".into(),
            Results::ChangedIf(case, _) => format!("If {case}"),
        };
        let error = remedy
            .estimate
            .as_ref()
            .map_or(String::new(), |it| format!("{:.0}%", 100.0 * it.error));
        let cells = [
            format!("`{name}`"),
            remedy.summary.into(),
            texts(remedy.needs),
            texts(remedy.conditions),
            results,
            error,
        ];
        writeln!(table, "| {} |", cells.join(" | ")).unwrap();
    }
    let page = include_str!("../../../docs/remedies.md");
    let (introduction, _) = page.split_once("|---|---|---|---|---|---|\n").unwrap();
    expect_file!["../../../docs/remedies.md"]
        .assert_eq(&format!("{introduction}|---|---|---|---|---|---|\n{table}"));
}

#[test]
fn another_batch_or_length_is_what_a_trace_of_that_size_has() {
    let (small, recorded) = (Training::default(), |training: Training| peak(&training, &[]));
    assert_eq!(peak(&small, &["seq-len=700"]), recorded(Training { tokens: 700, ..small.clone() }));
    let larger = Question { batch_size: Some(17), ..Question::default() };
    assert_eq!(
        advisor(&small.run()).project(&larger).unwrap().peak_allocated,
        recorded(Training { batch: 17, ..small })
    );
}

#[test]
fn a_length_that_equals_the_models_width_is_told_from_it() {
    let square = Training { tokens: 320, ..Training::default() };
    let (estimate, real) =
        (peak(&square, &["seq-len=900"]), peak(&Training { tokens: 900, ..square }, &[]));
    assert!(estimate.abs_diff(real) < real / 1000, "{estimate} for {real}");
}

#[test]
fn the_order_of_choices_and_earlier_questions_make_no_difference() {
    let (training, choices) = (Training::default(), ["checkpoint", "lora=8", "mixed-precision"]);
    let advisor = advisor(&training.run());
    for earlier in [&["gpus=4", "zero=1"][..], &["lora=8", "gpus=4"], &[]] {
        advisor.project(&asking(earlier)).unwrap();
    }
    let reversed: Vec<_> = choices.into_iter().rev().collect();
    assert_eq!(
        advisor.project(&asking(&reversed)).unwrap().peak_allocated,
        peak(&training, &choices)
    );
}

#[test]
fn it_fits_only_where_the_whole_range_does() {
    let (advisor, question) = (advisor(&Training::default().run()), asking(&["mixed-precision"]));
    let [low, high] = advisor.project(&question).unwrap().peak_allocated_range;
    let fit = |capacity| {
        advisor.project(&Question { capacity: Some(capacity), ..question.clone() }).unwrap().fit
    };
    assert!(matches!(fit(low - 1), Fit::No(_)));
    assert!((low..high).step_by(1 << 20).all(|capacity| fit(capacity) != Fit::Yes));
    assert!((low..2 * high).step_by(1 << 20).any(|capacity| fit(capacity) == Fit::TooClose));
    assert_eq!(fit(2 * high), Fit::Yes);
}

#[test]
fn the_largest_batch_fits_by_the_same_rule() {
    let advisor = advisor(&Training::default().run());
    let question = Question { capacity: Some(2 << 30), ..asking(&["checkpoint"]) };
    let largest = advisor.advise(&question).unwrap().largest_batch_size.unwrap();
    let fit = |batch| {
        advisor.project(&Question { batch_size: Some(batch), ..question.clone() }).unwrap().fit
    };
    assert_eq!(fit(largest), Fit::Yes);
    assert_ne!(fit(largest + 1), Fit::Yes);
}

#[test]
fn a_plan_takes_the_mildest_changes_that_the_program_can() {
    let plan = |training: Training, percent: u64| {
        let capacity = peak(&training, &[]) * percent / 100;
        let plan = advisor(&training.run()).plan(None, Some(capacity)).unwrap();
        (
            plan.target,
            plan.changes.iter().map(|it| it.choice.to_string()).collect::<Vec<_>>().join(" "),
        )
    };
    let large = Training { batch: 24, ..Training::default() };
    assert_eq!(plan(large.clone(), 99), (Target::ThisGpu, "checkpoint".into()));
    assert_eq!(plan(large.clone(), 50), (Target::ThisGpu, "accumulate".into()));
    let yolo = Training { caller: Some("../ultralytics/engine/trainer.py"), ..large.clone() };
    assert_eq!(plan(yolo, 50), (Target::ThisGpu, "batch-size".into()));
    assert!(matches!(plan(large, 2).0, Target::LargerGpu(_)));
}

#[test]
fn a_stored_workload_gives_the_same_answers_and_one_without_calls_a_wider_range() {
    let (run, question) =
        (Training::default().run(), asking(&["checkpoint", "mixed-precision", "seq-len=600"]));
    let whole = advisor(&run).project(&question).unwrap();
    let answers = whyoom_projection::pack(&run).into_iter().map(|fact| {
        let mut trace = run.trace().clone();
        trace.facts.retain(|fact| !matches!(fact, Fact::Dataflow(_)));
        trace.facts.push(fact);
        advisor(&Rc::new(Run::new(trace, &mut |_| {}).unwrap())).project(&question).unwrap()
    });
    let [with_calls, without]: [Projection; 2] = answers.collect::<Vec<_>>().try_into().unwrap();
    assert_eq!(with_calls, whole);
    let ([low, high], [wide_low, wide_high]) =
        (whole.peak_allocated_range, without.peak_allocated_range);
    assert!(wide_low < low && high < wide_high, "{low} to {high} in {wide_low} to {wide_high}");
}

#[test]
fn released_links_name_remedies_by_their_labels() {
    for (label, id) in [
        ("activation checkpointing", "checkpoint"),
        ("fix graph-retained", "fix=graph-retained"),
        ("0.5× the image side or sequence length", "input-scale=0.5"),
        ("allocator setting `expandable_segments:True`", "allocator=expandable_segments:True"),
        ("FSDP over 8 GPUs", "gpus=8"),
        ("lora=16", "lora=16"),
    ] {
        assert_eq!(Choice::from_link(label).unwrap().to_string(), id);
    }
    for nonsense in ["", "lora", "lora=0", "scoped=1", "fix spike", "warp drive"] {
        assert_eq!(Choice::from_link(nonsense), None);
    }
}

#[test]
fn of_two_values_of_one_remedy_the_last_counts() {
    let training = Training::default();
    assert_eq!(peak(&training, &["gpus=8", "gpus=4"]), peak(&training, &["gpus=4"]));
    assert_eq!(
        peak(&training, &["optimizer=sgd", "optimizer=adam"]),
        peak(&training, &["optimizer=adam"])
    );
}

#[test]
fn fused_attention_keeps_its_inputs_when_they_are_as_large_as_the_matrices() {
    let peaks = [319, 320, 321]
        .map(|tokens| peak(&Training { tokens, ..Training::default() }, &["fused-attention"]));
    assert!(peaks[1].abs_diff((peaks[0] + peaks[2]) / 2) < peaks[1] / 100, "{peaks:?}");
}
