//! A canvas that is sharp on dense screens, and follows the page's theme.

use leptos::prelude::window;
use wasm_bindgen::JsCast;
use web_sys::{CanvasRenderingContext2d, HtmlCanvasElement};

pub const FONT: &str = "system-ui, sans-serif";

pub struct Theme {
    pub text: String,
    pub muted: String,
    pub line: String,
    pub accent: String,
    pub problem: String,
    pub card: String,
}

impl Theme {
    /// Reads the theme's colours from the canvas's style. The style sheet puts them in ordinary
    /// properties that a canvas has no other use for, because `light-dark()` is not resolved in
    /// custom properties.
    pub fn of(element: &HtmlCanvasElement) -> Self {
        let style = window().get_computed_style(element).ok().flatten();
        let colour = |property| {
            style
                .as_ref()
                .and_then(|style| style.get_property_value(property).ok())
                .unwrap_or_default()
        };
        Theme {
            text: colour("color"),
            muted: colour("text-decoration-color"),
            line: colour("border-top-color"),
            accent: colour("border-bottom-color"),
            problem: colour("caret-color"),
            card: colour("background-color"),
        }
    }
}

/// Coordinates are CSS pixels.
pub struct Canvas {
    pub context: CanvasRenderingContext2d,
    pub width: f64,
    pub height: f64,
    pub theme: Theme,
}

impl Canvas {
    pub fn cleared(element: &HtmlCanvasElement) -> Option<Self> {
        Self::sized(
            element,
            element.client_width().into(),
            element.client_height().into(),
            Theme::of(element),
        )
    }

    pub fn sized(
        element: &HtmlCanvasElement,
        width: f64,
        height: f64,
        theme: Theme,
    ) -> Option<Self> {
        let density = window().device_pixel_ratio();
        element.set_width((width * density) as u32);
        element.set_height((height * density) as u32);
        let context: CanvasRenderingContext2d = element.get_context("2d").ok()??.unchecked_into();
        context.scale(density, density).ok()?;
        context.set_font(&format!("12px {FONT}"));
        let canvas = Canvas { context, width, height, theme };
        canvas.rectangle(&canvas.theme.card, 0.0, 0.0, width, height);
        Some(canvas)
    }

    pub fn rectangle(&self, colour: &str, x: f64, y: f64, width: f64, height: f64) {
        self.context.set_fill_style_str(colour);
        self.context.fill_rect(x, y, width, height);
    }

    fn begin_path(&self, points: impl IntoIterator<Item = (f64, f64)>) {
        self.context.begin_path();
        points.into_iter().for_each(|(x, y)| self.context.line_to(x, y));
    }

    pub fn area(&self, colour: &str, points: impl IntoIterator<Item = (f64, f64)>) {
        self.begin_path(points);
        self.context.set_fill_style_str(colour);
        self.context.fill();
    }

    pub fn line(
        &self,
        colour: &str,
        width: f64,
        dashes: &[f64],
        points: impl IntoIterator<Item = (f64, f64)>,
    ) {
        self.begin_path(points);
        let _ = self.context.set_line_dash(
            &dashes.iter().map(|&dash| js_sys::Number::from(dash)).collect::<js_sys::Array>(),
        );
        self.context.set_stroke_style_str(colour);
        self.context.set_line_width(width);
        self.context.stroke();
    }

    pub fn text_width(&self, text: &str) -> f64 {
        self.context.measure_text(text).map_or(0.0, |metrics| metrics.width())
    }

    /// `anchor` is the share of the text that lies left of `x`: 0.5 centres it. Text that would
    /// leave the canvas is moved inside.
    pub fn text(&self, colour: &str, text: &str, x: f64, y: f64, anchor: f64) {
        let width = self.text_width(text);
        self.context.set_fill_style_str(colour);
        let _ =
            self.context.fill_text(text, (x - anchor * width).min(self.width - width).max(0.0), y);
    }
}
