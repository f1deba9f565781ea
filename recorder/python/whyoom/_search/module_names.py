"""Gives each module one name, which stays from search to search, and which no other module has.

A search goes by the shortest path, and that differs from moment to moment. It may reach a model as
`self` in its `forward`, or one layer first through a loop's variable.
"""

from itertools import count
from typing import Any, NamedTuple
from weakref import ref

from whyoom._search.objects import class_name
from whyoom._search.search import Search
from whyoom._text import printable

_NAMING_LINKS = ("Root", "Attribute", "Local")


class _Known(NamedTuple):
    module: "ref[Any]"
    name: str
    is_of_class: bool
    """No variable was found for its model, so a later search may have a better name."""


class ModuleNames:
    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}

    def of(self, search: Search) -> dict[int, str]:
        """By id, the name of each module that the search has visited."""
        self._known = {key: it for key, it in self._known.items() if it.module() is not None}
        outermost = [one for key, one in search.modules.items() if key not in search.parents]
        kept = {id(one): it for one in outermost if (it := self._known.get(id(one)))}
        names = {key: it for key, it in kept.items() if not it.is_of_class}
        taken = {it.name for it in names.values()}
        for model in outermost:
            if id(model) not in names:
                variable = _variable(model, search)
                name = _unused(printable(variable or class_name(model)), taken)
                names[id(model)] = _Known(ref(model), name, not variable)
                taken.add(name)
        for module in search.modules.values():
            inner = []
            while id(module) not in names:
                inner.append(module)
                module = search.parents[id(module)][0]
            for part in reversed(inner):
                outer, key = names[id(module)], search.parents[id(part)][1]
                name = printable(f"{outer.name}.{key}") if key else outer.name
                names[id(part)], module = outer._replace(module=ref(part), name=name), part
        self._known |= names
        return {key: it.name for key, it in names.items()}


def _variable(model: object, search: Search) -> str:
    """The name of a container that has the model, since a loop's variable also names the others in
    turn. Or else the first name other than `self`. Empty if it has none."""
    paths = sorted(
        search.model_paths.get(id(model), ()), key=lambda path: path[-1][0] in _NAMING_LINKS
    )
    names = [
        next((name for link, name in path[::-1] if link in _NAMING_LINKS), "") for path in paths
    ]
    target = search.first_paths[id(model)].target
    names.append(target.name if target else "")
    return next((name for name in names if name not in ("", "self")), "")


def _unused(name: str, taken: set[str]) -> str:
    """`models`, then `models#2`, and so on."""
    numbered = (f"{name}#{number}" for number in count(2))
    return name if name not in taken else next(one for one in numbered if one not in taken)
