"""Names for traces that overwrite nothing."""

import itertools
from pathlib import Path


def claim(wanted: Path) -> Path:
    """Creates `wanted`, or else `wanted-2`, `wanted-3` and so on, and returns which."""
    path = wanted
    for number in itertools.count(2):
        try:
            path.touch(exist_ok=False)
            break
        except FileExistsError:
            path = wanted.with_name(f"{wanted.stem}-{number}{wanted.suffix}")
    return path
