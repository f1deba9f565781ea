"""Measures a loader's batches, and keeps the largest."""

import contextlib
import copy
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch

MOST_KEPT = 3
"""A batch may be largest in its audio and another in its labels. This many such are rehearsed."""
_LONGEST_RECORD = 8
"""A batch that is a list up to this long has fields, as `[images, labels]` does. A longer one, or
one inside another, has rows."""
_DEEPEST = 4

Shape = tuple[int, ...]
Field = tuple[object, ...]
"""The keys that lead to a part of a batch, such as `("labels",)`."""


def _shape(value: Any) -> Shape | None:
    """The size of an array, an image, a text or a list of numbers. None for anything else."""
    numpy, images = sys.modules.get("numpy"), sys.modules.get("PIL.Image")
    if isinstance(value, torch.Tensor):
        return (value.numel(),) if value.is_nested else tuple(value.shape)
    if numpy and isinstance(value, numpy.ndarray):
        return tuple(value.shape)
    if images and isinstance(value, images.Image):
        return tuple(value.size)
    is_numbers = isinstance(value, list) and value and isinstance(value[0], int | float)
    return (len(value),) if is_numbers or isinstance(value, str) else None


def _parts(value: Any, field: Field = ()) -> Iterator[tuple[Field, Shape, Any]]:
    if (shape := _shape(value)) is not None:
        yield field, shape, value
    elif len(field) >= _DEEPEST or isinstance(value, type | torch.nn.Module):
        return
    elif isinstance(value, list | tuple):
        has_fields = not field and len(value) <= _LONGEST_RECORD
        for index, item in enumerate(value):
            yield from _parts(item, (*field, index if has_fields else None))
    else:
        entries = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for key, item in entries.items():
            yield from _parts(item, (*field, key))


def _measures(shapes: list[Shape]) -> dict[str, int]:
    """For one field: its elements once its rows are padded alike, and its longest side.

    The second matters where batches are filled up to a number of tokens, since attention grows with
    the square of the length.
    """
    padded = [max(sides) for sides in zip_longest(*shapes, fillvalue=1)]
    return {"elements": len(shapes) * math.prod(padded), "side": max(padded[1:] or padded or [1])}


def unshared(batch: Any) -> Any:
    """A copy with the same tensors, since a program may pop a batch's entries or replace them."""
    with contextlib.suppress(Exception):  # A class that cannot be copied is served as it is.
        return copy.deepcopy(batch, {id(part): part for _, _, part in _parts(batch)})
    return batch


@dataclass
class Largest:
    batch: Any
    size: int
    shape: Shape
    """That of its largest part."""


class Batches:
    """All the batches of one pass over a loader."""

    def __init__(self) -> None:
        self.count = 0
        self.sizes_vary = False
        self._largest: dict[tuple[Field, str], Largest] = {}
        self._last: dict[tuple[Field, str], int] = {}
        self._last_differs = False

    def add(self, batch: Any, is_run: bool) -> None:
        """A batch on the GPU is not kept if the program runs it, which would delay its freeing."""
        parts = list(_parts(batch))
        fields: dict[Field, list[Shape]] = {}
        for field, shape, _ in parts:
            fields.setdefault(field, []).append(shape)
        sizes = {
            (field, name): size
            for field, shapes in fields.items()
            for name, size in _measures(shapes).items()
        }
        # An epoch's last batch may be short, so a smaller one counts only once another follows.
        larger = [key for key, size in sizes.items() if size > self._size(key)]
        self.sizes_vary |= self._last_differs or (self.count > 0 and bool(larger))
        self._last_differs = self.count > 0 and sizes != self._last
        self.count, self._last = self.count + 1, sizes
        if larger:
            is_on_gpu = any(isinstance(part, torch.Tensor) and part.is_cuda for _, _, part in parts)
            kept = None if is_run and is_on_gpu else unshared(batch)
            shape = max((shape for _, shape, _ in parts), key=math.prod)
            self._largest |= {key: Largest(kept, sizes[key], shape) for key in larger}

    def _size(self, key: tuple[Field, str]) -> int:
        return self._largest[key].size if key in self._largest else -1

    def take_largest(self) -> list[Largest]:
        """The batches that are largest in some way, the one with the most elements first."""
        by_size = sorted(self._largest.values(), key=lambda one: -one.size)
        distinct = {id(one.batch): one for one in by_size if one.batch is not None}
        self._largest = {}
        return list(distinct.values())[:MOST_KEPT] if self.sizes_vary else []
