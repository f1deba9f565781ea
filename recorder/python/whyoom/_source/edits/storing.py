"""The edits that call a method, such as `.detach()`, on the tensors that a statement stores."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from whyoom._source.edits import tensors
from whyoom._source.edits.containers import split
from whyoom._source.edits.project import Function
from whyoom._source.edits.proofs import Proofs
from whyoom._source.edits.site import Edit, Site
from whyoom._source.edits.source import Replacement, Source
from whyoom._source.edits.stored import Stored, rest_of_path, store_in, tensors_in
from whyoom._source.edits.uses import Unproven
from whyoom._source.edits.values import Values
from whyoom._source.flow import name_of

_TIGHT = ast.Name | ast.Attribute | ast.Call | ast.Subscript
"""`.detach()` can follow these expressions without brackets around them."""


@dataclass(frozen=True)
class Method:
    name: str
    is_wanted: Callable[[Values, ast.AST], bool]
    """Whether a value that the finding does not name seems to need the call too."""
    prove: Callable[[Proofs, ast.expr], None]


def _move_to_host(proofs: Proofs, _: ast.expr) -> None:
    raise Unproven("later code may expect it on the GPU")


DETACH = Method("detach", tensors.may_have_graph, Proofs.detach)
CLONE = Method("clone", tensors.may_be_view, Proofs.clone)
MOVE_TO_HOST = Method("detach().cpu", tensors.may_have_graph, _move_to_host)


def call_on_stored(method: Method, site: Site, may_check: bool = True) -> Edit | None:
    """Calls `method` on the holder's tensor, and on those stored with it where that is safe too.

    With `may_check`, a value that may be no tensor gets the call behind `torch.is_tensor`.
    """
    tried = [(it, _edit(method, site, it, may_check)) for it in _in_holder(method, site)]
    needed = [edit for stored, edit in tried if stored.was_seen]
    safe = [edit for _, edit in tried if not edit.risk]
    if unsafe := [it for it in needed if it.risk]:
        return unsafe[0]
    if not safe:
        return tried[0][1] if tried else None
    if method is DETACH:
        others = (_edit(method, site, it, may_check=True) for it in _in_other_holders(site))
        safe += [it for it in others if not it.risk]
    together: list[list[Replacement]] = []
    for edit in safe:
        if site.source.can_take([*together, edit.replacements]):
            together.append(edit.replacements)
    return replace(safe[0], replacements=sum(together, []))


def _in_holder(method: Method, site: Site) -> Iterator[Stored]:
    """What the statement stores in the holder. If it only makes the holder, then what is added to
    that under another name, as in a helper that takes it as an argument."""
    values, project = site.files.values, site.files.values.project
    if not (store := store_in(site.statement)):
        return
    stores, name = [store], name_of(store.root) or ""
    if isinstance(site.statement, ast.Assign) and not store.keys:
        made = set(values.origins(store.value))
        adding = (
            it for it in ast.walk(site.source.tree) if isinstance(it, ast.stmt) and _accumulates(it)
        )
        stores += [it for it in map(store_in, adding) if it and made & set(values.origins(it.root))]
    for one in stores:
        if (path := rest_of_path(one, site.holder, name)) is not None:
            found = tensors_in(values, one.value, path, lambda it: method.is_wanted(values, it))
            # Of several statements that add to the holder, any one may have added the tensor.
            is_only = one is store or len(stores) == 2
            here = (it for it in found if project.module(it.value) is site.source.tree)
            yield from (Stored(it.value, it.was_seen and is_only) for it in here)


def _in_other_holders(site: Site) -> Iterator[Stored]:
    """The graphs that the same loop or function adds to other holders. They usually share their
    nodes with the finding's, so nothing is freed until all are detached."""
    values, project = site.files.values, site.files.values.project
    outer = project.ancestors(site.statement)
    around = next((it for it in outer if isinstance(it, ast.For | ast.While | Function)), None)
    for node in ast.walk(around) if around else ():
        if not (isinstance(node, ast.stmt) and _accumulates(node) and node is not site.statement):
            continue
        if project.is_without_grad(node):
            continue
        if (store := store_in(node)) and not _is_reset_in(values, store.root, around):
            found = tensors_in(values, store.value, None, lambda it: DETACH.is_wanted(values, it))
            yield from (it for it in found if project.module(it.value) is site.source.tree)


def _accumulates(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return bool(split(statement.targets[0])[1])
    return isinstance(statement, ast.AugAssign | ast.Expr)


def _is_reset_in(values: Values, holder: ast.expr, block: ast.AST | None) -> bool:
    """Whether each round of a loop, or each call of a function, starts the variable anew."""
    project = values.project
    if not (isinstance(holder, ast.Name) and block):
        return False
    return any(
        project.is_inside(it, [block]) and not isinstance(project.parents[it], ast.AugAssign)
        for it in project.reaching(holder)
    )


def _edit(method: Method, site: Site, stored: Stored, may_check: bool) -> Edit:
    """The edit of a single value."""
    source, value, what = site.source, stored.value, f"adds .{method.name}()"
    values = site.files.values
    is_tensor = tensors.is_single_tensor(values, value) or (
        stored.was_seen and values.is_tensor(value)
    )
    can_check = (
        (may_check or not stored.was_seen) and source.imported_as("torch") and _is_plain(value)
    )
    if can_check and not is_tensor:
        checked = _checked_call(source, value, method.name, values.project.parents[value])
        return site.edit(what, checked, lambda proofs: method.prove(proofs, value))

    def prove(proofs: Proofs) -> None:
        method.prove(proofs, value)
        if not is_tensor:
            raise Unproven("the value may not always be a tensor", value)

    start, end = source.start(value), source.end(value)
    if isinstance(value, _TIGHT):
        return site.edit(what, [Replacement(end, end, f".{method.name}()")], prove)
    brackets = [Replacement(start, start, "("), Replacement(end, end, f").{method.name}()")]
    return site.edit(what, brackets, prove)


def _is_plain(value: ast.expr) -> bool:
    """Whether the expression only looks a value up, so that it may be evaluated twice."""
    match value:
        case ast.Attribute(value=whole) | ast.Subscript(value=whole, slice=ast.Constant()):
            return _is_plain(whole) and value.lineno == value.end_lineno
        case ast.Subscript(value=whole, slice=ast.Name()):
            return _is_plain(whole) and value.lineno == value.end_lineno
    return isinstance(value, ast.Name)


def _checked_call(
    source: Source, value: ast.expr, method: str, parent: ast.AST
) -> list[Replacement]:
    start, end = source.start(value), source.end(value)
    text = source.text[start:end]
    torch = source.imported_as("torch")
    checked = f"{text}.{method}() if {torch}.is_tensor({text}) else {text}"
    return [Replacement(start, end, f"({checked})" if isinstance(parent, ast.IfExp) else checked)]
