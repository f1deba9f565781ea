"""The edit that breaks the cycle which `backward(create_graph=True)` makes.

That call stores a graph in an input's `.grad`, and the graph refers back to the input. Python's
collector cannot see this cycle, so it lasts until `.grad` is set to None.
"""

import ast

from whyoom._source.edits.libraries import BACKWARD, ONLY_OF_TENSORS, REDUCTIONS
from whyoom._source.edits.project import Project
from whyoom._source.edits.proofs import Proofs
from whyoom._source.edits.reach import reachable
from whyoom._source.edits.site import Edit, Site
from whyoom._source.edits.tensors import VIEWS
from whyoom._source.edits.uses import Unproven
from whyoom._source.flow import name_of

_MAY_BE_READ = "other code may read the input's gradient"
_MAKE_NEW = REDUCTIONS | (ONLY_OF_TENSORS - VIEWS) | {"clone"}
"""Methods whose result shares no memory with the tensor."""


def reset_gradient(site: Site) -> Edit | None:
    """Adds `x.grad = None` after the last statement of the block that reads `x.grad`."""
    block = site.files.values.project.block(site.statement)
    reads = [
        node
        for statement in block[block.index(site.statement) + 1 :]
        for node in ast.walk(statement)
        if isinstance(node, ast.Attribute) and node.attr == "grad"
    ]
    inputs = [it.value for it in reads if isinstance(it.value, ast.Name)]
    if not inputs or len(inputs) < len(reads) or len({it.id for it in inputs}) > 1:
        return None
    last = site.files.values.project.statement(reads[-1])
    if last not in block or isinstance(last, ast.Return):
        return None
    name = inputs[0].id
    line = site.source.line_after(last, f"{name}.grad = None")
    return site.edit(
        f"resets {name}.grad", line, lambda it: _prove(it, inputs[-1], reads, site.statement)
    )


def _prove(
    proofs: Proofs, variable: ast.Name, reads: list[ast.Attribute], backward: ast.stmt
) -> None:
    """The input is made anew each time, and only `reads` look at its gradient."""
    values, project = proofs.values, proofs.values.project
    bindings = project.reaching(variable)
    made = project.parents[bindings[0]] if len(bindings) == 1 else None
    if not (
        isinstance(made, ast.Assign)
        and len(made.targets) == 1
        and _is_new_input(project, made.value)
        and project.since_surely_bound(variable)
        and made.lineno < backward.lineno
    ):
        raise Unproven("the input may outlive this step", variable)
    for other in project.attributes["grad"]:
        if other not in reads and not project.imported(other):
            raise Unproven(_MAY_BE_READ, other)
    for use in project.reads(bindings[0]):
        parent = project.parents[use]
        is_computed = isinstance(parent, ast.BinOp) or (
            isinstance(parent, ast.Call)
            and (
                values.is_object_call(parent)
                or project.imported(parent.func) == "torch.autograd.grad"
            )
        )
        is_marked = name_of(parent) == "requires_grad" or (
            name_of(parent) == "requires_grad_"
            and isinstance(project.parents[project.parents[parent]], ast.Expr)
        )
        if not (
            is_computed
            or is_marked
            or parent in reads
            or name_of(parent) in _MAKE_NEW | {"shape", "size"}
        ):
            raise Unproven(_MAY_BE_READ, use)
    # A later backward call adds to `.grad` in place. Without the edit, that changes what was read.
    before_backward = []
    for statement in _after(project, backward, made):
        calls = (it for it in reachable(values, [statement]) if isinstance(it, ast.Call))
        if any(name_of(it.func) in BACKWARD for it in calls):
            break
        before_backward.append(statement)
    for read in reads:
        _is_used_up(project, read, before_backward)


def _after(project: Project, statement: ast.stmt, made: ast.stmt) -> list[ast.stmt]:
    """The statements that follow one, as far as the end of the block in which the input is `made`."""
    block, outer = project.block(statement), project.parents[statement]
    later = block[block.index(statement) + 1 :]
    if made in block:
        return later
    if not isinstance(outer, ast.If | ast.With):
        raise Unproven("the input's gradient may add up over several rounds", outer)
    return later + _after(project, outer, made)


def _is_new_input(project: Project, value: ast.expr) -> bool:
    """Such as `(a + b).requires_grad_()`, `x.clone().requires_grad_()` or `torch.rand(…)`."""
    match value:
        case ast.Call(func=callee) if project.library(callee):
            return (project.imported(callee) or "").startswith(("torch.rand", "torch.linspace"))
        case ast.Call(func=ast.Attribute(value=inner, attr="requires_grad_" | "to" | "cuda")):
            return _is_new_input(project, inner)
        case ast.Call(func=ast.Attribute(attr=method)):
            return method in ("clone", "detach")
    return isinstance(value, ast.BinOp)


def _is_used_up(project: Project, value: ast.AST, statements: list[ast.stmt]) -> None:
    """The gradient, under any name, is only computed with, and only in these statements."""
    project.spend()
    if project.is_inside(value, statements) and project.scope(value) is project.scope(
        statements[0]
    ):
        match parent := project.parents[value]:
            case ast.BinOp():
                return
            case ast.Attribute(attr=name) if name in _MAKE_NEW | {"size", "shape"}:
                return
            case ast.Attribute(attr=name) if name in VIEWS:
                return _is_used_up(project, project.parents[parent], statements)
            case ast.Subscript(ctx=ast.Load()):
                return _is_used_up(project, parent, statements)
            case ast.Assign(targets=[ast.Name() as alias]):
                for read in project.reads(alias):
                    _is_used_up(project, read, statements)
                return
    raise Unproven("a later backward call may add to the gradient that was read", value)
