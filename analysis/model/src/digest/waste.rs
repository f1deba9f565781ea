//! Memory at the worst moment that is read, or may be, and need not exist.

use whyoom_trace::{Name, Path, Shape, open_enum, records};

use super::places::{Frame, Group, Holder};

open_enum! {
    pub enum AttentionSource {
        /// Products and a softmax, written out.
        Written,
        /// `nn.MultiheadAttention`, asked for its weights.
        Weights,
        /// `scaled_dot_product_attention`, with arguments that no fused kernel takes.
        Fallback,
    }

    pub enum KeptAs {
        Tensors,
        Graphs,
        Model,
        Gradients,
        OptimizerState,
        Output,
        Traceback,
        Garbage,
    }
}

records! {
    /// Each group's bytes include a failed request for one more of its kind.
    pub struct Waste {
        pub attention: Option<Attention>,
        pub broadcast: Option<Broadcast>,
        pub partly_read: Option<PartlyRead>,
        pub dataset: Option<PartlyRead>,
        pub unoptimized: Option<Unoptimized>,
        pub checkpointing: Option<Checkpointing>,
        /// What only tracebacks keep, by holder.
        pub abandoned: Vec<Group>,
    }

    pub struct Attention {
        pub matrices: Group,
        pub source: AttentionSource,
    }

    pub struct Broadcast {
        pub results: Group,
        /// Of each operand.
        pub elements: u64,
        /// Of the operands' blocks.
        pub operands: Vec<Shape>,
    }

    pub struct PartlyRead {
        pub group: Group,
        /// Of its elements: in all, or for a dataset, in one step.
        pub share: f64,
    }

    pub struct Unoptimized {
        pub holder: Holder,
        pub gradient_bytes: u64,
        pub saved_bytes: u64,
    }

    /// Layers that were told to checkpoint, and did not.
    pub struct Checkpointing {
        pub path: Path,
        pub lines: Vec<Frame>,
        pub is_training: bool,
        pub layers: u64,
        pub saved: Group,
        /// Of one layer.
        pub input_bytes: u64,
    }

    /// What the first optimizer step would have needed, had the run got that far.
    pub struct ToCome {
        pub gradients: u64,
        /// `None` for an optimizer that was not found, or whose state is not known.
        pub optimizer_state: Option<u64>,
        pub optimizer: Name,
    }

    /// A key-value cache.
    pub struct Cache {
        /// Once every layer has its part.
        pub bytes: u64,
        /// Of that, what a prefill that ran out had not made yet.
        pub to_come: u64,
        /// It is copied to be extended.
        pub largest_block: u64,
        pub sequences: u64,
        pub tokens: u64,
        /// Decoding has extended it.
        pub is_extended: bool,
        /// No call of the model has finished, so there may be more layers.
        pub is_partial: bool,
    }

    /// What one variable keeps, in a trace of one moment.
    pub struct Kept {
        pub variable: Path,
        pub what: KeptAs,
        pub group: Group,
        pub tensors: u64,
        /// Other variables that keep some of the same.
        pub others: Vec<Path>,
    }
}

impl Cache {
    /// For all the sequences together.
    pub fn bytes_per_token(&self) -> u64 {
        self.bytes / self.tokens.max(1)
    }
}
