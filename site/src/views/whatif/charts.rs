//! What if's two charts, and its map of batch size by length.

use leptos::prelude::*;
use whyoom_projection::{Fit, Point, Projection};
use whyoom_remedies::Grid;
use whyoom_report::{
    views::whatif::fit,
    words::{self, number, size},
};

use crate::{
    app::App,
    chart::{
        lines::{Chart, Level, Line},
        palette,
    },
    widgets::{note, table_of, text},
};

const CARD_COLOURS: [&str; 5] =
    [palette::YELLOW, palette::GREEN, palette::ORANGE, palette::PINK, palette::VIOLET];
/// A card with more than this many times the highest point would squash the line flat.
const LEVEL_IN_VIEW: u64 = 2;
/// A label on the axis takes up this part of its length.
const LABEL_DIVISOR: u64 = 5;

fn room(projection: &Projection) -> Option<Level> {
    let value = projection.room?.for_pytorch();
    Some(Level { name: "room on this GPU".into(), colour: palette::VERMILION, value })
}

fn in_view(mut chart: Chart) -> AnyView {
    let top = chart.lines.iter().flat_map(|line| &line.values).copied().max().unwrap_or(0);
    chart.levels.retain(|level| level.value <= top.saturating_mul(LEVEL_IN_VIEW));
    chart.view()
}

pub fn over_time(projection: &Projection) -> AnyView {
    let curve = &projection.curve;
    let step = |point: &Point| point.step.map_or("set-up".into(), |step| words::step(step as u64));
    let name = |point: &Point| match point.step {
        Some(_) => format!("replayed {}, {}", step(point), words::phase(point.phase)),
        None => step(point),
    };
    let (mut ticks, spacing) = (Vec::<(u64, String)>::new(), curve.len() as u64 / LABEL_DIVISOR);
    for (x, point) in (0..).zip(curve) {
        let is_first = x == 0 || curve[x as usize - 1].step != point.step;
        if is_first && ticks.last().is_none_or(|last| x >= last.0 + spacing) {
            ticks.push((x, step(point)));
        }
    }
    let values = curve.iter().map(|point| point.allocated).collect();
    in_view(Chart {
        title: "Projected memory",
        x_name: "the steps that were replayed",
        xs: (0..).zip(curve.iter().map(name)).collect(),
        ticks,
        lines: vec![Line { name: "allocated".into(), colour: palette::BLUE, values }],
        levels: room(projection).into_iter().collect(),
        band: curve.iter().map(|point| point.range).collect(),
        is_count: false,
    })
}

/// `cards` has common cards' names, each with its room.
pub fn by_batch(projection: &Projection, peaks: &[(u64, u64)], cards: &[(String, u64)]) -> AnyView {
    let mut peaks = peaks.to_vec();
    peaks.dedup_by_key(|peak| peak.0);
    let own = room(projection);
    let cards = cards.iter().zip(CARD_COLOURS).map(|((name, value), colour)| Level {
        name: name.clone(),
        colour,
        value: *value,
    });
    let cards: Vec<Level> =
        cards.filter(|card| own.as_ref().is_none_or(|own| own.value != card.value)).collect();
    let name = if projection.is_lower_bound { "peak, at least" } else { "peak" };
    in_view(Chart {
        title: "Peak by batch size",
        x_name: "batch size",
        xs: peaks
            .iter()
            .map(|&(batch, _)| (batch, format!("batch size {}", number(batch))))
            .collect(),
        lines: vec![Line {
            name: name.into(),
            colour: palette::BLUE,
            values: peaks.iter().map(|it| it.1).collect(),
        }],
        levels: own.into_iter().chain(cards).collect(),
        ..Chart::default()
    })
}

/// Each cell is a button that chooses its batch size and length. `now` has the chosen ones, and
/// `recorded` the length that is no change.
pub fn map(
    app: App,
    grid: &Grid,
    unit: &str,
    recorded: Option<u64>,
    now: Signal<[Option<u64>; 2]>,
) -> AnyView {
    let mut headings = vec![text("Batch")];
    headings.extend(grid.lengths.iter().map(|&length| text(format!("{} {unit}", number(length)))));
    headings.extend(grid.lengths.is_empty().then(|| text("Peak")));
    let cell = |batch: u64, length: Option<u64>, &(peak, verdict): &(u64, Fit)| {
        let (class, said) = fit(verdict);
        let choose = move |_| {
            app.spot.update(|spot| {
                (spot.batch, spot.length) = (Some(batch), length.filter(|_| length != recorded))
            })
        };
        let is_current = move || (now.get() == [Some(batch), length.or(recorded)]).to_string();
        let at = length.map(|length| format!(", {} {unit}", number(length))).unwrap_or_default();
        let name = format!("Batch {batch}{at}: {}, {said}", size(peak));
        view! { <td><button class=format!("fit {class}") aria-label=name aria-current=is_current on:click=choose>{size(peak)}</button></td> }
    };
    let row = |(batch, cells): &(u64, Vec<(u64, Fit)>)| {
        let cells = cells
            .iter()
            .enumerate()
            .map(|(index, it)| cell(*batch, grid.lengths.get(index).copied(), it));
        view! { <tr><th scope="row">{number(*batch)}</th>{cells.collect_view()}</tr> }
    };
    let entry = |verdict| {
        let (class, said) = fit(verdict);
        view! { <li class=format!("fit {class}")>{said}</li> }
    };
    let verdicts =
        [Fit::Yes, Fit::TooClose, Fit::No(whyoom_projection::Obstacle::Size), Fit::Unfinished];
    view! {
        <div id="map">
            <h3>"What fits"</h3>
            {note("Estimated peaks on the chosen GPU, with the ticked changes. A model may have a longest input of its own. Choose a cell to see more.")}
            {table_of("What fits", headings, grid.rows.iter().map(row).collect_view().into_any())}
            <ul class="legend">{verdicts.map(entry)}</ul>
        </div>
    }
    .into_any()
}
