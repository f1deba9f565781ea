//! How to install whyoom and record a trace: for a script, in a notebook, and on Windows.

use leptos::prelude::*;

use crate::widgets::{command, note, prose};

#[derive(Clone, Copy, PartialEq)]
pub enum Setting {
    Script,
    Notebook,
    Windows,
}

const SETTINGS: [(Setting, &str); 3] = [
    (Setting::Script, "A script"),
    (Setting::Notebook, "A notebook"),
    (Setting::Windows, "Windows"),
];

/// Each step's words, and what to type for it.
fn steps(setting: Setting, script: &str) -> [(&'static str, String); 3] {
    match setting {
        Setting::Script => [
            (
                "Download the wheel for your system from whyoom's releases. Install it into the Python that has your torch:",
                "pip install whyoom-*.whl".into(),
            ),
            (
                "Put `whyoom run` where you had `python`, and keep your arguments. It prints a report, and writes a `.whyoom` file to drop on this page:",
                format!("whyoom run {script}"),
            ),
            (
                "On Linux, whyoom can also try remedies until one fits. Name your own card; `whyoom gpus` lists them:",
                format!("whyoom solve --gpu T4 {script}"),
            ),
        ],
        Setting::Notebook => [
            (
                "Download the wheel from whyoom's releases, and put it beside the notebook. Colab and Kaggle take the one for Linux. Then run:",
                "%pip install whyoom-*.whl".into(),
            ),
            (
                "Right after the error, and before any restart, see which variables hold the memory:",
                "import whyoom\n%whyoom".into(),
            ),
            (
                "To record a whole run, make this the first line of the cell that trains:",
                "%%whyoom".into(),
            ),
        ],
        Setting::Windows => [
            (
                "Download the wheel for Windows from whyoom's releases. Install it into the Python that has your torch:",
                format!(
                    "python -m pip install whyoom-{}-cp310-abi3-win_amd64.whl",
                    env!("CARGO_PKG_VERSION")
                ),
            ),
            (
                "Run your program through it, with your usual arguments. It prints a report, and writes a `.whyoom` file to drop on this page:",
                format!("python -m whyoom run {script}"),
            ),
            (
                "ComfyUI's portable build has a Python of its own. There, start both commands with this in place of `python`:",
                r"python_embeded\python.exe".into(),
            ),
        ],
    }
}

pub fn view(first: Setting, script: String) -> AnyView {
    let chosen = RwSignal::new(first);
    let tab = move |(setting, label): (Setting, &'static str)| {
        let is_pressed = move || (chosen.get() == setting).to_string();
        view! { <button aria-pressed=is_pressed on:click=move |_| chosen.set(setting)>{label}</button> }
    };
    let step = |(words, typed): (&str, String)| view! { <li>{prose(words)}{command("Copy", "", &typed)}</li> };
    view! {
        <div id="start">
            <div class="row switch" role="group" aria-label="Where your program runs">{SETTINGS.map(tab)}</div>
            <ol>{move || steps(chosen.get(), &script).map(step)}</ol>
            {note("Your program needs no changes, and nothing is uploaded.")}
        </div>
    }
    .into_any()
}
