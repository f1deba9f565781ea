"""For each kind of edit, what the source and the trace must show. Each raises `Unproven` otherwise.

A recording may have been cut short, or made with other arguments, so it never shows that something
does not happen later. The trace serves only to rule edits out, and the source must rule them in.
"""

import ast
from dataclasses import dataclass

from whyoom._fix.project import Function
from whyoom._fix.reach import reachable
from whyoom._fix.uses import (
    BACKWARD,
    COMPUTING_LIBRARIES,
    GRADIENT,
    TENSOR_METHODS,
    WRITE,
    Concern,
    Follower,
    Unproven,
)
from whyoom._fix.values import Values
from whyoom._flow import is_adding, name_of

_COMPUTING_METHODS = TENSOR_METHODS | {
    *("cuda", "cpu", "float", "half", "long", "item", "tolist", "numpy", "detach", "clone", "size"),
    *("sum", "mean", "max", "min", "abs", "argmax", "topk", "squeeze", "unsqueeze", "flatten", "t"),
    *("permute", "transpose", "contiguous", "softmax", "sigmoid", "numel", "square", "sqrt", "exp"),
    *(
        "items",
        "keys",
        "values",
        "get",
        "pop",
        "any",
        "all",
        "clear",
        "copy",
        "format",
        "join",
        "eval",
        "info",
    ),
}
"""Methods that train nothing, whatever they are called on."""
_USES_OF_A_MODEL = {
    "eval",
    "train",
    "to",
    "cuda",
    "half",
    "float",
    "load_state_dict",
    "state_dict",
    "config",
}
_VIEWS = {
    "view",
    "reshape",
    "flatten",
    "squeeze",
    "unsqueeze",
    "transpose",
    "permute",
    "t",
    "detach",
}
"""The common ones. With any other method, nothing is proven."""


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
        """The view must be of a new tensor, and neither may be written to under any name."""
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
        """Nothing that the statement runs may need gradients, and nothing that it makes."""
        values, follower = self.values, self._follower(GRADIENT)
        for outer in values.project.ancestors(self.edited):
            if any("autocast" in ast.dump(it) for it in getattr(outer, "items", ())):
                raise Unproven("autocast would keep weights that have no gradients", outer)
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

    def _may_need_gradients(self, node: ast.AST) -> bool:
        values, project = self.values, self.values.project
        if isinstance(node, ast.Attribute) and node.attr in (
            "requires_grad",
            "grad_fn",
            "is_grad_enabled",
        ):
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
        """What the code stores anywhere but in its functions' own variables."""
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
        rounds = (
            it for it in project.ancestors(call) if isinstance(it, ast.For | ast.While | Function)
        )
        if not isinstance(round_ := next(rounds, None), ast.For | ast.While | ast.FunctionDef):
            raise Unproven("it stands in no loop or function", call)
        own_lines = range(round_.body[0].lineno, (round_.body[-1].end_lineno or 0) + 1)
        if not graph_lines or not all(
            any(line in own_lines for line in lines) for lines in graph_lines
        ):
            raise Unproven("part of the graph may be made once, and used in every step", call)
        follower = self._follower(GRADIENT)
        self._follow_what_is_kept(reachable(values, round_.body), follower)
        for node in ast.walk(project.scope(call)):
            is_inside = project.is_inside(node, round_.body)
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
                and self._is_from_earlier_round(node, round_.body)
            ):
                follower.value(node)

    def _is_from_earlier_round(self, name: ast.Name, body: list[ast.stmt]) -> bool:
        """Whether it may read what the body has bound, without the body having surely bound it anew."""
        project = self.values.project
        is_read = isinstance(name.ctx, ast.Load) or isinstance(project.parents[name], ast.AugAssign)
        bindings = project.reaching(name) if is_read else []
        inside = [
            it
            for it in bindings
            if project.is_inside(it, body) and not self.values.has_no_tensor(it)
        ]
        is_outside_too = not all(project.is_inside(it, body) for it in bindings)
        return bool(inside) and (
            is_outside_too
            or any(project.statement(it).lineno >= project.statement(name).lineno for it in inside)
        )

    def freeze(self, assignment: ast.Assign, model: ast.Name | ast.Attribute) -> None:
        """The program may only call the model. An optimizer could get its weights in any other way."""
        project, reason = self.values.project, "its weights may be trained later"
        owner = next((it for it in project.ancestors(model) if isinstance(it, ast.ClassDef)), None)
        # The `parameters()` of a module include those of its attributes.
        is_submodule = isinstance(model, ast.Attribute) and (owner is None or bool(owner.bases))
        if is_submodule or not isinstance(assignment.value, ast.Call):
            raise Unproven(reason, model)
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
                # `model.to(device)` is the model again.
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
