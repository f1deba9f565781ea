//! The wrappers in which a trace travels: a page, a capsule and a forum post.

use serde::{Deserialize, Serialize};
use whyoom_model::digest::Digest;
use whyoom_trace::{Bytes, Error, Result, capsule, page};

use super::shareable::{Shareable, Thinned, WhatIf};
use crate::{document::Format, ranks, render, report::Report};

/// A forum post may have 32,000 characters, and the asker needs some for the question.
const POST_CHARACTERS: usize = 30_000;
const CAPSULE_LINE: usize = 100;

/// Chat programs take links of the first length. A link grows to keep its projection.
const LINK_CHARACTERS: [usize; 3] = [8000, 16_000, 30_000];

#[derive(Serialize, Deserialize)]
pub struct Shared {
    pub bytes: Vec<u8>,
    /// What a helper will and will not be able to do with it.
    pub abilities: String,
}

fn shared(bytes: impl Into<Vec<u8>>, files: &[Thinned]) -> Shared {
    let all = |has: fn(&Thinned) -> bool| files.iter().all(has);
    let moments = match () {
        () if all(|file| file.has_all_events) => "look at any moment",
        () if all(|file| file.has_some_events) => {
            "look into the steps that matter most, but not the others"
        }
        () => {
            "see the peak and an outline of the timeline, but no other moment, flame graph or stack"
        }
    };
    let what_if = match files.iter().map(|file| file.what_if).min() {
        Some(WhatIf::AsTheWholeTrace) => "What if gives the same answers as here.",
        Some(WhatIf::WithWiderRanges) => {
            "What if gives the same answers about batch sizes, and wider ranges for other changes."
        }
        _ => "There was no room for What if.",
    };
    Shared {
        bytes: bytes.into(),
        abilities: format!("A helper can read every finding, and {moments}. {what_if}"),
    }
}

pub fn trace(run: &Shareable, max_size: Option<u64>) -> Result<Shared> {
    let file = run.file(max_size)?;
    Ok(shared(file.bytes.clone(), &[file]))
}

/// One HTML file, viewer and traces together, that can make no request.
pub fn html(viewer: &str, runs: &[Shareable], max_size: Option<u64>) -> Result<Shared> {
    let overhead = (page::without_samples(viewer).len() + 64 * runs.len()) as u64;
    let room = max_size
        .map(|most| {
            most.checked_sub(overhead)
                .ok_or(Error::NoRoom("the viewer itself, of nearly 2 MB,", Bytes(most)))
        })
        .transpose()?;
    let each = room.map(|room| room / 4 * 3 / runs.len().max(1) as u64);
    let files = runs.iter().map(|run| run.file(each)).collect::<Result<Vec<_>>>()?;
    let bytes: Vec<Vec<u8>> = files.iter().map(|file| file.bytes.clone()).collect();
    Ok(shared(page::with_traces(viewer, &bytes, &[]), &files))
}

/// A file whose capsule has at most that many characters.
fn for_capsule(run: &Shareable, characters: usize) -> Result<Thinned> {
    run.file(Some(characters.saturating_sub(16) as u64 * 3 / 4))
}

/// The capsule for a link's fragment.
pub fn link(run: &Shareable) -> Result<Shared> {
    let files =
        LINK_CHARACTERS.into_iter().filter_map(|characters| for_capsule(run, characters).ok());
    let file = files.min_by_key(|file| std::cmp::Reverse(file.what_if));
    let file = file.map_or_else(|| for_capsule(run, POST_CHARACTERS), Ok)?;
    Ok(shared(capsule::encode(&file.bytes), &[file]))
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

    /// `address` is that of a hosted page that can open it.
    pub fn markdown(&self, max_size: Option<u64>, address: Option<&str>) -> Result<Shared> {
        let names: Vec<String> =
            (1..=self.digests.len()).map(|number| format!("trace {number}")).collect();
        let named: Vec<(&str, &Digest)> =
            names.iter().map(String::as_str).zip(&self.digests).collect();
        let worst = self.worst.as_ref().ok_or(Error::Empty)?;
        let page =
            address.map_or("whyoom's page".into(), |address| address.replace(['<', '>', '&'], ""));
        let opening = format!(
            "\n<details><summary>Trace: to explore it, paste this whole post into {page}, or save it and run whyoom view on the file</summary>\n\n```text\n"
        );
        let (report, closing) = (
            render::render(&named, None, Format::Markdown, None, |_| {
                render::find_plan(&worst.0, None)
            }),
            "\n```\n\n</details>\n",
        );
        let most = max_size
            .map_or(POST_CHARACTERS, |most| most.min(POST_CHARACTERS as u64) as usize)
            .saturating_sub(1);
        let room = most.saturating_sub(report.len() + opening.len() + closing.len()) * CAPSULE_LINE
            / (CAPSULE_LINE + 1);
        let file = for_capsule(worst, room)?;
        let capsule = capsule::encode(&file.bytes);
        let lines: Vec<_> =
            capsule.as_bytes().chunks(CAPSULE_LINE).map(String::from_utf8_lossy).collect();
        Ok(shared(format!("{report}{opening}{}{closing}", lines.join("\n")), &[file]))
    }
}
