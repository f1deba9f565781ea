//! The words for a pasted error.

use whyoom_rules::message::Cause;
use whyoom_semantics::Activity;
use whyoom_trace::import::message::{Message, Source};

use crate::words::{count, percent, size};

/// A headline and a summary.
pub fn describe(cause: Cause, message: &Message) -> (&'static str, String) {
    let asked = format!("PyTorch asked for {}", size(message.requested.unwrap_or(0)));
    let [capacity, allocated, cached, outside] =
        [message.capacity, message.allocated, message.cached(), message.outside()]
            .map(Option::unwrap_or_default);
    let (whole, held) = (size(capacity), size(allocated));
    match (cause, message.source) {
        (Cause::Library, source) => {
            ("A library found no room beside PyTorch", library(source, message))
        }
        (Cause::KvCache, _) => (
            "vLLM has no room for its key-value cache",
            "The weights and vLLM's own trial run leave too little of its share of the GPU for \
             the cache. Lower `max_model_len` or `max_num_seqs`, raise `gpu_memory_utilization`, \
             or use quantised weights or more GPUs."
                .into(),
        ),
        (Cause::OutsidePytorch, Source::VllmStart) => (
            "Something else holds much of the GPU",
            "Less was free than the share that vLLM wants at its start. Look for other processes \
             with `nvidia-smi`, or lower `gpu_memory_utilization`."
                .into(),
        ),
        (Cause::SharedMemory, _) => (
            "Shared memory is full",
            "A DataLoader's workers pass their batches through `/dev/shm`, and it is too small. \
             Make it larger, as with Docker's `--shm-size`, or lower `num_workers`, \
             `prefetch_factor` or the batch size. This is not the GPU's memory."
                .into(),
        ),
        (Cause::HostMemory, Source::KilledWorker) => (
            "A DataLoader's worker was killed",
            "The system kills a process so when the host's memory runs out. Lower `num_workers`, \
             and look for a dataset that keeps what it has loaded. This is not the GPU's \
             memory."
                .into(),
        ),
        (Cause::HostMemory, _) => {
            let what = message.requested.map_or("The system refused memory".into(), |_| {
                format!("{asked} of the host's memory, and the system refused")
            });
            (
                "The host's memory ran out",
                format!(
                    "{what}. This is not the GPU's memory. If the request is larger than you \
                     expect, check the tensor's shape."
                ),
            )
        }
        (Cause::RequestTooLarge, _) if message.requested > message.capacity => (
            "One request is larger than the device",
            format!(
                "{asked}, and the whole device has {whole}. Freeing memory cannot help: check \
                 the shape on the failing line for a broadcast or a size that you did not mean."
            ),
        ),
        (Cause::RequestTooLarge, _) => (
            "One request is larger than all the rest",
            format!(
                "{asked}, which is more than the {held} in all other tensors together. Check the \
                 shape on the failing line, or compute it in pieces."
            ),
        ),
        (Cause::Limit, _) => (
            "The program reached its own limit",
            format!(
                "{asked}, but `set_per_process_memory_fraction` allows only {} of the {whole}.",
                size(message.allowed.unwrap_or(0))
            ),
        ),
        (Cause::OutsidePytorch, source) => {
            let advice = match message.other_processes {
                _ if source == Source::Mps => {
                    "On a Mac that is Metal's own, such as its compiled graphs for each new \
                     shape. Keep shapes fixed, and call `torch.mps.empty_cache()`."
                        .into()
                }
                Some(bytes) if bytes >= outside / 2 => {
                    format!("Other processes hold {}: `nvidia-smi` lists them.", size(bytes))
                }
                _ if message
                    .this_process
                    .is_some_and(|all| all.saturating_sub(allocated + cached) >= outside / 2) =>
                {
                    "It is in this process: the CUDA context, or TensorFlow, JAX or many NCCL \
                     groups."
                        .into()
                }
                _ => "Look for other processes with `nvidia-smi`, and for TensorFlow or JAX in \
                    this one."
                    .to_owned(),
            };
            (
                "Something else holds much of the GPU",
                format!(
                    "{asked}, but {} of the device ({}) is not PyTorch's. {advice}",
                    size(outside),
                    percent(outside, capacity)
                ),
            )
        }
        (Cause::PrivatePools, _) => (
            "Private pools hold much of the GPU",
            format!(
                "{asked}, and {} is in private pools, which lend nothing to other tensors. CUDA \
                 graphs have those, as in `torch.compile(mode=\"reduce-overhead\")` and vLLM. \
                 Capture fewer shapes, or share one pool.",
                size(message.in_private_pools.unwrap_or(0))
            ),
        ),
        (Cause::Fragmentation, _) => (
            "The cache is fragmented",
            format!(
                "{asked} with {} unused in its cache and {} free, but in no single block that \
                 large. Try `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`.",
                size(cached),
                size(message.free.unwrap_or(0))
            ),
        ),
        (Cause::Full, _) => {
            let cache = match message.cached() {
                None => String::new(),
                Some(_) if Some(cached + message.free.unwrap_or(0)) < message.requested => format!(
                    " Even with the {} in its cache there would be no room, so allocator \
                     settings and `empty_cache()` will not help.",
                    size(cached)
                ),
                Some(_) => format!(
                    " The {} in its cache is in smaller pieces, and is only {} of the device, so \
                     allocator settings would gain little.",
                    size(cached),
                    percent(cached, capacity)
                ),
            };
            (
                "The device is simply full",
                format!("{asked} with {held} of the {whole} already in tensors.{cache}"),
            )
        }
        (Cause::Unknown, _) if message.requested.is_none() && message.capacity.is_some() => (
            "The message is cut short",
            "It lacks the size that was asked for. Paste its whole line.".into(),
        ),
        (Cause::Unknown, _) if message.requested.is_none() => (
            "The message does not say where the memory was",
            "This wording has no numbers. It comes from outside PyTorch's allocator or from a \
             very old version, and often means that another process has filled the GPU. Check \
             `nvidia-smi`."
                .into(),
        ),
        (Cause::Unknown, _) if message.capacity.is_none() => (
            "The message gives only the request",
            format!(
                "{asked} of the device. If that is more than you expect, check the tensor's \
                 shape."
            ),
        ),
        (Cause::Unknown, _) => (
            "The numbers do not explain the failure",
            format!(
                "{asked}, and by these figures it should have fitted. The driver may limit one \
                 allocation, or another process may have come and gone."
            ),
        ),
    }
}

fn library(source: Source, message: &Message) -> String {
    let what = match (source, message.requested) {
        (Source::Nccl, Some(bytes)) => {
            format!("NCCL asked the driver for {}, and did not get it.", size(bytes))
        }
        (Source::Nccl, None) => "NCCL asked the driver for memory, and did not get it.".into(),
        (Source::Cublas, _) => "cuBLAS could not set itself up. A full GPU is the usual cause, \
            and an earlier bad index another."
            .into(),
        _ => "cuDNN found no way to run. A full GPU is the usual cause, and an unsupported shape \
            or a mismatched version another."
            .to_owned(),
    };
    let ranks = if source == Source::Nccl {
        " Check too that each rank has set its own device."
    } else {
        ""
    };
    format!(
        "{what} It takes its memory outside PyTorch's cache, so check `nvidia-smi`, and try a \
         smaller batch.{ranks}"
    )
}

/// What the program was doing, by the traceback, where that changes the advice.
fn where_it_failed(message: &Message) -> Option<&'static str> {
    let is_in = |name: &str| message.frames.iter().any(|(_, function)| function == name);
    let is_under = |activity| {
        message.frames.iter().any(|(file, function)| Activity::of_frame(file, function) == activity)
    };
    let sentence = if whyoom_semantics::STATE_MAKERS.into_iter().any(is_in) {
        "It failed while making the optimizer's state, which no smaller batch shrinks: use an \
         optimizer with less state, or train fewer weights."
    } else if is_under(Activity::Backward) {
        "It failed in the backward pass, where activations and gradients are both alive."
    } else if is_under(Activity::CollectsPredictions) {
        "It failed while the Trainer joined its evaluation's logits: set \
         `eval_accumulation_steps` or `preprocess_logits_for_metrics`."
    } else if is_under(Activity::CachesKeysAndValues) {
        "It failed while extending the key-value cache: use a shorter context, or fewer sequences."
    } else if is_under(Activity::CallsModel) {
        // A forward pass, even one in a closure that the optimizer calls.
        return None;
    } else if is_under(Activity::Optimizes) {
        "It failed in the optimizer's step, which no smaller batch shrinks. `fused=True` or \
         `foreach=False` needs less there."
    } else if is_under(Activity::MovesModel) || is_under(Activity::LoadsCheckpoint) {
        "It failed while loading weights, so no batch size will help: load them in lower \
         precision, or with `map_location=\"cpu\"`."
    } else {
        return None;
    };
    Some(sentence)
}

/// Further sentences, from the traceback, the ranks that ran out, and the kind of allocator.
pub fn circumstances(cause: Cause, message: &Message) -> Vec<String> {
    let is_pytorchs_own = matches!(
        cause,
        Cause::Full | Cause::RequestTooLarge | Cause::Fragmentation | Cause::Unknown
    );
    let place = where_it_failed(message).filter(|_| is_pytorchs_own);
    let ranks = match message.ranks[..] {
        [] => None,
        [rank] => Some(format!("Only rank {rank} is seen to run out here.")),
        _ => Some(format!(
            "{} ran out, and these are the first one's figures.",
            count(message.ranks.len() as u64, "rank")
        )),
    };
    let pool = (message.source == Source::AsyncPool).then(|| {
        "This is the `cudaMallocAsync` allocator, which does not say what it has cached.".into()
    });
    place.map(String::from).into_iter().chain(ranks).chain(pool).collect()
}
