//! What survives step after step, by holder and call site.

use leptos::prelude::*;
use whyoom_model::digest::{Group, Growth, Step};
use whyoom_report::{
    views::leaks,
    words::{self, number, size},
};

use crate::{
    app::{App, Shown},
    chart::{
        lines::{Chart, Line},
        palette,
    },
    widgets::{self, code, header, labelled, note, table, text},
};

/// A line of a chart: its name, its colour, and how to read its value from a step.
type Figure = (&'static str, &'static str, fn(&Step) -> u64);

/// A step's place on a chart's axis, and its name. In a long run it stands for several.
pub fn x_of(step: &Step) -> (u64, String) {
    let (first, last) = (step.index + 1, step.index + step.count.max(1));
    let name = if first == last {
        words::step(step.index)
    } else {
        format!("steps {} to {}", number(first), number(last))
    };
    (first, name)
}

/// A chart of some figures of each step.
pub fn per_step(title: &'static str, steps: &[Step], figures: [Figure; 2]) -> Chart {
    let lines = figures.map(|(name, colour, figure)| Line {
        name: name.into(),
        colour,
        values: steps.iter().map(figure).collect(),
    });
    Chart {
        title,
        x_name: "step",
        xs: steps.iter().map(x_of).collect(),
        lines: lines.into(),
        ..Chart::default()
    }
}

pub fn view(_: App, shown: Shown) -> AnyView {
    let Some(device) = shown.device().filter(|device| device.steps.len() > 1) else {
        return note("Growth shows only over several steps, and this trace has fewer than two.");
    };
    let filled = leaks::when_full(&shown.run.digest, device, &shown.run.report, shown.capacity());
    let figures: [Figure; 2] = [
        ("peak", palette::ORANGE, |step| step.peak),
        ("alive at its start", palette::BLUE, |step| step.at_start),
    ];
    view! {
        {per_step("Memory in each step", &device.steps, figures).view()}
        {filled.map(|text| view! { <p><strong>{text}</strong></p> })}
        {device.growths.is_empty().then(|| note("Nothing piles up: no call site leaves more and more behind."))}
        {device.growths.iter().map(growth).collect_view()}
    }
    .into_any()
}

fn growth(growth: &Growth) -> AnyView {
    let row = |site: &Group| {
        let source = site.place.innermost().map_or("", |frame| &frame.source);
        vec![
            text(size(site.bytes)),
            text(number(site.blocks)),
            code(&site.shape.to_string()),
            code(&words::place(&site.place)),
            code(source),
        ]
    };
    let writes = growth.holder.as_ref().map(|holder| &holder.writes).filter(|it| !it.is_empty());
    let sites = (!growth.sites.is_empty()).then(|| {
        let header = header(["Grew by", "Blocks", "Shape", "Allocated at", "Source"]);
        let rest = leaks::unlisted(growth)
            .map(|bytes| widgets::header([&bytes, "", "", "other call sites", ""]));
        table("Growing call sites", header, growth.sites.iter().map(row).chain(rest).collect())
    });
    view! {
        <article class="finding">
            <h3>{growth.holder.as_ref().map_or(text("No known holder"), |holder| code(&words::path(&holder.path)))}</h3>
            {labelled(leaks::particulars(growth))}
            {writes.map(|lines| view! { <p>"Lines that write to it:"</p>{widgets::source_lines(lines)} })}
            {sites}
        </article>
    }
    .into_any()
}
