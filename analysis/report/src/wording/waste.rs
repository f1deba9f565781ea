//! Graphs, gradients and precision that the program has no use for.

use whyoom_model::digest::{Float64, UnusedGraph};
use whyoom_rules::Case;

use crate::{
    finding::Finding,
    words::{self, code, size},
};

pub fn grad_in_eval(found: Finding, case: Case, unused: &UnusedGraph) -> Finding {
    let kept_by = found
        .holder
        .as_ref()
        .map_or(String::new(), |holder| format!(", which {} keeps alive", code(holder)));
    let mut evidence = vec![format!(
        "No backward call ran any node made here. The graphs are largest in {}.",
        words::step(unused.step)
    )];
    if (1..case.device.peak_allocated).contains(&unused.training_peak)
        || unused.allocated < unused.training_peak
    {
        evidence.push(format!(
            "That step peaks at {}, and training at {}.",
            size(unused.allocated),
            size(unused.training_peak)
        ));
    }
    Finding {
        title: "Graphs are built that no backward pass uses".into(),
        summary: format!(
            "This forward pass runs with gradients on, but backward is never called on it. Autograd saves {} \
             of activations for nothing{kept_by}. `model.eval()` does not turn that off.",
            size(found.bytes)
        ),
        fix: no_grad(unused),
        evidence,
        ..found
    }
}

fn no_grad(unused: &UnusedGraph) -> String {
    match (unused.shared_line.as_ref().map(|line| code(&line.label())), &unused.own_line) {
        (None, _) => "Run it under `torch.no_grad()`.".into(),
        (Some(shared), Some(_)) => format!(
            "Run this call under `torch.no_grad()`. Do not put that inside, at {shared}, which training runs too."
        ),
        (Some(_), None) => {
            "Training runs this line too, so `torch.no_grad()` around it would end training. \
            Use `with torch.set_grad_enabled(is_training):`, with your own variable for the phase."
                .into()
        }
    }
}

pub fn float64(found: Finding, float64: &Float64) -> Finding {
    Finding {
        title: "Some tensors are float64".into(),
        summary: format!(
            "{:.0}% of what the forward pass allocates is float64, which takes twice the memory of float32. The largest is {}.",
            100.0 * float64.share,
            code(&float64.largest.shape.to_string())
        ),
        fix: "Use float32. NumPy arrays are float64 unless told otherwise, and one such tensor makes every result float64.".into(),
        ..found
    }
}

pub fn input_requires_grad(found: Finding) -> Finding {
    Finding {
        title: "An input requires grad".into(),
        summary: format!(
            "An input has `requires_grad=True`, so backward computes and stores a gradient of {} for it.",
            size(found.bytes)
        ),
        fix: "Unless you read that gradient, leave `requires_grad` off. Only parameters need it."
            .into(),
        ..found
    }
}
