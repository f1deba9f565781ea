//! Draws the timeline and its overview strip.

use std::ops::Range;

use whyoom_model::{
    digest::{Column, DeviceDigest, Digest, Timeline},
    timeline::Grouping,
};
use whyoom_report::{
    Finding,
    words::{self, size},
};
use whyoom_trace::{Position, text::printable};

use super::{
    axis::{Axis, round_step, size_step},
    canvas::Canvas,
    palette,
};

/// The margins around the plot, in pixels.
pub const LEFT: f64 = 62.0;
const RIGHT: f64 = 8.0;
const TOP: f64 = 22.0;
const BOTTOM: f64 = 30.0;
/// The capacity is drawn only if it is at most this many times the highest point. Otherwise it
/// would squash the data flat.
const CAPACITY_IN_VIEW: u64 = 2;
const PIXELS_PER_LABEL: f64 = 80.0;
/// With more steps in view, their phases would be a blur.
const MOST_STEPS_WITH_PHASES: usize = 24;
const HATCH_PIXELS: f64 = 6.0;

pub struct Scene<'a> {
    pub axis: Axis<'a>,
    pub timeline: &'a Timeline,
    pub grouping: Grouping,
    pub steps: &'a [(Position, u64)],
    pub digest: &'a Digest,
    pub device: &'a DeviceDigest,
    pub capacity: Option<u64>,
    pub finding: Option<&'a Finding>,
    pub instant: Option<Position>,
    /// The digest is of a sample, whose peak need not be the run's.
    pub is_first_look: bool,
}

pub fn plot_width(canvas_width: f64) -> f64 {
    (canvas_width - LEFT - RIGHT).max(1.0)
}

pub fn shows_phases(steps: &[(Position, u64)]) -> bool {
    steps.len() <= MOST_STEPS_WITH_PHASES
}

struct Plot<'a> {
    canvas: &'a Canvas,
    axis: &'a Axis<'a>,
    top: f64,
    bottom: f64,
    ceiling: f64,
}

impl Plot<'_> {
    fn x(&self, position: Position) -> f64 {
        LEFT + self.axis.fraction(position).clamp(0.0, 1.0) * plot_width(self.canvas.width)
    }

    fn y(&self, bytes: u64) -> f64 {
        self.bottom - (bytes as f64 / self.ceiling).min(1.0) * (self.bottom - self.top)
    }

    fn right(&self) -> f64 {
        self.canvas.width - RIGHT
    }

    fn shows(&self, position: Position) -> bool {
        (self.axis.range.start..=self.axis.range.end).contains(&position)
    }

    /// The left and right edge of each column, in whole pixels.
    fn edges(&self, columns: &[Column]) -> Vec<(f64, f64)> {
        columns
            .iter()
            .map(|column| (self.x(column.start).floor(), self.x(column.end).floor()))
            .collect()
    }

    /// The stepped line along the columns' tops. Each column is at least a pixel wide, so that no
    /// spike is lost.
    fn outline(&self, edges: &[(f64, f64)], heights: impl Iterator<Item = u64>) -> Vec<(f64, f64)> {
        let mut points: Vec<(f64, f64)> = Vec::new();
        for (&(left, right), bytes) in edges.iter().zip(heights) {
            let y = self.y(bytes);
            match points.as_mut_slice() {
                // Columns in the same pixel show the highest of them.
                [.., start, end] if left < end.0 => {
                    (start.1, end.1, end.0) = (start.1.min(y), end.1.min(y), end.0.max(right))
                }
                _ => points.extend([(left, y), (right.max(left + 1.0), y)]),
            }
        }
        points
    }

    fn fill(&self, colour: &str, outline: Vec<(f64, f64)>) {
        let corners = outline
            .last()
            .zip(outline.first())
            .map(|(last, first)| [(last.0, self.bottom), (first.0, self.bottom)]);
        self.canvas.area(colour, outline.into_iter().chain(corners.into_iter().flatten()));
    }

    fn vertical_line(&self, colour: &str, width: f64, dashes: &[f64], position: Position) {
        let x = self.x(position).floor() + 0.5;
        self.canvas.line(colour, width, dashes, [(x, self.top), (x, self.bottom)]);
    }
}

pub fn draw(canvas: &Canvas, scene: &Scene) {
    let (columns, device) = (&scene.timeline.columns, scene.device);
    let most_outside = device.readings.iter().map(|reading| reading.outside()).max().unwrap_or(0);
    let highest = columns
        .iter()
        .map(|column| column.total().max(column.reserved + most_outside))
        .max()
        .unwrap_or(0)
        .max(1);
    let capacity = scene.capacity.filter(|&capacity| capacity <= CAPACITY_IN_VIEW * highest);
    let ceiling = 1.04 * highest.max(capacity.unwrap_or(0)) as f64;
    let plot =
        Plot { canvas, axis: &scene.axis, top: TOP, bottom: canvas.height - BOTTOM, ceiling };
    let (edges, theme, count) = (plot.edges(columns), &canvas.theme, scene.timeline.series.len());
    size_labels(&plot);
    // Each series is filled from its top down to the axis, so the highest is painted first and the
    // lower ones over it.
    for series in (0..count)
        .rev()
        .filter(|&series| columns.iter().any(|column| column.bytes.get(series) > Some(&0)))
    {
        let heights = columns.iter().map(|column| column.bytes.iter().take(series + 1).sum());
        plot.fill(palette::of_series(scene.grouping, series, count), plot.outline(&edges, heights));
    }
    dead_memory(&plot, columns);
    if !device.device.is_host() {
        canvas.line(
            &theme.text,
            1.5,
            &[],
            plot.outline(&edges, columns.iter().map(|column| column.reserved)),
        );
    }
    if most_outside > 0 {
        let heights = columns.iter().map(|column| column.reserved + device.outside_at(column.end));
        canvas.line(&theme.text, 1.5, &[2.0, 3.0], plot.outline(&edges, heights));
    }
    if let Some(capacity) = capacity {
        canvas.line(
            &theme.problem,
            1.5,
            &[7.0, 4.0],
            [(LEFT, plot.y(capacity)), (plot.right(), plot.y(capacity))],
        );
    }
    if shows_phases(scene.steps) {
        for (column, (left, right)) in columns.iter().zip(&edges) {
            canvas.rectangle(
                palette::of_phase(column.phase),
                *left,
                plot.bottom + 3.0,
                (right - left).max(1.0),
                4.0,
            );
        }
    }
    axis_labels(&plot, scene);
    if !scene.is_first_look {
        events(&plot, scene);
    }
    scene
        .instant
        .into_iter()
        .filter(|&at| plot.shows(at))
        .for_each(|at| plot.vertical_line(&theme.accent, 2.0, &[], at));
}

/// Hatches what lies between the needed memory and the allocated, in each stretch that was watched.
fn dead_memory(plot: &Plot, columns: &[Column]) {
    let (canvas, context) = (plot.canvas, &plot.canvas.context);
    let stretches = columns.chunk_by(|a, b| a.needed.is_some() == b.needed.is_some());
    for stretch in stretches.filter(|stretch| stretch[0].needed.is_some()) {
        let edges = plot.edges(stretch);
        let needed = plot.outline(&edges, stretch.iter().filter_map(|column| column.needed));
        let allocated = plot.outline(&edges, stretch.iter().map(Column::total));
        context.save();
        context.begin_path();
        allocated.iter().chain(needed.iter().rev()).for_each(|&(x, y)| context.line_to(x, y));
        context.clip();
        let height = plot.bottom - plot.top;
        let starts = std::iter::successors(Some(edges[0].0 - height), |x| Some(x + HATCH_PIXELS));
        for x in starts.take_while(|&x| x < edges[edges.len() - 1].1) {
            canvas.line(&canvas.theme.card, 2.0, &[], [(x, plot.bottom), (x + height, plot.top)]);
        }
        context.restore();
    }
}

fn size_labels(plot: &Plot) {
    let (canvas, step) = (plot.canvas, size_step(plot.ceiling));
    for bytes in
        (0..).map(|index| f64::from(index) * step).take_while(|&bytes| bytes <= plot.ceiling)
    {
        let y = plot.y(bytes as u64).floor() + 0.5;
        canvas.line(&canvas.theme.line, 1.0, &[], [(LEFT, y), (plot.right(), y)]);
        canvas.text(&canvas.theme.muted, &size(bytes as u64), LEFT - 6.0, y + 4.0, 1.0);
    }
}

fn axis_labels(plot: &Plot, scene: &Scene) {
    let (canvas, width) = (plot.canvas, plot_width(plot.canvas.width));
    let label = |x: f64, text: String| {
        canvas.line(
            &canvas.theme.muted,
            1.0,
            &[],
            [(x.floor() + 0.5, plot.bottom), (x.floor() + 0.5, plot.bottom + 10.0)],
        );
        canvas.text(&canvas.theme.muted, &text, x, canvas.height - 6.0, 0.5);
    };
    if scene.axis.ticks.is_some() || scene.steps.is_empty() {
        let Range { start, end } = scene.axis.values();
        let step = round_step(end - start, width / PIXELS_PER_LABEL).max(1.0);
        for value in (0..)
            .map(|index| ((start / step).ceil() + f64::from(index)) * step)
            .take_while(|&value| value <= end)
        {
            let text = if scene.axis.ticks.is_some() {
                format!("{} s", value / 1000.0)
            } else {
                words::number(value as u64)
            };
            label(LEFT + width * (value - start) / (end - start).max(1e-9), text);
        }
        return;
    }
    let mut free_from = 0.0;
    for &(position, index) in scene.steps.iter().filter(|step| plot.shows(step.0)) {
        if plot.x(position) >= free_from && plot.x(position) < plot.right() - 12.0 {
            label(plot.x(position), words::step(index));
            free_from = plot.x(position) + PIXELS_PER_LABEL;
        }
    }
}

/// Labels along the top: the OOMs, the main finding, the peak, marks and epochs. A label is left
/// out if an earlier one is in its way.
fn events(plot: &Plot, scene: &Scene) {
    let (canvas, theme, device) = (plot.canvas, &plot.canvas.theme, scene.device);
    let mut taken: Vec<Range<f64>> = Vec::new();
    let mut flag = |position: Position, text: &str, colour: &str, dashes: &[f64]| {
        let width = canvas.text_width(text) + 8.0;
        let left = (plot.x(position) - width / 2.0).min(canvas.width - width).max(LEFT);
        if plot.shows(position)
            && !taken.iter().any(|other| other.start < left + width && left < other.end)
        {
            taken.push(left..left + width);
            plot.vertical_line(colour, 1.0, dashes, position);
            canvas.text(colour, text, left + 4.0, TOP - 7.0, 0.0);
        }
    };
    for &position in device.oom.iter().flat_map(|oom| oom.positions.iter().rev()) {
        flag(position, "▼ out of memory", &theme.problem, &[]);
    }
    if let Some((finding, position)) = scene.finding.map(|finding| (finding, finding.position)) {
        flag(
            position,
            &format!("▼ {}: {}", words::kind(finding.kind), size(finding.bytes)),
            &theme.problem,
            &[],
        );
    }
    flag(
        device.peak.position,
        &format!("▼ peak {}", size(device.peak_allocated)),
        &theme.text,
        &[],
    );
    for mark in &scene.digest.marks {
        flag(
            mark.position,
            &printable(&mark.label).chars().take(24).collect::<String>(),
            &theme.accent,
            &[2.0, 3.0],
        );
    }
    for pair in device.steps.windows(2).filter(|pair| pair[1].epoch > pair[0].epoch) {
        flag(pair[1].start, &format!("epoch {}", pair[1].epoch + 1), &theme.muted, &[2.0, 3.0]);
    }
    for x in scene.digest.collections.iter().filter(|&&at| plot.shows(at)).map(|&at| plot.x(at)) {
        canvas.area(
            &theme.text,
            [(x, plot.bottom - 7.0), (x + 4.0, plot.bottom), (x - 4.0, plot.bottom)],
        );
    }
}

/// The whole run, with the part in view marked.
pub fn draw_overview(canvas: &Canvas, whole: &Timeline, end: Position, range: &Range<Position>) {
    let axis = Axis { range: 0..end, ticks: None };
    let ceiling = whole.columns.iter().map(Column::total).max().unwrap_or(0).max(1) as f64;
    let plot = Plot { canvas, axis: &axis, top: 3.0, bottom: canvas.height - 1.0, ceiling };
    canvas.context.set_global_alpha(0.45);
    plot.fill(
        &canvas.theme.muted,
        plot.outline(&plot.edges(&whole.columns), whole.columns.iter().map(Column::total)),
    );
    canvas.context.set_global_alpha(1.0);
    let (left, right, bottom) =
        (plot.x(range.start), plot.x(range.end).max(plot.x(range.start) + 2.0), plot.bottom);
    canvas.line(
        &canvas.theme.accent,
        2.0,
        &[],
        [(left, 1.0), (right, 1.0), (right, bottom), (left, bottom), (left, 0.0)],
    );
    canvas.text(&canvas.theme.muted, "all", LEFT - 6.0, canvas.height / 2.0 + 4.0, 1.0);
}
