"""Calls a function as soon as the program has imported some module.

whyoom never imports torch or a library itself, since the program may first set variables that the
import reads. The start-up hook loads this file on its own, even in a Python that is too old for the
rest of whyoom, so it must import nothing from the package and use no recent syntax.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}
"""By the name of the module that they wait for."""


class _Finder:
    """Lets the other finders locate a module, and wraps the function that executes it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)  # The program finds its loader as it was.
            execute(module)
            _call_back(module)

        loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec


_FINDER = _Finder()


def _call_back(module: ModuleType) -> None:
    callbacks = _callbacks.pop(module.__name__, [])
    if not _callbacks and _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    for callback in callbacks:
        callback(module)


def when_imported(name: str) -> Callable[[Callable[[ModuleType], None]], None]:
    """A decorator. The function gets the module once it is imported, or now if it already is."""

    def register(callback: Callable[[ModuleType], None]) -> None:
        if name in sys.modules:
            return callback(sys.modules[name])
        _callbacks.setdefault(name, []).append(callback)
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)

    return register
