//! For a trace from `whyoom.now()`: memory that no program means to keep, such as a traceback's.

use whyoom_model::digest::{Kept, KeptAs};

use crate::{
    case::Case,
    cause::Cause,
    finding::{Finding, Severity, locations},
};

/// Fewer tensors with graphs than this are probably just the last step's output and loss.
const FEWEST_GRAPHS: u64 = 3;

pub fn find(case: Case) -> Vec<Finding> {
    let is_stale = |kept: &&Kept| match kept.what {
        KeptAs::Traceback | KeptAs::Output | KeptAs::Garbage => true,
        KeptAs::Graphs => kept.tensors >= FEWEST_GRAPHS,
        _ => false,
    };
    let found = case.device.kept.iter().filter(is_stale).filter_map(|kept| {
        let (bytes, holder) = (kept.group.bytes, kept.group.holder.as_ref());
        Some(Finding {
            holder,
            locations: locations(holder.into_iter().flat_map(|holder| &holder.writes)),
            saves: Some(bytes),
            ..Finding::new(case, Cause::Kept(kept), Severity::of_saving(case, bytes)?, bytes)
        })
    });
    found.collect()
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use whyoom_model::builder::Program;
    use whyoom_trace::Occasion;

    use super::find;
    use crate::testing::*;

    fn with_graphs(count: u64) -> Program {
        let mut program = Program::training(10 * MIB);
        let saved = program.line(5).alloc("aten::linear", 90 * MIB);
        program.hold("predictions", 6, saved, true).tensors = count;
        program.search_on(Occasion::Now);
        program
    }

    #[test]
    fn a_list_of_tensors_with_graphs_is_a_problem() {
        check(
            find,
            with_graphs(30),
            expect![[r#"
            Measured Problem GraphRetained: 90.0 MiB, saves 90.0 MiB, holder predictions, lines [6]
        "#]],
        );
    }

    #[test]
    fn one_graph_may_be_waiting_for_its_backward_call() {
        check(find, with_graphs(1), expect![""]);
    }
}
