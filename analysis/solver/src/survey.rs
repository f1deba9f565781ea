//! What Python measures in a rehearsal beside the trace. `whyoom/_survey/` writes it as JSON.

use serde::Deserialize;

use crate::flags::ProgramOption;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Survey {
    pub options: Vec<ProgramOption>,
    /// Of the whole rehearsal.
    pub work: Work,
    /// The first few steps of the optimizer, and the number of all.
    pub updates: Vec<Update>,
    pub update_count: u64,
    /// The distinct nodes of the first graph that backward ran.
    pub graph: Vec<Node>,
    /// Each module that the program called from outside any other.
    pub models: Vec<Model>,
    /// The bytes of the largest weight.
    pub largest_layer: u64,
    /// Every size along any dimension of a model's input.
    pub input_sizes: Vec<u64>,
    /// The bytes of the largest input of a cross entropy, and of the largest matrix of attention.
    pub logits: u64,
    pub scores: u64,
    pub has_calls_without_gradients: bool,
    /// It drew random numbers on the GPU after a model's first call.
    pub draws: bool,
    /// The dtypes of its matrix products and convolutions.
    pub product_types: Vec<String>,
    /// cuDNN takes any workspace on a card with no limit, and on a full one does without.
    pub convolves: bool,
    pub normalizes_batch: bool,
    /// The batch sizes of the Trainer or of Lightning, or 0.
    pub trainer_batch: u64,
    pub evaluation_batch: u64,
    /// The most images that an autoencoder of diffusers got at once.
    pub autoencoder_rows: u64,
    /// The longest prompt of `generate`, and the number of all prompts.
    pub prompt_tokens: u64,
    pub prompts: u64,
    pub pipeline_calls: u64,
    /// The type and the place of the exception that ended it, if one did.
    pub error: String,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Work {
    /// Calls of a model, and the rows and elements of their first inputs. In an [`Update`], only
    /// the last call before each backward pass counts.
    pub calls: u64,
    pub rows: u64,
    pub elements: u64,
    /// In matrix products, convolutions and attention.
    pub multiplications: f64,
    /// The bytes copied between the host and a GPU, either way.
    pub moved: u64,
}

/// All that led to one step of the optimizer.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Update {
    pub work: Work,
    pub backwards: u64,
    /// The nodes of the largest graph that one backward call ran.
    pub nodes: u64,
    /// The elements that were changed in place outside any model, as by the optimizer or by clipping.
    pub written: u64,
    /// The gradients were cleared between two of its backward calls.
    pub drops_gradients: bool,
    /// The elements of the weights that got a gradient.
    pub trained: u64,
    /// The learning rates, and how many steps their schedules have taken.
    pub rates: Vec<f64>,
    pub weights: Vec<LossWeight>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Model {
    pub elements: u64,
    pub bytes: u64,
}

/// A node's name, and the shape of a tensor that it made.
pub type NodeResult = (String, Vec<u64>);

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Node {
    pub result: NodeResult,
    pub inputs: Vec<NodeResult>,
    /// Along which it relates entries, as a sort or a softmax does.
    pub axis: Option<usize>,
    /// It is one of the last sums and means that make the loss.
    pub sums_loss: bool,
}

/// How much one term of a loss counts in the gradient.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum LossWeight {
    /// Of each element of a sum or a mean.
    OfElement(f64),
    /// Of the result of a custom or compiled function, which may be either.
    OfUnknownReduction(f64),
    /// It depends on the model's results, as under the square root of a mean.
    FromValues,
}
