"""The projections that the tests check and the benchmark measures."""

import json
import tempfile
from itertools import combinations

import stories
from harness import CPU, PROGRAMS, TESTS, run, whyoom

MODELS, WITH_LEVERS = PROGRAMS / "models.py", PROGRAMS / "levers.py"
ROOMY, TIGHT = {"mb": 1_000_000}, {"mb": 4096}
BATCHES = {"resnet18": 32, "mobilenet": 16, "vit": 8, "gpt": 8, "mlp": 1024, "lstm": 64, "unet3d": 1, "contrastive": 1024, "wgan_gp": 64, "embedding": 32}  # fmt: skip
# A script, its arguments, the arguments that change it, and the lever that projects that change.
FIXES = [
    (stories.script("gan"), [], ["--fixed"], ["--fix", "carry-over"]),
    (stories.script("tagger"), [], ["--fixed"], ["--fix", "graph-retained"]),
    (stories.script("vae"), ["--epochs", 3], ["--images", 40], ["--dataset-scale", 0.5]),
    (stories.script("vae"), ["--epochs", 3], ["--fixed"], ["--fix", "graph-retained,grad-in-eval"]),
    (TESTS / "exam/scripts/checkpoint_kept.py", [], ["--fixed"], ["--fix", "carry-over"]),
]

LANGUAGE = PROGRAMS / "language.py"
_SHARED = ["--mixed-precision", "--checkpoint", "--weights bf16", "--optimizer sgd", "--accumulate"]
_SMALL = [*_SHARED, "--batch-size 30", "--input-scale 1.5", "--in-place", "--scoped"]
# A program, and the flags that mean the same to it and to `whyoom whatif`.
COMBINED = {
    "cnn": ([WITH_LEVERS, "cnn"], _SMALL),
    "transformer": ([WITH_LEVERS, "transformer"], [*_SMALL, "--fused-attention"]),
    "llama": (
        [LANGUAGE, "llama", "--eager"],
        [
            *_SHARED,
            *["--batch-size 14", "--seq-len 1500", "--fused-attention", "--chunked-loss"],
            *["--lora 16", "--optimizer adam8bit", "--gpus 8"],
        ],
    ),
}
# Two optimizers, autocast of 16-bit weights, and an optimizer that cannot take sharded weights.
_SENSELESS = [
    {"--optimizer sgd", "--optimizer adam8bit"},
    {"--mixed-precision", "--weights bf16"},
    {"--gpus 8", "--optimizer adam8bit"},
]


def changes(name):
    """Each of the program's flags alone, and then each pair that makes sense."""
    flags = COMBINED[name][1]
    pairs = [pair for pair in combinations(flags, 2) if set(pair) not in _SENSELESS]
    return [*flags, *map(" ".join, pairs)]


def true_peak(program, change="", trace=None):
    """Transformers' models need a rehearsal's values. The others run faster on the bare stand-in."""
    if program[0] != LANGUAGE:
        printed = run(*program, *change.split(), trace=trace, cuda=ROOMY).printed()
        return printed["max_memory_allocated"]
    with tempfile.TemporaryDirectory() as folder:
        card = "--gpu", "A100-80GB", "--capacity", "1000GiB", "--steps", "all"
        output = "-o", trace or f"{folder}/run.whyoom"
        offline = CPU | {"USE_HUB_KERNELS": "0"}
        done = whyoom("rehearse", *card, *output, *program, *change.split(), env=offline)
    return json.loads(done.stdout.splitlines()[-1])["max_memory_allocated"]
