"""Puts the wheel's virtual GPU in place, alone: tensors have no values, and nothing is diverted."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

from whyoom._virtual import launch

MIB = 1 << 20


def is_possible():
    return launch.obstacle() is None


@functools.cache
def _preload():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return launch.preload(Path(folder))


def environment(mb=8192, **settings):
    """`context_mb=300` becomes WHYOOM_GPU_CONTEXT, and so on. See virtual-gpu/src/settings.rs."""
    variables = {"WHYOOM_GPU": "H100", "LD_PRELOAD": _preload(), "CUDA_VISIBLE_DEVICES": "0,1"}
    for name, value in (settings | {"capacity_mb": mb}).items():
        scale = MIB if name.endswith("_mb") else 1
        variables[f"WHYOOM_GPU_{name.removesuffix('_mb').upper()}"] = str(int(value) * scale)
    return variables
