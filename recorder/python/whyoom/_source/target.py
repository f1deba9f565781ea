"""Names a variable or an attribute in the way that the source code spells it."""

from types import CodeType
from typing import NamedTuple

Line = tuple[str, int, str]
"""A file, a line number, and the source code on that line."""


class Target(NamedTuple):
    """What a statement would assign to, or append to, in order to change a holder."""

    name: str
    code: CodeType | None = None
    """For a local variable: the function that it belongs to."""
    file: str | None = None
    """For a global variable: its file. An attribute has neither `code` nor `file`."""
    key: str | None = None
    """For an entry of a dictionary: its key, such as `val` in `history["val"]`."""
    kind: str = ""
    """The class name of the value. A line that calls this class has probably created the value."""
    line: tuple[str, int] | None = None
    """A file and a line number to report if no statement writes to the name."""
