//! The Autograd view: backward calls, and the graphs that outlive their steps.

use whyoom_model::digest::{
    Autograd, BackwardCall, DeviceDigest, Digest, GraphPart, GraphSample, Growth,
};

use crate::{
    document::Document,
    modules,
    words::{self, count, number, size},
};

fn growing_graphs(device: &DeviceDigest) -> impl Iterator<Item = &Growth> {
    device.growths.iter().filter(|growth| growth.has_graph)
}

/// For each of the device's steps, the bytes that earlier steps' graphs still keep at its start.
/// `None` if no graphs pile up.
pub fn retained_by_step(device: &DeviceDigest) -> Option<Vec<u64>> {
    let first_step = growing_graphs(device).map(|growth| growth.first_step).min()?;
    let total: u64 = growing_graphs(device).map(|growth| growth.bytes).sum();
    let before_growth = device.steps.iter().rfind(|step| step.index <= first_step);
    let base = before_growth.map_or(0, |step| step.at_start);
    Some(device.steps.iter().map(|step| step.at_start.saturating_sub(base).min(total)).collect())
}

/// A sentence for each holder of old graphs.
pub fn retained(device: &DeviceDigest) -> Vec<String> {
    let sentence = |growth: &Growth| {
        let holder = growth
            .holder
            .as_ref()
            .map_or("Something unknown".into(), |holder| words::code(&words::path(&holder.path)));
        format!(
            "{holder} retains graphs of {}, with {}.",
            size(growth.bytes),
            count(growth.nodes, "node")
        )
    };
    growing_graphs(device).map(sentence).collect()
}

/// What the OOM's or the peak's step had saved, if that is more than any sampled call ran. A step
/// that dies before its backward call is in no sample.
pub fn unsampled(digest: &Digest, device: &DeviceDigest) -> Option<GraphSample> {
    let moment = device.worst();
    let sampled = digest.autograd.samples.iter().chain(&digest.autograd.largest);
    let saved_bytes = Some(moment.breakdown.activations).filter(|&bytes| bytes > 0);
    let is_larger = sampled.map(|sample| sample.saved_bytes).max().flatten() < saved_bytes;
    is_larger.then(|| GraphSample {
        step: moment.step.unwrap_or(0),
        saved_bytes,
        ..GraphSample::default()
    })
}

/// The most that was saved at once, by module.
pub fn largest(digest: &Digest, device: &DeviceDigest) -> Document {
    let (mut out, autograd) = (Document::default(), &digest.autograd);
    if unsampled(digest, device).is_some() {
        let (moment, what) = (device.worst(), if device.oom.is_some() { "OOM" } else { "peak" });
        out.heading(format!("The most that was saved: {}", size(moment.breakdown.activations)));
        out.text(format!(
            "That was at the {what}, {}. No sampled backward call ran all of it.",
            words::when(digest, moment)
        ));
        let saving = modules::with_remainder(device).into_iter().filter(|it| it.1.activations > 0);
        out.table(["Module", "Saved"], saving.map(|(name, it)| [name, size(it.activations)]));
    } else if !autograd.by_module.is_empty() {
        describe_sample(autograd.largest.as_ref(), "The largest graph", &mut out);
        let name = |it: &GraphPart| {
            modules::name(&it.module, it.copies, it.is_own || it.module.is_empty())
        };
        parts(["Module", modules::OTHER_MODULES], &autograd.by_module, autograd, name, &mut out);
    }
    out
}

/// The largest graph that a sampled backward call ran, by type of node.
pub fn by_node(digest: &Digest, device: &DeviceDigest) -> Document {
    let (mut out, autograd) = (Document::default(), &digest.autograd);
    if autograd.by_node.is_empty() {
        return out;
    }
    match unsampled(digest, device) {
        Some(_) => describe_sample(
            autograd.largest.as_ref(),
            "A smaller graph, which backward ran",
            &mut out,
        ),
        None => out.heading("The same by type of node"),
    }
    parts(["Node", "other types"], &autograd.by_node, autograd, |it| words::code(&it.op), &mut out);
    out
}

fn describe_sample(sample: Option<&GraphSample>, title: &str, out: &mut Document) {
    let saved = sample.and_then(|it| it.saved_bytes).map(|bytes| format!(": {}", size(bytes)));
    out.heading(format!("{title}{}", saved.unwrap_or_default()));
    let Some(sample) = sample else { return };
    let partial = sample.is_partial.then(|| "It was too large to count to its end.".into());
    let what = format!(
        "A sampled call in {} ran {}. This counts all that they saved, also inputs and caches, for the module that saved it.",
        words::step(sample.step),
        count(sample.nodes, "node")
    );
    out.text(words::sentences([Some(what), partial]));
}

fn parts(
    [title, others]: [&str; 2],
    listed: &[GraphPart],
    autograd: &Autograd,
    name: impl Fn(&GraphPart) -> String,
    out: &mut Document,
) {
    let row = |name, nodes, saved: Option<u64>| {
        [name, number(nodes), saved.map_or("unknown".into(), size)]
    };
    let rest = autograd.largest.as_ref().and_then(|whole| {
        let nodes = whole.nodes.saturating_sub(listed.iter().map(|it| it.nodes).sum());
        let saved: u64 = listed.iter().filter_map(|it| it.saved_bytes).sum();
        (nodes > 0).then(|| {
            row(others.into(), nodes, whole.saved_bytes.map(|all| all.saturating_sub(saved)))
        })
    });
    let rows = listed.iter().map(|it| row(name(it), it.nodes, it.saved_bytes));
    out.table([title, "Nodes", "Saved"], rows.chain(rest));
}

/// A sentence for each line that calls backward.
pub fn backward_calls(autograd: &Autograd) -> Vec<String> {
    let others = autograd.backwards.saturating_sub(autograd.calls.iter().map(|it| it.count).sum());
    let others =
        (others > 0).then(|| format!("Other lines ran backward {}.", count(others, "time")));
    autograd.calls.iter().map(backward_call).chain(others).collect()
}

fn backward_call(call: &BackwardCall) -> String {
    let option = if call.create_graph {
        ", with `create_graph`"
    } else if call.retain_graph {
        ", with `retain_graph`"
    } else {
        ""
    };
    let line = call.place.innermost().map_or("Backward".into(), words::line);
    format!("{line} ran {}{option}.", count(call.count, "time"))
}
