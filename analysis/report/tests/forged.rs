//! A stranger can write any events and facts under good checksums. None may cause a panic.

mod exercise;

use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use whyoom_trace::{Applied, Attempt, Ending, Fact, Journal, MAGIC, Writer};

const RECORDED: &[u8] = include_bytes!("../../../tests/fixtures/v1/recorded.whyoom");
const THINNED: &[u8] = include_bytes!("../../../tests/fixtures/v1/thinned.whyoom");
const PROJECTED: &[u8] = include_bytes!("../../../tests/fixtures/v2/projected.whyoom");

/// Replaces some of the numbers in a JSON text.
fn forge(json: &str, edits: &[(Index, u64)]) -> String {
    let mut value: serde_json::Value = serde_json::from_str(json).unwrap();
    let (mut pending, mut numbers) = (vec![&mut value], Vec::new());
    while let Some(value) = pending.pop() {
        match value {
            serde_json::Value::Array(items) => pending.extend(items),
            serde_json::Value::Object(fields) => pending.extend(fields.values_mut()),
            _ => numbers.extend(value.is_u64().then_some(value)),
        }
    }
    for (at, number) in edits {
        **at.get_mut(&mut numbers) = (*number).into();
    }
    value.to_string()
}

fn edits(most: usize) -> impl Strategy<Value = Vec<(Index, u64)>> {
    let number =
        prop_oneof![0..4u64, 0..256u64, Just(u32::MAX.into()), Just(1 << 48), Just(u64::MAX)];
    prop::collection::vec((any::<Index>(), number), 1..most)
}

#[test]
fn the_fixtures_answer_everything() {
    assert!(RECORDED.starts_with(MAGIC));
    assert_eq!([RECORDED, THINNED, PROJECTED].map(exercise::everything), [Ok(()), Ok(()), Ok(())]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 100, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_forged_digest_never_panics(edits in edits(40)) {
        let trace = whyoom_trace::open(THINNED.to_vec())?;
        let mut journal = Journal::default();
        for fact in &trace.facts {
            if let Fact::Digest(json) = fact {
                journal.fact(Fact::Digest(forge(json, &edits)));
            }
        }
        let _ = exercise::everything(&journal.finish(Writer::deflate(1), Ending::Finished)?.to_bytes());
    }

    #[test]
    fn a_forged_projection_never_panics(edits in edits(4)) {
        let mut trace = whyoom_trace::open(PROJECTED.to_vec())?;
        let Some(Fact::Projection(bytes)) = trace.facts.iter_mut().find(|fact| matches!(fact, Fact::Projection(_))) else {
            panic!("the fixture has no projection");
        };
        edits.iter().for_each(|(at, number)| *at.get_mut(bytes) = *number as u8);
        let _ = exercise::everything(&trace.to_bytes());
    }

    #[test]
    fn forged_tables_and_facts_never_panic(edits in edits(4)) {
        let mut trace = whyoom_trace::open(RECORDED.to_vec())?;
        let json = serde_json::to_string(&(&trace.tables, &trace.facts))?;
        if let Ok(forged) = serde_json::from_str(&forge(&json, &edits)) {
            (trace.tables, trace.facts) = forged;
            let _ = exercise::everything(&trace.to_bytes());
        }
    }
}

#[test]
fn a_long_run_with_spans_dropped_from_its_middle_answers_every_question() {
    let program = whyoom_model::builder::Program::training(1 << 20).steps(60, |program, step| {
        program.train(3 << 20);
        if step % 10 == 4 {
            program.end_span(step % 20 == 4);
        }
    });
    exercise::everything(&program.finish().trace().to_bytes()).unwrap();
}

#[test]
fn the_text_of_remedies_and_attempts_stays_text() {
    const FORGED: &str = "x` <img src=y> [link](http://z) \x1b[2J";
    let mut trace = whyoom_trace::open(RECORDED.to_vec()).unwrap();
    let applied = Applied { remedy: FORGED.into(), times: 0, declined: vec![FORGED.into()] };
    let (remedies, flags) = (vec![FORGED.into()], vec![FORGED.into()]);
    let attempt = Attempt {
        remedies,
        flags,
        gpu: FORGED.into(),
        peak: Some(u64::MAX),
        is_this_run: true,
        ..Attempt::default()
    };
    trace.facts.extend([Fact::Applied(applied), Fact::Attempt(attempt)]);
    let trace = whyoom_trace::open(trace.to_bytes()).unwrap();
    let run = whyoom_model::run::Run::new(trace, &mut |_| {}).unwrap();
    let post = whyoom_report::render(
        &[("run", &run.digest)],
        None,
        whyoom_report::Format::Markdown,
        None,
        |_| None,
    );
    let with_forgery: Vec<&str> = post.lines().filter(|line| line.contains("img")).collect();
    assert_eq!((with_forgery.len(), post.contains('\x1b')), (3, false));
    let mut outside_code = with_forgery.iter().flat_map(|line| line.split('`').step_by(2));
    assert!(!outside_code.any(|text| text.contains(['<', '[', '/'])));
}
