"""Replaces a library's function with a wrapper around it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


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
