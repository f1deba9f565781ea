//! The search: it adds one change at a time, keeps it if the rehearsal needs less, and stops when
//! one fits.

use whyoom_projection::gpus::{GPUS, Gpu};
use whyoom_remedies::With;
use whyoom_trace::AttemptOutcome as Outcome;

use crate::{
    attempt::{Attempt, Proposal, judge},
    candidates::{self, Candidate},
    change::{Change, Effect, Way},
    peak::Peak,
    seen::{Progress, Seen},
};

pub const MOST_REHEARSALS: usize = 12;
/// An answer is refined only while there have been fewer rehearsals than this.
const USUAL_REHEARSALS: usize = 8;
/// A change must save one part in this many of the peak, to be tried and to be kept.
const LEAST_GAIN: u64 = 100;
/// Where gaps that no setting closes are in the way, the search saves one part in this many more.
const ROOM_FOR_GAPS: u64 = 16;
const MIB: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub struct Goal {
    pub capacity: u64,
    /// The share of a card that is to stay free, in percent.
    pub margin: u64,
    /// Changes of the results are allowed.
    pub is_lossy: bool,
}

pub struct Solver {
    goal: Goal,
    pub attempts: Vec<Attempt>,
    /// The attempt that has come nearest.
    current: usize,
    /// The first rehearsal showed a problem that a safe edit of the source mends.
    pub has_safe_edits: bool,
    /// The user's own `--with`.
    given: Vec<Change>,
    /// The first rehearsal failed, and this may let the program run at all.
    pub to_run_at_all: Option<Change>,
    /// Changes that failed, or did not help.
    rejected: Vec<Change>,
}

impl Solver {
    pub fn new(goal: Goal, given: &[With]) -> Self {
        Solver {
            goal,
            attempts: Vec::new(),
            current: 0,
            has_safe_edits: false,
            given: given.iter().filter_map(Change::given).collect(),
            to_run_at_all: None,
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
        let as_given = Proposal { changes: self.given.clone(), ..Proposal::default() };
        let Some(last) = self.attempts.last() else { return Some(as_given) };
        let count = self.attempts.len();
        if let Some(change) = self.to_run_at_all.clone().filter(|_| count == 1) {
            return Some(Proposal {
                changes: [as_given.changes, vec![change]].concat(),
                ..as_given
            });
        }
        if last.outcome == Outcome::NeedsLimit && count < MOST_REHEARSALS {
            return Some(Proposal { has_limit: true, ..last.proposal.clone() });
        }
        if last.outcome == Outcome::CutShort && count < MOST_REHEARSALS {
            return Some(Proposal { runs_whole: true, ..last.proposal.clone() });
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
        Proposal {
            changes,
            has_limit,
            parent: Some(self.current),
            ..self.attempts[self.current].proposal.clone()
        }
    }

    fn is_rejected(&self, change: &Change) -> bool {
        self.rejected.iter().any(|it| it.is_like(change))
    }

    /// What a rehearsal has shown such a change to do, if that was worse than foreseen. The Trainer's
    /// own flags and `--with accumulate` are the same setting.
    fn learnt_effect(&self, change: &Change) -> Option<Effect> {
        let changed = self.attempts.iter().filter(|it| it.outcome == Outcome::ChangesResults);
        let is_same = |it: &&Change| {
            it.is_like(change)
                || [it.remedy, change.remedy] == ["accumulate"; 2] && change.with().is_some()
        };
        changed.filter_map(|it| it.proposal.changes.last()).find(is_same).map(|it| it.effect)
    }

    /// The candidates that would save enough to be worth a rehearsal, one for each remedy. Among
    /// those with the same effect on results, the program's own flags come first.
    fn candidates(&self, seen: &Seen, is_lossy: bool) -> Vec<Candidate> {
        let changes = &self.attempts[self.current].proposal.changes;
        let mut all = candidates::list(seen, changes, self.target(seen));
        for one in &mut all {
            one.change.effect = self.learnt_effect(&one.change).unwrap_or(one.change.effect);
        }
        all.sort_by_key(|it| (it.change.effect.rank(), it.change.settings().is_empty()));
        let mut found: Vec<Candidate> = Vec::new();
        for one in all {
            let saves = (one.estimate)(seen.peak).total() < seen.need() - seen.need() / LEAST_GAIN;
            let is_allowed = is_lossy || !one.change.effect.is_lossy();
            let is_first = found.iter().all(|it| it.change.remedy != one.change.remedy);
            if saves && is_allowed && is_first && !self.is_rejected(&one.change) {
                found.push(one);
            }
        }
        found
    }

    fn next_change(&self, seen: &Seen) -> Option<Change> {
        let current = &self.attempts[self.current];
        let edits = Change { remedy: "fix", way: Way::Edits, effect: Effect::Same };
        if self.has_safe_edits && !current.proposal.has_edits() && !self.is_rejected(&edits) {
            return Some(edits);
        }
        if current.outcome == Outcome::Leaks {
            return None;
        }
        let for_gaps = candidates::for_fragmentation(seen)
            .filter(|it| current.outcome == Outcome::Fragmented && !self.is_rejected(it));
        if for_gaps.is_some() && seen.need() <= self.target(seen) {
            return for_gaps;
        }
        let target = self.target(seen).min(seen.need() - seen.need() / ROOM_FOR_GAPS);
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
            // Beside `save-on-host`, checkpointing saves more in transfers than it costs.
            let saves_transfers = change.remedy == "checkpoint"
                && proposal.changes.iter().any(|it| it.remedy == "save-on-host");
            if change.way != Way::Edits
                && !saves_transfers
                && self
                    .share_left_by(change)
                    .is_some_and(|left| seen.need() as f64 / left <= self.target(seen) as f64)
            {
                let mut changes = proposal.changes.clone();
                changes.remove(index);
                found.push(Proposal { changes, parent: None, ..proposal.clone() });
            }
        }
        // Streamed weights may stay in what room is left, less a quarter for the allocator's gaps.
        // Under an eighth of the card is not worth a rehearsal.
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
        Some(Proposal { gpu: Some(gpu), has_limit: true, parent: None, ..current.proposal.clone() })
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
        let all = self.candidates(seen, true).into_iter().map(|it| it.change);
        all.filter(|it| it.effect.is_lossy()).collect()
    }

    /// Takes in the rehearsal of a proposal. `seen` is `None` if it failed, and not for memory.
    pub fn read(&mut self, mut proposal: Proposal, seen: Option<Seen>) -> &Attempt {
        let outcome = seen.as_ref().map_or(Outcome::Failed, |seen| {
            let first = self.first().and_then(|it| it.seen.as_ref()).unwrap_or(seen);
            let before = proposal.parent.and_then(|it| self.attempts[it].seen.as_ref());
            let margin = self.margin(proposal.gpu.map_or(self.goal.capacity, |it| it.capacity));
            judge(&mut proposal, seen, first, before, margin)
        });
        let (index, is_on_this_card) = (self.attempts.len(), proposal.gpu.is_none());
        let is_repeat = self.attempts.last().is_some_and(|it| it.outcome == Outcome::NeedsLimit)
            && proposal.has_limit;
        let is_refused = is_repeat && !matches!(outcome, Outcome::Fits | Outcome::OnlyJustFits);
        self.attempts.push(Attempt { proposal, outcome, seen });
        if is_on_this_card && is_refused {
            // The rehearsal before this one had the same changes and no limit, and so shows more.
            self.attempts[index - 1].outcome = Outcome::Fragmented;
            self.keep_or_reject(index - 1);
        } else if is_on_this_card && !matches!(outcome, Outcome::NeedsLimit | Outcome::CutShort) {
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
            // It comes again among the lossy candidates.
            false if attempt.outcome == ChangesResults => {}
            false if index == 0 => {}
            false => self.rejected.extend(attempt.proposal.changes.last().cloned()),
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
