"""The two sources of a recording's events: the native hooks, and PyTorch's own memory history."""

import contextlib
import functools
import gc
import inspect
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch

from whyoom import _native
from whyoom._record import cuda_allocator, native_hooks
from whyoom._search import tensor_info

HISTORY_ENTRIES = 500_000
"""Far more than the half second between two drains brings."""
_CAN_CLEAR = (
    "clear_history" in inspect.signature(torch.cuda.memory._record_memory_history_impl).parameters
)
_SWITCHES = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")


class Backend:
    origin: str
    sees_reads = False

    def start(self, from_the_start: bool) -> None:
        """The recording has begun, perhaps long after the program."""

    def watch_cuda(self) -> None:
        """CUDA is initialized."""

    def catch_up(self) -> bool:
        """A search is about to ask which blocks are alive. Returns whether that is known."""
        return True

    def counts_disagree(self) -> bool:
        """Whether its totals are not torch's own."""
        return False

    def finish(self) -> None:
        """The recording is about to end."""

    def detach(self) -> None:
        """The recording has ended, or this is a forked child."""

    def stop(self) -> None:
        """The recording has ended."""


class Hooks(Backend):
    origin = "Hooks"

    def __init__(self) -> None:
        self.sees_reads = native_hooks.sees_reads()
        self._check = cuda_allocator.CountCheck()

    def counts_disagree(self) -> bool:
        return self._check.fails()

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
    """PyTorch has one history. While the program uses it, it is left as the program has set it."""

    origin = "History"

    def __init__(self) -> None:
        self._is_programs = (
            cuda_allocator.is_in_use() and getattr(torch._C, "_cuda_isHistoryEnabled", bool)()
        )
        self._is_switching = False
        self._switches = {
            name: getattr(torch._C, name) for name in _SWITCHES if hasattr(torch._C, name)
        }

    def start(self, from_the_start: bool) -> None:
        for name, switch in self._switches.items():
            setattr(torch._C, name, functools.partial(self._program_switches, switch))

    def _program_switches(self, switch: Callable[..., None], enabled: Any, *rest: Any) -> None:
        if self._is_switching:
            return switch(enabled, *rest)
        if not (self._is_programs and enabled):
            self._read()
            self._switch_off()
        self._is_programs = True
        switch(enabled, *rest)
        self._is_programs = bool(enabled)
        self.watch_cuda()

    @contextlib.contextmanager
    def _switching(self) -> Iterator[None]:
        self._is_switching = True
        try:
            yield
        finally:
            self._is_switching = False

    def watch_cuda(self, **options: Any) -> None:
        if not self._is_programs:
            with self._switching():
                torch.cuda.memory._record_memory_history(
                    stacks="python", context="alloc", max_entries=HISTORY_ENTRIES, **options
                )

    def _switch_off(self) -> None:
        if not self._is_programs and cuda_allocator.is_in_use():
            with self._switching():
                torch.cuda.memory._record_memory_history(enabled=None)

    def _read(self) -> None:
        if cuda_allocator.is_in_use():
            _native.add_snapshot(pickle.dumps(torch.cuda.memory._snapshot()))

    def catch_up(self) -> bool:
        """Records the history since the last time, and clears it."""
        if not self._is_programs and cuda_allocator.is_in_use():
            snapshot = torch.cuda.memory._snapshot()
            if _CAN_CLEAR:  # Such a torch must be switched off on the thread that switched it on.
                self.watch_cuda(clear_history=True)
            else:
                self._switch_off()
                self.watch_cuda()
            _native.add_snapshot(pickle.dumps(snapshot))
        return not self._is_programs

    def finish(self) -> None:
        if self._is_programs:
            self._read()

    def detach(self) -> None:
        for name, switch in self._switches.items():
            setattr(torch._C, name, switch)

    def stop(self) -> None:
        self._switch_off()


def choose(say: Callable[[str], None], obstacle: str | None) -> Backend:
    if not (obstacle := obstacle or native_hooks.obstacle()):
        return Hooks()
    say(f"using {native_hooks.fallback(obstacle)}")
    return History()


def add_present_cuda_state() -> None:
    if cuda_allocator.is_in_use():
        _native.add_snapshot(pickle.dumps({"segments": torch.cuda.memory_snapshot()}))


def _add_present_cpu_state() -> None:
    tensors = _native.instances(torch.Tensor)
    with torch._C.DisableTorchFunction():
        plain = [tensor for tensor in tensors if tensor_info.is_plain(type(tensor))]
        for tensor in plain + [grad for grad in map(tensor_info.grad, plain) if grad is not None]:
            at = tensor_info.address(tensor)
            # Storage that cannot be resized is NumPy's or a file's, and we would never see it freed.
            if (
                at
                and at[1]
                and tensor.is_cpu
                and (storage := tensor.untyped_storage()).resizable()
                and not storage.is_shared()
            ):
                size, dims = storage.nbytes(), tensor_info.dims(tensor)
                _native.add_earlier_tensor(at[1], size, dims, tensor_info.dtype(tensor))
