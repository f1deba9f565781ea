"""What `whyoom doctor` prints."""

import platform
import sys

from whyoom import _launch, _native


def describe() -> str:
    lines = [
        f"whyoom    {_native.VERSION}",
        f"Python    {platform.python_version()} on {platform.system()} {platform.machine()} ({sys.executable})",
    ]
    if not _launch.has_torch():
        return "\n".join(
            [*lines, "torch     not installed: traces can be read here, but not recorded"]
        )
    import torch

    from whyoom import _hooks, _tensors

    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    obstacle = _hooks.obstacle()
    sizes = (
        "nodes and saved bytes"
        if _tensors.READS_SAVED
        else "nodes only: this torch hides saved tensors"
    )
    lines += [
        f"torch     {torch.__version__}",
        f"GPUs      {', '.join(names) or 'none'}",
        f"Recorder  {_hooks.fallback(obstacle) if obstacle else 'native hooks; their self-test passed'}",
        f"Graphs    {sizes}",
    ]
    if names and torch.cuda.get_allocator_backend() != "native":
        lines.append(
            "Warning   CUDA memory is recorded only with the caching allocator (backend:native)"
        )
    return "\n".join(lines)
