//! The words of `whyoom solve`, and of a run under `--with`.

mod answer;
mod attempts;
mod costs;

use serde_json::{Value, json};
use whyoom_model::digest::Digest;
use whyoom_trace::{Applied, text::printable};

pub(crate) use self::attempts::json as attempts_json;
pub use self::{
    answer::{Answer, Patch},
    attempts::{document as attempts, progress, proposal, records},
};
use crate::words::{code, list};

/// The last line of the report on a run that ran out of memory. `file` is quoted for a shell.
pub fn invitation(file: &str) -> String {
    format!("To try remedies until one fits, with no GPU: whyoom solve {}", printable(file))
}

/// A reason is whyoom's own words, but a trace may be forged.
fn reasons(applied: &Applied) -> String {
    let is_plain = |it: &char| it.is_ascii_alphanumeric() || " ,'".contains(*it);
    let plain = |text: &str| text.chars().filter(is_plain).take(100).collect::<String>();
    applied.declined.iter().take(3).map(|it| plain(it)).collect::<Vec<_>>().join("; ")
}

/// Says which remedies a run had, and which of them did nothing.
pub(crate) fn applied(digest: &Digest) -> Option<String> {
    let mut text =
        format!("It ran with {}.", list(digest.applied.iter().map(|it| code(&it.remedy))));
    for one in &digest.applied {
        let name = code(&one.remedy);
        text += &match (one.times, one.declined.is_empty()) {
            (0, true) => format!(" {name} found nothing to change."),
            (0, false) => format!(" {name} changed nothing: {}.", reasons(one)),
            (_, false) => format!(" {name} left some calls as they were: {}.", reasons(one)),
            (_, true) => String::new(),
        };
    }
    (!digest.applied.is_empty()).then_some(text)
}

pub(crate) fn applied_json(digest: &Digest) -> Value {
    let one = |it: &Applied| json!({ "id": it.remedy, "times": it.times, "declined": it.declined });
    digest.applied.iter().map(one).collect()
}
