//! What a Python frame shows the program to be doing.

use enumset::EnumSetType;
use strum::FromRepr;

/// What one frame of a stack is doing. Traces store these numbers, so they never change.
#[derive(Debug, Default, EnumSetType, FromRepr)]
#[repr(u8)]
pub enum Activity {
    #[default]
    Other = 0,
    CallsModel = 1,
    /// `backward()`, which fills `.grad`.
    Backward = 2,
    /// `torch.autograd.grad()`, which returns gradients.
    Grad = 3,
    /// The wrapper that torch puts around every optimizer's `step`.
    Optimizes = 4,
    /// Any function called `step`. It means something only inside [`Activity::Optimizes`].
    Step = 5,
    Fetches = 6,
    /// Starts a pass over a DataLoader.
    StartsLoader = 7,
    /// A DataLoader's sampler, which allocates indexes and no batch.
    Samples = 8,
    BuildsModel = 9,
    /// Moves a model to a device or another dtype, or loads its pretrained weights.
    MovesModel = 10,
    /// Any other `__init__`.
    Constructs = 11,
    LoadsCheckpoint = 12,
    EmptiesCache = 13,
    ShardsParameters = 14,
    /// Gathers parameters or reduces gradients between ranks.
    Communicates = 15,
    CachesKeysAndValues = 16,
    /// Runs kernels that bypass the dispatcher, so that their reads cannot be seen.
    RunsHiddenKernels = 17,
    /// Activation checkpointing.
    Checkpoints = 18,
    /// Hugging Face's Trainer concatenates each evaluation batch's results to the earlier ones.
    CollectsPredictions = 19,
    /// `nn.MultiheadAttention`, which allocates the attention matrices if `need_weights` is true.
    AttendsWithWeights = 20,
    /// `--with offload`, `--with stream` or accelerate brings a weight to the GPU.
    FetchesWeights = 21,
    /// An autoencoder of diffusers turns images into latents, or back.
    Autoencodes = 22,
    /// A metric of torchmetrics computes its value, from all that it has kept.
    ComputesMetric = 23,
}

use Activity::*;

/// Matches any function.
const ANY: &str = "";

/// Part of a library file's path, a function, and what it means. The first match counts.
const LIBRARY_FRAMES: &[(&str, &str, Activity)] = &[
    ("torch/nn/modules/module.py", "_wrapped_call_impl", CallsModel),
    ("torch/nn/modules/module.py", "_call_impl", CallsModel),
    ("torch/nn/modules/module.py", "_apply", MovesModel),
    ("torch/nn/modules/", "__init__", BuildsModel),
    // A request's handler does all its work while it is constructed.
    ("socketserver.py", "__init__", Other),
    ("torch/autograd/__init__.py", "backward", Backward),
    ("torch/_tensor.py", "backward", Backward),
    ("torch/autograd/__init__.py", "grad", Grad),
    ("torch/optim/optimizer.py", "wrapper", Optimizes),
    ("torch/utils/data/dataloader.py", "__next__", Fetches),
    ("torch/utils/data/dataloader.py", "__iter__", StartsLoader),
    ("torch/utils/data/sampler.py", ANY, Samples),
    ("torch/serialization.py", "_load", LoadsCheckpoint),
    ("torch/serialization.py", "_legacy_load", LoadsCheckpoint),
    ("safetensors/", "load_file", LoadsCheckpoint),
    ("torch/cuda/memory.py", "empty_cache", EmptiesCache),
    ("torch/accelerator/memory.py", "empty_cache", EmptiesCache),
    ("/_fsdp_param.py", "_init_sharded_param", ShardsParameters),
    ("/_fsdp_param.py", "alloc_storage", Communicates),
    ("/_fsdp_param.py", "init_all_gather_outputs", Communicates),
    ("/_fsdp_collectives.py", ANY, Communicates),
    ("fsdp/_flat_param.py", "shard", ShardsParameters),
    ("fsdp/_flat_param.py", "init_flat_param_attributes", Communicates),
    ("fsdp/_flat_param.py", "unshard", Communicates),
    ("fsdp/_runtime_utils.py", "_reduce_grad", Communicates),
    ("torch/nn/parallel/distributed.py", "_ddp_init_helper", Communicates),
    ("torch/nn/parallel/distributed.py", "_pre_forward", Communicates),
    ("torch/nn/parallel/distributed.py", "_distributed_broadcast_coalesced", Communicates),
    ("torch/distributed/utils.py", "_sync_params_and_buffers", Communicates),
    ("diffusers/models/autoencoders/", "decode", Autoencodes),
    ("diffusers/models/autoencoders/", "encode", Autoencodes),
    ("torchmetrics/", "compute", ComputesMetric),
    ("transformers/cache_utils.py", ANY, CachesKeysAndValues),
    ("transformers/trainer_pt_utils.py", "nested_concat", CollectsPredictions),
    ("torch/nn/functional.py", "multi_head_attention_forward", AttendsWithWeights),
    ("torch/utils/checkpoint.py", ANY, Checkpoints),
    ("whyoom/_remedies/checkpoint.py", "run", Checkpoints),
    ("whyoom/_remedies/checkpoint.py", "repeat", Checkpoints),
    ("whyoom/_remedies/paging.py", "upload", FetchesWeights),
    ("accelerate/utils/modeling.py", "set_module_tensor_to_device", FetchesWeights),
    ("deepspeed/runtime/activation_checkpointing/", ANY, Checkpoints),
    ("transformers/modeling_utils.py", "from_pretrained", MovesModel),
    ("transformers/core_model_loading.py", ANY, MovesModel),
    ("torch/_inductor/output_code.py", "__call__", RunsHiddenKernels),
    ("torch/_inductor/cudagraph_trees.py", ANY, RunsHiddenKernels),
    ("torchinductor_", ANY, RunsHiddenKernels),
    ("triton/runtime/", ANY, RunsHiddenKernels),
    ("torch/cuda/graphs.py", ANY, RunsHiddenKernels),
];

/// Function names that mean the same in anyone's code.
const CONVENTIONS: [(&str, Activity); 3] =
    [("forward", CallsModel), ("step", Step), ("__init__", Constructs)];

impl Activity {
    pub fn of_frame(file: &str, function: &str) -> Self {
        let path = file.replace('\\', "/");
        let mut named = LIBRARY_FRAMES.iter().filter(|(_, name, _)| [ANY, function].contains(name));
        let in_library = named.find(|(place, ..)| path.contains(place));
        let conventional = || CONVENTIONS.iter().find(|(name, _)| *name == function);
        in_library.map(|row| row.2).or_else(|| conventional().map(|row| row.1)).unwrap_or(Other)
    }

    /// Whether loops inside such a call belong to the call, as a model's loop over its layers does.
    /// They are never the program's loop over steps.
    pub fn hides_loops(self) -> bool {
        !matches!(self, Other | Step | CachesKeysAndValues | RunsHiddenKernels | Checkpoints)
    }

    /// The activity that a trace has stored. A number from a later release reads as
    /// [`Activity::Other`].
    pub fn from_number(number: u8) -> Self {
        Self::from_repr(number).unwrap_or(Other)
    }
}

/// Whether a source file belongs to Python or an installed package, not to the user.
pub fn is_library(file: &str) -> bool {
    const PLACES: [&str; 10] = [
        "site-packages/",
        "dist-packages/",
        "lib/python3",
        "/Lib/",
        "/torch/nn/",
        "/torch/autograd/",
        "/torch/optim/",
        "/torch/utils/",
        "/torch/_",
        "torchinductor_",
    ];
    let rooted = format!("/{}", file.replace('\\', "/"));
    let generated = file.starts_with('<') && !file.starts_with("<ipython") && file != "<stdin>";
    generated || PLACES.iter().any(|place| rooted.contains(place))
}

/// A library file's path from its package on, such as `torch/nn/x.py`. `path` has forward slashes.
pub fn in_package(path: &str) -> Option<&str> {
    let installed =
        ["site-packages/", "dist-packages/"].iter().find_map(|root| path.rsplit_once(root));
    installed
        .map(|(_, inside)| inside)
        .or_else(|| Some(&path[path.rfind("/torch/").filter(|_| is_library(path))? + 1..]))
}

/// Whether a file is the stub that pip writes for a package's command, such as `bin/yolo`.
pub fn is_launcher(file: &str) -> bool {
    let name = file.rsplit(['/', '\\']).next().unwrap_or(file);
    !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "-_".contains(c))
}

/// Whether a snapshot's frame is Python's. Snapshots list C++ frames too.
pub fn is_python_file(file: &str, line: u32) -> bool {
    file.ends_with(".py") || (file.starts_with('<') && line > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_project_whose_name_ends_in_torch_is_no_library() {
        let files =
            ["/src/yolo-pytorch/utils/fit.py", "torch/utils/data.py", "/src/pytorch/torch/nn/a.py"];
        assert_eq!(files.map(is_library), [false, true, true]);
    }

    #[test]
    fn a_librarys_name_means_nothing_in_the_users_file() {
        assert_eq!(Activity::of_frame(r"C:\env\torch\serialization.py", "_load"), LoadsCheckpoint);
        assert_eq!(Activity::of_frame("train.py", "_load"), Other);
    }

    #[test]
    fn every_activity_comes_back_from_its_number() {
        assert!((0..=23).all(|number| Activity::from_number(number) as u8 == number));
        assert_eq!(Activity::from_number(200), Other);
    }
}
