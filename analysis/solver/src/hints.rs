//! What an option's name or help suggests that it is for. `comparison.rs` judges what it then does.

use regex_lite::Regex;

use crate::flags::ProgramOption;

pub const BATCH: Hint = Hint {
    name: r"batch|(^|_)(bs|bsz|mbs)($|_)",
    help: Some(r"batch[ -]size"),
    unless: r"accum|total|global|effective|batches|norm",
};
pub const ACCUMULATION: Hint = Hint {
    name: r"accum|(^|_)(gas|acc_steps|grad_acc|update_freq|iter_size)($|_)",
    help: Some("accumulat"),
    unless: r"eval|batch_size",
};
pub const EVALUATION: &str = r"(^|_)(eval|val|valid|validation|test)";
pub const INPUT_SIZE: Hint = Hint {
    name: r"resolution|imgsz|(img|image|input|crop|block|tile)_?size|^size$|height|width|seq_?len|max_length|ctx|context|frames",
    help: None,
    unless: "batch|hidden|model",
};
pub const TILE: Hint = Hint { name: "^tile(_size)?$", help: None, unless: "^$" };
/// With such an option, smaller batches may mean fewer samples in all.
pub const BATCH_COUNT: Hint =
    Hint { name: "batches|limit|(max|num|n)_(steps|iter)", help: None, unless: "inference|sampl" };
/// For a switch: the remedy that it may stand for, and how its name or help would say so.
pub const SWITCHES: [(&str, &str, Option<&str>); 10] = [
    ("fused-attention", "flash|sdpa|xformers|efficient_att", None),
    ("slicing", "slicing", None),
    ("offload", "offload|low_?vram|med_?vram|save_memory|low_?mem$", None),
    (
        "checkpoint",
        "(grad|act).*(checkpoint|ckpt)|checkpointing|recompute",
        Some("(gradient|activation) checkpointing"),
    ),
    ("save-on-host", "activation.*offload|offload.*activation", None),
    ("tiling", "tiling|tiled", None),
    ("mixed-precision", "(^|_)(amp|half|fp16|bf16|mixed_precision)$", None),
    ("optimizer", "8bit_adam|adam_?8bit", None),
    ("lora", "use_(peft|lora)", None),
    ("weights", "(load_in|use)_[48]bit$", None),
];

/// What suggests that an option has some purpose. The patterns are matched against its
/// [`ProgramOption::name`], and against its help.
pub struct Hint {
    pub name: &'static str,
    pub help: Option<&'static str>,
    /// A name that matches this is for something else.
    pub unless: &'static str,
}

impl Hint {
    /// The options that it suggests, those with a telling name first.
    pub fn find<'a>(&self, options: &'a [ProgramOption]) -> Vec<&'a ProgramOption> {
        let [name, unless] =
            [self.name, self.unless].map(|it| Regex::new(it).expect("a fixed pattern"));
        let help = self.help.map(|it| Regex::new(it).expect("a fixed pattern"));
        let allowed = options.iter().filter(|it| !unless.is_match(&it.name()));
        let (mut named, others): (Vec<_>, Vec<_>) =
            allowed.partition(|it| name.is_match(&it.name()));
        let is_described = |it: &&ProgramOption| {
            help.as_ref().is_some_and(|help| help.is_match(&it.help.to_lowercase()))
        };
        named.extend(others.into_iter().filter(is_described));
        named
    }
}
