"""The way from a variable to a tensor, such as `train(): self.history['val'][*]`."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import takewhile

from whyoom._search.tensor_info import Address
from whyoom._source.target import Line, Target
from whyoom._text import printable

Part = tuple[str, str]
"""One step of a path: the name of a `whyoom_trace::Link`, and the name that it leads to."""
Path = tuple[Part, ...]
"""For example, `history[*]` is `(("Root", "history"), ("Items", ""))`."""
EVERY_ITEM = ("Items", "")
_NAMES = ("Attribute", "Key")
_PARAMETER_GROUPS = ("Attribute", "param_groups")
_LONGEST_NAME = 100


@dataclass(slots=True, eq=False)
class Holding:
    """A path, and what was found at its end. All items of a container share one."""

    path: Path
    target: Target | None = None
    """The name that the source would write to, in order to change what is held."""
    kind: str = "Other"
    """The name of a `whyoom_trace::TensorKind`, such as `Gradient`."""
    unreachable: bool = False
    """The path starts in garbage, which only a reference cycle keeps alive."""
    depth: int = 0
    length: int | None = None
    max_length: int | None = None
    """The length of the longest container on the path, and its bound if it is a deque."""
    container: int | None = None
    """The id of the first container on the path, which other variables may also name."""
    root_parts: int = 0
    """On a path into a model or an optimizer: how many of its parts lead to that."""
    module: object = None
    """The innermost module that the path leads through."""
    direct: list[Address] = field(default_factory=list)
    """The storages of the tensors at the end of the path. `attribution.fill` sets this and the next
    four."""
    saved: list[Address] = field(default_factory=list)
    """The storages that those tensors' autograd graphs keep."""
    visible_bytes: int = 0
    """The size of the tensors' own elements. For a view, that may be far less than its storage."""
    nodes: int = 0
    """How many graph nodes they keep."""
    oldest_node: int | None = None
    """The lowest of those nodes' sequence numbers."""
    writes: list[Line] = field(default_factory=list)
    """The source lines that write to `target`, the likeliest first."""
    feeds_backward: bool = False
    """The source shows that its values reach a backward call."""
    others: list[Path] = field(default_factory=list)
    """Other variables that hold some of the same memory."""
    _children: dict[tuple[Part, str], Holding] = field(default_factory=dict)

    def child(self, part: Part, target: Target | None = None, kind: str = "") -> Holding:
        """The holding one step further on.

        Inside a container or a cycle, `target` stays the container or the cycle, since that is what
        the user would have to change.
        """
        found = self._children.get((part, kind))
        if found is None:
            if (
                part[0] == "Attribute" and self.path[-1] == part
            ):  # Shortens a linked list's `a.next.next`.
                return self
            inside = self.container is not None or self.unreachable
            found = self._children[part, kind] = Holding(
                self.path + path(part),
                self.target if inside or target is None else target,
                kind or self.kind,
                self.unreachable,
                self.depth + 1,
                self.length,
                self.max_length,
                self.container,
                self.root_parts,
                self.module,
            )
        return found

    def attribute(self, name: str, kind: str = "") -> Holding:
        return self.child(("Attribute", name), Target(name, kind=kind))

    def parts_of_kind(self) -> list[Holding]:
        """What `of_kind` has made of a model's or an optimizer's holding."""
        return [child for child in self._children.values() if child.kind != self.kind]

    def variable(self) -> Path:
        """The start of the path: a global, or a function and its local."""
        return self.path[: 2 if self.path[1:2] and self.path[1][0] == "Local" else 1]

    def owner(self) -> Path:
        """What the user would drop: the model or the optimizer for their own tensors, or else all
        up to the first container, as `run.history[*]` for `run.history[*].loss`."""
        if self.root_parts and (self.kind != "Other" or _PARAMETER_GROUPS in self.path):
            path = self.path[: self.root_parts]
        else:
            path = self.path
        start = len(self.variable())
        end = start + len(list(takewhile(lambda part: part[0] in _NAMES, path[start:])))
        if path[0][0] == "Output":
            return path[:1]
        # An attribute's list is emptied, and a variable's goes with the variable.
        is_list = path[end : end + 1] == (EVERY_ITEM,) and self.max_length != 0
        return path[: end + (is_list and end > start)]

    def keyed(self, key: str) -> Holding:
        """The holding for one entry of a dictionary."""
        old = self.target
        return self.child(("Key", key), old and old._replace(key=key))

    def items(self, container: object, length: int, max_length: int | None = None) -> Holding:
        """The holding that all the items of `container` share."""
        found = self.child(EVERY_ITEM)
        if found.container is None:
            found.container = id(container)
        if length > (found.length or 0):
            found.length, found.max_length = length, max_length
        return found

    def of_kind(self, part: Part, kind: str) -> Holding:
        """The holding for tensors that torch manages. Their line is the one that sets their model
        or optimizer, and no line of the user's sets a gradient."""
        found = self.child(part, kind=kind)
        if found.container is None and kind == "Gradient":
            found.target = None
        return found


def path(*parts: Part) -> Path:
    return tuple((link, printable(name[:_LONGEST_NAME])) for link, name in parts)


def local(function: str, name: str) -> Path:
    return path(("Call", function), ("Local", name))
