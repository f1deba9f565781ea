"""Finds where a container was made. Following it from there leads to every name that it has."""

import ast
from collections.abc import Iterator

from whyoom._source.edits.project import COMPREHENSIONS
from whyoom._source.edits.values import Values
from whyoom._source.flow import is_adding, name_of

_MAKE_CONTAINERS = {"list", "dict", "set", "deque", "defaultdict", "OrderedDict", "Counter"}
MAKE_TENSORS = {"zeros", "ones", "empty", "full", "tensor", "zeros_like", "ones_like", "empty_like"}
_MAKE_NEW = _MAKE_CONTAINERS | MAKE_TENSORS | {"cat", "stack"}


def split(target: ast.expr) -> tuple[ast.expr, list[ast.expr]]:
    """The outermost container, and the keys that lead from it to `target`. `self.log['a'][i]` gives
    `self.log`, with `'a'` and `i`."""
    match target:
        case (
            ast.Subscript(value=outer, slice=key)
            | ast.Call(func=ast.Attribute(value=outer, attr="setdefault"), args=[key, *_])
        ):
            root, keys = split(outer)
            return root, [*keys, key]
    return target, []


def creations(values: Values, container: ast.expr) -> list[ast.AST] | None:
    """The expressions that may have made a container or one around it, or None if the source does
    not show them all."""
    root, keys = split(container)
    pending = [*_bindings(values, root), *_put_inside(values, root, len(keys))]
    found, seen = list[ast.AST](), set[ast.AST]()
    if not pending:
        return None
    while pending:
        for origin in values.objects(pending.pop()):
            if origin in seen or isinstance(origin, ast.AugAssign | ast.Constant):
                continue
            seen.add(origin)
            match origin:
                case ast.Subscript(value=whole, slice=ast.Slice()):
                    pending.append(whole)
                case ast.Attribute() if stores := _bindings(values, origin):
                    pending += stores
                case ast.Call() if _is_default_of_dataclass(values, origin):
                    pass
                case _ if not (_is_new(values, origin) or values.has_no_tensor(origin)):
                    return None
                case _:
                    found.append(origin)
                    pending += _parts(origin) if keys else []
    return found


def is_list_or_dict(values: Values, value: ast.AST) -> bool:
    """Whether a value is always one of Python's containers, and so is no tensor."""
    return all(
        isinstance(it, ast.List | ast.Dict | ast.ListComp | ast.DictComp)
        or (isinstance(it, ast.Call) and name_of(it.func) in _MAKE_CONTAINERS)
        for it in values.origins(value)
    )


def _bindings(values: Values, holder: ast.expr) -> list[ast.AST]:
    if isinstance(holder, ast.Attribute):
        return [*values.project.stores(holder.attr)]
    return [*values.project.reaching(holder)] if isinstance(holder, ast.Name) else []


def _put_inside(values: Values, root: ast.expr, depth: int) -> Iterator[ast.expr]:
    """What the program puts into `root`, down to a depth. After `log['a'] = other`, whatever is
    added to `log['a']` is in `other` too."""
    project, name = values.project, name_of(root) or ""
    for mention in (*project.names[name], *project.attributes[name]):
        outer = mention
        for _ in range(depth):
            parent = project.parents[outer]
            match project.parents.get(parent):
                case ast.Call(func=ast.Attribute(attr=method), args=added) as call if (
                    call.func is parent and is_adding(method)
                ):
                    yield from added[-1:]
                case ast.Assign(value=value) if isinstance(getattr(parent, "ctx", 0), ast.Store):
                    yield from [value] if isinstance(parent, ast.Subscript) else []
            if not isinstance(parent, ast.Subscript):
                break
            outer = parent  # type: ignore[assignment]


def _parts(made: ast.AST) -> list[ast.expr]:
    match made:
        case ast.List(elts=parts) | ast.Tuple(elts=parts) | ast.Dict(values=parts):
            return parts
        case ast.DictComp(value=part) | ast.ListComp(elt=part):
            return [part]
        case ast.Call(func=callee, args=arguments, keywords=keywords) if name_of(callee) in (
            "dict",
            "list",
        ):
            return [*arguments, *(it.value for it in keywords)]
    return []


def _is_default_of_dataclass(values: Values, made: ast.Call) -> bool:
    """Whether this is `field(default_factory=list)` or the like, and no caller passes another."""
    project = values.project
    owner = project.parents[project.statement(made)]
    return (
        project.imported(made.func) == "dataclasses.field"
        and [name_of(it.value) for it in made.keywords] in (["list"], ["dict"])
        and isinstance(owner, ast.ClassDef)
        and not any(it.args or it.keywords for it in project.calls[owner.name])
        and not any(
            isinstance(project.parents[it], ast.ClassDef) for it in project.names[owner.name]
        )
    )


def _is_new(values: Values, value: ast.AST) -> bool:
    """Whether the expression makes an object that has no name yet."""
    project = values.project
    if isinstance(value, ast.Call):
        library = project.library(value.func)
        if library:
            return library == "torchmetrics" or name_of(value.func) in _MAKE_NEW
        return bool(project.defined_classes(value.func))
    return isinstance(
        value, ast.List | ast.Tuple | ast.Dict | ast.Set | ast.BinOp | ast.UnaryOp | COMPREHENSIONS
    )
