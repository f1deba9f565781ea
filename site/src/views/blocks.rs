//! Tables of blocks: those alive at an instant, and those allocated in the range in view. A click
//! on a heading sorts by it.

use std::{cmp::Ordering, ops::Range, sync::Arc};

use leptos::prelude::*;
use whyoom_analyzer_wasm::queries::Stack;
use whyoom_model::digest::Frame;
use whyoom_report::{
    inspect::{Allocation, Inspection, Row},
    views::moment::holder,
    words::{self, count, number, size},
};
use whyoom_semantics::is_library;
use whyoom_trace::{Position, SiteId, text::printable};

use crate::{
    app::App,
    chart::palette,
    client,
    widgets::{self, code, note, role, table, text},
};

/// A heading, and the order that it sorts by.
type Column<T> = (&'static str, fn(&T, &T) -> Ordering);

const LIVE: [Column<Row>; 7] = [
    ("Size", |a, b| b.group.bytes.cmp(&a.group.bytes)),
    ("Where", |a, b| a.group.place.frames.cmp(&b.group.place.frames)),
    ("What", |a, b| a.group.role.index().cmp(&b.group.role.index())),
    ("Read again", |a, b| b.is_dead.cmp(&a.is_dead)),
    ("Held by", |a, b| holder(a).cmp(&holder(b))),
    ("Shape", |a, b| a.group.shape.dims.cmp(&b.group.shape.dims)),
    ("Blocks", |a, b| b.group.blocks.cmp(&a.group.blocks)),
];

const IN_VIEW: [Column<Allocation>; 6] = [
    ("Size", |a, b| LIVE[0].1(&a.row, &b.row)),
    ("Where", |a, b| LIVE[1].1(&a.row, &b.row)),
    ("What", |a, b| LIVE[2].1(&a.row, &b.row)),
    ("Shape", |a, b| LIVE[5].1(&a.row, &b.row)),
    ("Alive", |a, b| a.born.cmp(&b.born)),
    ("For", |a, b| lifetime(b).cmp(&lifetime(a))),
];

/// A column's index, and whether its usual order is reversed.
pub type Sorting = RwSignal<(usize, bool)>;

/// Sorts the allocations in view by their "Alive" column, which is the order in which they were
/// made.
pub fn by_birth() -> Sorting {
    RwSignal::new((4, false))
}

/// Sorts the rows, and returns the headings. A second click on one reverses it.
fn sort<T>(rows: &mut [&T], columns: &[Column<T>], sorting: Sorting) -> Vec<AnyView> {
    let (chosen, is_reversed) = sorting.get();
    rows.sort_by(
        |a, b| if is_reversed { columns[chosen].1(b, a) } else { columns[chosen].1(a, b) },
    );
    let heading = |(index, &(name, _)): (usize, &Column<T>)| {
        let arrow = (index == chosen).then_some(if is_reversed { " ▴" } else { " ▾" });
        let choose = move |_| sorting.set((index, index == chosen && !is_reversed));
        view! { <button class="link" on:click=choose>{name}{arrow}</button> }.into_any()
    };
    columns.iter().enumerate().map(heading).collect()
}

fn lifetime(allocation: &Allocation) -> u64 {
    allocation.died.map_or(u64::MAX, |died| died - allocation.born)
}

pub fn live(app: App, run: usize, inspection: Arc<Inspection>) -> AnyView {
    let site = RwSignal::new(None);
    let table = move || {
        let wanted = app.search.get().to_lowercase();
        let matches = |row: &&Row| {
            let (group, dead) = (&row.group, if row.is_dead { "dead" } else { "" });
            let all = format!(
                "{} {} {} {} {} {dead}",
                words::place(&group.place),
                group.shape,
                words::role(group.role),
                holder(row),
                row.frames
            );
            all.to_lowercase().contains(wanted.trim())
        };
        let mut rows: Vec<&Row> = inspection.rows.iter().filter(matches).collect();
        let headings = sort(&mut rows, &LIVE, app.sorting);
        let cells = |row: &&Row| {
            let (group, is_known) = (&row.group, inspection.dead_bytes.is_some());
            let read = if row.is_dead {
                view! { <strong class="dead">"no: dead"</strong> }.into_any()
            } else {
                text(if is_known { "needed" } else { "unknown" })
            };
            vec![
                text(size(group.bytes)),
                site_button(row, site),
                role(group.role),
                read,
                code(&holder(row)),
                code(&group.shape.to_string()),
                text(number(group.blocks)),
            ]
        };
        let (listed, all) =
            (rows.iter().map(|row| row.group.bytes).sum::<u64>(), inspection.moment.allocated);
        let rest = (wanted.is_empty() && listed < all)
            .then_some(" The rest is in groups too small to list.");
        view! {
            <p class="muted" id="total">{format!("{}: {} of {}.", count(rows.len() as u64, "row"), size(listed), size(all))}{rest}</p>
            {table("Live blocks", headings, rows.iter().map(cells).collect())}
        }
    };
    view! {
        <h3>"Live blocks"</h3>
        <input type="search" aria-label="Search the live blocks" placeholder="A line, name or shape" bind:value=app.search />
        <div id="blocks">{table}</div>
        {stack(run, site)}
    }
    .into_any()
}

pub fn in_view(
    run: usize,
    all: Vec<Allocation>,
    range: Range<Position>,
    sorting: Sorting,
) -> AnyView {
    let (site, length) = (RwSignal::new(None), range.end - range.start);
    let row = move |Allocation { row, born, died }: &Allocation| {
        let from = born.saturating_sub(range.start + 1);
        let lifetime = died.map_or("outlives the view".into(), |died| count(died - born, "event"));
        let bar = view! {
            <div class="bar" aria-hidden="true">
                <span class="placed" style:left=widgets::percentage(from, length) style:background=palette::of_role(row.group.role)
                    style:width=widgets::percentage(died.map_or(length, |died| died - born), length)></span>
            </div>
        };
        vec![
            text(size(row.group.bytes)),
            site_button(row, site),
            role(row.group.role),
            code(&row.group.shape.to_string()),
            bar.into_any(),
            text(lifetime),
        ]
    };
    let table = move || {
        let mut rows: Vec<&Allocation> = all.iter().collect();
        let headings = sort(&mut rows, &IN_VIEW, sorting);
        table("Allocations in view", headings, rows.into_iter().map(row).collect())
    };
    view! { <div id="allocations"><h3>"Allocations in view"</h3>{table}{stack(run, site)}</div> }
        .into_any()
}

fn site_button(row: &Row, chosen: RwSignal<Option<SiteId>>) -> AnyView {
    let site = row.site;
    view! { <button class="link place" on:click=move |_| chosen.set(Some(site))>{printable(&words::place(&row.group.place))}</button> }.into_any()
}

/// The chosen site's stack: the user's frames first, and libraries' folded.
fn stack(run: usize, site: RwSignal<Option<SiteId>>) -> AnyView {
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
                {(!libraries.is_empty()).then(|| view! {
                    <details>
                        <summary>{words::count(libraries.len() as u64, "library frame")}</summary>
                        {list(&libraries)}
                    </details>
                })}
            </div>
        }
    };
    (move || frames.get().and_then(Result::ok).map(show)).into_any()
}
