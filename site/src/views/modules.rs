//! Memory by module at one instant: an icicle, and a tree with a column for each kind of memory.

use std::{collections::HashMap, sync::Arc};

use leptos::prelude::*;
use whyoom_analyzer_wasm::queries::Modules;
use whyoom_model::digest::Breakdown;
use whyoom_report::{
    modules::{self, COLUMNS},
    views::modules::{ModuleRow, ModuleTree},
    words::{self, size},
};

use super::moment;
use crate::{
    app::{App, Shown},
    browser,
    chart::{
        legend::swatch,
        lines::{Chart, Line},
        palette,
    },
    client,
    spot::StackBy,
    widgets::{answered, button, code, document, header, note, percentage, prose, table_of, text},
};

/// The icicle shows this many levels, from the chosen module down.
const LEVELS: usize = 5;
const LEVEL_HEIGHT: usize = 30;
const HOW: &str = "Activations belong to the module that made them. Other is all the rest, such as \
    temporaries and caches. Most gradients are matched to parameters by their size and order, so \
    among layers of one size, whose they are is inferred.";
const NONE: &str = "No memory here is known to belong to a module. The program may use none, or \
    this may be a snapshot or a profile, which seldom name them.";

#[derive(Clone, Copy)]
struct View {
    app: App,
    tree: StoredValue<Arc<ModuleTree>>,
    /// The index of the chosen row.
    chosen: Memo<Option<usize>>,
    /// By key, the rows that the user has opened or closed.
    toggled: RwSignal<HashMap<String, bool>>,
}

pub fn view(app: App, shown: Signal<Shown>) -> AnyView {
    let (at, position) = (shown.read().at, moment::position(app, shown));
    let answer = client::watch(move || Some(Modules { at, position: position.get() }));
    let when = Signal::derive(move || Some(answer.get()?.ok()?.moment.clone()));
    let toggled = RwSignal::new(HashMap::new());
    let contents = move |tree: Arc<ModuleTree>| {
        if tree.rows.iter().all(|row| row.key == ".") {
            return note(NONE);
        }
        let tree = StoredValue::new(tree);
        let chosen = app.part(move |spot| {
            tree.read_value().rows.iter().position(|it| Some(&it.key) == spot.module.as_ref())
        });
        let view = View { app, tree, chosen, toggled };
        view! { {view.icicle()}{view.table()}{move || view.layers()}{note(HOW)} }.into_any()
    };
    // A trace that was thinned past its events still has the report's rows.
    let summary = move || {
        let table = shown.read().device().map(modules::table).filter(|it| !it.0.is_empty())?;
        answer.get()?.is_err().then(|| view! { <h3>"At the highest moment"</h3>{document(&table)} })
    };
    view! { {moment::heading(app, shown, when)}{moment::only_module(app, |spot| spot.module.clone())}{move || answered(answer.get(), contents)}{summary} }.into_any()
}

fn colour(column: usize) -> &'static str {
    COLUMNS[column].1.map_or(palette::GREY, palette::of_role)
}

/// A background that is divided as the bytes are among the columns.
fn stripes(breakdown: &Breakdown) -> String {
    let (total, mut before) = (breakdown.total(), 0);
    let stripe = |(column, bytes): (usize, u64)| {
        before += bytes;
        format!("{} 0 {}", colour(column), percentage(before, total))
    };
    let stripes: Vec<String> =
        modules::columns(breakdown).into_iter().enumerate().map(stripe).collect();
    format!("linear-gradient(to right, {})", stripes.join(", "))
}

fn cells(breakdown: &Breakdown, whole: u64) -> AnyView {
    let cell = |(column, bytes): (usize, u64)| {
        let shown = (bytes > 0).then(|| size(bytes));
        view! { <td class="kind" data-name=COLUMNS[column].0 class:none=bytes == 0>{shown}</td> }
    };
    view! {
        <td><strong>{size(breakdown.total())}</strong></td>
        <td>{words::percent(breakdown.total(), whole)}</td>
        {modules::columns(breakdown).into_iter().enumerate().map(cell).collect_view()}
    }
    .into_any()
}

impl View {
    fn row(self, index: usize) -> ModuleRow {
        self.tree.read_value().rows[index].clone()
    }

    /// A row and each one that it is inside.
    fn ancestry(self, index: Option<usize>) -> Vec<usize> {
        let rows = &self.tree.read_value().rows;
        std::iter::successors(index, |&index| rows[index].parent).collect()
    }

    /// The timeline and Moment then show that module, or all of them again.
    fn choose(self, index: Option<usize>) {
        let key = index.map(|index| self.row(index).key);
        for outer in self.ancestry(index) {
            self.toggled.write().insert(self.row(outer).key, true);
        }
        self.app.spot.update(|spot| (spot.module, spot.stack_by) = (key, StackBy::Module));
    }

    fn icicle(self) -> AnyView {
        // A module with nothing inside it is shown among its neighbours.
        let top = Memo::new(move |_| {
            self.ancestry(self.chosen.get()).into_iter().find(|&it| self.row(it).has_children)
        });
        let touched =
            RwSignal::new(String::from("Choose a module, and the timeline and Moment show it."));
        let boxes = move || {
            let (tree, top) =
                (self.tree.get_value(), top.get().map(|index| (index, self.row(index))));
            let (start, first_depth) =
                top.as_ref().map_or((0, 0), |(_, row)| (row.offset, row.depth));
            let whole =
                top.as_ref().map_or(tree.moment.allocated, |(_, row)| row.breakdown.total());
            let is_inside = |index| {
                top.as_ref().is_none_or(|(top, _)| self.ancestry(Some(index)).contains(top))
            };
            let rows = tree
                .rows
                .iter()
                .enumerate()
                .filter(|(index, row)| row.depth < first_depth + LEVELS && is_inside(*index));
            let one = |(index, row): (usize, &ModuleRow)| {
                let (bytes, name) = (row.breakdown.total(), row.name.clone());
                let choose = move |_| {
                    self.choose(if self.chosen.get() == Some(index) {
                        self.row(index).parent
                    } else {
                        Some(index)
                    })
                };
                view! {
                    <div class:chosen=move || self.chosen.get() == Some(index) on:click=choose
                        on:pointerover=move |_| touched.set(format!("{name}: {}", size(bytes)))
                        style:top=format!("{}px", (row.depth - first_depth) * LEVEL_HEIGHT) style:left=percentage(row.offset - start, whole)
                        style:width=percentage(bytes, whole) style:background-image=stripes(&row.breakdown)>
                        <span>{row.label.replace('`', "")}</span>
                    </div>
                }
            };
            rows.map(one).collect_view()
        };
        let levels = self
            .tree
            .read_value()
            .rows
            .iter()
            .map(|row| row.depth + 1)
            .max()
            .unwrap_or(0)
            .min(LEVELS);
        let entry = |(column, (name, _)): (usize, &(&str, _))| view! { <li>{swatch(colour(column), &name.to_lowercase())}</li> };
        view! {
            <div class="icicle" aria-hidden="true" style:height=format!("{}px", levels * LEVEL_HEIGHT)>{boxes}</div>
            <ul class="legend">{COLUMNS.iter().enumerate().map(entry).collect_view()}</ul>
            <p class="muted reading" id="box">{move || prose(&touched.get())}</p>
        }
        .into_any()
    }

    fn table(self) -> AnyView {
        let moment = self.tree.read_value().moment.clone();
        let mut headings = header(["Module", "Size", "Share"]);
        headings.extend(COLUMNS.map(|(name, _)| text(name)));
        let rows = view! { {self.rows_inside(None)}<tr class="module total"><td>"In all"</td>{cells(&moment.breakdown, moment.allocated)}</tr> };
        let to_moment = move || {
            self.app.spot.write().tab = "moment".into();
            browser::reveal("#views", true);
        };
        view! {
            <div id="modules">{table_of("Modules", headings, rows.into_any())}</div>
            <Show when=move || self.chosen.get().is_some()>{button("See its live blocks", "", to_moment)}</Show>
        }
        .into_any()
    }

    fn rows_inside(self, parent: Option<usize>) -> AnyView {
        let tree = self.tree.get_value();
        let inside = (0..tree.rows.len()).filter(|&index| tree.rows[index].parent == parent);
        inside.map(|index| self.tree_row(index)).collect_view().into_any()
    }

    fn tree_row(self, index: usize) -> AnyView {
        let (row, whole) = (self.row(index), self.tree.read_value().moment.allocated);
        let (key, starts_open) = (StoredValue::new(row.key.clone()), row.starts_open);
        let is_open = Memo::new(move |_| {
            let leads_to_chosen = self.ancestry(self.chosen.get()).contains(&index);
            self.toggled
                .read()
                .get(&*key.read_value())
                .copied()
                .unwrap_or(starts_open || leads_to_chosen)
        });
        let is_chosen = move || self.chosen.get() == Some(index);
        let toggle = move |_| {
            let is_open = is_open.get();
            self.toggled.write().insert(key.get_value(), !is_open);
        };
        let opener = row.has_children.then(|| {
            let name = format!("Inside {}", row.name.replace('`', ""));
            view! { <button class="link opener" aria-label=name aria-expanded=move || is_open.get().to_string() on:click=toggle></button> }
        });
        view! {
            <tr class="module" aria-current=move || is_chosen().to_string()>
                <td style:padding-left=format!("{}px", 26 + 12 * row.depth)>
                    {opener}
                    <button class="link" on:click=move |_| self.choose((!is_chosen()).then_some(index))>{prose(&row.label)}</button>
                    " "<span class="muted class">{code(&row.class)}</span>
                </td>
                {cells(&row.breakdown, whole)}
            </tr>
            {move || is_open.get().then(|| self.rows_inside(Some(index)))}
        }
        .into_any()
    }

    /// Each of the layers that were folded into the chosen row.
    fn layers(self) -> Option<AnyView> {
        let layers = self.row(self.chosen.get()?).layers;
        let (first, last) = (layers.first()?.0, layers.last()?.0);
        let bytes = |number: u64| layers.iter().find(|it| it.0 == number).map_or(0, |it| it.1);
        let chart = Chart {
            title: "Each layer",
            x_name: "layer",
            xs: (first..=last).map(|number| (number, format!("layer {number}"))).collect(),
            lines: vec![Line {
                name: "allocated".into(),
                colour: palette::BLUE,
                values: (first..=last).map(bytes).collect(),
            }],
            ..Chart::default()
        };
        Some(chart.view())
    }
}
