"""What `whyoom doctor` prints."""

import platform
import sys

from whyoom import _native
from whyoom._launch import host


def describe() -> str:
    lines = [
        f"whyoom    {_native.VERSION}",
        f"Python    {platform.python_version()} on {platform.system()} {platform.machine()} ({sys.executable})",
    ]
    if host.torch_folder() is None:
        return "\n".join(
            [*lines, "torch     not installed: traces can be read here, but not recorded"]
        )
    import torch

    from whyoom._record import native_hooks
    from whyoom._search import tensor_info

    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    obstacle = native_hooks.obstacle()
    sizes = (
        "nodes and saved bytes"
        if tensor_info.READS_SAVED
        else "nodes only: this torch hides saved tensors"
    )
    lines += [
        f"torch     {torch.__version__}",
        f"GPUs      {', '.join(names) or 'none'}",
        f"Recorder  {native_hooks.fallback(obstacle) if obstacle else 'native hooks; their self-test passed'}",
        f"Graphs    {sizes}",
    ]
    if names and torch.cuda.get_allocator_backend() != "native":
        lines.append(
            "Warning   CUDA memory is recorded only with the caching allocator (backend:native)"
        )
    return "\n".join(lines)
