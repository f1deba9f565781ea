//! Every finding with its evidence, and the answers to helpers' usual questions.

use leptos::prelude::*;
use whyoom_report::{Finding, plan, solution, words};
use whyoom_rules::Severity;

use crate::{
    app::{App, Shown},
    browser,
    widgets::{bullets, document, labelled, note, patch, prose},
};

/// A finding's summary, line, holder and fix, and its patch if it has one. That edit was shown to be
/// safe, and the general words may name another, so it comes first.
fn essentials(finding: &Finding) -> AnyView {
    let (mut lines, diff) = (finding.particulars(), finding.diff());
    for (label, _) in lines.iter_mut().filter(|line| diff.is_some() && line.0 == "What to do") {
        *label = "In general";
    }
    view! {
        <p>{prose(&finding.summary_with_outlook())}</p>
        {diff.as_deref().map(patch)}
        {labelled(lines)}
    }
    .into_any()
}

pub fn view(app: App, shown: Shown) -> AnyView {
    let (report, is_moment) = (&shown.run.report, shown.run.digest.is_moment);
    let one = |(index, finding): (usize, &Finding)| {
        let is_problem = finding.severity == Severity::Problem;
        let is_verdict = index == 0 && report.main_problem().is_some();
        let device = shown
            .run
            .digest
            .devices
            .iter()
            .position(|one| one.device == finding.device)
            .unwrap_or(0);
        let position = Some(finding.position);
        let look = move |_| {
            app.finding_to_mark.set_value(Some(index));
            app.spot.update(|spot| {
                (spot.tab, spot.instant, spot.device) = ("moment".into(), position, device);
                (spot.module, spot.search) = (None, String::new());
            });
            browser::reveal("#views", true);
        };
        view! {
            <article class="finding">
                <div class="tag" class:problem=is_problem>{format!("{} · {}", finding.weight(), words::kind(finding.kind))}</div>
                <h3>{if is_verdict { "The evidence".into() } else { finding.title.clone() }}</h3>
                {(!is_verdict).then(|| essentials(finding))}
                {bullets(finding.details())}
                <button class="link" on:click=look>"See what is alive then"</button>
            </article>
        }
    };
    view! {
        <div class="columns">
            <div>
                {plan(&shown)}
                {attempts(&shown)}
                {report.findings.iter().enumerate().map(one).collect_view()}
                {report.findings.is_empty().then(|| note("There are no findings. The Moment view shows what fills the peak."))}
                {shown.device().filter(|_| is_moment).map(|device| view! {
                    <article class="finding" id="kept">
                        <h3>"What is alive"</h3>
                        {document(&whyoom_report::kept_table(device))}
                    </article>
                })}
                {shown.device().filter(|_| !is_moment).and_then(|device| Some((device, whyoom_report::needed_peak(&shown.run.digest, device)?))).map(|(device, needed)| view! {
                    <article class="finding" id="needed">
                        <h3>"Needed and dead memory"</h3>
                        <p>{needed}</p>
                        {document(&whyoom_report::dead_table(device))}
                    </article>
                })}
            </div>
            <div><h3>"What a helper will ask"</h3>{labelled(report.answers.clone())}</div>
        </div>
    }
    .into_any()
}

/// What `whyoom solve` tried. Nothing, for a run that it did not make.
pub fn attempts(shown: &Shown) -> AnyView {
    let attempts = Some(solution::attempts(&shown.run.digest)).filter(|it| !it.0.is_empty());
    attempts
        .map(|it| view! { <article class="finding" id="attempts">{document(&it)}</article> })
        .into_any()
}

/// The changes that would make the run fit. Nothing, for a run that fits.
fn plan(shown: &Shown) -> AnyView {
    let plan = shown.run.report.plan_to_show().map(|it| plan::document(&shown.run.digest, it));
    plan.map(|plan| view! { <article class="finding" id="plan">{document(&plan)}</article> })
        .into_any()
}
