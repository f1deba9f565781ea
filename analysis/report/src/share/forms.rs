//! The wrappers in which a trace travels: a page, a capsule and a forum post.

use whyoom_model::digest::Digest;
use whyoom_trace::{Bytes, Error, Result, capsule, page};

use super::shareable::Shareable;
use crate::{document::Format, ranks, render, report::Report};

/// A forum post may have 32,000 characters, and the asker needs some for the question.
const POST_CHARACTERS: usize = 30_000;
const CAPSULE_LINE: usize = 100;

/// Files that share `max_size` between them, once each has grown by `expansion`.
fn files(runs: &[Shareable], max_size: Option<u64>, expansion: f64) -> Result<Vec<Vec<u8>>> {
    let each = max_size.map(|most| (most as f64 / expansion) as u64 / runs.len().max(1) as u64);
    runs.iter().map(|run| run.file(each)).collect()
}

/// One HTML file, viewer and traces together, that can make no request.
pub fn html(viewer: &str, runs: &[Shareable], max_size: Option<u64>) -> Result<String> {
    let overhead = (viewer.len() + 64 * runs.len()) as u64;
    let room = max_size
        .map(|most| {
            most.checked_sub(overhead)
                .ok_or(Error::NoRoom("the viewer itself, of nearly 2 MB,", Bytes(most)))
        })
        .transpose()?;
    Ok(page::with_traces(viewer, &files(runs, room, 4.0 / 3.0)?))
}

/// A capsule of at most `characters`.
pub fn capsule(run: &Shareable, characters: usize) -> Result<String> {
    Ok(capsule::encode(&run.file(Some(characters.saturating_sub(16) as u64 * 3 / 4))?))
}

/// The report of a run or a job, then a folded capsule of the run that it is about.
#[derive(Default)]
pub struct Post {
    digests: Vec<Digest>,
    /// Of the others, only the digests are kept.
    worst: Option<Shareable>,
}

impl Post {
    pub fn add(&mut self, run: Shareable) {
        self.digests.push(run.digest().clone());
        let concern =
            |run: &Shareable| ranks::concern(run.digest(), &Report::new(run.digest(), None));
        if self.worst.as_ref().is_none_or(|worst| concern(&run) > concern(worst)) {
            self.worst = Some(run);
        }
    }

    pub fn markdown(&self, max_size: Option<u64>) -> Result<String> {
        let names: Vec<String> =
            (1..=self.digests.len()).map(|number| format!("trace {number}")).collect();
        let named: Vec<(&str, &Digest)> =
            names.iter().map(String::as_str).zip(&self.digests).collect();
        let worst = self.worst.as_ref().ok_or(Error::Empty)?;
        let opening = "\n<details><summary>Trace: paste this whole post into whyoom's page, or give it to whyoom view</summary>\n\n```text\n";
        let (report, closing) = (
            render::render(&named, None, Format::Markdown, |_| render::plan(&worst.0, None)),
            "\n```\n\n</details>\n",
        );
        let most = max_size
            .map_or(POST_CHARACTERS, |most| most.min(POST_CHARACTERS as u64) as usize)
            .saturating_sub(1);
        let room = most.saturating_sub(report.len() + opening.len() + closing.len()) * CAPSULE_LINE
            / (CAPSULE_LINE + 1);
        let capsule = capsule(worst, room)?;
        let lines: Vec<_> =
            capsule.as_bytes().chunks(CAPSULE_LINE).map(String::from_utf8_lossy).collect();
        Ok(format!("{report}{opening}{}{closing}", lines.join("\n")))
    }
}
