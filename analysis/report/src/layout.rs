//! The order of a report's parts: the answer, its evidence, and then what a helper needs.

use whyoom_model::digest::Digest;

use crate::{
    document::Document,
    finding::Finding,
    first_screen::{self, TraceFile},
    memory, now, plan,
    report::Report,
    solution,
};

/// `ranks` is the comparison of several traces, of which this is the worst.
pub fn document(
    report: &Report,
    digest: &Digest,
    ranks: Option<&Document>,
    file: Option<TraceFile>,
) -> Document {
    let shown = digest.devices.iter().enumerate();
    let shown: Vec<_> =
        shown.filter(|(index, one)| *index == 0 || !one.device.is_host()).map(|it| it.1).collect();
    let names_device =
        |finding: &Finding| shown.len() > 1 || shown.iter().any(|it| it.device != finding.device);
    let problem = report.main_problem();
    let (mut out, overflow) = first_screen::write(report, problem.is_some_and(names_device), file);
    let details = problem.map(Finding::details).unwrap_or_default();
    if !details.is_empty() || !overflow.0.is_empty() {
        out.heading("The evidence");
        out.0.extend(overflow.0);
        out.bullets(details);
    }
    // With no problem, the news is whether the ranks differ.
    let at = if problem.is_some() { out.0.len() } else { 0 };
    out.0.splice(at..at, ranks.into_iter().flat_map(|ranks| ranks.0.clone()));
    let others = report.findings.iter().skip(usize::from(problem.is_some()));
    others.for_each(|finding| finding.write(names_device(finding), &mut out));
    out.0.extend(report.plan_to_show().iter().flat_map(|plan| plan::document(digest, plan).0));
    if !report.caveats.is_empty() {
        out.heading("About this recording");
        report.caveats.iter().for_each(|caveat| out.text(caveat));
    }
    match digest.is_moment {
        true => digest.devices.iter().for_each(|device| now::write(device, &mut out)),
        false => shown.iter().for_each(|device| memory::write(digest, device, &mut out)),
    }
    out.0.extend(solution::attempts(digest).0);
    out.heading("What a helper will ask");
    out.labelled(
        report.answers.iter().map(|(question, answer)| (question.as_str(), answer.clone())),
    );
    out.0.extend(now::cell(digest).0);
    out
}
