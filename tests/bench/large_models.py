"""An 8B Llama and SDXL, from checkpoints that take no room: `large_models.py FOLDER WORK [NUMBER]`.

`save` writes the checkpoints, and has to come first.
"""

import json
import os
import sys
from pathlib import Path

os.environ["USE_HUB_KERNELS"] = "0"

import torch
import transformers

FOLDER = Path(sys.argv[1])
LLAMA, SDXL = FOLDER / "llama", FOLDER / "sdxl"


def sdxl_parts():
    import diffusers

    def clip(width, layers):
        return transformers.CLIPTextConfig(
            hidden_size=width,
            intermediate_size=4 * width,
            num_attention_heads=width // 64,
            num_hidden_layers=layers,
            projection_dim=width,
        )

    return {
        "text_encoder": transformers.CLIPTextModel(clip(768, 12)),
        "text_encoder_2": transformers.CLIPTextModelWithProjection(clip(1280, 32)),
        "unet": diffusers.UNet2DConditionModel(
            sample_size=128,
            block_out_channels=(320, 640, 1280),
            down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * 2),
            up_block_types=(*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"),
            transformer_layers_per_block=(1, 2, 10),
            attention_head_dim=(5, 10, 20),
            cross_attention_dim=2048,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        ),
        "vae": diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
            sample_size=1024,
        ),
    }


def save():
    import diffusers
    import hub

    hub.save_llama(
        LLAMA,
        vocab_size=128256,
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=1 << 17,
        pad_token_id=3,
    )
    hub.save_tokenizer(LLAMA)
    index = {
        "_class_name": "StableDiffusionXLPipeline",
        "scheduler": ["diffusers", "EulerDiscreteScheduler"],
    }
    diffusers.EulerDiscreteScheduler().save_pretrained(SDXL / "scheduler")
    for name in ("tokenizer", "tokenizer_2"):
        hub.save_tokenizer(SDXL / name, model_max_length=77)
        index[name] = ["transformers", "PreTrainedTokenizerFast"]
    with torch.device("meta"):
        parts = sdxl_parts()
    for name, part in parts.items():
        library = type(part).__module__.partition(".")[0]
        index[name] = [library, type(part).__name__]
        if library == "diffusers":
            part.save_config(SDXL / name)
        else:
            part.config.save_pretrained(SDXL / name)
        stem = "diffusion_pytorch_model" if library == "diffusers" else "model"
        shapes = {key: weight.shape for key, weight in part.state_dict().items()}
        hub.save_sparse(shapes, SDXL / name / f"{stem}.safetensors", "F16")
    (SDXL / "model_index.json").write_text(json.dumps(index))


def generate(tokens, **placement):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        LLAMA, dtype=torch.float16, device_map="auto", **placement
    )
    prompt = torch.full((1, 200), 4).cuda()
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    model.generate(prompt, attention_mask=torch.ones_like(prompt), **lengths)


def generate_offloaded(tokens):
    generate(tokens, max_memory={0: "6GiB", "cpu": "20GiB"})


def train_with_qlora(trainer, arguments, rows, **more):
    import datasets
    import peft

    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        LLAMA, quantization_config=nf4, device_map={"": 0}
    )
    trainer(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(LLAMA),
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        **more,
    ).train()


def sft(tokens):
    import trl

    arguments = trl.SFTConfig(FOLDER / "out", max_length=tokens, report_to="none")
    train_with_qlora(trl.SFTTrainer, arguments, [{"text": "a " * tokens}] * 400)


def grpo(tokens):
    import trl

    def reward(completions, **_):
        return [float(len(one)) for one in completions]

    arguments = trl.GRPOConfig(FOLDER / "out", max_completion_length=tokens, report_to="none")
    rows = [{"prompt": "a " * 400}] * 64
    train_with_qlora(trl.GRPOTrainer, arguments, rows, reward_funcs=reward)


def load_sdxl():
    import diffusers

    return diffusers.DiffusionPipeline.from_pretrained(SDXL, torch_dtype=torch.float16)


def sdxl(steps):
    load_sdxl().to("cuda")("a", num_inference_steps=steps)


def sdxl_offloaded(steps):
    pipeline = load_sdxl()
    pipeline.enable_model_cpu_offload()
    pipeline("a", num_inference_steps=steps)


globals()[sys.argv[2]](*map(int, sys.argv[3:]))
