"""Tells whether tensors have been written to, also through `.data`, which autograd does not count."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_DATA: Any = torch._C.TensorBase.data
_watches: dict[int, "weakref.WeakSet[Watch]"] = {}
"""By the id of a tensor."""


class Watch:
    """It keeps none of the tensors alive."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        watched = [one for one in tensors if not one.is_inference()]
        self._versions = {id(one): (weakref.ref(one), one._version) for one in watched}
        self._aliases: list[Tensor] = []
        self._has_new_data = False
        for key in self._versions:
            _watches.setdefault(key, weakref.WeakSet()).add(self)
        weakref.finalize(self, _forget, list(self._versions))

    def note(self, tensor: Tensor, alias: Tensor | None) -> None:
        """`alias` is what `.data` has given, or `None` if it has been assigned."""
        if self._versions[id(tensor)][0]() is tensor:  # A freed tensor's id may be used again.
            self._has_new_data |= alias is None
            self._aliases += [] if alias is None else [alias]

    def were_written_through_data(self) -> bool:
        return any(alias.is_inference() or alias._version for alias in self._aliases)

    def have_changed(self) -> bool:
        alive = ((reference(), version) for reference, version in self._versions.values())
        is_counted = any(one is not None and one._version != version for one, version in alive)
        return is_counted or self._has_new_data or self.were_written_through_data()


def _forget(keys: list[int]) -> None:
    for key in keys:
        if not any(_watches.get(key, ())):
            _watches.pop(key, None)


def get_data(tensor: Tensor) -> Any:
    alias = _DATA.__get__(tensor)
    for watch in list(_watches.get(id(tensor), ())):
        watch.note(tensor, alias)
    return alias


def set_data(tensor: Tensor, values: Tensor) -> None:
    _DATA.__set__(tensor, values)
    for watch in list(_watches.get(id(tensor), ())):
        watch.note(tensor, None)


def write_unseen(tensor: Tensor, values: Tensor) -> None:
    """Neither autograd nor a `Watch` counts this as a change."""
    _DATA.__get__(tensor).copy_(values)


def install() -> None:
    Tensor.data = property(get_data, set_data)  # type: ignore[assignment]
