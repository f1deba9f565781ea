//! What is alive at one instant: a breakdown, a flame graph and a table.

use std::sync::Arc;

use leptos::prelude::*;
use whyoom_analyzer_wasm::queries::Inspect;
use whyoom_model::digest::Moment;
use whyoom_report::{
    inspect::{Flame, Inspection},
    views::moment::{dead, largest_lines, rows_of},
    words::{self, size},
};
use whyoom_trace::{Position, text::printable};

use super::blocks;
use crate::{
    app::{App, Shown},
    browser,
    chart::palette,
    client,
    spot::Spot,
    widgets::{self, answered, button, labelled, note, portions, prose},
};

const FLAME_HEIGHT: usize = 22;
/// How many of the largest lines [`glimpse`] shows.
const GLIMPSED_LINES: usize = 3;

/// The chosen instant, or else the OOM or the peak.
pub fn position(app: App, shown: Signal<Shown>) -> Memo<Position> {
    let instant = app.instant(shown);
    Memo::new(move |_| instant.get().unwrap_or(shown.read().worst_position()))
}

/// Says when `moment` is, and offers the way back from a chosen instant.
pub fn heading(app: App, shown: Signal<Shown>, moment: Signal<Option<Moment>>) -> AnyView {
    let what = move || match shown.read().device().is_some_and(|device| device.oom.is_some()) {
        true => "the OOM",
        false => "the peak",
    };
    let is_chosen = move || {
        moment.read().as_ref().is_some_and(|it| it.position != shown.read().worst_position())
    };
    let heading = move || {
        let (moment, name) =
            (moment.get()?, if is_chosen() { "the chosen instant" } else { what() });
        let when = words::when(&shown.read().run.digest, &moment);
        Some(format!("At {name}: {} allocated, {when}", size(moment.allocated)))
    };
    let back = move || {
        is_chosen().then(|| {
            button(format!("Back to {}", what()), "", move || app.spot.write().instant = None)
        })
    };
    view! { <div class="row"><strong id="instant">{heading}</strong>{back}</div> }.into_any()
}

/// Says that only one module is shown, and offers all of them again.
pub fn only_module(app: App, pick: fn(&Spot) -> Option<String>) -> AnyView {
    let module = app.part(pick);
    let chip = move |key: String| {
        let own = key.strip_suffix('.');
        let name = whyoom_report::modules::name(own.unwrap_or(&key), 1, own.is_some());
        view! { <p class="chosen-module">"Module: "{prose(&name)}" "{button("Show all", "link", move || app.spot.write().module = None)}</p> }
    };
    (move || module.get().map(chip)).into_any()
}

pub fn view(app: App, shown: Signal<Shown>) -> AnyView {
    let (at, position) = (shown.read().at, position(app, shown));
    let module = app.part(|spot| spot.module.clone());
    let inspection =
        client::watch(move || Some(Inspect { at, position: position.get(), module: module.get() }));
    let moment = Signal::derive(move || Some(inspection.get()?.ok()?.moment.clone()));
    let contents = move |inspection: Arc<Inspection>| {
        let shown = shown.get_untracked();
        let finding = app
            .finding_to_mark
            .write_value()
            .take()
            .and_then(|index| shown.run.report.findings.get(index));
        let marked = finding.map(|finding| rows_of(finding, &inspection.rows)).unwrap_or_default();
        view! {
            {shown.device().map(|device| portions(whyoom_report::portions(device, &inspection.moment)))}
            {note(&dead(&inspection))}
            {blocks::live(app, shown.at.run, &inspection, marked)}
            {flames(&inspection)}
        }
        .into_any()
    };
    view! { {heading(app, shown, moment)}{only_module(app, |spot| spot.module.clone())}{move || answered(inspection.get(), contents)} }.into_any()
}

fn flames(Inspection { flames: all, chosen_bytes, .. }: &Inspection) -> AnyView {
    let total = *chosen_bytes;
    let Some(deepest) = all.iter().map(|flame| flame.depth).max() else {
        return (total > 0).then(|| note("This trace keeps only the largest call sites of this moment, so there is no flame graph.")).into_any();
    };
    let touched = RwSignal::new(String::from("Point at a box, or touch it, to read it."));
    let flame = |flame: &Flame| {
        let (colour, label) = (palette::of_role(flame.role), printable(&flame.label));
        let about = format!("{label}: {}", size(flame.bytes));
        view! {
            <div title=about.clone() on:pointerover=move |_| touched.set(about.clone()) style:background=colour style:color=palette::ink_on(colour)
                style:top=format!("{}px", flame.depth * FLAME_HEIGHT) style:left=widgets::percentage(flame.offset, total)
                style:width=widgets::percentage(flame.bytes, total) style:padding=(flame.bytes < total / 50).then_some("0")>
                <span>{label.clone()}</span>
            </div>
        }
    };
    view! {
        <h3>"By call stack"</h3>
        {note("Each box is as wide as the memory below it. Libraries' frames are folded into the module and the operator.")}
        <div class="flames" style:height=format!("{}px", (deepest + 1) * FLAME_HEIGHT)>{all.iter().map(flame).collect_view()}</div>
        <p class="muted" id="flame">{touched}</p>
    }
    .into_any()
}

/// A small panel that sums up the chosen instant. Where the timeline ends below the window, it stays
/// at the window's lower edge.
pub fn glimpse(app: App, shown: Signal<Shown>, is_open: RwSignal<bool>) -> AnyView {
    let (at, instant) = (shown.read().at, app.instant(shown));
    let position = Memo::new(move |_| instant.get().filter(|_| is_open.get()));
    let inspection =
        client::watch(move || Some(Inspect { at, position: position.get()?, module: None }));
    let more = move || {
        app.spot.write().tab = "moment".into();
        is_open.set(false);
        browser::reveal("#views", true);
    };
    let contents = move |inspection: Arc<Inspection>| {
        let when = words::when(&shown.read_untracked().run.digest, &inspection.moment);
        view! {
            <strong>{format!("{}, {when}", size(inspection.moment.allocated))}</strong>
            {labelled(largest_lines(&inspection, GLIMPSED_LINES))}
            {note(&dead(&inspection))}
        }
        .into_any()
    };
    view! {
        <Show when=move || position.get().is_some()>
            <div class="card" id="glimpse" role="status">
                {move || answered(inspection.get(), contents)}
                <div class="row">
                    {button("All live blocks", "link", more)}
                    {button("Hide", "link push", move || is_open.set(false))}
                </div>
            </div>
        </Show>
    }
    .into_any()
}
