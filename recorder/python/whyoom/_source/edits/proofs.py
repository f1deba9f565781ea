"""Proves that an edit cannot change a program's results. Each proof returns, or raises `Unproven`.

A recording may have been cut short, or made with other arguments, so it never shows that something
does not happen later. The trace can only show an edit to be unsafe. That it is safe must follow
from the source.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from whyoom._source.edits.project import Function
from whyoom._source.edits.reach import reachable
from whyoom._source.edits.uses import (
    ABOUT_GRAPH,
    BACKWARD,
    COMPUTING_LIBRARIES,
    GRADIENT,
    TENSOR_METHODS,
    WRITE,
    Concern,
    Follower,
    Unproven,
)
from whyoom._source.edits.values import Values
from whyoom._source.flow import is_adding, name_of

_COMPUTING_METHODS = TENSOR_METHODS | {
    *("cuda", "cpu", "float", "half", "long", "item", "tolist", "numpy", "detach", "clone"),
    *("size", "sum", "mean", "max", "min", "abs", "argmax", "topk", "squeeze", "unsqueeze"),
    *("flatten", "t", "permute", "transpose", "contiguous", "softmax", "sigmoid", "numel"),
    *("square", "sqrt", "exp", "items", "keys", "values", "get", "pop", "any", "all", "clear"),
    *("copy", "format", "join", "eval", "info"),
}
"""Methods that train nothing, whatever they are called on."""
_USES_OF_A_MODEL = {
    *("eval", "train", "to", "cuda", "half", "float", "load_state_dict"),
    *("state_dict", "config"),
}
"""Attributes and methods of a model that give no optimizer its weights."""
_VIEWS = {
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute"),
    *("t", "detach"),
}
"""The common methods that return a view. With any other method, nothing is proven."""
_SETTINGS = {"parse_args", "device", "int", "float", "str", "len"}
"""Calls whose result holds no weights."""


def _chain(value: ast.expr) -> Iterator[ast.expr]:
    """Each call in a chain of method calls, the last first: `f(x).eval()`, and then `f(x)`."""
    yield value
    if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
        yield from _chain(value.func.value)


@dataclass
class Proofs:
    values: Values
    backward_sites: int
    """How many lines were seen to call backward."""
    edited: ast.stmt

    def _follower(self, concern: Concern) -> Follower:
        library_trains = self.backward_sites > 0 and not self._backward_calls()
        return Follower(self.values, concern, library_trains, self.edited)

    def _backward_calls(self) -> list[ast.Call]:
        return [call for name in BACKWARD for call in self.values.project.calls[name]]

    def detach(self, tensor: ast.expr) -> None:
        """No backward call may need the stored tensor's graph, and it must always be a tensor."""
        self._follower(GRADIENT).value(tensor)
        if isinstance(self.edited, ast.AugAssign) and isinstance(
            self.edited.target, ast.Name | ast.Attribute
        ):
            # `+=` changes a tensor in place, which may have other names.
            self._follower(GRADIENT).container(self.edited.target)
        self._is_always_tensor(tensor)

    def _is_always_tensor(self, value: ast.expr) -> None:
        if not self.values.is_tensor(value):
            raise Unproven("the value may not always be a tensor", value)

    def clone(self, view: ast.expr) -> None:
        """A copy differs from a view only if one of them is written to. So the view must be of a
        newly made tensor, and neither may be written to under any name."""
        follower, project = self._follower(WRITE), self.values.project
        follower.value(view)
        pending: list[ast.AST] = [view]
        while pending:
            match node := pending.pop():
                case ast.Subscript(value=base):
                    pending.append(base)
                case ast.Call(func=ast.Attribute(value=base, attr=method)) if method in _VIEWS:
                    pending.append(base)
                case ast.Name() if (
                    len(bindings := project.reaching(node)) == 1
                    and isinstance(assignment := project.parents[bindings[0]], ast.Assign)
                    and assignment.lineno < node.lineno
                ):
                    follower.value(assignment.value)
                    pending.append(assignment.value)
                case _ if not self._is_new_tensor(node):
                    raise Unproven(WRITE.reason, node)
        self._is_always_tensor(view)

    def _is_new_tensor(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call):
            return isinstance(node, ast.BinOp)
        if self.values.is_object_call(node):
            results = [
                it for callee in self.values.callees(node) for it in self.values.results(callee)
            ]
            return all(isinstance(it, ast.Call | ast.BinOp) for it in results)
        name = name_of(node.func) or ""
        return self.values.project.library(node.func) == "torch" and name.startswith(
            ("rand", "zeros", "ones", "cat", "stack")
        )

    def no_grad(self) -> None:
        """No code that the statement runs may need gradients, and nor may any value that it
        makes."""
        values, follower = self.values, self._follower(GRADIENT)
        self._is_alone_under_any_autocast()
        for call in (
            it
            for name in ("Transformer", "TransformerEncoder")
            for it in values.project.calls[name]
        ):
            if values.project.library(call.func) == "torch":
                raise Unproven("without gradients, this module may give zeros for padding", call)
        nodes = reachable(values, [self.edited])
        for node in nodes:
            if self._may_need_gradients(node):
                raise Unproven("code under it may need gradients", node)
        for node in ast.walk(self.edited):
            if isinstance(node, ast.Call | ast.BinOp) and not values.has_no_tensor(node):
                follower.value(node)
        if isinstance(self.edited, ast.AugAssign):
            follower.container(self.edited.target)
        self._follow_what_is_kept(nodes, follower)

    def _is_alone_under_any_autocast(self) -> None:
        """If the statement runs under autocast, it must be all that does.

        Autocast caches the weights that it converts. Under `no_grad`, it would cache them without a
        graph, and later code in the same block would train nothing.
        """
        values, project = self.values, self.values.project
        pending: list[ast.AST] = [self.edited]
        seen = set(pending)
        while pending:
            for outer in project.ancestors(pending.pop()):
                modes = (
                    it
                    for item in getattr(outer, "items", ())
                    for it in values.origins(item.context_expr)
                )
                if any("autocast" in ast.dump(it) for it in modes) and getattr(
                    outer, "body", None
                ) != [self.edited]:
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
            name in _COMPUTING_METHODS
            or is_adding(name)
            or is_model
            or is_in_forward
            or values.is_tensor(receiver)
            or values.is_made_by_torch(receiver)
        )

    def _follow_what_is_kept(self, nodes: list[ast.AST], follower: Follower) -> None:
        """Follows each value that `nodes` store anywhere but in their own functions' locals."""
        values, project = self.values, self.values.project

        def is_private(container: ast.expr) -> bool:
            while isinstance(container, ast.Subscript):
                container = container.value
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
                            is_outer and project.scope(target) is not project.scope(self.edited)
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

    def no_retained_graph(self, call: ast.Call, graph_lines: list[list[int]]) -> None:
        """No backward call, this one included, may come to the same graph again.

        `graph_lines` has, for each place that made a node of a recorded graph, the lines of the
        edited file that were running."""
        values, project = self.values, self.values.project
        others = [it for it in self._backward_calls() if it is not call]
        if others or self.backward_sites > 1:
            raise Unproven(
                "another backward call may need the graph", others[0] if others else None
            )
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
        follower = self._follower(GRADIENT)
        self._follow_what_is_kept(reachable(values, iteration.body), follower)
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
                and self._is_from_earlier_iteration(node, iteration)
            ):
                follower.value(node)

    def _is_from_earlier_iteration(
        self, name: ast.Name, iteration: ast.For | ast.While | ast.FunctionDef
    ) -> bool:
        """Whether a name may read a tensor that an earlier pass through the loop or function has
        set."""
        project = self.values.project
        is_read = isinstance(name.ctx, ast.Load) or isinstance(project.parents[name], ast.AugAssign)
        if not is_read or (isinstance(iteration, ast.FunctionDef) and project.is_local(name)):
            return False
        since = project.since_surely_bound(name)
        inside = (it for it in project.reaching(name) if project.is_inside(it, iteration.body))
        return not (since and project.is_inside(since[0], [iteration])) and not all(
            map(self.values.has_no_tensor, inside)
        )

    def delete(self, value: ast.expr) -> None:
        """Freeing an object must do nothing else."""
        project = self.values.project
        finalizers = [
            *project.functions["__del__"],
            *project.calls["finalize"],
            *project.calls["ref"],
        ]
        if finalizers and not self.values.is_tensor(value):
            raise Unproven("freeing it may run code", finalizers[0])

    def _has_own_weights(self, assignment: ast.Assign) -> None:
        """The model must share no weights. `nn.Sequential(other[0], …)` would freeze `other`
        too."""
        values, project = self.values, self.values.project
        if any(
            project.imported(getattr(it, "func", it)) == "copy.deepcopy"
            for it in _chain(assignment.value)
        ):
            return
        for node in reachable(values, [assignment]):
            if (
                isinstance(node, ast.Name)
                and isinstance(node.ctx, ast.Load)
                and (project.is_global(node) or project.is_inside(node, [assignment]))
            ):
                made = (it for it in values.origins(node) if isinstance(it, ast.Call | ast.arg))
                if not all(name_of(getattr(it, "func", it)) in _SETTINGS for it in made):
                    raise Unproven("it may share weights with a model that is trained", node)

    def _nothing_needs_a_graph_from_it(self) -> None:
        """A frozen model's results no longer require grad, so nothing may depend on that. Reentrant
        checkpointing, for one, would then train nothing."""
        project = self.values.project
        asking = [
            it
            for name in ABOUT_GRAPH - {"backward", "requires_grad_"}
            for it in project.attributes[name]
        ]
        checkpoints = [
            it
            for name, calls in project.calls.items()
            if "checkpoint" in (name or "")
            for it in calls
            if not project.defined(it.func)
        ]
        if found := [*asking, *checkpoints, *self._backward_calls()[1:]]:
            raise Unproven("other code may need its results to have gradients", found[0])

    def freeze(self, assignment: ast.Assign, model: ast.Name | ast.Attribute) -> None:
        """The program may do no more than call the model, since any other use could lead its
        weights to an optimizer."""
        project, reason = self.values.project, "its weights may be trained later"
        owner = next((it for it in project.ancestors(model) if isinstance(it, ast.ClassDef)), None)
        # The `parameters()` of a module include those of its attributes.
        is_submodule = isinstance(model, ast.Attribute) and (owner is None or bool(owner.bases))
        if is_submodule or not isinstance(assignment.value, ast.Call):
            raise Unproven(reason, model)
        self._has_own_weights(assignment)
        self._nothing_needs_a_graph_from_it()
        pending: list[ast.expr] = (
            [*project.reads(model)]
            if isinstance(model, ast.Name)
            else [it for it in project.attributes[model.attr] if isinstance(it.ctx, ast.Load)]
        )
        seen = set[ast.expr]()
        while pending:
            if (use := pending.pop()) in seen or project.is_called(use):
                continue
            seen.add(use)
            parent = project.parents[use]
            argument = parent if isinstance(parent, ast.keyword) else use
            call = project.parents[argument]
            if isinstance(parent, ast.Attribute) and parent.attr in _USES_OF_A_MODEL:
                # `model.to(device)` returns the model, which would have to be followed too.
                if (
                    project.is_called(parent)
                    and not isinstance(project.parents[project.parents[parent]], ast.Expr)
                    and parent.attr != "state_dict"
                ):
                    raise Unproven(reason, use)
            elif isinstance(call, ast.Call) and (functions := project.defined(call.func)):
                parameters = (
                    it
                    for function in functions
                    for it in project.parameters(function, call, argument)
                )
                pending += [it for parameter in parameters for it in project.reads(parameter)]
            else:
                raise Unproven(reason, use)
