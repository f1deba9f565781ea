//! The bar over a followed run: how far it has come, and how long its device will last.

use leptos::prelude::*;
use whyoom_report::{live, words};

use crate::{
    app::{App, Following, Shown},
    widgets::prose,
};

const WAITING: &str =
    "Reading the trace, or waiting for its first record. Recording starts at `import torch`.";

pub fn view(app: App, shown: Memo<Option<Shown>>) -> AnyView {
    let following = move || app.following.get().unwrap_or_default();
    let state = move || {
        let Following { is_paused, is_held, problem } = following();
        let run =
            shown.get().map(|shown| words::capitalized(&live::heading(&shown.run.digest)) + ".");
        let pause = match (is_paused, is_held) {
            (true, _) => Some("Updates are paused.".into()),
            (_, true) => Some("Updates wait while this view is open.".into()),
            _ => None,
        };
        prose(&words::sentences([run.or(Some(WAITING.into())), problem.or(pause)]))
    };
    let time_left = move || {
        let run = shown.get()?.run;
        live::time_left(&run.digest, &run.report)
    };
    let switch =
        move |_| app.following.update(|it| it.iter_mut().for_each(|it| it.is_paused ^= true));
    view! {
        <section class="card row" id="live" aria-label="Following">
            <span>{state}" "<strong>{time_left}</strong></span>
            <button class="push" on:click=switch>{move || if following().is_paused { "Resume" } else { "Pause" }}</button>
        </section>
    }
    .into_any()
}
