//! The first screen: the answer, and the run at a glance.

use leptos::prelude::*;
use whyoom_report::{
    Verdict,
    words::{self, number, plain, size},
};

use super::findings;
use crate::{
    app::Shown,
    widgets::{labelled, note, prose},
};

pub fn view(shown: &Shown) -> AnyView {
    let report = &shown.run.report;
    let first = report.findings.first().filter(|_| report.verdict == Verdict::Problem);
    let (class, tag) = match (report.verdict, first) {
        (_, Some(first)) => ("problem", format!("Problem · {}", words::kind(first.kind))),
        (Verdict::Healthy, _) => ("healthy", "Healthy".into()),
        _ => ("unknown", "Unknown".into()),
    };
    let body = first.map_or_else(
        || view! { <p>{prose(&report.explanation)}</p> }.into_any(),
        findings::essentials,
    );
    view! {
        <section class=format!("card verdict {class}") id="verdict">
            <div>
                <div class="tag">{tag}</div>
                <h2>{report.headline.clone()}</h2>
                {body}
                {report.caveats.iter().map(|caveat| note(caveat)).collect_view()}
            </div>
            <aside aria-label="At a glance">{labelled(glance(shown))}</aside>
        </section>
    }
    .into_any()
}

fn glance(shown: &Shown) -> Vec<(&'static str, String)> {
    let (digest, device) = (&shown.run.digest, shown.device());
    let known = |text: &str| Some(plain(text)).filter(|text| !text.is_empty());
    let input = device
        .and_then(|device| device.usual.as_ref()?.inputs.first().map(ToString::to_string))
        .or(digest.input_dims.first().map(|dims| format!("{dims:?}")));
    let lines = [
        ("Peak", device.map(|device| size(device.peak_allocated))),
        (
            "Needed",
            device.map(|device| {
                device.needed.as_ref().map_or("unknown".into(), |needed| size(needed.bytes))
            }),
        ),
        (
            "Reserved",
            device
                .filter(|device| !device.device.is_host())
                .map(|device| size(device.peak_reserved)),
        ),
        ("Capacity", shown.capacity().map(size)),
        ("Device", device.map(|device| known(&device.gpu).unwrap_or(device.device.to_string()))),
        ("Batch", digest.axes.batch_size.map(number)),
        ("Input", input.map(|shape| words::code(&shape))),
        ("Steps", Some(number(digest.steps))),
        ("torch", known(&digest.environment.torch)),
        ("Python", known(&digest.environment.python)),
    ];
    lines.into_iter().filter_map(|(label, value)| Some((label, value?))).collect()
}
