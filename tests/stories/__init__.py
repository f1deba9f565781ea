"""Stories from PyTorch's forum, as scripts. Each takes `--fixed`."""

from pathlib import Path

import harness

SETTINGS = {
    "segmentation": {"gpu": "RTX-3050-Ti-Laptop", "mb": 3902, "context_mb": 300},
    "unet3d": {"gpu": "RTX-4080", "mb": 16_049, "context_mb": 300},
    "tagger": {"gpu": "RTX-3050-Ti-Laptop", "mb": 3902, "context_mb": 300},
    "vae": {"gpu": "RTX-3070", "mb": 7834, "context_mb": 300},
    "gan": {"gpu": "RTX-3060-Laptop", "mb": 5795, "context_mb": 350, "workspace_mb": 200},
    "finetune": {"gpu": "T4", "mb": 14_913, "context_mb": 240},
    "diffusion": {"gpu": "RTX-4060", "mb": 7782, "context_mb": 300},
}
"""The virtual GPU on which each story happens."""


def script(name):
    return Path(__file__).with_name(f"{name}.py")


def run(name, *arguments, trace=None, **settings):
    return harness.run(script(name), *arguments, trace=trace, cuda=SETTINGS[name] | settings)
