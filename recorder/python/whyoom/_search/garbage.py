"""Finds what the garbage collector would free, without collecting it."""

import types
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


def search(generation: int, deadline: float, bounds: tuple[int, int] = USUAL) -> Search:
    """Finds the tensors that only reference cycles keep alive, in `generation` or a younger one.

    A path starts at the member of its cycle that says most to the user: one of their functions, or
    else a frame or an object with an attribute that closes the cycle, or else any object.
    """
    garbage = {id(one): one for one in _native.garbage(torch.Tensor, generation, bounds)}
    found = Search(deadline, within=garbage)
    members = _on_cycles(garbage)
    cyclic = set(map(id, members))
    roots: dict[Path, Holding] = {}

    def add(member: object, root: Path, target: Target | None) -> None:
        found.add(member, roots.setdefault(root, Holding(root, target, unreachable=True)))

    for member in members:
        if type(member) is types.FunctionType and not _native.is_library(
            member.__code__.co_filename
        ):
            add(member, path(("Call", member.__name__)), Target(member.__name__, member.__code__))
    found.run()
    for member in members:
        if type(member) is types.FrameType:
            add(member, path(("Root", "traceback")), None)
        elif links := [name for name, item in attributes(member).items() if id(item) in cyclic]:
            add(member, path(("Root", class_name(member)), ("Cycle", links[0])), Target(links[0]))
    found.run()
    for member in members:
        add(member, path(("Root", class_name(member))), None)
    found.run_tracebacks()
    return found
