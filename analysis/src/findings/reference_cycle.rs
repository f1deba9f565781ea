//! Memory is freed only when the garbage collector runs.

use super::{Case, Finding, Kind, growth};
use crate::words::{code, count};

pub fn find(case: &Case, _: &[Finding]) -> Vec<Finding> {
    let describe = |growth| {
        let mut found = growth::finding(
            case,
            growth,
            Kind::ReferenceCycle,
            "A reference cycle keeps dead tensors alive",
        );
        let cycle = found.holder.as_ref().map_or("a reference cycle".into(), |path| {
            format!("a reference cycle, {},", code(path))
        });
        found.summary = format!(
            "The program has dropped these tensors, but {cycle} keeps them until Python's garbage collector \
             happens to run: {}. The collector counts objects and not bytes, so it comes too late.",
            growth::rate(growth)
        );
        found.fix = "Break the cycle: move a nested function that calls itself to module level, use `weakref` for a \
                     link back to a parent, or keep an exception's message and not the exception. \
                     `gc.collect()` after each step also works, slowly."
            .into();
        found.evidence.push(format!(
            "{} freed tensors.",
            count(case.digest.collection_count, "garbage collection")
        ));
        found
    };
    growth::leaks(case, Kind::ReferenceCycle).map(describe).collect()
}
