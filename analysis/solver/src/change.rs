//! One thing that the search may change, and what that does to the program's results.

use whyoom_remedies::{Remedy, Results, With};

use crate::flags::Setting;

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    /// The id of the remedy that it is, or that the flags stand for.
    pub remedy: &'static str,
    pub way: Way,
    pub effect: Effect,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Way {
    With(With),
    /// The program's own.
    Flags(Vec<Setting>),
    /// The safe edits of the source.
    Edits,
}

/// The mildest comes first. A text is a sentence that says how the results differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// But for rounding.
    Same,
    /// The same method, as with another seed. It needs no `--lossy`.
    Equivalent(&'static str),
    Changed(&'static str),
}

impl Effect {
    pub fn is_lossy(self) -> bool {
        matches!(self, Effect::Changed(_))
    }

    /// 0 for the same results, 1 for equivalent ones, and 2 for changed ones.
    pub(crate) fn rank(self) -> u8 {
        u8::from(self != Effect::Same) + u8::from(self.is_lossy())
    }

    pub fn sentence(self) -> Option<&'static str> {
        match self {
            Effect::Same => None,
            Effect::Equivalent(text) | Effect::Changed(text) => Some(text),
        }
    }
}

impl Change {
    /// For a remedy that the user has given, and that every rehearsal gets.
    pub fn given(with: &With) -> Option<Change> {
        let remedy = Remedy::called(with.id())?;
        let effect = match (&remedy.results, remedy.id) {
            (Results::Changed, _) => Effect::Changed("A remedy that you gave changes them."),
            (_, "accumulate" | "evaluation-batch") => Effect::Equivalent(
                "What the smaller batch that you gave does to the results was not checked.",
            ),
            _ => Effect::Same,
        };
        Some(Change { remedy: remedy.id, way: Way::With(with.clone()), effect })
    }

    pub fn with(&self) -> Option<&With> {
        if let Way::With(with) = &self.way { Some(with) } else { None }
    }

    pub fn settings(&self) -> &[Setting] {
        if let Way::Flags(settings) = &self.way { settings } else { &[] }
    }

    /// Whether the two differ at most in their numbers.
    pub fn is_like(&self, other: &Change) -> bool {
        let flags = |it: &'_ Change| {
            it.settings().iter().map(|one| one.spellings.clone()).collect::<Vec<_>>()
        };
        self.remedy == other.remedy && flags(self) == flags(other)
    }

    /// Streaming sends idle models away too.
    pub fn replaces(&self, earlier: &Change) -> bool {
        let covers =
            self.remedy == "stream" && earlier.remedy == "offload" && earlier.with().is_some();
        covers || self.is_like(earlier)
    }
}
