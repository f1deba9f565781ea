//! The page's layout, and one file for each view.

mod allocator;
mod autograd;
mod blocks;
mod compare;
mod explanation;
mod findings;
mod first_look;
mod leaks;
mod live;
mod modules;
mod moment;
mod share;
mod start;
mod timeline;
mod verdict;
mod welcome;
mod whatif;

use leptos::{ev, prelude::*};
use wasm_bindgen::JsCast;
use whyoom_analyzer_wasm::queries::Selection;

use crate::{
    app::{App, Shown},
    browser,
    spot::{Source, VIEWS},
    widgets::{self, choice, file_button, note, prose},
};

/// How to build a view, and what becomes of it when a followed run grows.
#[derive(Clone, Copy)]
enum Build {
    /// It is built anew.
    Anew(fn(App, Shown) -> AnyView),
    /// It stays, and updates itself.
    Once(fn(App, Signal<Shown>) -> AnyView),
    /// It has fields that the user may be filling in, so updates wait until it is closed.
    Holding(fn(App, Shown) -> AnyView),
}

type Tab = (&'static str, Build);

/// For each of [`VIEWS`]: its label, and how to build it.
const TABS: [Tab; VIEWS.len()] = [
    ("Findings", Build::Anew(findings::view)),
    ("Leaks", Build::Anew(leaks::view)),
    ("Modules", Build::Once(modules::view)),
    ("Moment", Build::Once(moment::view)),
    ("Autograd", Build::Anew(autograd::view)),
    ("Allocator", Build::Once(allocator::view)),
    ("What if", Build::Holding(whatif::view)),
    ("Compare", Build::Holding(compare::view)),
    ("Share", Build::Holding(share::view)),
];

const THEME: &str = "whyoom-theme";

#[component]
pub fn Page() -> impl IntoView {
    let app = App::start();
    crate::follow::when_asked(app);
    let (dragging, repaint) = (accept_drops(app), Trigger::new());
    let shown = Memo::new(move |_| app.shown());
    // Everything is built anew when this changes, which it does not as a followed run grows.
    let selection = Memo::new(move |_| {
        shown.get().map(|it| (it.at, it.device().map(|one| one.device), app.openings.get()))
    });
    let choices = Memo::new(move |_| shown.get().map(|shown| Choices::new(app, &shown)));
    let follows = Memo::new(move |_| app.following.read().is_some());
    let is_looking = Memo::new(move |_| app.first_look.read().is_some());
    let is_explaining = Memo::new(move |_| app.explanation.read().is_some());
    let content = move || match selection.get().and(shown.get_untracked()) {
        _ if is_looking.get() => first_look::view(app, repaint),
        Some(first) => {
            // A view may read this once more, after its run has been closed.
            let latest = Memo::new(move |last: Option<&Shown>| {
                shown.get().or(last.cloned()).unwrap_or(first.clone())
            });
            untrack(|| loaded(app, latest.into(), repaint))
        }
        None if follows.get() || is_explaining.get() => ().into_any(),
        None => welcome::view(app),
    };
    let notice = Memo::new(move |_| notice(app, shown.get()));
    window_event_listener(ev::resize, move |_| repaint.notify());
    let switch_theme = follow_theme(repaint);
    view! {
        <header>
            <h1>"why"<span>"oom"</span></h1>
            {move || choices.get().map(|choices| selectors(app, choices))}
            <Show when=move || choices.read().is_some() || is_explaining.get()>
                {file_button(app, "Open", "", false)}
                <button on:click=move |_| app.close()>"Close"</button>
            </Show>
            <button on:click=move |_| switch_theme()>"Theme"</button>
        </header>
        <main class:dragging=dragging>
            {move || Some(app.errors.get()).filter(|all| !all.is_empty()).map(|all| view! {
                <div class="card error" role="alert">{all.iter().map(|error| view! { <p>{prose(error)}</p> }).collect_view()}</div>
            })}
            {move || notice.get().map(|text| view! { <div class="card" id="notice" role="status">{note(text)}</div> })}
            <Show when=move || app.loading.read().is_some()>
                <div class="card row" role="status">
                    "Reading the trace…"
                    <progress aria-label="Progress" max="1" value=move || app.loading.get().filter(|&done| done > 0.0)></progress>
                    <button on:click=move |_| app.close()>"Cancel"</button>
                </div>
            </Show>
            {move || app.explanation.get().map(explanation::view)}
            {move || follows.get().then(|| live::view(app, shown))}
            {content}
        </main>
    }
}

/// What the address asks for, and the page cannot show.
fn notice(app: App, shown: Option<Shown>) -> Option<&'static str> {
    let spot = app.spot.read();
    let Some(Shown { at, run }) = shown else {
        let is_lost = matches!(spot.source, Source::Chosen(_))
            && !app.chosen.read_value().contains_key(&spot.source);
        return is_lost.then_some("This address is of a file or a pasted text, which a link cannot hold. Open it again to see the same view.");
    };
    let is_past_end = |position| position > run.digest.end;
    match () {
        () if spot.run.is_some_and(|index| index != at.run) => {
            Some("The address names a trace that is not open, so this is the first.")
        }
        () if spot.device != at.device => {
            Some("The address names a device that this trace does not have, so this is the first.")
        }
        () if spot.instant.is_some_and(is_past_end) => Some(
            "The address names an instant past the end of this trace, so this shows its highest moment.",
        ),
        () if spot.range.as_ref().is_some_and(|it| is_past_end(it.end)) => Some(
            "The address names a stretch past the end of this trace, so this shows the whole run.",
        ),
        () => None,
    }
}

fn loaded(app: App, shown: Signal<Shown>, repaint: Trigger) -> AnyView {
    let current = app.part(|spot| VIEWS.iter().position(|&name| name == spot.tab).unwrap_or(0));
    let button = |(index, &(label, _)): (usize, &Tab)| {
        let is_current = move || (current.get() == index).to_string();
        view! { <button aria-current=is_current on:click=move |_| app.spot.update(|spot| spot.tab = VIEWS[index].into())>{label}</button> }
    };
    let timeline = shown.read().device().is_some().then(|| timeline::view(app, shown, repaint));
    Effect::new(move || {
        let is_held = matches!(TABS[current.get()].1, Build::Holding(_));
        app.following.update(|it| it.iter_mut().for_each(|it| it.is_held = is_held));
    });
    view! {
        {move || verdict::view(app, &shown.read())}
        {timeline}
        {move || Some(app.job.read().table.clone()).filter(|job| !job.0.is_empty()).map(|job| view! {
            <section class="card" id="job" aria-label="Side by side">{widgets::document(&job)}</section>
        })}
        <section class="card" id="views" aria-label="Views">
            <nav>{TABS.iter().enumerate().map(button).collect_view()}</nav>
            <div id="view">{move || {
                let (name, build) = (VIEWS[current.get()], TABS[current.get()].1);
                if name != "share" {
                    app.last_tab.set_value(name.into());
                }
                match build {
                    Build::Anew(build) => {
                        let shown = shown.get();
                        untrack(|| build(app, shown))
                    }
                    Build::Once(build) => untrack(|| build(app, shown)),
                    Build::Holding(build) => untrack(|| build(app, shown.get())),
                }
            }}</div>
        </section>
    }
    .into_any()
}

/// The names of the runs and the devices, and which of each is shown.
#[derive(Clone, PartialEq)]
struct Choices {
    at: Selection,
    /// Each with its index, in the order in which they are listed.
    runs: Vec<(usize, String)>,
    devices: Vec<String>,
}

impl Choices {
    fn new(app: App, shown: &Shown) -> Self {
        Choices {
            at: shown.at,
            runs: app.names(),
            devices: shown.run.digest.devices.iter().map(|one| one.device.to_string()).collect(),
        }
    }
}

fn selectors(app: App, Choices { at, runs, devices }: Choices) -> AnyView {
    let choose_device = move |device| {
        app.spot.update(|spot| (spot.device, spot.instant, spot.module) = (device, None, None))
    };
    let (order, runs): (Vec<usize>, Vec<String>) = runs.into_iter().unzip();
    let listed = order.iter().position(|&index| index == at.run).unwrap_or(0);
    view! {
        <div class="row">
            {(runs.len() > 1).then(|| choice("Trace", runs, listed.into(), move |place| app.choose_run(order[place])))}
            {(devices.len() > 1).then(|| choice("Device", devices, at.device.into(), choose_device))}
        </div>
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
