"""What an exception says about how a program ended."""

import errno

import torch

_MESSAGES = {
    "DefaultCPUAllocator": "OutOfMemory",
    "Bus error": "SharedMemoryFull",
    "unable to write to file </torch_": "SharedMemoryFull",
    "unable to allocate shared memory": "SharedMemoryFull",
    "is killed by signal: Killed": "WorkerKilled",
}
"""Parts of torch's RuntimeErrors."""


def _lack_of_memory(error: BaseException | None) -> str | None:
    if isinstance(error, torch.cuda.OutOfMemoryError):
        return "OutOfMemory"
    if isinstance(error, MemoryError) or (
        isinstance(error, OSError) and error.errno == errno.ENOMEM
    ):
        return "HostOutOfMemory"
    text = str(error) if isinstance(error, RuntimeError) else ""
    return next((ending for part, ending in _MESSAGES.items() if part in text), None)


def out_of_memory(error: BaseException | None) -> str | None:
    """The `whyoom_trace::Ending` of an error that is one, or that was raised from one."""
    return _lack_of_memory(error) or _lack_of_memory(error and error.__cause__)


def ending(error: BaseException | None) -> dict[str, str]:
    if error is None or isinstance(error, SystemExit):
        return {"ending": "Finished"}
    if isinstance(error, KeyboardInterrupt):
        return {"ending": "Interrupted"}
    return {"ending": out_of_memory(error) or "Exception", "exception": type(error).__name__}
