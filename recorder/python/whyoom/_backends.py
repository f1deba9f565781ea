"""The two sources of a recording's events: the native hooks, and PyTorch's own memory history."""

import gc
import pickle
from collections.abc import Callable
from itertools import compress, repeat

import torch

from whyoom import _hooks, _native, _tensors

HISTORY_ENTRIES = 500_000
"""Far more than the half second between two drains brings."""


class Backend:
    origin: str
    sees_reads = False

    def start(self, from_the_start: bool) -> None:
        """The recording has begun, perhaps long after the program."""

    def watch_cuda(self) -> None:
        """CUDA is initialized."""

    def catch_up(self) -> None:
        """A search is about to ask which blocks are alive."""

    def detach(self) -> None:
        """The recording has ended, or this is a forked child."""

    def stop(self) -> None:
        """The recording has ended."""


class Hooks(Backend):
    origin = "Hooks"

    def __init__(self) -> None:
        self.sees_reads = _hooks.sees_reads()

    def start(self, from_the_start: bool) -> None:
        gc.callbacks.append(_native.on_collection)
        if not from_the_start:
            _add_present_cpu_state()

    def watch_cuda(self) -> None:
        _native.attach_to_cuda_allocator()

    def detach(self) -> None:
        if _native.on_collection in gc.callbacks:
            gc.callbacks.remove(_native.on_collection)


class History(Backend):
    origin = "History"

    def watch_cuda(self) -> None:
        torch.cuda.memory._record_memory_history(
            stacks="python", context="alloc", max_entries=HISTORY_ENTRIES
        )

    def catch_up(self) -> None:
        """Records the history since the last time, and clears it."""
        if torch.cuda.is_initialized():
            snapshot = torch.cuda.memory._snapshot()
            self.stop()
            self.watch_cuda()
            _native.add_snapshot(pickle.dumps(snapshot))

    def stop(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.memory._record_memory_history(enabled=None)


def choose(say: Callable[[str], None]) -> Backend:
    if obstacle := _hooks.obstacle():
        say(f"using PyTorch's memory history, because {obstacle}. It leaves out {_hooks.LEFT_OUT}.")
        return History()
    return Hooks()


def add_present_cuda_state() -> None:
    if torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native":
        _native.add_snapshot(pickle.dumps({"segments": torch.cuda.memory_snapshot()}))


def _add_present_cpu_state() -> None:
    objects = gc.get_objects()
    tensors = compress(objects, map(issubclass, map(type, objects), repeat(torch.Tensor)))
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
                size, dims = storage.nbytes(), _tensors.dims(tensor)
                _native.add_earlier_tensor(at[1], size, dims, _tensors.dtype(tensor))
