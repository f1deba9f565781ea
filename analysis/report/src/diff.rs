//! Two runs, or two steps, side by side: by role and by call site.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;
use whyoom_model::{
    digest::{Group, Moment, Role},
    run::Run,
};
use whyoom_trace::{Position, Result};

use crate::{
    document::{Document, Format},
    inspect,
    report::Report,
    words::{self, change, code, size},
};

const MOST_SITES: usize = 12;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Difference {
    pub name: String,
    pub before: u64,
    pub after: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Diff {
    pub totals: Vec<Difference>,
    pub roles: Vec<Difference>,
    pub sites: Vec<Difference>,
    pub verdicts: [String; 2],
}

/// One side of a comparison: a run's main device, at the peak of one step, or with no step, of the
/// whole run.
pub struct Side<'a> {
    pub run: &'a Run,
    pub step: Option<u64>,
}

impl Side<'_> {
    fn describe(&self, moment: &Moment) -> String {
        let digest = &self.run.digest;
        let when = words::when(digest, moment);
        match self.step {
            None => format!("{}. The peak is {when}.", Report::new(digest, None).headline),
            step if step == moment.step => format!("The step's peak, {when}."),
            Some(step) => format!(
                "This trace does not keep {} by itself. Shown is the peak {when}.",
                words::step(step)
            ),
        }
    }

    /// The side's moment, and its live blocks in groups. A thinned trace without that step's events
    /// gives the run's peak instead.
    fn moment(&self) -> Result<(Moment, Vec<Group>)> {
        let digest = &self.run.digest;
        let Some(device) = digest.devices.first() else {
            return Ok(Default::default());
        };
        let step =
            self.step.and_then(|index| device.steps.iter().rfind(|step| step.index <= index));
        let position: Position = step.map_or(device.peak.position, |step| step.peak_at);
        if !self.run.has_events(position..position) {
            return Ok((device.peak.clone(), device.peak.sites.clone()));
        }
        let inspection = inspect::at(&self.run.stages, device.device, position)?;
        Ok((inspection.moment, inspection.rows.into_iter().map(|row| row.group).collect()))
    }
}

/// Joins a site that is only in the first run with one of the same label that is only in the
/// second. They are one line, whose text was edited.
fn join_edited_lines(sites: impl Iterator<Item = Difference>) -> Vec<Difference> {
    let (new, mut sites): (Vec<_>, Vec<_>) = sites.partition(|one| one.before == 0);
    let gone = sites.iter().enumerate().filter(|(_, one)| one.after == 0);
    let mut gone: BTreeMap<_, _> = gone.map(|(index, one)| (one.name.clone(), index)).collect();
    for one in new {
        match gone.remove(&one.name) {
            Some(index) => sites[index].after = one.after,
            None => sites.push(one),
        }
    }
    sites
}

impl Diff {
    pub fn new(before: &Side, after: &Side) -> Result<Self> {
        let ((first, first_sites), (second, second_sites)) = (before.moment()?, after.moment()?);
        let difference =
            |name: &str, before, after| Difference { name: name.into(), before, after };
        // A fix may move lines, so sites are matched by their source text, module and operator, and
        // not by line number.
        let mut sites: BTreeMap<_, Difference> = BTreeMap::new();
        for (is_after, group) in first_sites
            .iter()
            .map(|one| (false, one))
            .chain(second_sites.iter().map(|one| (true, one)))
        {
            let place = &group.place;
            let line = place.innermost().map(|frame| {
                if frame.source.is_empty() { frame.label() } else { frame.source.to_string() }
            });
            let entry = sites
                .entry((line, &place.module, &place.op))
                .or_insert_with(|| difference(&words::place(place), 0, 0));
            *(if is_after { &mut entry.after } else { &mut entry.before }) += group.bytes;
        }
        let mut sites = join_edited_lines(sites.into_values());
        sites.retain(|one| one.before != one.after);
        sites.sort_by_key(|one| std::cmp::Reverse(one.before.abs_diff(one.after)));
        sites.truncate(MOST_SITES);
        let roles = Role::ALL
            .map(|one| difference(words::role(one), first.breakdown[one], second.breakdown[one]));
        let totals = [
            difference("allocated", first.allocated, second.allocated),
            difference("reserved", first.reserved, second.reserved),
        ];
        let present = |one: &Difference| one.before > 0 || one.after > 0;
        Ok(Diff {
            totals: totals.into_iter().filter(present).collect(),
            roles: roles.into_iter().filter(present).collect(),
            sites,
            verdicts: [before.describe(&first), after.describe(&second)],
        })
    }

    pub fn document(&self) -> Document {
        let row = |name: String, one: &Difference| {
            [name, size(one.before), size(one.after), change(one.before, one.after)]
        };
        let mut out = Document::default();
        out.labelled([("Before", self.verdicts[0].clone()), ("After", self.verdicts[1].clone())]);
        out.table(
            ["At the peak", "Before", "After", "Change"],
            self.totals.iter().chain(&self.roles).map(|one| row(one.name.clone(), one)),
        );
        out.table(
            ["Call site", "Before", "After", "Change"],
            self.sites.iter().map(|one| row(code(&one.name), one)),
        );
        out
    }

    pub fn render(&self, format: Format) -> String {
        let json = || {
            json!({
                "schema": 1, "verdicts": self.verdicts, "totals": self.totals,
                "categories": self.roles, "sites": self.sites,
            })
        };
        format.render(|| self.document(), json)
    }
}
