"""Knows storages by address, and forgets each as it dies.

Asking a tensor for its storage gives that a second owner for good, and autograd then no longer
adds gradients to it in place. So only small storages, and weights, are ever asked for.
"""

import ctypes
import functools
import weakref
from typing import Generic, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")
address = torch._C._storage_address  # type: ignore[attr-defined]


@functools.cache
def _size_offset() -> int:
    """Where a `StorageImpl` has its size."""
    sample = torch.empty(7919, dtype=torch.uint8, device="cpu")
    words = (ctypes.c_int64 * 10).from_address(address(sample))
    return list(words).index(sample.numel()) * ctypes.sizeof(ctypes.c_int64)


def size(tensor: Tensor) -> int:
    """The bytes of its whole storage."""
    return ctypes.c_int64.from_address(address(tensor) + _size_offset()).value


class ByStorage(Generic[Value]):
    def __init__(self) -> None:
        self._entries: dict[int, tuple[object, Value]] = {}

    def get(self, tensor: Tensor) -> Value | None:
        entry = self._entries.get(address(tensor))
        return entry[1] if entry else None

    def set(self, storage: torch.UntypedStorage, value: Value) -> None:
        key, entries = storage._cdata, self._entries
        entries[key] = weakref.ref(storage, lambda _: entries.pop(key, None)), value
