//! The flags of `whyoom whatif` that change the program.

use clap::{Args, ValueEnum};
use whyoom_projection::{Lever, Optimizer, Weights};
use whyoom_rules::Kind;

#[derive(Args)]
#[command(next_help_heading = "Other changes, which combine")]
pub struct Levers {
    /// Fix findings of these kinds, such as graph-retained
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = kind)]
    fix: Vec<Kind>,
    /// End each step's variables with it, as a function would
    #[arg(long)]
    scoped: bool,
    /// Run ReLU and its relatives in place
    #[arg(long)]
    in_place: bool,
    /// Multiply the dataset's size, where a leak grows with it
    #[arg(long, value_name = "FACTOR", value_parser = factor)]
    dataset_scale: Option<f64>,
    /// Multiply an image's side or a sequence's length
    #[arg(long, value_name = "FACTOR", value_parser = factor)]
    input_scale: Option<f64>,
    /// The longest sequence's length, in tokens
    #[arg(long, value_name = "N", conflicts_with = "input_scale", value_parser = clap::value_parser!(u64).range(1..1 << 32))]
    seq_len: Option<u64>,
    /// An image's longer side, in pixels
    #[arg(long, value_name = "N", conflicts_with_all = ["input_scale", "seq_len"], value_parser = clap::value_parser!(u64).range(1..1 << 32))]
    image_side: Option<u64>,
    /// Store the weights so
    #[arg(long, value_name = "TYPE")]
    weights: Option<WeightsName>,
    /// Freeze the model, and train adapters of this rank on its linear layers
    #[arg(long, value_name = "RANK", value_parser = clap::value_parser!(u64).range(1..1 << 16))]
    lora: Option<u64>,
    /// Compute the last layer and the loss on a part of the tokens at a time
    #[arg(long)]
    chunked_loss: bool,
    /// Attend with a kernel that makes no matrices
    #[arg(long)]
    fused_attention: bool,
    /// Shard the model over this many GPUs, each with the same batch
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(2..1 << 20))]
    gpus: Option<u64>,
    /// What --gpus shards: 1 the optimizer's state, 2 gradients too, 3 weights too, as FSDP does
    #[arg(long, value_name = "STAGE", default_value_t = 3, requires = "gpus", value_parser = clap::value_parser!(u8).range(1..=3))]
    zero: u8,
    /// Sum the gradients over several batches
    #[arg(long)]
    accumulate: bool,
    /// Checkpoint the modules of these names or classes, or with none, each of the model's blocks
    #[arg(long, value_name = "MODULE", value_delimiter = ',', num_args = 0..=1)]
    checkpoint: Option<Vec<String>>,
    /// Run the forward pass under autocast
    #[arg(long)]
    mixed_precision: bool,
    /// Use this optimizer instead
    #[arg(long)]
    optimizer: Option<OptimizerName>,
    /// As in PYTORCH_CUDA_ALLOC_CONF
    #[arg(long, value_name = "SETTINGS")]
    allocator: Option<String>,
}

impl Levers {
    pub fn pulled(self) -> Vec<Lever> {
        let optimizer = self.optimizer.map(|name| match name {
            OptimizerName::Sgd => Optimizer::Sgd,
            OptimizerName::Momentum => Optimizer::Momentum,
            OptimizerName::Adam => Optimizer::Adam,
            OptimizerName::Adam8bit => Optimizer::Adam8bit,
            OptimizerName::Adafactor => Optimizer::Adafactor,
        });
        let weights = self.weights.map(|name| match name {
            WeightsName::Bf16 => Weights::Bf16,
            WeightsName::Int8 => Weights::Int8,
            WeightsName::Nf4 => Weights::Nf4,
        });
        let others = [
            self.scoped.then_some(Lever::Scope),
            self.in_place.then_some(Lever::InPlace),
            self.dataset_scale.map(Lever::Dataset),
            self.input_scale.map(Lever::Input),
            self.checkpoint.map(Lever::Checkpoint),
            self.mixed_precision.then_some(Lever::MixedPrecision),
            optimizer.map(Lever::Optimizer),
            self.allocator.map(Lever::Allocator),
            self.seq_len.map(Lever::Tokens),
            self.image_side.map(Lever::Side),
            weights.map(Lever::Weights),
            self.lora.map(Lever::Lora),
            self.chunked_loss.then_some(Lever::ChunkedLoss),
            self.fused_attention.then_some(Lever::FusedAttention),
            self.gpus.map(|gpus| Lever::Shard { gpus, stage: self.zero }),
            self.accumulate.then_some(Lever::Accumulation),
        ];
        self.fix.into_iter().map(Lever::Fix).chain(others.into_iter().flatten()).collect()
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum OptimizerName {
    Sgd,
    Momentum,
    #[value(alias = "adamw")]
    Adam,
    #[value(alias = "adamw8bit")]
    Adam8bit,
    Adafactor,
}

#[derive(Clone, Copy, ValueEnum)]
enum WeightsName {
    #[value(alias = "fp16")]
    Bf16,
    Int8,
    #[value(alias = "int4")]
    Nf4,
}

fn kind(name: &str) -> Result<Kind, String> {
    let kind = name.parse::<Kind>().ok().filter(|&kind| Lever::fixing(kind).is_some());
    kind.ok_or(
        "write graph-retained, tensors-accumulated, reference-cycle, grad-in-eval or carry-over"
            .into(),
    )
}

fn factor(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|factor| (0.001..=1000.0).contains(factor))
        .ok_or("write a factor from 0.001 to 1000, such as 0.5".into())
}
