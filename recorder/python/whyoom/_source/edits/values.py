"""Follows a value backwards through the source to where it comes from, to tell what it is."""

import ast
import functools
from collections.abc import Callable, Iterator

from whyoom._source.edits.libraries import MAKING_MODULES, ONLY_OF_TENSORS
from whyoom._source.edits.project import Function, Project, defaults
from whyoom._source.flow import name_of

_NUMBER_METHODS = {"item", "tolist", "numpy", "size", "dim", "numel", "len", "str"}
_MAKE_NUMBERS = _NUMBER_METHODS | {"float", "int"}
"""`float(x)` and `int(x)` give numbers, whereas the methods `x.float()` and `x.int()` give
tensors."""
_DESCRIBE = {"shape", "ndim", "dtype", "device"}
_MOVE = {"to", "cuda", "cpu", "half", "float", "double", "bfloat16", "eval", "train"}
"""Methods that return the same model or tensor, perhaps on another device or in another type."""

Origin = ast.AST
"""Where a value comes from: an expression, or the binding or statement past which it cannot be
followed."""


class Values:
    def __init__(self, project: Project) -> None:
        self.project = project
        self._unpacking: set[ast.AST] = set()
        """The unpacked targets that are being followed right now. It stops `a, b = b, a` from
        looping."""
        self._assumed: set[tuple[str, ast.AST]] = set()
        self._refuted: set[tuple[str, ast.AST]] = set()
        self.callees = functools.cache(self._callees)
        self.callers = functools.cache(self._callers)
        self.results = functools.cache(self._results)
        self.is_called_unseen = functools.cache(self._is_called_unseen)

    def origins(self, value: ast.AST) -> list[Origin]:
        """Every place that a value may come from, looking through variables, attributes of `self`,
        conditional expressions, and calls of the program's functions."""
        found, seen, pending = [], set(), [value]
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                self.project.spend()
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
            case ast.Tuple(elts=parts) if target not in self._unpacking:
                self._unpacking.add(target)
                wholes = [it for value in self._assigned(parent) for it in self.origins(value)]
                self._unpacking.remove(target)
                return [_part(it, parts.index(target), len(parts)) for it in wholes]
        return []

    def _passed(self, parameter: ast.arg) -> list[ast.AST]:
        """The values that calls pass for a parameter. Empty if code outside the program may call
        too."""
        project, function = self.project, self.project.scope(parameter)
        if not isinstance(function, ast.FunctionDef) or self.is_called_unseen(function):
            return []
        # A call passes nothing for `self`, and `*args` and `**kwargs` are containers of their own.
        is_self = project.is_method(function) and parameter.arg in ("self", "cls")
        if is_self or parameter in (function.args.vararg, function.args.kwarg):
            return []
        passed: list[ast.AST] = []
        for call in self.callers(function):
            given: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
            fitting = [it for it in given if parameter in project.parameters(function, call, it)]
            if any(isinstance(it, ast.keyword) and not it.arg for it in fitting):
                return []
            given_values = [it.value if isinstance(it, ast.keyword) else it for it in fitting]
            passed += given_values or [defaults(function).get(parameter) or ast.Constant(None)]
        return passed

    def _results(self, function: Function) -> list[ast.AST]:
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

    def _callers(self, function: Function) -> list[ast.Call]:
        project, name = self.project, getattr(function, "name", "")
        if name == "__init__":
            return project.calls[getattr(project.parents[function], "name", "")]
        named = [it for it in project.calls[name] if function in project.defined(it.func)]
        if name not in ("forward", "__call__"):
            return named
        return named + [
            it for calls in project.calls.values() for it in calls if self.is_object_call(it)
        ]

    def _is_called_unseen(self, function: Function) -> bool:
        """Whether a function may have callers that the source does not show, as a framework's hook
        has."""
        is_modules = getattr(function, "name", "") in ("forward", "__call__")
        return is_modules or self.project.is_passed_on(function) or not self.callers(function)

    def is_object_call(self, call: ast.Call) -> bool:
        """Whether the thing called is an object in a variable, as in `model(x)` or `self.loss(a,
        b)`."""
        match callee := call.func:
            case ast.Name():
                return bool(self.project.bindings(callee))
            case ast.Attribute():
                return not self.project.library(callee) and bool(self.project.stores(callee.attr))
        return True

    def _callees(self, call: ast.Call) -> list[Function]:
        """The program's functions that a call may run directly."""
        project = self.project
        found = project.defined(call.func) + _methods(
            project.defined_classes(call.func), "__init__"
        )
        for origin in self.objects(call.func) if self.is_object_call(call) else ():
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
                found += self._wrapped(origin)
        return list(dict.fromkeys(found))

    def _wrapped(self, origin: Origin) -> list[Function]:
        """The functions that an object such as `partial(f)` or `torch.compile(f)` may run. An
        unknown object may be any function that the program uses as a value."""
        project = self.project
        if isinstance(origin, ast.Call):
            names = (it for it in ast.walk(origin) if isinstance(it, ast.Name | ast.Attribute))
            lambdas = [it for it in ast.walk(origin) if isinstance(it, ast.Lambda)]
            return [
                *lambdas,
                *(
                    it
                    for name in names
                    if not project.is_called(name)
                    for it in project.defined(name)
                ),
            ]
        every = (it for functions in list(project.functions.values()) for it in functions)
        return project.functions["__call__"] + list(filter(project.is_passed_on, every))

    def objects(self, value: ast.AST, depth: int = 4) -> Iterator[Origin]:
        """Like `origins`, but it also looks through moves: `Net().to(device).eval()` gives
        `Net()`."""
        for origin in self.origins(value):
            match origin:
                case ast.Call(func=ast.Attribute(value=moved, attr=method)) if (
                    method in _MOVE and depth
                ):
                    yield from self.objects(moved, depth - 1)
                case _:
                    yield origin

    def is_made_by(self, value: ast.expr, libraries: set[str]) -> bool:
        """Whether the value is always an object from one of these libraries, such as a scheduler, a
        tokenizer or a progress bar."""
        made = list(self.objects(value))
        return bool(made) and all(
            isinstance(it, ast.Call)
            and self.project.library(it.func) in libraries
            and "Trainer" not in (self.project.imported(it.func) or "")
            for it in made
        )

    def is_own_method(self, call: ast.Call) -> bool:
        """Whether a call always runs a method that one of the program's classes defines."""
        if not isinstance(callee := call.func, ast.Attribute):
            return False
        classes = (
            self.project.defined_classes(it.func) if isinstance(it, ast.Call) else []
            for it in self.objects(callee.value)
        )
        return all(_methods(it, callee.attr) for it in classes)

    def _all(self, holds_for: Callable[[Origin], bool], value: ast.AST) -> bool:
        """Whether something holds for every origin of a value.

        A value may depend on itself, as with `total = total + x`. The question is then assumed to
        hold while it is being answered. If an assumption turns out false, the outermost question is
        asked again, since other answers may have rested on it.
        """
        question = holds_for.__name__, value
        if question in self._refuted or question in self._assumed:
            return question not in self._refuted
        is_outermost = not self._assumed
        try:
            while True:
                refuted = len(self._refuted)
                self._assumed.add(question)
                if not all(map(holds_for, self.origins(value))):
                    self._refuted.add(question)
                    return False
                if not is_outermost or len(self._refuted) == refuted:
                    return True
                self._assumed.clear()
        finally:
            if is_outermost:
                self._assumed.clear()

    def is_tensor(self, value: ast.AST) -> bool:
        """Whether a value is always a tensor. A module is taken to return tensors, unless its
        source may return something else."""
        return (isinstance(value, ast.Name) and self.is_loss(value)) or self._all(
            self._is_tensor, value
        )

    def is_loss(self, name: ast.Name) -> bool:
        """Whether the name's value always goes on to a backward call, and so must be a tensor."""
        project = self.project
        statements = [it for it in project.ancestors(name) if isinstance(it, ast.stmt)]
        for other in (it for it in project.mentions(name) if isinstance(it, ast.Name)):
            parent = project.parents[other]
            is_root = name_of(getattr(parent, "func", parent)) in ("backward", "scale")
            backward = project.statement(other)
            if (
                is_root
                and any(self._runs_with(it, backward) for it in statements)
                and project.reaching(other) == project.reaching(name)
            ):
                return True
        return False

    def _runs_with(self, statement: ast.stmt, other: ast.stmt) -> bool:
        """Whether `other` always runs if `statement` does: it is in the same block, with no jump
        between."""
        block = self.project.block(statement)
        if other not in block:
            return False
        between = (
            node
            for it in block[block.index(statement) : block.index(other)]
            for node in ast.walk(it)
        )
        return not any(isinstance(it, ast.Continue | ast.Break | ast.Return) for it in between)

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
                function = self.project.scope(origin)
                if not (isinstance(function, ast.FunctionDef) and function.name == "forward"):
                    return False
                required = function.args.args[
                    : len(function.args.args) - len(function.args.defaults)
                ]
                return origin in required[1:]
            case ast.Call(func=callee) if library := self.project.library(callee):
                return library == "torch"
            case ast.Call() if self.is_object_call(origin):
                results = (it for callee in self.callees(origin) for it in self.results(callee))
                return self._may_be_module(origin.func) and all(map(self.is_tensor, results))
            case ast.Call(func=ast.Attribute(value=value, attr=method)):
                makes_number = method in _NUMBER_METHODS or method == "get"
                return method in ONLY_OF_TENSORS or (not makes_number and self.is_tensor(value))
        return False

    def _may_be_module(self, callee: ast.expr) -> bool:
        """False for an object of another kind of library, such as one of SciPy's interpolators."""
        made = (it.func for it in self.objects(callee) if isinstance(it, ast.Call))
        return all(self.project.library(it) in {None, "copy", *MAKING_MODULES} for it in made)

    def has_no_tensor(self, value: ast.AST) -> bool:
        """Whether a value is always a number, a string or the like."""
        return self._all(self._has_no_tensor, value)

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
                return method in _NUMBER_METHODS
        return False


def _part(whole: Origin, index: int, length: int) -> Origin:
    """One part of an unpacked value. A module's first result is taken to be a tensor, as a single
    result would be. A later one may be a tuple or None, so it is only `*whole`."""
    if isinstance(whole, ast.Tuple | ast.List) and len(whole.elts) == length:
        return whole.elts[index]
    is_result = index == 0 and isinstance(whole, ast.Call)
    return whole if is_result else ast.Starred(whole, ast.Load())  # type: ignore[arg-type]


def _methods(classes: list[ast.ClassDef], name: str) -> list[Function]:
    return [
        it
        for one in classes
        for it in one.body
        if isinstance(it, ast.FunctionDef) and it.name == name
    ]
