"""All of a program's own source, and what its names may refer to.

Python's names cannot be resolved exactly without running it, so each answer includes whatever is
possible: a method call may run any method of that name, and attributes of the same name count as
one.
"""

import ast
import builtins
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from whyoom._source.flow import name_of

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Binding = ast.Name | ast.arg
"""Where a variable gets a value."""
COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_GRAD_MODES = {"no_grad", "inference_mode", "enable_grad", "set_grad_enabled"}
_MOST_EFFORT = 50_000
"""A proof is given up after this many steps, which take about a second."""


class TooInvolved(Exception):
    """A proof has taken too many steps."""


class Project:
    def __init__(self, trees: Iterable[ast.Module], own_packages: set[str]) -> None:
        self.parents: dict[ast.AST, ast.AST] = {}
        self.functions = defaultdict[str, list[Function]](list)
        self.classes = defaultdict[str, list[ast.ClassDef]](list)
        self.calls = defaultdict[str | None, list[ast.Call]](list)
        self.attributes = defaultdict[str, list[ast.Attribute]](list)
        self.names = defaultdict[str, list[Binding]](list)
        self._imports: dict[tuple[ast.AST, str], str] = {}
        """By file and local name: what was imported, such as `torch.nn.functional`."""
        self._declared: dict[tuple[ast.AST, str], type] = {}
        """By scope and name: `ast.Global`, `ast.Nonlocal`, or `ast.Store` for a local."""
        self._own_packages = own_packages
        self.effort = 0
        self.mentions = functools.cache(self._mentions)
        self.reaching = functools.cache(self._reaching)
        self.is_passed_on = functools.cache(self._is_passed_on)
        self.module = functools.cache(self._module)
        self._owner = functools.cache(self._find_owner)
        trees = list(trees)
        for node in (node for tree in trees for node in ast.walk(tree)):
            self.parents |= dict.fromkeys(ast.iter_child_nodes(node), node)
        for tree in trees:
            imports = (it for it in ast.walk(tree) if isinstance(it, ast.Import | ast.ImportFrom))
            self._imports |= {(tree, name): full for it in imports for name, full in _imported(it)}
            for node in ast.walk(tree):
                self._index(node)

    def _index(self, node: ast.AST) -> None:
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                self.functions[name].append(node)
            case ast.ClassDef(name=name):
                self.classes[name].append(node)
            case ast.Call(func=function):
                self.calls[self.name(function)].append(node)
            case ast.Attribute(attr=name):
                self.attributes[name].append(node)
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                self._declared |= {(self.scope(node), name): type(node) for name in names}
            case ast.Name() | ast.arg():
                self.names[self.name(node) or ""].append(node)
                if _is_binding(node):
                    self._declared.setdefault((self.scope(node), _spelling(node)), ast.Store)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])

    def scope(self, node: ast.AST) -> ast.AST:
        """The function or the module that a node is in."""
        return next(it for it in self.ancestors(node) if isinstance(it, Function | ast.Module))

    def function_of(self, node: ast.AST) -> Function:
        """The function that a parameter or a `return` belongs to."""
        return next(it for it in self.ancestors(node) if isinstance(it, Function))

    def _module(self, node: ast.AST) -> ast.AST:
        return self.module(self.parents[node]) if node in self.parents else node

    def spend(self) -> None:
        """Counts a step of a proof, so that none holds up the end of a run."""
        self.effort += 1
        if self.effort > _MOST_EFFORT:
            raise TooInvolved

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(it for it in (node, *self.ancestors(node)) if isinstance(it, ast.stmt))

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        """The list of statements that this one is in, such as a loop's body."""
        blocks = (value for _, value in ast.iter_fields(self.parents[statement]))
        return next(one for one in blocks if isinstance(one, list) and statement in one)

    def is_inside(self, node: ast.AST, others: Iterable[ast.AST]) -> bool:
        return not {node, *self.ancestors(node)}.isdisjoint(others)

    def is_called(self, node: ast.AST) -> bool:
        """Whether the node is the `f` of a call `f(...)`."""
        return getattr(self.parents[node], "func", None) is node

    def name(self, node: ast.AST) -> str | None:
        """A node's last name, with an import's alias undone: after `from a import b as c`, it is
        `b`."""
        if not isinstance(node, Binding):
            return name_of(node)
        spelled = _spelling(node)
        return self._imports.get((self.module(node), spelled), spelled).rpartition(".")[2]

    def imported(self, node: ast.AST) -> str | None:
        """The full name of something imported: `F.relu` gives `torch.nn.functional.relu`."""
        if isinstance(node, ast.Attribute):
            return (start := self.imported(node.value)) and f"{start}.{node.attr}"
        if isinstance(node, ast.Name) and isinstance(self._owner(node), ast.Module):
            return self._imports.get((self.module(node), node.id))
        return None

    def library(self, node: ast.AST) -> str | None:
        """The package that a name comes from, if that is not the program's own."""
        if isinstance(node, ast.Name) and hasattr(builtins, node.id):
            is_hidden = self.bindings(node) or self.functions.get(node.id) or self.imported(node)
            if not is_hidden:
                return "builtins"
        package = (self.imported(node) or "").partition(".")[0]
        return package if package and package not in self._own_packages else None

    def imported_libraries(self) -> set[str]:
        """The packages that the program imports, less its own."""
        imports = (it for it in self.parents if isinstance(it, ast.Import | ast.ImportFrom))
        packages = {full.partition(".")[0] for it in imports for _, full in _imported(it)}
        return packages - self._own_packages

    def is_without_grad(self, node: ast.AST) -> bool:
        """Whether the node is under `with torch.no_grad():`, or in a function with that
        decorator."""
        for outer in self.ancestors(node):
            modes = [it.context_expr for it in getattr(outer, "items", ())]
            names = {
                name_of(getattr(it, "func", it))
                for it in modes + getattr(outer, "decorator_list", [])
            }
            if names & _GRAD_MODES or isinstance(outer, Function):
                switches = [
                    it for it in modes if getattr(it, "args", None) or getattr(it, "keywords", None)
                ]
                return bool(names & {"no_grad", "inference_mode"}) and not switches
        return False

    def defined(self, callee: ast.expr) -> list[Function]:
        """The program's functions that this name may be."""
        if self.library(callee) or (isinstance(callee, ast.Name) and self.bindings(callee)):
            return []
        is_method = isinstance(callee, ast.Attribute) and not self.imported(callee)
        found = self.functions.get(self.name(callee) or "", [])
        return [it for it in found if self.is_method(it) == is_method]

    def defined_classes(self, callee: ast.expr) -> list[ast.ClassDef]:
        return [] if self.library(callee) else self.classes.get(self.name(callee) or "", [])

    def _is_passed_on(self, function: Function) -> bool:
        """Whether a function is used as a value, such as a callback, and not only called."""
        name = getattr(function, "name", "")
        names = (
            it for it in (*self.names[name], *self.attributes[name]) if isinstance(it, ast.expr)
        )
        return any(function in self.defined(it) and not self.is_called(it) for it in names)

    def is_method(self, function: Function) -> bool:
        return isinstance(self.parents[function], ast.ClassDef)

    def _find_owner(self, node: Binding) -> ast.AST:
        """The function or the module that the variable belongs to."""
        for scope in (it for it in self.ancestors(node) if isinstance(it, Function)):
            declared = self._declared.get((scope, _spelling(node)))
            if declared is ast.Store:
                return scope
            if declared is ast.Global:
                break
        return self.module(node)

    def is_local(self, node: Binding) -> bool:
        """Whether the name is a local of the function that it appears in, and not of an outer
        one."""
        return self._owner(node) is self.scope(node) and isinstance(self.scope(node), Function)

    def _mentions(self, node: Binding) -> list[Binding]:
        """Each place that names the same variable. A global may be imported by another file."""
        owner = self._owner(node)

        def is_same(other: Binding) -> bool:
            if self._owner(other) is owner:
                return _spelling(other) == _spelling(node)
            is_shared = isinstance(owner, ast.Module) and isinstance(self._owner(other), ast.Module)
            return is_shared and bool(self.imported(other) or self.imported(node))

        return [other for other in self.names[self.name(node) or ""] if is_same(other)]

    def bindings(self, node: Binding) -> list[Binding]:
        return [other for other in self.mentions(node) if _is_binding(other)]

    def _reaching(self, use: ast.Name) -> list[Binding]:
        """The bindings whose value a use may read. In `x = a; x = b; f(x)`, only the second."""
        since = self.since_surely_bound(use)
        return [it for it in self.bindings(use) if not since or self.is_inside(it, since)]

    def since_surely_bound(self, use: ast.Name) -> list[ast.AST]:
        """The last binding that always runs before a use, and the statements between the two.

        It is empty if no binding always runs.
        """
        if all(self.scope(it) is self.scope(use) for it in self.bindings(use)):
            for node in (use, *self.ancestors(use)):
                if isinstance(node, Function | ast.Module):
                    break
                if since := self._since_binding(node, use):
                    return since
        return []

    def _since_binding(self, node: ast.AST, use: ast.Name) -> list[ast.AST]:
        """Like `since_surely_bound`, but it looks only in the block that `node` is in."""

        def sets(target: ast.AST) -> bool:
            return any(_is_binding(it) and name_of(it) == use.id for it in ast.walk(target))

        if isinstance(node, COMPREHENSIONS) and not self.is_inside(use, [node.generators[0].iter]):
            return [it.target for it in node.generators if sets(it.target)]
        if not isinstance(node, ast.stmt):
            return []
        block, parent = self.block(node), self.parents[node]
        index = block.index(node)
        # A simple statement reads before it binds.
        so_far: list[ast.AST] = [*block[:index], *[node] * hasattr(node, "body")]
        for start in reversed(range(index)):
            earlier = block[start]
            if isinstance(earlier, ast.Assign) and any(map(sets, earlier.targets)):
                return so_far[start:]
        if isinstance(parent, ast.For) and block is parent.body and sets(parent.target):
            return [parent.target, *so_far]
        return []

    def reads(self, binding: Binding) -> list[ast.Name]:
        """The places that may read the value of a binding. The target of `+=` is one."""
        names = (it for it in self.mentions(binding) if isinstance(it, ast.Name))
        return [
            it
            for it in names
            if (isinstance(it.ctx, ast.Load) or isinstance(self.parents[it], ast.AugAssign))
            and binding in self.reaching(it)
        ]

    def is_global(self, node: Binding) -> bool:
        return isinstance(self._owner(node), ast.Module)

    def stores(self, attribute: str) -> list[ast.Attribute | ast.Name]:
        """Where an attribute of that name is set, on an object or in a class's body."""
        on_objects = [it for it in self.attributes[attribute] if isinstance(it.ctx, ast.Store)]
        names = (it for it in self.names[attribute] if isinstance(it, ast.Name) and _is_binding(it))
        in_classes = [
            it for it in names if isinstance(self.parents[self.statement(it)], ast.ClassDef)
        ]
        return [*on_objects, *in_classes]

    def parameters(
        self, function: Function, call: ast.Call, argument: ast.AST | None
    ) -> list[ast.arg]:
        """The parameters of `function` that may receive one argument of a call. With None, all of
        them."""
        spec = function.args
        is_static = "staticmethod" in map(name_of, getattr(function, "decorator_list", ()))
        positional = [*spec.posonlyargs, *spec.args][self.is_method(function) and not is_static :]
        named = [*positional, *spec.kwonlyargs]
        rest = [it for it in (spec.vararg, spec.kwarg) if it]
        if isinstance(argument, ast.keyword) and argument.arg:
            return [it for it in named if it.arg == argument.arg] or rest
        if (
            argument
            and argument in call.args
            and not any(isinstance(it, ast.Starred) for it in call.args)
        ):
            index = [*call.args].index(argument)
            return positional[index : index + 1] or rest
        return named + rest


def defaults(function: Function) -> dict[ast.arg, ast.expr | None]:
    spec = function.args
    positional = zip([*spec.posonlyargs, *spec.args][::-1], spec.defaults[::-1], strict=False)
    return dict([*positional, *zip(spec.kwonlyargs, spec.kw_defaults, strict=True)])


def _spelling(node: Binding) -> str:
    return node.id if isinstance(node, ast.Name) else node.arg


def _is_binding(node: ast.AST) -> bool:
    return isinstance(node, ast.arg) or (
        isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    )


def _imported(statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str]]:
    """Each local name, and what it stands for. A relative import starts with a dot."""
    for alias in statement.names:
        if isinstance(statement, ast.ImportFrom):
            start = "." * statement.level + (statement.module or "")
            yield alias.asname or alias.name, f"{start}.{alias.name}"
        else:
            top = alias.name.partition(".")[0]
            yield alias.asname or top, alias.name if alias.asname else top
