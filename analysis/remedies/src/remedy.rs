//! The parts of a remedy.

use whyoom_model::digest::Role;
use whyoom_projection::{Draft, Workload};
use whyoom_rules::Kind;

use crate::facts::{Condition, Facts};

pub struct Remedy {
    /// Stable: it is the flag of `whyoom whatif`, and the name in JSON and links.
    pub id: &'static str,
    /// A short name, with `{}` for the value.
    pub label: &'static str,
    /// One line, for `--help` and the manual.
    pub summary: &'static str,
    pub value: Option<Value>,
    /// Several of its values add up. Otherwise the last one counts.
    pub takes_several: bool,
    /// Without these, a trace cannot answer the question, and it is refused.
    pub needs: &'static [Condition],
    /// Without these, it is not advised. Whoever asks for it gets an answer, and is told.
    pub conditions: &'static [Condition],
    pub results: Results,
    /// Whether it is the fix of that kind of finding, given the value.
    pub cures: fn(Kind, &str) -> bool,
    /// It is suggested where one of these takes the most.
    pub shrinks: &'static [Role],
    /// What it costs its user, and the values that a plan may choose, the mildest first.
    pub plan: Option<(Cost, &'static [&'static str])>,
    /// What to do, given the value, in the words of the framework that ran.
    pub words: fn(&Facts, &str) -> String,
    pub estimate: Option<Estimate>,
    /// How `--with` applies it, if it can.
    pub run_time: Option<RunTime>,
}

pub struct Value {
    /// As `--help` shows it.
    pub name: &'static str,
    /// Gives the value in its one spelling, or says what to write. If it takes "", it is optional.
    pub parse: fn(&str) -> Result<String, String>,
    /// Those that What if lists.
    pub offered: &'static [&'static str],
}

pub struct RunTime {
    /// As the manual shows it, with brackets if it is optional. Empty if there is none.
    pub value: &'static str,
    /// Gives the value in its one spelling, or says what to write.
    pub parse: fn(&str) -> Result<String, String>,
    /// One sentence, for the manual.
    pub does: &'static str,
    /// The edit that does about the same, given the value, if the remedy's own words do not say it.
    /// Empty if there is no simple one.
    pub edit: Option<fn(&Facts, &str) -> String>,
}

/// For a remedy that takes no value.
pub(crate) const fn switch(does: &'static str) -> RunTime {
    let parse = |text: &str| {
        if text.is_empty() { Ok(String::new()) } else { Err("give it no value".into()) }
    };
    RunTime { value: "", parse, does, edit: None }
}

/// Edits a draft of the workload, given the value. An `Err` says why there is no estimate.
type Apply = fn(&Workload, &mut Draft, &Facts, &str) -> Result<(), String>;

pub struct Estimate {
    /// The share of the peak by which it may be off, a little above the worst that was measured.
    pub error: f64,
    /// It is worse where the dataflow is only inferred.
    pub follows_dataflow: bool,
    pub apply: Apply,
}

/// An estimate that follows the workload's calls.
pub(crate) const fn by_dataflow(error: f64, apply: Apply) -> Option<Estimate> {
    Some(Estimate { error, follows_dataflow: true, apply })
}

/// One that needs only its blocks.
pub(crate) const fn by_blocks(error: f64, apply: Apply) -> Option<Estimate> {
    Some(Estimate { error, follows_dataflow: false, apply })
}

/// A remedy's effect on what the program computes.
pub enum Results {
    /// But for rounding.
    Same,
    Changed,
    /// In the case that the text names. The function says how, if they do in this run.
    ChangedIf(&'static str, fn(&Workload, &Facts) -> Option<&'static str>),
}

/// A plan tries remedies in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cost {
    Nothing,
    Setting,
    Time,
    SmallerBatch,
    Rewriting,
    Rounding,
    OtherMethod,
    Quality,
}

impl Remedy {
    /// For the parts that a remedy does not have.
    pub(crate) const DEFAULT: Remedy = Remedy {
        id: "",
        label: "",
        summary: "",
        value: None,
        takes_several: false,
        needs: &[],
        conditions: &[],
        results: Results::Same,
        cures: |_, _| false,
        shrinks: &[],
        plan: None,
        words: |_, _| String::new(),
        estimate: None,
        run_time: None,
    };

    /// Whether What if can be asked about it.
    pub fn has_flag(&self) -> bool {
        self.estimate.is_some() || self.value.is_some()
    }

    /// The first of its needs and conditions that does not hold.
    pub fn unmet(&self, facts: &Facts, value: &str) -> Option<&'static Condition> {
        self.needs.iter().chain(self.conditions).find(|it| !(it.holds)(facts, value))
    }

    /// The words of a remedy that takes no value.
    pub fn text(&self, facts: &Facts) -> String {
        (self.words)(facts, "")
    }
}

pub(crate) fn whole_number(text: &str, least: u32, most: u32) -> Result<String, String> {
    let number = text.parse::<u32>().ok().filter(|number| (least..=most).contains(number));
    number.map(|it| it.to_string()).ok_or(format!("write a whole number from {least} to {most}"))
}

pub(crate) fn factor(text: &str) -> Result<String, String> {
    let factor = text.parse::<f64>().ok().filter(|factor| (0.001..=1000.0).contains(factor));
    factor.map(|it| it.to_string()).ok_or("write a factor from 0.001 to 1000, such as 0.5".into())
}

/// Each of `names` is a value's spellings, its own first.
pub(crate) fn one_of(text: &str, names: &[&[&str]]) -> Result<String, String> {
    let known = || names.iter().map(|all| all[0]).collect::<Vec<_>>().join(", ");
    let found = names.iter().find(|all| all.contains(&text));
    found.map(|all| all[0].into()).ok_or_else(|| format!("write one of {}", known()))
}

/// Of a value that [`whole_number`] or [`factor`] has checked.
pub(crate) fn number(value: &str) -> f64 {
    value.parse().unwrap_or(1.0)
}
