"""Finds the hooks on tensors and graphs. Autograd keeps them in C++, where no variable leads."""

import functools
import types
from collections import OrderedDict
from itertools import islice

from whyoom import _native
from whyoom._search.objects import class_name
from whyoom._search.paths import Holding, Path, path
from whyoom._search.search import Search

_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_MOST_HOOKS = 8
"""Of one tensor or node. A longer table is probably something else."""


def add_all(search: Search, most_objects: int) -> None:
    """Starts a path at each hook among that many of the heap's newest objects."""
    roots: dict[Path, Holding] = {}
    for table in _native.held_from_outside(OrderedDict, most_objects):
        # torch keeps hooks in ordered dictionaries, under their handles' numbers.
        for key, hook in (
            islice(dict.items(table), _MOST_HOOKS) if type(table) is OrderedDict else ()
        ):
            if type(key) is int and any(type(hook) is kind for kind in _FUNCTIONS):
                root = path(("Hook", _name(hook)))
                for part in _parts(hook):
                    search.add(part, roots.setdefault(root, Holding(root)))


def _parts(hook: object) -> list[object]:
    """A partial's arguments and a method's object are the hook's own, with no name between."""
    if type(hook) is functools.partial:
        return [*_parts(hook.func), *hook.args, *hook.keywords.values()]
    return [hook.__self__ if type(hook) is types.MethodType else hook]


def _name(hook: object) -> str:
    if type(hook) is functools.partial:
        return _name(hook.func)
    if type(hook) is types.MethodType:
        return _name(hook.__func__)
    return hook.__name__ if type(hook) is types.FunctionType else class_name(hook)
