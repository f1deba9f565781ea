//! What the screen of `whyoom watch` shows, and where.

use std::{cmp::Reverse, path::PathBuf};

use ratatui::{
    Frame,
    layout::{Constraint::*, Layout, Rect},
    style::{Color, Style, Stylize},
    text::{Line, Span},
    widgets::{Block, Paragraph, Row, Table, TableState, Wrap},
};
use whyoom_model::digest::Timeline;
use whyoom_report::{
    Verdict,
    live::Status,
    words::{self, size},
};
use whyoom_rules::Severity;

use super::chart;

/// With more traces than this, their table scrolls.
const MOST_ROWS: usize = 8;
/// Below this many columns, the holders and the findings are stacked.
const WIDE: u16 = 100;

/// What is shown of one trace.
#[derive(Default)]
pub struct Panel {
    pub path: PathBuf,
    pub rank: Option<u32>,
    pub name: String,
    pub status: Status,
    pub timeline: Timeline,
}

/// The index of the first panel with a problem, or else of the first.
pub fn most_urgent(all: &[Panel]) -> usize {
    let urgency = |(index, panel): &(usize, &Panel)| {
        (panel.status.report.verdict == Verdict::Problem, Reverse(*index))
    };
    all.iter().enumerate().max_by_key(urgency).map_or(0, |(index, _)| index)
}

pub fn draw(frame: &mut Frame, all: &[Panel], shown: usize) {
    let Some(Panel { name, status, timeline, .. }) = all.get(shown) else {
        let waiting = "Reading the trace, or waiting for its first record. Recording starts at `import torch`. q quits.";
        return frame
            .render_widget(Paragraph::new(waiting).wrap(Wrap { trim: true }), frame.area());
    };
    let table_height = if all.len() > 1 { all.len().min(MOST_ROWS) as u16 + 1 } else { 0 };
    let [top, warning, traces, middle, bottom] =
        Layout::vertical([Length(1), Length(1), Length(table_height), Fill(1), Fill(1)])
            .areas(frame.area());
    let keys = if all.len() > 1 { " ↑↓ choose, q quits" } else { " q quits" };
    let [left, right] =
        Layout::horizontal([Fill(1), Length(keys.chars().count() as u16)]).areas(top);
    let heading = [name.as_str().bold(), format!("  {}, {}", status.state, status.progress).into()];
    frame.render_widget(Line::from_iter(heading), left);
    frame.render_widget(keys.dim(), right);
    let outlook = status.time_left.as_deref().map(|text| text.red().bold());
    frame.render_widget(
        outlook.unwrap_or(status.report.headline.as_str().fg(colour(status))),
        warning,
    );
    if all.len() > 1 {
        draw_traces(frame, all, shown, traces);
    }
    let title = format!(" {} now, {} ", size(status.allocated), status.peak_in_words());
    let border = Block::bordered().title(title);
    chart::draw(frame.buffer_mut(), border.inner(middle), timeline, status.room);
    frame.render_widget(border, middle);
    let [findings, holders] = match bottom.width >= WIDE {
        true => Layout::horizontal([Fill(3), Fill(2)]).areas(bottom),
        false => Layout::vertical([Fill(3), Fill(2)]).areas(bottom),
    };
    frame
        .render_widget(finding_list(status).block(Block::bordered().title(" Findings ")), findings);
    let rows = status.holders.iter().map(|(path, bytes)| {
        Row::new([Line::from(size(*bytes)).right_aligned(), Line::from(path.as_str())])
    });
    let table =
        Table::new(rows, [Length(9), Fill(1)]).block(Block::bordered().title(" Largest holders "));
    frame.render_widget(table, holders);
}

fn colour(status: &Status) -> Color {
    match status.report.verdict {
        Verdict::Problem => Color::Red,
        Verdict::Healthy => Color::Green,
        Verdict::Unknown => Color::Reset,
    }
}

fn draw_traces(frame: &mut Frame, all: &[Panel], shown: usize, area: Rect) {
    let rows = all.iter().map(|Panel { name, status, .. }| {
        let full = status.seconds_left.map(words::duration).unwrap_or_default();
        let figures = [name.clone(), status.state.into(), size(status.peak), full].map(Span::from);
        Row::new(figures.into_iter().chain([status.report.headline.as_str().fg(colour(status))]))
    });
    let widest = |text: fn(&Panel) -> &str| {
        all.iter().map(|it| text(it).len()).max().unwrap_or(0).clamp(7, 30) as u16
    };
    let widths = [
        Length(widest(|it| &it.name)),
        Length(widest(|it| it.status.state)),
        Length(9),
        Length(11),
        Fill(1),
    ];
    let table = Table::new(rows, widths)
        .header(Row::new(["Trace", "State", "Peak", "Full in", "Verdict"]).dim())
        .highlight_symbol("> ")
        .row_highlight_style(Style::new().bold());
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(shown));
}

fn finding_list(status: &Status) -> Paragraph<'_> {
    let mut lines = Vec::new();
    for finding in &status.report.findings {
        let colour = if finding.severity == Severity::Problem { Color::Red } else { Color::Yellow };
        lines.push(Line::from(finding.heading(false).fg(colour).bold()));
        lines.push(finding.summary_with_outlook().into());
        let particulars =
            finding.particulars().into_iter().filter(|(label, _)| *label != "Held by");
        lines.extend(
            particulars
                .map(|(label, text)| Line::from_iter([format!("{label}: ").dim(), text.into()])),
        );
    }
    if lines.is_empty() {
        lines.push(status.report.explanation.as_str().into());
    }
    Paragraph::new(lines).wrap(Wrap { trim: true })
}
