//! The answer to `whyoom whatif`.

use serde_json::{Map, Value, json};

use super::{Document, Format, json::key};
use crate::{
    categories::Category,
    projection::{Advice, Projection, Saving},
    words::{self, count, number, percent, size},
};

pub fn headline(projection: &Projection) -> String {
    let batch = projection
        .batch_size
        .map_or("The recorded batch".into(), |batch| format!("Batch size {}", number(batch)));
    let needs = format!(
        "needs {}{}",
        if projection.is_lower_bound { "at least " } else { "" },
        size(projection.peak_allocated)
    );
    match (projection.fits, projection.capacity) {
        (Some(true), Some(capacity)) => format!("{batch} {needs}, and fits in {}", size(capacity)),
        (Some(false), Some(capacity)) => {
            format!("{batch} {needs}, and does not fit in {}", size(capacity))
        }
        _ => format!("{batch} {needs}"),
    }
}

pub fn figures(projection: &Projection, advice: Option<&Advice>) -> Vec<(&'static str, String)> {
    let [low, high] = projection.peak_allocated_range;
    let mut lines = vec![(
        "Allocated",
        format!(
            "{} ({} to {}), in {}",
            size(projection.peak_allocated),
            size(low),
            size(high),
            words::phase(projection.phase)
        ),
    )];
    if projection.device != "cpu" {
        lines.push((
            "Reserved",
            format!("{}, if there is room for it", size(projection.peak_reserved)),
        ));
    }
    lines.extend(advice.map(|advice| {
        let largest = match (advice.largest_batch_size, projection.capacity, projection.batch_size)
        {
            (Some(largest), ..) => format!(
                "{}{}",
                if projection.is_lower_bound { "at most " } else { "" },
                number(largest)
            ),
            (_, None, _) => "unknown without a capacity or a GPU's name".into(),
            (.., None) => "unknown without the recorded batch size".into(),
            _ if advice.is_unbounded => "any: nothing here grows with the batch".into(),
            _ if projection.fits == Some(true) => {
                "none is safe: this fits with next to no room to spare".into()
            }
            _ => "none: not even batch size 1 fits".into(),
        };
        ("Largest batch", largest)
    }));
    lines.extend(advice.and_then(|advice| advice.accumulation).map(|(batch, steps)| {
        (
            "Accumulation",
            format!(
                "batch size {} over {} keeps the effective batch of {}",
                number(batch),
                count(steps, "step"),
                number(batch * steps)
            ),
        )
    }));
    lines
}

pub fn render(
    projection: &Projection,
    advice: &Advice,
    savings: &[Saving],
    format: Format,
) -> String {
    let parts = || Category::ALL.into_iter().zip(projection.breakdown);
    let document = || {
        let mut out = Document::default();
        out.heading(headline(projection));
        out.labelled(figures(projection, Some(advice)));
        let shown = parts().filter(|&(_, bytes)| bytes > projection.peak_allocated / 1000);
        out.table(
            ["At the peak", "Size", "Share"],
            shown.map(|(category, bytes)| {
                [category.name().into(), size(bytes), percent(bytes, projection.peak_allocated)]
            }),
        );
        out.table(
            ["Other changes", "Saves", "Peak"],
            savings
                .iter()
                .map(|one| [one.lever.describe(), size(one.saves), size(one.peak_allocated)]),
        );
        out.heading("Assumptions");
        out.bullets(projection.assumptions.clone());
        out
    };
    let json = || {
        json!({
            "schema": 1,
            "device": projection.device,
            "recorded_batch_size": projection.recorded_batch_size,
            "batch_size": projection.batch_size,
            "peak_allocated": projection.peak_allocated,
            "peak_allocated_range": projection.peak_allocated_range,
            "peak_reserved": (projection.device != "cpu").then_some(projection.peak_reserved),
            "lower_bound": projection.is_lower_bound,
            "peak_phase": format!("{:?}", projection.phase).to_lowercase(),
            "peak_breakdown": parts().map(|(category, bytes)| (key(category.name()), bytes.into())).collect::<Map<String, Value>>(),
            "capacity": projection.capacity,
            "outside": projection.outside,
            "fits": projection.fits,
            "largest_batch_size": advice.largest_batch_size,
            "accumulation": advice.accumulation.map(|(batch, steps)| json!({ "batch_size": batch, "steps": steps })),
            "levers": savings.iter().map(|one| json!({ "lever": one.lever.describe(), "saves": one.saves, "peak_allocated": one.peak_allocated })).collect::<Vec<_>>(),
            "assumptions": projection.assumptions,
        })
    };
    format.render(document, json)
}
