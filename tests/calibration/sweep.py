"""Runs a list of cases through `programs/measure.py`, so that no case loses the others."""

import json
import sys

from calibration.runner import PROGRAMS, OutOfTime

MEASURE = PROGRAMS / "measure.py"
MOST_CRASHES = 5
"""After this many, the fault is taken to lie with the machine, and not with a case."""
CACHED_CUBLAS_WORKSPACE = {"TORCH_CUBLAS_WORKSPACE_CACHE": "1"}
"""Later versions of torch would otherwise allocate it in each call, where 2.11 does so once."""


def sweep(cases, runner, folder, limit, env, program=MEASURE):
    """Returns a row for each case, within `limit` seconds on the GPU. A row is the case with its
    figures and its `outcome`: measured, out of memory, failed, crashed or not run."""
    rows = []
    for _ in range(MOST_CRASHES):
        todo, done = folder / "cases.json", folder / "rows.jsonl"
        todo.write_text(json.dumps(cases[len(rows) :]))
        done.write_text("")
        command, log = [sys.executable, program, todo, done], folder / "output.log"
        try:
            ended = runner.run(command, log, limit, env | CACHED_CUBLAS_WORKSPACE)
        except OutOfTime:
            ended = None
        # What follows the last newline is a row that was cut off, if anything.
        rows += map(json.loads, done.read_text().split("\n")[:-1])
        if ended and len(rows) < len(cases):
            rows.append(_unmeasured(cases[len(rows)], "crashed", ended.last_words()))
            limit -= ended.seconds
        if not ended or len(rows) == len(cases):
            break
    return rows + [_unmeasured(case, "not run") for case in cases[len(rows) :]]


def _unmeasured(case, outcome, detail=""):
    return case | {"outcome": outcome, "detail": detail, "calls": {}, "outside": None}
