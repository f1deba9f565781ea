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
"""The size of PyTorch's history. It is read twice a second, and a program adds far fewer
meanwhile."""
_CAN_CLEAR = (
    "clear_history" in inspect.signature(torch.cuda.memory._record_memory_history_impl).parameters
)
"""Whether the history can be emptied without switching it off, as in newer versions of torch."""
_SWITCHES = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")
"""The functions through which a program switches the history on or off."""


class Backend:
    """A source of events. The session calls these methods at the moments that they describe."""

    origin: str
    """The name of a `whyoom_trace::Origin`."""
    sees_reads = False

    def start(self, from_the_start: bool) -> None:
        """The recording has begun. Unless it is `from_the_start`, some tensors may exist
        already."""

    def watch_cuda(self) -> None:
        """CUDA is initialized."""

    def catch_up(self) -> bool:
        """A search is about to ask which blocks are alive. Returns whether that is known."""
        return True

    def counts_disagree(self) -> bool:
        """Whether its totals of CUDA memory differ from those that torch reports."""
        return False

    def finish(self) -> None:
        """The recording is about to end."""

    def detach(self) -> None:
        """Undoes the changes to Python and torch. This is called in a forked child too."""

    def stop(self) -> None:
        """The recording has ended, and `detach` has been called."""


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
    """Reads PyTorch's own memory history, for where the native hooks do not work.

    A process has only one history. While the program uses it for itself, whyoom leaves its settings
    and its contents alone.
    """

    origin = "History"

    def __init__(self) -> None:
        self._program_uses_it = (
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
        """Stands in for each of `_SWITCHES`, to hand the history to the program and take it
        back."""
        if self._is_switching:
            return switch(enabled, *rest)
        if not (self._program_uses_it and enabled):
            self._read()
            self._switch_off()
        self._program_uses_it = True
        switch(enabled, *rest)
        self._program_uses_it = bool(enabled)
        self.watch_cuda()

    @contextlib.contextmanager
    def _switching(self) -> Iterator[None]:
        """Marks whyoom's own calls of `_SWITCHES`, which must not be taken for the program's."""
        self._is_switching = True
        try:
            yield
        finally:
            self._is_switching = False

    def watch_cuda(self, **options: Any) -> None:
        if not self._program_uses_it:
            with self._switching():
                torch.cuda.memory._record_memory_history(
                    stacks="python", context="alloc", max_entries=HISTORY_ENTRIES, **options
                )

    def _switch_off(self) -> None:
        if not self._program_uses_it and cuda_allocator.is_in_use():
            with self._switching():
                torch.cuda.memory._record_memory_history(enabled=None)

    def _read(self) -> None:
        if cuda_allocator.is_in_use():
            _native.add_snapshot(pickle.dumps(torch.cuda.memory._snapshot()))

    def catch_up(self) -> bool:
        """Records the history since the last time, and clears it."""
        if not self._program_uses_it and cuda_allocator.is_in_use():
            snapshot = torch.cuda.memory._snapshot()
            # A torch that can clear its history lets only the thread that switched it on switch it
            # off, and this is another thread.
            if _CAN_CLEAR:
                self.watch_cuda(clear_history=True)
            else:
                self._switch_off()
                self.watch_cuda()
            _native.add_snapshot(pickle.dumps(snapshot))
        return not self._program_uses_it

    def finish(self) -> None:
        if self._program_uses_it:
            self._read()

    def detach(self) -> None:
        for name, switch in self._switches.items():
            setattr(torch._C, name, switch)

    def stop(self) -> None:
        self._switch_off()


def choose(say: Callable[[str], None], obstacle: str | None) -> Backend:
    """The native hooks, unless there is an `obstacle` to them or they find one."""
    if not (obstacle := obstacle or native_hooks.obstacle()):
        return Hooks()
    say(f"using {native_hooks.fallback(obstacle)}")
    return History()


def add_present_cuda_state() -> None:
    """Records the CUDA memory that was allocated before the recording began."""
    if cuda_allocator.is_in_use():
        _native.add_snapshot(pickle.dumps({"segments": torch.cuda.memory_snapshot()}))


def _add_present_cpu_state() -> None:
    """Records the CPU tensors that were allocated before the recording began."""
    tensors = _native.instances(torch.Tensor)
    with torch._C.DisableTorchFunction():
        plain = [tensor for tensor in tensors if tensor_info.is_plain(type(tensor))]
        for tensor in plain + [grad for grad in map(tensor_info.grad, plain) if grad is not None]:
            at = tensor_info.address(tensor)
            # A storage that cannot be resized belongs to NumPy or to a file, so the hooks would
            # never see it freed.
            if (
                at
                and at[1]
                and tensor.is_cpu
                and (storage := tensor.untyped_storage()).resizable()
                and not storage.is_shared()
            ):
                size, dims = storage.nbytes(), tensor_info.dims(tensor)
                _native.add_earlier_tensor(at[1], size, dims, tensor_info.dtype(tensor))
