//! What a few stretches of a long trace show, while all of it is being read.

use leptos::{html, prelude::*};
use whyoom_report::{views::verdict, words::code};

use super::timeline::legend;
use crate::{
    app::App,
    chart::{
        axis::Axis,
        canvas::Canvas,
        legend::swatch,
        timeline::{self, Scene},
    },
    widgets::{labelled, note},
};

pub fn view(app: App, repaint: Trigger) -> AnyView {
    let Some(look) = app.first_look.get() else { return ().into_any() };
    let (tag, headline, lines) = verdict::first_look(&look.report, look.share);
    let caution = format!(
        "This is from a few stretches of {}. The rest is being read, and may change it.",
        code(&look.name)
    );
    let entries = legend(&look.drawing)
        .into_iter()
        .map(|(colour, name)| view! { <li>{swatch(colour, &name)}</li> });
    let (entries, outline) = (entries.collect_view(), NodeRef::<html::Canvas>::new());
    Effect::new(move || {
        repaint.track();
        let Some((element, device)) = outline.get().zip(look.digest.devices.first()) else {
            return;
        };
        let scene = Scene {
            axis: Axis { range: 0..look.digest.end, ticks: None },
            timeline: &look.drawing.timeline,
            grouping: look.drawing.grouping,
            steps: &[],
            digest: &look.digest,
            device,
            capacity: look.report.capacities.first().copied().flatten(),
            finding: None,
            instant: None,
            is_first_look: true,
        };
        Canvas::cleared(&element).iter().for_each(|canvas| timeline::draw(canvas, &scene));
        let _ = element.set_attribute("data-drawn", "");
    });
    view! {
        <section class="card" id="first-look" aria-label="A first look">
            <div class="tag">{tag}</div>
            <h2>{headline}</h2>
            {labelled(lines)}
            {note(&caution)}
            <canvas id="outline" node_ref=outline role="img" aria-label="A rough outline of memory, by the number of events"></canvas>
            <ul class="legend">{entries}</ul>
        </section>
    }
    .into_any()
}
