"""In a program that `whyoom fix --verify` reruns: seeds it, and lists its results.

Each line of the list is the JSON of an `Observation` in `cli/src/fix/compare.rs`.
"""

import contextlib
import itertools
import json
import logging
import os
import random
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from whyoom._import_hook import when_imported
from whyoom._patching import replace

_SAMPLED_VALUES = 32
"""A tensor is compared by about this many of its values, and by its mean."""
_numbers = itertools.count(1)


def seed() -> None:
    """Runs that are compared must draw the same data."""
    random.seed(0)
    when_imported("numpy.random")(lambda module: module.seed(0))


def after_torch(folder: Path, is_virtual: bool) -> None:
    import torch

    observer = _Observer(folder / "observations", is_virtual)
    replace(torch.autograd, "backward", observer.backward)
    replace(torch, "save", observer.save)
    replace(torch.Tensor, "numpy", observer.export)
    replace(logging.Logger, "callHandlers", observer.log)
    # A copy of a module, such as a moving average, is made without `__init__`.
    for method in ("__init__", "__setstate__"):
        replace(torch.nn.Module, method, observer.make_module)


class _Observer:
    """Each public method is a wrapper for `patching.replace`."""

    def __init__(self, listing: Path, is_virtual: bool) -> None:
        self._listing, self._is_virtual, self._process = listing, is_virtual, os.getpid()

    def _list(self, **observation: object) -> None:
        with self._listing.open("a") as file:
            file.write(json.dumps(observation) + "\n")

    def _has_values(self, tensor: Any) -> bool:
        """Whether it is a floating-point tensor of this process, with values that are not made
        up."""
        import torch

        is_plain = (
            type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        )
        if (
            not is_plain
            or tensor.is_meta
            or not tensor.is_floating_point()
            or os.getpid() != self._process
        ):
            return False
        if not (self._is_virtual and tensor.is_cuda):
            return True
        from whyoom._virtual import values

        return not values.is_made_up(tensor)

    def backward(self, original: Callable[..., None], roots: Any, *rest: Any, **more: Any) -> None:
        for root in roots if isinstance(roots, list | tuple) else [roots]:
            if self._has_values(root):
                self._list(Loss=repr(root.detach().sum().item()))
        original(roots, *rest, **more)

    def make_module(
        self, original: Callable[..., None], module: Any, *rest: Any, **more: Any
    ) -> None:
        """A module's weights are listed when it is freed, or at exit. Reading them any earlier
        would count as a use, and change the findings."""
        original(module, *rest, **more)
        name = f"{type(module).__name__} (module {next(_numbers)})"
        weakref.finalize(
            module, partial(self._list_weights, name), module._parameters, module._buffers
        )

    def _list_weights(self, module: str, *groups: dict[str, Any]) -> None:
        for name, tensor in (item for group in groups for item in group.items()):
            if self._has_values(tensor):
                self._list(Weights=[f"`{name}` in {module}", _sample(tensor)])

    def log(
        self, original: Callable[..., None], logger: logging.Logger, record: logging.LogRecord
    ) -> None:
        """Lists messages apart from standard error, where they are mixed with warnings and progress
        bars."""
        if record.levelno == logging.INFO and not self._is_virtual:
            with contextlib.suppress(TypeError, ValueError):  # `logging` forgives a bad format.
                self._list(Logged=record.getMessage())
        original(logger, record)

    def export(self, original: Callable[..., Any], value: Any, *rest: Any, **more: Any) -> Any:
        from torch.utils._pytree import tree_leaves

        for tensor in filter(self._has_values, tree_leaves(value)):
            self._list(Exported=_sample(tensor))
        return original(value, *rest, **more)

    def save(self, original: Callable[..., Any], obj: Any, *rest: Any, **more: Any) -> Any:
        """`obj` is `torch.save`'s own name for it, which a caller may use."""
        return self.export(original, obj, *rest, **more)


def _sample(tensor: Any) -> list[str]:
    flat = tensor.detach().reshape(-1)
    values = flat[:: max(1, len(flat) // _SAMPLED_VALUES)].tolist()
    return list(map(repr, [*values, flat.float().mean().item()]))
