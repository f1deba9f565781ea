//! Under `whyoom view --follow`: asks the server for the traces' new bytes, again and again.
//!
//! `cli/src/follow/server.rs` lists what that server answers.

use std::time::Duration;

use futures_channel::oneshot;
use leptos::{prelude::*, task::spawn_local};
use whyoom_analyzer_wasm::queries::{Follow, SideBySide};
use whyoom_report::words::code;

use crate::{app::App, browser, client};

const PAUSE: Duration = Duration::from_millis(300);
const LOST: &str = "`whyoom view --follow` has ended, so this page no longer updates.";

/// Follows whenever the page shows the server's traces.
pub fn when_asked(app: App) {
    let asked_in =
        Memo::new(move |_| app.following.read().is_some().then(|| app.generation.get_value()));
    Effect::new(move || {
        if asked_in.get().is_some() {
            start(app);
        }
    });
}

/// It ends when the page is closed, or opens something else.
fn start(app: App) {
    let generation = app.generation.get_value();
    let state =
        move || app.following.get_untracked().filter(|_| app.generation.get_value() == generation);
    spawn_local(async move {
        let mut offsets = Vec::new();
        while let Some(now) = state() {
            if app.runs.read_untracked().is_empty() || !(now.is_paused || now.is_held) {
                let problem = update(app, &mut offsets, || state().is_some()).await.err();
                if state().is_some_and(|now| now.problem != problem) {
                    app.following
                        .update(|it| it.iter_mut().for_each(|it| it.problem.clone_from(&problem)));
                }
                if problem.as_deref() == Some(LOST) {
                    return;
                }
            }
            let (wake, woken) = oneshot::channel();
            set_timeout(move || _ = wake.send(()), PAUSE);
            let _ = woken.await;
        }
    });
}

/// Brings each trace up to date. `offsets` has where to read each from.
async fn update(
    app: App,
    offsets: &mut Vec<u64>,
    is_wanted: impl Fn() -> bool,
) -> Result<(), String> {
    let list = browser::fetch("traces").await.map_err(|_| LOST)?.to_vec();
    let (is_first, mut has_changed, mut result) =
        (app.runs.read_untracked().is_empty(), false, Ok(()));
    for (source, line) in String::from_utf8_lossy(&list).lines().enumerate() {
        let (state, name) = line.split_once(' ').unwrap_or_default();
        offsets.resize(offsets.len().max(source + 1), 0);
        let query = Follow { source, name: name.into(), is_written: state == "written" };
        let bytes = match state {
            "gone" => continue,
            _ => browser::fetch(&format!("trace/{source}/{}", offsets[source])).await,
        };
        let (Ok(bytes), true) = (bytes, is_wanted()) else { continue };
        match client::answer(query, Some(bytes)).await {
            Ok(followed) => {
                offsets[source] = followed.wanted_from;
                if let Some((index, run)) = followed.run.filter(|_| is_wanted()) {
                    app.set_run(index, run);
                    has_changed = true;
                }
            }
            Err(problem) => {
                (offsets[source], result) = (0, Err(format!("{}: {problem}.", code(name))))
            }
        }
    }
    if has_changed {
        let job = client::answer(SideBySide {}, None).await?;
        if is_first && job.names.len() > 1 {
            app.spot.update(|spot| spot.prefer_run(job.worst));
        }
        app.job.set(job);
    }
    result
}
