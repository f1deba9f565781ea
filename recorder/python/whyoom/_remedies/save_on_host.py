"""`save-on-host`: what a model saves for backward waits in the host's memory."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from whyoom._remedies import calls, moving, notes

_LEAST_PART = 4
"""A view of less than one part in this many of its storage stays, as a batch of a dataset does."""


class _Copy:
    """A whole storage on the host. All views of it share one, and so keep their strides."""

    def __init__(self, tensor: Tensor) -> None:
        elements = tensor.untyped_storage().nbytes() // tensor.element_size()
        self.version, self.dtype, self._device = tensor._version, tensor.dtype, tensor.device
        self._host = moving.to_host(tensor.detach().as_strided((elements,), (1,), 0))
        self._on_gpu: Any = lambda: None

    def bring_back(self) -> Tensor:
        if (storage := self._on_gpu()) is not None:
            return torch.empty(0, dtype=self.dtype, device=self._device).set_(storage)
        whole = self._host.to(self._device, copy=True)
        self._on_gpu = weakref.ref(whole.untyped_storage())
        return whole


_copies = weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[_Copy]]()


def _is_worth_moving(tensor: Tensor) -> bool:
    """A weight would stay on the GPU anyway."""
    if not calls.is_plain(tensor) or tensor.is_conj() or tensor.is_neg():
        return False
    if tensor.nbytes <= moving.SMALLEST or isinstance(tensor._base, nn.Parameter):
        return False
    return _LEAST_PART * tensor.nbytes >= tensor.untyped_storage().nbytes()


def _pack(tensor: Tensor) -> tuple[Any, ...]:
    if not _is_worth_moving(tensor):
        return tensor.detach(), tensor._version
    storage = tensor.untyped_storage()
    copy = _copies[storage]() if storage in _copies else None
    if copy is None or (copy.version, copy.dtype) != (tensor._version, tensor.dtype):
        _copies[storage] = weakref.ref(copy := _Copy(tensor))
        notes.acted("save-on-host")
    return copy, tensor.shape, tensor.stride(), tensor.storage_offset()


def _unpack(packed: tuple[Any, ...]) -> Tensor:
    saved, *details = packed
    if isinstance(saved, _Copy):
        return saved.bring_back().as_strided(*details)
    if saved._version != details[0]:  # With hooks, autograd no longer checks this itself.
        raise notes.Unsupported("a tensor that backward needs has been changed in place")
    return saved  # type: ignore[no-any-return]


def _call(original: Any, module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    if not (calls.is_outermost() and torch.is_grad_enabled()) or calls.is_checkpointed_by_program():
        return original(module, *arguments, **keywords)
    with saved_tensors_hooks(_pack, _unpack):
        return original(module, *arguments, **keywords)


def install() -> None:
    calls.wrap(_call)
