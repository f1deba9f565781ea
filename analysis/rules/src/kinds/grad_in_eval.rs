//! Forward passes build graphs that no backward call uses.

use whyoom_model::digest::Growth;

use crate::{
    case::Case,
    cause::Cause,
    finding::{Finding, Severity, locations},
};

/// Without a graph, a layer still needs its input, its output, and often a skip connection.
const BLOCKS_WITHOUT_GRAPH: u64 = 3;

pub fn find(case: Case) -> Vec<Finding> {
    let (device, Some(unused)) = (case.device, &case.device.unused_graph) else {
        return Vec::new();
    };
    let wasted = unused.group.bytes.saturating_sub(BLOCKS_WITHOUT_GRAPH * unused.largest_block);
    let is_kept = device.growths.iter().any(Growth::has_unused_graph);
    // The peak cannot fall below training's, unless the training steps build these graphs too. And
    // graphs that are not kept save nothing if they are largest away from the peak.
    let saves = if is_kept {
        wasted.min(device.peak_allocated)
    } else if unused.allocated < device.peak_allocated {
        0
    } else if unused.training_peak == device.peak_allocated {
        wasted
    } else {
        wasted.min(device.peak_allocated.saturating_sub(unused.training_peak))
    };
    let is_worth_reporting = is_kept || Severity::of_saving(case, wasted).is_some();
    let Some(severity) =
        Severity::of_saving(case, saves).or(is_worth_reporting.then_some(Severity::Advice))
    else {
        return Vec::new();
    };
    let (place, holder) = (&unused.group.place, unused.group.holder.as_ref());
    let writes = holder.and_then(|holder| holder.writes.first());
    vec![Finding {
        holder,
        locations: locations(
            unused.own_line.iter().chain(place.outside_model()).chain(writes).chain(&place.frames),
        ),
        saves: Some(saves),
        ..Finding::new(case, Cause::GradInEval(unused), severity, unused.group.bytes)
    }]
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use super::find;
    use crate::testing::*;

    #[test]
    fn validation_with_gradients_on_saves_down_to_the_training_peak() {
        check(
            find,
            validating(true),
            expect![[r#"
            Measured Problem GradInEval: 100 MiB, saves 60.0 MiB, holder -, lines [21]
        "#]],
        );
    }

    #[test]
    fn validation_under_no_grad_is_right() {
        check(find, validating(false), expect![""]);
    }
}
