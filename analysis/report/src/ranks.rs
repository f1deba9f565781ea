//! Several traces of one distributed run: which ranks behave alike, and which is the odd one.

use std::{cmp::Reverse, collections::BTreeSet};

use whyoom_model::digest::{Digest, ratio};
use whyoom_rules::{Kind, Severity};

use crate::{
    document::Document,
    names::Names,
    report::{Report, Verdict},
    words::{self, count, size},
};

/// Peaks within this ratio count as the same. Ranks see different data, so they never match
/// exactly.
const SAME_PEAK_RATIO: f64 = 1.1;
/// With this bound, a job of any size fits in a forum post.
const MOST_GROUPS: usize = 12;

pub struct Comparison {
    /// A run that differs from most, if any does. This and the fields below are indexes of runs.
    pub differing: Option<usize>,
    /// The run whose report follows.
    pub shown: usize,
    /// The runs in order of rank.
    pub order: Vec<usize>,
    /// The runs in groups that behave alike, with the worst group first.
    pub groups: Vec<Vec<usize>>,
    pub document: Document,
    /// Says which of the runs the report is about.
    pub opening: String,
}

fn peak(digest: &Digest) -> u64 {
    digest.devices.first().map_or(0, |device| device.peak_allocated)
}

/// A key by which the run that most needs attention is the greatest.
pub fn concern(digest: &Digest, report: &Report) -> impl Ord + use<> {
    (report.verdict == Verdict::Problem, digest.has_failed(), peak(digest), Reverse(digest.rank))
}

fn problems(report: &Report) -> BTreeSet<Kind> {
    let problems = report.findings.iter().filter(|one| one.severity == Severity::Problem);
    problems.map(|one| one.kind).collect()
}

pub fn compare(runs: &[(&str, &Digest)], reports: &[Report]) -> Option<Comparison> {
    if runs.len() < 2 {
        return None;
    }
    let peak = |index: usize| peak(runs[index].1);
    let names = Names::new(runs);
    let place = |&index: &usize| names.place(index);
    let mut order: Vec<usize> = (0..runs.len()).collect();
    order.sort_by_key(|&index| Reverse(concern(runs[index].1, &reports[index])));
    let (worst, mut groups) = (order[0], Vec::<Vec<usize>>::new());
    for &index in &order {
        let is_like = |other: usize| {
            reports[other].verdict == reports[index].verdict
                && runs[other].1.has_failed() == runs[index].1.has_failed()
                && problems(&reports[other]) == problems(&reports[index])
                && ratio(peak(other), peak(index)) <= SAME_PEAK_RATIO
        };
        match groups.iter_mut().find(|group| is_like(group[0])) {
            Some(group) => group.push(index),
            None => groups.push(vec![index]),
        }
    }
    groups.iter_mut().chain([&mut order]).for_each(|group| group.sort_by_key(place));
    // The odd ones out are the worst group, unless that is the majority. Then they are the smallest
    // other group.
    let odd = match groups[0].len() * 2 > runs.len() {
        true => groups[1..].iter().min_by_key(|group| group.len()),
        false => groups.first(),
    };
    let mut document = Document::default();
    document.heading(match odd {
        Some(odd) => {
            let verb = if odd.len() == 1 { "differs" } else { "differ" };
            format!("{} {verb} from the others", words::capitalized(&names.of(odd)))
        }
        None if runs.iter().all(|(_, digest)| digest.rank.is_some()) => "The ranks agree".into(),
        None => "The traces agree".into(),
    });
    let mut rows: Vec<&Vec<usize>> = groups.iter().take(MOST_GROUPS).collect();
    rows.sort_by_key(|group| place(&group[0]));
    document.table(
        ["Trace", "Peak", "Verdict"],
        rows.into_iter().map(|group| {
            let peaks = group.iter().map(|&index| peak(index));
            let mut sizes =
                [peaks.clone().min(), peaks.max()].map(|it| size(it.unwrap_or(0))).to_vec();
            sizes.dedup();
            [names.of(group), sizes.join(" to "), reports[group[0]].headline.clone()]
        }),
    );
    let unlisted: usize = groups.iter().skip(MOST_GROUPS).map(Vec::len).sum();
    let unlisted = (unlisted > 0).then(|| {
        format!("Not listed: {}, which the JSON report has.", count(unlisted as u64, "more trace"))
    });
    document.text(words::sentences([unlisted, membership_warning(runs)]));
    let opening = format!(
        "Of {}, this is the report of {}.",
        count(runs.len() as u64, "trace"),
        names.of(&[worst])
    );
    let differing = odd.map(|odd| if odd.contains(&worst) { worst } else { odd[0] });
    Some(Comparison { differing, shown: worst, order, groups, document, opening })
}

/// A sentence, if the traces are not exactly the ranks of one launch.
fn membership_warning(runs: &[(&str, &Digest)]) -> Option<String> {
    let members: Vec<_> =
        runs.iter().filter_map(|(_, digest)| digest.membership.as_ref()).collect();
    let launches: BTreeSet<_> = members.iter().map(|one| (&one.job, one.world_size)).collect();
    let ranks: BTreeSet<u32> = members.iter().map(|one| one.rank).collect();
    match members.first()?.world_size {
        _ if launches.len() > 1 => Some("These traces are not all from the same launch.".into()),
        _ if ranks.len() < members.len() => {
            Some("Some ranks have several traces, as after a restart.".into())
        }
        Some(all) if ranks.len() < all as usize => Some(format!(
            "The job had {}, of which {} are here.",
            count(all.into(), "rank"),
            ranks.len()
        )),
        _ => None,
    }
}
