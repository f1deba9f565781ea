"""Makes the edit for each kind of finding. None is offered unless the source shows its place."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from whyoom._source.edits import deleting
from whyoom._source.edits.files import Files
from whyoom._source.edits.project import TooInvolved
from whyoom._source.edits.proofs import Proofs
from whyoom._source.edits.request import Finding, ProposalRequest, SourceLine
from whyoom._source.edits.source import Replacement, Source
from whyoom._source.edits.stored import stored_tensor
from whyoom._source.edits.uses import Unproven
from whyoom._source.flow import name_of

_TIGHT = ast.Name | ast.Attribute | ast.Call | ast.Subscript
"""`.detach()` can follow these expressions without brackets around them."""
_SIMPLE = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr | ast.Return


@dataclass
class Edit:
    source: Source
    recorded_file: str
    what: str
    replacements: list[Replacement]
    risk: str
    """Why it may change results. Empty if it cannot."""


@dataclass
class Site:
    """A statement that an edit for a finding may go to."""

    source: Source
    statement: ast.stmt
    file: str
    """The file's path as the trace spells it."""
    files: Files
    finding: Finding
    trace: ProposalRequest

    @property
    def holder(self) -> list[tuple[str, str]]:
        return [(part["link"], part["name"]) for part in self.finding["path"]]

    def own_lines(self, stack: list[tuple[str, int]]) -> list[int]:
        """The lines of a stack that are in this statement's file."""
        return [line for file, line in stack if file == self.file]

    def edit(
        self, what: str, replacements: list[Replacement], prove: Callable[[Proofs], None]
    ) -> Edit:
        """The edit is safe only if `prove` returns, and the whole program could be read."""
        values = self.files.values
        risk = self.files.missing_part or (
            "" if self.finding["is_measured"] else "the finding is only inferred"
        )
        values.project.effort = 0
        try:
            prove(Proofs(values, self.trace["backward_sites"], self.statement))
        except Unproven as unproven:
            where = unproven.node in values.project.parents and unproven.node
            risk = unproven.reason + (f" (see {self.files.place(where)})" if where else "")
        except (RecursionError, TooInvolved):
            risk = "the source is too involved to follow"
        return Edit(self.source, self.file, what, replacements, risk)


def for_finding(finding: Finding, files: Files, trace: ProposalRequest) -> Edit | None:
    """The first safe edit for a finding, or else the first unsafe one."""
    candidates = _candidates(finding, files, trace) if finding["edit"] else ()
    unsafe = None
    for edit in (it for it in candidates if it and it.replacements):
        if edit.source.can_take([edit.replacements]):
            if not edit.risk:
                return edit
            unsafe = unsafe or edit
    return unsafe


def _candidates(finding: Finding, files: Files, trace: ProposalRequest) -> Iterator[Edit | None]:
    def sites(lines: list[SourceLine]) -> Iterator[Site]:
        for line in lines:
            if (source := files.at(line)) and (statement := source.statement_at(line["line"])):
                yield Site(source, statement, line["file"], files, finding, trace)

    kind, lines, callers = finding["edit"] or "", finding["lines"], finding["callers"]
    if kind == "NoGrad":
        places = [(it["file"], it["line"]) for it in callers]
        first = (lines[0]["file"], lines[0]["line"]) if lines else None
        outer = callers[places.index(first) + 1 :] if first in places else []
        yield from map(_no_grad, sites(lines[:1] + outer))
    else:
        # A holder may be written on any of the finding's lines, but a keyword argument belongs to
        # the call on the first.
        is_of_call = kind in ("NoRetainedGraph", "NoAttentionWeights")
        yield from map(_EDITS[kind], sites(lines[:1] if is_of_call else lines))
    if kind == "Detach":
        # `.detach()` fails on a number or a tuple. Where the line computes the value that it
        # stores, `no_grad` works whatever that value is.
        computing = (it for it in sites(lines) if _computes(it.statement))
        yield from (it for it in map(_no_grad, computing) if it and not it.risk)


def _computes(statement: ast.stmt) -> bool:
    """Whether a statement computes the value that it stores, as `total += loss * n` does."""
    match statement:
        case ast.AugAssign():
            return True
        case ast.Expr(ast.Call(args=[value])) | ast.Assign(value=value):
            return isinstance(value, ast.BinOp) or (
                isinstance(value, ast.Call) and not (name_of(value.func) or "")[:1].isupper()
            )
    return False


def _unsafe(reason: str) -> Callable[[Proofs], None]:
    """In place of a proof, for an edit that is never safe."""

    def refuse(_: Proofs) -> None:
        raise Unproven(reason)

    return refuse


def _call_on_stored(
    method: str, prove: Callable[[Proofs, ast.expr], None], site: Site
) -> Edit | None:
    """Appends a call of `method` to the tensor that the statement stores."""
    if not (tensor := stored_tensor(site.source, site.statement, site.holder)):
        return None
    start, end = site.source.start(tensor), site.source.end(tensor)
    replacements = [Replacement(end, end, f".{method}()")]
    if not isinstance(tensor, _TIGHT):
        replacements = [Replacement(start, start, "("), Replacement(end, end, f").{method}()")]
    return site.edit(f"adds .{method}()", replacements, lambda proofs: prove(proofs, tensor))


def _move_to_host(proofs: Proofs, _: ast.expr) -> None:
    raise Unproven("later code may expect it on the GPU")


def _no_grad(site: Site) -> Edit | None:
    """Puts the statement under `with torch.no_grad():`."""
    source, statement = site.source, site.statement
    lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
    imports = (node for node in source.tree.body if isinstance(node, ast.Import))
    has_torch = any(
        one.name.split(".")[0] == "torch" and not one.asname
        for node in imports
        for one in node.names
    )
    texts = (node for node in ast.walk(statement) if isinstance(node, ast.Constant | ast.JoinedStr))
    if (
        not (isinstance(statement, _SIMPLE) and has_torch)
        or any(line in lines for line in site.own_lines(site.trace["trained_lines"]))
        or any(isinstance(it, ast.Yield | ast.YieldFrom | ast.Await) for it in ast.walk(statement))
        or any(one.lineno != one.end_lineno for one in texts)
    ):
        return None
    step, starts = source.indent_step(), [source.offset(line) for line in lines]
    opening = f"{source.indent(statement)}with torch.no_grad():{source.newline}"
    indents = [Replacement(at, at, opening + step if at == starts[0] else step) for at in starts]
    return site.edit("runs it under torch.no_grad()", indents, Proofs.no_grad)


def _no_retained_graph(site: Site) -> Edit | None:
    source, statement = site.source, site.statement
    calls = (
        it
        for it in ast.walk(statement)
        if isinstance(it, ast.Call) and isinstance(statement, _SIMPLE)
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
        "removes retain_graph", [removal], lambda it: it.no_retained_graph(call, graph_lines)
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
    last = deleting.last_use(project, assignment, variable)
    if not (
        last
        and deleting.runs_before_peak(
            project, assignment, last, site.own_lines(site.finding["peak"])
        )
        and deleting.is_only_name(
            project, assignment, variable, keys, site.finding["through_graph"]
        )
    ):
        return None
    line = site.source.line_after(last, f"del {name}")
    return site.edit(
        f"deletes {name} after its last use", line, lambda it: it.delete(assignment.value)
    )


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
    match assignment := site.statement:
        case ast.Assign(targets=[ast.Name() | ast.Attribute() as model]) if (
            site.holder and name_of(model) == site.holder[-1][1]
        ):
            line = site.source.line_after(assignment, f"{ast.unparse(model)}.requires_grad_(False)")
            return site.edit("freezes its weights", line, lambda it: it.freeze(assignment, model))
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
                risk = _unsafe("a fused kernel rounds, and draws its dropout, differently")
                return site.edit(
                    "adds need_weights=False", [Replacement(end, end, ", need_weights=False")], risk
                )
    return None


_EDITS: dict[str, Callable[[Site], Edit | None]] = {
    "Detach": partial(_call_on_stored, "detach", Proofs.detach),
    "Clone": partial(_call_on_stored, "clone", Proofs.clone),
    "MoveToHost": partial(_call_on_stored, "detach().cpu", _move_to_host),
    "Delete": _delete,
    "Freeze": _freeze,
    "NoRetainedGraph": _no_retained_graph,
    "NoAttentionWeights": _no_attention_weights,
}
"""By the name of a `whyoom_report::EditKind`. `_candidates` deals with `NoGrad` itself."""
