//! What to try for each cause of a pasted error.

use whyoom_rules::message::Cause;
use whyoom_semantics::{Program, Stage};
use whyoom_trace::import::message::{Killer, Message, Source, Vendor};

use super::{next::monitor, programs};

/// More than this many do not fit on the first screen, and a beginner would not know where to start.
const MOST_REMEDIES: usize = 3;

/// Those that the cause calls for, and then the program's own ways to need less.
pub fn likeliest(cause: Cause, message: &Message) -> Vec<String> {
    let mut all = match cause {
        Cause::HostMemory => return host(message),
        Cause::KvCache => return server_cache(message),
        Cause::SharedMemory => {
            return vec![
                "Make it larger: `--shm-size=8g` for `docker run`, or on Kubernetes, an `emptyDir` \
                 with `medium: Memory` at `/dev/shm`."
                    .into(),
                "Lower the DataLoader's `num_workers`. With 0, it uses no shared memory.".into(),
            ];
        }
        Cause::OutsidePytorch if message.source == Source::VllmStart => {
            let lower = "Lower `--gpu-memory-utilization` to less than the share that is free.";
            return vec![stop_others(message), lower.into()];
        }
        _ => for_cause(cause, message),
    };
    all.extend(programs::ways_to_need_less(message).into_iter().map(String::from));
    all.truncate(MOST_REMEDIES);
    all
}

fn stop_others(message: &Message) -> String {
    format!(
        "Run {}, and stop any program of yours that holds the GPU, such as an earlier run or \
         another notebook.",
        monitor(message)
    )
}

fn for_cause(cause: Cause, message: &Message) -> Vec<String> {
    let (context, figures) = (&message.context, &message.figures);
    let is_own_code = context.program.is_none();
    let own_device = "With several GPUs, give each process its own: call \
        `torch.cuda.set_device(local_rank)` before anything is loaded, and give `torch.load` the \
        argument `map_location=\"cpu\"`.";
    match cause {
        Cause::OutsidePytorch if message.source == Source::Mps && is_own_code => {
            vec![
                "Keep the inputs' shapes fixed, and call `torch.mps.empty_cache()` between steps."
                    .into(),
            ]
        }
        Cause::OutsidePytorch if message.source == Source::Mps => {
            vec!["Restart the program, which frees that memory, and close other large apps.".into()]
        }
        Cause::OutsidePytorch
            if super::memory::beside_pytorch(figures) > figures.outside().map(|all| all / 2) =>
        {
            vec![
                "Keep other libraries off the GPU, or stop them reserving it: \
                `TF_FORCE_GPU_ALLOW_GROWTH=true`, `XLA_PYTHON_CLIENT_PREALLOCATE=false`."
                    .into(),
            ]
        }
        Cause::OutsidePytorch
            if !message.ranks.is_empty() || message.context.stage == Some(Stage::Loading) =>
        {
            vec![stop_others(message), own_device.into()]
        }
        Cause::OutsidePytorch => vec![stop_others(message)],
        Cause::Library if message.source == Source::Nccl => {
            vec![stop_others(message), own_device.into()]
        }
        Cause::Limit => vec![
            "Raise or remove the limit, which is set by `set_per_process_memory_fraction` or in \
             `PYTORCH_CUDA_ALLOC_CONF`."
                .into(),
        ],
        Cause::PrivatePools => vec![
            "Do without CUDA graphs: `--enforce-eager` for vLLM, or no `mode=\"reduce-overhead\"` \
             for `torch.compile`."
                .into(),
        ],
        Cause::Fragmentation => vec![allocator_setting(message)],
        Cause::RequestTooLarge
            if is_own_code
                && matches!(context.stage, None | Some(Stage::Forward | Stage::Loss)) =>
        {
            vec![
                "Print the shapes on the traceback's last line. Look for an input that is larger \
                than you meant, or for two shapes that broadcast by accident."
                    .into(),
            ]
        }
        // With no figures, nothing rules out another process.
        Cause::Unknown if message.source == Source::Gpu && figures.requested.is_none() => {
            vec![stop_others(message)]
        }
        _ => Vec::new(),
    }
}

fn allocator_setting(message: &Message) -> String {
    let variable = match message.vendor {
        Vendor::Amd => "PYTORCH_HIP_ALLOC_CONF",
        _ => "PYTORCH_CUDA_ALLOC_CONF",
    };
    let set = "Set the environment variable";
    match message.is_windows || message.is_old_torch {
        true => format!("{set} `{variable}=max_split_size_mb:512` before the program starts."),
        false => format!(
            "{set} `{variable}=expandable_segments:True` before the program starts. Windows lacks \
             that, so use `max_split_size_mb:512` there."
        ),
    }
}

fn server_cache(message: &Message) -> Vec<String> {
    if message.context.program == Some(Program::Sglang) {
        return vec![
            "Raise `--mem-fraction-static`, for example to 0.9.".into(),
            programs::SMALLER_SERVED_MODEL.into(),
        ];
    }
    let length = message.figures.tokens_that_fit.filter(|&tokens| tokens > 0);
    vec![
        format!(
            "Allow shorter requests, with `--max-model-len {}` (`max_model_len` in Python).",
            length.unwrap_or(programs::MODEST_TOKENS)
        ),
        "Raise `--gpu-memory-utilization` to 0.95, if nothing else uses the GPU.".into(),
        programs::SMALLER_SERVED_MODEL.into(),
    ]
}

fn host(message: &Message) -> Vec<String> {
    let more = match message.source {
        Source::Killed(Killer::Slurm) => {
            Some("Ask for more, with a larger `--mem` for `sbatch` or `srun`.")
        }
        Source::Killed(Killer::Lsf) => {
            Some("Ask for more, with a larger `-M` and `rusage[mem=…]` for `bsub`.")
        }
        Source::Killed(Killer::Pbs) => Some("Ask for more, with a larger `mem` in `qsub -l`."),
        Source::Killed(Killer::Condor) => Some("Ask for more, with a larger `request_memory`."),
        Source::Killed(Killer::Container) => Some(
            "Allow it more: `resources.limits.memory` on Kubernetes, or `--memory` for `docker run`.",
        ),
        Source::Killed(Killer::Ray) => {
            Some("Run fewer tasks on each node at once, by giving each a larger `num_cpus`.")
        }
        Source::Host if message.is_windows => {
            Some("Close other large programs, and let Windows have a larger paging file.")
        }
        _ => None,
    };
    let request = (message.source == Source::Host && message.figures.requested.is_some()).then_some(
        "If that request is larger than you expect, use a smaller input, or check the shapes on \
         the traceback's last line.",
    );
    let workers = "Lower the DataLoader's `num_workers`, and read the data as it is needed and not \
        all at the start.";
    let loading = "If it dies while loading a model, load straight onto the GPU (`device_map` in \
        `from_pretrained`), or start fewer processes, as each loads its own copy.";
    let growth = "If it dies after many steps, look for a list or a cache that grows at each one.";
    let usual: &[&str] = match (message.context.program, message.context.stage) {
        (Some(program), _) if program.is_image_app() => {
            &["Use a smaller model, or smaller and fewer images or frames."]
        }
        (Some(Program::Ultralytics), _) => &["Use `workers=2` and `cache=False`.", growth],
        _ if message.source == Source::KilledWorker => &[workers, growth],
        (_, Some(Stage::Loading)) => &[loading, workers],
        _ => &[workers, loading, growth],
    };
    let all = request.into_iter().chain(more).chain(usual.iter().copied());
    all.take(MOST_REMEDIES).map(String::from).collect()
}
