//! What if: the fields, the projection that answers them, and the plan for the chosen GPU.

mod charts;
mod remedies;

use std::{sync::Arc, time::Duration};

use leptos::prelude::*;
use whyoom_analyzer_wasm::queries::{Advise, FindPlan, Map, Project, WhatIf};
use whyoom_projection::{Projection, gpus::GPUS};
use whyoom_remedies::{
    Advice, Choice, Plan, Question, Target,
    each::input_size::{IMAGE, SEQUENCE},
};
use whyoom_report::{
    Portion, plan,
    views::whatif::{Basis, capacity},
    whatif,
};

use super::findings;
use crate::{
    app::{App, Shown},
    browser, client,
    widgets::{
        answered, bullets, button, choice, document, labelled, note, number, portions, prose,
    },
};

/// The slider reaches this many times the recorded batch, or twice the largest that fits.
const REACH: u64 = 8;
/// The savings take long enough to make the slider stutter, so they wait until it rests.
const REST: Duration = Duration::from_millis(250);

pub fn view(app: App, shown: Shown) -> AnyView {
    let (at, found) = (shown.at, shown.run.digest.axes.batch_size);
    let recorded = app.part(move |spot| spot.recorded_batch.or(found));
    let batch = app.part(move |spot| spot.batch.or(spot.recorded_batch).or(found));
    let lengths = shown.run.digest.axes.lengths();
    let (is_image, longest) = (lengths.len() > 1, lengths.into_iter().max());
    let length = app.part(move |spot| longest.and(spot.length));
    // These three ask ever more: about the card alone, with the remedies, and with the sizes too.
    let on_card = move || {
        let spot = app.spot.read();
        let capacity = spot.capacity.as_deref().and_then(|text| capacity(text).ok());
        let gpu = spot.gpu.clone().filter(|name| GPUS.iter().any(|it| it.name == name));
        WhatIf {
            at,
            recorded_batch_size: spot.recorded_batch,
            question: Question { capacity, gpu, ..Question::default() },
        }
    };
    let with_remedies = move || {
        let mut ask = on_card();
        ask.question.choices.clone_from(&app.spot.read().choices);
        ask
    };
    let ask = move |batch_size: Option<u64>| {
        let (mut ask, size) = (with_remedies(), if is_image { IMAGE.id } else { SEQUENCE.id });
        ask.question
            .choices
            .extend(length.get().and_then(|it| Choice::new(size, &it.to_string()).ok()));
        ask.question.batch_size = batch_size;
        ask
    };
    let projected = client::watch(move || Some(Project { ask: ask(batch.get()) }));
    let resting = RwSignal::new(batch.get_untracked());
    let mut rest = debounce(REST, move |batch| _ = resting.try_set(batch));
    Effect::new(move || rest(batch.get()));
    let advised = client::watch(move || Some(Advise { ask: ask(resting.get()) }));
    let planned = client::watch(move || Some(FindPlan { ask: on_card() }));
    let mapped = client::watch(move || Some(Map { ask: with_remedies() }));
    let advice = Memo::new(move |_| Some(advised.get()?.ok()?.0.clone()));
    let furthest = move || {
        let largest = advice.read().as_ref().and_then(|it| it.largest_batch_size);
        (REACH * recorded.get().unwrap_or(1)).max(2 * largest.unwrap_or(0))
    };
    let set_batch = move |batch| app.spot.update(|spot| spot.batch = batch);
    let chosen = Signal::derive(move || [batch.get(), length.get().or(longest)]);
    // A diffusion pipeline's models see latents, whose side is a fraction of the image's.
    let (field, unit) = match (is_image, shown.run.digest.denoising_steps) {
        (false, _) => ("Tokens", "tokens"),
        (true, 0) => ("Image side", "pixels"),
        (true, _) => ("Latent side", "latents"),
    };
    let map = move || {
        Some(charts::map(app, mapped.get()?.ok()?.as_ref().as_ref()?, unit, longest, chosen))
    };
    let charts = move || {
        let (projected, advised) = (projected.get()?.ok()?, advised.get().and_then(Result::ok));
        let by_batch = advised.map(|it| charts::by_batch(&projected.0, &it.0.peaks, &it.1));
        Some(
            view! { <div class="columns">{by_batch}{charts::over_time(&projected.0)}</div>{details(&projected.0)} },
        )
    };
    let attempts = findings::attempts(&shown);
    view! {
        {card_fields(app)}
        <div class="row">
            {number("Batch size", batch.into(), "", set_batch)}
            <input type="range" aria-label="Batch size slider" min="1" max=furthest
                prop:value=move || (furthest(), batch.get().unwrap_or(1)).1.to_string()
                on:input=move |event| set_batch(event_target_value(&event).parse().ok()) />
            {longest.map(|longest| {
                let shown = Signal::derive(move || length.get().or(Some(longest)));
                number(field, shown, "", move |length| app.spot.write().length = length.filter(|&it| it != longest))
            })}
            {number("Recorded at batch size", recorded.into(), "unknown", move |size| app.spot.write().recorded_batch = size)}
        </div>
        <div class="columns">
            <div>
                <div id="projection" aria-busy=projected.aria_busy()>{move || answered(projected.get(), |it: Arc<(Projection, Basis)>| result(&it.0, &it.1, advice.read().as_ref()))}</div>
                <div aria-busy=planned.aria_busy()>{move || Some(plan(app, &shown, planned.get()?.ok()?.as_ref().as_ref()?))}</div>
                {attempts}
            </div>
            <div>
                <div aria-busy=mapped.aria_busy()>{map}</div>
                <div id="levers" aria-busy=advised.aria_busy()>{remedies::view(app, advice)}</div>
            </div>
        </div>
        <div aria-busy=projected.aria_busy()>{charts}</div>
    }
    .into_any()
}

fn card_fields(app: App) -> AnyView {
    let names = ["as recorded".into()].into_iter().chain(GPUS.map(|gpu| gpu.name.into())).collect();
    let gpu = app.part(|spot| {
        GPUS.iter().position(|it| spot.gpu.as_deref() == Some(it.name)).map_or(0, |index| index + 1)
    });
    let typed = app.part(|spot| spot.capacity.clone().unwrap_or_default());
    let choose = move |index: usize| {
        app.spot.update(|spot| {
            (spot.gpu, spot.capacity) =
                (index.checked_sub(1).map(|index| GPUS[index].name.into()), None)
        })
    };
    let enter = move |event| {
        let text = Some(event_target_value(&event)).filter(|text| !text.trim().is_empty());
        app.spot.update(|spot| (spot.gpu, spot.capacity) = (None, text))
    };
    let problem = move || {
        Some(typed.get()).filter(|text| !text.is_empty()).and_then(|text| capacity(&text).err())
    };
    view! {
        <div class="row">
            {choice("GPU", names, gpu.into(), choose)}
            <label>"or capacity"<input class="short" placeholder="12GiB" prop:value=typed on:change=enter /></label>
            {move || problem().map(|problem| view! { <span class="dead" id="capacity-problem" role="status">{prose(&problem)}</span> })}
        </div>
    }
    .into_any()
}

fn result(projection: &Projection, basis: &Basis, advice: Option<&Advice>) -> AnyView {
    view! {
        <div class="tag">{basis.label.clone()}</div>
        <h3 aria-live="polite">{whatif::headline(projection)}</h3>
        {labelled(whatif::figures(projection, advice))}
        {note(&basis.words)}
    }
    .into_any()
}

fn plan(app: App, shown: &Shown, plan: &Plan) -> AnyView {
    let (choices, target): (Vec<Choice>, _) =
        (plan.changes.iter().map(|it| it.choice.clone()).collect(), plan.target.clone());
    let apply = plan.projection.as_ref().map(|projection| {
        let batch = projection.batch_size;
        button("Fill in this plan", "", move || {
            app.spot.update(|spot| {
                (spot.choices, spot.batch, spot.length) = (choices.clone(), batch, None);
                if let Target::LargerGpu(name) = &target {
                    (spot.gpu, spot.capacity) = (Some(name.clone()), None);
                }
            });
            browser::reveal("#projection", false);
        })
    });
    view! { <article class="finding" id="plan">{document(&plan::document(&shown.run.digest, plan))}{apply}</article> }.into_any()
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
