"""Proves that a backward call need not retain its graph."""

import ast

from whyoom._source.edits.libraries import COMPUTING_LIBRARIES, COMPUTING_METHODS
from whyoom._source.edits.project import Function
from whyoom._source.edits.proofs import Proofs
from whyoom._source.edits.reach import reachable
from whyoom._source.edits.uses import GRADIENT, Unproven
from whyoom._source.edits.values import Values
from whyoom._source.flow import name_of

_CALL_A_MODEL = {"forward", "checkpoint", "checkpoint_sequential", "functional_call"}
_SHARED = "another backward call may need the graph"


def prove(proofs: Proofs, call: ast.Call, graph_lines: list[list[int]]) -> None:
    """No backward call, this one included, may come to the same graph again.

    `graph_lines` has, for each place that made a node of a recorded graph, the lines of the
    edited file that were running."""
    values, project = proofs.values, proofs.values.project
    others = [it for it in proofs.backward_calls() if it is not call]
    if proofs.backward_sites > 1 + len(others):
        raise Unproven(_SHARED)
    if any(it.arg == "create_graph" for it in call.keywords):
        raise Unproven("it builds a graph of the gradients", call)
    repeated = (
        it for it in project.ancestors(call) if isinstance(it, ast.For | ast.While | Function)
    )
    if not isinstance(iteration := next(repeated, None), ast.For | ast.While | ast.FunctionDef):
        raise Unproven("it stands in no loop or function", call)
    own_lines = range(iteration.body[0].lineno, (iteration.body[-1].end_lineno or 0) + 1)
    if not graph_lines or not all(
        any(line in own_lines for line in lines) for lines in graph_lines
    ):
        raise Unproven("part of the graph may be made once, and used in every step", call)
    if others:
        _shares_no_nodes(proofs, call, others, iteration.body)
    follower = proofs.follower(GRADIENT)
    proofs.follow_what_is_kept(reachable(values, iteration.body), follower)
    for node in ast.walk(project.scope(call)):
        is_inside = project.is_inside(node, iteration.body)
        if isinstance(node, ast.Call) and not is_inside and values.is_object_call(node):
            follower.value(node)
        elif (
            isinstance(node, ast.Return)
            and node.value
            and is_inside
            and not values.has_no_tensor(node.value)
        ):
            follower.value(node.value)
        elif (
            isinstance(node, ast.Name)
            and is_inside
            and _is_from_earlier_iteration(values, node, iteration)
        ):
            follower.value(node)


def _shares_no_nodes(
    proofs: Proofs, call: ast.Call, others: list[ast.Call], body: list[ast.stmt]
) -> None:
    """No graph that a round starts may lead both to `call` and to another backward call. A GAN's
    two losses pass if the discriminator's is of `fake.detach()`."""
    values, project = proofs.values, proofs.values.project
    keywords = (it for it in project.parents if isinstance(it, ast.keyword))
    if (
        project.attributes["requires_grad"]
        or project.attributes["requires_grad_"]
        or any(it.arg in ("requires_grad", "create_graph") for it in keywords)
    ):
        # Then any tensor may start a graph, and not only a weight.
        raise Unproven(_SHARED, others[0])
    for start in (it for it in reachable(values, body) if _may_start_graph(values, it)):
        try:
            proofs.follower(GRADIENT, allowed=others).value(start)
        except Unproven:
            proofs.follower(GRADIENT, allowed=[call]).value(start)


def _may_start_graph(values: Values, node: ast.AST) -> bool:
    """Whether the node calls a model or reads a weight. What a `forward` makes is followed from the
    module's call."""
    project = values.project
    if not isinstance(node, ast.expr) or getattr(project.scope(node), "name", "") == "forward":
        return False
    match node:
        case ast.Call() if values.is_object_call(node) or name_of(node.func) in _CALL_A_MODEL:
            return True
        case ast.Call(func=callee) if library := project.library(callee):
            return library not in COMPUTING_LIBRARIES
        case ast.Call(func=ast.Attribute(attr=method)):
            return not (values.is_own_method(node) or method in COMPUTING_METHODS)
        case ast.Attribute(ctx=ast.Load(), attr=name):
            made = (it for store in project.stores(name) for it in values.objects(store))
            return "weight" in name or "bias" in name or any(map(_is_parameter, made))
        case ast.Name(ctx=ast.Load()):
            return any(map(_is_parameter, values.objects(node)))
    return False


def _is_parameter(made: ast.AST) -> bool:
    return isinstance(made, ast.Call) and "Parameter" in (name_of(made.func) or "")


def _is_from_earlier_iteration(
    values: Values, name: ast.Name, iteration: ast.For | ast.While | ast.FunctionDef
) -> bool:
    """Whether a name may read a tensor that an earlier pass through the loop or function has
    set."""
    project = values.project
    is_read = isinstance(name.ctx, ast.Load) or isinstance(project.parents[name], ast.AugAssign)
    if not is_read or (isinstance(iteration, ast.FunctionDef) and project.is_local(name)):
        return False
    since = project.since_surely_bound(name)
    inside = (it for it in project.reaching(name) if project.is_inside(it, iteration.body))
    return not (since and project.is_inside(since[0], [iteration])) and not all(
        map(values.has_no_tensor, inside)
    )
