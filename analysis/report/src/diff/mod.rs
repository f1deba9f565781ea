//! Two runs, or two steps, side by side: their findings and versions, by role and by call site.

mod findings;
mod gate;
mod sites;
mod versions;

use serde::Serialize;
use serde_json::json;
use whyoom_model::{
    digest::{Group, Moment, Role},
    live_set::LiveSet,
    run::Run,
};
use whyoom_trace::{Position, Result};

pub use self::gate::Gate;
use self::{findings::Findings, sites::Sites, versions::Version};
use crate::{
    document::{Document, Format},
    report::Report,
    words::{self, change, code, size},
};

#[derive(Clone, Default, Serialize)]
pub struct Difference {
    pub name: String,
    pub before: u64,
    pub after: u64,
}

impl Difference {
    fn row(&self, name: String) -> [String; 4] {
        [name, size(self.before), size(self.after), change(self.before, self.after)]
    }
}

pub struct Diff {
    pub gate: Option<Gate>,
    pub verdicts: [String; 2],
    pub findings: Findings,
    pub versions: Vec<Version>,
    pub totals: Vec<Difference>,
    pub roles: Vec<Difference>,
    /// `None` if either trace lacks that moment's blocks.
    pub sites: Option<Sites>,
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

    /// The side's moment, and its live blocks by site. A thinned trace without that step's events
    /// gives the run's peak instead, and no blocks.
    fn moment(&self) -> Result<(Moment, Option<Vec<Group>>)> {
        let Some(device) = self.run.digest.devices.first() else {
            return Ok((Moment::default(), Some(Vec::new())));
        };
        let step =
            self.step.and_then(|index| device.steps.iter().rfind(|step| step.index <= index));
        let position: Position = step.map_or(device.peak.position, |step| step.peak_at);
        if !self.run.has_events(position..position) {
            return Ok((device.peak.clone(), None));
        }
        let live = LiveSet::at(&self.run.stages, device.device, position)?;
        let groups = live.groups(|_| true, usize::MAX, |alive| alive.block.site);
        Ok((live.moment(), Some(groups.into_iter().map(|(_, group)| group).collect())))
    }
}

impl Diff {
    pub fn new(before: &Side, after: &Side) -> Result<Self> {
        let ((first, first_sites), (second, second_sites)) = (before.moment()?, after.moment()?);
        let difference =
            |name: &str, before, after| Difference { name: name.into(), before, after };
        let roles = Role::ALL
            .map(|one| difference(words::role(one), first.breakdown[one], second.breakdown[one]));
        let totals = [
            difference("allocated", first.allocated, second.allocated),
            difference("reserved", first.reserved, second.reserved),
        ];
        let present = |one: &Difference| one.before > 0 || one.after > 0;
        let digests = [&before.run.digest, &after.run.digest];
        Ok(Diff {
            gate: None,
            verdicts: [before.describe(&first), after.describe(&second)],
            findings: Findings::new(digests),
            versions: versions::changed(digests),
            totals: totals.into_iter().filter(present).collect(),
            roles: roles.into_iter().filter(present).collect(),
            sites: first_sites
                .zip(second_sites)
                .map(|(first, second)| Sites::new([&first, &second])),
        })
    }

    pub fn document(&self) -> Document {
        let mut out = Document::default();
        if let Some(gate) = &self.gate {
            out.heading(gate.headline());
            out.text(&gate.reason);
        }
        let verdicts = ["Before", "After"].into_iter().zip(self.verdicts.clone());
        out.labelled(verdicts.chain(self.findings.lines()));
        versions::write(&self.versions, &mut out);
        out.table(
            ["At the peak", "Before", "After", "Change"],
            self.totals.iter().chain(&self.roles).map(|one| one.row(one.name.clone())),
        );
        match &self.sites {
            Some(sites) => out.table(["Call site", "Before", "After", "Change"], sites.rows()),
            None => out.text(format!(
                "Call sites are not compared, as a trace was thinned too far. A larger {} keeps them.",
                code("--max-size")
            )),
        }
        out
    }

    pub fn render(&self, format: Format) -> String {
        let json = || {
            json!({
                "schema": 1, "gate": self.gate, "verdicts": self.verdicts,
                "findings": self.findings.json(), "versions": self.versions,
                "totals": self.totals, "categories": self.roles,
                "sites": self.sites.as_ref().map_or(&[][..], |sites| &sites.largest),
                "other_sites": self.sites.as_ref().and_then(|sites| sites.rest.as_ref()),
            })
        };
        format.render(|| self.document(), json)
    }
}
