//! The answer of `whyoom solve`: a command to paste, or how near the search came.

use serde_json::{Value, json};
use whyoom_model::digest::Digest;
use whyoom_remedies::{Facts, Remedy, With};
use whyoom_semantics::Framework;
use whyoom_solver::{Attempt, Change, Effect, Progress, Seen, Solver, Way};
use whyoom_trace::AttemptOutcome as Outcome;

use super::{attempts, costs::Costs};
use crate::{
    document::{Document, Format, Part},
    rehearsal, wording,
    words::{code, size},
};

const MOST_OFFERS: usize = 3;

pub struct Answer<'a> {
    pub solver: &'a Solver,
    /// Of the best rehearsal, as the next four are.
    pub digest: &'a Digest,
    /// The values for `--with`, and the program with its arguments.
    pub with: Vec<String>,
    pub command: Vec<String>,
    /// Both, as a shell takes them.
    pub line: String,
    pub patch: Option<Patch>,
    /// The file that the best rehearsal was written to.
    pub trace: String,
    pub was_interrupted: bool,
}

/// The safe edits, and the command that makes them.
pub struct Patch {
    pub diff: String,
    pub command: String,
}

/// Such as `--batch 4 --accum 8`, or `--with offload`.
fn as_flags(change: &Change) -> String {
    let words = change.settings().iter().flat_map(|it| it.words());
    code(
        &change
            .with()
            .map_or_else(|| words.collect::<Vec<_>>().join(" "), |it| format!("--with {it}")),
    )
}

impl Answer<'_> {
    pub fn render(&self, format: Format) -> String {
        format.render(|| self.document(), || self.json())
    }

    fn best(&self) -> &Attempt {
        &self.solver.attempts[self.solver.best()]
    }

    /// The first rehearsal and the best one.
    fn seen(&self) -> Option<(&Seen, &Seen)> {
        self.solver.first()?.seen.as_ref().zip(self.best().seen.as_ref())
    }

    fn document(&self) -> Document {
        let mut out = Document::default();
        let Some((first, best)) = self.seen() else { return out };
        match self.solver.answer() {
            Some(_) if self.best().proposal.changes.is_empty() => {
                out.text(format!(
                    "It fits as it is: it needs {}, and the card has {}.",
                    size(best.allocated),
                    size(best.room)
                ));
            }
            Some(_) => self.write_solution(first, best, &mut out),
            None => self.write_failure(first, best, &mut out),
        }
        // The report's range is wider than the margin if made-up values decided something.
        let tops = self.digest.devices.iter().filter_map(|it| rehearsal::range(self.digest, it));
        let is_within_error = tops.map(|[_, high]| high).max() > Some(best.room);
        let outcome = self.best().outcome;
        if outcome == Outcome::OnlyJustFits || (outcome == Outcome::Fits && is_within_error) {
            out.text("That leaves little to spare, so a real card may still run out.");
        }
        if self.best().outcome != Outcome::Fits {
            self.write_offers(&mut out);
        }
        if self.was_interrupted {
            out.text("The search was interrupted, so there may be a better answer.");
        }
        let reach = if self.solver.answer().is_some() {
            rehearsal::reach_in_brief(self.digest)
        } else {
            String::new()
        };
        out.text(format!(
            "{reach}The rehearsal's report: {}",
            code(&format!("whyoom report {}", self.trace))
        ));
        out
    }

    fn need(&self, first: &Seen) -> String {
        let (need, room) = (size(first.allocated), size(first.room));
        match self.solver.first().map_or(Outcome::Unknown, |it| it.outcome) {
            _ if self.solver.attempts[0].outcome == Outcome::Failed => "It fails as it is.".into(),
            Outcome::Fits => format!("The card has {room}."),
            Outcome::Leaks => format!("It leaks, and so would fill the card's {room}."),
            Outcome::Fragmented | Outcome::NeedsLimit => format!(
                "It needs {need}, and the allocator's gaps take the rest of the card's {room}."
            ),
            _ if first.allocated <= first.room => {
                format!("It needs {need}, which is too near the card's {room}.")
            }
            _ => format!("It needs {need}, and the card has {room}."),
        }
    }

    fn write_solution(&self, first: &Seen, best: &Seen, out: &mut Document) {
        let proposal = &self.best().proposal;
        let results = match proposal.effect() {
            Effect::Same if self.may_count_batches() => {
                "Each step keeps its results, but for rounding"
            }
            Effect::Same => "It keeps the results, but for rounding",
            Effect::Equivalent(_) => "It keeps the results, but for what is noted below",
            Effect::Changed(_) => "It changes the results",
        };
        out.text(format!(
            "{} This was rehearsed, and fits in {}. {results}:",
            self.need(first),
            size(best.allocated)
        ));
        self.write_commands(out);
        let notes = [self.notes(), Costs::new(first, best).sentences()].concat();
        if !notes.is_empty() {
            out.text(notes.join(" "));
        }
        let edits: Vec<(&With, String)> =
            proposal.remedies().map(|it| (it, self.without_whyoom(it))).collect();
        if edits.iter().any(|it| !it.1.is_empty()) {
            out.text("To make it permanent, edit the program as follows, and rehearse that:");
            let keep = |with| {
                format!(
                    "No simple edit does what {} does, so keep that.",
                    code(&format!("--with {with}"))
                )
            };
            out.bullets(
                edits
                    .into_iter()
                    .map(|(with, edit)| if edit.is_empty() { keep(with) } else { edit })
                    .collect(),
            );
        }
    }

    fn write_commands(&self, out: &mut Document) {
        let edit = self.patch.iter().map(|it| it.command.as_str());
        out.0.push(Part::Code(edit.chain([self.line.as_str()]).collect::<Vec<_>>().join("\n")));
        if let Some(patch) = &self.patch {
            out.text("The first command makes these edits:");
            out.0.push(Part::Code(patch.diff.clone()));
        }
    }

    /// Whether a flag has made the batches smaller, and the rehearsal did not see how many there are.
    fn may_count_batches(&self) -> bool {
        let is_batch_flag =
            |it: &Change| matches!(it.remedy, "accumulate" | "batch-size") && it.with().is_none();
        let is_cut = self.best().seen.as_ref().is_some_and(|it| it.progress != Progress::Whole);
        is_cut
            && self.best().proposal.changes.iter().any(is_batch_flag)
            && !self.digest.uses(Framework::Trainer)
    }

    /// The limits of "it keeps the results".
    fn notes(&self) -> Vec<String> {
        let effects = self.best().proposal.changes.iter().filter_map(|it| it.effect.sentence());
        let length = "If the program counts its length in batches, and not in epochs or steps of the optimizer, raise that number too.";
        let mut notes: Vec<String> =
            effects.chain(self.may_count_batches().then_some(length)).map(Into::into).collect();
        notes.dedup();
        notes
    }

    /// The edit that does about the same as a remedy. Empty if there is no simple one.
    fn without_whyoom(&self, with: &With) -> String {
        let (Some(remedy), Some(device)) = (Remedy::called(with.id()), self.digest.devices.first())
        else {
            return String::new();
        };
        let facts = Facts::of(self.digest, device);
        if !facts.has_own_code() && remedy.id != "allocator" {
            return String::new();
        }
        match remedy.run_time.as_ref().and_then(|it| it.edit) {
            Some(edit) => edit(&facts, with.value()),
            None => (remedy.words)(&facts, with.value()),
        }
    }

    fn write_failure(&self, first: &Seen, best: &Seen, out: &mut Document) {
        let nearest = match self.best().proposal.changes.is_empty()
            || self.best().outcome == Outcome::Leaks
        {
            true => String::new(),
            false => format!(" The nearest needs {}.", size(best.allocated)),
        };
        out.text(format!("{} Nothing that was tried fits.{nearest}", self.need(first)));
        attempts::table(&attempts::records(self.solver), out);
        if self.best().outcome == Outcome::Leaks
            && let Some(leak) = whyoom_rules::find(self.digest, None)
                .iter()
                .map(wording::describe)
                .find(|it| it.kind.is_growth())
        {
            out.text(format!(
                "No remedy outlasts a leak, so mend that first. {}. {}",
                leak.title, leak.fix
            ));
        }
        if let Some(gpu) = self.smallest_gpu() {
            out.text(format!(
                "The smallest card that was seen to do is the {gpu}, with this command:"
            ));
            self.write_commands(out);
        }
    }

    fn write_offers(&self, out: &mut Document) {
        let offer =
            |it: &Change| format!("{}. {}", as_flags(it), it.effect.sentence().unwrap_or_default());
        let offers: Vec<String> =
            self.solver.lossy_changes().iter().take(MOST_OFFERS).map(offer).collect();
        if !offers.is_empty() {
            out.text("To save more, run this again with `--lossy` after `solve`. It then tries changes like these:");
            out.bullets(offers);
        }
    }

    fn smallest_gpu(&self) -> Option<&'static str> {
        let fits = |it: &&Attempt| matches!(it.outcome, Outcome::Fits | Outcome::OnlyJustFits);
        self.solver.attempts.iter().filter(fits).find_map(|it| it.proposal.gpu).map(|it| it.name)
    }

    fn change_json(&self, change: &Change) -> Value {
        let instruction = match &change.way {
            Way::Edits => {
                format!("Run {}.", code(self.patch.as_ref().map_or("whyoom fix", |it| &it.command)))
            }
            _ => format!("Pass {}.", as_flags(change)),
        };
        json!({
            "id": change.remedy, "instruction": instruction,
            "changes_results": change.effect.is_lossy(), "effect": change.effect.sentence(),
            "permanent": change.with().map(|it| self.without_whyoom(it)).filter(|it| !it.is_empty()),
        })
    }

    fn json(&self) -> Value {
        let changes = |all: &[Change]| all.iter().map(|it| self.change_json(it)).collect::<Value>();
        let (seen, fits) = (self.seen(), self.solver.answer().is_some());
        json!({
            "fits": fits,
            "with": self.with, "command": self.command,
            "patch": self.patch.as_ref().map(|it| &it.diff),
            "changes": changes(&self.best().proposal.changes),
            "demand": seen.map(|it| it.0.allocated), "room": seen.map(|it| it.0.room),
            "peak_allocated": seen.map(|it| it.1.allocated),
            "costs": seen.map(|(first, best)| Costs::new(first, best).json()),
            "rehearsals": self.solver.attempts.len(),
            "attempts": attempts::json(&attempts::records(self.solver)),
            "smallest_gpu": self.smallest_gpu(),
            "lossy_changes": changes(&if fits { Vec::new() } else { self.solver.lossy_changes() }),
            "notes": self.notes(),
            "interrupted": self.was_interrupted,
        })
    }
}
