//! Judges a change of flags, or of a batch size, by the work that the program then does.
//!
//! A flag is no solution if it makes the program do less: the weights, the samples of each
//! optimizer step and the reach of the graph must stay.

use whyoom_trace::AttemptOutcome as Outcome;

use crate::{
    change::{Change, Effect},
    hints::BATCH_COUNT,
    mixing::mixes_samples,
    seen::{Progress, Seen},
    survey::{LossWeight, Update, Work},
};

/// Two counts of work that differ by less than this share are the same. A fused kernel's is only
/// estimated.
const SAME_WORK: f64 = 0.05;
/// The same for a learning rate, which may be a float32.
const SAME_RATE: f64 = 1e-6;
/// And for the weight of a loss. bfloat16 has eight bits.
const SAME_NUMBER: f64 = 1.0 / 256.0;

pub const FEWER_SAMPLES: &str = "Each step of the optimizer sees fewer samples.";
const OTHER_RATE: &str = "The program then chooses another learning rate, or another schedule.";
const OTHER_WEIGHTS: &str = "The smaller batches add up to another gradient, since the loss weights their samples or tokens differently.";
const MIXES_SAMPLES: &str =
    "The loss relates a batch's samples to each other, and each now meets fewer others.";
const COMPILED: &str = "The gradients are the same if the loss is a plain mean over the samples, which torch.compile hides.";
const OTHER_PRECISION: &str = "The program then computes with another precision.";
const OTHER_INPUT: &str = "The model then gets another input.";
const ON_EACH_BATCH: &str =
    "The program clears, clips or averages after each batch, and would now do so more often.";
const SAMPLES_APART: &str = "Each sample's result is the same unless the program uses a statistic of its batch, which was not checked.";

fn is_near(one: f64, other: f64, share: f64) -> bool {
    (one - other).abs() <= share * one.abs().max(other.abs())
}

/// The change's effect on results. An `Err` says why it is no solution.
pub fn effect(change: &Change, before: &Seen, after: &Seen) -> Result<Effect, Outcome> {
    let first_updates = before.survey.updates.first().zip(after.survey.updates.first());
    let measured = match change.remedy {
        "accumulate" | "batch-size" if before.program.trains => of_training_batch(before, after)?,
        "batch-size" | "evaluation-batch" => of_inference_batch(before, after)?,
        _ if change.settings().is_empty() => Effect::Same,
        _ if change.effect.is_lossy() => {
            // A table of positions may shrink with the input.
            let keeps_model = is_near(weights(before).0, weights(after).0, SAME_WORK);
            require(keeps_model || change.remedy != "input-scale")?;
            require(first_updates.is_none_or(|(a, b)| a.backwards == b.backwards))?;
            Effect::Same
        }
        _ => of_switch(before, after)?,
    };
    Ok(measured.max(change.effect))
}

fn require(does_as_much: bool) -> Result<(), Outcome> {
    if does_as_much { Ok(()) } else { Err(Outcome::DoesLess) }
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

fn of_inference_batch(before: &Seen, after: &Seen) -> Result<Effect, Outcome> {
    let (one, other) = (&before.survey, &after.survey);
    require(weights(before) == weights(after))?;
    if has_same_samples(&one.work, &other.work) || (one.prompts > 0 && one.prompts == other.prompts)
    {
        return Ok(Effect::Equivalent(SAMPLES_APART));
    }
    let loaders = |seen: &Seen| match &seen.progress {
        Progress::Shortened(rows) => rows.clone(),
        _ => Vec::new(),
    };
    // Smaller batches make a longer loop, which the rehearsal may cut where it did not before.
    let (earlier, later) = (loaders(before), loaders(after));
    require(!later.is_empty() && earlier.iter().all(|it| later.contains(it)))?;
    let counts_batches = BATCH_COUNT.find(&one.options).iter().any(|it| it.number() > Some(0));
    match counts_batches && !before.program.trains {
        true => Err(Outcome::Unchecked),
        false => Ok(Effect::Equivalent(SAMPLES_APART)),
    }
}

fn of_switch(before: &Seen, after: &Seen) -> Result<Effect, Outcome> {
    let (one, other) = (&before.survey, &after.survey);
    let works = match (one.updates.first(), other.updates.first()) {
        (Some(first), Some(second)) => {
            require(first.trained == second.trained && first.backwards == second.backwards)?;
            [first.work, second.work]
        }
        (None, None) => [one.work, other.work],
        _ => return Err(Outcome::DoesLess),
    };
    require(works[1].multiplications >= (1.0 - SAME_WORK) * works[0].multiplications)?;
    require(!are_whole(before, after) || one.update_count == other.update_count)?;
    require(weights(before).0 == weights(after).0)?;
    Ok(match () {
        () if weights(before) != weights(after) || one.product_types != other.product_types => {
            Effect::Changed(OTHER_PRECISION)
        }
        () if !updates(before, after).all(has_same_rates) => Effect::Changed(OTHER_RATE),
        () if works[0].elements != works[1].elements && !one.updates.is_empty() => {
            Effect::Changed(OTHER_INPUT)
        }
        () => Effect::Same,
    })
}

/// The steps of the optimizer that can be compared. A shortened loop goes on with other batches
/// after its second.
fn updates<'a>(
    before: &'a Seen,
    after: &'a Seen,
) -> impl Iterator<Item = (&'a Update, &'a Update)> {
    let count = if are_whole(before, after) { usize::MAX } else { 2 };
    before.survey.updates.iter().zip(&after.survey.updates).take(count)
}

fn has_same_rates((one, other): (&Update, &Update)) -> bool {
    one.rates.len() == other.rates.len()
        && one.rates.iter().zip(&other.rates).all(|(a, b)| is_near(*a, *b, SAME_RATE))
}

/// Clipping or averaging after each batch writes to all gradients or weights once more for each.
fn acts_on_each_batch((before, after): (&Update, &Update)) -> bool {
    after.drops_gradients || after.written > before.written + before.trained / 2
}

fn of_training_batch(before: &Seen, after: &Seen) -> Result<Effect, Outcome> {
    let (one, other) = (&before.survey, &after.survey);
    let (first, second) = updates(before, after).next().ok_or(Outcome::Unchecked)?;
    // A graph that is cut loses half of its nodes or more. With one sample, it may lack a few copies.
    require(first.trained == second.trained && second.nodes >= first.nodes / 4 * 3)?;
    if !has_same_samples(&first.work, &second.work) {
        return Ok(Effect::Changed(FEWER_SAMPLES));
    }
    require(!are_whole(before, after) || one.update_count == other.update_count)?;
    // A loss's scale depends on the values of the gradients after the first step.
    let is_unknown = |it: &Update| it.weights.contains(&LossWeight::FromValues);
    let keeps_weights = !is_unknown(first)
        && updates(before, after).all(|(a, b)| is_unknown(a) || has_same_weights(a, b));
    let factor = second.backwards / first.backwards.max(1);
    let is_compiled = one.graph.iter().any(|it| it.result.0.starts_with("CompiledFunction"));
    Ok(match () {
        () if factor > 1 && mixes_samples(&one.graph, &other.graph, factor) => {
            Effect::Changed(MIXES_SAMPLES)
        }
        () if !updates(before, after).all(has_same_rates) => Effect::Changed(OTHER_RATE),
        () if !keeps_weights => Effect::Changed(OTHER_WEIGHTS),
        () if updates(before, after).any(acts_on_each_batch) => Effect::Changed(ON_EACH_BATCH),
        () if is_compiled => Effect::Equivalent(COMPILED),
        () => Effect::Same,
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
