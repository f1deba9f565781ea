//! A phase with no backward pass works on all its frames, masks or rows at once.

use whyoom_model::digest::AllAtOnce;
use whyoom_semantics::Framework;

use crate::{
    case::Case,
    cause::Cause,
    finding::{Finding, locations},
};

/// Fewer rows than this may be guidance's pair, or an image's channels.
const FEWEST_ROWS: u64 = 4;
/// The saving is reckoned for this many pieces. More would save little more, and be slower.
const PIECES: u64 = 8;

pub fn find(case: Case) -> Vec<Finding> {
    let all = case.device.waste.all_at_once.iter().filter(|found| can_take_pieces(case, found));
    let found = all.filter_map(|found| {
        let bytes = found.group.bytes;
        let saves = bytes - bytes / found.rows.min(PIECES);
        Some(Finding {
            locations: locations(&found.group.place.frames),
            ..Finding::by_design(case, Cause::AllAtOnce(found), bytes, saves)?
        })
    });
    found.collect()
}

/// Where the rows are the program's batch, its own setting is the remedy, and the finding is
/// does-not-fit. An autoencoder has a switch that leaves the batch as it is.
fn can_take_pieces(Case { digest, device, .. }: Case, found: &AllAtOnce) -> bool {
    if found.is_autoencoder {
        return found.rows > 1;
    }
    let is_batch = found.is_batch
        || (digest.training_steps > 0 && Some(found.rows) == digest.axes.batch_size)
        || found.group.place.frameworks.contains(Framework::Diffusers);
    // Tokens depend on each other, and so do the first dimension's entries in a time-major layout.
    let are_tokens = device.cache.is_some() || digest.axes.batch_axis == Some(1);
    found.rows >= FEWEST_ROWS && !is_batch && !are_tokens
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use whyoom_model::builder::Program;
    use whyoom_trace::Fact;

    use super::find;
    use crate::testing::*;

    fn decoding(frames: u64, grad_enabled: bool) -> Program {
        Program::training(10 * MIB).steps(6, |program, _| {
            let first =
                program.call(11, grad_enabled).alloc_dims("aten::conv2d", &[frames, 16, 256, 256]);
            let second = program.alloc_dims("aten::silu", &[frames, 16, 256, 256]);
            program.free(&[first, second]);
        })
    }

    #[test]
    fn frames_that_need_no_graph_can_go_a_few_at_a_time() {
        check(
            find,
            decoding(24, false),
            expect![[r#"
            Measured Advice AllAtOnce: 192 MiB, saves 168 MiB, holder -, lines [11]
        "#]],
        );
    }

    #[test]
    fn one_frame_a_graph_or_the_programs_own_batch_cannot() {
        check(find, decoding(1, false), expect![""]);
        check(find, decoding(24, true), expect![""]);
        let mut with_loader = decoding(24, false);
        with_loader.fact(Fact::BatchSize(24));
        check(find, with_loader, expect![""]);
    }
}
