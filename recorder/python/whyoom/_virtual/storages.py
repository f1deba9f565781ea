"""Keeps data about storages by their addresses, and forgets it when a storage is freed.

`untyped_storage()` gives a storage a second owner for good, and autograd then no longer adds
gradients to it in place, which would change the allocations. So it is called only for small tensors
and for weights. A storage's size is read from its C++ object instead.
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
    """The offset of the size in a `StorageImpl`, found by looking for a sample's unusual size."""
    sample = torch.empty(7919, dtype=torch.uint8, device="cpu")
    words = (ctypes.c_int64 * 10).from_address(address(sample))
    return list(words).index(sample.numel()) * ctypes.sizeof(ctypes.c_int64)


def size(tensor: Tensor) -> int:
    """The size of the tensor's whole storage, in bytes."""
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


mapped_files = weakref.WeakSet[torch.UntypedStorage]()
"""Checkpoints that are mapped into memory. A tensor from one has a storage of its own inside it."""


def is_mapped(tensor: Tensor) -> bool:
    at = tensor.data_ptr()
    return any(0 <= at - file.data_ptr() < file.nbytes() for file in list(mapped_files))
