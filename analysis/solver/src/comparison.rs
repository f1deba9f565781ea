//! Judges a change of flags, or of a batch size, by the work that the program then does.
//!
//! A flag is no solution if it makes the program do less: the weights, the samples of each
//! optimizer step and the reach of the graph must stay.

use crate::{
    change::{Change, Effect},
    mixing::mixes_samples,
    seen::{Progress, Seen},
    survey::{LossWeight, Update, Work},
};

/// Two counts of work that differ by less than this share are the same. A fused kernel's is only
/// estimated.
const SAME_WORK: f64 = 0.05;
/// The same for a weight or a rate, which differ only by rounding. bfloat16 has eight bits.
const SAME_NUMBER: f64 = 1.0 / 256.0;

pub const FEWER_SAMPLES: &str = "Each step of the optimizer sees fewer samples.";
const OTHER_RATE: &str = "The program then chooses another learning rate.";
const OTHER_WEIGHTS: &str = "The smaller batches add up to another gradient, since the loss weights their samples or tokens differently.";
const MIXES_SAMPLES: &str =
    "The loss relates a batch's samples to each other, and each now meets fewer others.";
const COMPILED: &str = "The gradients are the same if the loss is a plain mean over the samples, which torch.compile hides.";
const OTHER_PRECISION: &str = "The weights then have another precision.";

fn is_near(one: f64, other: f64, share: f64) -> bool {
    (one - other).abs() <= share * one.abs().max(other.abs())
}

/// The change's effect on results, or `None` if it made the program do less.
pub fn effect(change: &Change, before: &Seen, after: &Seen) -> Option<Effect> {
    let measured = match change.remedy {
        "accumulate" | "batch-size" if before.traits.trains => of_training_batch(before, after)?,
        "batch-size" | "evaluation-batch" => {
            has_same_rows(before, after).then_some(Effect::Same)?
        }
        _ if change.settings().is_empty() => Effect::Same,
        // A table of positions may shrink with the input.
        "input-scale" => {
            is_near(weights(before).0, weights(after).0, SAME_WORK).then_some(Effect::Same)?
        }
        _ if change.effect.is_lossy() => Effect::Same,
        _ => of_switch(before, after)?,
    };
    Some(measured.max(change.effect))
}

/// The elements and the bytes of all models' weights.
fn weights(seen: &Seen) -> (f64, f64) {
    let models = seen.survey.models.iter();
    models.fold((0.0, 0.0), |sum, it| (sum.0 + it.elements as f64, sum.1 + it.bytes as f64))
}

fn are_whole(before: &Seen, after: &Seen) -> bool {
    before.progress == Progress::Whole && after.progress == Progress::Whole
}

fn has_same_samples(one: &Work, other: &Work) -> bool {
    one.rows > 0 && (one.rows == other.rows || one.elements == other.elements)
}

/// For work without gradients.
fn has_same_rows(before: &Seen, after: &Seen) -> bool {
    let (one, other) = (&before.survey, &after.survey);
    let loaders = |seen: &Seen| match &seen.progress {
        Progress::Shortened(rows) => rows.clone(),
        _ => Vec::new(),
    };
    // Smaller batches make a longer loop, which the rehearsal may cut where it did not before.
    let (earlier, later) = (loaders(before), loaders(after));
    let has_same_loaders =
        !later.is_empty() && earlier.iter().all(|it| it.is_some() && later.contains(it));
    let has_same_prompts = one.prompts > 0 && one.prompts == other.prompts;
    weights(before) == weights(after)
        && (has_same_samples(&one.work, &other.work) || has_same_prompts || has_same_loaders)
}

fn of_switch(before: &Seen, after: &Seen) -> Option<Effect> {
    let (one, other) = (&before.survey, &after.survey);
    let works = match (one.updates.first(), other.updates.first()) {
        (Some(first), Some(second)) => {
            (first.trained == second.trained && first.backwards == second.backwards)
                .then_some(())?;
            [first.work, second.work]
        }
        (None, None) => [one.work, other.work],
        _ => return None,
    };
    let does_as_much = works[1].multiplications >= (1.0 - SAME_WORK) * works[0].multiplications;
    let has_all_updates = !are_whole(before, after) || one.update_count == other.update_count;
    (does_as_much && has_all_updates && weights(before).0 == weights(after).0).then_some(())?;
    Some(if weights(before) == weights(after) {
        Effect::Same
    } else {
        Effect::Changed(OTHER_PRECISION)
    })
}

fn of_training_batch(before: &Seen, after: &Seen) -> Option<Effect> {
    let (one, other) = (&before.survey, &after.survey);
    let (first, second) = (one.updates.first()?, other.updates.first()?);
    // A graph that is cut loses half of its nodes or more. With one sample, it may lack a few copies.
    (first.trained == second.trained && second.nodes >= first.nodes / 4 * 3).then_some(())?;
    if !has_same_samples(&first.work, &second.work) {
        return Some(Effect::Changed(FEWER_SAMPLES));
    }
    let are_whole = are_whole(before, after);
    if are_whole && one.update_count != other.update_count {
        return None;
    }
    // A shortened loop goes on with other batches after its second step.
    let mut pairs =
        one.updates.iter().zip(&other.updates).take(if are_whole { usize::MAX } else { 2 });
    let same_rates = |(a, b): (&Update, &Update)| {
        a.rates.len() == b.rates.len()
            && a.rates.iter().zip(&b.rates).all(|(a, b)| is_near(*a, *b, SAME_NUMBER))
    };
    // A loss's scale depends on the values of the gradients after the first step.
    let is_unknown = |it: &Update| it.weights.contains(&LossWeight::FromValues);
    let factor = second.backwards / first.backwards.max(1);
    let is_compiled = one.graph.iter().any(|it| it.result.0.starts_with("CompiledFunction"));
    Some(match () {
        () if factor > 1 && mixes_samples(&one.graph, &other.graph, factor) => {
            Effect::Changed(MIXES_SAMPLES)
        }
        () if !pairs.clone().all(same_rates) => Effect::Changed(OTHER_RATE),
        () if is_unknown(first) || is_unknown(second) => Effect::Changed(OTHER_WEIGHTS),
        () if pairs.all(|(a, b)| is_unknown(a) || has_same_weights(a, b)) => {
            if is_compiled {
                Effect::Equivalent(COMPILED)
            } else {
                Effect::Same
            }
        }
        () => Effect::Changed(OTHER_WEIGHTS),
    })
}

/// Each element of the loss must count as much as before. Where it is not known whether a term is a
/// sum or a mean, either will do: sums keep their weights, and the weights of means keep their total.
fn has_same_weights(before: &Update, after: &Update) -> bool {
    let split = |update: &Update| {
        let (mut known, mut unknown) = (Vec::new(), Vec::new());
        for weight in &update.weights {
            match *weight {
                LossWeight::OfElement(it) => known.push(it),
                LossWeight::OfUnknownReduction(it) => unknown.push(it),
                LossWeight::FromValues => known.push(f64::NAN),
            }
        }
        (known, unknown)
    };
    let covers = |all: &[f64], some: &[f64]| {
        some.iter().all(|&a| all.iter().any(|&b| is_near(a, b, SAME_NUMBER)))
    };
    let are_same = |a: &[f64], b: &[f64]| covers(a, b) && covers(b, a);
    let ((known, unknown), (known_after, unknown_after)) = (split(before), split(after));
    let has_same_total = is_near(unknown.iter().sum(), unknown_after.iter().sum(), SAME_NUMBER);
    !before.weights.is_empty()
        && are_same(&known, &known_after)
        && (has_same_total || are_same(&unknown, &unknown_after))
}
