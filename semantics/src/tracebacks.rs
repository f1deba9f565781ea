//! What the traceback of a pasted error shows: whose program failed, and what it was doing.

use serde::{Deserialize, Serialize};

use crate::{Activity, STATE_MAKERS, is_library};

/// One call of a traceback.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Call {
    /// With `/` between its folders.
    pub file: String,
    pub function: String,
    /// The source line that was running, or nothing if the traceback has none.
    pub code: String,
}

/// A program or library that has memory settings of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Program {
    Comfyui,
    Forge,
    /// Fooocus or SD.Next. They share file names with AUTOMATIC1111's web UI, but not its flags.
    ImageApp,
    Automatic1111,
    Kohya,
    Ultralytics,
    TrlGrpo,
    Trl,
    Vllm,
    Sglang,
    Trainer,
    Lightning,
    Diffusers,
    Transformers,
}

impl Program {
    /// Whether it is an app that makes images, whose users write no code.
    pub fn is_image_app(self) -> bool {
        matches!(self, Self::Comfyui | Self::Forge | Self::ImageApp | Self::Automatic1111)
    }
}

/// What a program was doing when it ran out of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    Loading,
    Vae,
    Denoising,
    Attention,
    Loss,
    Backward,
    Optimizer,
    Generation,
    Evaluation,
    Forward,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Context {
    pub program: Option<Program>,
    pub stage: Option<Stage>,
    /// Whether the program is seen to train. If not, it may still do so.
    pub is_training: bool,
    /// The file name of the user's script, without its folders.
    pub script: Option<String>,
    pub is_notebook: bool,
}

/// Parts of lower-case paths that show each program. One that is built on another comes before it.
/// A package is known by its subfolders, as people also name an environment after it.
const PROGRAM_PATHS: [(Program, &[&str]); 14] = [
    (
        Program::Comfyui,
        &[
            "comfyui/execution.py",
            "comfyui/nodes.py",
            "/custom_nodes/",
            "/comfy_extras/",
            "/comfy/ldm/",
            "/comfy/model_",
            "/comfy/sample",
            "/comfy/sd.py",
            "/comfy/ops.py",
        ],
    ),
    (
        Program::Forge,
        &[
            "/modules_forge/",
            "webui-forge",
            "webui_forge",
            "/backend/diffusion_engine/",
            "/backend/patcher/",
        ],
    ),
    (Program::ImageApp, &["fooocus", "/sdnext/", "/automatic/modules/"]),
    (
        Program::Automatic1111,
        &[
            "stable-diffusion-webui",
            "/modules/call_queue.py",
            "/modules/sd_samplers",
            "/modules/sd_hijack",
            "/extensions-builtin/",
        ],
    ),
    (Program::Kohya, &["/sd-scripts/", "/kohya_ss/", "/kohya-trainer/"]),
    (
        Program::Ultralytics,
        &[
            "/ultralytics/engine/",
            "/ultralytics/models/",
            "/ultralytics/nn/",
            "/ultralytics/utils/",
            "/ultralytics/yolo/",
        ],
    ),
    (Program::TrlGrpo, &["/trl/trainer/grpo_trainer.py", "/unslothgrpotrainer.py"]),
    (Program::Trl, &["/trl/trainer/", "/unslothsfttrainer.py", "/unslothdpotrainer.py"]),
    (Program::Sglang, &["/sglang/srt/"]),
    (
        Program::Vllm,
        &[
            "/vllm/v1/",
            "/vllm/engine/",
            "/vllm/entrypoints/",
            "/vllm/worker/",
            "/vllm/model_executor/",
        ],
    ),
    (Program::Trainer, &["/transformers/trainer"]),
    (Program::Lightning, &["/pytorch_lightning/", "/lightning/pytorch/"]),
    (Program::Diffusers, &["/diffusers/models/", "/diffusers/pipelines/"]),
    (
        Program::Transformers,
        &[
            "/transformers/models/",
            "/transformers/generation",
            "/transformers/modeling_",
            "/transformers/pipelines/",
            "/transformers/loss/",
            "/transformers_modules/",
        ],
    ),
];

/// Lower-case words in a log that show a program, where no path does.
const PROGRAM_WORDS: [(Program, &[&str]); 5] = [
    (
        Program::Comfyui,
        &[
            "comfyui",
            "ksampler",
            "vaedecode",
            "!!! exception during processing",
            "error occurred when executing",
            "this error means you ran out of memory",
        ],
    ),
    (Program::Automatic1111, &["automatic1111"]),
    (Program::Ultralytics, &["ultralytics yolo", "ultralytics 8"]),
    (Program::Sglang, &["mem-fraction-static", "sglang.launch_server"]),
    (Program::Vllm, &["(enginecore", "(vllmworker", "vllm serve", "when initializing the engine"]),
];

/// The names of ComfyUI's nodes, which it gives beside an error, and transformers' progress bar.
const STAGE_WORDS: [(Stage, &[&str]); 3] = [
    (Stage::Vae, &["vaedecode", "vaeencode"]),
    (Stage::Denoising, &["ksampler", "samplercustom"]),
    (Stage::Loading, &["loading checkpoint shards", "checkpointloader", "unetloader"]),
];

const LOADING_FUNCTIONS: [&str; 8] = [
    "from_pretrained",
    "from_single_file",
    "load_checkpoint",
    "load_model",
    "load_models_gpu",
    "load_state_dict",
    "load_weights",
    "set_module_tensor_to_device",
];
const EVALUATING_FUNCTIONS: [&str; 8] = [
    "evaluate",
    "evaluation_loop",
    "prediction_step",
    "nested_concat",
    "validate",
    "validation",
    "validation_step",
    "test_step",
];
const OPTIMIZER_PATHS: [&str; 3] =
    ["/torch/optim/", "/bitsandbytes/optim/", "/transformers/optimization.py"];
const VAE_FUNCTIONS: [&str; 6] = [
    "decode_first_stage",
    "encode_first_stage",
    "decode_latents",
    "decode_tiled",
    "decode_vae",
    "vae_decode",
];
const DENOISING_PATHS: [&str; 5] = [
    "/comfy/sample",
    "/k_diffusion/",
    "/modules/sd_samplers",
    "/diffusers/models/unet",
    "/diffusers/models/transformer",
];
/// Source text that makes attention's scores. A line that only calls an attention layer has none.
const ATTENTION_CODE: [&str; 6] = [
    "attn_weight",
    "attn_scores",
    "attention_scores",
    "attention_probs",
    "scaled_dot_product_attention",
    "q @ k",
];
const LOSS_CODE: [&str; 5] =
    ["cross_entropy", "log_softmax(", "logits.float()", "shift_logits", "lm_head("];
const NOTEBOOK_PATHS: [&str; 4] = ["ipython-input-", "/ipykernel_", "/cell in", "/input in"];

fn has_any(text: &str, parts: &[&str]) -> bool {
    parts.iter().any(|part| text.contains(part))
}

fn first_named<T: Copy>(table: &[(T, &[&str])], text: &str) -> Option<T> {
    table.iter().find(|(_, parts)| has_any(text, parts)).map(|row| row.0)
}

impl Call {
    fn file_name(&self) -> &str {
        self.file.rsplit('/').next().unwrap_or_default()
    }

    fn is_in(&self, paths: &[&str]) -> bool {
        has_any(&self.file, paths)
    }

    fn activity(&self) -> Activity {
        Activity::of_frame(&self.file, &self.function)
    }

    fn is_backward(&self) -> bool {
        ["backward", "_engine_run_backward"].contains(&&*self.function)
            || self.activity() == Activity::Grad
            || self.code.contains(".backward(")
    }

    fn loads_weights(&self) -> bool {
        use Activity::{BuildsModel, LoadsCheckpoint, MovesModel};
        matches!(self.activity(), MovesModel | LoadsCheckpoint | BuildsModel)
            || LOADING_FUNCTIONS.contains(&&*self.function)
    }

    fn optimizes(&self) -> bool {
        self.is_in(&OPTIMIZER_PATHS)
            || STATE_MAKERS.contains(&&*self.function)
            || self.code.contains("optimizer.step(")
    }

    /// Lightning and L-BFGS run the forward pass inside the optimizer's step, as a closure.
    fn runs_model(&self) -> bool {
        self.activity() == Activity::CallsModel
            || has_any(&self.function, &["closure", "training_step"])
    }

    fn runs_vae(&self) -> bool {
        let is_vaes_file = has_any(self.file_name(), &["vae", "autoencoder"]);
        self.is_in(&["/diffusers/models/autoencoder"])
            || has_any(&self.function, &VAE_FUNCTIONS)
            || has_any(&self.code, &["vae.decode(", "vae.encode("])
            || (is_vaes_file || self.is_in(&["/comfy/sd.py", "comfyui/nodes.py"]))
                && self.function == "decode"
    }

    fn attends(&self) -> bool {
        has_any(&self.function, &["attention", "attn"]) || has_any(&self.code, &ATTENTION_CODE)
    }

    fn generates(&self) -> bool {
        self.is_in(&["/transformers/generation"])
            || self.code.contains(".generate(") && has_any(&self.code, &["input_ids", "_tokens"])
    }

    fn computes_loss(&self) -> bool {
        self.file_name().starts_with("loss")
            || self.function.ends_with("loss")
            || has_any(&self.function, &LOSS_CODE)
            || has_any(&self.code, &LOSS_CODE)
    }

    fn trains(&self) -> bool {
        let is_named_so = |name: &str| {
            let name = name.trim_start_matches('_');
            ["train", "finetune", "fine_tune"].iter().any(|word| name.starts_with(word))
        };
        is_named_so(&self.function) || is_named_so(self.file_name())
    }
}

/// `calls` are in lower case, the outermost first.
fn stage(calls: &[Call], is_training: bool) -> Option<Stage> {
    let any = |test: fn(&Call) -> bool| calls.iter().any(test);
    // A server loads a model and then tries it, all under one call that is named for loading.
    let last_module = calls.iter().rposition(Call::runs_model);
    let after_model = &calls[last_module.map_or(0, |last| last + 1)..];
    // The last module's calls, or those from the last call outside torch. Outer calls such as
    // `compute_loss` run the whole model, so their names say nothing of where it failed.
    let last_own = calls.iter().rposition(|call| !call.is_in(&["/torch/"])).unwrap_or(0);
    let innermost = &calls[last_module.map_or(last_own, |last| last.min(last_own))..];
    let tests = [
        (Stage::Backward, any(Call::is_backward)),
        (Stage::Loading, after_model.iter().any(Call::loads_weights)),
        (Stage::Optimizer, after_model.iter().any(Call::optimizes)),
        (Stage::Vae, any(Call::runs_vae)),
        (Stage::Evaluation, any(|call| EVALUATING_FUNCTIONS.contains(&&*call.function))),
        (Stage::Attention, innermost.iter().any(Call::attends)),
        (Stage::Generation, any(Call::generates)),
        (Stage::Loss, innermost.iter().any(Call::computes_loss)),
        (Stage::Denoising, !is_training && any(|call| call.is_in(&DENOISING_PATHS))),
        (Stage::Forward, any(|call| call.activity() == Activity::CallsModel)),
    ];
    tests.into_iter().find(|test| test.1).map(|test| test.0)
}

impl Context {
    /// `calls` are the error's own traceback, the outermost first. `log` is the text around the
    /// error, and `lead` is the few lines that lead up to it.
    pub fn new(calls: &[Call], log: &str, lead: &str) -> Self {
        // `__main__.py` and the files that launchers write for their ranks start with `_`.
        let is_script = |call: &&Call| {
            call.function == "<module>"
                && !is_library(&call.file)
                && !call.file_name().starts_with('_')
        };
        let script = calls.iter().find(is_script).map(|call| call.file_name().to_owned());
        let lower = |call: &Call| Call {
            file: format!("/{}", call.file.to_lowercase()),
            function: call.function.to_lowercase(),
            code: call.code.to_lowercase(),
        };
        let calls: Vec<Call> = calls.iter().map(lower).collect();
        let paths: String = calls.iter().map(|call| &*call.file).collect();
        let program = first_named(&PROGRAM_PATHS, &paths);
        let is_training = calls.iter().any(Call::trains)
            || matches!(
                program,
                Some(Program::Kohya | Program::Trl | Program::TrlGrpo | Program::Trainer)
            );
        let stage = stage(&calls, is_training);
        let is_notebook = has_any(&paths, &NOTEBOOK_PATHS);
        let is_training = is_training || matches!(stage, Some(Stage::Backward | Stage::Optimizer));
        let program = program.or_else(|| first_named(&PROGRAM_WORDS, &log.to_lowercase()));
        Context {
            // An extension that trains inside such an app ignores the app's settings.
            program: program.filter(|program| !(is_training && program.is_image_app())),
            stage: stage.or_else(|| first_named(&STAGE_WORDS, &lead.to_lowercase())),
            is_training,
            script: script.filter(|_| !is_notebook),
            is_notebook,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Calls are written as `file function`, with ` > ` between them.
    fn context(calls: &str) -> Context {
        let call = |text: &str| {
            let (file, function) = text.split_once(' ').unwrap();
            Call { file: file.into(), function: function.into(), code: String::new() }
        };
        Context::new(&calls.split(" > ").map(call).collect::<Vec<_>>(), "", "")
    }

    #[test]
    fn an_outer_call_does_not_hide_what_ran_inside_it() {
        let cases = [
            ("torch/optim/adam.py step > loops.py closure > net.py forward", Stage::Forward),
            ("loops.py training_step > torch/optim/adam.py _init_group", Stage::Optimizer),
            ("transformers/trainer.py compute_loss > net.py forward", Stage::Forward),
            ("net.py forward > torch/nn/functional.py cross_entropy", Stage::Loss),
            ("serve.py load_model > net.py forward", Stage::Forward),
            ("net.py forward > torch/nn/modules/module.py _apply", Stage::Loading),
            ("torch/_tensor.py backward > net.py eager_attention_forward", Stage::Backward),
            ("net.py forward > net.py eager_attention_forward", Stage::Attention),
            ("diffusers/models/autoencoders/vae.py forward > net.py attention", Stage::Vae),
            ("transformers/generation/utils.py generate > net.py forward", Stage::Generation),
            ("net.py forward > net.py attention > net.py _multiply", Stage::Attention),
            ("train.py validate > net.py forward", Stage::Evaluation),
            ("diffusers/models/unets/unet_2d.py forward", Stage::Denoising),
            ("train_vae.py <module> > vae.py forward", Stage::Forward),
        ];
        for (calls, stage) in cases {
            assert_eq!(context(calls).stage, Some(stage), "{calls}");
        }
    }

    #[test]
    fn the_outermost_program_is_named_and_an_environment_is_none() {
        let comfy = "D:/ComfyUI/execution.py execute > Lib/diffusers/models/resnet.py forward";
        assert_eq!(context(comfy).program, Some(Program::Comfyui));
        let extension = "stable-diffusion-webui/extensions/a.py main > torch/optim/adam.py step";
        assert_eq!(context(extension).program, None);
        let plain = "/home/Fit.py <module> > /envs/vllm/lib/python3.11/site-packages/a.py forward";
        assert_eq!((context(plain).program, context(plain).script), (None, Some("Fit.py".into())));
    }
}
