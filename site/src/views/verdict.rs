//! The first screen: the answer, and the run at a glance.

use leptos::prelude::*;
use whyoom_report::{Verdict, views::verdict};

use super::findings;
use crate::{
    app::Shown,
    widgets::{labelled, note, prose},
};

pub fn view(shown: &Shown) -> AnyView {
    let report = &shown.run.report;
    let (digest, device) = (&shown.run.digest, shown.device());
    let class = match report.verdict {
        Verdict::Problem => "problem",
        Verdict::Healthy => "healthy",
        Verdict::Unknown => "unknown",
    };
    let body = report.main_problem().map_or_else(
        || view! { <p>{prose(&report.explanation)}</p> }.into_any(),
        findings::essentials,
    );
    view! {
        <section class=format!("card verdict {class}") id="verdict">
            <div>
                <div class="tag">{verdict::tag(digest, device, report)}</div>
                <h2>{report.headline.clone()}</h2>
                {(!report.happened.is_empty()).then(|| view! { <p>{prose(&report.happened)}</p> })}
                {body}
                {report.caveats.iter().map(|caveat| note(caveat)).collect_view()}
            </div>
            <aside aria-label="At a glance">{labelled(verdict::glance(digest, device, shown.capacity()))}</aside>
        </section>
    }
    .into_any()
}
