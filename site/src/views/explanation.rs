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

/// The card's memory as a bar, and below it the request, to the same scale. The request starts where
/// the free memory does, so that what did not fit sticks out.
fn card(Explanation { portions, figures, .. }: &Explanation) -> AnyView {
    let whole: u64 = portions.iter().map(|part| part.bytes).sum();
    let free: u64 = portions.iter().filter(|part| part.name == "free").map(|part| part.bytes).sum();
    let (used, requested) = (whole - free, figures.requested.unwrap_or(0));
    let scale = whole.max(used.saturating_add(requested));
    let mut portions = portions.clone();
    portions.sort_by_key(|part| part.name == "free");
    let capacity = figures.capacity.map(|bytes| format!("The card has {}.", size(bytes)));
    let request =
        figures.requested.map(|bytes| format!("The program asked for {} more.", size(bytes)));
    let about = whyoom_report::words::sentences([capacity.clone(), request.clone()]);
    view! {
        <figure id="card" role="img" aria-label=format!("The card's memory. {about}")>
            <div class="muted">{capacity}</div>
            <div style:width=percentage(whole, scale)>{bar(&portions)}</div>
            {request.map(|words| view! {
                <div class="request" style:margin-left=format!("min({}, 100% - 3px)", percentage(used, scale)) style:width=percentage(requested, scale)></div>
                <div class="muted asked">{words}</div>
            })}
        </figure>
        {portion_table(&portions)}
    }
    .into_any()
}
