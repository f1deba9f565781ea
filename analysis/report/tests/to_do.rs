//! The command at the top of the page, which a reader pastes into a shell.

use std::rc::Rc;

use whyoom_model::builder::Program;
use whyoom_report::{Report, find_plan, views::to_do};
use whyoom_trace::{Attempt, AttemptOutcome, Environment, Fact, Membership, Origin};

const MIB: u64 = 1 << 20;

fn recorded(script: &str, is_shared: bool) -> Program {
    let mut environment = Environment { script: script.into(), ..Environment::of(Origin::Hooks) };
    environment.platform = "Linux x86_64".into();
    (environment.torch, environment.cuda) = ("2.8.0".into(), "12.8".into());
    environment.private.extend((!is_shared).then(|| "someone".into()));
    let mut program = Program::from(environment).on_gpu_of(14_913 * MIB);
    program.build_model(1, 100 * MIB);
    program
}

fn ran_out(mut program: Program) -> Program {
    program.call(11, true).alloc("aten::linear", 14_000 * MIB);
    program.run_out(14_000 * MIB);
    program
}

fn command(program: Program, file: &str) -> Option<String> {
    let run = Rc::new(program.finish());
    let mut report = Report::new(&run.digest, None);
    report.add_plan(&run.digest, find_plan(&run, None));
    Some(to_do::find(&run, &report, Some(file))?.command?.text)
}

#[test]
fn it_names_the_trace_only_if_that_has_the_whole_command() {
    let of =
        |is_shared| command(ran_out(recorded("work/train.py", is_shared)), "run.whyoom").unwrap();
    assert_eq!(of(false), "whyoom solve run.whyoom");
    assert_eq!(of(true), "whyoom solve --gpu T4 train.py");
    let mut rank = recorded("train.py", false);
    rank.fact(Fact::Membership(Membership { world_size: Some(8), ..Membership::default() }));
    assert_eq!(command(ran_out(rank), "run.whyoom").unwrap(), "whyoom solve --gpu T4 YOUR-COMMAND");
    let module = command(ran_out(recorded("tool/__main__.py", true)), "run.whyoom");
    assert_eq!(module.unwrap(), "whyoom solve --gpu T4 YOUR-COMMAND");
    assert_eq!(command(ran_out(recorded("ipykernel_launcher.py", false)), "run.whyoom"), None);
}

#[test]
fn a_strangers_names_never_reach_the_shell() {
    for name in ["a;rm x", "$(id)", "a b", "--yes", "a`b`", "a\nb"] {
        let found = command(ran_out(recorded(&format!("work/{name}"), false)), name);
        assert_eq!(found.unwrap(), "whyoom solve --gpu T4 YOUR-SCRIPT", "{name}");
    }
}

#[test]
fn a_solved_run_gives_its_remedies_if_they_are_plain_and_are_all_that_changed() {
    let solved = |remedy: &str, flags: &[&str]| {
        let mut program = recorded("train.py", true).steps(6, |program, _| program.train(MIB));
        program.fact(Fact::Attempt(Attempt {
            remedies: vec![remedy.into()],
            flags: flags.iter().map(|&flag| flag.into()).collect(),
            outcome: AttemptOutcome::Fits,
            is_this_run: true,
            ..Attempt::default()
        }));
        command(program, "run.whyoom")
    };
    assert_eq!(solved("offload", &[]).unwrap(), "whyoom run --with offload train.py");
    assert_eq!(solved("offload", &["--batch 2"]), None);
    assert_eq!(solved("checkpoint=a;rm x", &[]), None);
    assert!(solved("allocator=expandable_segments:True", &[]).is_some());
    assert_eq!(solved("fix", &[]), None);
}
