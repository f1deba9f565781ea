//! The first screen: the answer, and the run at a glance.

use leptos::prelude::*;
use whyoom_analyzer_wasm::queries::Propose;
use whyoom_report::{
    Verdict,
    words::{self, number, plain, size},
};

use super::findings;
use crate::{
    app::Shown,
    client,
    widgets::{document, labelled, note, prose},
};

pub fn view(shown: &Shown) -> AnyView {
    let report = &shown.run.report;
    let first = report.main_problem();
    let (class, tag) = match (report.verdict, first) {
        (_, Some(first)) => ("problem", format!("Problem · {}", words::kind(first.kind))),
        (Verdict::Problem, None) => ("problem", "Problem".into()),
        _ if shown.run.digest.has_failed() => ("unknown", "Did not finish".into()),
        (Verdict::Healthy, _) => ("healthy", "Healthy".into()),
        _ => ("unknown", "Unknown".into()),
    };
    let oom = shown.device().and_then(|device| device.oom.as_ref());
    let is_virtual = shown.run.digest.devices.iter().any(|device| device.is_virtual);
    let facts = [
        Some(if oom.is_some() { "ran out of memory" } else { "no OOM in this run" }),
        first.map(|first| if first.is_measured() { "measured" } else { "inferred" }),
        is_virtual.then_some("virtual GPU"),
    ];
    let tag = facts.into_iter().flatten().fold(tag, |tag, fact| format!("{tag} · {fact}"));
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

/// For a run that does not fit.
pub fn plan(shown: &Shown) -> AnyView {
    let run = shown.at.run;
    let plan = client::watch(move || Some(Propose { run }));
    let found = move || plan.get()?.ok().filter(|plan| !plan.0.is_empty());
    (move || {
        found().map(|plan| view! { <article class="finding" id="plan">{document(&plan)}</article> })
    })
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
        (
            "Host",
            digest.host.as_ref().map(|host| {
                host.peak.limit.map_or(size(host.peak.used), |limit| {
                    format!("{} of {}", size(host.peak.used), size(limit))
                })
            }),
        ),
        ("Batch", digest.axes.batch_size.map(number)),
        ("Input", input.map(|shape| words::code(&shape))),
        ("Steps", Some(number(digest.steps))),
        ("torch", known(&digest.environment.torch)),
        ("Python", known(&digest.environment.python)),
    ];
    lines.into_iter().filter_map(|(label, value)| Some((label, value?))).collect()
}
