//! A remedy with its value, written as `checkpoint` or `lora=16`.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use whyoom_model::digest::Role;
use whyoom_rules::Kind;

use crate::{each::REMEDIES, facts::Facts, remedy::Remedy};

/// Links of the first two releases name a remedy by its English label.
const RELEASED_LABELS: [(&str, &str); 19] = [
    ("put the step in a function", "scoped"),
    ("in-place activations", "in-place"),
    ("0.5× the dataset", "dataset-scale=0.5"),
    ("0.5× the image side or sequence length", "input-scale=0.5"),
    ("activation checkpointing", "checkpoint"),
    ("mixed precision", "mixed-precision"),
    ("plain SGD", "optimizer=sgd"),
    ("SGD with momentum", "optimizer=momentum"),
    ("Adam", "optimizer=adam"),
    ("8-bit Adam", "optimizer=adam8bit"),
    ("Adafactor", "optimizer=adafactor"),
    ("bfloat16 weights", "weights=bf16"),
    ("8-bit weights", "weights=int8"),
    ("4-bit weights", "weights=nf4"),
    ("LoRA of rank 16", "lora=16"),
    ("a loss in 8 chunks", "chunked-loss"),
    ("fused attention", "fused-attention"),
    ("FSDP over 8 GPUs", "gpus=8"),
    ("allocator setting `expandable_segments:True`", "allocator=expandable_segments:True"),
];

/// Choices sort in the order in which their estimates are applied.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Choice {
    index: usize,
    value: String,
}

impl Choice {
    pub fn new(id: &str, value: &str) -> Result<Self, String> {
        let index = REMEDIES.iter().position(|remedy| remedy.id == id);
        let index = index.ok_or_else(|| format!("no remedy is called {id}"))?;
        let value = match &REMEDIES[index].value {
            Some(kind) => (kind.parse)(value)?,
            None if value.is_empty() => String::new(),
            None => return Err(format!("{id} takes no value")),
        };
        Ok(Choice { index, value })
    }

    /// As a link of any release has it.
    pub fn from_link(text: &str) -> Option<Self> {
        let released = RELEASED_LABELS.iter().find(|(label, _)| *label == text);
        released.map_or(text, |it| it.1).replacen("fix ", "fix=", 1).parse().ok()
    }

    /// Each remedy with each of the values that `values` gives for it.
    pub(crate) fn all(values: impl Fn(&Remedy) -> &'static [&'static str]) -> Vec<Choice> {
        let of = |(index, remedy)| {
            values(remedy).iter().map(move |&it| Choice { index, value: it.into() })
        };
        REMEDIES.into_iter().enumerate().flat_map(of).collect()
    }

    pub fn remedy(&self) -> &'static Remedy {
        REMEDIES[self.index]
    }

    pub fn value(&self) -> &str {
        &self.value
    }

    pub fn label(&self) -> String {
        self.remedy().label.replace("{}", &self.value)
    }

    /// Whether choosing this undoes an earlier choice.
    pub fn replaces(&self, earlier: &Choice) -> bool {
        self == earlier || (self.index == earlier.index && !self.remedy().takes_several)
    }

    pub fn cures(&self, kind: Kind) -> bool {
        (self.remedy().cures)(kind, &self.value)
    }

    pub fn is_advised(&self, facts: &Facts) -> bool {
        self.remedy().unmet(facts, &self.value).is_none()
    }

    pub fn words(&self, facts: &Facts) -> String {
        (self.remedy().words)(facts, &self.value)
    }
}

/// The remedies that this program can take, and that shrink memory of one of these roles. Those
/// with no estimate come first, and then the mildest.
pub fn suggestions(facts: &Facts, roles: &[Role]) -> Vec<Choice> {
    let mut all = Choice::all(|remedy| remedy.plan.map_or(&[""], |(_, values)| values));
    all.retain(|it| {
        it.remedy().shrinks.iter().any(|role| roles.contains(role)) && it.is_advised(facts)
    });
    all.sort_by_key(|choice| choice.remedy().plan.map(|(cost, _)| cost));
    all.dedup_by_key(|choice| choice.index);
    all
}

impl FromStr for Choice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (id, value) = text.split_once('=').unwrap_or((text, ""));
        Choice::new(id, value)
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{}{}{}",
            self.remedy().id,
            if self.value.is_empty() { "" } else { "=" },
            self.value
        )
    }
}

impl TryFrom<String> for Choice {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Choice> for String {
    fn from(choice: Choice) -> String {
        choice.to_string()
    }
}
