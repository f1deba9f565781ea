//! A small line chart, as SVG.

use leptos::prelude::*;

use super::legend::swatch;

pub struct Line {
    pub name: String,
    pub colour: &'static str,
    pub values: Vec<u64>,
}

const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 100.0;

/// `band`, if not empty, has a low and a high value for each point, and is shaded between them.
/// `ends` label the left and the right edge.
pub fn chart(
    title: &str,
    lines: Vec<Line>,
    band: &[(u64, u64)],
    ends: [String; 2],
    unit: fn(u64) -> String,
) -> AnyView {
    let top = lines
        .iter()
        .flat_map(|line| line.values.iter().copied())
        .chain(band.iter().map(|pair| pair.1))
        .max()
        .unwrap_or(0)
        .max(1);
    let points = |values: &[u64]| -> Vec<String> {
        // A line needs two points.
        let doubled = if values.len() == 1 { [values, values].concat() } else { values.to_vec() };
        let x = |index: usize| WIDTH * index as f64 / (doubled.len() - 1) as f64;
        doubled
            .iter()
            .enumerate()
            .map(|(index, &value)| {
                format!("{:.1},{:.1}", x(index), HEIGHT * (1.0 - value as f64 / top as f64))
            })
            .collect()
    };
    let (low, high): (Vec<u64>, Vec<u64>) = band.iter().copied().unzip();
    let around: Vec<String> =
        points(&high).into_iter().chain(points(&low).into_iter().rev()).collect();
    let [left, right] = ends;
    view! {
        <figure>
            <figcaption class="ends"><strong>{title.to_owned()}</strong><span class="muted">{format!("0 to {}", unit(top))}</span></figcaption>
            <svg viewBox="0 -3 1000 104" preserveAspectRatio="none" role="img" aria-label=title.to_owned()>
                <polygon points=around.join(" ") fill=super::palette::BLUE fill-opacity="0.25" />
                {lines.iter().map(|line| view! { <polyline points=points(&line.values).join(" ") stroke=line.colour /> }).collect_view()}
            </svg>
            <div class="ends muted"><span>{left}</span><span>{right}</span></div>
            <ul class="legend">{lines.iter().map(|line| view! { <li>{swatch(line.colour, &line.name)}</li> }).collect_view()}</ul>
        </figure>
    }
    .into_any()
}
