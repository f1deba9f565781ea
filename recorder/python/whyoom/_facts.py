"""Hands facts to the recorder as the JSON of `whyoom_trace::Fact`."""

import json

from whyoom import _native
from whyoom._paths import Line, Path


def add_fact(kind: str, value: object) -> None:
    _native.add_fact(json.dumps({kind: value}))


def of_path(path: Path) -> dict[str, object]:
    return {"parts": [{"link": link, "name": name} for link, name in path]}


def of_lines(lines: list[Line]) -> list[dict[str, object]]:
    return [{"file": file, "line": line, "source": source} for file, line, source in lines]
