"""One recording in this process, from start to stop. Importing this imports torch."""

import functools
import gc
import getpass
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from whyoom import _history, _hooks, _native, _tensors
from whyoom._paths import printable
from whyoom._probe import Probe


def say(message: str) -> None:
    print(f"whyoom: {message}", file=sys.stderr)


class Session:
    current: "Session | None" = None

    def __init__(
        self, path: Path, capacity: int | None = None, from_the_start: bool = False
    ) -> None:
        if Session.current is not None:
            raise RuntimeError(
                f"whyoom is already recording to {Session.current.path}; stop that first"
            )
        self.path: Path = path
        self._is_worker = False
        self._obstacle = _hooks.obstacle()
        if self._obstacle:
            say(
                f"using PyTorch's memory history, because {self._obstacle}. It leaves out {_hooks.LEFT_OUT}."
            )
        environment = _environment("History" if self._obstacle else "Hooks", capacity)
        set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
        _native.start(path, json.dumps(environment), Probe(self._before_looking), set_eval_frame)
        Session.current = self
        self._engine = torch.autograd.Variable._execution_engine
        torch.autograd.Variable._execution_engine = _watched(self._engine)
        if not self._obstacle:
            gc.callbacks.append(_native.on_collection)
            if not from_the_start:
                _add_earlier_cpu_tensors()
        torch.cuda._lazy_call(self._watch_cuda)
        _history.add_present_state()

    def _watch_cuda(self) -> None:
        if Session.current is not self:
            return
        try:
            if self._obstacle:
                _history.begin()
            else:
                _native.attach_to_cuda_allocator()
            _observe_ooms()
        except RuntimeError as error:
            say(f"CUDA memory is not recorded, because {error}.")

    def _before_looking(self) -> bool:
        if torch.utils.data.get_worker_info() is not None and not self._is_worker:
            # A spawned DataLoader worker. Like a forked one, it gets no trace.
            self._is_worker = True
            self.path.unlink(missing_ok=True)
        if self._obstacle:
            _history.drain()
        return not self._is_worker

    def stop(self, error: BaseException | None = None) -> None:
        if Session.current is not self:
            return
        try:
            _native.stop(json.dumps(_ending(error)))
        finally:
            self.detach()
            if self._obstacle:
                _history.end()

    def detach(self) -> None:
        Session.current = None
        torch.autograd.Variable._execution_engine = self._engine
        if _native.on_collection in gc.callbacks:
            gc.callbacks.remove(_native.on_collection)


def _forget_parents_session() -> None:
    if Session.current is not None:
        Session.current.detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_session)


def _watched(engine: Any) -> Any:
    """An engine of the same type, which torch.compile checks, that tells us of each backward."""
    hook = _native.BackwardHook(engine.run_backward)
    return type("Engine", (type(engine),), {"run_backward": hook})()


@functools.cache
def _observe_ooms() -> None:
    torch._C._cuda_attach_out_of_memory_observer(_native.on_out_of_memory)  # type: ignore[attr-defined]


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also for an error that was raised from one."""
    return any(
        isinstance(one, torch.cuda.OutOfMemoryError)
        or (isinstance(one, RuntimeError) and "DefaultCPUAllocator" in str(one))
        for one in (error, error and error.__cause__)
    )


def _ending(error: BaseException | None) -> object:
    if error is None or isinstance(error, SystemExit):
        return "Finished"
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted"
    return "OutOfMemory" if is_out_of_memory(error) else {"Exception": type(error).__name__}


def _environment(origin: str, capacity: int | None) -> dict[str, object]:
    try:
        private = [getpass.getuser()]
    except (KeyError, OSError):  # A container's user may have no name.
        private = []
    private += [
        platform.node(),
        platform.node().split(".")[0],
        os.path.basename(os.path.expanduser("~")),
    ]
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    return {
        "origin": origin,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda or "",
        "platform": f"{platform.system()} {platform.machine()}",
        "command": [printable(word) for word in sys.argv],
        "allocator_settings": printable(settings),
        "capacity": capacity,
        "private": [printable(name) for name in private],
    }


def _add_earlier_cpu_tensors() -> None:
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    with torch._C.DisableTorchFunction():
        plain = [tensor for tensor in tensors if _tensors.is_plain(type(tensor))]
        for tensor in plain + [grad for grad in map(_tensors.grad, plain) if grad is not None]:
            at = _tensors.address(tensor)
            # Storage that cannot be resized is NumPy's or a file's, and we would never see it freed.
            if (
                at
                and at[1]
                and tensor.is_cpu
                and (storage := tensor.untyped_storage()).resizable()
                and not storage.is_shared()
            ):
                dtype = str(tensor.dtype).removeprefix("torch.")
                _native.add_earlier_tensor(at[1], storage.nbytes(), _tensors.dims(tensor), dtype)
