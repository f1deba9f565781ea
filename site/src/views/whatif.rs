//! The batch-size slider, a choice of GPU, and the other levers.

use std::sync::Arc;

use leptos::prelude::*;
use whyoom_analyzer_wasm::queries::{Advise, Project, Recommendation, WhatIf};
use whyoom_projection::{Lever, Projection, Question, gpus::GPUS};
use whyoom_report::{Portion, whatif, words::size};
use whyoom_trace::Bytes;

use crate::{
    app::{App, Shown},
    chart::{
        lines::{Line, chart},
        palette,
    },
    client,
    widgets::{answered, bullets, checkbox, choice, labelled, note, number, portions, prose},
};

/// The slider reaches this many times the recorded batch, or twice the largest that fits.
const REACH: u64 = 8;

pub fn view(app: App, shown: Shown) -> AnyView {
    let (at, found) = (shown.at, shown.run.digest.axes.batch_size);
    let recorded = app.part(move |spot| spot.recorded_batch.or(found));
    let batch = app.part(move |spot| spot.batch.or(spot.recorded_batch).or(found));
    let known = RwSignal::new(Vec::<Lever>::new());
    let ask = move |batch_size: Option<u64>| {
        let spot = app.spot.read();
        let levers = known
            .get()
            .into_iter()
            .filter(|lever| spot.levers.contains(&whatif::lever(lever)))
            .collect();
        let capacity =
            spot.capacity.as_ref().and_then(|text| text.parse::<Bytes>().ok()).map(|size| size.0);
        WhatIf {
            at,
            recorded_batch_size: spot.recorded_batch,
            question: Question { batch_size, capacity, gpu: spot.gpu.clone(), levers },
        }
    };
    let projection = client::watch(move || Some(Project { ask: ask(batch.get()) }));
    // Slower, so it does not follow the slider.
    let advice = client::watch(move || Some(Advise { ask: ask(None) }));
    let recommendation = move || advice.get().and_then(Result::ok);
    Effect::new(move |_| {
        if let Some(one) = recommendation().filter(|one| one.levers != known.get_untracked()) {
            known.set(one.levers.clone());
        }
    });
    let furthest = move || {
        (REACH * recorded.get().unwrap_or(1))
            .max(2 * recommendation().and_then(|one| one.advice.largest_batch_size).unwrap_or(0))
    };
    let set_batch = move |batch| app.spot.update(|spot| spot.batch = batch);
    let gpus = ["as recorded".into()].into_iter().chain(GPUS.map(|gpu| gpu.name.into())).collect();
    let gpu = app.part(|spot| {
        GPUS.iter()
            .position(|one| spot.gpu.as_deref() == Some(one.name))
            .map_or(0, |index| index + 1)
    });
    let capacity = app.part(|spot| spot.capacity.clone().unwrap_or_default());
    view! {
        <div class="row">
            {number("Batch size", batch.into(), "", set_batch)}
            <input type="range" aria-label="Batch size slider" min="1" max=furthest
                prop:value=move || (furthest(), batch.get().unwrap_or(1)).1.to_string()
                on:input=move |event| set_batch(event_target_value(&event).parse().ok()) />
        </div>
        <div class="row">
            {choice("GPU", gpus, gpu.into(), move |index| app.spot.update(|spot| (spot.gpu, spot.capacity) = (index.checked_sub(1).map(|index| GPUS[index].name.into()), None)))}
            <label>"or capacity"
                <input class="short" placeholder="12GiB" prop:value=capacity
                    on:change=move |event| app.spot.update(|spot| (spot.gpu, spot.capacity) = (None, Some(event_target_value(&event)).filter(|text| !text.is_empty()))) />
            </label>
            {number("Recorded at batch size", recorded.into(), "unknown", move |size| app.spot.update(|spot| spot.recorded_batch = size))}
        </div>
        {move || Some(capacity.get()).filter(|text| !text.is_empty()).and_then(|text| text.parse::<Bytes>().err()).map(|problem| note(&problem))}
        <div class="columns">
            <div id="projection">{move || answered(projection.get(), |projection| result(&projection, recommendation()))}</div>
            <div id="levers">{move || recommendation().map(|one| levers(app, &one))}</div>
        </div>
        {move || projection.get().and_then(Result::ok).map(|projection| details(&projection))}
    }
    .into_any()
}

fn result(projection: &Projection, recommendation: Option<Arc<Recommendation>>) -> AnyView {
    let mut lines = vec![Line {
        name: "allocated, with its range".into(),
        colour: palette::BLUE,
        values: projection.curve.iter().map(|point| point[1]).collect(),
    }];
    lines.extend(projection.capacity.map(|capacity| Line {
        name: "room for PyTorch".into(),
        colour: palette::VERMILION,
        values: vec![capacity.saturating_sub(projection.outside)],
    }));
    let band: Vec<(u64, u64)> = projection.curve.iter().map(|point| (point[0], point[2])).collect();
    view! {
        <h3 aria-live="polite">{whatif::headline(projection)}</h3>
        {labelled(whatif::figures(projection, recommendation.as_ref().map(|one| &one.advice)))}
        {chart("Projected memory", lines, &band, ["set-up".into(), "the last step replayed".into()], size)}
    }
    .into_any()
}

/// Those in use first, then the rest by what they would save.
fn levers(app: App, recommendation: &Recommendation) -> AnyView {
    let in_use = app.spot.read_untracked().levers.clone();
    let pulled = recommendation
        .levers
        .iter()
        .filter(|lever| in_use.contains(&whatif::lever(lever)))
        .map(|lever| (whatif::lever(lever), None));
    let others = recommendation
        .savings
        .iter()
        .map(|saving| (whatif::lever(&saving.lever), Some(saving.saves)));
    let one = |(name, saves): (String, Option<u64>)| {
        let label =
            prose(&saves.map_or(name.clone(), |saves| format!("{name}: saves {}", size(saves))));
        let set = move |on: bool| {
            app.spot.update(|spot| {
                spot.levers.retain(|lever| *lever != name);
                spot.levers.extend(on.then(|| name.clone()));
            });
        };
        view! { <div class="row">{checkbox(label, saves.is_none().into(), set)}</div> }
    };
    let all: Vec<_> = pulled.chain(others).map(one).collect();
    let about = if all.is_empty() {
        "No other change would save much."
    } else {
        "They combine. Savings are at the recorded batch size."
    };
    view! { <h3>"Other changes"</h3>{note(about)}{all} }.into_any()
}

fn details(projection: &Projection) -> AnyView {
    view! {
        <h3>"At the projected peak"</h3>
        {portions(projection.breakdown.parts().map(Portion::from).into())}
        <h3>"Assumptions"</h3>
        {bullets(projection.assumptions.iter().map(whatif::assumption))}
    }
    .into_any()
}
