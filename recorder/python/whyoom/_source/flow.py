"""Reads from the source which variables contribute to a loss, and so may need their graphs."""

import ast

_ADDING = {"append", "appendleft", "extend", "add", "insert", "update", "setdefault", "put", "push"}
"""Methods that put their argument into a container."""
_CUTTING = {"item", "detach", "tolist", "numpy", "float", "int", "len"}
"""Functions and methods whose result has no autograd graph."""


def name_of(node: ast.AST) -> str | None:
    """The last name in an expression: `total`, of both `total` and `self.total`."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else None


def is_adding(method: str) -> bool:
    return method in _ADDING


def feeding_backward(tree: ast.AST) -> set[str]:
    """The names whose values may reach a backward call, through assignments and containers.

    It looks at one file, and treats all variables and attributes of the same name as one.
    """
    pending: list[str] = []
    sources: dict[str, set[str]] = {}
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Attribute(value=root, attr="backward"), args=[]):
                pending += _names(root)
            case ast.Call(func=function, args=[root, *_]) if name_of(function) in (
                "backward",
                "manual_backward",
                "grad",
            ):
                pending += _names(root)
            case ast.Call(func=ast.Attribute(value=target, attr=method), args=values) if is_adding(
                method
            ):
                _assign(sources, [target], values)
            case ast.Assign(targets=targets, value=value):
                _assign(sources, targets, [value])
            case ast.AugAssign(target=target, value=value) | ast.For(target=target, iter=value):
                _assign(sources, [target], [value])
    found = set()
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += sources.get(name, ())
    return found


def _assign(sources: dict[str, set[str]], targets: list[ast.expr], values: list[ast.expr]) -> None:
    for name in (name for target in targets for name in _names(target)):
        sources.setdefault(name, set()).update(source for one in values for source in _names(one))


def _names(node: ast.AST) -> list[str]:
    """The names in an expression whose graphs may become part of its value's."""
    if isinstance(node, ast.Call) and name_of(node.func) in _CUTTING:
        return []
    own = [name] if (name := name_of(node)) and name != "self" else []
    return own + [name for child in ast.iter_child_nodes(node) for name in _names(child)]
