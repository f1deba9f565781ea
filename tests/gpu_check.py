"""Checks whyoom on a real GPU, within eight minutes: `python tests/gpu_check.py OUT [NAME...]`.

It needs torch and whyoom's wheel, and no Rust, network or pytest. For each check it saves the
trace, the report and the program's output in OUT, with `figures.json` and a description of the
machine. It exits 1 if a check fails. NAMEs choose the checks that start so.
"""

import json
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from gpu_cases import CASES, PROGRAM, is_exact, kinds
from harness import PROGRAMS, TESTS, WHYOOM, ask, call, device

SECONDS = 460
AT_ONCE = 6
EXACTNESS = {
    "default": ([], {}),
    "expandable": (["empty_cache"], {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
    "empty_cache": (["empty_cache"], {}),
    "oom": (["oom"], {}),
}
PROJECTIONS = {"unet3d": 1, "gpt": 8, "wgan_gp": 64}
FACTOR = 8
MACHINE = {
    "doctor": [*WHYOOM, "doctor"],
    "nvidia-smi": ["sh", "-c", "nvidia-smi -q"],
    "torch": [sys.executable, "-m", "torch.utils.collect_env"],
}
started = time.monotonic()


def logged(stem, *command, env=None):
    done = call(*command, env=env, timeout=max(SECONDS - (time.monotonic() - started), 0.01))
    with open(f"{stem}.log", "a") as log:
        print(*command, f"\nstatus {done.returncode}\n", done.stdout, done.stderr, file=log)
    return done.stdout


def record(stem, *program, env=None):
    """The report, and the last line that the program printed."""
    printed = logged(stem, *WHYOOM, "run", "-o", f"{stem}.whyoom", *program, env=env)
    report = ask("report", f"{stem}.whyoom")
    Path(f"{stem}.json").write_text(json.dumps(report))
    return report, printed.strip().rpartition("\n")[2]


def exactness(arguments, env, stem):
    report, printed = record(stem, PROGRAMS / "cuda_workload.py", *arguments, env=env)
    theirs, ours = json.loads(printed), device(report, "cuda:0")
    same = {key: ours[key] for key in theirs}
    return {"passed": same == theirs, "torch": theirs, "whyoom": same, "outside": ours["outside"]}


def projection(model, stem):
    """On a real GPU, cuDNN's workspaces show here as the error."""
    batch, script = PROJECTIONS[model], PROGRAMS / "models.py"
    record(stem, script, model, batch)
    projected = ask("whatif", f"{stem}.whyoom", "--batch-size", FACTOR * batch)
    _, printed = record(f"{stem}-larger", script, model, FACTOR * batch)
    real, (low, high) = (
        json.loads(printed)["max_memory_allocated"],
        projected["peak_allocated_range"],
    )
    return {
        "passed": low <= real <= high,
        "real": real,
        "error": projected["peak_allocated"] / real - 1,
    }


def rehearsal(model, stem):
    """The same program on the real card and on its virtual twin."""
    program = PROGRAMS / "models.py", model, FACTOR * PROJECTIONS[model]
    real = device(record(stem, *program)[0], "cuda:0")
    twin = "--gpu", real["gpu"], "--capacity", real["capacity"], "--steps", "all"
    logged(stem, *WHYOOM, "rehearse", *twin, "-o", f"{stem}-virtual.whyoom", *program)
    virtual = device(ask("report", f"{stem}-virtual.whyoom"), "cuda:0")
    low, high = virtual["real_peak_range"]
    keys = "peak_allocated", "peak_reserved", "outside"
    return {
        "passed": low <= real["peak_allocated"] <= high,
        "real": {key: real[key] for key in keys},
        "virtual": {key: virtual[key] for key in keys},
    }


def behaviour(is_right, arguments, stem):
    report, printed = record(stem, PROGRAM, *arguments)
    counters = json.loads(printed)
    passed = bool(is_right(report, report["devices"][0], counters))
    return {"passed": passed, "torch": counters, "problems": kinds(report)}


def exam(case, stem):
    """The scripts are tiny, and their capacities were chosen for the CPU. So cuBLAS is given its
    smallest workspace, and a capacity grows by what the CPU does not have."""
    script, small = TESTS / "exam/scripts" / f"{case['name']}.py", ":16:8"
    report, _ = record(stem, script, env={"CUBLAS_WORKSPACE_CONFIG": small})
    if "capacity" in case:
        gpu = ask("report", f"{stem}.whyoom", "--capacity", case["capacity"])["devices"][0]
        more = (gpu["outside"] or 0) + gpu["peak_breakdown"]["workspaces"]
        report = ask("report", f"{stem}.whyoom", "--capacity", gpu["capacity"] + more)
    found = {finding["kind"] for finding in report["findings"]}
    passed = bool(found & set(case["kinds"])) if case["kinds"] else not kinds(report)
    return {"passed": passed, "problems": kinds(report), "findings": sorted(found)}


def checks():
    """Those that need the GPU to themselves, and those that can share it."""
    alone = {f"exactness-{name}": partial(exactness, *how) for name, how in EXACTNESS.items()}
    for name, case in CASES.items():
        alone[f"case-{name}"] = partial(behaviour, case.is_right, [name, *case.on_gpu])
    shared = {
        f"compile-{mode}": partial(behaviour, is_exact, ["compiled", mode])
        for mode in ("default", "reduce-overhead")
    }
    shared |= {f"projection-{model}": partial(projection, model) for model in PROJECTIONS}
    shared |= {f"rehearsal-{model}": partial(rehearsal, model) for model in PROJECTIONS}
    cases = json.loads((TESTS / "exam/cases.json").read_text())
    return alone, shared | {f"exam-{case['name']}": partial(exam, case) for case in cases}


def attempt(folder, name, check):
    try:
        return check(folder / name)
    except subprocess.TimeoutExpired:
        return {"passed": False, "failure": "out of time"}
    except Exception:
        return {"passed": False, "failure": traceback.format_exc()}


def main(folder, wanted):
    folder.mkdir(parents=True, exist_ok=True)
    for name, command in MACHINE.items() if not wanted else ():
        logged(folder / name, *command)
    figures = {}
    for group, at_once in zip(checks(), (1, AT_ONCE), strict=True):
        names = [name for name in group if name.startswith(tuple(wanted) or "")]
        with ThreadPoolExecutor(at_once) as pool:
            results = pool.map(partial(attempt, folder), names, map(group.get, names))
            for name, result in zip(names, results, strict=True):
                figures[name] = result
                (folder / "figures.json").write_text(json.dumps(figures, indent=1))
                print(name, "passed" if result["passed"] else f"FAILED {result}", flush=True)
    return bool(figures) and all(one["passed"] for one in figures.values())


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) < 2 else not main(Path(sys.argv[1]), sys.argv[2:]))
