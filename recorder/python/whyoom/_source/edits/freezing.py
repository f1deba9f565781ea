"""Proves that freezing a model changes no result: its weights reach no optimizer, and nothing else
needs their gradients."""

import ast
from collections.abc import Iterator

from whyoom._source.edits.libraries import ABOUT_GRAPH
from whyoom._source.edits.project import Function, Project
from whyoom._source.edits.proofs import Proofs
from whyoom._source.edits.reach import reachable
from whyoom._source.edits.uses import Unproven
from whyoom._source.edits.values import Values
from whyoom._source.flow import name_of

_RETURN_THE_MODEL = {"eval", "train", "to", "cuda", "half", "float", "bfloat16"}
_WITHOUT_WEIGHTS = {
    *("load_state_dict", "state_dict", "config", "device", "dtype", "training", "zero_grad"),
    *("generate", "log", "log_dict", "hparams", "save_hyperparameters", "register_buffer"),
    *("current_epoch", "global_step", "__init__"),
}
"""Attributes and methods of a module that give no optimizer its weights."""
_READ_A_WEIGHT = {"data", "detach", "numel", "shape", "device", "dtype"}
_UPDATE_A_WEIGHT = {"copy_", "mul_", "add_", "lerp_"}
_SETTINGS = {"parse_args", "device", "int", "float", "str", "len"}
"""Calls whose result holds no weights."""
_MAY_BE_TRAINED = "its weights may be trained later"


def prove(proofs: Proofs, model: ast.Name | ast.Attribute, value: ast.expr) -> None:
    """`value` makes the model, and is assigned to `model`."""
    if not isinstance(value, ast.Call):
        raise Unproven(_MAY_BE_TRAINED, model)
    _has_own_weights(proofs.values, value)
    _nothing_needs_a_graph_from_it(proofs)
    proofs.has_no_fast_path()
    _Uses(proofs.values).check(model)


def assigned(assignment: ast.Assign) -> list[tuple[ast.expr, ast.expr]]:
    """Each target of an assignment, with the expression that its value comes from."""
    match assignment:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=parts)):
            return list(zip(targets, parts, strict=True)) if len(targets) == len(parts) else []
        case ast.Assign(targets=[ast.Tuple()]):
            return []
        case ast.Assign(targets=[target], value=value):
            return [(target, value)]
    return []


def _chain(value: ast.expr) -> Iterator[ast.expr]:
    """Each call in a chain of method calls, the last first: `f(x).eval()`, and then `f(x)`."""
    yield value
    if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
        yield from _chain(value.func.value)


def _has_own_weights(values: Values, value: ast.Call) -> None:
    """The model must share no weights. `nn.Sequential(other[0], …)` would freeze `other` too."""
    project = values.project
    if any(project.imported(getattr(it, "func", it)) == "copy.deepcopy" for it in _chain(value)):
        return
    for node in reachable(values, [value]):
        if not (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)):
            continue
        if project.is_global(node) or project.is_inside(node, [value]):
            used = project.parents[node] if node.id == "self" else node
            made = (it for it in values.origins(used) if isinstance(it, ast.Call | ast.arg))
            names = (name_of(getattr(it, "func", it)) or "" for it in made)
            is_of_self = node.id == "self" and not project.stores(name_of(used) or "")
            if is_of_self or not all(it in _SETTINGS or it.endswith("Config") for it in names):
                raise Unproven("it may share weights with a model that is trained", node)


def _nothing_needs_a_graph_from_it(proofs: Proofs) -> None:
    """A frozen model's results no longer require grad, so nothing may depend on that. Reentrant
    checkpointing, for one, would then train nothing."""
    project = proofs.values.project
    asking = [
        it
        for name in ABOUT_GRAPH - {"backward", "requires_grad_"}
        for it in project.attributes[name]
        # `_Uses` refuses the same question about one of the frozen model's own weights.
        if not _is_a_weight(project, it.value)
    ]
    checkpoints = [
        it
        for name, calls in project.calls.items()
        if "checkpoint" in (name or "")
        for it in calls
        if not project.defined(it.func)
    ]
    if found := [*asking, *checkpoints, *proofs.backward_calls()[1:]]:
        raise Unproven("other code may need its results to have gradients", found[0])


def _is_a_weight(project: Project, value: ast.expr) -> bool:
    """Whether the value is the variable of a loop over some module's `parameters()`."""
    bindings = project.reaching(value) if isinstance(value, ast.Name) else []
    loops = [project.parents[it] for it in bindings]
    return bool(loops) and all(
        isinstance(it, ast.For | ast.comprehension)
        and name_of(getattr(it.iter, "func", it.iter)) == "parameters"
        for it in loops
    )


class _Uses:
    """Follows a model, and each module that it is a part of, to every place where it is used."""

    def __init__(self, values: Values) -> None:
        self._values, self._project = values, values.project
        self._pending: list[tuple[ast.AST, bool]] = []
        """Expressions, each with whether it is a module around the model and not the model."""

    def check(self, model: ast.Name | ast.Attribute) -> None:
        self._bind(model, is_owner=False)
        seen = set[tuple[ast.AST, bool]]()
        while self._pending:
            if (use := self._pending.pop()) not in seen:
                seen.add(use)
                self._use(*use)

    def _bind(self, target: ast.AST, is_owner: bool) -> None:
        project = self._project
        match target:
            case ast.Name() | ast.arg():
                self._pending += [(it, is_owner) for it in project.reads(target)]
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                reads = (it for it in project.attributes[name] if isinstance(it.ctx, ast.Load))
                self._pending += [(it, is_owner) for it in reads]
                self._follow_owner(target)
            case _:
                raise Unproven(_MAY_BE_TRAINED, target)

    def _follow_owner(self, attribute: ast.Attribute) -> None:
        """The `parameters()` of a module include those of its attributes."""
        project = self._project
        owner = next(
            (it for it in project.ancestors(attribute) if isinstance(it, ast.ClassDef)), None
        )
        if owner is None:
            raise Unproven(_MAY_BE_TRAINED, attribute)
        mentions = [*project.names[owner.name], *project.attributes[owner.name]]
        is_base = any(isinstance(project.parents[it], ast.ClassDef) for it in mentions)
        if is_base or any(name_of(it) not in ("Module", "LightningModule") for it in owner.bases):
            raise Unproven(_MAY_BE_TRAINED, attribute)
        if not owner.bases:
            return
        for mention in mentions:
            call = project.parents[mention]
            if not (project.is_called(mention) or name_of(getattr(call, "func", call)) == "super"):
                raise Unproven(_MAY_BE_TRAINED, mention)
        supers = (it for it in project.calls["super"] if project.is_inside(it, [owner]))
        self._pending += [(it, True) for it in (*project.calls[owner.name], *supers)]
        for method in (it for it in owner.body if isinstance(it, ast.FunctionDef)):
            for itself in method.args.args[:1]:
                self._bind(itself, is_owner=True)

    def _use(self, node: ast.AST, is_owner: bool) -> None:
        project = self._project
        match parent := project.parents[node]:
            case ast.Expr():
                pass
            case ast.Call() if project.is_called(node):
                pass
            case ast.Attribute():
                self._use_attribute(parent, is_owner)
            case ast.Assign(targets=targets):
                for target in targets:
                    self._bind(target, is_owner)
            case ast.Tuple() if isinstance(whole := project.parents[parent], ast.Assign) and (
                targets := [target for target, value in assigned(whole) if value is node]
            ):
                self._bind(targets[0], is_owner)
            case ast.Call():
                self._pass(parent, node, is_owner)
            case ast.keyword() if isinstance(call := project.parents[parent], ast.Call):
                self._pass(call, parent, is_owner)
            case ast.Return() if not self._values.is_called_unseen(project.function_of(node)):
                callers = self._values.callers(project.function_of(node))
                self._pending += [(it, is_owner) for it in callers]
            case _:
                raise Unproven(_MAY_BE_TRAINED, node)

    def _use_attribute(self, node: ast.Attribute, is_owner: bool) -> None:
        project, call = self._project, self._project.parents[node]
        if node.attr in _RETURN_THE_MODEL and project.is_called(node):
            self._pending.append((call, is_owner))
        elif node.attr == "parameters" and project.is_called(node):
            self._only_copies_weights(call)
        elif not (
            node.attr in _WITHOUT_WEIGHTS
            # The model is followed under its own name, and so is `self` in each method.
            or (is_owner and (project.stores(node.attr) or self._is_owners_method(node)))
        ):
            raise Unproven(_MAY_BE_TRAINED, node)

    def _is_owners_method(self, node: ast.Attribute) -> bool:
        is_torchs = any(it in node.attr for it in ("parameters", "modules", "children", "apply"))
        return bool(self._project.defined(node)) and not is_torchs

    def _pass(self, call: ast.Call, argument: ast.AST, is_owner: bool) -> None:
        project, name = self._project, name_of(call.func)
        functions: list[Function] = []
        if not self._values.is_object_call(call):
            functions = self._values.callees(call)
        for function in functions:
            for parameter in project.parameters(function, call, argument):
                self._bind(parameter, is_owner)
        # Lightning optimizes only what the module's own `configure_optimizers` gives it.
        is_fitted = (
            is_owner
            and isinstance(call.func, ast.Attribute)
            and name == "fit"
            and self._values.is_made_by(call.func.value, {"lightning", "pytorch_lightning"})
        )
        if not (functions or is_fitted or name == "super"):
            raise Unproven(_MAY_BE_TRAINED, call)

    def _only_copies_weights(self, weights: ast.AST) -> None:
        """`parameters()` may feed a loop that reads or overwrites them, as a moving average does."""
        project, position = self._project, None
        loop = project.parents[weights]
        if isinstance(loop, ast.Call) and name_of(loop.func) == "zip" and weights in loop.args:
            position, loop = [*loop.args].index(weights), project.parents[loop]
        target = loop.target if isinstance(loop, ast.For | ast.comprehension) else None
        if position is not None:
            target = target.elts[position] if isinstance(target, ast.Tuple) else None
        if not isinstance(target, ast.Name):
            raise Unproven(_MAY_BE_TRAINED, weights)
        for read in project.reads(target):
            parent = project.parents[read]
            is_computed = isinstance(parent, ast.BinOp) or (
                name_of(parent) in _UPDATE_A_WEIGHT
                and isinstance(project.statement(read), ast.Expr)
            )
            if name_of(parent) not in _READ_A_WEIGHT and not (
                is_computed and project.is_without_grad(read)
            ):
                raise Unproven(_MAY_BE_TRAINED, read)
