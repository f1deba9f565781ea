"""Stories from PyTorch's forum, as scripts. Each takes `--fixed`."""

from pathlib import Path

import harness

SETTINGS = {
    "segmentation": {"mb": 4096, "context_mb": 300},
    "unet3d": {"mb": 16384, "context_mb": 300},
    "tagger": {"mb": 4096, "context_mb": 300},
    "vae": {"mb": 8192, "context_mb": 300},
    "gan": {"mb": 6144, "context_mb": 700, "workspace_mb": 200},
    "finetune": {"mb": 14930, "context_mb": 240},
}
"""The virtual GPU on which each story happens."""


def script(name):
    return Path(__file__).with_name(f"{name}.py")


def run(name, *arguments, trace=None, **settings):
    return harness.run(script(name), *arguments, trace=trace, cuda=SETTINGS[name] | settings)
