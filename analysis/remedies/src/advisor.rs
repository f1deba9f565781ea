//! Answers What if: applies the chosen remedies' estimates, and asks the projection about the result.

use std::{cell::RefCell, rc::Rc};

use serde::{Deserialize, Serialize};
use whyoom_projection::{
    Assumption, Baseline, Bound, LARGEST_BATCH, Projection, Refusal, Scenario, Trait, Workload,
};

use crate::{choice::Choice, each::accumulate, facts::Facts, remedy::Results};

/// The further error of an estimate whose dataflow is only inferred, and of one that cannot see the
/// operators at all. The second is too large for any verdict.
const INFERRED_ERROR: f64 = 0.2;
const UNSEEN_ERROR: f64 = 0.5;
const CHART_POINTS: u64 = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Question {
    /// The recorded one, if `None`.
    pub batch_size: Option<u64>,
    pub capacity: Option<u64>,
    /// One of [`whyoom_projection::gpus::GPUS`].
    pub gpu: Option<String>,
    pub choices: Vec<Choice>,
}

/// The slower answers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Advice {
    pub largest_batch_size: Option<u64>,
    /// There is no largest, since every size fits.
    pub is_unbounded: bool,
    /// A batch that fits, and the steps over which to accumulate it to keep the recorded batch.
    pub accumulation: Option<(u64, u64)>,
    /// Peaks at other batch sizes, for a chart.
    pub peaks: Vec<(u64, u64)>,
    /// The remedies that this program can take, the largest saving first.
    pub offers: Vec<Offer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub change: Change,
    /// The bytes that it would save and the peak then, if that is over 1% and it is not chosen yet.
    /// For a setting of the allocator's, the saving is of reserved memory.
    pub saving: Option<(u64, u64)>,
}

/// A choice, as it is told to this program's user.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub choice: Choice,
    pub instruction: String,
    pub changes_results: bool,
}

pub struct Advisor {
    pub baseline: Baseline,
    dataflow_error: Option<(f64, &'static str)>,
    /// The last question's choices, each with the workload after it. The next is likely to share some.
    applied: RefCell<Vec<(Choice, Rc<Workload>)>>,
}

impl Advisor {
    pub fn new(baseline: Baseline) -> Self {
        Advisor { dataflow_error: dataflow_error(&baseline), baseline, applied: RefCell::default() }
    }

    pub(crate) fn facts<'a>(&'a self, question: &'a Question) -> Facts<'a> {
        let found = Facts::of(&self.baseline.run.digest, self.baseline.device());
        Facts {
            gpu: question.gpu.as_deref(),
            chosen: question.choices.iter().map(|it| (it.remedy().id, it.value())).collect(),
            run: Some(&self.baseline.run),
            batch: self.baseline.batch,
            is_batch_guessed: self.baseline.batch_grows
                || (found.is_batch_guessed && found.batch == self.baseline.batch),
            ..found
        }
    }

    /// A remedy that changes nothing gives the very workload that it was given.
    fn apply(
        &self,
        choice: &Choice,
        before: Rc<Workload>,
        facts: &Facts,
    ) -> Result<Rc<Workload>, String> {
        let Some(estimate) = &choice.remedy().estimate else { return Ok(before) };
        let mut draft = before.edit();
        (estimate.apply)(&before, &mut draft, facts, choice.value())?;
        if draft.blocks == before.blocks && draft.allocator == before.allocator {
            return Ok(before);
        }
        let further = self.dataflow_error.filter(|_| estimate.follows_dataflow).map(|it| it.0);
        draft.errors.push(estimate.error);
        draft.errors.extend(further.filter(|error| !before.errors.contains(error)));
        Ok(Rc::new(draft.finish()))
    }

    /// The scenario, and the choices that changed something in it.
    pub(crate) fn scenario(
        &self,
        question: &Question,
    ) -> Result<(Scenario<'_>, Vec<Choice>), Refusal> {
        let (facts, mut choices) = (self.facts(question), Vec::<Choice>::new());
        for choice in &question.choices {
            choices.retain(|earlier| !choice.replaces(earlier));
            choices.push(choice.clone());
        }
        choices.sort();
        let (mut applied, mut workload) =
            (self.applied.borrow_mut(), self.baseline.workload.clone());
        let mut effective = Vec::new();
        for (index, choice) in choices.into_iter().enumerate() {
            let refusal = |reason| Refusal::OfRemedy(format!("\"{}\" {reason}", choice.label()));
            if let Some(need) =
                choice.remedy().needs.iter().find(|it| !(it.holds)(&facts, choice.value()))
            {
                return Err(refusal(format!("needs {}", need.text)));
            }
            if applied.get(index).is_none_or(|(known, _)| *known != choice) {
                applied.truncate(index);
                let after = self.apply(&choice, workload.clone(), &facts).map_err(refusal)?;
                applied.push((choice.clone(), after));
            }
            let before = std::mem::replace(&mut workload, applied[index].1.clone());
            let is_idle = Rc::ptr_eq(&before, &workload) && choice.remedy().estimate.is_some();
            effective.extend((!is_idle).then_some(choice));
        }
        let room = self.baseline.room(facts.gpu, question.capacity);
        Ok((Scenario { baseline: &self.baseline, workload, room }, effective))
    }

    pub fn project(&self, question: &Question) -> Result<Projection, Refusal> {
        let ((scenario, effective), facts) = (self.scenario(question)?, self.facts(question));
        let mut projection = scenario.project(question.batch_size)?;
        let mut notes = Vec::new();
        for choice in &question.choices {
            let (label, error) =
                (choice.label(), choice.remedy().estimate.as_ref().map(|it| it.error));
            if !effective.contains(choice) {
                notes.push(format!("\"{label}\" changes nothing here: the run has nothing for it to act on, uses it already, or another choice replaces it."));
                continue;
            }
            let unmet = choice.remedy().unmet(&facts, choice.value());
            notes.extend(
                unmet.map(|it| format!("\"{label}\" is not advised here: it needs {}.", it.text)),
            );
            let error = error.filter(|&it| it > 0.0).map(|it| 100.0 * it);
            notes.extend(
                error.map(|it| {
                    format!("The effect of \"{label}\" is estimated, to within {it:.0}%.")
                }),
            );
        }
        let reason = self.dataflow_error.filter(|_| {
            question
                .choices
                .iter()
                .any(|it| it.remedy().estimate.as_ref().is_some_and(|it| it.follows_dataflow))
        });
        notes.extend(reason.map(|it| it.1.into()));
        projection.assumptions.splice(0..0, notes.into_iter().map(Assumption::OfRemedy));
        Ok(projection)
    }

    pub(crate) fn change(&self, choice: &Choice, facts: &Facts) -> Change {
        let (results, mut instruction) = (&choice.remedy().results, choice.words(facts));
        let how = if let Results::ChangedIf(_, how) = results {
            how(&self.baseline.workload, facts)
        } else {
            None
        };
        instruction.extend(how.map(|how| format!(" {how}")));
        let changes_results = how.is_some() || matches!(results, Results::Changed);
        Change { choice: choice.clone(), instruction, changes_results }
    }

    pub fn advise(&self, question: &Question) -> Result<Advice, Refusal> {
        let (scenario, _) = self.scenario(question)?;
        let offers = self.offers(question, &scenario);
        let Some(recorded) = self.baseline.batch.filter(|_| scenario.check_rescaling().is_ok())
        else {
            return Ok(Advice { offers, ..Advice::default() });
        };
        let largest = scenario.largest_batch();
        let largest_batch_size = largest.filter(|&size| size < LARGEST_BATCH);
        let reach = (4 * recorded).max(2 * largest_batch_size.unwrap_or(0));
        let sizes = (0..=CHART_POINTS).map(|nth| 1 + (reach - 1) * nth / CHART_POINTS);
        let accumulating = with(question, accumulate::REMEDY.id, "").filter(|it| {
            largest.is_some_and(|size| size < recorded)
                && accumulate::REMEDY.unmet(&self.facts(it), "").is_none()
        });
        let part =
            accumulating.and_then(|it| self.smaller_batch(&self.scenario(&it).ok()?.0, true));
        Ok(Advice {
            largest_batch_size,
            is_unbounded: largest == Some(LARGEST_BATCH),
            accumulation: part.map(|part| (part, recorded / part)),
            peaks: sizes
                .filter_map(|size| Some((size, scenario.sum(size, Bound::Best)?.allocated)))
                .collect(),
            offers,
        })
    }

    /// The largest batch below the recorded one whose whole range fits, and that every GPU has an
    /// equal share of. Batch normalisation refuses to train on one sample.
    pub(crate) fn smaller_batch(&self, scenario: &Scenario, must_divide: bool) -> Option<u64> {
        let (recorded, digest) = (self.baseline.batch?, &self.baseline.run.digest);
        let normalizes =
            digest.training_steps > 0 && accumulate::normalizes_batch(&self.baseline.workload);
        let least = digest.replicas() * if normalizes { 2 } else { 1 };
        let sizes = (least..=scenario.largest_batch()?.min(recorded - 1)).rev();
        let is_even = |size: &u64| {
            size.is_multiple_of(digest.replicas())
                && (!must_divide || recorded.is_multiple_of(*size))
        };
        sizes
            .filter(is_even)
            .take(CHART_POINTS as usize)
            .find(|&size| scenario.top_gets_through(size))
    }

    fn offers(&self, question: &Question, now: &Scenario) -> Vec<Offer> {
        let batch = self.baseline.batch.and(question.batch_size).unwrap_or(now.workload.batch);
        let before = now.peak(batch, Bound::Best).unwrap_or_default();
        let mut choices = Choice::all(|remedy| match &remedy.value {
            Some(value) => value.offered,
            None if remedy.estimate.is_some() && remedy.id != accumulate::REMEDY.id => &[""],
            None => &[],
        });
        let facts = self.facts(question);
        choices.retain(|choice| choice.is_advised(&facts));
        choices.extend(
            question.choices.iter().filter(|it| !choices.contains(it)).cloned().collect::<Vec<_>>(),
        );
        let offer = |choice: Choice| {
            let (then, effective) =
                self.scenario(&with(question, choice.remedy().id, choice.value())?).ok()?;
            let after = then.peak(batch, Bound::Best)?;
            let saves = match then.workload.allocator == now.workload.allocator {
                true => before.allocated.saturating_sub(after.allocated),
                false => before.reserved.saturating_sub(after.reserved),
            };
            let saving = (saves > before.allocated / 100).then_some((saves, after.allocated));
            let is_listed = effective.contains(&choice) || question.choices.contains(&choice);
            is_listed.then(|| Offer { change: self.change(&choice, &facts), saving })
        };
        let mut offers: Vec<Offer> = choices.into_iter().filter_map(offer).collect();
        offers.sort_by_key(|offer| std::cmp::Reverse(offer.saving.map(|it| it.0)));
        offers
    }
}

/// How far an estimate that follows the dataflow can be trusted, with the reason.
fn dataflow_error(Baseline { workload, run, .. }: &Baseline) -> Option<(f64, &'static str)> {
    let results = workload.blocks.iter().filter(|it| it.is(Trait::InModel) && it.follows_batch());
    let hidden: f64 =
        results.map(|it| if it.is(Trait::HidesKernels) { it.bytes } else { -it.bytes }).sum();
    if hidden > 0.0 {
        Some((
            UNSEEN_ERROR,
            "`torch.compile` hides the model's operators. For a narrower range, record it without.",
        ))
    } else if run.digest.autograd.calls.iter().any(|call| call.create_graph) {
        Some((
            UNSEEN_ERROR,
            "Estimates do not follow gradients of gradients (`create_graph=True`). For a narrower range, make the change and rehearse it.",
        ))
    } else if workload.steps.iter().any(|step| step.has_inferred_calls) {
        Some((
            INFERRED_ERROR,
            "This file does not say what each operator read. For a narrower range, record the program again, and keep the whole file.",
        ))
    } else {
        None
    }
}

pub(crate) fn with(question: &Question, id: &str, value: &str) -> Option<Question> {
    let choices = [&question.choices[..], &[Choice::new(id, value).ok()?]].concat();
    Some(Question { choices, ..question.clone() })
}
