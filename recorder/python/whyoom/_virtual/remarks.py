"""Tells the trace how this rehearsal differs from a real run. A kind is a `RemarkKind`."""

import ctypes
import sys
from json import dumps
from threading import main_thread
from types import FrameType

from whyoom import _native

_MOST_OF_A_KIND = 50
"""A program may read made-up values on very many lines, and the report shows only a few."""
_told: dict[str, set[object]] = {}


def is_new(kind: str, key: object) -> bool:
    told = _told.setdefault(kind, set())
    new = key not in told and len(told) < _MOST_OF_A_KIND
    if new:
        told.add(key)
    return new


def _add(**remark: object) -> None:
    _native.add_fact(dumps({"Remark": remark}))


def tell(kind: str, subject: str = "") -> None:
    if is_new(kind, subject):
        _add(kind=kind, subject=subject)


def tell_here(kind: str) -> None:
    if (line := line_here()) and is_new(kind, tuple(line.values())):
        _add(kind=kind, line=line)


def line_here() -> dict[str, object] | None:
    """The user's innermost running line, or if there is none, a library's. It is the JSON of a
    `whyoom_trace::SourceLine`."""
    places = _places(sys._getframe()) or _places(
        sys._current_frames().get(main_thread().ident or 0)
    )
    own = (place for place in places if not _native.is_library(place[0]))
    place = next(own, None) or next(iter(places), None)
    return place and {"file": place[0].encode(errors="replace").decode(), "line": place[1]}


def is_initialising() -> bool:
    """Whether the operator was called from `torch.nn.init`."""
    return any(file.endswith("torch/nn/init.py") for file, _ in _places(sys._getframe())[:1])


def _places(frame: FrameType | None) -> list[tuple[str, int]]:
    places = []
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("whyoom."):
            places.append((frame.f_code.co_filename, frame.f_lineno or 0))
        frame = frame.f_back
    return places


def tell_native_remarks() -> None:
    """Copies the remarks of the virtual GPU's library, such as the functions that it has
    refused."""
    text = ctypes.create_string_buffer(1 << 14)
    ctypes.CDLL("libcuda.so.1").whyoom_virtual_gpu(text, ctypes.c_size_t(len(text)))
    for line in text.value.decode().splitlines():
        tell(*line.split(" ", 1))
