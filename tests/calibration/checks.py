"""The checks. Each takes a `Job`, and returns a `Result`."""

import json
import os
import re
import sys
from collections import Counter
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import harness
import virtual_gpu
from gpu_cases import CASES, PROGRAM, ends_exact, kinds
from harness import MIB, TESTS, WHYOOM, ask, device

from calibration.runner import PROGRAMS, Runner, default_environment
from calibration.sweep import sweep
from calibration.twin import Twin, plain_environment

EXACTNESS = {
    "default": ([], {}),
    "expandable": (["empty_cache"], {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
    "empty_cache": (["empty_cache"], {}),
    "oom": (["oom"], {}),
}
MODELS = {
    "unet3d": ("models.py unet3d", 8),
    "cnn-autocast": ("levers.py cnn --mixed-precision --batch-size", 16),
    "transformer-autocast": (
        "levers.py transformer --mixed-precision --fused-attention --batch-size",
        64,
    ),
    "cnn-bfloat16": ("levers.py cnn --weights bf16 --batch-size", 16),
    "gpt": ("models.py gpt", 32),
    "wgan_gp": ("models.py wgan_gp", 512),
}
"""A command that lacks only its batch size, and a batch size that fits a card of 8 GB."""
REMEDIED = {"checkpoint": "gpt", "save-on-host": "unet3d"}
"""For each remedy, one of the models."""
EQUALITY_NEEDS = {
    "weights": [],
    "activations": [],
    "pieces": [],
    "libraries": ["transformers", "accelerate", "peft", "diffusers", "lightning"],
}
"""The modules of `equality`, each with the libraries that it imports."""
PROJECTION_FACTOR = 8
"""A projection starts from a batch that is this many times smaller."""
EXAM_NEEDS_VALUES = {"console_rerun_traceback"}
"""These branch on what a tensor holds, and outside a rehearsal the virtual GPU's hold nothing."""
QUESTION_SECONDS = 15
"""For a question about a trace. The deadline does not cut one short, so this must be small."""


@dataclass
class Result:
    outcome: str
    """One of: passed, failed, skipped, out of time."""
    note: str
    figures: dict = field(default_factory=dict)


def judged(is_right, note, **figures):
    return Result("passed" if is_right else "failed", note, figures)


@dataclass
class Job:
    """What one check has to work with."""

    runner: Runner
    machine: dict
    folder: Path
    limit: float
    """The seconds that each of its programs may take."""

    def run(self, *command, env=None):
        return self.runner.run(command, self.folder / "output.log", self.limit, env)

    def record(self, *program, name="trace", env=None, options=()):
        """Records a program. Returns its report, and the last line that it printed."""
        trace = self.folder / f"{name}.whyoom"
        command = "run", "-o", trace, *options, PROGRAMS / "in_turn.py", *program
        ended = self.run(*WHYOOM, *command, env=env)
        report = self.ask("report", name=name)
        trace.with_suffix(".report.json").write_text(json.dumps(report))
        return report, ended.stdout.strip().rpartition("\n")[2]

    def ask(self, command, *options, name="trace"):
        return ask(command, self.folder / f"{name}.whyoom", *options, timeout=QUESTION_SECONDS)


def doctor(job):
    """The recorder's native hooks work with this torch."""
    said = job.run(*WHYOOM, "doctor").stdout
    lines = [line for line in said.splitlines() if line.startswith(("Recorder", "Sandbox"))]
    return judged("self-test passed" in said, "; ".join(re.sub("  +", ": ", it) for it in lines))


def measurements(cases, job):
    """A case may run out of memory or be unsupported. None may crash, and some must be measured."""
    rows = sweep(cases, job.runner, job.folder, job.limit, default_environment())
    counts = Counter(row["outcome"] for row in rows)
    note = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    if counts["not run"] and not counts["crashed"]:
        return Result("out of time", note, {"rows": rows})
    return judged(counts["measured"] and not counts["crashed"], note, rows=rows)


def exactness(name, job):
    """The report's totals are torch's own counters."""
    arguments, settings = EXACTNESS[name]
    program = harness.PROGRAMS / "cuda_workload.py", *arguments
    report, printed = job.record(*program, env=default_environment() | settings)
    theirs, gpu = json.loads(printed), device(report, "cuda:0")
    ours = {key: gpu[key] for key in theirs}
    wrong = [f"{key} is {ours[key]}, not {theirs[key]}" for key in ours if ours[key] != theirs[key]]
    return judged(not wrong, "; ".join(wrong), torch=theirs, whyoom=ours)


def behaviour(name, job):
    """A real GPU does what the virtual one imitates, and the report reads it rightly."""
    case = CASES[name]
    if not job.machine["is_virtual"]:
        return _judge_behaviour(case.is_right, job.record(PROGRAM, name, *case.on_gpu))
    # Processes do not share a virtual GPU, so a neighbour, for one, has to be a setting.
    env = plain_environment() | virtual_gpu.environment(**case.settings)
    result = _judge_behaviour(case.is_right, job.record(PROGRAM, name, env=env))
    result.note += "; imitated by settings" if case.settings else ""
    return result


def compiled(mode, job):
    """The totals are exact under `torch.compile`."""
    if job.machine["is_virtual"]:
        return Result("skipped", "Triton's kernels need a real GPU")
    return _judge_behaviour(ends_exact, job.record(PROGRAM, "compiled", mode))


def remedies(module, job):
    """Small programs compute the same with run-time remedies as without."""
    if job.machine["is_virtual"]:
        return Result("skipped", "its tensors need values, and so a real GPU")
    if missing := [it for it in EQUALITY_NEEDS[module] if find_spec(it) is None]:
        return Result("skipped", f"needs {', '.join(missing)}")
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    env = default_environment() | {"PYTHONPATH": path}
    ended = job.run(sys.executable, "-m", "equality", module, env=env)
    verdicts = json.loads(ended.stdout.splitlines()[-1])
    wrong = {name: verdict for name, verdict in verdicts.items() if verdict != "right"}
    return judged(not wrong, f"{len(wrong)} of {len(verdicts)} cases differ", wrong=wrong)


def _judge_behaviour(is_right, recorded):
    report, counters = recorded[0], json.loads(recorded[1])
    note = f"{_summary(report)}; refused requests: {counters['num_ooms']}"
    return judged(is_right(report, report["devices"][0], counters), note, torch=counters)


def _summary(report):
    found = ", ".join(f"{one['kind']} ({one['severity']})" for one in report["findings"])
    return f"{report['ending']}; {found or 'no findings'}"


def model_program(model, smaller_by=1):
    command, batch = MODELS[model]
    script, *arguments = command.split()
    return [harness.PROGRAMS / script, *arguments, batch // smaller_by]


def _train(job, program, name, options=()):
    report, _ = job.record(*program, name=name, options=options)
    if report["ending"] != "finished":
        raise RuntimeError(f"the {name} run did not finish: {_summary(report)}")
    return device(report, "cuda:0")


def _judge_estimate(real, estimate, expected_range, **figures):
    low, high = expected_range
    note = f"{estimate / real - 1:+.1%} of a real peak of {real / MIB:,.0f} MiB"
    return judged(low <= real <= high, note, real=real, estimate=estimate, **figures)


def projection(model, job):
    """A real run's peak lies in the range that was projected from a smaller batch."""
    _train(job, model_program(model, PROJECTION_FACTOR), "smaller")
    projected = job.ask("whatif", "--batch-size", MODELS[model][1], name="smaller")
    real = _train(job, model_program(model), "larger")["peak_allocated"]
    return _judge_estimate(real, projected["peak_allocated"], projected["peak_allocated_range"])


def rehearsal(model, job, options=()):
    """A real run's peak lies in the range that a rehearsal on the card's twin gives."""
    program = model_program(model)
    real = _train(job, program, "real", options)["peak_allocated"]
    virtual = Twin.of(job.machine).rehearse([*options, *program], job.runner, job.folder, job.limit)
    estimate, expected_range = virtual["peak_allocated"], virtual["real_peak_range"]
    return _judge_estimate(real, estimate, expected_range, program=MODELS[model])


def exam(case, job):
    """The script's known cause is found. The scripts are tiny, and their capacities were chosen for
    the CPU. So cuBLAS is given its smallest workspace, and a capacity grows by what the CPU lacks."""
    script = TESTS / "exam/scripts" / f"{case['name']}.py"
    for library in re.findall(r"^(?:from|import) (\w+)", script.read_text(), re.MULTILINE):
        if find_spec(library) is None:
            return Result("skipped", f"needs {library}")
    if job.machine["is_virtual"] and case["name"] in EXAM_NEEDS_VALUES:
        return Result("skipped", "its tensors need values, and so a real GPU")
    report, _ = job.record(script, env=default_environment() | {"CUBLAS_WORKSPACE_CONFIG": ":16:8"})
    if "capacity" in case:
        gpu = device(report, "cuda:0")
        more = (gpu["outside"] or 0) + gpu["peak_breakdown"]["workspaces"]
        report = job.ask("report", "--capacity", case["capacity"] + more)
    found, wanted = {finding["kind"] for finding in report["findings"]}, set(case["kinds"])
    if not wanted:
        is_right = not kinds(report)
    else:
        is_right = wanted <= found if case.get("all") else wanted & found
    return judged(is_right and report["ending"] == "finished", _summary(report))
