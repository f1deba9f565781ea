"""Runs a program with and without its edits, each time in a copy of its folder."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whyoom import _native
from whyoom._fix.source import Source
from whyoom._fix.terminal import Refusal, say

_MIB = 1 << 20


@dataclass
class Outcome:
    report: dict[str, Any]
    losses: list[str]
    error: str
    """The last line that it printed, if it failed."""

    def peak(self) -> int:
        return int(next((one["peak_allocated"] for one in self.report["devices"]), 0))

    def count(self, kind: str) -> int:
        return sum(finding["kind"] == kind for finding in self.report["findings"])


def _copy(folder: Path, to: Path, wanted: list[Path]) -> None:
    """Copies the scripts on the way to the wanted files, and links all else."""
    to.mkdir()
    for entry in folder.iterdir():
        if entry.is_dir() and any(path.is_relative_to(entry) for path in wanted):
            _copy(entry, to / entry.name, wanted)
        elif entry.suffix == ".py" and entry.is_file():
            shutil.copyfile(entry, to / entry.name)
        elif entry.name != "__pycache__":
            (to / entry.name).symlink_to(entry)


def _run(start: list[str], program: list[str], files: dict[Path, bytes]) -> Outcome:
    root = Path.cwd().resolve()
    with tempfile.TemporaryDirectory(prefix="whyoom-") as scratch:
        copy, trace, losses = (Path(scratch, name) for name in ("copy", "t.whyoom", "losses"))
        _copy(root, copy, [*files, root / program[0]])
        for path, content in files.items():
            (copy / path.relative_to(root)).write_bytes(content)
        losses.touch()
        done = subprocess.run(
            [sys.executable, "-m", "whyoom", *start, "-o", trace, *program],
            cwd=copy,
            env=os.environ | {"WHYOOM_LOSSES": str(losses), "PYTHONDONTWRITEBYTECODE": "1"},
            capture_output=True,
            text=True,
            errors="replace",
        )
        errors = [line for line in done.stderr.splitlines() if "Error" in line.partition(":")[0]]
        error = "".join(errors[-1:]) or f"status {done.returncode}" if done.returncode else ""
        if not (traces := sorted(Path(scratch).glob("t*.whyoom"))):
            raise Refusal(f"the rerun recorded nothing: {error or done.stderr[-300:]}")
        return Outcome(
            json.loads(_native.report(traces[0], "json")), losses.read_text().split(), error
        )


def _is_allowed(program: list[str], request: dict[str, Any]) -> bool:
    where = f"on a virtual {request['gpu']}" if request["gpu"] else "on this machine"
    say(f"the trace's command is: python {shlex.join(program)}")
    if request["yes"]:
        return True
    say(f"run it twice {where}, for up to {request['steps']} steps? [y/N]")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _losses(before: Outcome, after: Outcome, is_virtual: bool) -> tuple[str, bool]:
    pairs = list(zip(before.losses, after.losses, strict=False))
    if is_virtual:
        return "are not computed on a virtual GPU, and so were not compared", True
    if not pairs:
        return "were not compared, since there was no backward call", True
    differing = next((index for index, (old, new) in enumerate(pairs) if old != new), None)
    if differing is None:
        return f"are the same in all {len(pairs)} backward calls", True
    return f"differ from backward call {differing + 1} on: {' and '.join(pairs[differing])}", False


def compare(
    request: dict[str, Any], script: Path | None, sources: list[Source], kinds: list[str]
) -> bool:
    """Returns whether the edits cure their findings, and do no harm that was seen."""
    if script is None:
        raise Refusal("the trace's script is not under this folder, so it is not run")
    program = [f"./{script.relative_to(Path.cwd().resolve())}", *request["arguments"]]
    if not _is_allowed(program, request):
        raise Refusal("nothing was run")
    start = ["rehearse", "--gpu", request["gpu"]] if request["gpu"] else ["run"]
    start += ["--steps", str(request["steps"])]
    start += ["--capacity", f"{request['capacity']}B"] if request["capacity"] else []
    before = _run(start, program, {source.path: source.original for source in sources})
    after = _run(start, program, {source.path: source.result() for source in sources})
    old, new = before.peak() / _MIB, after.peak() / _MIB
    say(f"the peak went from {old:,.1f} MiB to {new:,.1f} MiB, a saving of {old - new:,.1f} MiB.")
    for name, outcome in (("without", before), ("with", after)):
        if outcome.error:
            say(f"{name} the edits, it failed: {outcome.error}")
    are_gone = [after.count(kind) < before.count(kind) for kind in kinds]
    for kind, is_gone in zip(kinds, are_gone, strict=True):
        unseen = "did not show in so few steps; raise --steps"
        say(
            f"{kind} {'is gone' if is_gone else 'is still there' if before.count(kind) else unseen}."
        )
    losses, are_same = _losses(before, after, bool(request["gpu"]))
    say(f"the losses {losses}.")
    return all(are_gone) and are_same and not after.error
