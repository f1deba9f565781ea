//! The caching allocator's segments at one instant, and why a request did not fit.

use std::sync::Arc;

use leptos::prelude::*;
use whyoom_analyzer_wasm::queries::Inspect;
use whyoom_report::{
    inspect::{Inspection, SegmentMap, Segments},
    views::allocator,
    words::{count, size},
};
use whyoom_trace::Capability;

use super::moment;
use crate::{
    app::{App, Shown},
    chart::{legend::swatch, palette},
    client,
    widgets::{answered, header, labelled, note, percentage, prose, table, text},
};

const HOW_IT_WORKS: &str = "PyTorch takes memory from the driver in segments, and cuts them into \
    blocks. A request needs one free block that is large enough, and a segment can go back only \
    when all of it is free.";

pub fn view(app: App, latest: Signal<Shown>) -> AnyView {
    let shown = latest.get();
    if shown.device().is_none_or(|device| device.device.is_host()) {
        return note(
            "The CPU has no caching allocator: freed memory goes straight back to the system.",
        );
    }
    if shown.device().is_some_and(|device| !device.has_cache()) {
        return note(
            "This device's allocator tells only the total that is reserved, and no segments.",
        );
    }
    if !shown.run.digest.environment.has(Capability::Addresses) {
        return note("A profiler trace has only the total that is reserved, and no segments.");
    }
    let (position, at) = (moment::position(app, latest), shown.at);
    let inspection =
        client::watch(move || Some(Inspect { at, position: position.get(), module: None }));
    let heading = moment::heading(
        app,
        latest,
        Signal::derive(move || Some(inspection.get()?.ok()?.moment.clone())),
    );
    let contents = move |inspection: Arc<Inspection>| {
        let (position, shown) = (inspection.moment.position, latest.get_untracked());
        let failure = shown
            .device()
            .and_then(|device| allocator::why_it_failed(&shown.run.digest, device, position));
        view! {
            {labelled(allocator::totals(&inspection))}
            {failure.map(|why| view! { <p><strong>{prose(&why)}</strong></p> })}
            {segments(&inspection.segments)}
        }
        .into_any()
    };
    view! {
        {heading}
        {note(HOW_IT_WORKS)}
        {move || answered(inspection.get(), contents)}
    }
    .into_any()
}

fn segments(segments: &Segments) -> AnyView {
    let all = &segments.listed;
    let Some(largest) = all.iter().map(|segment| segment.size).max() else {
        return note(
            "There are no segments at this instant, or this trace was thinned and keeps none.",
        );
    };
    let row = |segment: &SegmentMap| {
        let gap = |&(offset, bytes): &(u64, u64)| {
            let (left, width) = (percentage(offset, segment.size), percentage(bytes, segment.size));
            view! { <span class="placed" title=format!("{} free", size(bytes)) style:left=left style:width=width></span> }
        };
        let bar = view! {
            <div class="map">
                <div class="bar used" style:width=percentage(segment.size, largest)>
                    {segment.free.iter().map(gap).collect_view()}
                </div>
            </div>
        };
        vec![
            text(size(segment.size)),
            text(size(segment.free_bytes)),
            text(if segment.stream == 0 {
                "default".into()
            } else {
                format!("{:x}", segment.stream)
            }),
            bar.into_any(),
        ]
    };
    let others = (segments.others > 0).then(|| {
        let name = count(segments.others, "other segment");
        header([&size(segments.others_size), &size(segments.others_free_bytes), "", &name])
    });
    view! {
        <ul class="legend"><li>{swatch(palette::BLUE, "allocated")}</li><li>{swatch(palette::YELLOW, "free")}</li></ul>
        {table("Segments", header(["Segment", "Free", "Stream", "Blocks, with the most free first"]), all.iter().map(row).chain(others).collect())}
    }
    .into_any()
}
