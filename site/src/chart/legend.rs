//! An entry of a chart's legend.

use leptos::prelude::*;
use whyoom_trace::text::printable;

/// A square of the colour, and then the name.
pub fn swatch(colour: &'static str, name: &str) -> AnyView {
    view! { <span class="swatch" style:background=colour></span>{printable(name)} }.into_any()
}
