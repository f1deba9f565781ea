"""Rehearsals of large models, each beside the release 82aa1f7."""

import shutil
import subprocess
import sys
import sysconfig

from harness import MIB, TESTS, ask, device

from bench import FOLDER, HERE, cost, row

RELEASE = "82aa1f7"
MOST_SECONDS = 240
TIMED_OUT = 124
WORK = [
    ("generate", 100),
    ("generate", 1100),
    ("generate_offloaded", 100),
    ("sft", 2048),
    ("grpo", 512),
    ("sdxl", 50),
    ("sdxl_offloaded", 50),
]


def released_python():
    """A Python that has the release's whyoom, and this one's other packages."""
    source, environment = FOLDER / f"{RELEASE}-source", FOLDER / RELEASE
    python = environment / "bin/python"
    if not (environment / "bin/whyoom").exists():
        shutil.rmtree(source, ignore_errors=True)
        for command in [
            ["git", "clone", "--quiet", "--no-checkout", TESTS.parent, source],
            ["git", "-C", source, "checkout", "--quiet", RELEASE],
            [sys.executable, "-m", "venv", environment],
            [python, "-m", "pip", "install", "--quiet", "--no-deps", source],
        ]:
            subprocess.run(command, check=True)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "others.pth").write_text(sysconfig.get_path("purelib"))
    return python


def rehearsed(python, *program):
    """The seconds, the host's megabytes and the GPU's peak."""
    trace = FOLDER / "large.whyoom"
    command = python, "-m", "whyoom", "rehearse", "--gpu", "A100-40GB", "-o", trace, python
    spent = cost("timeout", MOST_SECONDS, *command, *program, rounds=1, statuses=(0, TIMED_OUT))
    if spent.seconds >= MOST_SECONDS:
        return f"over {MOST_SECONDS}", spent.megabytes, ""
    peak = device(ask("report", trace), "cuda:0")["peak_allocated"]
    return spent.seconds, spent.megabytes, peak // MIB


def main():
    program = HERE / "large_models.py", FOLDER / "checkpoints"
    shutil.rmtree(program[1], ignore_errors=True)
    subprocess.run([sys.executable, *program, "save"], check=True)
    released = released_python()
    row("work", "number", "seconds", "MB", "peak MiB", f"{RELEASE}: seconds", "MB", "peak MiB")
    for work in WORK:
        now, then = (rehearsed(python, *program, *work) for python in (sys.executable, released))
        row(*work, *now, *then)
