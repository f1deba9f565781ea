"""Prints the first GPU and the software's versions as JSON, without making a CUDA context."""

import ctypes
import json
import platform
import subprocess
import sys

import torch

MIB = 1 << 20


def nvidia_smi(*options):
    """What it prints, or nothing if it is missing or hangs."""
    try:
        command = ["nvidia-smi", *options]
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def held_by_others(gpu):
    """The bytes that are in use before the check begins, as by a desktop. None if unknown."""
    uuid = getattr(gpu, "uuid", "unknown")  # torch 2.4 has none.
    said = nvidia_smi(f"--id=GPU-{uuid}", "--query-gpu=memory.used", "--format=csv,noheader")
    number = said.partition(" ")[0]
    return int(number) * MIB if number.isdigit() else None


if torch.version.cuda is None or not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no CUDA GPU")
gpu = torch.cuda.get_device_properties(0)
machine = {
    "gpu": gpu.name,
    "capability": f"{gpu.major}.{gpu.minor}",
    "multiprocessors": gpu.multi_processor_count,
    "capacity": gpu.total_memory,
    "held_by_others": held_by_others(gpu),
    "is_virtual": hasattr(ctypes.CDLL(None), "whyoom_virtual_gpu"),
    "torch": str(torch.__version__),
    "cudnn": torch.backends.cudnn.version(),
    "python": platform.python_version(),
    "system": platform.platform(),
}
print(nvidia_smi("--query"), file=sys.stderr)
print(json.dumps(machine))
