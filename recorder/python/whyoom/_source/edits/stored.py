"""Finds, in a statement that adds to a holder, the expression that is the tensor."""

import ast

from whyoom._source.edits.source import Source
from whyoom._source.flow import is_adding, name_of

Part = tuple[str, str]
_NO_TENSOR = ast.Constant | ast.Dict | ast.List | ast.Tuple | ast.Set | ast.IfExp | ast.BoolOp
_COLLECTS = ast.ListComp | ast.DictComp | ast.SetComp | ast.GeneratorExp | ast.Starred


def stored_tensor(source: Source, statement: ast.stmt, holder: list[Part]) -> ast.expr | None:
    """For example, with `log.append(dict(step=i, aux=y))` and the holder `log[*]['aux']`, it is
    `y`."""
    if not (stored := _stored(statement)):
        return None
    target, value, depth = stored
    names = [name for _, name in holder]
    if (name := _root_name(target)) not in names:
        return None
    inside = len(names) - names[::-1].index(name) + depth
    return _tensor_in(source, value, holder[inside:]) if inside <= len(names) else None


def _root_name(target: ast.expr) -> str | None:
    """The name in front of any subscripts: `log`, for `self.log[key]`."""
    return _root_name(target.value) if isinstance(target, ast.Subscript) else name_of(target)


def _stored(statement: ast.stmt) -> tuple[ast.expr, ast.expr, int] | None:
    """The target that a statement stores to, the value, and how deep below the target's name that
    lands. `log[key].append(x)` puts `x` two parts of a path below `log`."""

    def depth(target: ast.expr) -> int:
        return 1 + depth(target.value) if isinstance(target, ast.Subscript) else 0

    match statement:
        case ast.AugAssign(target=target, value=value) | ast.Assign(targets=[target], value=value):
            return target, value, depth(target)
        case ast.Expr(ast.Call(func=ast.Attribute(value=target, attr=method), args=[value])):
            is_one = is_adding(method) and method not in ("extend", "update")
            return (target, value, depth(target) + 1) if is_one else None
    return None


def _fields(source: Source, call: ast.Call) -> list[str]:
    """The field names of the named tuple or dataclass that `call` makes, if this file defines
    it."""
    for node in ast.walk(source.tree):
        match node:
            case ast.ClassDef(name=name, body=body) if name == name_of(call.func):
                return [name_of(one.target) or "" for one in body if isinstance(one, ast.AnnAssign)]
            case ast.Assign(targets=[target], value=ast.Call(func=factory, args=[_, fields])) if (
                name_of(target) == name_of(call.func) and name_of(factory) == "namedtuple"
            ):
                words = (one.value for one in ast.walk(fields) if isinstance(one, ast.Constant))
                return " ".join(map(str, words)).replace(",", " ").split()
    return []


def _tensor_in(source: Source, value: ast.expr, inside: list[Part]) -> ast.expr | None:
    """The part of a record that the rest of the holder's path leads to."""
    if not inside:
        return None if isinstance(value, _NO_TENSOR | _COLLECTS) else value
    parts: dict[object, ast.expr] = {}
    match value:
        case ast.Dict(keys=keys, values=values):
            pairs = zip(keys, values, strict=True)
            parts = {key.value: one for key, one in pairs if isinstance(key, ast.Constant)}
        case ast.Call(args=arguments, keywords=keywords):
            parts = dict(zip(_fields(source, value), arguments, strict=False))
            parts |= {one.arg: one.value for one in keywords}
    found = parts.get(inside[0][1])
    return found and _tensor_in(source, found, inside[1:])
