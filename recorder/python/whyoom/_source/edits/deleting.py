"""Where a `del` may go: after the variable's last use, before the peak, and only if it frees something."""

import ast

from whyoom._source.edits.project import Function, Project
from whyoom._source.flow import is_adding, name_of

_SHARING = {
    *("detach", "view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute"),
    *("t", "to", "cuda", "float", "contiguous", "chunk", "split", "get", "values"),
    *("items", "copy"),
}
"""Methods whose result may hold the memory of what they are called on."""
_WITHOUT_MEMORY = {
    *("item", "tolist", "shape", "size", "numel", "dtype", "device", "float", "int", "len"),
}
"""Attributes and functions whose result is a number or a description, and holds no tensor."""


def last_use(project: Project, definition: ast.stmt, variable: ast.Name | None) -> ast.stmt | None:
    """The statement after which a `del` can go, or None if there may be a later use.

    `definition` assigns to `variable`, or with no variable, is a function that calls itself. All
    uses must follow it in its own block, since only then is it certain that none runs after the
    last.
    """
    name = variable.id if variable else getattr(definition, "name", "")
    scope, block = project.scope(definition), project.block(definition)
    later = block[block.index(definition) :]
    uses = [it for it in ast.walk(scope) if isinstance(it, ast.Name) and it.id == name]
    users = [it for it in later if any(project.is_inside(use, [it]) for use in uses)] or [
        definition
    ]
    is_seen_elsewhere = (
        any(
            name in getattr(it, "names", ())
            for it in ast.walk(project.module(scope))
            if isinstance(it, ast.Global | ast.Nonlocal)
        )
        or isinstance(project.parents[definition], ast.ClassDef)
        or any(
            project.imported(it)
            for it in (*project.names[name], *project.attributes[name])
            if not project.library(it)
        )
        or any(
            it.lineno > definition.lineno and project.scope(it) is scope
            for one in ("locals", "globals", "vars", "eval", "exec")
            for it in project.calls[one]
            if isinstance(it.func, ast.Name) and (one != "vars" or not it.args)
        )
    )
    if variable:
        is_misused = any(
            use is not variable and project.is_inside(use, [definition]) for use in uses
        )
    else:
        is_misused = not all(map(project.is_called, uses)) or any(
            isinstance(it, ast.Yield | ast.YieldFrom) for it in ast.walk(definition)
        )
    is_blocked = (
        is_seen_elsewhere
        or is_misused
        or not all(project.is_inside(use, later) for use in uses)
        or any(
            isinstance(use.ctx, ast.Del) or _is_deferred(project, use, definition) for use in uses
        )
        or isinstance(users[-1], ast.Return)
    )
    return None if is_blocked else users[-1]


def _is_deferred(project: Project, use: ast.Name, definition: ast.stmt) -> bool:
    """Whether the use is in a nested function or a generator, which may run at any later time."""
    for outer in project.ancestors(use):
        if outer in (definition, project.scope(definition)):
            break
        if isinstance(outer, Function | ast.GeneratorExp):
            return True
    return False


def runs_before_peak(
    project: Project, definition: ast.stmt, last: ast.stmt, peak_lines: list[int]
) -> bool:
    """Whether a `del` after the statement `last` would free the variable before the peak.

    `peak_lines` are the lines of this file that were on the stack at the peak. In a loop, a peak
    early in the next iteration comes after the `del` too.
    """
    scope, end = project.scope(definition), last.end_lineno or 0
    statements = [it for it in ast.walk(scope) if isinstance(it, ast.stmt) and it is not scope]
    own_lines = {it.lineno: project.scope(it) is scope for it in statements}
    loops = [
        it
        for it in project.ancestors(definition)
        if isinstance(it, ast.For | ast.While) and project.scope(it) is scope
    ]
    for line in peak_lines:
        is_own = own_lines.get(max((start for start in own_lines if start <= line), default=0))
        if not is_own or line > getattr(scope, "end_lineno", line):
            continue
        # Until its assignment is complete, the variable still has the last iteration's value.
        is_in_next_iteration = bool(loops) and loops[-1].lineno <= line <= (
            definition.end_lineno or 0
        )
        return line > end or is_in_next_iteration
    return False


def all_names(
    project: Project, variable: ast.Name, keys: list[str], through_graph: bool
) -> dict[ast.Name, ast.Assign] | None:
    """Every variable that must go to free the memory, with its assignment. None if something else
    may refer to the memory too.

    After `saved = load(); weights = saved["model"]`, either one gives both. `keys` are the
    dictionary keys on the path from `variable` to the memory.
    """
    found, pending = dict[ast.Name, ast.Assign](), [variable]
    while pending:
        if (name := pending.pop()) in found:
            continue
        assignment = project.parents[name]
        if not (isinstance(assignment, ast.Assign) and assignment.targets == [name]):
            return None
        found[name] = assignment
        others: list[ast.AST] = []
        if whole := _whole(assignment.value):
            others += project.reaching(whole) or [assignment]
        elif name is not variable and not _is_loaded(project, assignment.value):
            return None  # It may be an object that does more than hold tensors, such as a file.
        for use in project.reads(name):
            if _gets_another_name(project, use, keys if name is variable else [], through_graph):
                statement = project.statement(use)
                is_part = isinstance(statement, ast.Assign) and _whole(statement.value) is use
                others += getattr(statement, "targets", []) if is_part else [statement]
        names = [it for it in others if isinstance(it, ast.Name)]
        if len(names) < len(others):
            return None
        pending += names
    return found


def _is_loaded(project: Project, value: ast.expr) -> bool:
    loader = project.imported(value.func) if isinstance(value, ast.Call) else None
    return loader in ("torch.load", "safetensors.torch.load_file")


def _whole(value: ast.expr) -> ast.Name | None:
    """The variable of which a value is all, a part or a view: `batch`, for `batch[0].view(-1)`."""
    match value:
        case ast.Subscript(value=whole) | ast.Attribute(value=whole):
            return _whole(whole)
        case ast.Call(func=ast.Attribute(value=whole, attr=method)):
            return _whole(whole) if method in _SHARING - {"to", "cuda", "float"} else None
        case ast.DictComp(value=ast.Name(), generators=[loop]):
            return _whole(loop.iter)
    return value if isinstance(value, ast.Name) else None


def _may_keep_arguments(project: Project, callee: ast.expr) -> bool:
    """Whether a call may keep its arguments. A class such as `TensorDataset` may, and so may a
    function of the program's that stores anything."""
    stores = (
        it
        for function in project.defined(callee)
        for it in ast.walk(function)
        if isinstance(it, ast.Attribute | ast.Subscript)
    )
    return (name_of(callee) or "")[:1].isupper() or any(
        isinstance(it.ctx, ast.Store) or is_adding(name_of(it) or "") for it in stores
    )


def _gets_another_name(
    project: Project, use: ast.AST, keys: list[str], through_graph: bool
) -> bool:
    """Whether this use may leave another variable holding the memory.

    If the memory is held `through_graph`, anything that is computed from the tensor holds it too.
    """
    for outer in project.ancestors(use):
        match outer:
            case ast.Subscript(slice=ast.Constant(value=str(key))) if keys and key not in keys:
                return False
            case ast.Attribute(attr=name) if name in _WITHOUT_MEMORY - {"float"} or (
                through_graph and name == "detach"
            ):
                return False
            case ast.Call(func=ast.Attribute(attr=method)) if is_adding(method):
                return True
            case ast.Call(func=callee) if callee is not use and _may_keep_arguments(
                project, callee
            ):
                return True
            case ast.Call(func=callee) if name_of(callee) not in _SHARING or callee is not use:
                if not through_graph or name_of(callee) in _WITHOUT_MEMORY:
                    return False
            case ast.BinOp() | ast.UnaryOp() | ast.Compare() if not through_graph:
                return False
            case ast.stmt():
                return isinstance(outer, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.For)
        use = outer
    return False
