//! What a thinned trace stores in place of its events, and how that is read back.

use std::ops::Range;

use whyoom_trace::{Error, Fact, Position, Result, SiteId, limits};

use crate::{Analysis, Digest, digest::Excerpts};

/// In any list of a stored digest.
const MOST_ITEMS: usize = 4096;

pub(super) fn digest_fact(digest: &Digest) -> Fact {
    Fact::Digest(serde_json::to_string(digest).expect("plain data always serializes"))
}

/// A stored digest comes from a stranger too. Its numbers are bounded, so that no sum overflows.
pub(crate) fn read_digest(json: &str) -> Result<Digest> {
    const LARGEST: usize = 16 << 20;

    fn is_bounded(value: &serde_json::Value, key: &str) -> bool {
        match value {
            serde_json::Value::Number(number) => number
                .as_u64()
                .is_none_or(|n| n <= if key == "requested" { 1 << 60 } else { limits::SIZE }),
            serde_json::Value::Array(items) => {
                items.len() <= MOST_ITEMS && items.iter().all(|item| is_bounded(item, key))
            }
            serde_json::Value::Object(fields) => {
                fields.iter().all(|(key, value)| is_bounded(value, key))
            }
            _ => true,
        }
    }
    if json.len() > LARGEST {
        return Err(limits::too_large("a digest", LARGEST));
    }
    let value = serde_json::from_str(json).ok().filter(|value| is_bounded(value, ""));
    value
        .and_then(|value| serde_json::from_value(value).ok())
        .ok_or(Error::Damaged("its digest does not parse"))
}

impl Analysis {
    pub(super) fn describe_excerpts(&self, windows: &[Range<Position>]) -> Excerpts {
        let first_step = |window: &Range<Position>| {
            (window.start, self.survey.step_at(window.start + 1).map_or(0, |step| step.index))
        };
        let growing = self.profiles.iter().zip(0..).filter(|(profile, _)| profile.grows);
        Excerpts {
            first_steps: windows.iter().map(first_step).collect(),
            growing_sites: growing
                .map(|(profile, site)| (SiteId(site), profile.leaks))
                .take(MOST_ITEMS)
                .collect(),
        }
    }

    /// Gives a thinned trace's steps the numbers, and its sites the leaks, of the whole run.
    pub(crate) fn adopt_excerpts(&mut self) {
        let Some(excerpts) = &self.digest.excerpts else { return };
        for &(site, leaks) in &excerpts.growing_sites {
            if let Some(profile) = self.profiles.get_mut(site.index()) {
                (profile.grows, profile.leaks) = (true, leaks);
            }
        }
        let mut first_steps = excerpts.first_steps.clone();
        first_steps.sort_unstable();
        let (mut first_steps, mut next) = (first_steps.into_iter().peekable(), 0);
        for start in &mut self.survey.starts {
            while let Some((_, index)) = first_steps.next_if(|first| first.0 <= start.position) {
                next = index;
            }
            (start.index, next) = (next, next + 1);
        }
    }
}
