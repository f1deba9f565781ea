"""Finds what the garbage collector would free, without collecting it."""

import gc
import types
from typing import Any

import torch

from whyoom import _native
from whyoom._holders import Search
from whyoom._objects import attributes, class_name
from whyoom._paths import Holding, Path, Target, path


def unreachable(generation: int) -> dict[int, Any]:
    """The objects of that generation or a younger one that only each other refer to, by id."""
    objects = gc.get_objects(0)  # First, so that the list does not come to hold itself.
    for age in range(1, min(generation, 2) + 1):
        objects += gc.get_objects(age)
    return {id(one): one for one in _native.unreachable(objects)}


def unowned_lists() -> list[list[Any]]:
    """Lists of tensors, or of records with one, that no object refers to."""

    def has_tensor(item: object) -> bool:
        parts = (item, *gc.get_referents(item)[:16], *attributes(item).values())
        return any(issubclass(type(part), torch.Tensor) for part in parts)

    objects = gc.get_objects()
    owned = {id(one) for one in gc.get_referents(*objects) if type(one) is list}
    lists = [one for one in objects if type(one) is list and one and id(one) not in owned]
    return [one for one in lists if has_tensor(one[-1])]


def _on_cycles(garbage: dict[int, Any]) -> list[Any]:
    """Strips the objects that only hang off a cycle."""
    children = {
        key: garbage.keys() & map(id, gc.get_referents(item)) for key, item in garbage.items()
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


def search(generation: int, deadline: float) -> Search:
    """Searches from each cycle's most telling member: a function, a frame, or else an object."""
    garbage = unreachable(generation)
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
