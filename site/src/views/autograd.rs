//! Nodes and saved bytes: per step, by module and by node type.

use leptos::prelude::*;
use whyoom_model::digest::{DeviceDigest, GraphPart};
use whyoom_report::{
    views::autograd,
    words::{self, number, size},
};

use super::leaks::per_step;
use crate::{
    app::{App, Shown},
    chart::{
        lines::{Line, chart},
        palette,
    },
    widgets::{bullets, code, header, note, table, text},
};

pub fn view(_: App, shown: Shown) -> AnyView {
    let autograd = &shown.run.digest.autograd;
    let Some(device) = shown.device().filter(|_| autograd.nodes_made > 0) else {
        return note(
            "This trace has no autograd nodes. Either nothing required grad, or it is a snapshot or a profile, which do not record them.",
        );
    };
    let saved: Option<Vec<u64>> =
        autograd.samples.iter().map(|sample| sample.saved_bytes).collect();
    let saved = match (saved, autograd.samples.first(), autograd.samples.last()) {
        (Some(values), Some(first), Some(last)) => {
            let line = Line {
                name: "saved for backward, in sampled calls".into(),
                colour: palette::ORANGE,
                values,
            };
            chart(
                "Saved bytes",
                vec![line],
                &[],
                [words::step(first.step), words::step(last.step)],
                size,
            )
        }
        (None, ..) => note("This version of torch does not show what a node has saved."),
        _ => note("No backward call was recorded, so no graph was measured."),
    };
    let nodes = per_step(
        "Nodes in each step",
        &device.steps,
        [
            ("made", palette::BLUE, |step| step.nodes_made),
            ("run by backward", palette::GREEN, |step| step.nodes_run),
        ],
        number,
    );
    view! {
        {note("Autograd makes a node for each operation, and the node saves the tensors that its \
            gradient needs. Backward runs the nodes and frees what they saved. Nodes that are \
            made and never run keep it all.")}
        <div class="columns"><div>{nodes}</div><div>{saved}</div></div>
        {retained(&shown, device)}
        {bullets(autograd.calls.iter().map(autograd::backward_call))}
        {(!autograd.by_node.is_empty()).then(|| view! {
            <div class="columns">
                <div><h3>"The largest graph that backward ran, by module"</h3>{parts("Module", &autograd.by_module, |part| &part.module)}</div>
                <div><h3>"By node type"</h3>{parts("Node", &autograd.by_node, |part| &part.op)}</div>
            </div>
        })}
    }
    .into_any()
}

/// The graphs that outlive their steps. No backward call runs them, so the charts of sampled calls
/// leave them out.
fn retained(shown: &Shown, device: &DeviceDigest) -> AnyView {
    let over_time = autograd::retained_by_step(device).map(|values| {
        let line =
            Line { name: "kept from earlier steps".into(), colour: palette::VERMILION, values };
        chart(
            "Retained graphs",
            vec![line],
            &[],
            [words::step(0), words::step(shown.run.digest.steps.saturating_sub(1))],
            size,
        )
    });
    let sentences = autograd::retained(&shown.run.digest, device);
    view! { <div id="retained">{over_time}{bullets(sentences)}</div> }.into_any()
}

fn parts(title: &str, all: &[GraphPart], name: fn(&GraphPart) -> &str) -> AnyView {
    let row = |part: &GraphPart| {
        let name =
            if name(part).is_empty() { text("outside any module") } else { code(name(part)) };
        vec![name, text(number(part.nodes)), text(part.saved_bytes.map_or("unknown".into(), size))]
    };
    table(title, header([title, "Nodes", "Saved"]), all.iter().map(row).collect())
}
