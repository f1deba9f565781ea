//! Which findings are new, and which have gone.

use serde_json::{Value, json};
use whyoom_model::digest::Digest;
use whyoom_trace::Link;

use crate::{finding::Finding, json, report::Report, words};

pub struct Findings {
    new: Vec<Finding>,
    gone: Vec<Finding>,
}

/// What stays the same when lines move, and when sharing blanks a holder's keys.
fn holder(finding: &Finding) -> impl PartialEq {
    finding.path.parts.iter().filter(|part| part.link != Link::Key).collect::<Vec<_>>()
}

/// A search sees a short-lived holder only by chance, so where one has none, the line decides.
fn are_alike(old: &Finding, new: &Finding) -> bool {
    let line = |finding: &Finding| finding.locations.first().map(|at| at.label());
    let lacks_holder = old.path.parts.is_empty() || new.path.parts.is_empty();
    (old.kind, old.severity) == (new.kind, new.severity)
        && (holder(old) == holder(new) || (lacks_holder && line(old) == line(new)))
}

impl Findings {
    pub fn new(digests: [&Digest; 2]) -> Self {
        let [mut gone, after] = digests.map(|digest| Report::new(digest, None).findings);
        let mut new = Vec::new();
        for finding in after {
            match gone.iter().position(|old| are_alike(old, &finding)) {
                Some(index) => _ = gone.remove(index),
                None => new.push(finding),
            }
        }
        Findings { new, gone }
    }

    /// Each with its label.
    pub fn lines(&self) -> impl Iterator<Item = (&'static str, String)> {
        let title = |finding: &Finding| {
            let line = finding.locations.first().map(|at| format!(", at {}", words::line(at)));
            format!("{}{}.", finding.heading(false), line.unwrap_or_default())
        };
        let new = self
            .new
            .iter()
            .map(move |it| ("New", format!("{} {} {}", title(it), it.summary, it.fix)));
        new.chain(self.gone.iter().map(move |it| ("Gone", title(it))))
    }

    pub fn json(&self) -> Value {
        let list = |all: &[Finding]| all.iter().map(json::finding).collect::<Vec<_>>();
        json!({ "new": list(&self.new), "gone": list(&self.gone) })
    }
}
