"""Finds what the garbage collector would free, without collecting it."""

import types
from collections import deque
from typing import Any

import torch

from whyoom import _native
from whyoom._search.objects import attributes, class_name
from whyoom._search.paths import Holding, Path, path
from whyoom._search.search import Search
from whyoom._source.target import Target

USUAL = (100_000, 4_000)
THOROUGH = (900_000, 30_000)
"""Each is how many of the heap's newest objects to look at, and how many of them to return as
garbage. They keep a search's time the same in a heap of any size."""
_RECORD_FIELDS = 16
"""An item of a list is looked into this far for a tensor."""
_LONGEST_WAY = 200
"""The way round a cycle is looked for among this many objects."""

Start = tuple[object, Path, Target | None]
"""A member of a cycle, the path that names it, and what the source writes to close the cycle."""


def unowned_lists() -> list[list[Any]]:
    """New lists of tensors, or of records with a tensor, that no object refers to.

    The list that a comprehension is still building is one, since only the interpreter's stack has
    it.
    """

    def has_tensor(item: object) -> bool:
        parts = (item, *_native.referents(item)[:_RECORD_FIELDS], *attributes(item).values())
        return any(issubclass(type(part), torch.Tensor) for part in parts)

    lists = _native.unowned_lists(USUAL[0])[: USUAL[1]]
    return [one for one in lists if one and has_tensor(one[-1])]


def _on_cycles(garbage: dict[int, Any]) -> list[Any]:
    """The garbage that is on a cycle or leads to one. What merely hangs off a cycle is left out."""
    children = {
        key: garbage.keys() & map(id, _native.referents(item)) for key, item in garbage.items()
    }
    parents: dict[int, list[int]] = {}
    for key, targets in children.items():
        for target in targets:
            parents.setdefault(target, []).append(key)
    ends = [key for key, targets in children.items() if not targets]
    while ends:
        end = ends.pop()
        for parent in parents.get(end, ()):
            children[parent].discard(end)
            if not children[parent]:
                ends.append(parent)
    return [garbage[key] for key, targets in children.items() if targets]


def _attributes_round(member: object, garbage: dict[int, Any]) -> list[str]:
    """The attributes on the shortest way from an object back to itself, such as `child`, `parent`.
    Empty unless that way starts with one of the object's attributes."""
    ways = deque(([name], item) for name, item in attributes(member).items())
    seen = set[int]()
    while ways and len(seen) < _LONGEST_WAY:
        names, item = ways.popleft()
        if item is member:
            return names
        if id(item) in garbage and id(item) not in seen:
            seen.add(id(item))
            named = attributes(item).items()
            ways += (([*names, name], inner) for name, inner in named)
            ways += ((names, inner) for inner in (() if named else _native.referents(item)))
    return []


def cycles(garbage: dict[int, Any]) -> list[list[Start]]:
    """Members of the garbage's cycles, in order of how much they say to the user: the user's
    functions, then frames and objects with an attribute that leads round a cycle, then all."""
    members = _on_cycles(garbage)
    functions: list[Start] = [
        (one, path(("Call", one.__name__)), Target(one.__name__, one.__code__))
        for one in members
        if type(one) is types.FunctionType and not _native.is_library(one.__code__.co_filename)
    ]
    objects: list[Start] = []
    rounds: dict[int, list[str]] = {}  # By class, since a leak repeats one cycle.
    for member in members:
        if type(member) is types.FrameType:
            objects.append((member, path(("Root", "traceback")), None))
            continue
        if id(type(member)) not in rounds:
            rounds[id(type(member))] = _attributes_round(member, garbage)
        if names := rounds[id(type(member))]:
            root = path(("Root", class_name(member)), ("Cycle", ".".join(names)))
            objects.append((member, root, Target(names[0])))
    return [functions, objects, [(one, path(("Root", class_name(one))), None) for one in members]]


def search(generation: int, deadline: float, bounds: tuple[int, int] = USUAL) -> Search:
    """Finds the tensors that only reference cycles keep alive, in `generation` or a younger one."""
    garbage = {id(one): one for one in _native.garbage(torch.Tensor, generation, bounds)}
    found = Search(deadline, within=garbage)
    roots: dict[Path, Holding] = {}
    for starts in cycles(garbage):
        for member, root, target in starts:
            found.add(member, roots.setdefault(root, Holding(root, target, unreachable=True)))
        found.run()
    found.run_tracebacks()
    return found
