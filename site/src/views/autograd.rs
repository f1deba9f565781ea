//! Nodes and saved bytes: per step, by module and by node type.

use leptos::prelude::*;
use whyoom_model::digest::{DeviceDigest, Digest, GraphSample};
use whyoom_report::{views::autograd, words};

use super::leaks::{per_step, x_of};
use crate::{
    app::{App, Shown},
    chart::{
        lines::{Chart, Line},
        palette,
    },
    widgets::{bullets, document, note},
};

pub fn view(_: App, shown: Shown) -> AnyView {
    let digest = &shown.run.digest;
    let Some(device) = shown.device().filter(|_| digest.autograd.nodes_made > 0) else {
        return note(
            "This trace has no autograd nodes. Either nothing required grad, or it is a snapshot or a profile, which do not record them.",
        );
    };
    let nodes = per_step(
        "Nodes in each step",
        &device.steps,
        [
            ("made", palette::BLUE, |step| step.nodes_made),
            ("run by backward", palette::GREEN, |step| step.nodes_run),
        ],
    );
    view! {
        {note("Autograd makes a node for each operation, and the node saves the tensors that its \
            gradient needs. Backward runs the nodes and frees what they saved. Nodes that are \
            made and never run keep it all.")}
        <div class="columns"><div>{Chart { is_count: true, ..nodes }.view()}</div><div>{saved(digest, device)}</div></div>
        {retained(device)}
        {bullets(autograd::backward_calls(&digest.autograd))}
        <div class="columns" id="graph">
            <div>{document(&autograd::largest(digest, device))}</div>
            <div>{document(&autograd::by_node(digest, device))}</div>
        </div>
    }
    .into_any()
}

fn saved(digest: &Digest, device: &DeviceDigest) -> AnyView {
    let mut samples: Vec<GraphSample> = digest.autograd.samples.clone();
    samples.extend(
        digest.autograd.largest.clone().into_iter().chain(autograd::unsampled(digest, device)),
    );
    // Of one step's calls, the largest is drawn.
    samples.sort_by_key(|it| (it.step, std::cmp::Reverse(it.saved_bytes)));
    samples.dedup_by_key(|it| it.step);
    match samples.iter().map(|sample| sample.saved_bytes).collect::<Option<Vec<u64>>>() {
        None => note("This version of torch does not show what a node has saved."),
        Some(values) if values.is_empty() => {
            note("No backward call was recorded, so no graph was measured.")
        }
        Some(values) => Chart {
            title: "Saved bytes, in sampled steps",
            x_name: "step",
            xs: samples.iter().map(|it| (it.step + 1, words::step(it.step))).collect(),
            lines: vec![Line {
                name: "saved for backward".into(),
                colour: palette::ORANGE,
                values,
            }],
            ..Chart::default()
        }
        .view(),
    }
}

/// The graphs that outlive their steps. No backward call runs them, so the charts of sampled calls
/// leave them out.
fn retained(device: &DeviceDigest) -> AnyView {
    let over_time = autograd::retained_by_step(device).map(|values| Chart {
        title: "Retained graphs",
        x_name: "step",
        xs: device.steps.iter().map(x_of).collect(),
        lines: vec![Line {
            name: "kept from earlier steps".into(),
            colour: palette::VERMILION,
            values,
        }],
        ..Chart::default()
    });
    view! { <div id="retained">{over_time.map(Chart::view)}{bullets(autograd::retained(device))}</div> }.into_any()
}
