//! The mildest combination of remedies that is estimated to fit.
//!
//! Remedies are added, the cheapest first, until the top of the range fits. Each earlier one is then
//! dropped if it is not needed.

use serde::{Deserialize, Serialize};
use whyoom_projection::{
    Assumption, Bound, Fit, Projection,
    gpus::{GPUS, Gpu},
};
use whyoom_rules::{Case, Kind};

use crate::{
    advisor::{Advisor, Change, Question},
    choice::{Choice, suggestions},
    each::{accumulate, batch_size},
    facts::Facts,
    remedy::Cost,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The capacity that the run does not fit in.
    pub capacity: u64,
    /// The GPU that was asked about, if it is not the recorded one.
    pub gpu: Option<String>,
    pub target: Target,
    /// The report's problems whose fixes the estimate does not count on.
    pub uncounted: Vec<Kind>,
    /// Why the estimate may lack some of what the program needs.
    pub why_lower_bound: Option<Assumption>,
    pub changes: Vec<Change>,
    /// With the changes. `None` if none were found.
    pub projection: Option<Projection>,
    /// Remedies that suit the run, but whose saving a trace cannot show.
    pub unestimated: Vec<Change>,
}

/// What a plan's changes are for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Target {
    ThisGpu,
    /// None were found for the capacity, and this is the smallest GPU for which some were.
    LargerGpu(String),
    NoGpu,
}

fn cost(choice: &Choice) -> Option<Cost> {
    choice.remedy().plan.map(|(cost, _)| cost)
}

fn without(choices: &[Choice], dropped: &Choice) -> Vec<Choice> {
    choices.iter().filter(|it| *it != dropped).cloned().collect()
}

impl Advisor {
    /// `None` if the run fits as it is, or if the capacity is unknown.
    pub fn plan(&self, gpu: Option<&str>, capacity: Option<u64>) -> Option<Plan> {
        let (digest, device) = (&self.baseline.run.digest, self.baseline.device());
        let question = Question { gpu: gpu.map(String::from), capacity, ..Question::default() };
        let as_it_is = self.project(&question).ok()?;
        let has_run_short = gpu.is_none() && Case::new(digest, device, capacity).falls_short();
        let falls_short = has_run_short
            || matches!(as_it_is.fit, Fit::No(_))
            || (gpu.is_some() && as_it_is.fit != Fit::Yes);
        let room = as_it_is.room.filter(|_| falls_short)?;
        let findings = whyoom_rules::find(digest, capacity);
        let mut problems: Vec<Kind> =
            findings.iter().filter(|it| it.is_problem()).map(|it| it.kind()).collect();
        let (target, found) = match self.mildest(&question, &problems) {
            Some(found) if found.choices.is_empty() => return None,
            Some(found) => (Target::ThisGpu, Some(found)),
            None => match self.on_smallest_gpu(room.capacity, &problems) {
                Some(found) => (Target::LargerGpu(found.gpu.clone()?), Some(found)),
                None => (Target::NoGpu, None),
            },
        };
        let changed = found.as_ref().unwrap_or(&question);
        let facts = Facts { smaller_batch: changed.batch_size, ..self.facts(changed) };
        let changes = |all: &[Choice]| all.iter().map(|it| self.change(it, &facts)).collect();
        let mut unestimated = suggestions(&facts, &facts.large_roles());
        unestimated.retain(|choice| cost(choice).is_none());
        problems.retain(|&kind| {
            kind != Kind::DoesNotFit && !changed.choices.iter().any(|it| it.cures(kind))
        });
        problems.retain(|&kind| kind != Kind::Spilled); // It ends once the run fits.
        problems.dedup();
        Some(Plan {
            capacity: room.capacity,
            gpu: question.gpu.clone(),
            uncounted: problems,
            why_lower_bound: self.baseline.why_lower_bound(),
            target,
            changes: changes(&changed.choices),
            projection: found.as_ref().and_then(|it| self.project(it).ok()),
            unestimated: changes(&unestimated),
        })
    }

    /// A plan for the smallest GPU above that capacity which has one.
    fn on_smallest_gpu(&self, capacity: u64, problems: &[Kind]) -> Option<Question> {
        let mut larger: Vec<_> = GPUS
            .into_iter()
            .filter(|gpu| gpu.capacity > capacity && !gpu.has_size(capacity))
            .filter(Gpu::is_worth_suggesting)
            .collect();
        larger.sort_by_key(|gpu| gpu.capacity);
        let on = |name: &str| Question { gpu: Some(name.into()), ..Question::default() };
        let is_too_small = |on: &Question| {
            self.attempt(&[], on).or_else(|| self.attempt(&self.candidates(on), on)).is_none()
        };
        let smallest = larger.get(larger.partition_point(|gpu| is_too_small(&on(gpu.name))))?;
        self.mildest(&on(smallest.name), problems)
    }

    /// The remedies that this program can take on that GPU, the cheapest first. A costly one that
    /// raises the peak at the smallest batch, as autocast's copies of the weights may, is left out.
    fn candidates(&self, on: &Question) -> Vec<Choice> {
        let mut all = Choice::all(|remedy| remedy.plan.map_or(&[], |(_, values)| values));
        all.sort_by_key(cost);
        let can_shrink = batch_size::REMEDY.unmet(&self.facts(on), "").is_none();
        let smallest_batch = if can_shrink { 1 } else { self.baseline.workload.batch };
        let (mut kept, mut lowest) = (Vec::new(), u64::MAX);
        for choice in all {
            let question = Question {
                choices: [&kept[..], std::slice::from_ref(&choice)].concat(),
                ..on.clone()
            };
            if choice.is_advised(&self.facts(&question))
                && let Ok((scenario, _)) = self.scenario(&question)
                && let Some(peak) = scenario.sum(smallest_batch, Bound::High)
                && (peak.allocated <= lowest || cost(&choice) <= Some(Cost::SmallerBatch))
            {
                (kept, lowest) = (question.choices, peak.allocated);
            }
        }
        kept
    }

    /// The question whose answer fits, with the largest batch that the choices allow. Given both
    /// ways to a smaller batch, it does without accumulation only if no divisor of the batch fits.
    fn attempt(&self, choices: &[Choice], on: &Question) -> Option<Question> {
        let shrinking: Vec<&Choice> =
            choices.iter().filter(|it| cost(it) == Some(Cost::SmallerBatch)).collect();
        if let [accumulating, plain] = shrinking[..] {
            return self
                .attempt(&without(choices, plain), on)
                .or_else(|| self.attempt(&without(choices, accumulating), on));
        }
        let question = Question { choices: choices.to_vec(), ..on.clone() };
        choices.iter().all(|choice| choice.is_advised(&self.facts(&question))).then_some(())?;
        let (scenario, effective) = self.scenario(&question).ok()?;
        let choices: Vec<Choice> =
            choices.iter().filter(|it| effective.contains(it)).cloned().collect();
        let batch_size = match shrinking.first() {
            Some(choice) => {
                Some(self.smaller_batch(&scenario, choice.remedy().id == accumulate::REMEDY.id)?)
            }
            // The run itself has shown that it does not fit its own GPU unchanged.
            None if choices.is_empty() && on.gpu.is_none() => return None,
            None => scenario.top_gets_through(scenario.workload.batch).then_some(None)?,
        };
        Some(Question { choices, batch_size, ..question })
    }

    /// It has the fixes of the report's `problems` in any case, so that the two agree.
    fn mildest(&self, on: &Question, problems: &[Kind]) -> Option<Question> {
        let is_fix = |choice: &Choice| problems.iter().any(|&kind| choice.cures(kind));
        let mut all = self.candidates(on);
        all.sort_by_key(|choice| !is_fix(choice));
        let fixes = all.iter().filter(|it| is_fix(it)).count();
        let mut best = (fixes..=all.len()).find_map(|count| self.attempt(&all[..count], on))?;
        for choice in best.choices.clone().iter().rev().filter(|it| !is_fix(it)) {
            best = self.attempt(&without(&best.choices, choice), on).unwrap_or(best);
        }
        Some(best)
    }
}
