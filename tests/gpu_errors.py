"""Prints the virtual GPU's errors against an archive of gpu_check.py. It needs no GPU.

It runs the archive's cases and models on the virtual twin of the card that was measured. Use the
archive's version of torch, so that only the GPUs differ.
"""

import argparse
import json
import math
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from calibration import archive, checks, tables
from calibration.runner import PROGRAMS, OutOfTime, Runner
from calibration.sweep import sweep
from calibration.twin import Twin

LONGEST_PROGRAM = 600
"""In seconds. It is there to end a hang."""
AT_ONCE = 2


def torch_on(twin, scratch):
    """The version of torch here. Exits if it cannot use the virtual GPU."""
    command, log = [sys.executable, PROGRAMS / "machine.py"], scratch / "machine.log"
    ended = Runner(math.inf).run(command, log, LONGEST_PROGRAM, twin.environment())
    if ended.status != 0:
        sys.exit(f"gpu_errors: the virtual GPU does not work here: {ended.last_words()}")
    return json.loads(ended.stdout.splitlines()[-1])["torch"]


def sweep_again(twin, scratch, rows):
    """Each real row, with the twin's row for the same case."""
    cases = [{key: row[key] for key in ("family", "group", "arguments")} for row in rows]
    folder = Path(tempfile.mkdtemp(dir=scratch))
    virtual = sweep(cases, Runner(math.inf), folder, LONGEST_PROGRAM, twin.environment())
    return list(zip(rows, virtual, strict=True))


def real_peaks(results):
    """Of the models whose commands are still those that were measured."""
    peaks = {}
    for model, program in checks.MODELS.items():
        figures = results["checks"].get(f"rehearsal-{model}", {}).get("figures", {})
        real = figures.get("real")
        if figures.get("program") == list(program) and isinstance(real, int) and real > 0:
            peaks[model] = real
    return peaks


def rehearse_again(twin, scratch, model):
    """The model's peak, or the reason that there is none."""
    program, folder = checks.model_program(model), Path(tempfile.mkdtemp(dir=scratch))
    try:
        return twin.rehearse(program, Runner(math.inf), folder, LONGEST_PROGRAM)["peak_allocated"]
    except (RuntimeError, OutOfTime) as error:
        return str(error) or "out of time"


def comparison(results, scratch):
    """The lines to print."""
    twin, peaks = Twin.of(results["machine"]), real_peaks(results)
    yield from tables.introduction(results, twin, torch_on(twin, scratch))
    with ThreadPoolExecutor(AT_ONCE) as pool:
        swept = pool.map(partial(sweep_again, twin, scratch), results["sweeps"].values())
        rehearsed = pool.map(partial(rehearse_again, twin, scratch), peaks)
    families = defaultdict(list)
    for pairs in swept:
        for real, virtual in pairs:
            families[real["family"]].append((real, virtual))
    context = families.pop("context", None)
    for name in sorted(families):
        yield from tables.family(name, families[name])
    if context:
        yield from tables.context(context, results["machine"]["held_by_others"])
    if peaks:
        both = zip(peaks.values(), rehearsed, strict=True)
        yield from tables.models(dict(zip(peaks, both, strict=True)))
    yield from tables.checks(results["checks"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help=f"{archive.NAME}, or the folder that holds it")
    path = parser.parse_args().archive
    try:
        results = archive.read(path / archive.NAME if path.is_dir() else path)
    except archive.BadArchive as error:
        sys.exit(f"gpu_errors: {error}")
    with tempfile.TemporaryDirectory() as scratch:
        for line in comparison(results, Path(scratch)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
