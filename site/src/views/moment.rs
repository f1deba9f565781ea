//! What is alive at one instant: a breakdown, a flame graph and a table.

use std::sync::Arc;

use leptos::prelude::*;
use whyoom_analysis::{
    digest::Frame,
    inspect::{Flame, Inspection, Row},
    report,
    words::{self, number, size},
};
use whyoom_analyzer_wasm::queries::{Inspect, Stack};
use whyoom_trace::{SiteId, is_library, text::printable};

use crate::{
    app::{App, Shown},
    chart::palette,
    client::{self, Answer},
    widgets::{self, answered, category, code, note, portions, table, text},
};

const ROWS_SHOWN: usize = 200;
const FLAME_HEIGHT: usize = 22;
/// Narrower boxes than this share of the width could not be seen.
const NARROWEST_FLAME: u64 = 400;

type Order = fn(&Row, &Row) -> std::cmp::Ordering;

const COLUMNS: [(&str, Order); 6] = [
    ("Size", |a, b| b.share.bytes.cmp(&a.share.bytes)),
    ("Blocks", |a, b| b.share.blocks.cmp(&a.share.blocks)),
    ("What", |a, b| a.share.category.cmp(&b.share.category)),
    ("Shape", |a, b| a.share.shape.cmp(&b.share.shape)),
    ("Where", |a, b| a.share.place.frames.cmp(&b.share.place.frames)),
    ("Held by", |a, b| holder(a).cmp(holder(b))),
];

fn holder(row: &Row) -> &str {
    if row.name.is_empty() {
        row.share.holder.as_ref().map_or("", |holder| &holder.path)
    } else {
        &row.name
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
            {shown.device().map(|device| portions(report::portions(device, &inspection.moment)))}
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
        let (colour, label) = (palette::of_portion(flame.category.name()), printable(&flame.label));
        view! {
            <div title=format!("{label}: {}", size(flame.bytes)) style:background=colour style:color=palette::ink_on(colour)
                style:top=format!("{}px", flame.depth * FLAME_HEIGHT) style:left=widgets::share(flame.offset, total)
                style:width=widgets::share(flame.bytes, total) style:padding=(flame.bytes < total / 50).then_some("0")>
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
                row.share.place.label(),
                row.share.shape,
                row.share.category.name(),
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
            let share = &row.share;
            vec![
                text(size(share.bytes)),
                text(number(share.blocks)),
                category(share.category),
                code(&share.shape),
                site_button(row, site),
                code(holder(row)),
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
    view! { <button class="link" on:click=move |_| chosen.set(Some(site))>{printable(&row.share.place.label())}</button> }.into_any()
}

/// The chosen site's stack: the user's frames first, and libraries' folded.
pub fn stack(run: usize, site: RwSignal<Option<SiteId>>) -> AnyView {
    let frames = client::watch(move || Some(Stack { run, site: site.get()? }));
    let list =
        |frames: &[&Frame]| {
            widgets::bullets(frames.iter().map(|frame| {
                format!("{} in {}", report::line(frame), words::code(&frame.function))
            }))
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
