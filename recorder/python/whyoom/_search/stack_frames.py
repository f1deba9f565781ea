"""Reads a frame's variables without keeping any of them alive."""

import os
import sys
from collections.abc import Iterator
from inspect import CO_OPTIMIZED
from types import CellType, CodeType, FrameType

from whyoom import _native

_OUR_FILES = os.path.dirname(os.path.dirname(__file__)) + os.sep + "_"
"""The start of the path of each of whyoom's private modules. `demo.py` counts as the user's."""


def slot_names(code: CodeType) -> tuple[str, ...]:
    """The names of a frame's slots, in the interpreter's order."""
    cells = code.co_cellvars
    if sys.version_info >= (3, 11):  # An argument's cell shares the argument's slot.
        cells = tuple(name for name in cells if name not in code.co_varnames)
    return code.co_varnames + cells + code.co_freevars


def variables(frame: FrameType) -> Iterator[tuple[str, object]]:
    """A function's variables. Module and class bodies have none but their globals."""
    code = frame.f_code
    if not code.co_flags & CO_OPTIMIZED:
        return
    if sys.version_info >= (3, 13):
        yield from list(frame.f_locals.items())
        return
    for name, value in zip(slot_names(code), _native.fast_locals(frame), strict=False):
        yield name, cell_contents(value) if type(value) is CellType else value


def cell_contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def running() -> list[FrameType]:
    """The frames of every thread, outermost first.

    whyoom's own are left out. This list is a variable of one of them, which would make a reference
    cycle, and keep the callers' tensors alive.
    """
    return [
        frame
        for top in sys._current_frames().values()
        for frame in _stack(top)
        if not frame.f_code.co_filename.startswith(_OUR_FILES)
    ]


def _stack(innermost: FrameType | None) -> list[FrameType]:
    frames = []
    while innermost is not None:
        frames.append(innermost)
        innermost = innermost.f_back
    return frames[::-1]
