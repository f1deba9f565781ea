"""Where a value comes from, and so what it is: the source read backwards."""

import ast
from collections.abc import Iterator

from whyoom._fix.project import COMPREHENSIONS, Binding, Function, Project
from whyoom._flow import name_of

_MAKE_NUMBERS = {"item", "tolist", "numpy", "size", "dim", "numel", "float", "int", "len", "str"}
"""As methods, all but `float` and `int`. Those convert a tensor."""
_DESCRIBE = {"shape", "ndim", "dtype", "device"}
_MOVE = {"to", "cuda", "cpu", "half", "float", "double", "bfloat16", "eval", "train"}
_MAKE_EMPTY = {"list", "dict", "set", "deque", "defaultdict", "OrderedDict", "Counter"}
_MAKE_TENSORS = {
    "zeros",
    "ones",
    "empty",
    "full",
    "tensor",
    "zeros_like",
    "ones_like",
    "empty_like",
}

Origin = ast.AST
"""An expression, or else the binding or the statement beyond which nothing is known."""


class Values:
    def __init__(self, project: Project) -> None:
        self.project = project
        self._asked: set[tuple[str, ast.AST]] = set()
        """Questions that are being answered. One that leads back to itself adds nothing."""

    def origins(self, value: ast.AST) -> list[Origin]:
        """Looks through variables, attributes of `self`, choices, and the program's functions."""
        found, seen, pending = [], set(), [value]
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                if earlier := self._one_step_back(node):
                    pending += earlier
                else:
                    found.append(node)
        return found

    def _one_step_back(self, node: ast.AST) -> list[ast.AST]:
        project = self.project
        match node:
            case ast.Name(ctx=ast.Load()):
                return [*project.reaching(node)]
            case ast.Attribute(ctx=ast.Load(), value=ast.Name(id="self")):
                return [*project.stores(node.attr)]
            case ast.Name() | ast.Attribute(ctx=ast.Store()):
                return self._assigned(node)
            case ast.arg():
                return self._passed(node)
            case ast.IfExp():
                return [node.body, node.orelse]
            case ast.BoolOp():
                return [*node.values]
            case ast.Call():
                return [
                    it for function in project.defined(node.func) for it in self.results(function)
                ]
        return []

    def _assigned(self, target: ast.expr) -> list[ast.AST]:
        match parent := self.project.parents[target]:
            case (
                ast.Assign(value=value)
                | ast.AnnAssign(value=ast.expr() as value)
                | ast.NamedExpr(value=value)
            ):
                return [value]
            case ast.AugAssign():
                return [parent]
            case ast.Tuple(elts=parts) if ("unpacked", target) not in self._asked:
                self._asked.add(("unpacked", target))
                wholes = [it for value in self._assigned(parent) for it in self.origins(value)]
                self._asked.remove(("unpacked", target))
                return [
                    it.elts[parts.index(target)]
                    if isinstance(it, ast.Tuple) and len(it.elts) == len(parts)
                    else it
                    for it in wholes
                ]
        return []

    def _passed(self, parameter: ast.arg) -> list[ast.AST]:
        """The arguments of all calls, unless other code than the program's may call it too."""
        project, function = self.project, self.project.scope(parameter)
        if not isinstance(function, ast.FunctionDef) or self.is_called_unseen(function):
            return []
        if parameter in (function.args.vararg, function.args.kwarg):
            return []
        passed: list[ast.AST] = []
        for call in self.callers(function):
            given: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
            fitting = [it for it in given if parameter in project.parameters(function, call, it)]
            # With none, it has its default, which is not looked into.
            passed += [it.value if isinstance(it, ast.keyword) else it for it in fitting] or [
                ast.Constant(None)
            ]
        return passed

    def results(self, function: Function) -> list[ast.AST]:
        if isinstance(function, ast.Lambda):
            return [function.body]
        own = [
            it for it in ast.walk(function) if it is not function and self._is_exit(it, function)
        ]
        may_fall_off = not isinstance(function.body[-1], ast.Return | ast.Raise | ast.With)
        values = [
            it.value or ast.Constant(None) if isinstance(it, ast.Return) else it for it in own
        ]
        return values + [ast.Constant(None)] * (may_fall_off or not own)

    def _is_exit(self, node: ast.AST, function: Function) -> bool:
        return (
            isinstance(node, ast.Return | ast.Yield | ast.YieldFrom)
            and self.project.scope(node) is function
        )

    def callers(self, function: Function) -> list[ast.Call]:
        project, name = self.project, getattr(function, "name", "")
        if name == "__init__":
            return project.calls[getattr(project.parents[function], "name", "")]
        named = [it for it in project.calls[name] if function in project.defined(it.func)]
        if name not in ("forward", "__call__"):
            return named
        return named + [
            it for calls in project.calls.values() for it in calls if self.is_object_call(it)
        ]

    def is_called_unseen(self, function: Function) -> bool:
        """As a hook of a framework is, or a function that is passed on."""
        name = getattr(function, "name", "")
        mentions: list[ast.AST] = [*self.project.names[name], *self.project.attributes[name]]
        is_passed = any(
            isinstance(it, ast.expr)
            and function in self.project.defined(it)
            and not self.project.is_called(it)
            for it in mentions
        )
        return is_passed or name in ("forward", "__call__") or not self.callers(function)

    def is_object_call(self, call: ast.Call) -> bool:
        """Such as `model(x)` or `self.loss(a, b)`: what is called is kept in a variable."""
        match callee := call.func:
            case ast.Name():
                return bool(self.project.bindings(callee))
            case ast.Attribute():
                return not self.project.library(callee) and bool(self.project.stores(callee.attr))
        return True

    def callees(self, call: ast.Call) -> list[Function]:
        """The program's functions that a call may run directly."""
        project = self.project
        found = project.defined(call.func) + _methods(
            project.defined_classes(call.func), "__init__"
        )
        for origin in self._objects(call.func) if self.is_object_call(call) else ():
            made = project.defined_classes(origin.func) if isinstance(origin, ast.Call) else []
            if isinstance(origin, ast.Lambda):
                found.append(origin)
            elif isinstance(origin, ast.Name | ast.Attribute) and project.defined(origin):
                found += project.defined(origin)
            elif own := _methods(made, "forward") + _methods(made, "__call__"):
                found += own
            else:
                # It may be one of the program's modules, or contain one.
                found += project.functions["forward"]
                found += [] if isinstance(origin, ast.Call) else project.functions["__call__"]
        return list(dict.fromkeys(found))

    def _objects(self, value: ast.AST, depth: int = 4) -> Iterator[Origin]:
        """`Net()`, of `Net().to(device).eval()`."""
        for origin in self.origins(value):
            match origin:
                case ast.Call(func=ast.Attribute(value=moved, attr=method)) if (
                    method in _MOVE and depth
                ):
                    yield from self._objects(moved, depth - 1)
                case _:
                    yield origin

    def is_made_by_torch(self, value: ast.expr) -> bool:
        """Such as a scheduler or a `SummaryWriter`."""
        made = list(self._objects(value))
        return bool(made) and all(
            isinstance(it, ast.Call) and self.project.library(it.func) == "torch" for it in made
        )

    def _all(self, question: str, value: ast.AST) -> bool:
        if (question, value) in self._asked:
            return True
        self._asked.add((question, value))
        try:
            return all(map(getattr(self, f"_{question}"), self.origins(value)))
        finally:
            self._asked.remove((question, value))

    def is_tensor(self, value: ast.AST) -> bool:
        """Whether it always is. A module is taken to give tensors, unless its source may not."""
        return (isinstance(value, ast.Name) and self._is_loss(value)) or self._all(
            "is_tensor", value
        )

    def _is_loss(self, name: ast.Name) -> bool:
        """Whether `backward` gets the same value, whenever this line runs."""
        project = self.project
        statements = [it for it in project.ancestors(name) if isinstance(it, ast.stmt)]
        for other in (it for it in project.mentions(name) if isinstance(it, ast.Name)):
            parent = project.parents[other]
            is_root = name_of(getattr(parent, "func", parent)) in ("backward", "scale")
            runs_too = any(project.statement(other) in project.block(it) for it in statements)
            if is_root and runs_too and project.reaching(other) == project.reaching(name):
                return True
        return False

    def _is_tensor(self, origin: Origin) -> bool:
        match origin:
            case ast.BinOp(left=left, right=right):
                return self.is_tensor(left) or self.is_tensor(right)
            case (
                ast.AugAssign(value=value) | ast.UnaryOp(operand=value) | ast.Subscript(value=value)
            ):
                return self.is_tensor(value)
            case ast.Attribute(value=value, attr=name):
                return name not in _DESCRIBE and self.is_tensor(value)
            case ast.Tuple(elts=parts) | ast.Dict(values=parts):
                return all(map(self.is_tensor, parts))
            case ast.arg():
                return (
                    getattr(self.project.scope(origin), "name", "") == "forward"
                    and origin.arg != "self"
                )
            case ast.Call(func=callee) if library := self.project.library(callee):
                return library == "torch"
            case ast.Call() if self.is_object_call(origin):
                results = (it for callee in self.callees(origin) for it in self.results(callee))
                return all(map(self.is_tensor, results))
            case ast.Call(func=ast.Attribute(value=value, attr=method)):
                makes_number = method in _MAKE_NUMBERS - _MOVE - {"int"} or method == "get"
                return not makes_number and self.is_tensor(value)
        return False

    def has_no_tensor(self, value: ast.AST) -> bool:
        return self._all("has_no_tensor", value)

    def _has_no_tensor(self, origin: Origin) -> bool:
        match origin:
            case ast.Constant() | ast.JoinedStr():
                return True
            case ast.BinOp(left=left, right=right):
                return self.has_no_tensor(left) and self.has_no_tensor(right)
            case ast.AugAssign(target=ast.Name() as target, value=value):
                return self.has_no_tensor(value) and all(
                    map(self.has_no_tensor, self.project.reaching(target))
                )
            case ast.Tuple(elts=parts):
                return all(map(self.has_no_tensor, parts))
            case ast.Call(func=ast.Name(id=name)):
                return name in _MAKE_NUMBERS
            case ast.Call(func=ast.Attribute(attr=method)):
                return method in _MAKE_NUMBERS - _MOVE - {"int"}
        return False

    def is_unshared(self, holder: Binding | ast.Attribute) -> bool:
        """Whether a variable or an attribute is only ever set to an object that has no other name."""
        project = self.project
        targets = (
            project.stores(holder.attr)
            if isinstance(holder, ast.Attribute)
            else project.bindings(holder)
        )
        values = [self._assigned(it) if isinstance(it, ast.expr) else [] for it in targets]
        return (
            bool(values)
            and all(map(bool, values))
            and all(self._is_new(it) for some in values for it in some)
        )

    def _is_new(self, value: ast.AST) -> bool:
        match value:
            case ast.List(elts=parts) | ast.Tuple(elts=parts) | ast.Dict(values=parts):
                return all(map(self._is_new, parts))
            case ast.Call(func=ast.Attribute(value=moved, attr=method)) if method in _MOVE:
                return self._is_new(moved)
            case ast.Call(func=callee) if self.project.library(callee):
                return name_of(callee) in _MAKE_EMPTY | _MAKE_TENSORS | _MAKE_NUMBERS | {
                    "cat",
                    "stack",
                }
            case ast.Call(func=callee):
                return bool(self.project.defined_classes(callee)) or self.has_no_tensor(value)
            case ast.DictComp(value=part) | ast.ListComp(elt=part):
                return self._is_new(part)
        return isinstance(
            value, ast.Constant | ast.BinOp | ast.UnaryOp | ast.AugAssign | COMPREHENSIONS
        )


def _methods(classes: list[ast.ClassDef], name: str) -> list[Function]:
    return [
        it
        for one in classes
        for it in one.body
        if isinstance(it, ast.FunctionDef) and it.name == name
    ]
