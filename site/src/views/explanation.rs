//! A pasted error, explained: what happened, the card's memory, what to try, and how to learn more.

use leptos::prelude::*;
use whyoom_report::{explain::Explanation, words::size};

use super::start::{self, Setting};
use crate::widgets::{bar, document, note, percentage, portion_table, prose};

pub fn view(explanation: Explanation) -> AnyView {
    let setting = match () {
        () if explanation.is_notebook => Setting::Notebook,
        () if explanation.is_windows => Setting::Windows,
        () => Setting::Script,
    };
    view! {
        <section class="card" id="explanation">
            <h2>{explanation.headline.clone()}</h2>
            <p>{prose(&explanation.summary)}</p>
            {(!explanation.portions.is_empty()).then(|| card(&explanation))}
            {explanation.notes.iter().map(|text| note(text)).collect_view()}
            <h3>"What to try"</h3>
            {document(&explanation.advice())}
        </section>
        <section class="card" aria-label="Installing">
            <h3>"An error does not say what holds the memory. A trace does"</h3>
            {start::view(setting, explanation.script)}
        </section>
    }
    .into_any()
}

/// The card's memory as a bar, with its limit above it and the request below, to the same scale.
fn card(Explanation { portions, picture, figures, .. }: &Explanation) -> AnyView {
    let whole: u64 = portions.iter().map(|part| part.bytes).sum();
    let (start, requested) = (picture.request_start, figures.requested.unwrap_or(0));
    let scale =
        whole.max(start.saturating_add(requested)).max(picture.limit.as_ref().map_or(0, |it| it.0));
    let mut portions = portions.clone();
    portions.sort_by_key(|part| part.name == "free");
    let limit = picture.limit.as_ref().map(|(bytes, words)| {
        view! { <div class="muted">{words.clone()}</div><div class="limit" style:width=percentage(*bytes, scale)></div> }
    });
    let request = figures.requested.map(|bytes| view! {
        <div class="request" style:margin-left=format!("min({}, 100% - 3px)", percentage(start, scale)) style:width=percentage(bytes, scale)></div>
        <div class="muted"><span class="swatch asked"></span>{format!("The program asked for {} more", size(bytes))}</div>
    });
    view! {
        <figure id="card" aria-label="The card's memory">
            {limit}
            <div style:width=percentage(whole, scale)>{bar(&portions)}</div>
            {request}
        </figure>
        {portion_table(&portions)}
    }
    .into_any()
}
