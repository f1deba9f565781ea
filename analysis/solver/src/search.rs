//! The search: it adds one change at a time, keeps it if the rehearsal needs less, and stops when
//! one fits.

use whyoom_projection::gpus::{GPUS, Gpu};
use whyoom_remedies::With;
use whyoom_trace::AttemptOutcome as Outcome;

use crate::{
    candidates::{self, Candidate},
    change::{Change, Effect, Way},
    comparison,
    peak::Peak,
    seen::{Progress, Seen},
};

pub const MOST_REHEARSALS: usize = 12;
/// An answer is refined only while there have been fewer rehearsals than this.
const USUAL_REHEARSALS: usize = 8;
/// A change must save one part in this many of the peak, to be tried and to be kept.
const LEAST_GAIN: u64 = 100;
const MIB: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub struct Goal {
    pub capacity: u64,
    /// The share of a card that is to stay free, in percent.
    pub margin: u64,
    /// Changes of the results are allowed.
    pub is_lossy: bool,
}

/// A rehearsal to run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Proposal {
    pub changes: Vec<Change>,
    /// In place of the card that was asked about.
    pub gpu: Option<Gpu>,
    /// Otherwise the card grows where it would run out, so that the whole need shows.
    pub has_limit: bool,
    /// The attempt that it is to improve on.
    parent: Option<usize>,
}

pub struct Attempt {
    /// Its changes have the effects that were measured.
    pub proposal: Proposal,
    pub outcome: Outcome,
    /// `None` if it failed.
    pub seen: Option<Seen>,
}

pub struct Solver {
    goal: Goal,
    pub attempts: Vec<Attempt>,
    /// The attempt that has come nearest.
    current: usize,
    /// The first rehearsal showed a problem that a safe edit of the source mends.
    pub has_safe_edits: bool,
    /// The first rehearsal failed, and this may let the program run at all.
    pub first_aid: Option<Change>,
    /// Changes that failed, or did not help.
    rejected: Vec<Change>,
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

impl Solver {
    pub fn new(goal: Goal) -> Self {
        Solver {
            goal,
            attempts: Vec::new(),
            current: 0,
            has_safe_edits: false,
            first_aid: None,
            rejected: Vec::new(),
        }
    }

    /// The first attempt that ran, against which the others are measured.
    pub fn first(&self) -> Option<&Attempt> {
        self.attempts.iter().find(|it| it.seen.is_some())
    }

    /// The attempt that is the answer so far, if one fits the card that was asked about.
    pub fn answer(&self) -> Option<usize> {
        let with = |outcome| {
            self.attempts.iter().rposition(|it| it.outcome == outcome && it.proposal.gpu.is_none())
        };
        with(Outcome::Fits).or_else(|| {
            self.attempts
                .iter()
                .position(|it| it.outcome == Outcome::OnlyJustFits && it.proposal.gpu.is_none())
        })
    }

    /// The answer, or else the attempt that came nearest.
    pub fn best(&self) -> usize {
        self.answer().unwrap_or(self.current)
    }

    fn margin(&self, capacity: u64) -> u64 {
        capacity / 100 * self.goal.margin
    }

    fn target(&self, seen: &Seen) -> u64 {
        seen.room.saturating_sub(self.margin(self.goal.capacity))
    }

    pub fn propose(&self) -> Option<Proposal> {
        let Some(last) = self.attempts.last() else { return Some(Proposal::default()) };
        let count = self.attempts.len();
        if let Some(change) = self.first_aid.clone().filter(|_| count == 1) {
            return Some(Proposal { changes: vec![change], ..Proposal::default() });
        }
        if last.outcome == Outcome::NeedsLimit && count < MOST_REHEARSALS {
            return Some(Proposal { has_limit: true, ..last.proposal.clone() });
        }
        let current = &self.attempts[self.current];
        let seen = current.seen.as_ref().filter(|_| last.proposal.gpu.is_none())?;
        if current.outcome == Outcome::Fits {
            let is_new =
                |it: &Proposal| self.attempts.iter().all(|old| old.proposal.changes != it.changes);
            return self
                .refinements(seen)
                .into_iter()
                .find(is_new)
                .filter(|_| count < USUAL_REHEARSALS);
        }
        // The last rehearsal is kept for a larger card.
        let next = self.next_change(seen).filter(|_| count + 1 < MOST_REHEARSALS);
        next.map(|change| self.adding(change))
            .or_else(|| self.on_larger_card(seen).filter(|_| count < MOST_REHEARSALS))
    }

    fn adding(&self, change: Change) -> Proposal {
        // Only a limit shows what a setting of the allocator's does.
        let has_limit = change.remedy == "allocator";
        let mut changes = self.attempts[self.current].proposal.changes.clone();
        let earlier = changes.iter().filter(|it| change.is_like(it)).map(|it| it.effect).max();
        changes.retain(|it| !change.replaces(it));
        changes
            .push(Change { effect: earlier.unwrap_or(Effect::Same).max(change.effect), ..change });
        Proposal { changes, has_limit, parent: Some(self.current), ..Proposal::default() }
    }

    fn is_open(&self, change: &Change) -> bool {
        // The Trainer's own flags and `--with accumulate` would change the results alike.
        let changed = self.attempts.iter().filter(|it| it.outcome == Outcome::ChangesResults);
        let mut changed = changed.filter_map(|it| it.proposal.changes.last());
        !self.rejected.iter().any(|it| it.is_like(change))
            && !changed.any(|it| it.remedy == change.remedy && change.with().is_some())
    }

    /// The candidates that would save enough to be worth a rehearsal, one for each remedy.
    fn candidates(&self, seen: &Seen, is_lossy: bool) -> Vec<Candidate> {
        let changes = &self.attempts[self.current].proposal.changes;
        let mut found: Vec<Candidate> = Vec::new();
        for one in candidates::list(seen, changes, self.target(seen)) {
            let saves = (one.estimate)(seen.peak).total() < seen.need() - seen.need() / LEAST_GAIN;
            let is_allowed = is_lossy || !one.change.effect.is_lossy();
            let is_first = found.iter().all(|it| it.change.remedy != one.change.remedy);
            if saves && is_allowed && is_first && self.is_open(&one.change) {
                found.push(one);
            }
        }
        found
    }

    fn next_change(&self, seen: &Seen) -> Option<Change> {
        let current = &self.attempts[self.current];
        let edits = Change { remedy: "fix", way: Way::Edits, effect: Effect::Same };
        if self.has_safe_edits && !current.proposal.has_edits() && self.is_open(&edits) {
            return Some(edits);
        }
        if current.outcome == Outcome::Leaks {
            return None;
        }
        let for_gaps = candidates::for_fragmentation(seen)
            .filter(|it| current.outcome == Outcome::Fragmented && self.is_open(it));
        if for_gaps.is_some() && seen.need() <= self.target(seen) {
            return for_gaps;
        }
        // Gaps that no setting closes need their room too.
        let target = self.target(seen).min(seen.need() - seen.need() / 16);
        let chosen = mildest(self.candidates(seen, self.goal.is_lossy), seen.peak, target);
        let rank = |it: &Candidate| (it.change.effect.is_lossy(), (it.estimate)(seen.peak).total());
        chosen.into_iter().min_by_key(rank).map(|it| it.change).or(for_gaps)
    }

    /// For an answer: cheaper forms of it that may fit too.
    fn refinements(&self, seen: &Seen) -> Vec<Proposal> {
        let proposal = &self.attempts[self.current].proposal;
        let slack = self.target(seen).saturating_sub(seen.need());
        let mut found = Vec::new();
        for (index, change) in proposal.changes.iter().enumerate().rev().skip(1) {
            if change.way != Way::Edits
                && self
                    .share_left_by(change)
                    .is_some_and(|left| seen.need() as f64 / left <= self.target(seen) as f64)
            {
                let mut changes = proposal.changes.clone();
                changes.remove(index);
                found.push(Proposal { changes, ..Proposal::default() });
            }
        }
        // Streamed weights may stay in what room is left, less some for the allocator's gaps.
        let streams_all =
            proposal.remedies().any(|it| it.id() == "stream" && it.value().is_empty());
        let kept = format!("{}MiB", slack / 4 * 3 / MIB);
        if let Ok(with) = With::new("stream", &kept)
            && streams_all
            && slack > seen.room / 8
        {
            found.push(self.adding(Change {
                remedy: "stream",
                way: Way::With(with),
                effect: Effect::Same,
            }));
        }
        found
    }

    /// The share of the need that was left when this change was first added.
    fn share_left_by(&self, change: &Change) -> Option<f64> {
        let added = self
            .attempts
            .iter()
            .find(|it| it.proposal.changes.last().is_some_and(|it| it.is_like(change)))?;
        let before = self.attempts[added.proposal.parent?].seen.as_ref()?;
        Some(added.seen.as_ref()?.need() as f64 / before.need().max(1) as f64)
    }

    fn on_larger_card(&self, seen: &Seen) -> Option<Proposal> {
        let current = &self.attempts[self.current];
        (self.answer().is_none() && current.outcome != Outcome::Leaks).then_some(())?;
        let has_room = |gpu: &Gpu| {
            seen.reserved.max(seen.need() + self.margin(gpu.capacity)) + gpu.context <= gpu.capacity
        };
        let larger = GPUS
            .into_iter()
            .filter(|it| it.is_worth_suggesting() && it.capacity > self.goal.capacity);
        let gpu = larger.filter(has_room).min_by_key(|it| it.capacity)?;
        Some(Proposal {
            changes: current.proposal.changes.clone(),
            gpu: Some(gpu),
            has_limit: true,
            parent: None,
        })
    }

    /// What `--lossy` would try next, if nothing fits without it.
    pub fn lossy_changes(&self) -> Vec<Change> {
        let current = &self.attempts[self.current];
        let Some(seen) = current
            .seen
            .as_ref()
            .filter(|_| !self.goal.is_lossy && current.outcome != Outcome::Leaks)
        else {
            return Vec::new();
        };
        let tried = self.attempts.iter().filter(|it| it.outcome == Outcome::ChangesResults);
        let tried = tried.filter_map(|it| it.proposal.changes.last().cloned());
        let untried = self.candidates(seen, true).into_iter().map(|it| it.change);
        tried.chain(untried.filter(|it| it.effect.is_lossy())).collect()
    }

    /// Takes in the rehearsal of a proposal. `seen` is `None` if it failed, and not for memory.
    pub fn read(&mut self, mut proposal: Proposal, seen: Option<Seen>) -> &Attempt {
        let outcome = seen.as_ref().map_or(Outcome::Failed, |seen| self.judge(&mut proposal, seen));
        let (index, is_on_this_card) = (self.attempts.len(), proposal.gpu.is_none());
        let is_repeat = self.attempts.last().is_some_and(|it| it.outcome == Outcome::NeedsLimit)
            && proposal.has_limit;
        let is_refused = is_repeat && !matches!(outcome, Outcome::Fits | Outcome::OnlyJustFits);
        self.attempts.push(Attempt { proposal, outcome, seen });
        if is_on_this_card && is_refused {
            // The rehearsal before this one had the same changes and no limit, and so shows more.
            self.attempts[index - 1].outcome = Outcome::Fragmented;
            self.keep_or_reject(index - 1);
        } else if is_on_this_card && outcome != Outcome::NeedsLimit {
            self.keep_or_reject(index);
        }
        &self.attempts[index]
    }

    /// Makes an attempt the current one if it is an improvement.
    fn keep_or_reject(&mut self, index: usize) {
        use Outcome::*;
        let (attempt, current) = (&self.attempts[index], &self.attempts[self.current]);
        let has_gained =
            current.seen.as_ref().zip(attempt.seen.as_ref()).is_some_and(|(before, after)| {
                let needs_less = after.need() < before.need() - before.need() / LEAST_GAIN;
                after.progress != Progress::RanOut
                    && (needs_less || (before.overflowed && !after.overflowed))
            });
        let is_better = match (current.outcome, attempt.outcome) {
            (_, Fits) | (Leaks | Failed, OnlyJustFits | TooLarge | Fragmented) => true,
            (Failed, Leaks) => true,
            (Fits, _) => false,
            (_, OnlyJustFits | TooLarge | Fragmented | Leaks) => has_gained,
            _ => false,
        };
        match is_better {
            true => {
                self.current = index;
                // With less to place, the allocator's setting may be enough after all.
                self.rejected.retain(|it| it.remedy != "allocator");
            }
            false => self.rejected.extend(attempt.proposal.changes.last().cloned()),
        }
    }

    fn judge(&self, proposal: &mut Proposal, seen: &Seen) -> Outcome {
        let first = self.first().and_then(|it| it.seen.as_ref()).unwrap_or(seen);
        let has_stopped_early =
            matches!(seen.progress, Progress::OutOfTime | Progress::FailedAfterShortLoop);
        if has_stopped_early && seen.progress != first.progress {
            return Outcome::Failed;
        }
        if seen.progress == Progress::RanOut {
            return Outcome::TooLarge;
        }
        let before = proposal.parent.and_then(|it| self.attempts[it].seen.as_ref());
        if let Some((change, before)) = proposal.changes.last_mut().zip(before) {
            let Some(effect) = comparison::effect(change, before, seen) else {
                return Outcome::DoesLess;
            };
            change.effect = effect;
        }
        let margin = self.margin(proposal.gpu.map_or(self.goal.capacity, |it| it.capacity));
        match () {
            () if proposal.effect().is_lossy() && !self.goal.is_lossy => Outcome::ChangesResults,
            () if seen.host > first.host
                && seen.host_limit.is_some_and(|limit| seen.host > limit) =>
            {
                Outcome::HostTooSmall
            }
            () if seen.progress == Progress::Leaking => Outcome::Leaks,
            () if !seen.overflowed && seen.need() + margin <= seen.room => Outcome::Fits,
            () if !seen.overflowed => Outcome::OnlyJustFits,
            () if seen.need() > seen.room => Outcome::TooLarge,
            () if seen.survey.convolves && !proposal.has_limit => Outcome::NeedsLimit,
            () => Outcome::Fragmented,
        }
    }
}

/// The cheapest candidates that together are estimated to reach the target, or all if none do.
///
/// They are added in order until the estimate fits, and then each earlier one is dropped if it is
/// not needed.
fn mildest(mut all: Vec<Candidate>, peak: Peak, target: u64) -> Vec<Candidate> {
    let fits = |some: &mut dyn Iterator<Item = &Candidate>| {
        some.fold(peak, |peak, it| (it.estimate)(peak)).total() <= target
    };
    let Some(count) = (1..=all.len()).find(|&count| fits(&mut all[..count].iter())) else {
        return all;
    };
    all.truncate(count);
    for index in (0..count - 1).rev() {
        if fits(&mut all.iter().enumerate().filter(|it| it.0 != index).map(|it| it.1)) {
            all.remove(index);
        }
    }
    all
}
