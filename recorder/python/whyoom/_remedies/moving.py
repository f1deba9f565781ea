"""Copies large tensors between the GPU and the host, and tells who else refers to one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C
SMALLEST = 1 << 16
"""Tensors of up to this many bytes are not worth a transfer."""

before_download: list[Callable[[Tensor], None]] = []
"""A rehearsal adds a function here, so that the host's copies take no real memory."""


def to_host(tensor: Tensor) -> Tensor:
    for callback in before_download:
        callback(tensor)
    return tensor.to("cpu", copy=True)


def _storage_users(tensor: Tensor) -> int:
    return int(_C._storage_Use_Count(tensor.untyped_storage()._cdata))


@functools.cache
def _users_of_a_new_tensor() -> tuple[int, int]:
    new = torch.empty(0, device="cpu")
    return new._use_count(), _storage_users(new)


def has_aliases(tensor: Tensor) -> bool:
    """Whether another tensor, such as a view, shares its memory."""
    return _storage_users(tensor) > _users_of_a_new_tensor()[1]


def is_held_by_torch(tensor: Tensor) -> bool:
    """Whether a graph, a running operator or other C++ code holds this very tensor."""
    return tensor._use_count() > _users_of_a_new_tensor()[0]
