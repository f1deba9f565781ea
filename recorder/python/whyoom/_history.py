"""PyTorch's own record of CUDA memory: the fallback, and the state before a recording began."""

import pickle

import torch

from whyoom import _native

ENTRIES = 500_000
"""Far more than the half second between two drains brings."""


def begin() -> None:
    torch.cuda.memory._record_memory_history(stacks="python", context="alloc", max_entries=ENTRIES)


def end() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.memory._record_memory_history(enabled=None)


def drain() -> None:
    """Records the history since the last drain, and clears it."""
    if torch.cuda.is_initialized():
        snapshot = torch.cuda.memory._snapshot()
        end()
        begin()
        _native.add_snapshot(pickle.dumps(snapshot))


def add_present_state() -> None:
    if torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native":
        _native.add_snapshot(pickle.dumps({"segments": torch.cuda.memory_snapshot()}))
