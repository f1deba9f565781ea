"""What the command calls. Requests and answers are the JSON of `cli/src/edits.rs`."""

import ast
import difflib
import json
import textwrap
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zlib import crc32

from whyoom._source.edits import kinds
from whyoom._source.edits.files import Files, SourceError
from whyoom._source.edits.request import ProposalRequest, ProposedEdit, Replacements
from whyoom._source.edits.site import Edit
from whyoom._source.edits.source import Replacement, Source


def propose(request: str) -> str:
    """Takes a `ProposalRequest`, and finds an edit for each of its findings."""
    return _answer(_propose, request)


def combine(request: str) -> str:
    """Takes a list of `ProposedEdit`, and returns the edited files, or null if two edits touch."""
    return _answer(_combine, request)


def _answer(function: Callable[[Any], object], request: str) -> str:
    try:
        return json.dumps({"Ok": function(json.loads(request))})
    except (SourceError, OSError) as error:
        return json.dumps({"Err": str(error)})


def _propose(request: ProposalRequest) -> dict[str, object]:
    files = Files(request["script"], request["checksums"], request["only_reads"])
    # The program is parsed only once, so first open every file that an edit may be in.
    for finding in (it for it in request["findings"] if it["edit"]):
        for line in finding["lines"] + finding["callers"]:
            files.at(line)
    found = (kinds.for_finding(finding, files, request) for finding in request["findings"])
    script = files.find(request["script"])
    return {"script": script and str(script), "edits": [it and _describe(it) for it in found]}


def _describe(edit: Edit) -> ProposedEdit:
    source = edit.source
    old, new = (text.splitlines() for text in (source.text, source.edited(edit.replacements)))
    changes = [
        it for it in difflib.SequenceMatcher(None, old, new).get_opcodes() if it[0] != "equal"
    ]
    (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = changes[0], changes[-1]
    if old_start == old_end:  # An added line is shown with the one before it.
        old_start, new_start = old_start - 1, new_start - 1
    lines = textwrap.dedent("\n".join(old[old_start:old_end] + new[new_start:new_end])).split("\n")
    texts = (it for it in ast.walk(source.tree) if isinstance(it, ast.Constant | ast.JoinedStr))
    # Sharing blanks strings one line at a time, and could not tell the inside of a multi-line
    # string from code. So such an edit shows no lines.
    if any(
        it.lineno < old_end and max(it.lineno, old_start) < (it.end_lineno or 0) for it in texts
    ):
        lines = []
    ranges = [(it.start, it.end, it.text) for it in edit.replacements]
    return {
        "file": str(source.path),
        "recorded_file": edit.recorded_file,
        "line": old_start + 1,
        "what": edit.what,
        "risk": edit.risk,
        "before": lines[: old_end - old_start],
        "after": lines[old_end - old_start :],
        "replacements": {"crc32": crc32(source.original), "ranges": ranges},
    }


def _combine(request: list[ProposedEdit]) -> list[dict[str, object]] | None:
    by_file = defaultdict[Path, list[Replacements]](list)
    for edit in request:
        by_file[Path(edit["file"])].append(edit["replacements"])
    edited: list[dict[str, object]] = []
    for path, wanted in by_file.items():
        checksum = crc32(path.read_bytes())
        if any(it["crc32"] != checksum for it in wanted):
            raise SourceError(f"{path.name} has changed meanwhile; record it again")
        source = Source(path)
        groups = [[Replacement(*one) for one in it["ranges"]] for it in wanted]
        if not source.can_take(groups):
            return None
        result = source.edited([one for group in groups for one in group]).encode(source.encoding)
        patch = source.patch(result, path.relative_to(Path.cwd().resolve()).as_posix())
        edited.append(
            {
                "path": str(path),
                "original": [*source.original],
                "edited": [*result],
                "patch": [*patch],
            }
        )
    return edited
