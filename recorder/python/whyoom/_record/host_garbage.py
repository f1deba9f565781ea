"""Weighs the bytes, strings and arrays that only reference cycles keep in the host's memory."""

import gc
import sys
from collections import Counter
from typing import Any

from whyoom import _native
from whyoom._record import facts, host_memory
from whyoom._search import garbage
from whyoom._search.objects import array_base, is_array, is_atom
from whyoom._source.index import SourceIndex

_WORTH_A_LOOK = 16 << 20
"""The heap is looked through only once the process's peak has risen by this much more."""
_DEEPEST = 4


class HostGarbage:
    def __init__(self, sources: SourceIndex) -> None:
        self._sources = sources
        self._looked_at = _peak_resident()

    def look(self) -> dict[str, object] | None:
        """The JSON of a `whyoom_trace::HostSearch`, whose one holder is the commonest cycle."""
        if (peak := _peak_resident()) < self._looked_at + _WORTH_A_LOOK:
            return None
        self._looked_at = peak
        found = {id(one): one for one in _native.garbage(object, 2, garbage.USUAL)}
        if (size := _bytes_kept_by(found)) < host_memory.SMALLEST:
            return None
        starts = next(filter(None, garbage.cycles(found)), None)
        if starts is None:
            return None
        [((root, target), count)] = Counter(start[1:] for start in starts).most_common(1)
        holder = {
            "path": facts.of_path(root),
            "writes": facts.of_lines(self._sources.lines([target] if target else [])),
            "bytes": size,
            "length": count,
        }
        return {"position": _native.position(), "holders": [holder]}


def _peak_resident() -> int:
    if sys.platform != "linux":
        return 0
    import resource

    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _bytes_kept_by(found: dict[int, Any]) -> int:
    """The collector does not track plain data, so that is followed here, one level at a time."""
    size, owners = 0, list(found.values())
    for _ in range(_DEEPEST):
        owners = _with_no_other_owner(
            [part for one in owners for part in _parts(one) if id(part) not in found]
        )
        size += sum(map(_own_bytes, owners))
    return size


def _parts(value: Any) -> list[Any]:
    if is_array(value):
        return [array_base(value)]
    is_plain_data = type(value) in (dict, tuple) and not gc.is_tracked(value)
    return gc.get_referents(value) if is_plain_data else _native.referents(value)


def _own_bytes(value: Any) -> int:
    if is_array(value):
        return int(sys.modules["numpy"].ndarray.__sizeof__(value))
    return sys.getsizeof(value) if is_atom(value) or type(value) is bytearray else 0


def _with_no_other_owner(parts: list[Any]) -> list[Any]:
    """`parts` has an object once for each reference to it. Returns those with no further ones."""
    parts.append(object())  # Its count shows how many references the counting itself makes.
    listed = Counter(map(id, parts))
    counts = list(map(sys.getrefcount, parts))
    by_counting = counts[-1] - 1
    alone = (
        one
        for one, count in zip(parts[:-1], counts, strict=False)
        if count - by_counting == 2 * listed[id(one)]
    )
    return list({id(one): one for one in alone}.values())
