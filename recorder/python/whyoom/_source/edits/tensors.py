"""Judges which stored values are worth an edit, and which can take one without a check.

`may_have_graph` and `may_be_view` are guesses. They choose what to edit, and prove nothing.
"""

import ast
from collections.abc import Iterator

from whyoom._source.edits.libraries import ONLY_OF_TENSORS, REDUCTIONS, is_loss_class
from whyoom._source.edits.values import Values
from whyoom._source.flow import name_of

VIEWS = {
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute"),
    *("t", "detach", "narrow", "select", "cpu", "to", "float", "contiguous"),
}
"""The common methods that may return a view, or the tensor itself."""
_WITHOUT_GRAPH = {
    *("detach", "data", "item", "tolist", "numpy", "argmax", "argmin", "eq", "long"),
    *("shape", "size", "numel", "device", "dtype"),
}


def may_have_graph(values: Values, value: ast.AST) -> bool:
    """Whether a value seems to be computed from a module's result, with nothing to cut the graph
    on the way."""
    project, pending, seen = values.project, [value], set[ast.AST]()
    while pending:
        for origin in values.origins(pending.pop()):
            if origin in seen or values.has_no_tensor(origin):
                continue
            seen.add(origin)
            if isinstance(origin, ast.Call) and values.is_object_call(origin):
                return True
            if isinstance(origin, ast.arg):
                function = project.function_of(origin)
                is_hook = project.is_passed_on(function)
                if origin.arg != "self" and (is_hook or getattr(function, "name", "") == "forward"):
                    return True
            pending += _computed_from(values, origin)
    return False


def _computed_from(values: Values, origin: ast.AST) -> Iterator[ast.AST]:
    """The expressions whose graphs become part of this one's."""
    match origin:
        case ast.Compare():
            pass
        case ast.Attribute(attr=name) if name in _WITHOUT_GRAPH:
            pass
        case ast.Name(ctx=ast.Store()):
            outer = values.project.ancestors(origin)
            loop = next((it for it in outer if not isinstance(it, ast.Tuple)), None)
            if isinstance(loop, ast.For | ast.comprehension):
                yield loop.iter
        case ast.Call(func=callee, args=arguments, keywords=keywords):
            if name_of(callee) not in _WITHOUT_GRAPH:
                yield from (*arguments, *(it.value for it in keywords))
                if isinstance(callee, ast.Attribute):
                    yield callee.value
        case _:
            yield from (it for it in ast.iter_child_nodes(origin) if isinstance(it, ast.expr))


def may_be_view(values: Values, value: ast.AST) -> bool:
    """Whether a value seems to be a slice of a module's result."""

    def is_slice(origin: ast.AST) -> bool:
        match origin:
            case ast.Subscript(value=whole):
                return may_have_graph(values, _before_views(whole))
            case ast.Call(func=ast.Attribute(value=whole, attr=method)) if method in VIEWS:
                return any(map(is_slice, values.origins(whole)))
        return False

    return any(map(is_slice, values.origins(value)))


def _before_views(value: ast.expr) -> ast.expr:
    match value:
        case ast.Call(func=ast.Attribute(value=whole, attr=method)) if method in VIEWS:
            return _before_views(whole)
    return value


def is_single_tensor(values: Values, value: ast.AST) -> bool:
    """Whether a value is always one tensor, and no tuple of them.

    `Values.is_tensor` takes any result of a module for a tensor, which is right only where the
    recording has seen one. This asks for more: the operation itself must give a tensor.
    """

    asked = set[ast.AST]()

    def is_always_single(part: ast.AST) -> bool:
        if part in asked:
            return False
        asked.add(part)
        is_loss = isinstance(part, ast.Name) and values.is_loss(part)
        return is_loss or all(map(is_single, values.origins(part)))

    def is_single(origin: ast.AST) -> bool:
        match origin:
            case ast.BinOp(left=left, right=right):
                return is_always_single(left) or is_always_single(right)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return is_always_single(operand)
            case ast.Call(func=callee) if full_name := values.project.imported(callee):
                is_loss = full_name.startswith("torch.nn.functional.") and full_name.endswith(
                    ("_loss", "_entropy", "_with_logits", "kl_div")
                )
                return is_loss or (
                    full_name.startswith("torch.")
                    and name_of(callee) in ONLY_OF_TENSORS | REDUCTIONS | {"cat", "stack"}
                )
            case ast.Call(func=callee) if values.is_object_call(origin):
                return all(is_loss_class(values.project, it) for it in values.objects(callee))
            case ast.Call(func=ast.Attribute(attr=method)):
                return method in ONLY_OF_TENSORS | REDUCTIONS and values.is_tensor(origin)
        return False

    return is_always_single(value)
