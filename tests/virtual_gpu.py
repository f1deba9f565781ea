"""Puts the wheel's virtual GPU in place, alone: tensors have no values, and nothing is diverted."""

import sys
from pathlib import Path

import whyoom

MIB = 1 << 20
FOLDER = Path(whyoom.__file__).with_name("_virtual")
LIBRARIES = ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so")


def is_possible():
    import torch

    return sys.platform == "linux" and (torch.version.cuda or "").startswith(("12.", "13."))


def environment(mb=8192, gpu="H100", **settings):
    """`context_mb=300` becomes WHYOOM_GPU_CONTEXT, and so on. See virtual-gpu/src/settings.rs."""
    preload = " ".join(str(FOLDER / name) for name in LIBRARIES)
    variables = {"WHYOOM_GPU": gpu, "LD_PRELOAD": preload, "CUDA_VISIBLE_DEVICES": "0,1"}
    for name, value in (settings | {"capacity_mb": mb}).items():
        scale = MIB if name.endswith("_mb") else 1
        variables[f"WHYOOM_GPU_{name.removesuffix('_mb').upper()}"] = str(int(value) * scale)
    return variables
