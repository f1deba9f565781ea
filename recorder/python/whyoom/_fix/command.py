"""Turns a report's findings into a patch. A trace may be a stranger's, so its paths are only hints."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from whyoom._checksum import of_lines
from whyoom._fix import verify
from whyoom._fix.mends import MENDS, Mending, Spot
from whyoom._fix.source import Source
from whyoom._fix.terminal import Refusal, say

NOTHING_TO_OFFER, ERROR = 1, 2


def here(recorded: str) -> Path | None:
    """The file under the current folder with the longest end of that path, wherever it was recorded."""
    root, parts = Path.cwd().resolve(), PureWindowsPath(recorded).parts
    for start in range(len(parts)):
        path = root.joinpath(*parts[start:]) if start else root / recorded
        if (
            "\0" not in recorded
            and path.suffix == ".py"
            and path.is_file()
            and path.resolve().is_relative_to(root)
        ):
            is_installed = (
                "site-packages" in parts
                or "site-packages" in path.resolve().relative_to(root).parts
            )
            return None if is_installed else path.resolve()
    return None


class Files:
    def __init__(self, checksums: dict[str, int]) -> None:
        self._checksums = checksums
        self.sources: dict[Path, Source] = {}

    def at(self, line: dict[str, Any]) -> Source | None:
        """A shared trace has no checksums, so its line must be as it was."""
        if not (path := here(line["file"])):
            return None
        if path not in self.sources:
            try:
                self.sources[path] = Source(path)
            except (SyntaxError, ValueError) as error:
                raise Refusal(f"{path.name} does not parse ({error})") from error
        source, recorded = self.sources[path], self._checksums.get(line["file"])
        text = "".join(source.lines[line["line"] - 1 : line["line"]]).strip()
        if recorded is None and not line["source"]:
            return None
        if not (
            text.startswith(line["source"])
            if recorded is None
            else recorded == of_lines(source.lines)
        ):
            raise Refusal(f"{path.name} has changed since the recording; record it again")
        return source


def _mendings(
    finding: dict[str, Any], files: Files, trains: bool
) -> Iterator[tuple[Spot, Mending]]:
    """A wrapper or a keyword belongs on the first line. A holder may be written on any of them."""
    path = [(part["link"], part["name"]) for part in finding["path"]]
    is_of_line = finding["mend"] in ("NoGrad", "NoAttentionWeights")
    for line in finding["lines"][: 1 if is_of_line else None]:
        if (source := files.at(line)) and (statement := source.statement_at(line["line"])):
            spot = Spot(source, statement, path, trains)
            if (mending := MENDS[finding["mend"]](spot)) and mending.edits:
                yield spot, mending


def _edit(request: dict[str, Any]) -> tuple[list[Source], list[str]]:
    """The edited files, and the kinds of finding that they are for."""
    files, kinds = Files(request["checksums"]), []
    for finding in request["findings"]:
        found = (
            next(_mendings(finding, files, request["trains"]), None) if finding["mend"] else None
        )
        if found is None:
            say(f"{finding['kind']}: no edit; the report says what to do.")
            continue
        spot, mending = found
        risk = mending.risk or ("" if finding["is_measured"] else "the finding is only inferred")
        edit = f"{finding['kind']}: {spot.source.path.name}:{spot.statement.lineno} {mending.what}"
        if risk and not request["unsafe"]:
            say(f"{edit}. Left out as unsafe, since {risk}; --unsafe includes it.")
        elif spot.source.add(mending.edits):
            say(f"{edit}. {f'Unsafe, since {risk}' if risk else 'Safe'}.")
            kinds.append(finding["kind"])
    return [source for source in files.sources.values() if source.edits], kinds


def _fix(request: dict[str, Any]) -> int:
    sources, kinds = _edit(request)
    if not sources:
        say("there is no edit to offer for the files under this folder.")
        return NOTHING_TO_OFFER
    root = Path.cwd().resolve()
    for source in sources:
        sys.stdout.buffer.write(source.patch(source.path.relative_to(root).as_posix()))
    sys.stdout.buffer.flush()
    if request["verify"] and not verify.compare(request, here(request["script"]), sources, kinds):
        say("the edits are not proven, and nothing was changed.")
        return NOTHING_TO_OFFER
    if request["apply"]:
        if changed := [one.path.name for one in sources if one.path.read_bytes() != one.original]:
            raise Refusal(f"{changed[0]} has changed meanwhile")
        for source in sources:
            source.write()
            say(f"wrote {source.path.relative_to(root)}.")
    return 0


def main(request: str) -> int:
    try:
        return _fix(json.loads(request))
    except (Refusal, OSError) as error:
        say(str(error))
        return ERROR
