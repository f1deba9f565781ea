"""The projections that the tests check and the benchmark measures."""

import stories
from harness import PROGRAMS, TESTS

MODELS, WITH_LEVERS = PROGRAMS / "models.py", PROGRAMS / "levers.py"
ROOMY, TIGHT = {"mb": 1_000_000}, {"mb": 4096}
BATCHES = {"resnet18": 32, "mobilenet": 16, "vit": 8, "gpt": 8, "mlp": 1024, "lstm": 64, "unet3d": 1, "contrastive": 1024, "wgan_gp": 64, "embedding": 32}  # fmt: skip
LEVERS = [
    ["--in-place"],
    ["--scoped"],
    ["--input-scale", "0.5"],
    ["--optimizer", "sgd"],
    ["--optimizer", "momentum"],
    ["--checkpoint"],
    ["--mixed-precision"],
    ["--mixed-precision", "--in-place", "--optimizer", "sgd"],
]
# A script, its arguments, the arguments that change it, and the lever that projects that change.
FIXES = [
    (stories.script("gan"), [], ["--fixed"], ["--fix", "carry-over"]),
    (stories.script("tagger"), [], ["--fixed"], ["--fix", "graph-retained"]),
    (stories.script("vae"), ["--epochs", 3], ["--images", 40], ["--dataset-scale", 0.5]),
    (stories.script("vae"), ["--epochs", 3], ["--fixed"], ["--fix", "graph-retained,grad-in-eval"]),
    (TESTS / "exam/scripts/checkpoint_kept.py", [], ["--fixed"], ["--fix", "carry-over"]),
]
