//! Lists a rehearsal's remarks of one kind.

use whyoom_model::digest::Digest;
use whyoom_trace::{Remark, RemarkKind, SourceLine};

use crate::words::{code, list, plain};

const MOST_LISTED: usize = 12;

pub fn remarks(digest: &Digest, kind: RemarkKind) -> impl Iterator<Item = &Remark> {
    digest.remarks.iter().filter(move |remark| remark.kind == kind)
}

/// Such as `train.py:12`, as code.
pub fn place(at: &SourceLine) -> String {
    code(&format!("{}:{}", at.file.rsplit(['/', '\\']).next().unwrap_or_default(), at.line))
}

pub fn lines(digest: &Digest, kind: RemarkKind) -> Option<String> {
    let all: Vec<_> = remarks(digest, kind).filter_map(|remark| remark.line.as_ref()).collect();
    let shown = all.iter().take(MOST_LISTED).map(|at| place(at));
    let more = (all.len() > MOST_LISTED).then(|| format!("{} more", all.len() - MOST_LISTED));
    (!all.is_empty()).then(|| list(shown.chain(more)))
}

pub fn subjects(digest: &Digest, kind: RemarkKind) -> Option<String> {
    let all = remarks(digest, kind).take(MOST_LISTED).map(|remark| plain(&remark.subject));
    digest.has_remark(kind).then(|| list(all))
}
