//! One rehearsal of the search, and the verdict on it.

use whyoom_projection::gpus::Gpu;
use whyoom_remedies::With;
use whyoom_trace::AttemptOutcome as Outcome;

use crate::{
    change::{Change, Effect, Way},
    comparison,
    seen::{Progress, Seen},
};

/// A rehearsal to run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Proposal {
    pub changes: Vec<Change>,
    /// In place of the card that was asked about.
    pub gpu: Option<Gpu>,
    /// Otherwise the card grows where it would run out, so that the whole need shows.
    pub has_limit: bool,
    /// It leaves no step out, since the program fails after a loop that is cut short.
    pub runs_whole: bool,
    /// The attempt that it is to improve on.
    pub(crate) parent: Option<usize>,
}

pub struct Attempt {
    /// Its changes have the effects that were measured.
    pub proposal: Proposal,
    pub outcome: Outcome,
    /// `None` if it failed.
    pub seen: Option<Seen>,
}

impl Proposal {
    pub fn effect(&self) -> Effect {
        self.changes.iter().map(|it| it.effect).max().unwrap_or(Effect::Same)
    }

    /// The command with the program's flags changed. Its own arguments start at `first`.
    pub fn command(&self, command: &[String], first: usize) -> Vec<String> {
        let mut command = command.to_vec();
        self.changes.iter().flat_map(Change::settings).for_each(|it| it.apply(&mut command, first));
        command
    }

    pub fn remedies(&self) -> impl Iterator<Item = &With> {
        self.changes.iter().filter_map(Change::with)
    }

    pub fn has_edits(&self) -> bool {
        self.changes.iter().any(|it| it.way == Way::Edits)
    }
}

/// Also gives the proposal's last change the effect that was measured. `first` is the search's first
/// rehearsal, `before` the one that this is to improve on, and `margin` is in bytes.
pub(crate) fn judge(
    proposal: &mut Proposal,
    seen: &Seen,
    first: &Seen,
    before: Option<&Seen>,
    margin: u64,
) -> Outcome {
    match seen.progress {
        Progress::RanOut => return Outcome::TooLarge,
        Progress::OutOfTime if first.progress != Progress::OutOfTime => return Outcome::OutOfTime,
        // An error is excused only if the program met the very same without any change.
        _ if seen.survey.error.is_empty() || seen.survey.error == first.survey.error => {}
        Progress::FailedAfterShortLoop
            if first.progress == Progress::Whole && !proposal.runs_whole =>
        {
            return Outcome::CutShort;
        }
        _ => return Outcome::Failed,
    }
    if let Some((change, before)) = proposal.changes.last_mut().zip(before) {
        let foreseen = change.effect;
        match comparison::effect(change, before, seen) {
            Ok(measured) => change.effect = measured,
            Err(outcome) => return outcome,
        }
        if change.effect.is_lossy() && !foreseen.is_lossy() {
            return Outcome::ChangesResults;
        }
    }
    let overfills_host =
        seen.host > first.host && seen.host_limit.is_some_and(|limit| seen.host > limit);
    match () {
        () if overfills_host => Outcome::HostTooSmall,
        () if seen.progress == Progress::Leaking => Outcome::Leaks,
        () if !seen.overflowed && seen.need() + margin <= seen.room => Outcome::Fits,
        () if !seen.overflowed => Outcome::OnlyJustFits,
        () if seen.need() > seen.room => Outcome::TooLarge,
        () if seen.survey.convolves && !proposal.has_limit => Outcome::NeedsLimit,
        () => Outcome::Fragmented,
    }
}
