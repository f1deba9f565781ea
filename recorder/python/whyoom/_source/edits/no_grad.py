"""The edit that puts statements under `with torch.no_grad():`, and the choice of which."""

import ast
from collections.abc import Iterator

from whyoom._source.edits.libraries import is_loss_class
from whyoom._source.edits.project import Function
from whyoom._source.edits.reach import reachable
from whyoom._source.edits.site import Edit, Site
from whyoom._source.edits.source import Replacement
from whyoom._source.edits.values import Values

SIMPLE = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr | ast.Return
_SUSPENDING = ast.Yield | ast.YieldFrom | ast.Await | ast.AsyncFor | ast.AsyncWith


def around_model_calls(stack: list[Site], must_call_model: bool = False) -> Iterator[Edit | None]:
    """Edits that keep a stack from making its graph, the best first. The stack starts innermost.

    The best covers every call of a model in the nearest loop, with as few lines as it can. A
    model's own `forward` is left alone, since it is meant for training too.
    """
    choices: list[tuple[Site, list[ast.stmt]]] = []
    fallbacks: list[tuple[Site, list[ast.stmt]]] = []
    is_past_loop = False
    for site in (it for it in stack if not _is_in_forward(it)):
        (fallbacks if is_past_loop else choices).append((site, [site.statement]))
        if not is_past_loop:
            choices.append((site, _from_first_to_last_model_call(site)))
        is_past_loop = is_past_loop or _loop_around(site) is not None
    counted = [(len(_model_calls(site.files.values, it)), site, it) for site, it in choices]
    counted.sort(key=lambda it: -it[0])
    counted += [(len(_model_calls(site.files.values, it)), site, it) for site, it in fallbacks]
    # Where a model is called, an edit around other lines would leave its graph as it is.
    fewest = 1 if must_call_model or any(count for count, _, _ in counted) else 0
    return (around(site, statements) for count, site, statements in counted if count >= fewest)


def is_evaluation(stack: list[Site]) -> bool:
    """Whether the stack calls a model in a loop that trains nothing."""
    for site in stack:
        if loop := _loop_around(site):
            return not site.was_trained([loop]) and bool(_model_calls(site.files.values, [loop]))
    return bool(stack) and not stack[0].trace["trained_lines"]


def _is_in_forward(site: Site) -> bool:
    return getattr(site.files.values.project.scope(site.statement), "name", "") == "forward"


def _loop_around(site: Site) -> ast.For | ast.While | None:
    outer = site.files.values.project.ancestors(site.statement)
    nearest = next((it for it in outer if isinstance(it, ast.For | ast.While | Function)), None)
    return nearest if isinstance(nearest, ast.For | ast.While) else None


def _model_calls(values: Values, statements: list[ast.stmt]) -> set[ast.Call]:
    """The calls of modules that may have weights, which the statements run outside any `forward`."""
    project = values.project
    return {
        node
        for node in reachable(values, statements)
        if isinstance(node, ast.Call)
        and values.is_object_call(node)
        and getattr(project.scope(node), "name", "") != "forward"
        and not project.is_without_grad(node)
        and not all(is_loss_class(project, it) for it in values.objects(node.func))
    }


def _from_first_to_last_model_call(site: Site) -> list[ast.stmt]:
    """The part of the loop's body, or else of the statement's block, that calls models."""
    values, loop = site.files.values, _loop_around(site)
    block = loop.body if loop else values.project.block(site.statement)
    calling = [
        index
        for index, it in enumerate(block)
        if values.project.is_inside(site.statement, [it])
        or (not isinstance(it, Function | ast.ClassDef) and _model_calls(values, [it]))
    ]
    return block[calling[0] : calling[-1] + 1] if calling else [site.statement]


def around(site: Site, statements: list[ast.stmt]) -> Edit | None:
    """Puts adjacent statements under `with torch.no_grad():`."""
    source, torch = site.source, site.source.imported_as("torch")
    nodes = [it for statement in statements for it in ast.walk(statement)]
    indent = source.indent(statements[0])
    if (
        not torch
        or indent is None
        or source.indent(statements[-1]) is None
        or (statements == [site.statement] and not isinstance(site.statement, SIMPLE))
        or site.was_trained(statements)
        # While a generator is suspended, `no_grad` would apply to the code that drives it.
        or any(isinstance(it, _SUSPENDING | ast.FunctionDef | ast.ClassDef) for it in nodes)
        or any(
            it.lineno != it.end_lineno
            for it in nodes
            if isinstance(it, ast.Constant | ast.JoinedStr)
        )
    ):
        return None
    lines = range(statements[0].lineno, (statements[-1].end_lineno or 0) + 1)
    starts = [source.offset(line) for line in lines if source.lines[line - 1].strip()]
    step, opening = source.indent_step(), f"{indent}with {torch}.no_grad():{source.newline}"
    indents = [Replacement(at, at, opening + step if at == starts[0] else step) for at in starts]
    return site.edit("runs it under torch.no_grad()", indents, lambda it: it.no_grad(statements))
