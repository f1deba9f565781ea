//! Small pieces of the report's sentences.

use whyoom_model::digest::{Digest, Frame, Group, Moment, Place, Role, Usage, ratio};
use whyoom_rules::{Forecast, Kind};
use whyoom_semantics::Framework;
use whyoom_trace::{Bytes, Link, Path, Phase, Redaction, text::printable};

/// Text from the trace, as inline code. Renderers rely on all such text going through here.
pub fn code(text: &str) -> String {
    const LONGEST: usize = 160;
    let short: String = text.chars().take(LONGEST).collect();
    let more = if short.len() < text.len() { "…" } else { "" };
    format!(
        "`{}{more}`",
        if short.trim().is_empty() { "?".into() } else { printable(&short).replace('`', "'") }
    )
}

/// A version or a GPU's name from the trace, cut down to what no renderer treats specially.
pub fn plain(text: &str) -> String {
    text.chars()
        .take(60)
        .filter(|c| c.is_ascii_alphanumeric() || " .+-_".contains(*c))
        .collect::<String>()
        .replace("www.", "")
}

pub fn size(bytes: u64) -> String {
    Bytes(bytes).to_string()
}

/// With separators: `12,345`.
pub fn number(value: u64) -> String {
    let digits = value.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// `1 step`, `2 steps`.
pub fn count(value: u64, noun: &str) -> String {
    let plural = if noun.ends_with("ch") && !noun.ends_with("epoch") { "es" } else { "s" };
    format!("{} {noun}{}", number(value), if value == 1 { "" } else { plural })
}

pub fn percent(part: u64, whole: u64) -> String {
    format!("{:.0}%", 100.0 * ratio(part, whole))
}

/// What the run's steps are to its user. A server's are requests, unless each takes many steps.
pub fn step_noun(digest: &Digest) -> &'static str {
    let has_inner_loop =
        digest.steps_are_nested || digest.decode_steps > 0 || digest.uses(Framework::Diffusers);
    if serves(digest) && !has_inner_loop { "request" } else { "step" }
}

pub fn serves(digest: &Digest) -> bool {
    digest.uses(Framework::Server) && digest.training_steps == 0
}

/// `40 seconds`, `12 minutes`, `5 hours` or `3 days`.
pub fn duration(seconds: u64) -> String {
    let units = [(86_400, "day"), (3600, "hour"), (60, "minute")];
    let (length, unit) = units.into_iter().find(|it| seconds >= 2 * it.0).unwrap_or((1, "second"));
    count((seconds as f64 / length as f64).round() as u64, unit)
}

/// `1.00 MiB a step over 9 steps, 9.00 MiB in all`.
pub fn rate(digest: &Digest, bytes: u64, steps: u64) -> String {
    let noun = step_noun(digest);
    format!(
        "{} a {noun} over {}, {} in all",
        size(bytes / steps.max(1)),
        count(steps, noun),
        size(bytes)
    )
}

/// With its sign: `+3.00 MiB`.
pub fn change(before: u64, after: u64) -> String {
    match before.cmp(&after) {
        std::cmp::Ordering::Less => format!("+{}", size(after - before)),
        std::cmp::Ordering::Equal => "same".into(),
        std::cmp::Ordering::Greater => format!("-{}", size(before - after)),
    }
}

/// `a, b and c`.
pub fn list(items: impl IntoIterator<Item = String>) -> String {
    let mut items: Vec<String> = items.into_iter().collect();
    let last = items.pop().unwrap_or_default();
    if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) }
}

/// Those that there are, as one paragraph.
pub fn sentences(all: impl IntoIterator<Item = Option<String>>) -> String {
    all.into_iter().flatten().filter(|it| !it.is_empty()).collect::<Vec<_>>().join(" ")
}

pub fn phase(phase: Phase) -> &'static str {
    match phase {
        Phase::Forward => "the forward pass",
        Phase::Backward => "the backward pass",
        Phase::Optimizer => "the optimizer step",
        Phase::DataLoader => "data loading",
        Phase::Earlier => "what ran before the recording",
    }
}

/// People count steps from 1.
pub fn step(index: u64) -> String {
    format!("step {}", number(index.saturating_add(1)))
}

/// Such as `in the forward pass of step 12 (epoch 2)`.
pub fn when(digest: &Digest, moment: &Moment) -> String {
    match moment.step {
        None if digest.later_set_ups > 0 => "while a model is set up".into(),
        None if digest.steps > 0 => "before the first step".into(),
        None if moment.position == 0 => "when the recording began".into(),
        None => "outside any loop".into(),
        Some(index) if step_noun(digest) == "request" => {
            format!("in request {}", number(index.saturating_add(1)))
        }
        Some(index) if digest.epochs > 1 => format!(
            "in {} of {} (epoch {})",
            phase(moment.phase),
            step(index),
            moment.epoch.saturating_add(1)
        ),
        Some(index) => format!("in {} of {}", phase(moment.phase), step(index)),
    }
}

pub fn capitalized(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().map(|first| first.to_uppercase().chain(letters).collect()).unwrap_or_default()
}

/// Such as `graph-retained`.
pub fn kind(kind: Kind) -> String {
    kind.to_string()
}

pub fn role(role: Role) -> &'static str {
    match role {
        Role::Parameters => "parameters",
        Role::OptimizerState => "optimizer state",
        Role::SetUp => "set-up data",
        Role::Leaked => "leaked",
        Role::Gradients => "gradients",
        Role::Inputs => "inputs",
        Role::Activations => "saved activations",
        Role::Temporaries => "temporaries",
        Role::Workspaces => "workspaces",
        Role::KvCache => "key-value cache",
        Role::Communication => "communication",
        Role::Unknown => "unknown",
    }
}

pub fn role_meaning(role: Role) -> &'static str {
    match role {
        Role::Parameters => "The model's weights and buffers.",
        Role::OptimizerState => {
            "What the optimizer remembers for each weight, such as Adam's two averages."
        }
        Role::SetUp => "Other tensors made before the first step, such as a dataset.",
        Role::Leaked => "Tensors from earlier steps that keep piling up.",
        Role::Gradients => "The .grad of each weight.",
        Role::Inputs => "The batch and its labels.",
        Role::Activations => "Results of the forward pass that autograd keeps for backward.",
        Role::Temporaries => "Short-lived results, and outputs.",
        Role::Workspaces => "Scratch memory for cuDNN and cuBLAS.",
        Role::KvCache => {
            "The keys and values of earlier tokens, which a language model keeps to generate the next."
        }
        Role::Communication => {
            "Gradient buckets and gathered copies of weights, for exchange between GPUs."
        }
        Role::Unknown => "The trace does not show what this is.",
    }
}

/// Such as `train(): self.history['val'][*]`.
pub fn path(path: &Path) -> String {
    let parts = path.parts.iter().enumerate().map(|(index, part)| {
        let name = &part.name;
        match part.link {
            Link::Root => name.to_string(),
            Link::Attribute => format!(".{name}"),
            Link::Key => format!("['{name}']"),
            Link::Items => "[*]".into(),
            Link::Call if index == 0 => format!("{name}()"),
            Link::Call => format!(".{name}()"),
            Link::Local => format!(": {name}"),
            Link::Closure => format!(" closure: {name}"),
            Link::Frame | Link::Raised => format!(" → {name}()"),
            Link::Output => format!("Out[{name}]"),
            Link::Hook => format!("hook({name})"),
            Link::Default => format!("(): {name}"),
            Link::Cycle => format!(" (cycle: {name})"),
        }
    });
    parts.collect()
}

/// What `del` can be given to drop a path, where its variable is in scope: `run.history` for
/// `train(): run.history[*].loss`, and `model` for `model.parameters()`.
pub fn deletable(whole: &Path) -> String {
    let start = usize::from(whole.parts.get(1).is_some_and(|second| second.link == Link::Local));
    let Some((variable, rest)) = whole.parts[start..].split_first() else { return String::new() };
    let attributes = rest.iter().take_while(|part| part.link == Link::Attribute).cloned();
    variable.name.to_string() + &path(&Path { parts: attributes.collect() })
}

/// Such as `train.py:12 model.fc linear`.
pub fn place(place: &Place) -> String {
    let line = place.innermost().map_or("(no stack)".into(), Frame::label);
    let parts = [&line, &*place.module, place.op.trim_start_matches("aten::")];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ")
}

/// `` `train.py:12` `total += loss` ``
pub fn line(frame: &Frame) -> String {
    let source =
        if frame.source.is_empty() { String::new() } else { format!(" {}", code(&frame.source)) };
    code(&frame.label()) + &source
}

/// What failed, at the start of a sentence.
pub fn request(oom: &whyoom_model::digest::Oom) -> String {
    match oom.requested {
        0 => "A CUDA library's own request".into(),
        bytes => format!("A request for {}", size(bytes)),
    }
}

/// Its size, and its shape if that is known.
pub fn tensor(group: &Group) -> String {
    size(group.bytes)
        + &group
            .shape
            .dims
            .as_ref()
            .map_or(String::new(), |_| format!(" {}", code(&group.shape.to_string())))
}

pub fn usage(usage: Usage) -> Option<&'static str> {
    match usage {
        Usage::Unknown => None,
        Usage::Never => Some("While reads were watched, the older ones were never read again."),
        Usage::AtTheEnd => Some("The older ones are read in one step only."),
        Usage::InEvaluation => {
            Some("Each evaluation reads the earlier ones' results again, and training never does.")
        }
        Usage::Repeated => Some("Later steps read the older ones again."),
    }
}

pub fn forecast(digest: &Digest, forecast: Forecast, capacity: u64) -> String {
    let epoch =
        forecast.epoch.map_or(String::new(), |epoch| format!(", in epoch {}", number(epoch)));
    let (noun, at) = (step_noun(digest), number(forecast.step));
    format!("At this rate, {} is full at {noun} {at}{epoch}.", size(capacity))
}

/// What leaves the machine, and what does not.
pub fn redaction(redaction: Redaction) -> String {
    let own = "the names of your files, functions, modules, variables and attributes, and the keys that your source spells as in `log['val']`";
    let names = match redaction {
        Redaction { replace_names: true, .. } => "and made-up names in place of yours".into(),
        Redaction { drop_source: true, .. } => own.into(),
        _ => format!("{own}. Also lines of your source, with any numbers in them"),
    };
    format!(
        "Shared: sizes, shapes, timings, versions, the GPU's name, marks such as \"epoch 3\", {names}. \
         Not shared: the strings and comments in your source, other keys and marks, folders, \
         command-line arguments, your user and host names, and the values of tensors."
    )
}
