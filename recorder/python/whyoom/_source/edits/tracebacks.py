"""The edit that frees the variables which a caught exception's traceback keeps."""

import ast

from whyoom._source.edits.proofs import Proofs
from whyoom._source.edits.site import Edit, Site
from whyoom._source.edits.source import Replacement
from whyoom._source.edits.uses import Unproven

_READ_FRAMES = {"tb_frame", "f_locals", "post_mortem", "pm", "walk_tb", "getinnerframes", "trace"}


def clear_frames(site: Site) -> Edit | None:
    """Starts the `except` block around the statement with `traceback.clear_frames`. The traceback
    still prints as before."""
    project, source = site.files.values.project, site.source
    outer = project.ancestors(site.statement)
    handler = next((it for it in outer if isinstance(it, ast.ExceptHandler)), None)
    if not handler or project.scope(handler) is not project.scope(site.statement):
        return None
    error = f"{handler.name}.__traceback__" if handler.name else "sys.exc_info()[2]"
    lines = []
    for module in ["traceback"] if handler.name else ["sys", "traceback"]:
        mentions = project.names[module]
        if source.imported_as(module) == module and not any(map(project.bindings, mentions)):
            continue
        if mentions:  # The name may mean something else.
            return None
        lines.append(f"import {module}")
    if (indent := source.indent(handler.body[0])) is None:
        return None
    lines.append(f"traceback.clear_frames({error})")
    at = source.offset(handler.body[0].lineno)
    added = Replacement(at, at, "".join(indent + it + source.newline for it in lines))
    return site.edit("clears the traceback's variables", [added], lambda it: _prove(it, handler))


def _prove(proofs: Proofs, handler: ast.ExceptHandler) -> None:
    """Nothing may look at the frames' variables, and freeing those must do nothing else."""
    project = proofs.values.project
    for name in _READ_FRAMES:
        for node in (*project.attributes[name], *project.calls[name]):
            if project.library(getattr(node, "func", node)) not in ("torch", "numpy"):
                raise Unproven("code may read the traceback's variables", node)
    proofs.has_no_finalizers()
    if "tempfile" in project.imported_libraries():
        raise Unproven("freeing its variables may remove a temporary file", handler)
    # A generator that has caught the exception may still be suspended, and clearing would end it.
    for other in (it for it in project.parents if isinstance(it, ast.ExceptHandler)):
        function = project.scope(other)
        exits = (
            it for it in ast.walk(function) if isinstance(it, ast.Yield | ast.YieldFrom | ast.Await)
        )
        if other is not handler and any(project.scope(it) is function for it in exits):
            raise Unproven("a generator in the traceback may still be running", other)
