"""Runs whyoom and real PyTorch programs. The GPU check uses it too, so it needs no pytest."""

import atexit
import contextlib
import functools
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import virtual_gpu

TESTS = Path(__file__).resolve().parent
PROGRAMS = TESTS / "programs"
WHYOOM = [sys.executable, "-m", "whyoom"]
CPU = {"CUDA_VISIBLE_DEVICES": "", "LD_PRELOAD": ""}
PORTABLE = {"WHYOOM_FALLBACK": "operators"}
ONLY_OPERATORS = sys.platform == "darwin" or PORTABLE.items() <= os.environ.items()
IS_WINDOWS = sys.platform == "win32"
MIB = 1 << 20
LONGEST_RUN = 1800
"""Seconds after which a program is given up. The benchmarks and qemu run the longest ones."""


def call(*command, env=None, **options):
    options = {"capture_output": True, "text": True, "timeout": LONGEST_RUN} | options
    if options["text"]:
        options |= {"encoding": "utf-8"}
    return subprocess.run([str(word) for word in command], env=os.environ | (env or {}), **options)


def whyoom(*arguments, status=0, **options):
    done = call(*WHYOOM, *arguments, **options)
    assert done.returncode == status, done.stderr
    return done


def rehearse(trace, *words, gpu="H100", env=None, **options):
    variables = CPU | {"USE_HUB_KERNELS": "0"} | (env or {})
    return whyoom("rehearse", "--gpu", gpu, "-o", trace, *words, env=variables, **options)


def printed(done):
    """The last line of a program's output, which is JSON."""
    return json.loads(done.stdout.splitlines()[-1])


def unwrapped(text):
    return " ".join(text.split())


def ask(*arguments, **options):
    return json.loads(whyoom(*arguments, "--format", "json", **options).stdout)


def device(report, name):
    return next(one for one in report["devices"] if one["name"] == name)


def problems(report):
    return [finding for finding in report["findings"] if finding["severity"] == "problem"]


def marked_lines(script, marker="cause"):
    """The lines of a script that end in a comment with this word."""
    lines = Path(script).read_text("utf-8").splitlines()
    return {number for number, line in enumerate(lines, 1) if line.endswith(f"# {marker}")}


@dataclass
class Run:
    trace: Path | None
    error: str | None
    """The name of the exception that ended it."""
    output: str

    def printed(self):
        return json.loads(self.output.splitlines()[-1])

    def report(self, *options):
        return ask("report", self.trace, *options)


@functools.cache
def _zygote(is_virtual, allocator):
    variables = os.environ | (virtual_gpu.environment() if is_virtual else CPU)
    variables |= {"PYTORCH_CUDA_ALLOC_CONF": allocator} if allocator else {}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, TESTS / "zygote.py"]
    process = subprocess.Popen(command, env=variables, start_new_session=True, **pipes)
    atexit.register(_kill, process)
    return process


def _kill(zygote):
    """Also ends the script that it may be running."""
    if zygote.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(zygote.pid, signal.SIGKILL)
        zygote.wait()


def _run_in(zygote, request):
    """Returns the script's wait status."""
    try:
        print(json.dumps(request), file=zygote.stdin, flush=True)
        if not select.select([zygote.stdout], [], [], LONGEST_RUN)[0]:
            raise TimeoutError(f"{request['argv']} is still running after {LONGEST_RUN} s")
        return int(zygote.stdout.readline())
    except BaseException:
        # As after pytest's timeout. A later test must not get this script's answer for its own.
        _kill(zygote)
        _zygote.cache_clear()
        raise


def run(
    script, *arguments, trace=None, cuda=None, allocator="", errors=("OutOfMemoryError",), env=None
):
    """Runs a script, recording to `trace` if there is one, in a fork of a process that has
    imported torch already. `cuda` holds the virtual GPU's settings, and None means the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        output.touch()
        request = {
            "argv": [str(word) for word in (script, *arguments)],
            "trace": trace and str(trace),
            "output": str(output),
            "env": ({} if cuda is None else virtual_gpu.environment(**cuda)) | (env or {}),
        }
        if IS_WINDOWS:
            alone = sys.executable, TESTS / "zygote.py", json.dumps(request)
            status = call(*alone, timeout=LONGEST_RUN).returncode
        else:
            status = _run_in(_zygote(cuda is not None, allocator), request)
        text, _, error = output.read_text("utf-8", "replace").partition("\0")
    if ONLY_OPERATORS or env == PORTABLE:
        text = re.sub(r"whyoom: \w+ memory is seen only in operators' results.*\n", "", text)
    assert status == 0 and "whyoom:" not in text, text
    assert error in ("", *errors), text
    return Run(trace, error or None, text)
