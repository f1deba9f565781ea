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

from whyoom._virtual import values

MOST_KEPT = 4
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


def _attributes(value: Any) -> Mapping[str, Any]:
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return {**slots, **getattr(value, "__dict__", {})}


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
        entries = value if isinstance(value, Mapping) else _attributes(value)
        for key, item in entries.items():
            yield from _parts(item, (*field, key))


def _measures(parts: list[tuple[Shape, Any]]) -> dict[str, int]:
    """The ways in which one field of a batch can be large, once its rows are padded alike.

    Attention grows with the square of the length, so where batches are filled up to a number of
    tokens, neither the fullest nor the longest need be the worst.
    """
    padded = [max(sides) for sides in zip_longest(*(shape for shape, _ in parts), fillvalue=1)]
    elements, side = len(parts) * math.prod(padded), max(padded[1:] or padded or [1])
    filled = max(_longest_unpadded(part) for _, part in parts)
    return {"elements": elements, "side": side, "square": elements * side, "filled": filled}


def _longest_unpadded(part: Any) -> int:
    """For ids or a mask. A program may get rows that are all padded alike, and trim them itself."""
    is_dense = (
        isinstance(part, torch.Tensor) and part.layout == torch.strided and not part.is_nested
    )
    if not (is_dense and part.is_cpu and part.dim() == 2 and part.dtype in values.MASK_TYPES):
        return 0
    return max(part.count_nonzero(dim=1).tolist(), default=0)


def unshared(batch: Any) -> Any:
    """A copy with the same data. A program may pop a batch's entries, or call `unsqueeze_` on them."""

    def alias(part: Any) -> Any:
        return part.detach() if type(part) is torch.Tensor and not part.requires_grad else part

    with contextlib.suppress(Exception):  # A class that cannot be copied is served as it is.
        return copy.deepcopy(batch, {id(part): alias(part) for _, _, part in _parts(batch)})
    return batch


@dataclass
class Largest:
    batch: Any
    size: int
    elements: int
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
        fields: dict[Field, list[tuple[Shape, Any]]] = {}
        for field, shape, part in parts:
            fields.setdefault(field, []).append((shape, part))
        sizes = {
            (field, name): size
            for field, its_parts in fields.items()
            for name, size in _measures(its_parts).items()
        }
        # An epoch's last batch may be short, so a smaller one counts only once another follows.
        larger = [key for key, size in sizes.items() if size > self._size(key)]
        self.sizes_vary |= self._last_differs or (self.count > 0 and bool(larger))
        self._last_differs = self.count > 0 and sizes != self._last
        self.count, self._last = self.count + 1, sizes
        if larger:
            is_on_gpu = any(isinstance(part, torch.Tensor) and part.is_cuda for _, _, part in parts)
            kept = None if is_run and is_on_gpu else unshared(batch)
            elements = sum(sizes[field, "elements"] for field in fields)
            shape = max((shape for _, shape, _ in parts), key=math.prod)
            self._largest |= {key: Largest(kept, sizes[key], elements, shape) for key in larger}

    def _size(self, key: tuple[Field, str]) -> int:
        return self._largest[key].size if key in self._largest else 0

    def take_largest(self) -> list[Largest]:
        """The batches that are largest in some way, the one with the most elements first."""
        by_size = sorted(self._largest.values(), key=lambda one: -one.elements)
        distinct = {id(one.batch): one for one in by_size if one.batch is not None}
        self._largest = {}
        return list(distinct.values())[:MOST_KEPT] if self.sizes_vary else []
