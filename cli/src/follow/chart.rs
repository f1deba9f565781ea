//! The timeline by role, in a terminal's cells.

use ratatui::{
    buffer::Buffer,
    layout::{Constraint::*, Layout, Rect},
    style::{Color, Stylize},
    text::Line,
    widgets::{Paragraph, Widget, Wrap},
};
use whyoom_model::digest::{Column, Role, Timeline};
use whyoom_report::words::{self, size};

/// In the order of [`Role::ALL`]: the nearest to the page's, among the 256 that any terminal has.
const COLOURS: [u8; Role::ALL.len()] = [25, 74, 246, 166, 35, 221, 178, 175, 98, 23, 94, 187];
/// The top cell of a bar, by how many eighths of it are filled.
const TOPS: [&str; 9] = [" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];
const AXIS_WIDTH: u16 = 10;

/// The chart reaches up to `room` once the peak has half of that.
pub fn draw(buffer: &mut Buffer, area: Rect, timeline: &Timeline, room: Option<u64>) {
    let (Some(last), Some(peak)) =
        (timeline.columns.last(), timeline.columns.iter().map(Column::total).max())
    else {
        return;
    };
    let top = room.filter(|&room| room > peak && room / 2 <= peak).unwrap_or(peak).max(1);
    let legend = legend(timeline);
    let legend_height = legend.width().div_ceil(area.width.max(1).into()) as u16;
    let [upper, steps, lower] =
        Layout::vertical([Fill(1), Length(1), Length(legend_height)]).areas(area);
    let [[axis, plot], [_, steps]] =
        [upper, steps].map(|it| Layout::horizontal([Length(AXIS_WIDTH), Fill(1)]).areas(it));
    Paragraph::new(legend).wrap(Wrap { trim: true }).render(lower, buffer);
    Line::from(size(top) + " ").dim().right_aligned().render(axis, buffer);
    Line::from("start").dim().render(steps, buffer);
    Line::from(last.step.map(words::step).unwrap_or_default())
        .dim()
        .right_aligned()
        .render(steps, buffer);
    for x in 0..plot.width {
        let at = |x: u16| (u128::from(last.end) * u128::from(x) / u128::from(plot.width)) as u64;
        // Each bar is the highest moment of its stretch.
        if let Some(column) = timeline.slice(at(x)..at(x + 1).max(at(x) + 1), 1).columns.first() {
            draw_bar(buffer, Rect { x: plot.x + x, width: 1, ..plot }, column, top);
        }
    }
}

fn draw_bar(buffer: &mut Buffer, area: Rect, column: &Column, top: u64) {
    let (cell, total) = (top as f64 / f64::from(area.height), column.total() as f64);
    for row in 0..area.height {
        let bottom = cell * f64::from(row);
        let filled = (total - bottom).clamp(0.0, cell);
        // A cell has the colour of the role that fills most of it.
        let mut reached = 0.0_f64;
        let shares = column.bytes.iter().map(|&bytes| {
            let below = reached;
            reached += bytes as f64;
            (reached.min(bottom + cell) - below.max(bottom)) as u64
        });
        let role = shares.enumerate().max_by_key(|&(_, share)| share).map(|(role, _)| role);
        if let Some(&colour) = role.and_then(|role| COLOURS.get(role)) {
            let symbol = TOPS[(8.0 * filled / cell).round() as usize];
            buffer[(area.x, area.bottom() - 1 - row)]
                .set_symbol(symbol)
                .set_fg(Color::Indexed(colour));
        }
    }
}

/// The roles that have any bytes, from the bottom of the chart up.
fn legend(timeline: &Timeline) -> Line<'static> {
    let is_used =
        |role: &Role| timeline.columns.iter().any(|it| it.bytes.get(role.index()) > Some(&0));
    let entry = |role: Role| {
        // No-break spaces keep an entry on one line.
        let name = format!(" {}", words::role(role)).replace(' ', "\u{a0}") + "  ";
        ["■".fg(Color::Indexed(COLOURS[role.index()])), name.into()]
    };
    Role::ALL.into_iter().filter(is_used).flat_map(entry).collect()
}
