"""Proves that an edit cannot change a program's results. Each proof returns, or raises `Unproven`.

A recording may have been cut short, or made with other arguments, so it never shows that something
does not happen later. The trace can only show an edit to be unsafe. That it is safe must follow
from the source.
"""

import ast
from collections.abc import Collection
from dataclasses import dataclass

from whyoom._source.edits import containers, libraries
from whyoom._source.edits.libraries import (
    ABOUT_GRAPH,
    BACKWARD,
    COMPUTING_LIBRARIES,
    COMPUTING_METHODS,
)
from whyoom._source.edits.project import Function
from whyoom._source.edits.reach import reachable
from whyoom._source.edits.tensors import VIEWS
from whyoom._source.edits.uses import (
    GRADIENT,
    KNOWN_OBJECTS,
    WRITE,
    Concern,
    Follower,
    Unproven,
    is_in_place,
)
from whyoom._source.edits.values import Values
from whyoom._source.flow import is_adding, name_of

_COMPUTING = ast.Call | ast.BinOp | ast.UnaryOp | ast.Subscript
"""The expressions that may make a node of a graph."""
_OUTPUT_FIELDS = {"logits", "last_hidden_state", "hidden_states", "pooler_output", "sample", "data"}
"""Attributes of a model's result that are, or hold, the tensors that it has just made."""


@dataclass
class Proofs:
    values: Values
    backward_sites: int
    """How many lines were seen to call backward."""

    def follower(self, concern: Concern, allowed: Collection[ast.Call] = ()) -> Follower:
        project = self.values.project
        has_trainer = any(
            "Trainer" in (name or "") and not project.classes.get(name or "")
            for name, calls in project.calls.items()
            if calls
        )
        library_trains = has_trainer or (self.backward_sites > 0 and not self.backward_calls())
        return Follower(self.values, concern, library_trains, allowed)

    def backward_calls(self) -> list[ast.Call]:
        return [call for name in BACKWARD for call in self.values.project.calls[name]]

    def _never_uses_gradients(self) -> bool:
        return not (self.backward_sites or libraries.may_use_gradients(self.values.project))

    def detach(self, tensor: ast.expr) -> None:
        """No backward call may need the stored tensor's graph."""
        if self._never_uses_gradients():
            return
        follower = self.follower(GRADIENT)
        follower.value(tensor)
        match self.values.project.statement(tensor):
            case ast.AugAssign(target=ast.Name() | ast.Attribute() as target):
                follower.container(target)  # `+=` changes it in place, and it may have other names.

    def clone(self, view: ast.expr) -> None:
        """A copy differs from a view only if one of them is written to. So the view must be of a
        newly made tensor, and neither may be written to under any name."""
        values, follower = self.values, self.follower(WRITE)
        pending: list[ast.AST] = [view]
        seen = set[ast.AST]()
        while pending:
            for node in (it for it in values.origins(pending.pop()) if it not in seen):
                seen.add(node)
                match node:
                    case ast.Subscript(value=base):
                        pending.append(base)
                    case ast.Attribute(value=base, attr=field) if field in _OUTPUT_FIELDS:
                        pending.append(base)
                    case ast.Call(func=ast.Attribute(value=base, attr=method)) if method in VIEWS:
                        pending.append(base)
                    case _ if self._is_new_tensor(node):
                        follower.value(node)
                    case _:
                        raise Unproven(WRITE.reason, node)

    def _is_new_tensor(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call):
            return isinstance(node, ast.BinOp)
        if self.values.is_object_call(node):
            results = [
                it for callee in self.values.callees(node) for it in self.values.results(callee)
            ]
            return all(map(self._is_computed, results))
        name = name_of(node.func) or ""
        return self.values.project.library(node.func) == "torch" and name.startswith(
            ("rand", "zeros", "ones", "cat", "stack")
        )

    def _is_computed(self, result: ast.AST) -> bool:
        """Whether a module returns what it has just computed, and no view of a buffer of its own."""
        project = self.values.project
        project.spend()
        match result:
            case ast.Call(func=ast.Attribute(value=base, attr=method)) if (
                method in VIEWS or is_in_place(method)
            ):
                return self._is_computed(base)
            case ast.Name() if project.is_local(result):
                made = (project.parents[it] for it in project.reaching(result))
                return all(
                    isinstance(it, ast.Assign) and self._is_computed(it.value) for it in made
                )
        return isinstance(result, ast.Call | ast.BinOp)

    def no_grad(self, statements: list[ast.stmt]) -> None:
        """No code that the statements run may need gradients, and nor may any value that they
        make."""
        values, follower = self.values, self.follower(GRADIENT)
        self.has_no_fast_path()
        if self._never_uses_gradients():
            return
        self._is_alone_under_any_autocast(statements)
        inside = [it for statement in statements for it in ast.walk(statement)]
        has_loop = any(isinstance(it, ast.For) for it in inside)
        nodes = reachable(values, [*statements, *(self._iterators() if has_loop else ())])
        for node in nodes:
            if self._may_need_gradients(node):
                raise Unproven("code under it may need gradients", node)
        for node in inside:
            match node:
                case ast.Name(ctx=ast.Store()) if not values.has_no_tensor(node):
                    follower.target(node)  # Unpacking a tensor makes nodes too, and so does `.T`.
                case ast.AugAssign(target=changed):
                    follower.container(changed)
                case ast.Call(func=ast.Attribute(value=changed, attr=name)) if is_in_place(name):
                    follower.container(changed)
            is_read = not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
            if isinstance(node, _COMPUTING) and is_read and not values.has_no_tensor(node):
                follower.value(node)
        self.follow_what_is_kept(nodes, follower)

    def _iterators(self) -> list[Function]:
        """The program's functions that a `for` loop may run without a call in the source."""
        project = self.values.project
        return [
            it
            for name, functions in list(project.functions.items())
            for it in functions
            if name in ("__iter__", "__next__", "__getitem__")
            or any(isinstance(one, ast.Yield | ast.YieldFrom) for one in self.values.results(it))
        ]

    def has_no_fast_path(self) -> None:
        project = self.values.project
        for call in (*project.calls["Transformer"], *project.calls["TransformerEncoder"]):
            if project.library(call.func) == "torch":
                raise Unproven("without gradients, this module may give zeros for padding", call)

    def _is_alone_under_any_autocast(self, statements: list[ast.stmt]) -> None:
        """If the statements run under autocast, they must be all that does.

        Autocast caches the weights that it converts. Under `no_grad`, it would cache them without a
        graph, and later code in the same block would train nothing.
        """
        values, project = self.values, self.values.project
        pending: list[ast.AST] = [statements[0]]
        seen = set(pending)
        while pending:
            for outer in project.ancestors(pending.pop()):
                modes = (
                    it
                    for item in getattr(outer, "items", ())
                    for it in values.origins(item.context_expr)
                )
                if (
                    any("autocast" in ast.dump(it) for it in modes)
                    and getattr(outer, "body", None) != statements
                ):
                    raise Unproven("autocast would keep weights that have no gradients", outer)
                if isinstance(outer, Function):
                    pending += set(values.callers(outer)) - seen
                    seen.update(pending)

    def _may_need_gradients(self, node: ast.AST) -> bool:
        values, project = self.values, self.values.project
        if isinstance(node, ast.Attribute) and node.attr in ABOUT_GRAPH - {"requires_grad_"} | {
            "is_grad_enabled"
        }:
            return True
        if not isinstance(node, ast.Call):
            return False
        name, library = project.name(node.func) or "", project.library(node.func)
        if name in BACKWARD | {"fit", "exec"} or "autograd" in (project.imported(node.func) or ""):
            return True
        if library:
            return library not in COMPUTING_LIBRARIES
        if (
            values.callees(node)
            or values.is_object_call(node)
            or project.defined_classes(node.func)
        ):
            return False
        if not isinstance(node.func, ast.Attribute):
            return True
        receiver = node.func.value
        is_model = any(map(values.is_object_call, project.calls[name_of(receiver)])) and name_of(
            receiver
        )
        is_in_forward = getattr(project.scope(node), "name", "") == "forward"
        return not (
            name in COMPUTING_METHODS
            or is_adding(name)
            or is_model
            or is_in_forward
            or values.is_tensor(receiver)
            or values.is_made_by(receiver, KNOWN_OBJECTS)
        )

    def follow_what_is_kept(self, nodes: list[ast.AST], follower: Follower) -> None:
        """Follows each value that `nodes` store anywhere but in their own functions' locals."""
        values, project = self.values, self.values.project

        def is_private(container: ast.expr) -> bool:
            container = containers.split(container)[0]
            if not (isinstance(container, ast.Name) and project.is_local(container)):
                return False
            # A local may be another name for something that lasts.
            return all(
                isinstance(it, ast.Call | ast.BinOp | ast.List | ast.Dict)
                for it in values.origins(container)
            )

        for node in nodes:
            match node:
                case (
                    ast.Assign(value=value)
                    | ast.AugAssign(value=value)
                    | ast.AnnAssign(value=ast.expr() as value)
                ):
                    if values.has_no_tensor(value):
                        continue
                    stored = (
                        it
                        for it in ast.walk(node)
                        if isinstance(getattr(it, "ctx", None), ast.Store)
                    )
                    for target in stored:
                        is_outer = isinstance(target, ast.Name) and not project.is_local(target)
                        if isinstance(target, ast.Attribute) or (
                            is_outer and isinstance(project.scope(target), Function)
                        ):
                            follower.target(target)  # type: ignore[arg-type]
                        elif isinstance(target, ast.Subscript) and not is_private(target.value):
                            follower.container(target.value)
                case ast.Call(func=ast.Attribute(value=container, attr=method), args=added) if (
                    is_adding(method)
                ):
                    is_library = project.library(node.func) or project.defined(node.func)
                    if not (
                        is_library or is_private(container) or all(map(values.has_no_tensor, added))
                    ):
                        follower.container(container)

    def delete(self, objects: list[ast.expr]) -> None:
        """Freeing an object must do nothing else."""
        if not all(map(self.values.is_tensor, objects)):
            self.has_no_finalizers()

    def has_no_finalizers(self) -> None:
        project = self.values.project
        for it in (
            *project.functions["__del__"],
            *project.calls["finalize"],
            *project.calls["ref"],
        ):
            raise Unproven("freeing it may run code", it)
