"""Estimates the host memory in the containers and arrays that a search has met, from samples."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from time import thread_time
from typing import Any

import torch

from whyoom import _native
from whyoom._record import cuda_allocator, facts
from whyoom._search import tensor_info
from whyoom._search.objects import array_base, attributes, is_array, is_atom, slots
from whyoom._search.search import Search
from whyoom._source.index import SourceIndex

SMALLEST = 1 << 20
MOST_HOLDERS = 8
"""Only the largest holders are recorded, and none below `SMALLEST` bytes."""
_LARGEST = 1 << 44
"""An estimate is cut to this, so that their sum stays within what a trace's reader accepts."""
_DEEPEST = 4
_SAMPLED = 4
"""Inside an item, this many entries of each container are measured, down to `_DEEPEST` levels."""
_MOST_PARTS = 32
"""At most this many objects of one item are measured. An item with more is probably part of the
program's machinery, and not data."""
_CONTAINERS: tuple[Any, ...] = (list, tuple, set, frozenset)


def holders(search: Search, sources: SourceIndex, deadline: float) -> list[dict[str, object]]:
    """The largest containers, as the JSON of `whyoom_trace::HostHolder`."""
    weighed, lenders = [], _lenders(search)
    for holding, sample in sorted(search.containers, key=lambda pair: -(pair[0].length or 1)):
        if thread_time() > deadline:
            break
        with contextlib.suppress(Exception):  # An odd item skips only its container.
            if (size := int(_mean_bytes(sample, lenders) * (holding.length or 1))) >= SMALLEST:
                weighed.append((size, holding))
    weighed.sort(key=lambda pair: -pair[0])
    return [
        {
            "path": facts.of_path(holding.path),
            "writes": facts.of_lines(sources.lines(search.targets(holding))),
            "bytes": min(size, _LARGEST),
            "length": holding.length,
            "max_length": holding.max_length,
        }
        for size, holding in weighed[:MOST_HOLDERS]
    ]


def pinned_bytes() -> int | None:
    """The page-locked host memory that torch has allocated, if this torch can tell."""
    has_figure = cuda_allocator.is_in_use() and hasattr(torch.cuda, "host_memory_stats")
    return torch.cuda.host_memory_stats().get("allocated_bytes.current") if has_figure else None


def _lenders(search: Search) -> list[range]:
    """The addresses of the large arrays that were met outside containers.

    A tensor from `torch.from_numpy` does not tell which array has its memory, but its address does.
    """
    found = []
    for holding, (array, *_) in search.containers:
        if holding.container is None and is_array(array) and not is_array(array_base(array)):
            ndarray = sys.modules["numpy"].ndarray
            if (size := ndarray.nbytes.__get__(array)) >= SMALLEST:
                start = ndarray.__array_interface__.__get__(array)["data"][0]
                found.append(range(start, start + size))
    return found


def _mean_bytes(sample: list[Any], lenders: list[range]) -> float:
    """The size of an average item. An object that two items share is left out, since it does not
    grow with their number. So is a tensor whose memory is one of the `lenders`'."""
    parts = [part for item in sample for part in islice(_parts(item, 1.0, 0), _MOST_PARTS)]
    counts = Counter(key for key, _ in parts)
    own = ((key, size) for key, size in parts if not any(key in lent for lent in lenders))
    return sum(size for key, size in own if counts[key] == 1) / len(sample)


def _parts(value: Any, times: float, depth: int) -> Iterator[tuple[int, float]]:
    """The address and the bytes of each object in `value`.

    `value` may be a sample that stands for several like it, and the bytes are multiplied by that
    many `times`.
    """
    kind = type(value)
    if is_atom(value) or kind is bytearray:
        yield id(value), times * sys.getsizeof(value)
    elif is_array(value):
        base = array_base(value)
        if base is None:
            yield id(value), times * sys.modules["numpy"].ndarray.__sizeof__(value)
        else:
            yield from _parts(base, times, depth)
    elif issubclass(kind, torch.Tensor):
        at = tensor_info.address(value) if tensor_info.is_plain(kind) else None
        # Only a CPU tensor that the hooks have not recorded. The others are in the trace already.
        if at and at[0] < 0 < at[1] and _native.is_unseen(at):
            yield at[1], times * tensor_info.visible_bytes(value)
    elif depth < _DEEPEST and not issubclass(kind, (type, type(sys), torch.nn.Module)):
        base = next((base for base in (dict, *_CONTAINERS) if issubclass(kind, base)), None)
        if base is None:
            items = [*attributes(value).values(), *(item for _, item in slots(value))]
            length = len(items)
        else:
            length = base.__len__(value)
            items = list(
                islice(dict.values(value) if base is dict else base.__iter__(value), _SAMPLED)
            )
        yield id(value), times * (object.__sizeof__(value) + 8 * length)
        for item in items:
            yield from _parts(item, times * length / len(items), depth + 1)
