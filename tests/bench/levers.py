"""Errors of the levers for language models, against rehearsals of the changed program."""

import json

from harness import CPU, PROGRAMS, ask, whyoom

from bench import FOLDER, row

MODELS = ["llama", "gpt_neox", "opt"]
CHANGES = {
    "": [
        "--seq-len 1900",
        "--mixed-precision",
        "--checkpoint",
        "--weights bf16",
        "--lora 16",
        "--optimizer adam8bit",
        "--optimizer adafactor",
        "--chunked-loss",
        "--gpus 8",
        "--gpus 8 --zero 2",
        "--gpus 8 --zero 1",
        "--accumulate",
    ],
    "--weights bf16": ["--lora 16"],
    "--eager": ["--fused-attention"],
    "--infer --weights bf16": ["--weights int8", "--weights nf4", "--seq-len 4096 --batch-size 16"],
}
"""By the flags of the recorded run."""


def peak(name, model, flags):
    card = "--gpu", "A100-80GB", "--steps", "all", "-o", FOLDER / f"{name}.whyoom"
    done = whyoom(
        "rehearse",
        *card,
        PROGRAMS / "language.py",
        model,
        *flags.split(),
        env=CPU | {"USE_HUB_KERNELS": "0"},
    )
    return json.loads(done.stdout.splitlines()[-1])["max_memory_allocated"]


def error(model, base, change):
    projected = ask("whatif", FOLDER / f"{model}.whyoom", *change.split())["peak_allocated"]
    return f"{projected / peak('changed', model, f'{base} {change}') - 1:+.1%}"


def main():
    row("recorded", "change", *MODELS)
    for base, changes in CHANGES.items():
        for model in MODELS:
            peak(model, model, base)
        for change in changes:
            row(base, change, *(error(model, base, change) for model in MODELS))
