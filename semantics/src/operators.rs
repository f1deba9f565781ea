//! What the names of operators, backward nodes and profiler scopes mean.

/// What an operator does with the values of its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Reads,
    /// It looks at shapes alone. If it has to copy, an operator inside it reads.
    Blind,
    /// Like [`Access::Blind`], and it expands them for the next operator.
    Expands,
    /// It reads no more of its first argument than it returns.
    Gathers,
    /// Called by the program itself, it hands the memory to code whose reads cannot be seen.
    Exports,
    /// It puts them, and its results, inside a tensor that has no storage of its own to show.
    Wraps,
    /// No operator but a stretch of code, such as a custom Function, that may read them at once.
    Encloses,
}

impl Access {
    /// `name` is that of a RecordFunction, such as `aten::add`.
    pub fn of(name: &[u8]) -> Self {
        let Some(bare) = name.strip_prefix(b"aten::") else {
            let is_operator = name.contains(&b':') && !name.starts_with(b"autograd::");
            return match name {
                b"detach" | b"detach_" => Access::Blind,
                _ if is_operator => Access::Reads,
                _ => Access::Encloses,
            };
        };
        match bare {
            b"view"
            | b"view_as"
            | b"_unsafe_view"
            | b"reshape"
            | b"reshape_as"
            | b"_reshape_alias"
            | b"as_strided"
            | b"as_strided_"
            | b"alias"
            | b"detach"
            | b"detach_"
            | b"t"
            | b"numpy_T"
            | b"mT"
            | b"transpose"
            | b"permute"
            | b"movedim"
            | b"select"
            | b"slice"
            | b"narrow"
            | b"split"
            | b"split_with_sizes"
            | b"chunk"
            | b"unbind"
            | b"unfold"
            | b"expand"
            | b"expand_as"
            | b"squeeze"
            | b"squeeze_"
            | b"unsqueeze"
            | b"unsqueeze_"
            | b"flatten"
            | b"unflatten"
            | b"contiguous"
            | b"to"
            | b"type_as"
            | b"result_type"
            | b"empty_like"
            | b"zeros_like"
            | b"ones_like"
            | b"full_like"
            | b"rand_like"
            | b"randn_like"
            | b"new_empty"
            | b"new_empty_strided"
            | b"new_zeros"
            | b"new_ones"
            | b"new_full"
            | b"is_same_size"
            | b"is_pinned"
            | b"record_stream"
            | b"_has_compatible_shallow_copy_type"
            | b"lift_fresh"
            | b"resolve_neg" => Access::Blind,
            b"broadcast_tensors" => Access::Expands,
            b"index" | b"index_select" | b"embedding" | b"take" => Access::Gathers,
            // `numpy()` and `tolist()` call it.
            b"resolve_conj" => Access::Exports,
            b"coalesce" | b"to_sparse" | b"to_sparse_csr" | b"to_sparse_csc" | b"to_sparse_bsr"
            | b"to_sparse_bsc" => Access::Wraps,
            _ if bare.starts_with(b"sparse_") || bare.starts_with(b"_sparse_c") => Access::Wraps,
            _ => Access::Reads,
        }
    }
}

/// The precision that autocast runs an operator in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Precision {
    #[default]
    OfInput,
    Half,
    Full,
}

/// The usual operators among those that CUDA's autocast runs in 16 bits, and in 32. Convolutions,
/// recurrent layers and upsampling are recognised apart. The source is ATen's `autocast_mode.h`.
#[rustfmt::skip]
const AUTOCAST_HALF: [&str; 16] = [
    "linear", "addmm", "addmv", "addr", "addbmm", "matmul", "einsum", "mm", "mv", "bmm", "baddbmm",
    "prelu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "scaled_dot_product_attention",
];
#[rustfmt::skip]
const AUTOCAST_FULL: [&str; 35] = [
    "exp", "expm1", "log", "log10", "log2", "log1p", "reciprocal", "rsqrt", "pow", "softplus",
    "layer_norm", "rms_norm", "group_norm", "cosine_similarity", "nll_loss", "nll_loss_nd", "kl_div",
    "l1_loss", "smooth_l1_loss", "huber_loss", "mse_loss", "triplet_margin_loss", "pdist", "cdist",
    "binary_cross_entropy_with_logits", "cross_entropy_loss", "logsumexp", "softmax", "log_softmax",
    "prod", "cumprod", "cumsum", "sum", "norm", "linalg_vector_norm",
];

/// The RecordFunctions of a cross entropy, and of the first operator inside it.
pub const CROSS_ENTROPY: &[u8] = b"aten::cross_entropy_loss";
pub const LOG_SOFTMAX: &[u8] = b"aten::log_softmax";

/// Whether a RecordFunction converts a tensor's type, or would if it had another.
pub fn is_cast(name: &[u8]) -> bool {
    matches!(name, b"aten::to" | b"aten::type_as")
}

/// What is known of an operator or a backward node by its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Operator {
    /// Like `randn`, it makes a tensor from no other, and so no autograd node.
    pub is_factory: bool,
    pub concatenates: bool,
    /// It allocates its result with the first two dimensions as one.
    pub stacks: bool,
    pub casts: bool,
    pub convolves: bool,
    /// It combines two tensors element by element, and broadcasts them.
    pub is_elementwise: bool,
    /// It compares a prediction with a target, element by element.
    pub is_loss: bool,
    /// Two tensors that are both data, unlike a layer's product with its weight.
    pub multiplies_matrices: bool,
    pub is_softmax: bool,
    /// The first half of a cross entropy, which computes in its input's type even under autocast.
    pub starts_loss: bool,
    /// It multiplies or divides, element by element.
    pub scales: bool,
    /// It sums or averages over some of its input's axes.
    pub reduces: bool,
    /// It only adds, negates or copies its inputs, so that a mean passes through it.
    pub is_additive: bool,
    /// It pools to a size that the model has fixed, whatever the input's size is.
    pub pools_to_fixed_size: bool,
    /// Each of its results depends on the other entries along an axis, as in a sort or a running sum.
    pub relates_entries: bool,
    /// It cuts a length into frames or patches, whose number grows with that length.
    pub cuts_into_frames: bool,
    /// An argument may give the size of its result, as in `interpolate(x, size=224)`.
    pub takes_size: bool,
    pub embeds: bool,
    pub is_linear: bool,
    pub normalizes_batch: bool,
    /// It makes attention matrices only when no fused kernel takes its arguments.
    pub is_fused_attention: bool,
    /// It has an in-place form whose backward needs only the result.
    pub can_run_in_place: bool,
    /// Its backward needs its result, so that nothing can take the result's place.
    pub saves_result: bool,
    /// It only compares, picks or converts, so a wider type of input gives it nothing.
    pub is_exact: bool,
    /// It picks some rows of its first argument.
    pub gathers: bool,
    pub writes_in_place: bool,
    pub autocast: Precision,
    /// Where its results have the batch, if they have three dimensions or more.
    pub batch_axis: Option<u8>,
    /// Which argument is the data, if it is the kind of layer that a model starts with.
    pub data_argument: Option<u8>,
}

impl Operator {
    pub fn named(name: &str) -> Self {
        let name = name.trim_start_matches("aten::").to_lowercase();
        let is = |names: &[&str]| names.contains(&name.as_str());
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        let starts = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        let is_recurrent = is(&["lstm", "gru", "rnn_tanh", "rnn_relu"]);
        let convolves = has(&["conv"]) && !has(&["convert"]);
        Operator {
            is_factory: starts(&["rand", "empty", "zeros", "ones", "full", "arange"]),
            concatenates: is(&["cat", "concat", "concatenate", "vstack", "hstack"]),
            stacks: is(&["stack"]),
            casts: is(&["to", "_to_copy", "type_as"]),
            convolves,
            is_elementwise: is(&["add", "sub", "mul", "div", "eq", "ne", "minimum", "maximum"]),
            is_loss: is(&["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"]),
            multiplies_matrices: is(&["matmul", "mm", "bmm", "baddbmm", "einsum"]),
            is_softmax: is(&["softmax"]),
            starts_loss: is(&["_log_softmax"]),
            scales: is(&["mul", "mul_", "div", "div_"]),
            reduces: is(&["sum", "mean"]),
            is_additive: is(&[
                "sum", "mean", "add", "sub", "rsub", "neg", "stack", "cat", "to", "clone", "add_",
            ]),
            pools_to_fixed_size: starts(&["adaptive_avg_pool", "adaptive_max_pool"]),
            relates_entries: has(&["sort", "topk", "kthvalue", "cum", "softmax"]),
            cuts_into_frames: is(&["stft", "im2col"]),
            takes_size: has(&["upsample_", "fft_"]),
            embeds: is(&["embedding"]),
            is_linear: is(&["linear", "addmm"]),
            normalizes_batch: is(&["batch_norm"]),
            is_fused_attention: is(&["scaled_dot_product_attention"]),
            can_run_in_place: is(&["relu", "leaky_relu", "elu", "selu", "celu"]),
            saves_result: has(&["relu", "softmax"]),
            is_exact: is(&[
                "argmax",
                "argmin",
                "max",
                "min",
                "amax",
                "amin",
                "topk",
                "sort",
                "argsort",
                "eq",
                "ne",
                "gt",
                "ge",
                "lt",
                "le",
                "any",
                "all",
                "nonzero",
                "count_nonzero",
                "to",
            ]),
            gathers: is(&["index", "index_select", "embedding", "take", "gather"]),
            writes_in_place: name.ends_with('_'),
            autocast: match () {
                () if convolves || is_recurrent || is(&AUTOCAST_HALF) => Precision::Half,
                () if is(&AUTOCAST_FULL) || starts(&["upsample_"]) => Precision::Full,
                () => Precision::OfInput,
            },
            batch_axis: match () {
                () if is_recurrent => Some(1),
                () if convolves || is(&["scaled_dot_product_attention"]) => Some(0),
                () => None,
            },
            data_argument: match () {
                () if is(&["embedding"]) => Some(1),
                () if convolves || is_recurrent || is(&["linear"]) => Some(0),
                () => None,
            },
        }
    }
}

/// A stretch of a program that PyTorch itself labels, for profilers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope<'a> {
    /// With the optimizer's class.
    OptimizerStep(&'a str),
    Fetch,
    ProfilerStep,
    /// With the node's name.
    BackwardNode(&'a str),
    /// With the module's class and number.
    Module(&'a str),
    Operator,
}

impl<'a> Scope<'a> {
    pub fn named(name: &'a str) -> Option<Self> {
        if let Some(rest) = name.strip_prefix("Optimizer.step#") {
            return Some(Scope::OptimizerStep(rest.trim_end_matches(".step")));
        }
        if let Some(module) = name.strip_prefix("nn.Module: ") {
            return Some(Scope::Module(module));
        }
        // Before 2022, a profile has the node's own name and no scope of the engine's around it.
        let is_node = name.trim_end_matches(char::is_numeric).ends_with("Backward");
        match name {
            _ if name.starts_with("enumerate(DataLoader)#") => Some(Scope::Fetch),
            _ if name.starts_with("ProfilerStep#") => Some(Scope::ProfilerStep),
            _ if name.starts_with("aten::") => Some(Scope::Operator),
            _ if is_node
                || name.starts_with("autograd::engine")
                || is_leaf_node(name.as_bytes()) =>
            {
                name.rsplit(": ").next().map(Scope::BackwardNode)
            }
            _ => None,
        }
    }
}

/// Whether a backward node stores a leaf's gradient. No operator makes such a node.
pub fn is_leaf_node(name: &[u8]) -> bool {
    name.ends_with(b"AccumulateGrad")
}

/// PyTorch's own nodes end in a digit. The others are named after the user's classes.
pub fn is_builtin_node(name: &str) -> bool {
    name.ends_with(|c: char| c.is_ascii_digit())
        || name.starts_with("torch::")
        || name.starts_with("aten::")
}
