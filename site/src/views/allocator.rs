//! The caching allocator's segments at one instant, and why a request did not fit.

use std::sync::Arc;

use leptos::prelude::*;
use whyoom_model::digest::Oom;
use whyoom_report::{
    inspect::{Inspection, SegmentMap},
    words::size,
};
use whyoom_trace::Capability;

use super::moment;
use crate::{
    app::{App, Shown},
    chart::palette,
    widgets::{answered, header, labelled, note, percentage, swatch, table, text},
};

pub fn view(app: App, shown: Shown) -> AnyView {
    if shown.device().is_none_or(|device| device.device.is_host()) {
        return note(
            "The CPU has no caching allocator: freed memory goes straight back to the system.",
        );
    }
    if !shown.run.digest.environment.has(Capability::Addresses) {
        return note("A profiler trace has only the total that is reserved, and no segments.");
    }
    let (inspection, heading) = moment::chosen(app, &shown);
    let contents = move |inspection: Arc<Inspection>| {
        let moment = &inspection.moment;
        let oom = shown
            .device()
            .and_then(|device| device.oom.as_ref())
            .filter(|oom| oom.moment.position == moment.position);
        let mut lines = vec![
            ("Reserved", size(moment.reserved)),
            ("Free in the cache", size(moment.reserved.saturating_sub(moment.allocated))),
        ];
        lines.extend(
            (!inspection.segments.is_empty())
                .then(|| ("Largest free block", size(inspection.largest_free_block))),
        );
        view! { {labelled(lines)}{oom.map(|oom| view! { <p><strong>{why_it_failed(oom)}</strong></p> })}{segments(&inspection.segments)} }.into_any()
    };
    view! {
        {heading}
        {note("PyTorch takes memory from the driver in segments, and cuts them into blocks. A request needs one free block that is large enough, and a segment can go back only when all of it is free.")}
        {move || answered(inspection.get(), &contents)}
    }
    .into_any()
}

fn why_it_failed(oom: &Oom) -> String {
    if oom.requested == 0 {
        return "A CUDA library's own request failed here. It cannot use PyTorch's cache.".into();
    }
    let cache = match oom.largest_free_block >= oom.requested {
        true => "The free blocks that are large enough belong to another stream or pool".into(),
        false => format!("The largest free block had {}", size(oom.largest_free_block)),
    };
    let driver = oom.device_free.map_or("no room".into(), size);
    format!(
        "A request for {} failed here. {cache}, and the driver had {driver} left for a new segment.",
        size(oom.requested)
    )
}

fn segments(all: &[SegmentMap]) -> AnyView {
    let Some(largest) = all.iter().map(|segment| segment.size).max() else {
        return note(
            "There are no segments at this instant, or this trace was thinned and keeps none.",
        );
    };
    let row = |segment: &SegmentMap| {
        let gap = |&(offset, bytes): &(u64, u64)| {
            view! { <span class="placed" title=format!("{} free", size(bytes)) style:left=percentage(offset, segment.size) style:width=percentage(bytes, segment.size)></span> }
        };
        let bar = view! { <div class="map"><div class="bar used" style:width=percentage(segment.size, largest)>{segment.free.iter().map(gap).collect_view()}</div></div> };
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
    view! {
        <ul class="legend"><li>{swatch(palette::BLUE, "allocated")}</li><li>{swatch(palette::YELLOW, "free")}</li></ul>
        {table("Segments", header(["Segment", "Free", "Stream", "Blocks, with the most free first"]), all.iter().map(row).collect())}
    }
    .into_any()
}
