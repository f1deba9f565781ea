"""Records the versions of the libraries on the program's stacks."""

import sys
from importlib import metadata

from whyoom import _native
from whyoom._record.facts import add_fact
from whyoom._search.objects import attributes
from whyoom._text import printable

_LONGEST_VERSION = 60


def record_new() -> None:
    for name in sorted(set(_native.take_unread_packages()) - {"torch", "whyoom"}):
        if version := _version(name)[:_LONGEST_VERSION]:
            add_fact("Library", {"name": printable(name), "version": printable(version)})


def _version(package: str) -> str:
    """What the loaded module says of itself, or else what was installed under its name."""
    declared = attributes(sys.modules.get(package)).get("__version__")
    if type(declared) is str:
        return declared
    try:
        return metadata.version(package) or ""
    except Exception:  # It has another name there, or its metadata is broken.
        return ""
