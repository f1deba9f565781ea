"""Makes the edit for each kind of finding. None is offered unless the source shows its place."""

import ast
import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from whyoom._source.edits import (
    deleting,
    freezing,
    gradients,
    no_grad,
    retaining,
    storing,
    tensors,
    tracebacks,
)
from whyoom._source.edits.files import Files
from whyoom._source.edits.project import TooInvolved
from whyoom._source.edits.request import Finding, ProposalRequest, SourceLine
from whyoom._source.edits.site import Edit, Site, never_safe
from whyoom._source.edits.source import Replacement
from whyoom._source.edits.stored import rest_of_path, store_in
from whyoom._source.flow import name_of


def for_finding(finding: Finding, files: Files, trace: ProposalRequest) -> Edit | None:
    """The first safe edit for a finding, or else the first unsafe one."""
    candidates = _candidates(finding, files, trace) if finding["edit"] else ()
    unsafe = None
    with contextlib.suppress(RecursionError, TooInvolved):
        for edit in (it for it in candidates if it and it.replacements):
            if edit.source.can_take([edit.replacements]):
                if not edit.risk:
                    return edit
                unsafe = unsafe or edit
    return unsafe


def _candidates(finding: Finding, files: Files, trace: ProposalRequest) -> Iterator[Edit | None]:
    def sites(lines: list[SourceLine]) -> list[Site]:
        found = [
            Site(source, statement, line["file"], files, finding, trace)
            for line in lines
            if (source := files.at(line)) and (statement := source.statement_at(line["line"]))
        ]
        if found:
            files.values.project.effort = 0
        return found

    kind, lines, callers = finding["edit"] or "", finding["lines"], finding["callers"]
    if kind == "NoGrad":
        places = [(it["file"], it["line"]) for it in callers]
        first = (lines[0]["file"], lines[0]["line"]) if lines else None
        outer = callers[places.index(first) + 1 :] if first in places else []
        yield from no_grad.around_model_calls(sites(lines[:1] + outer))
    elif kind == "NoGradIfSafe":
        yield from _only_safe(no_grad.around_model_calls(sites(callers)))
    elif kind == "Detach":
        yield from _without_graph(sites(lines), sites(callers))
    elif kind == "ClearFrames":
        # The exception is either stored by its handler, or still being handled at the peak.
        peak: list[SourceLine] = [
            {"file": file, "line": line, "source": ""} for file, line in finding["peak"]
        ]
        yield from map(tracebacks.clear_frames, sites(lines + peak))
    else:
        # A holder may be written on any of the finding's lines, but a keyword argument belongs to
        # the call on the first.
        is_of_call = kind in ("NoRetainedGraph", "NoAttentionWeights", "ResetGradient")
        yield from map(_EDITS[kind], sites(lines[:1] if is_of_call else lines))


def _only_safe(edits: Iterable[Edit | None]) -> Iterator[Edit]:
    return (it for it in edits if it and not it.risk)


def _without_graph(lines: list[Site], stack: list[Site]) -> Iterator[Edit | None]:
    """The edits for a holder that keeps graphs, the best first. `stack` made the graphs."""
    # An evaluation has no use for a graph, so it had better make none.
    if no_grad.is_evaluation(stack):
        yield from _only_safe(no_grad.around_model_calls(stack))
    yield from (storing.call_on_stored(storing.DETACH, it, may_check=False) for it in lines)
    # `.detach()` fails on a number or a tuple. Where the line computes the value that it stores,
    # `no_grad` works whatever that value is.
    yield from _only_safe(no_grad.around(it, [it.statement]) for it in lines if _computes(it))
    yield from (storing.call_on_stored(storing.DETACH, it) for it in lines)
    yield from _only_safe(no_grad.around_model_calls(stack, must_call_model=True))


def _computes(site: Site) -> bool:
    """Whether a statement computes what it stores in the holder, as `total += loss * n` does."""
    store = store_in(site.statement)
    if not store or rest_of_path(store, site.holder, name_of(store.root) or "") is None:
        return False
    if isinstance(store.value, ast.Call):
        name = name_of(store.value.func) or ""
        is_record = name[:1].isupper() or name == "dict"
        return not is_record and tensors.may_have_graph(site.files.values, store.value)
    return isinstance(site.statement, ast.AugAssign) or isinstance(store.value, ast.BinOp)


def _no_retained_graph(site: Site) -> Edit | None:
    source, statement = site.source, site.statement
    calls = (
        it
        for it in ast.walk(statement)
        if isinstance(it, ast.Call) and isinstance(statement, no_grad.SIMPLE)
    )
    found = ((call, it) for call in calls for it in call.keywords if it.arg == "retain_graph")
    call, keyword = next(found, (None, None))
    if not (call and keyword):
        return None
    parts: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    if later := parts[parts.index(keyword) + 1 :]:
        removal = Replacement(source.start(keyword), source.start(later[0]), "")
    elif len(parts) == 1:
        removal = Replacement(source.start(keyword), source.end(call) - 1, "")
    else:
        removal = Replacement(
            source.text.rindex(",", 0, source.start(keyword)), source.end(keyword), ""
        )
    graph_lines = [site.own_lines(stack) for stack in site.trace["graph_stacks"]]
    return site.edit(
        "removes retain_graph", [removal], lambda it: retaining.prove(it, call, graph_lines)
    )


def _delete(site: Site) -> Edit | None:
    if {"Cycle", "Closure"} & {link for link, _ in site.holder}:
        return _delete_function(site)
    project, assignment = site.files.values.project, site.statement
    name = next((name for link, name in site.holder if link in ("Root", "Local")), "")
    if not (isinstance(assignment, ast.Assign) and len(assignment.targets) == 1):
        return None
    if not (isinstance(variable := assignment.targets[0], ast.Name) and variable.id == name):
        return None
    keys = [key for link, key in site.holder if link == "Key"]
    variables = deleting.all_names(project, variable, keys, site.finding["through_graph"]) or {}
    peak, names_after = site.own_lines(site.finding["peak"]), dict[ast.stmt, list[str]]()
    for one, made in variables.items():
        last = project.scope(made) is project.scope(assignment) and deleting.last_use(
            project, made, one
        )
        if not (last and deleting.runs_before_peak(project, made, last, peak)):
            return None
        names_after.setdefault(last, []).append(one.id)
    if len({it.id for it in variables}) < len(variables):
        return None  # A name that is assigned twice would be deleted twice.
    lines = [
        it
        for last, names in names_after.items()
        for it in site.source.line_after(last, f"del {', '.join(names)}")
    ]
    values = [it.value for it in variables.values()]
    return site.edit(f"deletes {name} after its last use", lines, lambda it: it.delete(values))


def _delete_function(site: Site) -> Edit | None:
    """A nested function that calls itself keeps its closure until its own name is deleted."""
    project, names = site.files.values.project, [name for _, name in site.holder]
    for function in (site.statement, project.scope(site.statement)):
        if not (isinstance(function, ast.FunctionDef) and function.name in names):
            continue
        calls_itself = any(project.is_inside(it, [function]) for it in project.calls[function.name])
        is_nested = not isinstance(project.scope(function), ast.Module)
        if calls_itself and is_nested and (last := deleting.last_use(project, function, None)):
            line = site.source.line_after(last, f"del {function.name}")
            return site.edit(f"deletes {function.name} after its last use", line, lambda _: None)
    return None


def _freeze(site: Site) -> Edit | None:
    if not (site.holder and isinstance(assignment := site.statement, ast.Assign)):
        return None
    for model, value in freezing.assigned(assignment):
        if isinstance(model, ast.Name | ast.Attribute) and name_of(model) == site.holder[-1][1]:
            line = site.source.line_after(assignment, f"{ast.unparse(model)}.requires_grad_(False)")
            return site.edit(
                "freezes its weights", line, partial(freezing.prove, model=model, value=value)
            )
    return None


def _no_attention_weights(site: Site) -> Edit | None:
    """Adds `need_weights=False` to a call of attention whose second result is thrown away."""
    match site.statement:
        case (
            ast.Assign(targets=[ast.Tuple(elts=[_, ast.Name(id="_")])], value=ast.Call() as call)
            | ast.Assign(value=ast.Subscript(value=ast.Call() as call, slice=ast.Constant(0)))
        ):
            parts: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
            if len(call.args) in (3, 4) and all(
                one.arg not in (None, "need_weights") for one in call.keywords
            ):
                end = max(map(site.source.end, parts))
                risk = never_safe("a fused kernel rounds, and draws its dropout, differently")
                return site.edit(
                    "adds need_weights=False", [Replacement(end, end, ", need_weights=False")], risk
                )
    return None


_EDITS: dict[str, Callable[[Site], Edit | None]] = {
    "Clone": partial(storing.call_on_stored, storing.CLONE),
    "MoveToHost": partial(storing.call_on_stored, storing.MOVE_TO_HOST),
    "ResetGradient": gradients.reset_gradient,
    "Delete": _delete,
    "Freeze": _freeze,
    "NoRetainedGraph": _no_retained_graph,
    "NoAttentionWeights": _no_attention_weights,
}
"""By the name of a `whyoom_report::EditKind`. `_candidates` deals with the others itself."""
