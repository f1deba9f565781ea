"""Runs a model from the Hugging Face Hub or a folder in the usual way, for `whyoom estimate`."""

import argparse
import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

os.environ["USE_HUB_KERNELS"] = "0"  # Those are code from the Hub too.

import torch

from whyoom._estimate.measure import measure, refuse
from whyoom._estimate.own_code import OWN_CODE, forbid_own_code

USUAL_TOKENS = 2048
NEW_TOKENS = 8
"""The rest of a sequence is the prompt, which takes more memory than generating it would."""
TRAINING_STEPS = 5
DENOISING_STEPS = 6
LORA_RANK = 16
SIDE_MULTIPLE = 64
"""Pipelines want an image's sides to be multiples of 8, 16 or 32 pixels, and some of this."""


@dataclass
class Work:
    step: Callable[[int, int], object]
    """Takes a batch size and a length."""
    how: str
    length: int
    other_lengths: list[int]
    steps: int = 1


def half_precision() -> torch.dtype:
    return torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def load_language_model(options: argparse.Namespace, **settings: Any) -> Any:
    import transformers

    trust = {"trust_remote_code": options.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(options.model, **trust)
    kinds: list[Any] = [transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText]
    if config.is_encoder_decoder:
        kinds = [transformers.AutoModelForSeq2SeqLM]
    elif any(name.endswith("ForMaskedLM") for name in config.architectures or ()):
        kinds = [transformers.AutoModelForMaskedLM]
    own_code = getattr(config, "auto_map", {})
    fitting = (
        one for one in kinds if type(config) in one._model_mapping or one.__name__ in own_code
    )
    if (kind := next(fitting, None)) is None:
        refuse(f"a {config.model_type} model takes no text. Rehearse a script that uses it")
    # A checkpoint that is quantised already has to go straight to the GPU.
    if "quantization_config" in settings or hasattr(config, "quantization_config"):
        return kind.from_pretrained(options.model, device_map={"": 0}, **settings, **trust)
    return kind.from_pretrained(options.model, **settings, **trust).cuda()


def token_lengths(model: Any, wanted: int | None, factors: list[float]) -> tuple[int, list[int]]:
    """The length to rehearse, and those for the table."""
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
    if wanted and wanted > longest:
        refuse(f"it takes at most {longest} tokens. Lower --seq-len")
    length = wanted or min(USUAL_TOKENS, longest)
    return length, [min(max(int(length * factor), 2), longest) for factor in factors]


def tokens(batch_size: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.full((batch_size, length), 5).cuda()
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def generate(options: argparse.Namespace) -> Work:
    model = load_language_model(options, torch_dtype=half_precision())
    if not model.can_generate():
        refuse("it does not generate text. Choose another --task")

    def step(batch_size: int, length: int) -> object:
        new = min(NEW_TOKENS, length // 2)
        inputs = tokens(batch_size, length - new)
        return model.generate(**inputs, max_new_tokens=new, do_sample=False, num_beams=1)

    weights = (
        "as quantised" if getattr(model, "is_quantized", False) else f"in {name_of(model.dtype)}"
    )
    how = f"Generation, with the weights {weights}. All but {NEW_TOKENS} tokens are the prompt."
    return Work(step, how, *token_lengths(model, options.seq_len, [0.25, 4, 16]))


def load_for_training(options: argparse.Namespace) -> tuple[Any, str]:
    """The model, and the words for what of it is trained."""
    if options.task == "train":
        return load_language_model(options, torch_dtype=torch.float32), "all weights, in float32"
    import peft
    import transformers

    half = half_precision()
    if options.task == "lora":
        model, base = load_language_model(options, torch_dtype=half), name_of(half)
    else:
        nf4 = transformers.BitsAndBytesConfig(  # type: ignore[no-untyped-call]
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=half,
        )
        model, base = (
            load_language_model(options, torch_dtype=half, quantization_config=nf4),
            "4 bits",
        )
    adapters = peft.LoraConfig(r=LORA_RANK, target_modules="all-linear")
    trained = f"LoRA of rank {LORA_RANK} on every linear layer, over weights in {base}"
    return peft.get_peft_model(model, adapters), trained


def train(options: argparse.Namespace) -> Work:
    model, trained = load_for_training(options)
    model.train()
    if checkpoints := model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.config.use_cache = False
    optimizer = torch.optim.AdamW(
        [one for one in model.parameters() if one.requires_grad], fused=True
    )

    def step(batch_size: int, length: int) -> None:
        inputs = tokens(batch_size, length)
        with torch.autocast("cuda", half_precision()):
            loss = model(**inputs, labels=inputs["input_ids"]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    how = (
        f"Training of {trained}, with autocast to {name_of(half_precision())}, fused AdamW and "
        f"{'' if checkpoints else 'no '}gradient checkpointing."
    )
    return Work(step, how, *token_lengths(model, options.seq_len, [0.5, 2]), TRAINING_STEPS)


def image(options: argparse.Namespace) -> Work:
    import diffusers

    kind: Any = diffusers.DiffusionPipeline
    pipeline = kind.from_pretrained(
        options.model, torch_dtype=half_precision(), trust_remote_code=options.trust_remote_code
    ).to("cuda")

    def step(batch_size: int, side: int) -> object:
        is_wanted = (batch_size, side) == (options.batch_size, wanted)
        steps = DENOISING_STEPS if is_wanted else 2
        prompts = ["a photograph"] * batch_size
        return pipeline(
            prompts, height=side, width=side, num_inference_steps=steps, output_type="pt"
        )

    latent_side = getattr(pipeline, "default_sample_size", None)
    latent_side = latent_side or getattr(getattr(pipeline, "unet", None), "sample_size", None)
    own_side = latent_side * pipeline.vae_scale_factor if latent_side else 1024
    wanted = options.seq_len or own_side
    others = [
        max(round(wanted * factor / SIDE_MULTIPLE), 1) * SIDE_MULTIPLE for factor in (0.5, 1.5)
    ]
    how = f"{type(pipeline).__name__} in {name_of(half_precision())}, all on the GPU, for square images."
    return Work(step, how, wanted, others)


def is_pipeline(model: str) -> bool:
    if os.path.isdir(model):
        return os.path.exists(os.path.join(model, "model_index.json"))
    from huggingface_hub import hf_hub_download

    with contextlib.suppress(OSError, ValueError):  # Loading the model then says what is wrong.
        return bool(hf_hub_download(model, "model_index.json"))
    return False


def prepare(options: argparse.Namespace) -> Work:
    """Says in one line why a model cannot be loaded."""
    try:
        options.task = options.task or ("image" if is_pipeline(options.model) else "generate")
        return {"generate": generate, "image": image}.get(options.task, train)(options)
    except ImportError as error:
        refuse(f"{error}. Install that in this Python")
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            refuse(OWN_CODE)
        # In the sandbox, the Hub's address is that of a gateway, which would only puzzle.
        gateway = f"'{os.environ.get('HF_ENDPOINT')}'"
        refuse(str(error).replace(gateway, "the Hugging Face Hub"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--task", choices=["generate", "train", "lora", "qlora", "image"])
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--seq-len", type=int)
    parser.add_argument("--trust-remote-code", action="store_true")
    options = parser.parse_args()
    if not options.trust_remote_code:
        forbid_own_code()
    work = prepare(options)
    for _ in range(work.steps):
        work.step(options.batch_size, work.length)
    batch_sizes = [options.batch_size, 1, 4, 16][: 3 if options.task == "image" else 4]
    sizes = list(product(batch_sizes, [work.length, *work.other_lengths]))
    unit = "pixels" if options.task == "image" else "tokens"
    measure(work.step, sizes, task=options.task, how=work.how, unit=unit)


if __name__ == "__main__":
    main()
