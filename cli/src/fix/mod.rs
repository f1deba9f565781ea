//! `whyoom fix`: chooses among the engine's edits, and prints or writes them.

mod compare;
mod verify;

use std::fs;

use whyoom_report::{Report, words};
use whyoom_rules::Kind;

use crate::{
    arguments::Fix,
    edits::{self, Edit, EditedFile},
    files,
    host::Host,
    terminal::{Result, print, say},
};

/// The exit status when there is no patch.
const NOTHING_TO_OFFER: i64 = 1;

/// An edit, and the kind of finding that it is for.
#[derive(Clone)]
struct Offer {
    kind: Kind,
    edit: Edit,
}

impl Offer {
    /// Such as "graph-retained: train.py:12 adds .detach()".
    fn describe(&self) -> String {
        let file = self.edit.file.file_name().unwrap_or_default().display();
        format!("{}: {file}:{} {}", words::kind(self.kind), self.edit.line, self.edit.what)
    }
}

fn combine(host: &dyn Host, offers: &[Offer]) -> Result<Option<Vec<EditedFile>>> {
    edits::combine(host, &offers.iter().map(|offer| &offer.edit).collect::<Vec<_>>())
}

pub fn fix(host: &dyn Host, options: Fix) -> Result<i64> {
    let run = files::only_run(&options.file)?;
    let findings = Report::new(&run.digest, None).findings;
    let proposals = edits::propose(host, &run, &findings, false)?;
    let (mut offers, has_any) = (Vec::<Offer>::new(), proposals.edits.iter().any(Option::is_some));
    let chosen = edits::choose(host, &proposals.edits, options.with_unsafe)?;
    for (index, (finding, edit)) in findings.iter().zip(&proposals.edits).enumerate() {
        let Some(edit) = edit else {
            say(&format!("{}: no edit; the report says what to do.", words::kind(finding.kind)));
            continue;
        };
        let offer = Offer { kind: finding.kind, edit: edit.clone() };
        let (what, risk) = (offer.describe(), offer.edit.risk.clone());
        if !risk.is_empty() && !options.with_unsafe {
            say(&format!(
                "{what}. Left out as unsafe, since {risk}. `--unsafe --verify` tries it."
            ));
        } else if !chosen.contains_key(&index) {
            say(&format!("{what}. Left out, since an edit above changes the same place."));
        } else {
            say(&if risk.is_empty() {
                format!("{what}. Safe.")
            } else {
                format!("{what}. Unsafe, since {risk}.")
            });
            offers.push(offer);
        }
    }
    if offers.is_empty() {
        say(if has_any {
            "no edit is known to be safe, so there is no patch."
        } else {
            "there is no edit to offer for the files under this folder."
        });
        return Ok(NOTHING_TO_OFFER);
    }
    if options.verify {
        let script = proposals
            .script
            .ok_or("the trace's script is not under this folder, so it is not run")?;
        offers = verify::those_that_pass(host, &options, &run, &findings, &script, offers)?;
        if offers.is_empty() {
            say("no edit passed, and nothing was changed.");
            return Ok(NOTHING_TO_OFFER);
        }
    }
    let edited = combine(host, &offers)?.unwrap_or_default();
    let patch: Vec<u8> = edited.iter().flat_map(|file| file.patch.clone()).collect();
    print(&patch)?;
    if options.apply {
        edited.iter().try_for_each(apply)?;
    }
    Ok(0)
}

fn apply(file: &EditedFile) -> Result<()> {
    let path = &file.path;
    let problem = |error| files::io_problem(path, &error);
    if fs::read(path).map_err(problem)? != file.original {
        return Err(files::about(path, "this has changed meanwhile; record it again"));
    }
    let permissions = fs::metadata(path).map_err(problem)?.permissions();
    files::write(path, &file.edited, &[])?;
    fs::set_permissions(path, permissions).map_err(problem)?;
    say(&format!("wrote {}.", files::relative(path).display()));
    Ok(())
}
