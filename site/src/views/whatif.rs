//! The batch-size slider, a choice of GPU, and the remedies.

use std::{sync::Arc, time::Duration};

use leptos::prelude::*;
use whyoom_analyzer_wasm::queries::{Advise, Project, WhatIf};
use whyoom_projection::{
    Projection,
    gpus::{self, GPUS},
};
use whyoom_remedies::{
    Advice, Choice, Question,
    each::input_size::{IMAGE, SEQUENCE},
};
use whyoom_report::{Document, Portion, whatif, words::size};
use whyoom_trace::Bytes;

use crate::{
    app::{App, Shown},
    chart::{
        lines::{Line, chart},
        palette,
    },
    client,
    widgets::{
        answered, bullets, checkbox, choice, document, labelled, note, number, portions, prose,
    },
};

/// The slider reaches this many times the recorded batch, or twice the largest that fits.
const REACH: u64 = 8;
/// The savings take long enough to make the slider stutter, so they wait until it rests.
const REST: Duration = Duration::from_millis(250);
/// Drawn across the chart where they fall within it.
const COMMON_GPUS: [(&str, &str); 5] = [
    ("RTX-4060", palette::YELLOW),
    ("T4", palette::GREEN),
    ("RTX-4090", palette::ORANGE),
    ("A100-40GB", palette::PINK),
    ("H100", palette::VIOLET),
];

pub fn view(app: App, shown: Shown) -> AnyView {
    let (at, found) = (shown.at, shown.run.digest.axes.batch_size);
    let recorded = app.part(move |spot| spot.recorded_batch.or(found));
    let batch = app.part(move |spot| spot.batch.or(spot.recorded_batch).or(found));
    let lengths = shown.run.digest.axes.lengths();
    let (is_image, longest) = (lengths.len() > 1, lengths.into_iter().max());
    let ask = move |batch_size: Option<u64>| {
        let spot = app.spot.read();
        let size = if is_image { IMAGE.id } else { SEQUENCE.id };
        let length = spot.length.and_then(|length| Choice::new(size, &length.to_string()).ok());
        let choices = spot.choices.iter().cloned().chain(length).collect();
        let capacity =
            spot.capacity.as_ref().and_then(|text| text.parse::<Bytes>().ok()).map(|size| size.0);
        WhatIf {
            at,
            recorded_batch_size: spot.recorded_batch,
            question: Question { batch_size, capacity, gpu: spot.gpu.clone(), choices },
        }
    };
    let projection = client::watch(move || Some(Project { ask: ask(batch.get()) }));
    let resting = RwSignal::new(batch.get_untracked());
    let mut rest = debounce(REST, move |batch| _ = resting.try_set(batch));
    Effect::new(move || rest(batch.get()));
    let advice = client::watch(move || Some(Advise { ask: ask(resting.get()) }));
    let recommendation = move || advice.get().and_then(Result::ok);
    let furthest = move || {
        (REACH * recorded.get().unwrap_or(1))
            .max(2 * recommendation().and_then(|one| one.largest_batch_size).unwrap_or(0))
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
            {longest.map(|longest| {
                let length = app.part(move |spot| spot.length.or(Some(longest)));
                number(if is_image { "Image side" } else { "Tokens" }, length.into(), "", move |length| app.spot.update(|spot| spot.length = length.filter(|&length| length != longest)))
            })}
            {number("Recorded at batch size", recorded.into(), "unknown", move |size| app.spot.update(|spot| spot.recorded_batch = size))}
        </div>
        {move || Some(capacity.get()).filter(|text| !text.is_empty()).and_then(|text| text.parse::<Bytes>().err()).map(|problem| note(&problem))}
        <div class="columns">
            <div id="projection">{move || answered(projection.get(), |projection| result(&projection, recommendation()))}</div>
            <div id="levers">{remedies(app, Signal::derive(recommendation))}</div>
        </div>
        {move || projection.get().and_then(Result::ok).map(|projection| details(&projection))}
    }
    .into_any()
}

fn result(projection: &Projection, recommendation: Option<Arc<Advice>>) -> AnyView {
    let mut lines = vec![Line {
        name: "allocated, with its range".into(),
        colour: palette::BLUE,
        values: projection.curve.iter().map(|point| point[1]).collect(),
    }];
    lines.extend(projection.room.map(|room| Line {
        name: "room for PyTorch".into(),
        colour: palette::VERMILION,
        values: vec![room.for_pytorch()],
    }));
    let band: Vec<(u64, u64)> = projection.curve.iter().map(|point| (point[0], point[2])).collect();
    view! {
        <h3 aria-live="polite">{whatif::headline(projection)}</h3>
        {labelled(whatif::figures(projection, recommendation.as_deref()))}
        {recommendation.as_ref().map(|one| by_batch(&one.peaks))}
        {recommendation.as_ref().and_then(|one| one.contexts.as_ref()).map(|table| document(&Document(vec![whatif::contexts(table)])))}
        {chart("Projected memory", lines, &band, ["set-up".into(), "the last step replayed".into()], size)}
    }
    .into_any()
}

fn by_batch(peaks: &[(u64, u64)]) -> AnyView {
    let Some(&(last, top)) = peaks.last() else { return ().into_any() };
    let ours = Line {
        name: "peak".into(),
        colour: palette::BLUE,
        values: peaks.iter().map(|point| point.1).collect(),
    };
    let cards = COMMON_GPUS.into_iter().filter_map(|(name, colour)| {
        let room = gpus::named(name)
            .map(|gpu| gpu.capacity - gpu.context)
            .filter(|&room| room <= 2 * top)?;
        Some(Line { name: format!("{name}: {}", size(room)), colour, values: vec![room] })
    });
    chart(
        "Peak by batch size",
        [ours].into_iter().chain(cards).collect(),
        &[],
        ["1".into(), last.to_string()],
        size,
    )
}

/// A remedy keeps the place that it first got, so that nothing moves under the pointer.
fn remedies(app: App, advice: Signal<Option<Arc<Advice>>>) -> AnyView {
    let listed = Memo::new(move |known: Option<&Vec<Choice>>| {
        let mut all = known.cloned().unwrap_or_default();
        let offers = advice.get().map_or(Vec::new(), |advice| advice.offers.clone());
        let offered = offers.into_iter().map(|offer| offer.change.choice);
        for choice in app.spot.read().choices.iter().cloned().chain(offered) {
            let has_own_field = [SEQUENCE.id, IMAGE.id].contains(&choice.remedy().id);
            all.extend((!all.contains(&choice) && !has_own_field).then_some(choice));
        }
        all
    });
    let row = move |choice: Choice| {
        let (label, choice) = (prose(&choice.label()), StoredValue::new(choice));
        let offer = move || {
            advice.get()?.offers.iter().find(|it| it.change.choice == choice.get_value()).cloned()
        };
        let is_on = app.part(move |spot| spot.choices.contains(&choice.get_value()));
        let set = move |on: bool| {
            app.spot.update(|spot| {
                spot.choices.retain(|other| !choice.get_value().replaces(other));
                spot.choices.extend(on.then(|| choice.get_value()));
            });
        };
        let mark = move || {
            offer()?
                .change
                .changes_results
                .then(|| view! { <span class="muted">" (changes results)"</span> })
        };
        let saving = move || {
            offer()?
                .saving
                .filter(|_| !is_on.get())
                .map(|(bytes, _)| format!("saves {}", size(bytes)))
        };
        let how = move || offer().filter(|_| is_on.get()).map(|it| note(&it.change.instruction));
        let label = view! { {label}{mark} }.into_any();
        view! { <div class="lever">{checkbox(label, is_on.into(), set)}<span>{saving}</span></div>{how} }
    };
    let about = "They combine. Savings are estimates, at the chosen batch size. One with no figure saves next to nothing, or needs another first.";
    view! {
        <h3>"Other changes"</h3>
        {note(about)}
        <For each=move || listed.get() key=Choice::to_string children=row />
    }
    .into_any()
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
