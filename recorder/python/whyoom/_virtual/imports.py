"""Changes a library as soon as the program has imported it, and never imports one itself."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Change = Callable[[Any], None]
_waiting: dict[str, list[Change]] = {}


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                for change in _waiting.pop(module.__name__, ()):
                    change(module)

            spec.loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _Finder())


def when_imported(name: str) -> Callable[[Change], None]:
    def register(change: Change) -> None:
        if name in sys.modules:
            change(sys.modules[name])
        else:
            _waiting.setdefault(name, []).append(change)

    return register


def replace(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls to `owner.name`, if this version has it, go to `wrapper(original, ...)`."""
    if original := getattr(owner, name, None):

        @functools.wraps(original, updated=())
        def replacement(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        is_static = inspect.isclass(owner) and isinstance(vars(owner).get(name), staticmethod)
        setattr(owner, name, staticmethod(replacement) if is_static else replacement)


def changing(parameter: str, change: Callable[[Any], Any]) -> Callable[..., Any]:
    """A wrapper for `replace` that changes one argument, given or not."""

    def wrapper(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        bound = inspect.signature(original).bind(*arguments, **keywords)
        bound.arguments[parameter] = change(bound.arguments.get(parameter))
        return original(*bound.args, **bound.kwargs)

    return wrapper
