//! Two steps, two ranks or two traces, side by side.

use leptos::prelude::*;
use whyoom_analyzer_wasm::queries::Compare;

use crate::{
    app::{App, Shown},
    client,
    widgets::{answered, choice, document, file_button, note, number},
};

pub fn view(app: App, shown: Shown) -> AnyView {
    let names = Memo::new(move |_| {
        app.job.read().names.iter().map(|name| name.replace('`', "")).collect::<Vec<_>>()
    });
    let sides = move || {
        let (names, ours) = (names.get(), shown.at.run);
        // With one trace, the usual step against the peak. With more, this one's peak against another's.
        let usual =
            shown.device().and_then(|device| device.usual.as_ref()).map(|usual| usual.step.index);
        let first = if names.len() > 1 {
            [(ours, None), ((ours + 1) % names.len(), None)]
        } else {
            [(ours, usual), (ours, None)]
        };
        let sides = RwSignal::new(first);
        let diff = client::watch(move || Some(Compare { sides: sides.get() }));
        let side = |index: usize, label, step_label| {
            let (run, step) = (
                Signal::derive(move || sides.get()[index].0),
                Signal::derive(move || sides.get()[index].1.map(|step: u64| step + 1)),
            );
            view! {
                <div class="row">
                    {choice(label, names.clone(), run, move |run| sides.update(|sides| sides[index].0 = run))}
                    {number(step_label, step, "peak", move |step| sides.update(|sides| sides[index].1 = step.map(|step| step - 1)))}
                </div>
            }
        };
        view! {
            <div class="columns">{side(0, "Before", "at step")}{side(1, "After", "and step")}</div>
            <div id="comparison" aria-busy=diff.aria_busy()>{move || answered(diff.get(), |diff| document(&diff))}</div>
        }
    };
    view! {
        <div class="row">
            {file_button(app, "Add a trace", "", true)}
            {note("Compare two steps of this run, or add another run or rank. With no step, a side is its run's peak.")}
        </div>
        {sides}
    }
    .into_any()
}
