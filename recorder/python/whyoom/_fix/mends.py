"""The edit for each kind of `whyoom_report::Mend`. None is offered unless the source shows its place."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from whyoom._fix.source import Edit, Source
from whyoom._flow import is_adding, name_of

Part = tuple[str, str]
_TIGHT = ast.Name | ast.Attribute | ast.Call | ast.Subscript
"""A method call binds to these without brackets."""
_SIMPLE = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr | ast.Return
_NO_TENSOR = ast.Constant | ast.Dict | ast.List | ast.Tuple | ast.Set | ast.IfExp | ast.BoolOp
_COLLECTS = ast.ListComp | ast.DictComp | ast.SetComp | ast.GeneratorExp | ast.Starred


@dataclass
class Spot:
    source: Source
    statement: ast.stmt
    path: list[Part]
    """The holder's."""
    trains: bool


@dataclass
class Mending:
    what: str
    edits: list[Edit]
    risk: str = ""
    """Why it is unsafe, if it is."""


def _root_name(target: ast.expr) -> str | None:
    """`log`, of `self.log[key]`."""
    return _root_name(target.value) if isinstance(target, ast.Subscript) else name_of(target)


def _stored(statement: ast.stmt) -> tuple[ast.expr, ast.expr, int] | None:
    """Where it stores, what, and how many parts of a path that goes below the name."""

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
    """Those of a named tuple or a dataclass that this file defines."""
    for node in ast.walk(source.tree):
        match node:
            case ast.ClassDef(name=name, body=body) if name == name_of(call.func):
                return [name_of(one.target) or "" for one in body if isinstance(one, ast.AnnAssign)]
            case ast.Assign(targets=[target], value=ast.Call(func=maker, args=[_, fields])) if (
                name_of(target) == name_of(call.func) and name_of(maker) == "namedtuple"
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


def _call_on_stored(method: str, risk: str, spot: Spot) -> Mending | None:
    if not (stored := _stored(spot.statement)):
        return None
    target, value, depth = stored
    names = [name for _, name in spot.path]
    if (name := _root_name(target)) not in names:
        return None
    after = len(names) - names[::-1].index(name)
    if len(names) < after + depth:
        return None
    if not (tensor := _tensor_in(spot.source, value, spot.path[after + depth :])):
        return None
    if isinstance(spot.statement, ast.Assign) and depth == 0 and spot.trains:
        risk = "this step's own gradients may need to flow through it"
    start, end = spot.source.start(tensor), spot.source.end(tensor)
    if isinstance(tensor, _TIGHT):
        return Mending(f"adds .{method}()", [Edit(end, end, f".{method}()")], risk)
    return Mending(
        f"adds .{method}()", [Edit(start, start, "("), Edit(end, end, f").{method}()")], risk
    )


def _no_grad(spot: Spot) -> Mending | None:
    source, statement = spot.source, spot.statement
    imports = (node for node in source.tree.body if isinstance(node, ast.Import))
    has_torch = any(
        one.name.split(".")[0] == "torch" and not one.asname
        for node in imports
        for one in node.names
    )
    spans = (node for node in ast.walk(statement) if isinstance(node, ast.Constant | ast.JoinedStr))
    pauses = any(
        isinstance(node, ast.Yield | ast.YieldFrom | ast.Await) for node in ast.walk(statement)
    )
    if (
        not (isinstance(statement, _SIMPLE) and has_torch)
        or pauses
        or any(one.lineno != one.end_lineno for one in spans)
    ):
        return None
    step = source.indent_step()
    starts = [
        source.offset(line) for line in range(statement.lineno, (statement.end_lineno or 0) + 1)
    ]
    opening = f"{source.indent(statement)}with torch.no_grad():{source.newline}"
    edits = [Edit(at, at, opening + step if at == starts[0] else step) for at in starts]
    scope = source.scope_of(statement)
    is_models = getattr(scope, "name", "") in ("forward", "__call__")
    return Mending(
        "runs it under torch.no_grad()",
        edits,
        "training may run this line too" * (is_models and spot.trains),
    )


def _detach(spot: Spot) -> Mending | None:
    """A program with no backward call needs no graph, whatever this line stores."""
    return _call_on_stored("detach", "", spot) or (None if spot.trains else _no_grad(spot))


def _calls(statement: ast.stmt) -> Iterator[ast.Call]:
    return (node for node in ast.walk(statement) if isinstance(node, ast.Call))


def _no_retained_graph(spot: Spot) -> Mending | None:
    for call in _calls(spot.statement) if isinstance(spot.statement, _SIMPLE) else ():
        parts: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
        for index, part in enumerate(parts):
            if isinstance(part, ast.keyword) and part.arg == "retain_graph":
                if parts[index + 1 :]:
                    edit = Edit(spot.source.start(part), spot.source.start(parts[index + 1]), "")
                elif index == 0:
                    edit = Edit(spot.source.start(part), spot.source.end(call) - 1, "")
                else:
                    comma = spot.source.text.rindex(",", 0, spot.source.start(part))
                    edit = Edit(comma, spot.source.end(part), "")
                others = _may_run_again(spot, part.value)
                return Mending(
                    "removes retain_graph",
                    [edit],
                    "another backward call may need the graph" * others,
                )
    return None


def _may_run_again(spot: Spot, condition: ast.expr) -> bool:
    """With a second backward call, or with one that keeps its graph in some rounds of a loop."""
    nodes = list(ast.walk(spot.source.scope_of(spot.statement)))
    calls = [
        one
        for one in nodes
        if isinstance(one, ast.Call) and name_of(one.func) in ("backward", "grad")
    ]
    counters = {
        name_of(part) for one in nodes if isinstance(one, ast.For) for part in ast.walk(one.target)
    }
    return len(calls) > 1 or any(name_of(part) in counters - {None} for part in ast.walk(condition))


def _delete(spot: Spot) -> Mending | None:
    """Only where the variable is set and all its uses follow in one block, so that none can come later."""
    source, names = spot.source, {name for _, name in spot.path}
    outer = [
        node
        for node in (spot.statement, source.scope_of(spot.statement))
        if isinstance(node, ast.stmt)
    ]
    for statement in outer:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.FunctionDef(name=name) if (
                name in names
            ):
                scope, block = source.scope_of(statement), source.block_of(statement)
            case _:
                continue
        uses = [node for node in ast.walk(scope) if isinstance(node, ast.Name) and node.id == name]
        is_shared = any(
            name in node.names
            for node in ast.walk(source.tree)
            if isinstance(node, ast.Global | ast.Nonlocal)
        )
        later = block[block.index(statement) :]
        users = [one for one in later if set(uses) & set(ast.walk(one))] or [statement]
        inside = {node for one in later for node in ast.walk(one)}
        is_deferred = any(_is_deferred(source, use, scope, statement) for use in uses)
        is_read_first = isinstance(statement, ast.Assign) and set(uses) & set(
            ast.walk(statement.value)
        )
        is_deleted = any(isinstance(use.ctx, ast.Del) for use in uses)
        escapes = isinstance(statement, ast.FunctionDef) and any(
            getattr(source.parents[use], "func", None) is not use for use in uses
        )
        if (
            set(uses) <= inside
            and not (is_shared or is_deferred or is_read_first or is_deleted or escapes)
            and not isinstance(users[-1], ast.Return)
        ):
            return Mending(
                f"deletes {name} after its last use", source.line_after(users[-1], f"del {name}")
            )
    return None


def _is_deferred(source: Source, node: ast.AST, scope: ast.AST, definition: ast.stmt) -> bool:
    """Whether it is in a function or a generator, which may run at any later time."""
    while (node := source.parents[node]) not in (scope, definition):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.GeneratorExp):
            return True
    return any(isinstance(one, ast.Yield | ast.YieldFrom) for one in ast.walk(definition))


def _freeze(spot: Spot) -> Mending | None:
    match spot.statement:
        case ast.Assign(targets=[ast.Name() | ast.Attribute() as target]) if (
            spot.path and name_of(target) == spot.path[-1][1]
        ):
            code = f"{ast.unparse(target)}.requires_grad_(False)"
            return Mending("freezes its weights", spot.source.line_after(spot.statement, code))
    return None


def _no_attention_weights(spot: Spot) -> Mending | None:
    match spot.statement:
        case (
            ast.Assign(targets=[ast.Tuple(elts=[_, ast.Name(id="_")])], value=ast.Call() as call)
            | ast.Assign(value=ast.Subscript(value=ast.Call() as call, slice=ast.Constant(0)))
        ):
            parts: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
            if len(call.args) in (3, 4) and all(
                one.arg not in (None, "need_weights") for one in call.keywords
            ):
                end = max(map(spot.source.end, parts))
                risk = "a fused kernel rounds, and draws its dropout, differently"
                return Mending(
                    "adds need_weights=False", [Edit(end, end, ", need_weights=False")], risk
                )
    return None


MENDS: dict[str, Callable[[Spot], Mending | None]] = {
    "Detach": _detach,
    "Clone": partial(_call_on_stored, "clone", ""),
    "MoveToHost": partial(_call_on_stored, "detach().cpu", "later code may expect it on the GPU"),
    "Delete": _delete,
    "Freeze": _freeze,
    "NoGrad": _no_grad,
    "NoRetainedGraph": _no_retained_graph,
    "NoAttentionWeights": _no_attention_weights,
}
