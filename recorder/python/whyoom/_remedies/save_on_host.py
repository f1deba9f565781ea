"""`save-on-host`: what a model saves for backward waits in the host's memory."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdKeyDictionary

from whyoom._remedies import calls, moving, notes, writes

_LEAST_PART = 4
"""A view of less than one part in this many of its storage stays, as a batch of a dataset does."""


class _Copy:
    """A tensor's whole storage on the host. All its views share one, and so keep their strides."""

    def __init__(self, tensor: Tensor, base: Tensor) -> None:
        elements = tensor.untyped_storage().nbytes() // tensor.element_size()
        self.dtype, self._device = tensor.dtype, tensor.device
        self.watch = writes.Watch([base, tensor])
        self._host = moving.to_host(tensor.detach().as_strided((elements,), (1,), 0))
        self._on_gpu: Any = lambda: None

    def bring_back(self) -> Tensor:
        if (storage := self._on_gpu()) is not None:
            return torch.empty(0, dtype=self.dtype, device=self._device).set_(storage)
        whole = self._host.to(self._device, copy=True)
        self._on_gpu = weakref.ref(whole.untyped_storage())
        return whole


_copies: Any = WeakIdKeyDictionary()
"""A weak reference to the latest copy of each tensor that is no view."""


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
    base = tensor if tensor._base is None else tensor._base
    copy = _copies[base]() if base in _copies else None
    if copy is None or copy.dtype != tensor.dtype or copy.watch.have_changed():
        _copies[base] = weakref.ref(copy := _Copy(tensor, base))
        notes.acted("save-on-host")
    return copy, tensor.shape, tensor.stride(), tensor.storage_offset()


def _unpack(packed: tuple[Any, ...]) -> Tensor:
    saved, *details = packed
    is_copy = isinstance(saved, _Copy)
    # With hooks, autograd no longer checks the version itself.
    if saved.watch.were_written_through_data() if is_copy else saved._version != details[0]:
        raise notes.Unsupported("`--with save-on-host`: a saved tensor has been changed in place")
    return saved.bring_back().as_strided(*details) if is_copy else saved  # type: ignore[no-any-return]


def _call(original: Any, module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    is_wanted = calls.is_outermost() and torch.is_grad_enabled() and not calls.in_transform()
    if not is_wanted or calls.is_checkpointed_by_program():
        return original(module, *arguments, **keywords)
    with saved_tensors_hooks(_pack, _unpack):
        return original(module, *arguments, **keywords)


def install() -> None:
    calls.wrap(_call)
