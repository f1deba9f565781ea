"""Finds, for a statement that adds to a holder, the expressions that are the tensors."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from whyoom._source.edits.containers import MAKE_TENSORS, split
from whyoom._source.edits.values import Values
from whyoom._source.flow import is_adding, name_of

Path = list[tuple[str, str]]
"""The link and the name of each step from a variable to the tensors."""
_NO_TENSOR = ast.Constant | ast.BoolOp | ast.Starred | ast.GeneratorExp | ast.SetComp | ast.Set


@dataclass
class Store:
    """`log[key].append(x)` has the root `log`, the key `key` and the value `x`, which lands at
    depth 2."""

    root: ast.expr
    keys: list[ast.expr]
    value: ast.expr
    depth: int


@dataclass
class Stored:
    value: ast.expr
    was_seen: bool
    """The recording found a tensor at this very place in the holder. Any other may be a tuple."""


def store_in(statement: ast.stmt) -> Store | None:
    match statement:
        case (
            ast.AugAssign(target=target, value=value)
            | ast.Assign(targets=[target], value=value)
            | ast.AnnAssign(target=target, value=ast.expr() as value)
        ):
            added = 0
        case ast.Expr(
            ast.Call(func=ast.Attribute(value=target, attr=method), args=[*_, value])
        ) if is_adding(method):
            added = method not in ("extend", "update")
        case _:
            return None
    root, keys = split(target)
    return Store(root, keys, value, len(keys) + added)


def rest_of_path(store: Store, holder: Path, name: str) -> Path | None:
    """The part of the holder's path that lies inside the stored value, if the store goes to the
    holder. The holder knows the store's root by `name`."""
    names = [name for _, name in holder]
    if name not in names:
        return None
    below = holder[len(names) - names[::-1].index(name) :]
    is_elsewhere = any(
        link == "Key" and isinstance(key, ast.Constant) and str(key.value) != wanted
        for key, (link, wanted) in zip(store.keys, below, strict=False)
    )
    # A path ends at a tensor, so `bank[index] = x` may be deeper than it. `append` cannot be.
    is_too_deep = store.depth > max(len(below), len(store.keys))
    return None if is_elsewhere or is_too_deep else below[store.depth :]


def tensors_in(
    values: Values, value: ast.expr, path: Path | None, is_wanted: Callable[[ast.expr], bool]
) -> Iterator[Stored]:
    """The part of a stored value that `path` leads to, and every other part that `is_wanted`.

    With `dict(step=i, aux=y, loss=z)` and the path `['aux']`, they are `y` and perhaps `z`. A
    record that is built elsewhere, as in a helper that returns it, is looked up there.
    """
    values.project.spend()
    if isinstance(value, ast.IfExp):
        branches = list(filter(is_wanted, (value.body, value.orelse)))
        for branch in branches:
            yield from tensors_in(values, branch, path if len(branches) == 1 else None, is_wanted)
    elif (fields := _fields(values, value)) is not None:
        for name, field in fields:
            is_only = len(fields) == 1 and path and path[0][0] == "Items"
            rest = path[1:] if path and (is_only or path[0][1] == name) else None
            yield from tensors_in(values, field, rest, is_wanted)
    elif path:
        for origin in values.origins(value):
            if isinstance(origin, ast.arg):
                for name, field in _packed(values, origin):
                    rest = path[1:] if path[0][1] == name else None
                    yield from tensors_in(values, field, rest, is_wanted)
            elif isinstance(origin, ast.expr) and _fields(values, origin) is not None:
                yield from tensors_in(values, origin, path, is_wanted)
    elif isinstance(value, ast.Call) and name_of(value.func) in MAKE_TENSORS:
        return  # It only starts the holder off.
    elif (
        isinstance(value, ast.Call)
        and isinstance(value.func, ast.Attribute)
        and value.func.attr == "numpy"
    ):
        # An array keeps the memory of the tensor that it came from.
        if path is not None and is_wanted(value.func.value):
            yield Stored(value.func.value, was_seen=True)
    elif not isinstance(value, _NO_TENSOR) and (path is not None or is_wanted(value)):
        yield Stored(value, was_seen=path is not None)


def _fields(values: Values, value: ast.expr) -> list[tuple[object, ast.expr]] | None:
    """The parts of a record that is written out, each with its name if it has one."""
    match value:
        case ast.Dict(keys=keys, values=parts):
            pairs = zip(keys, parts, strict=True)
            return [(getattr(key, "value", None), part) for key, part in pairs if key]
        case ast.Tuple(elts=parts) | ast.List(elts=parts):
            return [(None, part) for part in parts]
        case ast.ListComp(elt=part) | ast.DictComp(value=part):
            return [(None, part)]
        case ast.Call(func=callee, args=arguments, keywords=keywords) if _is_record(values, callee):
            fields: list[tuple[object, ast.expr]] = [
                (it.arg, it.value) for it in keywords if it.arg
            ]
            for argument in arguments:
                if isinstance(argument, ast.Starred):
                    origins = values.origins(argument.value)
                    packs = (it for it in origins if isinstance(it, ast.arg))
                    return fields + [field for it in packs for field in _packed(values, it)]
            return fields + list(zip(_field_names(values, callee), arguments, strict=False))
    return None


def _is_record(values: Values, callee: ast.expr) -> bool:
    return name_of(callee) in ("dict", "SimpleNamespace") or bool(_field_names(values, callee))


def _field_names(values: Values, callee: ast.expr) -> list[str]:
    """The fields of one of the program's named tuples or classes, in the order of its arguments."""
    for made in values.project.defined_classes(callee):
        for member in made.body:
            if isinstance(member, ast.FunctionDef) and member.name == "__init__":
                return [it.arg for it in member.args.args[1:]]
        return [name_of(it.target) or "" for it in made.body if isinstance(it, ast.AnnAssign)]
    for origin in values.origins(callee):
        match origin:
            case ast.Call(func=factory, args=[_, fields]) if name_of(factory) == "namedtuple":
                words = (it.value for it in ast.walk(fields) if isinstance(it, ast.Constant))
                return " ".join(map(str, words)).replace(",", " ").split()
    return []


def _packed(values: Values, parameter: ast.arg) -> Iterator[tuple[object, ast.expr]]:
    """The arguments that the program's calls pack into a `*args` or a `**kwargs`."""
    project, function = values.project, values.project.function_of(parameter)
    if parameter not in (function.args.vararg, function.args.kwarg):
        return
    for call in values.callers(function):
        if parameter is function.args.vararg:
            given = (
                it for it in call.args if project.parameters(function, call, it)[0] is parameter
            )
            yield from ((None, it) for it in given)
        else:
            named = (
                it for it in call.keywords if parameter in project.parameters(function, call, it)
            )
            yield from ((it.arg, it.value) for it in named if it.arg)
