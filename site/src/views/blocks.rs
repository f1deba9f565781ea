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
    browser,
    chart::palette,
    client,
    widgets::{self, code, note, role, table_of, text},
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

/// A second click on a heading reverses its order.
fn headings<T>(columns: &[Column<T>], sorting: Sorting) -> Vec<AnyView> {
    let heading = |(index, &(name, _)): (usize, &Column<T>)| {
        let arrow = move || {
            (sorting.get().0 == index).then_some(if sorting.get().1 { " ▴" } else { " ▾" })
        };
        let choose = move |_| sorting.set((index, sorting.get() == (index, false)));
        view! { <button class="link" on:click=choose>{name}{arrow}</button> }.into_any()
    };
    columns.iter().enumerate().map(heading).collect()
}

/// The indexes of the `rows`, in the chosen order.
fn sorted<T>(rows: &[T], columns: &[Column<T>], sorting: Sorting) -> Vec<usize> {
    let ((chosen, is_reversed), mut order) = (sorting.get(), Vec::from_iter(0..rows.len()));
    order.sort_by(|&a, &b| columns[chosen].1(&rows[a], &rows[b]));
    if is_reversed {
        order.reverse();
    }
    order
}

/// Which rows of a table are marked, and which one has its stack open below it.
#[derive(Clone, Copy)]
struct Marks {
    run: usize,
    marked: RwSignal<Vec<usize>>,
    open: RwSignal<Option<usize>>,
}

impl Marks {
    fn new(run: usize, marked: Vec<usize>) -> Self {
        Marks { run, marked: RwSignal::new(marked), open: RwSignal::new(None) }
    }

    /// A row that starts with its size and its place. A click on it opens its stack.
    fn row(self, index: usize, row: &Row, more: Vec<AnyView>) -> AnyView {
        let (Marks { run, marked, open }, site) = (self, row.site);
        let is_open = Memo::new(move |_| open.get() == Some(index));
        let toggle = move |_| {
            open.set((!is_open.get()).then_some(index));
            marked.set(vec![index]);
        };
        view! {
            <tr class="block" aria-current=move || marked.read().contains(&index).to_string() on:click=toggle>
                <td>{size(row.group.bytes)}</td>
                <td class="place">
                    <button class="link" aria-expanded=move || is_open.get().to_string()>{printable(&words::place(&row.group.place))}</button>
                </td>
                {more.into_iter().map(|cell| view! { <td>{cell}</td> }).collect_view()}
            </tr>
            {move || is_open.get().then(|| view! { <tr class="detail"><td colspan="7">{stack(run, site)}</td></tr> })}
        }
        .into_any()
    }
}

fn lifetime(allocation: &Allocation) -> u64 {
    allocation.died.map_or(u64::MAX, |died| died - allocation.born)
}

fn matches(row: &Row, wanted: &str) -> bool {
    let (group, dead) = (&row.group, if row.is_dead { "dead" } else { "" });
    let (place, role) = (words::place(&group.place), words::role(group.role));
    let all = format!("{place} {} {role} {} {} {dead}", group.shape, holder(row), row.frames);
    all.to_lowercase().contains(wanted)
}

/// `marked` has the indexes of the rows to mark, and to bring into view.
pub fn live(app: App, run: usize, inspection: &Arc<Inspection>, marked: Vec<usize>) -> AnyView {
    if !marked.is_empty() {
        browser::reveal("#blocks tr[aria-current=true]", false);
    }
    let (marks, inspection) = (Marks::new(run, marked), StoredValue::new(inspection.clone()));
    let search = app.part(|spot| spot.search.clone());
    let listed = Memo::new(move |_| {
        let (rows, wanted) = (&inspection.read_value().rows, search.get().trim().to_lowercase());
        let mut order = sorted(rows, &LIVE, app.sorting);
        order.retain(|&index| matches(&rows[index], &wanted));
        order
    });
    let row = move |index: usize| {
        let inspection = inspection.read_value();
        let row @ Row { group, .. } = &inspection.rows[index];
        let read = match (row.is_dead, inspection.dead_bytes) {
            (true, _) => view! { <strong class="dead">"no: dead"</strong> }.into_any(),
            (_, Some(_)) => text("needed"),
            (_, None) => view! { <span class="unknown">"unknown"</span> }.into_any(),
        };
        let blocks = view! { <span class="times">{number(group.blocks)}</span> }.into_any();
        marks.row(
            index,
            row,
            vec![
                role(group.role),
                read,
                code(&holder(row)),
                code(&group.shape.to_string()),
                blocks,
            ],
        )
    };
    let total = move || {
        let (inspection, order) = (inspection.read_value(), listed.read());
        let (sum, all) = (
            order.iter().map(|&at| inspection.rows[at].group.bytes).sum::<u64>(),
            inspection.chosen_bytes,
        );
        let rest = (search.read().is_empty() && sum < all)
            .then(|| format!(" The other {} is in groups too small to list.", size(all - sum)));
        format!(
            "{}: {} of {}.{}",
            count(order.len() as u64, "row"),
            size(sum),
            size(all),
            rest.unwrap_or_default()
        )
    };
    let rows = move || listed.get().into_iter().map(row).collect_view();
    view! {
        <h3>"Live blocks"</h3>
        <input type="search" aria-label="Search the live blocks" placeholder="A line, name or shape" prop:value=search
            on:input=move |event| app.spot.write().search = event_target_value(&event) />
        <div id="blocks" class="blocks">
            <p class="muted" id="total">{total}</p>
            {table_of("Live blocks", headings(&LIVE, app.sorting), rows.into_any())}
        </div>
    }
    .into_any()
}

pub fn in_view(
    run: usize,
    all: Vec<Allocation>,
    range: Range<Position>,
    sorting: Sorting,
) -> AnyView {
    let (marks, length) = (Marks::new(run, Vec::new()), range.end - range.start);
    let row = move |index: usize, Allocation { row, born, died }: &Allocation| {
        let from = born.saturating_sub(range.start + 1);
        let lifetime = died.map_or("outlives the view".into(), |died| count(died - born, "event"));
        let bar = view! {
            <div class="bar" aria-hidden="true">
                <span class="placed" style:left=widgets::percentage(from, length) style:background=palette::of_role(row.group.role)
                    style:width=widgets::percentage(died.map_or(length, |died| died - born), length)></span>
            </div>
        };
        marks.row(
            index,
            row,
            vec![
                role(row.group.role),
                code(&row.group.shape.to_string()),
                bar.into_any(),
                text(lifetime),
            ],
        )
    };
    let rows = move || {
        sorted(&all, &IN_VIEW, sorting)
            .into_iter()
            .map(|index| row(index, &all[index]))
            .collect_view()
    };
    view! {
        <div id="allocations" class="blocks">
            <h3>"Allocations in view"</h3>
            {table_of("Allocations in view", headings(&IN_VIEW, sorting), rows.into_any())}
        </div>
    }
    .into_any()
}

/// A site's stack: the user's frames first, and libraries' folded.
fn stack(run: usize, site: SiteId) -> AnyView {
    let frames = client::watch(move || Some(Stack { run, site }));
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
        browser::reveal("tr.detail", false);
        view! {
            <div id="stack">
                <strong>"Stack, innermost first"</strong>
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
