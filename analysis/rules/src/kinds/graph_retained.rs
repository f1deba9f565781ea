//! An autograd graph is kept alive across steps.

use whyoom_model::digest::{Growth, Holder};
use whyoom_trace::Link;

use super::growth;
use crate::{
    case::Case,
    cause::Accumulation,
    finding::{Finding, Severity, locations},
};

pub fn find(case: Case) -> Vec<Finding> {
    let graphs =
        growth::leaks(case).filter(|one| one.has_graph && !one.is_garbage && !one.is_hook_cycle());
    graphs.map(|one| finding(case, one)).collect()
}

fn finding<'a>(case: Case<'a>, growth: &'a Growth) -> Finding<'a> {
    let is_grad = |holder: &Holder| {
        holder
            .path
            .parts
            .last()
            .is_some_and(|last| last.link == Link::Attribute && &*last.name == "grad")
    };
    // `backward(create_graph=True)` stores graphs in `.grad`. That call is the cause, unless some
    // other holder was found.
    let storing =
        case.digest.autograd.calls.iter().find(|call| call.create_graph && call.accumulates);
    let Some(call) = storing.filter(|_| growth.holder.as_ref().is_none_or(is_grad)) else {
        let how = if growth.graph_is_used_later {
            Accumulation::GraphsInUse
        } else {
            Accumulation::Graphs
        };
        return growth::finding(case, growth, how, Severity::Problem);
    };
    let found = growth::finding(case, growth, Accumulation::GraphsInGradients, Severity::Problem);
    Finding {
        locations: locations(call.place.innermost().into_iter().chain(&found.locations)),
        ..found
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use super::find;
    use crate::testing::*;

    #[test]
    fn a_variable_that_gains_a_graph_in_each_step_fills_the_device() {
        check(
            find,
            keeping(4 * MIB, true).on_gpu_of(1000 * MIB),
            expect![[r#"
            Measured Problem GraphRetained: 36.0 MiB, saves 36.0 MiB, holder kept, lines [14], full at step 239
        "#]],
        );
    }

    #[test]
    fn detached_tensors_are_no_graph() {
        check(find, keeping(4 * MIB, false), expect![""]);
    }
}
