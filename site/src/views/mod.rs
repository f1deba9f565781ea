//! The page's layout, and one file for each view.

mod allocator;
mod autograd;
mod blocks;
mod compare;
mod findings;
mod leaks;
mod moment;
mod share;
mod timeline;
mod verdict;
mod welcome;
mod whatif;

use leptos::{ev, prelude::*};
use wasm_bindgen::JsCast;

use crate::{
    app::{App, Shown},
    browser,
    widgets::{self, choice, file_button, prose},
};

type Tab = (&'static str, &'static str, fn(App, Shown) -> AnyView);

/// Each view's name in the address, its label, and how to build it. The first is the default.
const TABS: [Tab; 8] = [
    ("findings", "Findings", findings::view),
    ("leaks", "Leaks", leaks::view),
    ("moment", "Moment", moment::view),
    ("autograd", "Autograd", autograd::view),
    ("allocator", "Allocator", allocator::view),
    ("whatif", "What if", whatif::view),
    ("compare", "Compare", compare::view),
    ("share", "Share", share::view),
];

const THEME: &str = "whyoom-theme";

#[component]
pub fn Page() -> impl IntoView {
    let app = App::start();
    let (dragging, repaint) = (accept_drops(app), Trigger::new());
    let shown = Memo::new(move |_| app.shown());
    window_event_listener(ev::resize, move |_| repaint.notify());
    let switch_theme = follow_theme(repaint);
    view! {
        <header>
            <h1>"why"<span>"oom"</span></h1>
            {move || shown.get().map(|shown| selectors(app, &shown))}
            <button on:click=move |_| switch_theme()>"Theme"</button>
        </header>
        <main class:dragging=dragging>
            {move || app.error.get().map(|error| view! { <div class="card error" role="alert">{prose(&error)}</div> })}
            <Show when=move || app.loading.read().is_some()>
                <div class="card row" role="status">
                    "Reading the trace…"
                    <progress aria-label="Progress" max="1" value=move || app.loading.get().filter(|&done| done > 0.0)></progress>
                    <button on:click=move |_| app.close()>"Cancel"</button>
                </div>
            </Show>
            {move || app.explanation.get().map(welcome::explanation)}
            {move || shown.get().map_or_else(|| welcome::view(app), |shown| loaded(app, shown, repaint))}
        </main>
    }
}

fn loaded(app: App, shown: Shown, repaint: Trigger) -> AnyView {
    let current = app.part(|spot| TABS.iter().position(|tab| tab.0 == spot.tab).unwrap_or(0));
    let button = |(index, &(name, label, _)): (usize, &Tab)| {
        let is_current = move || (current.get() == index).to_string();
        view! { <button aria-current=is_current on:click=move |_| app.spot.update(|spot| spot.tab = name.into())>{label}</button> }
    };
    let (verdict, timeline) = (
        verdict::view(&shown),
        shown.device().is_some().then(|| timeline::view(app, shown.clone(), repaint)),
    );
    view! {
        {verdict}
        {timeline}
        {move || Some(app.job.get()).filter(|job| !job.0.is_empty()).map(|job| view! {
            <section class="card" id="job" aria-label="Side by side">{widgets::document(&job)}</section>
        })}
        <section class="card" aria-label="Views">
            <nav>{TABS.iter().enumerate().map(button).collect_view()}</nav>
            <div id="view">{move || {
                let (name, _, build) = TABS[current.get()];
                if name != "share" {
                    app.last_tab.set_value(name.into());
                }
                untrack(|| build(app, shown.clone()))
            }}</div>
        </section>
    }
    .into_any()
}

fn selectors(app: App, shown: &Shown) -> AnyView {
    let at = shown.at;
    let runs: Vec<String> = app.runs.read().iter().map(|run| run.name.clone()).collect();
    let devices: Vec<String> =
        shown.run.digest.devices.iter().map(|device| device.device.to_string()).collect();
    let choose_device =
        move |device| app.spot.update(|spot| (spot.at.device, spot.instant) = (device, None));
    view! {
        <div class="row">
            {(runs.len() > 1).then(|| choice("Trace", runs, at.run.into(), move |run| app.choose_run(run)))}
            {(devices.len() > 1).then(|| choice("Device", devices, at.device.into(), choose_device))}
        </div>
        {file_button(app, "Open", "", false)}
        <button on:click=move |_| app.close()>"Close"</button>
    }
    .into_any()
}

/// Lets files be dropped, and text be pasted, anywhere on the page. The signal says whether a file
/// is being dragged.
fn accept_drops(app: App) -> RwSignal<bool> {
    let dragging = RwSignal::new(false);
    window_event_listener(ev::dragover, move |event| {
        event.prevent_default();
        dragging.set(true);
    });
    window_event_listener(ev::dragleave, move |_| dragging.set(false));
    window_event_listener(ev::drop, move |event| {
        event.prevent_default();
        dragging.set(false);
        app.load_files(browser::files(event.data_transfer().and_then(|data| data.files())), false);
    });
    window_event_listener(ev::paste, move |event| {
        let is_field = event
            .target()
            .and_then(|target| target.dyn_into::<web_sys::Element>().ok())
            .is_some_and(|target| target.matches("input, textarea") == Ok(true));
        let pasted = event
            .unchecked_ref::<web_sys::ClipboardEvent>()
            .clipboard_data()
            .and_then(|data| data.get_data("text").ok());
        pasted
            .into_iter()
            .filter(|text| !is_field && !text.is_empty())
            .for_each(|text| app.load_text(text));
    });
    dragging
}

/// Repaints when the system's theme changes. Returns the function that switches to the other one.
fn follow_theme(repaint: Trigger) -> impl Fn() {
    let prefers_dark = window().match_media("(prefers-color-scheme: dark)").ok().flatten();
    let on_change =
        wasm_bindgen::closure::Closure::<dyn Fn()>::new(move || repaint.notify()).into_js_value();
    prefers_dark.iter().for_each(|query| query.set_onchange(Some(on_change.unchecked_ref())));
    let set = |theme: &str| {
        document().document_element().map(|root| root.set_attribute("data-theme", theme))
    };
    browser::storage().and_then(|storage| set(&storage.get_item(THEME).ok()??));
    move || {
        let Some(root) = document().document_element() else { return };
        let is_dark = root
            .get_attribute("data-theme")
            .map_or(prefers_dark.as_ref().is_some_and(|query| query.matches()), |theme| {
                theme == "dark"
            });
        let theme = if is_dark { "light" } else { "dark" };
        set(theme);
        browser::storage().map(|storage| storage.set_item(THEME, theme));
        repaint.notify();
    }
}
