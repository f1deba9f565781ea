//! What the rules' tests share.

use expect_test::Expect;
use whyoom_model::{builder::Program, run::Run};
use whyoom_trace::Bytes;

use crate::{case::Case, finding::Finding};

pub const MIB: u64 = 1 << 20;

/// A line for each finding.
pub fn snapshot(found: &[Finding]) -> String {
    let line = |one: &Finding| {
        let holder = one.holder.and_then(|holder| holder.path.variable()).unwrap_or("-");
        let lines: Vec<u32> = one.locations.iter().map(|at| at.line).collect();
        let saves = one.saves.map_or(String::new(), |saves| format!(", saves {}", Bytes(saves)));
        let full =
            one.forecast.map_or(String::new(), |full| format!(", full at step {}", full.step));
        format!(
            "{:?} {:?} {:?}: {}{saves}, holder {holder}, lines {lines:?}{full}\n",
            one.evidence,
            one.severity,
            one.kind(),
            Bytes(one.bytes)
        )
    };
    found.iter().map(line).collect()
}

/// Runs one rule alone, on the program's first device.
pub fn check(rule: for<'a> fn(Case<'a>) -> Vec<Finding<'a>>, program: Program, expected: Expect) {
    let Run { digest, .. } = program.finish();
    expected.assert_eq(&snapshot(&rule(Case::new(&digest, &digest.devices[0], None))));
}

/// Ten steps with 10 MiB of weights and 30 of activations.
pub fn healthy() -> Program {
    Program::training(10 * MIB).steps(10, |program, _| program.train(30 * MIB))
}

/// Each step leaves `bytes` in the variable `kept`, on line 14.
pub fn keeping(bytes: u64, through_graph: bool) -> Program {
    Program::training(10 * MIB).steps(10, |program, _| {
        program.train(30 * MIB);
        let result = program.line(14).alloc("aten::mul", bytes);
        program.hold("kept", 14, result, through_graph);
    })
}

/// Line 11 assigns `bytes` to `output`, which keeps them until after the next step's peak.
pub fn lingering(activations: u64, bytes: u64, is_read_again: bool) -> Program {
    let mut last = Vec::new();
    Program::training(10 * MIB).steps(10, |program, _| {
        let saved = program.call(11, true).alloc("aten::linear", activations);
        let output = program.alloc("aten::add", bytes);
        program.search();
        program.backward(12, &[saved], false);
        program.read(&[output]);
        program.read(if is_read_again { &last } else { &[] });
        program.free(&std::mem::replace(&mut last, vec![output]));
        program.hold("output", 11, output, false);
        program.optimize(13);
    })
}

/// After training, a loop on line 21 runs the model with gradients on or off, and no backward call.
pub fn validating(grad_enabled: bool) -> Program {
    healthy().steps(4, |program, _| {
        program.call(21, grad_enabled);
        let mut alive = Vec::new();
        for _ in 0..20 {
            program.read(&alive[alive.len().saturating_sub(1)..]);
            alive.push(program.alloc("aten::linear", 5 * MIB));
            if !grad_enabled {
                program.free(&alive.drain(..alive.len() - 1).collect::<Vec<_>>());
            }
        }
        program.free(&alive);
    })
}
