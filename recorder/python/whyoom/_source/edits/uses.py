"""Follows a value forwards through the source, to every place where it is used.

It goes through variables, attributes, containers, calls and returns. Each use must be one that is
known to be harmless. The first that is not raises `Unproven`.
"""

import ast
from collections.abc import Collection
from dataclasses import dataclass

from whyoom._source.edits import containers
from whyoom._source.edits.libraries import (
    ABOUT_GRAPH,
    BACKWARD,
    COMPUTING_LIBRARIES,
    MAKING_MODULES,
    READERS,
    REDUCTIONS,
    TENSOR_METHODS,
    is_loss_class,
)
from whyoom._source.edits.project import COMPREHENSIONS, Binding, Function
from whyoom._source.edits.values import Values
from whyoom._source.flow import is_adding, name_of

_ONLY_READ = {
    *("zip", "enumerate", "list", "tuple", "sorted", "dict", "min", "max", "save", "matmul"),
    *("normalize", "cosine_similarity", "topk", "cdist", "einsum", "cross_entropy", "mse_loss"),
}
"""Functions that are known to write to no argument. An optimizer does, and `np.clip` may."""
KNOWN_OBJECTS = MAKING_MODULES | {"tqdm"}
"""The libraries whose objects have no method that calls backward."""
_IN_PLACE_ON_ARRAYS = {"fill", "sort", "put", "resize", "partition"}
_DESCRIBE = {"item", "tolist", "shape", "size", "dim", "ndim", "numel", "dtype", "device"}
_DEEPEST_CALL = 4
"""Deeper than this, a call's result is taken to contain the value, without a look at its
returns."""


class Unproven(Exception):
    """The source does not show that an edit is safe. The text says why, and `node` where."""

    def __init__(self, reason: str, node: ast.AST | None = None) -> None:
        self.reason, self.node = reason, node


@dataclass(frozen=True)
class Concern:
    """What must not happen to a value."""

    reason: str
    ended_by: set[str]
    """Attributes, methods and functions whose result need not be followed, as with `.item()`."""
    is_about_writes: bool


GRADIENT = Concern(
    "a backward call may need this graph",
    _DESCRIBE | {"detach", "data", "numpy", "argmax", "argmin"},
    is_about_writes=False,
)
WRITE = Concern(
    "the view or its tensor may be changed later",
    _DESCRIBE
    | REDUCTIONS
    | {
        "clone",
        "cat",
        "stack",
        "argmax",
        "argmin",
        "softmax",
        "log_softmax",
        "sigmoid",
        "topk",
        "vstack",
        "concatenate",
    },
    is_about_writes=True,
)

Calls = tuple[ast.Call | None, ...]
"""The calls through which a value has entered the function that it is in, the outermost first. A
return leads back to the last of them, or nowhere if that is None."""


class Follower:
    """Checks that the `concern` cannot happen to the values that it is given."""

    def __init__(
        self, values: Values, concern: Concern, library_trains: bool, allowed: Collection[ast.Call]
    ) -> None:
        """`library_trains` says that a framework calls backward, so the source does not show it.
        The value may reach the backward calls that are `allowed`."""
        self._values, self._project, self._concern = values, values.project, concern
        self._library_trains, self._allowed = library_trains, allowed
        self._seen: set[tuple[ast.AST, Calls]] = set()
        self._pending: list[tuple[ast.AST, Calls]] = []

    def value(self, node: ast.AST) -> None:
        """Follows the value of an expression."""
        self._add(node, ())
        self._finish()

    def target(self, node: ast.expr) -> None:
        """Follows whatever is assigned to a variable or an attribute."""
        self._bind(node, ())
        self._finish()

    def container(self, node: ast.expr) -> None:
        """Follows whatever is added to a container."""
        self._store_in(node, ())
        self._finish()

    def _add(self, node: ast.AST, calls: Calls) -> None:
        if (node, calls) not in self._seen:
            self._seen.add((node, calls))
            self._pending.append((node, calls))

    def _finish(self) -> None:
        while self._pending:
            self._project.spend()
            self._use(*self._pending.pop())

    def _fail(self, node: ast.AST) -> None:
        raise Unproven(self._concern.reason, node)

    def _write(self, node: ast.AST) -> None:
        """The value may be changed in place here."""
        if self._concern.is_about_writes:
            self._fail(node)

    def _use(self, node: ast.AST, calls: Calls) -> None:
        """Takes one step, from an expression that has the value to the node around it."""
        match parent := self._project.parents[node]:
            case _ if any(parent in (it, it.func) for it in self._allowed):
                pass
            case (
                ast.Expr()
                | ast.Compare()
                | ast.FormattedValue()
                | ast.If()
                | ast.While()
                | ast.Assert()
            ):
                pass
            case ast.IfExp(test=other) | ast.Subscript(slice=other) if other is node:
                pass
            case ast.BinOp(op=ast.Mod(), left=ast.Constant()) | ast.Slice():
                pass
            case ast.Subscript(ctx=ast.Store() | ast.Del()) if containers.is_list_or_dict(
                self._values, node
            ) and not isinstance(self._project.parents[parent], ast.AugAssign):
                pass  # An item is replaced, and none is changed.
            case (
                ast.Attribute(ctx=ast.Store() | ast.Del())
                | ast.Subscript(ctx=ast.Store() | ast.Del())
            ):
                self._write(parent)
            case ast.Attribute(attr=name):
                self._use_attribute(parent, name, calls)
            case ast.Call(func=callee) if callee is not node:
                self._pass(parent, node, calls)
            case ast.BinOp() if self._is_without_grad(parent):
                pass
            case ast.BinOp(op=ast.Sub() | ast.Div() | ast.MatMult() | ast.Pow()) if (
                self._concern.is_about_writes
            ):
                pass  # The result is a new tensor. With `+` or `*`, it may be a list of the old ones.
            case ast.AugAssign(target=target):
                if target is node:
                    self._write(parent)
                self._bind(target, calls)
            case ast.Assign(targets=targets):
                for target in targets:
                    self._bind(target, calls)
            case (
                ast.AnnAssign(target=target)
                | ast.For(target=target)
                | ast.comprehension(target=target)
            ):
                self._bind(target, calls)
            case ast.NamedExpr(target=target):
                self._bind(target, calls)
                self._add(parent, calls)
            case ast.Return() | ast.Yield() | ast.YieldFrom() | ast.Lambda():
                self._leave(self._project.scope(node), node, calls)
            case _ if isinstance(parent, _CARRIERS):
                self._add(parent, calls)
            case _:
                self._fail(node)

    def _use_attribute(self, node: ast.Attribute, name: str, calls: Calls) -> None:
        if name in ABOUT_GRAPH and not self._concern.is_about_writes:
            self._fail(node)
        if is_in_place(name) or name in _IN_PLACE_ON_ARRAYS:
            self._write(node)
        if name not in self._concern.ended_by:
            self._add(node, calls)

    def _pass(self, call: ast.Call, argument: ast.AST, calls: Calls) -> None:
        """The value is an argument of `call`."""
        project, values = self._project, self._values
        name, library = project.name(call.func) or "", project.library(call.func)
        receiver = call.func.value if isinstance(call.func, ast.Attribute) and not library else None
        if (
            name in BACKWARD
            or name in ("setattr", "exec", "eval")
            or {"autograd", "optim"} & set((project.imported(call.func) or "").split("."))
        ):
            self._fail(call)
        if is_in_place(name) or {it.arg for it in call.keywords} & {"out", "inplace"}:
            self._write(call)
        # A module's result is followed in any case, so its returns need not be.
        is_result_followed = values.is_object_call(call) or len(calls) >= _DEEPEST_CALL
        for function in values.callees(call):
            # What wraps a function, as `partial` does, may shift its arguments.
            is_wrapped = values.is_object_call(call) and project.is_passed_on(function)
            for parameter in project.parameters(function, call, None if is_wrapped else argument):
                self._bind(parameter, (None,) if is_result_followed else (*calls, call))
        if is_result_followed:
            self._add(call, calls)
        self._pass_to_callbacks(call)
        if values.is_object_call(call):
            if not all(is_loss_class(project, it) for it in values.objects(call.func)):
                self._write(call)  # It may be `ReLU(inplace=True)`.
        elif values.is_own_method(call):
            pass
        elif receiver is not None and (is_adding(name) or is_in_place(name)):
            self._store_in(receiver, calls)
            self._add(call, calls)
        elif project.defined(call.func) or (name in READERS and library != "torch"):
            if receiver is not None and name in TENSOR_METHODS:
                self._add(call, calls)
        elif library in COMPUTING_LIBRARIES:
            if name not in WRITE.ended_by | _ONLY_READ:
                self._write(call)
            if name not in self._concern.ended_by and not (
                library == "torch" and self._is_without_grad(call)
            ):
                self._add(call, calls)
        elif project.defined_classes(call.func) or name in TENSOR_METHODS:
            self._add(call, calls)
        elif receiver and values.is_made_by(receiver, KNOWN_OBJECTS):
            self._write(call)
            self._add(call, calls)
        else:
            self._fail(call)

    def _pass_to_callbacks(self, call: ast.Call) -> None:
        """A library may give the value to a function among the other arguments, as `map` does."""
        project = self._project
        if project.defined(call.func):
            return
        for other in (*call.args, *(it.value for it in call.keywords)):
            if name_of(other) in BACKWARD:
                self._fail(other)
            for function in [other] if isinstance(other, ast.Lambda) else project.defined(other):
                for parameter in project.parameters(function, call, None):
                    self._bind(parameter, (None,))

    def _is_without_grad(self, node: ast.AST) -> bool:
        return not self._concern.is_about_writes and self._project.is_without_grad(node)

    def _leave(self, function: ast.AST, node: ast.AST, calls: Calls) -> None:
        """The value is returned or yielded from `function`."""
        if calls:
            if calls[-1]:
                self._add(calls[-1], calls[:-1])
            return
        assert isinstance(function, Function)
        if isinstance(function, ast.FunctionDef) and "property" in map(
            name_of, function.decorator_list
        ):
            return self._follow_attribute(function.name)
        is_models = getattr(function, "name", "") == "forward" and not self._library_trains
        if self._values.is_called_unseen(function) and not is_models:
            self._fail(node)
        for call in self._values.callers(function):
            self._add(call, ())

    def _bind(self, target: ast.AST, calls: Calls) -> None:
        """The value is assigned to `target`."""
        project = self._project
        match target:
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for part in parts:
                    self._bind(part, calls)
            case ast.Starred(value=value):
                self._bind(value, calls)
            case ast.Subscript(value=container):
                self._store_in(container, calls)
            case ast.Attribute(attr=name):
                self._follow_attribute(name)
            case ast.Name() | ast.arg():
                self._follow_variable(target, project.reads(target), calls)

    def _follow_variable(self, variable: Binding, reads: list[ast.Name], calls: Calls) -> None:
        project = self._project
        for call in (it for name in ("locals", "globals", "vars") for it in project.calls[name]):
            is_later = call.lineno > variable.lineno and project.scope(call) is project.scope(
                variable
            )
            if is_later and not call.args:
                self._fail(call)
        for read in reads:
            self._add(read, calls if project.is_local(read) else ())
        if project.is_global(variable):
            for other in project.attributes[project.name(variable) or ""]:
                if (
                    isinstance(other.ctx, ast.Load)
                    and project.imported(other)
                    and not project.library(other)
                ):
                    self._add(other, ())

    def _follow_attribute(self, name: str) -> None:
        project = self._project
        for other in project.attributes[name]:
            is_read = isinstance(other.ctx, ast.Load) or isinstance(
                project.parents[other], ast.AugAssign
            )
            # With `self.sum` as the holder, `x.sum()` is another thing.
            if is_read and not project.library(other) and not project.is_called(other):
                self._add(other, ())
        for call in project.calls["getattr"]:
            if any(isinstance(it, ast.Constant) and it.value == name for it in call.args):
                self._add(call, ())

    def _store_in(self, container: ast.expr, calls: Calls) -> None:
        """The value is added to `container`, so it is wherever that is, under any name."""
        project, root = self._project, containers.split(container)[0]
        if (made := containers.creations(self._values, container)) is None:
            return self._fail(container)
        for creation in made:
            self._add(creation, ())
        if isinstance(root, ast.Attribute):
            self._follow_attribute(root.attr)
        elif isinstance(root, ast.Name):
            reads = [it for binding in project.reaching(root) for it in project.reads(binding)]
            self._follow_variable(root, reads, calls)


_CARRIERS = (
    ast.BinOp
    | ast.UnaryOp
    | ast.BoolOp
    | ast.IfExp
    | ast.Subscript
    | ast.Call
    | ast.keyword
    | ast.Starred
    | ast.Tuple
    | ast.List
    | ast.Set
    | ast.Dict
    | COMPREHENSIONS
)
"""Expressions whose value may contain, or be computed from, the value of one of their parts."""


def is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")
