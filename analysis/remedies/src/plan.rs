//! The mildest combination of remedies that is estimated to fit.
//!
//! Remedies are added, the cheapest first, until the top of the range fits. Each earlier one is then
//! dropped if it is not needed.

use serde::{Deserialize, Serialize};
use whyoom_projection::{Bound, Fit, Projection, gpus::GPUS};
use whyoom_rules::{Case, Kind};

use crate::{
    advisor::{Advisor, Question},
    choice::{Choice, suggestions},
    each::{accumulate, batch_size},
    facts::Facts,
    remedy::Cost,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The capacity that the run does not fit in.
    pub capacity: u64,
    pub target: Target,
    /// The report's problems whose fixes the estimate does not count on.
    pub uncounted: Vec<Kind>,
    /// The run died before it had shown all that it needs.
    pub died_early: bool,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub choice: Choice,
    pub instruction: String,
    pub changes_results: bool,
}

fn cost(choice: &Choice) -> Option<Cost> {
    choice.remedy().plan.map(|(cost, _)| cost)
}

impl Advisor {
    /// `None` if the run fits as it is, or if the capacity is unknown.
    pub fn plan(&self, gpu: Option<&str>, capacity: Option<u64>) -> Option<Plan> {
        let (digest, device) = (&self.baseline.run.digest, self.baseline.device());
        let question = Question { gpu: gpu.map(String::from), capacity, ..Question::default() };
        let falls_short = match gpu {
            Some(_) => self.project(&question).ok()?.fit != Fit::Yes,
            None => Case::new(digest, device, capacity).falls_short(),
        };
        let findings = whyoom_rules::find(digest, capacity);
        let mut problems: Vec<Kind> =
            findings.iter().filter(|it| it.is_problem()).map(|it| it.kind()).collect();
        let capacity = self.baseline.room(gpu, capacity).filter(|_| falls_short)?.capacity;
        let found = self
            .mildest(&question, &problems)
            .map(|found| (Target::ThisGpu, found))
            .or_else(|| {
                let mut larger: Vec<_> =
                    GPUS.into_iter().filter(|gpu| gpu.capacity > capacity).collect();
                larger.sort_by_key(|gpu| gpu.capacity);
                let on = |name: &str| Question { gpu: Some(name.into()), ..Question::default() };
                let is_too_small =
                    |name: &str| self.attempt(&self.candidates(&on(name)), &on(name)).is_none();
                let name = larger.get(larger.partition_point(|gpu| is_too_small(gpu.name)))?.name;
                Some((Target::LargerGpu(name.into()), self.mildest(&on(name), &problems)?))
            });
        let (target, found) =
            found.map_or((Target::NoGpu, None), |(target, it)| (target, Some(it)));
        let facts = Facts {
            smaller_batch: found.as_ref().and_then(|it| it.batch_size),
            ..self.facts(found.as_ref().unwrap_or(&question))
        };
        let change = |choice: &Choice| {
            let (changes_results, how) = self.effect(choice, &facts);
            let instruction = [Some(&*choice.words(&facts)), how]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(" ");
            Change { choice: choice.clone(), instruction, changes_results }
        };
        let mut unestimated = suggestions(&facts, &facts.large_roles());
        unestimated.retain(|choice| cost(choice).is_none());
        let is_cured =
            |kind: Kind| found.iter().flat_map(|it| &it.choices).any(|it| it.cures(kind));
        problems.retain(|&kind| kind != Kind::DoesNotFit && !is_cured(kind));
        problems.dedup();
        Some(Plan {
            capacity,
            uncounted: problems,
            died_early: self.baseline.is_lower_bound(),
            target,
            changes: found.iter().flat_map(|it| &it.choices).map(change).collect(),
            projection: found.as_ref().and_then(|it| self.project(it).ok()),
            unestimated: unestimated.iter().map(change).collect(),
        })
    }

    /// The remedies that this program can take on that GPU, the cheapest first. One that raises the
    /// peak beside the earlier ones, as autocast's copies of the weights may, is left out.
    fn candidates(&self, on: &Question) -> Vec<Choice> {
        let mut all = Choice::all(|remedy| remedy.plan.map_or(&[], |(_, values)| values));
        all.sort_by_key(cost);
        let (mut question, mut lowest) = (on.clone(), u64::MAX);
        let smallest_batch = if batch_size::REMEDY.unmet(&self.facts(on), "").is_none() {
            1
        } else {
            self.baseline.workload.batch
        };
        for choice in all {
            let shrinks_twice = question
                .choices
                .iter()
                .chain([&choice])
                .filter(|it| cost(it) == Some(Cost::SmallerBatch))
                .count()
                > 1;
            question.choices.push(choice.clone());
            let scenario = (choice.is_advised(&self.facts(&question)) && !shrinks_twice)
                .then(|| self.scenario(&question).ok());
            let peak = scenario.flatten().and_then(|(it, _)| it.sum(smallest_batch, Bound::High));
            match peak.filter(|peak| {
                peak.allocated <= lowest || cost(&choice) <= Some(Cost::SmallerBatch)
            }) {
                Some(peak) => lowest = peak.allocated,
                None => drop(question.choices.pop()),
            }
        }
        question.choices
    }

    /// The question whose answer fits, with the largest batch that the choices allow.
    fn attempt(&self, choices: &[Choice], on: &Question) -> Option<Question> {
        let question = Question { choices: choices.to_vec(), ..on.clone() };
        choices.iter().all(|choice| choice.is_advised(&self.facts(&question))).then_some(())?;
        let (scenario, effective) = self.scenario(&question).ok()?;
        let choices: Vec<Choice> =
            choices.iter().filter(|it| effective.contains(it)).cloned().collect();
        let batch_size = match choices.iter().find(|it| cost(it) == Some(Cost::SmallerBatch)) {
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
            let without: Vec<Choice> =
                best.choices.iter().filter(|it| *it != choice).cloned().collect();
            best = self.attempt(&without, on).unwrap_or(best);
        }
        Some(best)
    }
}
