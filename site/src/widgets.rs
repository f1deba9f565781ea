//! Small pieces that several views use. Text always goes in as text nodes, never as HTML.

use leptos::{html, prelude::*};
use whyoom_model::digest::{Frame, Role, ratio};
use whyoom_report::{
    Document, Part, Portion,
    words::{self, capitalized, size},
};
use whyoom_trace::text::printable;

use crate::{
    app::App,
    browser,
    chart::{legend::swatch, palette},
};

/// A sentence whose backticks mark code.
pub fn prose(text: &str) -> AnyView {
    let piece = |(index, piece): (usize, &str)| match index % 2 {
        0 => piece.to_owned().into_any(),
        _ => view! { <code>{piece.to_owned()}</code> }.into_any(),
    };
    text.split('`').enumerate().map(piece).collect_view().into_any()
}

/// Text from the trace, shown as code.
pub fn code(text: &str) -> AnyView {
    if text.is_empty() { ().into_any() } else { prose(&words::code(text)) }
}

pub fn text(text: impl Into<String>) -> AnyView {
    text.into().into_any()
}

pub fn note(text: &str) -> AnyView {
    view! { <p class="muted">{prose(&capitalized(text))}</p> }.into_any()
}

pub fn bullets(items: impl IntoIterator<Item = String>) -> AnyView {
    view! { <ul>{items.into_iter().map(|item| view! { <li>{prose(&item)}</li> }).collect_view()}</ul> }.into_any()
}

pub fn source_lines(frames: &[Frame]) -> AnyView {
    bullets(frames.iter().map(words::line))
}

pub fn labelled(lines: impl IntoIterator<Item = (impl ToString, String)>) -> AnyView {
    let line = |(label, value): (_, String)| view! { <dt>{ToString::to_string(&label)}</dt><dd>{prose(&value)}</dd> };
    view! { <dl>{lines.into_iter().map(line).collect_view()}</dl> }.into_any()
}

/// A table in a box that scrolls. The box takes the keyboard's focus, and so needs a `name` for
/// screen readers.
pub fn table(name: &str, header: Vec<AnyView>, rows: Vec<Vec<AnyView>>) -> AnyView {
    let row = |cells: Vec<AnyView>| view! { <tr>{cells.into_iter().map(|cell| view! { <td>{cell}</td> }).collect_view()}</tr> };
    table_of(name, header, rows.into_iter().map(row).collect_view().into_any())
}

/// The same, for rows that the caller has made.
pub fn table_of(name: &str, header: Vec<AnyView>, rows: AnyView) -> AnyView {
    view! {
        <div class="scroll" tabindex="0" role="group" aria-label=name.to_owned()>
            <table>
                <thead><tr>{header.into_iter().map(|cell| view! { <th scope="col">{cell}</th> }).collect_view()}</tr></thead>
                <tbody>{rows}</tbody>
            </table>
        </div>
    }
    .into_any()
}

pub fn header<const N: usize>(names: [&str; N]) -> Vec<AnyView> {
    names.into_iter().map(text).collect()
}

pub fn document(document: &Document) -> AnyView {
    let cells = |row: &Vec<String>| row.iter().map(|cell| prose(cell)).collect::<Vec<_>>();
    let part = |part: &Part| match part {
        Part::Heading(heading) => view! { <h3>{prose(heading)}</h3> }.into_any(),
        Part::Text(text) => view! { <p>{prose(text)}</p> }.into_any(),
        Part::Bullets(items) => bullets(items.clone()),
        Part::Labelled(lines) => labelled(lines.clone()),
        Part::Table(rows) => {
            table(&rows[0][0], cells(&rows[0]), rows[1..].iter().map(cells).collect())
        }
        Part::Code(code) | Part::Python(code) => view! { <pre>{code.clone()}</pre> }.into_any(),
    };
    document.0.iter().map(part).collect_view().into_any()
}

/// `part` of `whole`, as a CSS percentage.
pub fn percentage(part: u64, whole: u64) -> String {
    format!("{:.3}%", 100.0 * ratio(part, whole).min(1.0))
}

pub fn role(role: Role) -> AnyView {
    view! { <span title=words::role_meaning(role)>{swatch(palette::of_role(role), words::role(role))}</span> }.into_any()
}

/// One bar that is divided into the parts, and a table that says what each is.
pub fn portions(parts: Vec<Portion>) -> AnyView {
    view! { {bar(&parts)}{portion_table(&parts)} }.into_any()
}

pub fn bar(parts: &[Portion]) -> AnyView {
    let total: u64 = parts.iter().map(|part| part.bytes).sum();
    let piece = |part: &Portion| view! { <span style:width=percentage(part.bytes, total) style:background=palette::of_portion(&part.name)></span> };
    view! { <div class="bar wide" aria-hidden="true">{parts.iter().map(piece).collect_view()}</div> }.into_any()
}

pub fn portion_table(parts: &[Portion]) -> AnyView {
    let total: u64 = parts.iter().map(|part| part.bytes).sum();
    let row = |part: &Portion| {
        let meaning =
            view! { <span class="muted meaning">{part.meaning.clone()}</span> }.into_any();
        vec![
            swatch(palette::of_portion(&part.name), &part.name),
            text(size(part.bytes)),
            text(words::percent(part.bytes, total)),
            meaning,
        ]
    };
    let rows = parts.iter().filter(|part| part.bytes > 0).map(row).collect();
    table("Breakdown", header(["What", "Size", "Share", "Meaning"]), rows)
}

/// An answer from the worker, or why there is none.
pub fn answered<T>(answer: Option<Result<T, String>>, show: impl FnOnce(T) -> AnyView) -> AnyView {
    match answer {
        None => note("Working…"),
        Some(Err(problem)) => note(&problem),
        Some(Ok(answer)) => show(answer),
    }
}

pub fn choice(
    label: &'static str,
    options: Vec<String>,
    chosen: Signal<usize>,
    choose: impl Fn(usize) + 'static,
) -> AnyView {
    let option = |(index, name): (usize, String)| view! { <option value=index prop:selected=move || chosen.get() == index>{name}</option> };
    view! {
        <label>{label}
            <select aria-label=label on:change=move |event| event_target_value(&event).parse().into_iter().for_each(&choose)>
                {options.into_iter().enumerate().map(option).collect_view()}
            </select>
        </label>
    }
    .into_any()
}

/// A field for a whole number from 1 up, which may be left empty.
pub fn number(
    label: &'static str,
    value: Signal<Option<u64>>,
    hint: &'static str,
    set: impl Fn(Option<u64>) + 'static,
) -> AnyView {
    view! {
        <label>{label}
            <input type="number" min="1" placeholder=hint
                prop:value=move || value.get().map(|value| value.to_string()).unwrap_or_default()
                on:change=move |event| set(event_target_value(&event).parse().ok().filter(|value| (1..1 << 32).contains(value))) />
        </label>
    }
    .into_any()
}

pub fn checkbox(label: AnyView, checked: Signal<bool>, set: impl Fn(bool) + 'static) -> AnyView {
    view! {
        <label>
            <input type="checkbox" prop:checked=checked on:change=move |event| set(event_target_checked(&event)) />
            <span>{label}</span>
        </label>
    }
    .into_any()
}

pub fn file_button(app: App, label: &'static str, class: &'static str, add: bool) -> AnyView {
    let chosen = move |event| {
        let input: web_sys::HtmlInputElement = event_target(&event);
        app.load_files(browser::files(input.files()), add);
        input.set_value("");
    };
    view! { <label class=format!("button {class}")>{label}<input type="file" multiple on:change=chosen /></label> }.into_any()
}

pub fn button(
    label: impl Into<String>,
    class: &'static str,
    click: impl Fn() + 'static,
) -> AnyView {
    let click: Box<dyn Fn()> = Box::new(click);
    view! { <button class=class on:click=move |_| click()>{label.into()}</button> }.into_any()
}

/// Code in a box, beside a button that copies it. Where the page may not copy, the code is selected.
fn copyable(label: &'static str, class: &'static str, text: String, shown: AnyView) -> AnyView {
    let (said, code) = (RwSignal::new(label), NodeRef::<html::Pre>::new());
    let copy = move |_| {
        let text = text.clone();
        leptos::task::spawn_local(async move {
            let has_copied = browser::copy(&text).await;
            if let Some(code) = code.try_get_untracked().flatten().filter(|_| !has_copied) {
                browser::select(&code);
            }
            said.try_set(if has_copied { "Copied" } else { "Selected: now copy it" });
        });
    };
    view! {
        <div class="copyable">
            <pre node_ref=code>{shown}</pre>
            <button class=class aria-live="polite" on:click=copy>{said}</button>
        </div>
    }
    .into_any()
}

pub fn command(label: &'static str, class: &'static str, command: &str) -> AnyView {
    copyable(label, class, command.into(), text(command))
}

pub fn patch(diff: &str) -> AnyView {
    let lines: Vec<String> = diff.lines().map(|line| printable(line) + "\n").collect();
    let line = |line: &String| match line.chars().next() {
        Some('-') => view! { <del>{line.clone()}</del> }.into_any(),
        Some('+') => view! { <ins>{line.clone()}</ins> }.into_any(),
        _ => text(line),
    };
    copyable("Copy the patch", "", lines.concat(), lines.iter().map(line).collect_view().into_any())
}
