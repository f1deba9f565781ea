"""The program's code that a statement may run."""

import ast
from collections.abc import Iterator, Sequence

from whyoom._source.edits.project import Function, defaults
from whyoom._source.edits.values import Values
from whyoom._source.flow import name_of

Constants = dict[str, object]
"""The parameters of a function that are known to have a literal value."""


def reachable(values: Values, roots: Sequence[ast.AST]) -> list[ast.AST]:
    """Every node that may run. Literal arguments are taken into account, so `run_epoch(False)` does
    not reach the code under `if train:`."""
    project, nodes = values.project, list[ast.AST]()
    pending: list[tuple[ast.AST, Constants]] = [(it, {}) for it in roots]
    pending += [(hook, {}) for hook in _hooks(values)]
    seen = set[tuple[ast.AST, str]]()
    while pending:
        root, constants = pending.pop()
        if (root, repr(constants)) in seen:
            continue
        seen.add((root, repr(constants)))
        for node in _walk(root, constants):
            nodes.append(node)
            if isinstance(node, ast.Call):
                pending += [(it, _constants(values, it, node)) for it in values.callees(node)]
            elif isinstance(node, ast.Name | ast.Attribute) and not project.is_called(node):
                # A function that is passed on, or a property.
                pending += [(it, {}) for it in project.defined(node)]
    return nodes


def _hooks(values: Values) -> Iterator[ast.AST]:
    """The forward hooks that the program registers, which may run whenever any module is called."""
    for name, calls in list(values.project.calls.items()):
        if name and name.startswith("register_") and "forward" in name:
            yield from (argument for call in calls for argument in call.args)


def _constants(values: Values, function: Function, call: ast.Call) -> Constants:
    """The parameters that get a literal in this call, and that the function does not change."""
    project, given = values.project, defaults(function)
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    for argument in arguments:
        value = argument.value if isinstance(argument, ast.keyword) else argument
        parameters = project.parameters(function, call, argument)
        given |= dict.fromkeys(parameters, value if len(parameters) == 1 else None)
    return {
        parameter.arg: value.value
        for parameter, value in given.items()
        if isinstance(value, ast.Constant) and project.bindings(parameter) == [parameter]
    }


def _walk(node: ast.AST, constants: Constants) -> Iterator[ast.AST]:
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and (truth := _truth(node.test, constants)) is not None:
        children = [*(node.body if truth else node.orelse)]
    for child in children:
        # A function inside may have parameters of the same names.
        yield from _walk(child, {} if isinstance(child, Function) else constants)


def _truth(test: ast.expr, constants: Constants) -> bool | None:
    """The value of a condition, or None if `constants` do not decide it."""
    match test:
        case ast.Name(id=name) if name in constants:
            return bool(constants[name])
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return None if (truth := _truth(operand, constants)) is None else not truth
        case ast.BoolOp(op=ast.And(), values=parts):
            return False if False in (_truth(it, constants) for it in parts) else None
        case ast.Compare(
            left=ast.Name() as left, ops=[operator], comparators=[ast.Constant(value=other)]
        ) if name_of(left) in constants and isinstance(
            operator, ast.Eq | ast.NotEq | ast.Is | ast.IsNot
        ):
            return (constants[left.id] == other) == isinstance(operator, ast.Eq | ast.Is)
    return None
