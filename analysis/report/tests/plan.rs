//! The wording of a plan.

use std::rc::Rc;

use whyoom_model::builder::Program;
use whyoom_projection::Assumption;
use whyoom_remedies::{Plan, Target};
use whyoom_report::{find_plan, plan};

const MIB: u64 = 1 << 20;

#[test]
fn a_lower_bound_is_given_with_its_own_reason() {
    let program = Program::training(MIB).steps(6, |program, _| program.train(900 * MIB));
    let run = Rc::new(program.finish());
    let found = find_plan(&run, Some(600 * MIB)).unwrap();
    for target in [Target::ThisGpu, Target::NoGpu] {
        let projection = found.projection.clone().filter(|_| target == Target::ThisGpu);
        let found = Plan { target, projection, ..found.clone() };
        let says = |why_lower_bound| {
            let plan = Plan { why_lower_bound, ..found.clone() };
            let text = plan::document(&run.digest, &plan).to_markdown();
            ["Memory ran out", "first million allocations"].map(|words| text.contains(words))
        };
        assert_eq!(says(None), [false, false]);
        assert_eq!(says(Some(Assumption::DiedEarly)), [true, false]);
        assert_eq!(says(Some(Assumption::WorkloadIsCut)), [false, true]);
    }
}
