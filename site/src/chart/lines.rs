//! A line chart with axes, which reads out its values under the pointer, a finger or the arrow keys.

use leptos::{ev, html, prelude::*};
use whyoom_report::words;

use super::{
    axis::{round_step, size_step},
    legend::swatch,
};

/// The drawing's own units. It is stretched to its box.
const SIDE: f64 = 1000.0;
/// So many labels fit along the axis on a phone.
const MOST_LABELS: f64 = 5.0;

pub struct Line {
    pub name: String,
    pub colour: &'static str,
    /// One for each of the chart's `xs`.
    pub values: Vec<u64>,
}

/// A dashed line across the chart, such as a card's room.
pub struct Level {
    pub name: String,
    pub colour: &'static str,
    pub value: u64,
}

#[derive(Default)]
pub struct Chart {
    pub title: &'static str,
    /// What the horizontal axis counts.
    pub x_name: &'static str,
    /// Each point's place on that axis, in rising order, and its name in the readout.
    pub xs: Vec<(u64, String)>,
    /// The axis's labels, each with its place. If there are none, it gets round numbers.
    pub ticks: Vec<(u64, String)>,
    /// The values are counts, and not bytes.
    pub is_count: bool,
    pub lines: Vec<Line>,
    pub levels: Vec<Level>,
    /// If not empty: the first line's low and high value at each point.
    pub band: Vec<[u64; 2]>,
}

/// Turns a chart's numbers into shares of its width and its height.
#[derive(Clone, Copy)]
struct Scale {
    first: u64,
    last: u64,
    top: f64,
}

impl Scale {
    fn x(self, x: u64) -> f64 {
        if self.first == self.last {
            0.5
        } else {
            x.saturating_sub(self.first) as f64 / (self.last - self.first) as f64
        }
    }

    fn y(self, value: u64) -> f64 {
        1.0 - value as f64 / self.top
    }
}

fn percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share)
}

impl Chart {
    fn say(&self, value: u64) -> String {
        if self.is_count { words::number(value) } else { words::size(value) }
    }

    /// The scale, and the values on the vertical axis.
    fn scale(&self) -> (Scale, Vec<u64>) {
        let values = self.lines.iter().flat_map(|line| line.values.iter().copied());
        let others = self.band.iter().map(|it| it[1]).chain(self.levels.iter().map(|it| it.value));
        let top = 1.05 * values.chain(others).max().unwrap_or(0).max(1) as f64;
        let step =
            if self.is_count { round_step(top, MOST_LABELS).max(1.0) } else { size_step(top) };
        let marks = (0..).map(|index| f64::from(index) * step).take_while(|&it| it <= top);
        let [first, last] = [self.xs.first(), self.xs.last()].map(|it| it.map_or(0, |it| it.0));
        (Scale { first, last, top }, marks.map(|it| it as u64).collect())
    }

    fn round_ticks(Scale { first, last, .. }: Scale) -> Vec<(u64, String)> {
        let step = round_step(last.saturating_sub(first) as f64, MOST_LABELS).max(1.0) as u64;
        let places = std::iter::successors(Some(first.next_multiple_of(step)), |x| Some(x + step));
        places.take_while(|&x| x <= last).map(|x| (x, words::number(x))).collect()
    }

    fn readout(&self, index: usize) -> String {
        let value =
            |line: &Line| Some(format!("{} {}", line.name, self.say(*line.values.get(index)?)));
        let values: Vec<String> = self.lines.iter().filter_map(value).collect();
        let range = self
            .band
            .get(index)
            .map(|&[low, high]| format!(" ({} to {})", self.say(low), self.say(high)));
        words::capitalized(&format!(
            "{}: {}{}",
            self.xs[index].1,
            values.join(", "),
            range.unwrap_or_default()
        ))
    }

    fn picture(&self, scale: Scale) -> AnyView {
        let point = |(x, value): (&(u64, String), u64)| {
            format!("{:.1},{:.1} ", SIDE * scale.x(x.0), SIDE * scale.y(value))
        };
        let path = |values: &mut dyn Iterator<Item = u64>| {
            self.xs.iter().zip(values).map(point).collect::<Vec<_>>()
        };
        let mut band = path(&mut self.band.iter().map(|it| it[0]));
        band.reverse();
        band.extend(path(&mut self.band.iter().map(|it| it[1])));
        // Each point is given twice, so that a lone one shows as a dot.
        let line = |line: &Line| {
            let points: String =
                path(&mut line.values.iter().copied()).iter().map(|it| it.repeat(2)).collect();
            view! { <polyline points=points stroke=line.colour /> }
        };
        let level = |level: &Level| {
            let y = SIDE * scale.y(level.value);
            view! { <polyline class="level" points=format!("0,{y:.1} {SIDE},{y:.1}") stroke=level.colour /> }
        };
        view! {
            <svg viewBox="0 0 1000 1000" preserveAspectRatio="none" aria-hidden="true">
                <polygon points=band.concat() fill=super::palette::BLUE fill-opacity="0.25" />
                {self.levels.iter().map(level).collect_view()}
                {self.lines.iter().map(line).collect_view()}
            </svg>
        }
        .into_any()
    }

    pub fn view(self) -> AnyView {
        if self.xs.is_empty() {
            return ().into_any();
        }
        let (scale, marks) = self.scale();
        let picture = self.picture(scale);
        let ticks =
            if self.ticks.is_empty() { Chart::round_ticks(scale) } else { self.ticks.clone() };
        let mark = |value| view! { <div class="mark" style:top=percent(scale.y(value))><span>{self.say(value)}</span></div> };
        let marks = marks.into_iter().map(mark).collect_view();
        let tick = |(x, label): (u64, String)| view! { <span class="tick" style:left=percent(scale.x(x))>{label}</span> };
        let lines = self.lines.iter().map(|it| (it.colour, it.name.clone()));
        let levels = self
            .levels
            .iter()
            .map(|it| (it.colour, format!("{}: {}", it.name, self.say(it.value))));
        let legend = lines
            .chain(levels)
            .map(|(colour, name)| view! { <li>{swatch(colour, &name)}</li> })
            .collect_view();
        let (title, x_name, count) = (self.title, self.x_name, self.xs.len());
        let (chart, plot) = (StoredValue::new(self), NodeRef::<html::Div>::new());
        let chosen = RwSignal::new(None::<usize>);
        let place = move |index: usize| scale.x(chart.read_value().xs[index].0);
        let on_pointer = move |event: ev::PointerEvent| {
            let Some(edges) = plot.get().map(|it| it.get_bounding_client_rect()) else { return };
            let share = (f64::from(event.client_x()) - edges.left()) / edges.width();
            let distance = |index| (place(index) - share).abs();
            chosen.set((0..count).min_by(|&a, &b| distance(a).total_cmp(&distance(b))));
        };
        let on_key = move |event: ev::KeyboardEvent| {
            chosen.set(Some(match (event.key().as_str(), chosen.get()) {
                ("ArrowLeft", Some(now)) => now.saturating_sub(1),
                ("ArrowRight", Some(now)) => (now + 1).min(count - 1),
                ("Home" | "ArrowRight", _) => 0,
                ("End" | "ArrowLeft", _) => count - 1,
                _ => return,
            }));
            event.prevent_default();
        };
        let readout = move || {
            chosen.get().map_or("Point at the chart to read it.".into(), |index| {
                chart.read_value().readout(index)
            })
        };
        view! {
            <figure>
                <figcaption><strong>{title}</strong></figcaption>
                <div class="plot" node_ref=plot tabindex="0" role="img" aria-label=format!("{title}. The arrow keys read it out.")
                    on:pointerdown=on_pointer on:pointermove=on_pointer on:keydown=on_key>
                    {marks}{picture}{ticks.into_iter().map(tick).collect_view()}
                    {move || chosen.get().map(|index| view! { <div class="cursor" style:left=percent(place(index))></div> })}
                </div>
                <div class="axis muted">{x_name}</div>
                <ul class="legend">{legend}</ul>
                <p class="muted reading" aria-live="polite">{readout}</p>
            </figure>
        }
        .into_any()
    }
}
