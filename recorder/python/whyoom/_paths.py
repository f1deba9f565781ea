"""The way from a variable to a tensor, such as `train(): self.history['val'][*]`."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import CodeType

from whyoom._tensors import Address

EVERY_ITEM = "[*]"
_LONGEST = 200


@dataclass(slots=True, frozen=True)
class Target:
    """What the source would assign to, or append to, to change a holder."""

    name: str
    code: CodeType | None = None
    """The function of a local variable."""
    file: str | None = None
    """The file of a global. An attribute has neither."""
    key: str | None = None


@dataclass(slots=True, eq=False)
class Holding:
    """A path, and what was found at its end. All items of a container share one."""

    path: str
    target: Target | None = None
    role: str = "Other"
    unreachable: bool = False
    depth: int = 0
    length: int | None = None
    max_length: int | None = None
    container: int | None = None
    """The id of the first container on the path, which other variables may also name."""
    direct: list[Address] = field(default_factory=list)
    saved: list[Address] = field(default_factory=list)
    visible_bytes: int = 0
    nodes: int = 0
    oldest_node: int | None = None
    writes: list[tuple[str, int, str]] = field(default_factory=list)
    _children: dict[str, Holding] = field(default_factory=dict)

    def child(self, step: str, target: Target | None = None) -> Holding:
        """The path one step on. Inside a container or a cycle, that stays the thing to change."""
        found = self._children.get(step)
        if found is None:
            if step[0] == "." and self.path.endswith(step):  # A linked list.
                return self
            inside = self.container is not None or self.unreachable
            found = self._children[step] = Holding(
                (self.path + printable(step))[:_LONGEST],
                self.target if inside or target is None else target,
                self.role,
                self.unreachable,
                self.depth + 1,
                self.length,
                self.max_length,
                self.container,
            )
        return found

    def attribute(self, name: str) -> Holding:
        return self._children.get("." + name) or self.child("." + name, Target(name))

    def keyed(self, key: str) -> Holding:
        old = self.target
        return self.child(f"[{key!r}]", old and Target(old.name, old.code, old.file, key))

    def items(self, container: object, length: int, max_length: int | None = None) -> Holding:
        found = self.child(EVERY_ITEM)
        if found.container is None:
            found.container = id(container)
        if length > (found.length or 0):
            found.length, found.max_length = length, max_length
        return found

    def with_role(self, step: str, role: str) -> Holding:
        found = self.child(step)
        found.role = role
        if found.container is None:
            found.target = None
        return found


def printable(text: str) -> str:
    """Replaces the lone surrogates that stand for a path's undecodable bytes."""
    return text if text.isascii() else text.encode(errors="replace").decode()
