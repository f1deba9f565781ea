//! The verdict and the timeline as one PNG, for forums that take only images.

use leptos::prelude::document;
use wasm_bindgen::JsCast;
use web_sys::HtmlCanvasElement;

use super::canvas::{Canvas, FONT, Theme};

const MARGIN: f64 = 16.0;
const LINE_HEIGHT: f64 = 21.0;
const LEGEND_COLUMN: f64 = 150.0;

/// The picture, as a data URL. `legend` has a colour and a name for each series.
pub fn png(headline: &str, paragraphs: &[String], legend: &[(&str, String)]) -> Option<String> {
    let timeline: HtmlCanvasElement = document().get_element_by_id("timeline")?.unchecked_into();
    let (width, height) = (f64::from(timeline.client_width()), f64::from(timeline.client_height()));
    let element: HtmlCanvasElement = document().create_element("canvas").ok()?.unchecked_into();
    let canvas = |height| {
        Canvas::sized(&element, width + 2.0 * MARGIN, height, Theme::of(&timeline))
            .inspect(|canvas| canvas.context.set_font(&format!("15px {FONT}")))
    };
    let measuring = canvas(1.0)?;
    let lines: Vec<String> = paragraphs
        .iter()
        .flat_map(|text| wrap(&measuring, &text.replace('`', ""), width))
        .collect();
    let chart_top = MARGIN + LINE_HEIGHT * (lines.len() + 2) as f64;
    let per_row = (width / LEGEND_COLUMN).max(1.0) as usize;
    let canvas =
        canvas(chart_top + height + LINE_HEIGHT * (legend.len().div_ceil(per_row) + 1) as f64)?;
    for (index, line) in lines.iter().enumerate() {
        canvas.text(
            &canvas.theme.text,
            line,
            MARGIN,
            MARGIN + LINE_HEIGHT * (index + 2) as f64,
            0.0,
        );
    }
    canvas
        .context
        .draw_image_with_html_canvas_element_and_dw_and_dh(
            &timeline, MARGIN, chart_top, width, height,
        )
        .ok()?;
    canvas.context.set_font(&format!("13px {FONT}"));
    for (index, (colour, name)) in legend.iter().enumerate() {
        let (x, y) = (
            MARGIN + LEGEND_COLUMN * (index % per_row) as f64,
            chart_top + height + LINE_HEIGHT * (index / per_row + 1) as f64,
        );
        canvas.rectangle(colour, x, y - 10.0, 11.0, 11.0);
        canvas.text(&canvas.theme.text, name, x + 16.0, y, 0.0);
    }
    canvas.context.set_font(&format!("bold 19px {FONT}"));
    canvas.text(&canvas.theme.text, headline, MARGIN, MARGIN + 16.0, 0.0);
    element.to_data_url().ok()
}

fn wrap(canvas: &Canvas, text: &str, width: f64) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(last) if canvas.text_width(&format!("{last} {word}")) <= width => {
                *last += &format!(" {word}")
            }
            _ => lines.push(word.into()),
        }
    }
    lines
}
