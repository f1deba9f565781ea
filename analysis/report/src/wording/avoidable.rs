//! Memory that the program reads, or may, and could do without.

use whyoom_model::digest::{Broadcast, Checkpointing, Group, PartlyRead, Unoptimized};
use whyoom_remedies::{
    Facts,
    each::{compute_less, no_cache, no_layer_outputs},
};
use whyoom_rules::Case;
use whyoom_rules::Unused;

use crate::{
    finding::Finding,
    words::{self, code, count, list, number, size},
};

pub(super) fn made(group: &Group) -> String {
    format!("{} makes {}.", code(&words::place(&group.place)), code(&group.shape.to_string()))
}

fn share(share: f64) -> String {
    match share {
        0.0 => "none".into(),
        _ => format!("{:.*}%", usize::from(share < 0.1), (100.0 * share).max(0.1)),
    }
}

pub fn unused_output(found: Finding, case: Case, what: Unused, group: &Group) -> Finding {
    let bytes = size(found.bytes);
    let (summary, remedy) = match what {
        Unused::Part(read) => (
            format!(
                "This line leads to {bytes} of results, of which the program reads {}.",
                share(read)
            ),
            &compute_less::REMEDY,
        ),
        Unused::Cache => (
            format!(
                "The model keeps {bytes} of keys and values for further tokens, and none was generated."
            ),
            &no_cache::REMEDY,
        ),
        Unused::Layers => (
            format!(
                "The model collects {bytes} of results from its layers, and nothing reads them."
            ),
            &no_layer_outputs::REMEDY,
        ),
    };
    Finding {
        title: "Far more is computed than is read".into(),
        summary,
        fix: remedy.text(&Facts::at(case, &group.place)),
        evidence: vec![made(group)],
        ..found
    }
}

pub fn frozen_model_grad(found: Finding, weights: &Unoptimized) -> Finding {
    let name = code(&words::path(&weights.holder.path));
    let activations = match weights.saved_bytes {
        0 => String::new(),
        bytes => {
            format!(", and the forward pass saves {} of activations for them alone", size(bytes))
        }
    };
    Finding {
        title: "Gradients are computed for weights that are not trained".into(),
        summary: format!(
            "{name} has weights that require grad and are in no optimizer. Their gradients take {}{activations}.",
            size(weights.gradient_bytes)
        ),
        fix: "Call `.requires_grad_(False)` on the part that is not trained, unless it is trained later. If it was meant to learn, give its parameters to the optimizer.".into(),
        evidence: vec!["A live graph leads to these weights, and nothing was seen to update them or to use their gradients.".into()],
        ..found
    }
}

pub fn checkpointing_inactive(found: Finding, layers: &Checkpointing) -> Finding {
    let name = code(&words::path(&layers.path));
    let (why, fix) = match layers.is_training {
        false => (
            " It is in eval mode, which switches checkpointing off.",
            "Call `.train()` on it. To keep dropout off, call `.eval()` on the dropout layers alone.",
        ),
        true => (
            "",
            "Check that its forward pass calls `torch.utils.checkpoint.checkpoint` when that flag is set.",
        ),
    };
    Finding {
        title: "Checkpointing is asked for, and does not happen".into(),
        summary: format!(
            "{name} is set to checkpoint, yet its {} save {} of activations.{why}",
            count(layers.layers, "layer"),
            size(layers.saved.bytes)
        ),
        holder: Some(words::path(&layers.path)),
        fix: fix.into(),
        evidence: vec![
            "None of these layers ran under `checkpoint`, or ran again in backward.".into(),
        ],
        ..found
    }
}

pub fn accidental_broadcast(found: Finding, broadcast: &Broadcast) -> Finding {
    let operands = broadcast.operands.iter().filter(|shape| shape.dims.is_some());
    Finding {
        title: "Two tensors are broadcast against each other".into(),
        summary: format!(
            "This line pairs every element of one tensor with many of another, which makes {}. With what is computed from it, that takes {}. \
             If they were meant to be compared one to one, the result is wrong too.",
            code(&broadcast.results.shape.to_string()),
            size(broadcast.results.bytes)
        ),
        fix: "Give both the same shape, with `.squeeze(1)` on one or `.unsqueeze(1)` on the other. A smaller batch would only hide it.".into(),
        evidence: vec![format!(
            "Each has {} elements. They are, or are views of, {}.",
            number(broadcast.elements),
            list(operands.map(|shape| code(&shape.to_string())))
        )],
        ..found
    }
}

pub fn dataset_on_device(found: Finding, data: &PartlyRead) -> Finding {
    let name = found.holder.as_deref().map_or("Data from the set-up".into(), code);
    Finding {
        title: "The whole dataset is on the device".into(),
        summary: format!(
            "{name} takes {}, and a step reads about {} of it.",
            size(data.group.bytes),
            share(data.share)
        ),
        fix: "Leave the data on the CPU, and call `.to(device)` on each batch where the loop picks it.".into(),
        evidence: vec![made(&data.group)],
        ..found
    }
}
