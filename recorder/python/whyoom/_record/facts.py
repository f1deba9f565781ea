"""Hands facts to the recorder as the JSON of `whyoom_trace::Fact`."""

from collections.abc import Sequence
from json import dumps

from whyoom import _native
from whyoom._search.paths import Part
from whyoom._source.target import Line


def add_fact(kind: str, value: object) -> None:
    _native.add_fact(dumps({kind: value}))


def of_path(path: Sequence[Part]) -> dict[str, object]:
    """As the JSON of a `whyoom_trace::Path`."""
    return {"parts": [{"link": link, "name": name} for link, name in path]}


def of_lines(lines: list[Line]) -> list[dict[str, object]]:
    """As the JSON of a list of `whyoom_trace::SourceLine`."""
    return [{"file": file, "line": line, "source": source} for file, line, source in lines]
