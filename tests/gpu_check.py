"""Checks whyoom on a real GPU, and measures what the virtual GPU has to estimate.

It needs torch and whyoom's wheel, and no Rust, network or pytest. It writes one archive, which
gpu_errors.py reads. It exits 1 if a check fails or runs out of time.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from functools import partial
from pathlib import Path

from calibration import archive, cases, checks, tables
from calibration.checks import Job, Result
from calibration.runner import PROGRAMS, OutOfTime, Runner
from gpu_cases import CASES
from harness import TESTS

SECONDS = 450
"""Leaves half a minute of the eight to end the programs and write the archive."""
MOST_WAITING = 6
"""How many programs do their imports at once, while one of them has the GPU."""
USUAL_SHARE = 0.15
SWEEPS = {
    "context": (cases.context, 0.1),
    "convolution": (cases.convolutions, 0.3),
    "rnn": (cases.rnns, 0.08),
    "attention": (cases.attentions, 0.12),
    "fft": (cases.ffts, 0.06),
    "solver": (cases.solvers, 0.1),
    "benchmark": (cases.searched_convolutions, 0.08),
}
"""Each with the share of the time after which it is stopped, so that it cannot starve the rest."""


def all_checks():
    """Each check's name, function and share of the time. The most valuable come first."""
    for name in checks.EXACTNESS:
        yield f"exactness-{name}", partial(checks.exactness, name), USUAL_SHARE
    for name, (listed, share) in SWEEPS.items():
        yield f"sweep-{name}", partial(checks.measurements, listed()), share
    yield "doctor", checks.doctor, USUAL_SHARE
    for model in checks.MODELS:
        yield f"rehearsal-{model}", partial(checks.rehearsal, model), USUAL_SHARE
    for module in checks.EQUALITY_NEEDS:
        yield f"remedies-{module}", partial(checks.remedies, module), 2 * USUAL_SHARE
    for remedy, model in checks.REMEDIED.items():
        rehearsal = partial(checks.rehearsal, model, options=["--with", remedy])
        yield f"remedies-{remedy}-peak", rehearsal, USUAL_SHARE
    for name in CASES:
        yield f"case-{name}", partial(checks.behaviour, name), USUAL_SHARE
    for model in checks.MODELS:
        yield f"projection-{model}", partial(checks.projection, model), USUAL_SHARE
    for mode in ("default", "reduce-overhead"):
        yield f"compile-{mode}", partial(checks.compiled, mode), USUAL_SHARE
    for case in json.loads((TESTS / "exam/cases.json").read_text()):
        yield f"exam-{case['name']}", partial(checks.exam, case), USUAL_SHARE


def describe_machine(runner, log):
    try:
        ended = runner.run([sys.executable, PROGRAMS / "machine.py"], log, limit=SECONDS)
    except OutOfTime:
        sys.exit("gpu_check: stopped before torch had found a GPU")
    if ended.status != 0:
        sys.exit(f"gpu_check: cannot begin: {ended.last_words()}")
    return json.loads(ended.stdout.splitlines()[-1])


def attempt(check, job):
    job.folder.mkdir()
    try:
        return check(job)
    except OutOfTime:
        return Result("out of time", "")
    except Exception as error:
        (job.folder / "error.log").write_text(traceback.format_exc(), encoding="utf-8")
        return Result("failed", f"{type(error).__name__}: {error}".splitlines()[0])


def evidence(folder):
    """A check's logs, traces and reports, by their names in the archive."""
    patterns = "*.log", "*.whyoom", "*.report.json"
    return {f"{folder.name}/{it.name}": it for pattern in patterns for it in folder.glob(pattern)}


def run_checks(chosen, seconds, output, scratch):
    """Returns each check's result. The archive is written again after each, in case of a kill."""
    began, runner = time.monotonic(), Runner(seconds)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: runner.stop())
    files = {"machine.log": scratch / "machine.log"}
    machine = describe_machine(runner, files["machine.log"])
    results = {name: asdict(Result("out of time", "")) for name, _, _ in chosen}
    sweeps = {}

    def elapsed():
        return round(time.monotonic() - began)

    def save():
        contents = {"machine": machine, "seconds": elapsed(), "checks": results, "sweeps": sweeps}
        archive.write(output, contents, files)

    with ThreadPoolExecutor(min(MOST_WAITING, (os.cpu_count() or 1) + 1)) as pool:
        names = {
            pool.submit(attempt, check, Job(runner, machine, scratch / name, share * seconds)): name
            for name, check, share in chosen
        }
        for done in as_completed(names):
            name, result = names[done], done.result()
            if rows := result.figures.pop("rows", None):
                sweeps[name] = rows
            results[name] = asdict(result)
            files |= evidence(scratch / name)
            if runner.has_time():  # Otherwise all the others end at once, and one save will do.
                save()
            print(f"{elapsed():3} s  {name}: {result.outcome}  {result.note}".rstrip(), flush=True)
    save()
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="OUT", type=Path, help=f"where {archive.NAME} goes")
    parser.add_argument("names", metavar="NAME", nargs="*", help="only the checks that start so")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="default: %(default)s")
    options = parser.parse_intermixed_args()
    known = list(all_checks())
    for wanted in options.names:
        if not any(name.startswith(wanted) for name, _, _ in known):
            kinds = dict.fromkeys(name.partition("-")[0] for name, _, _ in known)
            parser.error(f"no check starts with {wanted}; try {', '.join(kinds)}")
    chosen = [check for check in known if check[0].startswith(tuple(options.names) or "")]
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=options.folder).close()
    except OSError as error:
        parser.error(f"cannot write in {options.folder}: {error.strerror}")
    output = options.folder / archive.NAME
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        results = run_checks(chosen, options.seconds, output, Path(scratch))
    print(f"{tables.tally(results)}. Wrote {output} ({tables.mib(output.stat().st_size)} MiB).")
    return all(result["outcome"] in ("passed", "skipped") for result in results.values())


if __name__ == "__main__":
    sys.exit(not main())
