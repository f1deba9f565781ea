//! The search, against made-up programs whose memory follows from the changes by simple rules.

use whyoom_solver::*;
use whyoom_trace::AttemptOutcome as Outcome;

const GIB: u64 = 1 << 30;
const ROOM: u64 = 8 * GIB;

fn option(name: &str, value: Value) -> ProgramOption {
    let form = if matches!(value, Value::Bool(_)) { Form::Switch } else { Form::Separate };
    ProgramOption { spellings: vec![name.into()], form, value: Some(value), help: String::new() }
}

/// A proposal's changes, as a user would write them.
fn words(proposal: &Proposal) -> String {
    let remedies = proposal.remedies().map(ToString::to_string);
    let edits = proposal.has_edits().then(|| "edits".into());
    edits.into_iter().chain(remedies).chain(proposal.command(&[], 0)).collect::<Vec<_>>().join(" ")
}

fn number(proposal: &Proposal, flag: &str) -> Option<u64> {
    let mut settings = proposal.changes.iter().flat_map(Change::settings);
    settings.find(|it| it.spellings[0] == flag)?.value.parse().ok()
}

fn has(proposal: &Proposal, word: &str) -> bool {
    words(proposal).split([' ', '=']).any(|it| it == word)
}

fn seen(peak: Peak, program: Program, survey: Survey) -> Seen {
    let allocated = peak.total();
    Seen {
        allocated,
        peak,
        room: ROOM,
        overflowed: allocated > ROOM,
        program,
        survey,
        ..Seen::default()
    }
}

/// It trains 1 GiB of weights on batches of 16, with 1 GiB of activations for each sample. It divides
/// its mean loss by `--accum`.
fn training(proposal: &Proposal) -> Seen {
    let (batch, accum) =
        (number(proposal, "--batch").unwrap_or(16), number(proposal, "--accum").unwrap_or(1));
    let checkpoints = has(proposal, "checkpoint") || has(proposal, "--grad_ckpt");
    let activations = batch * GIB / if checkpoints { 8 } else { 1 };
    let update = Update {
        work: Work { rows: batch * accum, multiplications: 1e9, ..Work::default() },
        backwards: accum,
        nodes: 100,
        trained: GIB / 4,
        rates: vec![0.1],
        weights: vec![LossWeight::OfElement(1.0 / (batch * accum) as f64); accum as usize],
        ..Update::default()
    };
    let survey = Survey {
        options: vec![
            option("--layers", Value::Number(16)),
            option("--batch", Value::Number(batch)),
            option("--accum", Value::Number(accum)),
        ],
        updates: vec![update],
        input_sizes: vec![batch, 77],
        ..Survey::default()
    };
    let peak = Peak { weights: GIB, gradients: GIB, activations, ..Peak::default() };
    seen(peak, Program { trains: true, checkpoints, ..Program::default() }, survey)
}

/// It calls one model of 12 GiB, without gradients.
fn inference(proposal: &Proposal) -> Seen {
    let stream = proposal.remedies().find(|it| it.id() == "stream");
    let kept = |size: &str| size.parse().map_or(0, |it: whyoom_trace::Bytes| it.0);
    let weights = stream.map_or(12 * GIB, |it| GIB + kept(it.value()));
    let survey =
        Survey { models: vec![Model { elements: 3 * GIB, bytes: 12 * GIB }], ..Survey::default() };
    seen(Peak { weights, ..Peak::default() }, Program::default(), survey)
}

fn goal(is_lossy: bool) -> Goal {
    Goal { capacity: ROOM, margin: 5, is_lossy }
}

fn finish(mut solver: Solver, program: impl Fn(&Proposal) -> Option<Seen>) -> Solver {
    while let Some(proposal) = solver.propose() {
        let room = proposal.gpu.map_or(ROOM, |it| it.capacity - it.context);
        let on_card = |it: Seen| Seen {
            room,
            overflowed: it.overflowed && (room == ROOM || it.allocated > room),
            ..it
        };
        let seen = program(&proposal).map(on_card);
        solver.read(proposal, seen);
        assert!(solver.attempts.len() <= MOST_REHEARSALS);
    }
    solver
}

/// Solves `training`, after `alter` has changed what each rehearsal shows.
fn solve(is_lossy: bool, alter: impl Fn(&Proposal, &mut Seen)) -> Solver {
    finish(Solver::new(goal(is_lossy), &[]), |proposal| {
        let mut seen = training(proposal);
        alter(proposal, &mut seen);
        Some(seen)
    })
}

fn answer(solver: &Solver) -> String {
    solver.answer().map_or("none".into(), |it| words(&solver.attempts[it].proposal))
}

fn outcomes(solver: &Solver) -> Vec<Outcome> {
    solver.attempts.iter().map(|it| it.outcome).collect()
}

#[test]
fn the_programs_own_flags_are_preferred() {
    let solver = solve(false, |_, _| {});
    assert_eq!((&*answer(&solver), solver.attempts.len()), ("--batch 4 --accum 4", 2));
    let with_switch =
        solve(false, |_, it| it.survey.options = vec![option("--grad_ckpt", Value::Bool(false))]);
    assert_eq!(answer(&with_switch), "--grad_ckpt");
}

#[test]
fn flags_that_do_less_or_change_the_gradient_are_no_answer() {
    type Cheat = fn(&mut Survey);
    let cheats: [(Cheat, Outcome); 9] = [
        (|it| it.updates[0].trained /= 2, Outcome::DoesLess),
        (|it| it.updates[0].nodes /= 2, Outcome::DoesLess),
        (|it| it.updates[0].drops_gradients = true, Outcome::ChangesResults),
        (|it| it.updates[0].written += it.updates[0].trained, Outcome::ChangesResults),
        (|it| it.update_count += 1, Outcome::DoesLess),
        (
            |it| (it.updates[0].work.rows, it.updates[0].work.elements) = (4, 4),
            Outcome::ChangesResults,
        ),
        (|it| it.updates[0].rates[0] /= 4.0, Outcome::ChangesResults),
        (|it| it.updates[0].weights[0] = LossWeight::OfElement(0.25), Outcome::ChangesResults),
        (|it| it.updates[0].weights[0] = LossWeight::FromValues, Outcome::ChangesResults),
    ];
    for (cheat, outcome) in cheats {
        let solver = solve(true, |proposal, it| {
            if has(proposal, "--batch") {
                cheat(&mut it.survey);
            }
        });
        assert_eq!((outcomes(&solver)[1], &*answer(&solver)), (outcome, "checkpoint"));
    }
}

#[test]
fn a_loss_that_relates_samples_shows_in_the_two_graphs() {
    let node = |name: &str, result: &[u64], input: &[u64]| Node {
        result: (name.into(), result.into()),
        inputs: vec![("Linear".into(), input.into())],
        ..Node::default()
    };
    let with = |make: &dyn Fn(u64) -> Node| {
        answer(&solve(false, |_, it| it.survey.graph = vec![make(it.survey.input_sizes[0])]))
    };
    assert_eq!(with(&|batch| node("Mm", &[batch, 256], &[batch, 16])), "--batch 4 --accum 4");
    assert_eq!(
        with(&|batch| Node { sums_loss: true, ..node("Mean", &[], &[batch, 9]) }),
        "--batch 4 --accum 4"
    );
    assert_eq!(with(&|batch| node("Mean", &[9], &[batch, 9])), "checkpoint");
    assert_eq!(with(&|batch| node("Diagonal", &[batch], &[batch, batch])), "checkpoint");
    assert_eq!(
        with(&|batch| Node { axis: Some(0), ..node("Sort", &[batch], &[batch]) }),
        "checkpoint"
    );
}

#[test]
fn exact_remedies_come_before_other_random_numbers_and_batch_norm() {
    assert_eq!(answer(&solve(false, |_, it| it.survey.draws = true)), "checkpoint");
    assert_eq!(answer(&solve(true, |_, it| it.survey.normalizes_batch = true)), "checkpoint");
}

#[test]
fn what_changes_results_is_only_offered_unless_it_is_allowed() {
    let only_batches_help = |proposal: &Proposal, it: &mut Seen| {
        it.survey.normalizes_batch = true;
        it.peak.activations = number(proposal, "--batch").unwrap_or(16) * GIB;
        (it.allocated, it.overflowed) = (it.peak.total(), it.peak.total() > ROOM);
    };
    let strict = solve(false, only_batches_help);
    assert_eq!((&*answer(&strict), strict.lossy_changes()[0].remedy), ("none", "accumulate"));
    let last = strict.attempts.last().unwrap();
    assert!(last.outcome == Outcome::Fits && last.proposal.gpu.unwrap().capacity > 18 * GIB);
    let lossy = solve(true, only_batches_help);
    assert!(lossy.attempts[lossy.answer().unwrap()].proposal.effect().is_lossy());
}

#[test]
fn a_remedy_that_fails_or_overfills_the_host_is_passed_over() {
    let without_flags = |proposal: &Proposal| {
        let mut seen = training(proposal);
        seen.survey.options.clear();
        seen.host_limit = Some(10 * GIB);
        seen.host = if has(proposal, "save-on-host") { 16 * GIB } else { GIB };
        (!has(proposal, "checkpoint")).then_some(seen)
    };
    let solver = finish(Solver::new(goal(false), &[]), without_flags);
    assert_eq!(outcomes(&solver)[1..3], [Outcome::Failed, Outcome::HostTooSmall]);
    assert_eq!(answer(&solver), "none");
}

#[test]
fn streamed_weights_stay_in_the_room_that_is_left() {
    let solver = finish(Solver::new(goal(false), &[]), |it| Some(inference(it)));
    assert_eq!((&*answer(&solver), solver.attempts.len()), ("stream=5068MiB", 3));
}

#[test]
fn gaps_get_the_allocators_setting_and_a_workspace_a_card_with_a_limit() {
    let gaps = solve(false, |proposal, it| {
        it.peak.activations = 4 * GIB;
        (it.allocated, it.overflowed) = (it.peak.total(), !has(proposal, "allocator"));
    });
    assert_eq!(answer(&gaps), "allocator=expandable_segments:True");
    let workspace = solve(false, |proposal, it| {
        it.peak.activations = 4 * GIB;
        (it.survey.convolves, it.overflowed) = (true, !proposal.has_limit);
    });
    assert_eq!(
        (outcomes(&workspace), &*answer(&workspace)),
        (vec![Outcome::NeedsLimit, Outcome::Fits], "")
    );
}

#[test]
fn a_leak_is_mended_first_and_no_remedy_hides_it() {
    let leaking = |proposal: &Proposal| {
        let progress = if proposal.has_edits() { Progress::Whole } else { Progress::Leaking };
        Some(Seen { progress, ..training(proposal) })
    };
    assert_eq!(outcomes(&finish(Solver::new(goal(true), &[]), leaking)), [Outcome::Leaks]);
    let mut solver = Solver::new(goal(false), &[]);
    solver.has_safe_edits = true;
    assert_eq!(answer(&finish(solver, leaking)), "edits --batch 4 --accum 4");
}

#[test]
fn a_switch_that_lowers_the_precision_gives_way_to_the_remedy_itself() {
    let solver = solve(false, |proposal, it| {
        it.survey.options = vec![option("--grad_ckpt", Value::Bool(false))];
        it.survey.product_types = vec![has(proposal, "--grad_ckpt").to_string()];
    });
    assert_eq!((outcomes(&solver)[1], &*answer(&solver)), (Outcome::ChangesResults, "checkpoint"));
}

#[test]
fn only_the_programs_own_error_is_excused_after_a_short_loop() {
    let fail = |it: &mut Seen, error: &str| {
        (it.progress, it.survey.error) = (Progress::FailedAfterShortLoop, error.into())
    };
    let other_error = solve(false, |proposal, it| {
        fail(it, if has(proposal, "--batch") { "TypeError" } else { "AssertionError" })
    });
    assert_eq!(
        (outcomes(&other_error)[1], &*answer(&other_error)),
        (Outcome::Failed, "checkpoint")
    );
    let only_when_cut = solve(false, |proposal, it| {
        if has(proposal, "--batch") && !proposal.runs_whole {
            fail(it, "AssertionError");
        }
    });
    assert_eq!(outcomes(&only_when_cut)[1..], [Outcome::CutShort, Outcome::Fits]);
}

#[test]
fn a_remedy_that_the_user_gave_is_part_of_the_answer() {
    let given = ["checkpoint".parse().unwrap()];
    assert_eq!(
        answer(&finish(Solver::new(goal(false), &given), |it| Some(training(it)))),
        "checkpoint"
    );
}
