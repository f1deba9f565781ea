//! What is alive at one instant: a breakdown, a flame graph and a table.

use std::sync::Arc;

use leptos::prelude::*;
use whyoom_analyzer_wasm::queries::{Inspect, Stack};
use whyoom_model::digest::Frame;
use whyoom_report::{
    inspect::{Flame, Inspection, Row},
    words::{self, number, size},
};
use whyoom_semantics::is_library;
use whyoom_trace::{SiteId, text::printable};

use crate::{
    app::{App, Shown},
    chart::palette,
    client::{self, Answer},
    widgets::{self, answered, code, note, portions, role, table, text},
};

const ROWS_SHOWN: usize = 200;
const FLAME_HEIGHT: usize = 22;
/// Narrower boxes than this share of the width could not be seen.
const NARROWEST_FLAME: u64 = 400;

type Order = fn(&Row, &Row) -> std::cmp::Ordering;

const COLUMNS: [(&str, Order); 6] = [
    ("Size", |a, b| b.group.bytes.cmp(&a.group.bytes)),
    ("Blocks", |a, b| b.group.blocks.cmp(&a.group.blocks)),
    ("What", |a, b| a.group.role.index().cmp(&b.group.role.index())),
    ("Shape", |a, b| a.group.shape.dims.cmp(&b.group.shape.dims)),
    ("Where", |a, b| a.group.place.frames.cmp(&b.group.place.frames)),
    ("Held by", |a, b| holder(a).cmp(&holder(b))),
];

fn holder(row: &Row) -> String {
    if row.name.is_empty() {
        row.group.holder.as_ref().map_or(String::new(), |holder| words::path(&holder.path))
    } else {
        row.name.clone()
    }
}

/// The chosen instant's contents, and a heading that says when it is.
pub fn chosen(app: App, shown: &Shown) -> (ReadSignal<Answer<Inspect>>, AnyView) {
    let (at, worst, run) = (shown.at, shown.worst_position(), shown.run.clone());
    let instant = app.part(move |spot| spot.instant.filter(|&instant| instant != worst));
    let inspection =
        client::watch(move || Some(Inspect { at, position: instant.get().unwrap_or(worst) }));
    let what = if shown.device().is_some_and(|device| device.oom.is_some()) {
        "the OOM"
    } else {
        "the peak"
    };
    let heading = move || {
        let moment = inspection.get()?.ok()?.moment.clone();
        let name = if moment.position == worst {
            format!("At {what}")
        } else {
            "At the chosen instant".into()
        };
        Some(format!(
            "{name}: {} allocated, {}",
            size(moment.allocated),
            words::when(&run.digest, &moment)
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

pub fn view(app: App, shown: Shown) -> AnyView {
    let (inspection, heading) = chosen(app, &shown);
    let contents = move |inspection: Arc<Inspection>| {
        view! {
            {shown.device().map(|device| portions(whyoom_report::portions(device, &inspection.moment)))}
            {flames(&inspection.flames, inspection.moment.allocated)}
            {rows(shown.at.run, inspection.clone())}
        }
        .into_any()
    };
    view! { {heading}{move || answered(inspection.get(), &contents)} }.into_any()
}

fn flames(all: &[Flame], total: u64) -> AnyView {
    let visible: Vec<&Flame> =
        all.iter().filter(|flame| flame.bytes >= total / NARROWEST_FLAME).collect();
    let Some(deepest) = visible.iter().map(|flame| flame.depth).max() else {
        return note(
            "This trace keeps only the largest call sites of this moment, so there is no flame graph.",
        );
    };
    let flame = |flame: &&Flame| {
        let (colour, label) = (palette::of_role(flame.role), printable(&flame.label));
        view! {
            <div title=format!("{label}: {}", size(flame.bytes)) style:background=colour style:color=palette::ink_on(colour)
                style:top=format!("{}px", flame.depth * FLAME_HEIGHT) style:left=widgets::percentage(flame.offset, total)
                style:width=widgets::percentage(flame.bytes, total) style:padding=(flame.bytes < total / 50).then_some("0")>
                {(flame.bytes >= total / 50).then(|| label.clone())}
            </div>
        }
    };
    view! {
        <h3>"By call stack"</h3>
        {note("Each box is as wide as the memory below it. Libraries' frames are folded into the module and the operator.")}
        <div class="flames" style:height=format!("{}px", (deepest + 1) * FLAME_HEIGHT)>{visible.iter().map(flame).collect_view()}</div>
    }
    .into_any()
}

fn rows(run: usize, inspection: Arc<Inspection>) -> AnyView {
    let (search, order, site) =
        (RwSignal::new(String::new()), RwSignal::new(0), RwSignal::new(None));
    let table = move || {
        let wanted = search.get().to_lowercase();
        let matches = |row: &&Row| {
            format!(
                "{} {} {} {}",
                words::place(&row.group.place),
                row.group.shape,
                words::role(row.group.role),
                holder(row)
            )
            .to_lowercase()
            .contains(&wanted)
        };
        let mut rows: Vec<&Row> = inspection.rows.iter().filter(matches).collect();
        rows.sort_by(|a, b| COLUMNS[order.get()].1(a, b));
        let heading = |(index, (name, _)): (usize, &(&'static str, Order))| {
            view! { <button class="link" on:click=move |_| order.set(index)>{*name}{(order.get() == index).then_some(" ▾")}</button> }.into_any()
        };
        let cells = |row: &&Row| {
            let group = &row.group;
            vec![
                text(size(group.bytes)),
                text(number(group.blocks)),
                role(group.role),
                code(&group.shape.to_string()),
                site_button(row, site),
                code(&holder(row)),
            ]
        };
        table(
            "Live blocks",
            COLUMNS.iter().enumerate().map(heading).collect(),
            rows.iter().take(ROWS_SHOWN).map(cells).collect(),
        )
    };
    view! {
        <h3>"Live blocks"</h3>
        <input type="search" aria-label="Search the live blocks" placeholder="Search" bind:value=search />
        <div id="blocks">{table}</div>
        {stack(run, site)}
    }
    .into_any()
}

pub fn site_button(row: &Row, chosen: RwSignal<Option<SiteId>>) -> AnyView {
    let site = row.site;
    view! { <button class="link" on:click=move |_| chosen.set(Some(site))>{printable(&words::place(&row.group.place))}</button> }.into_any()
}

/// The chosen site's stack: the user's frames first, and libraries' folded.
pub fn stack(run: usize, site: RwSignal<Option<SiteId>>) -> AnyView {
    let frames = client::watch(move || Some(Stack { run, site: site.get()? }));
    let list = |frames: &[&Frame]| {
        widgets::bullets(
            frames
                .iter()
                .map(|frame| format!("{} in {}", words::line(frame), words::code(&frame.function))),
        )
    };
    let show = move |frames: Arc<Vec<Frame>>| {
        let (libraries, users): (Vec<&Frame>, Vec<&Frame>) =
            frames.iter().partition(|frame| is_library(&frame.file));
        view! {
            <div id="stack">
                <h3>"Stack, innermost first"</h3>
                {if frames.is_empty() { note("This trace has no stack for it.") } else { list(&users) }}
                {(!libraries.is_empty()).then(|| view! { <details><summary>{words::count(libraries.len() as u64, "library frame")}</summary>{list(&libraries)}</details> })}
            </div>
        }
    };
    (move || frames.get().and_then(Result::ok).map(show)).into_any()
}
