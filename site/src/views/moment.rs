//! What is alive at one instant: a breakdown, a flame graph and a table.

use std::sync::Arc;

use leptos::prelude::*;
use whyoom_analyzer_wasm::queries::Inspect;
use whyoom_report::{
    inspect::{Flame, Inspection},
    views::moment::{dead, largest_lines},
    words::{self, size},
};
use whyoom_trace::{Position, text::printable};

use super::blocks;
use crate::{
    app::{App, Shown},
    chart::palette,
    client::{self, Answer},
    widgets::{self, answered, labelled, note, portions},
};

const FLAME_HEIGHT: usize = 22;
/// A box narrower than the whole width divided by this could not be seen, and is left out.
const NARROWEST_FLAME_DIVISOR: u64 = 400;
/// How many of the largest lines [`glimpse`] shows.
const GLIMPSED_LINES: usize = 3;

/// The chosen instant's contents, and a heading that says when it is.
pub fn chosen(app: App, shown: Signal<Shown>) -> (ReadSignal<Answer<Inspect>>, AnyView) {
    let (at, worst) = (shown.read().at, Memo::new(move |_| shown.read().worst_position()));
    let instant = app.part(move |spot| spot.instant.filter(|&instant| instant != worst.get()));
    let inspection =
        client::watch(move || Some(Inspect { at, position: instant.get().unwrap_or(worst.get()) }));
    let what = move || match shown.read().device().is_some_and(|device| device.oom.is_some()) {
        true => "the OOM",
        false => "the peak",
    };
    let heading = move || {
        let moment = inspection.get()?.ok()?.moment.clone();
        let name = if instant.get().is_none() {
            format!("At {}", what())
        } else {
            "At the chosen instant".into()
        };
        Some(format!(
            "{name}: {} allocated, {}",
            size(moment.allocated),
            words::when(&shown.read().run.digest, &moment)
        ))
    };
    let back = move || {
        instant.get().map(|_| view! { <button on:click=move |_| app.spot.update(|spot| spot.instant = None)>"Back to "{what}</button> })
    };
    (
        inspection,
        view! { <div class="row"><strong id="instant">{heading}</strong>{back}</div> }.into_any(),
    )
}

pub fn view(app: App, shown: Signal<Shown>) -> AnyView {
    let (inspection, heading) = chosen(app, shown);
    let contents = move |inspection: Arc<Inspection>| {
        let shown = shown.get_untracked();
        view! {
            {shown.device().map(|device| portions(whyoom_report::portions(device, &inspection.moment)))}
            {note(&dead(&inspection))}
            {blocks::live(app, shown.at.run, inspection.clone())}
            {flames(&inspection.flames, inspection.moment.allocated)}
        }
        .into_any()
    };
    view! { {heading}{move || answered(inspection.get(), contents)} }.into_any()
}

fn flames(all: &[Flame], total: u64) -> AnyView {
    let visible: Vec<&Flame> =
        all.iter().filter(|flame| flame.bytes >= total / NARROWEST_FLAME_DIVISOR).collect();
    let Some(deepest) = visible.iter().map(|flame| flame.depth).max() else {
        return note(
            "This trace keeps only the largest call sites of this moment, so there is no flame graph.",
        );
    };
    let touched = RwSignal::new(String::from("Point at a box, or touch it, to read it."));
    let flame = |flame: &&Flame| {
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
        <div class="flames" style:height=format!("{}px", (deepest + 1) * FLAME_HEIGHT)>{visible.iter().map(flame).collect_view()}</div>
        <p class="muted" id="flame">{touched}</p>
    }
    .into_any()
}

/// A small panel that sums up the instant clicked on the timeline. It stays in view wherever the
/// page is scrolled to.
pub fn glimpse(shown: &Shown, clicked: RwSignal<Option<Position>>) -> AnyView {
    let (at, run) = (shown.at, shown.run.clone());
    let inspection = client::watch(move || Some(Inspect { at, position: clicked.get()? }));
    let more = move |_| {
        document().get_element_by_id("view").iter().for_each(web_sys::Element::scroll_into_view);
        clicked.set(None);
    };
    let contents = move |inspection: Arc<Inspection>| {
        view! {
            <strong>{format!("{}, {}", size(inspection.moment.allocated), words::when(&run.digest, &inspection.moment))}</strong>
            {labelled(largest_lines(&inspection, GLIMPSED_LINES))}
            {note(&dead(&inspection))}
        }
        .into_any()
    };
    let panel = move || {
        view! {
            <div class="card" id="glimpse" role="status">
                {answered(inspection.get(), &contents)}
                <div class="row">
                    <button class="link" on:click=more>"All live blocks"</button>
                    <button class="link push" on:click=move |_| clicked.set(None)>"Hide"</button>
                </div>
            </div>
        }
    };
    (move || clicked.get().map(|_| panel())).into_any()
}
