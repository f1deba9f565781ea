"""Runs the check's programs: before a deadline, and one at a time on the GPU.

Programs that share a GPU see each other as memory outside PyTorch. But most of a short program's
time goes to its imports. So several start at once, and each waits for a line on its standard input
before it touches the GPU. That line gives it its turn, which lasts until it has ended.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

PROGRAMS = Path(__file__).with_name("programs")
POLL_SECONDS = 0.02
DYING_SECONDS = 3
"""How long killed processes may take to go. In a container, nothing may ever reap them."""
MEMORY_SETTINGS = (
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "CUBLAS",
    "CUDNN_CONV_WSCAP_DBG",
    "CUDA_MODULE_LOADING",
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_CUBLAS",
    "TORCH_CUDNN",
)
"""Variables that start so change what torch allocates. The check measures the defaults."""


class OutOfTime(Exception):
    pass


def default_environment():
    """This process's variables, without settings of memory, and with only the first GPU."""
    kept = {
        name: value for name, value in os.environ.items() if not name.startswith(MEMORY_SETTINGS)
    }
    if kept.get("PYTHONPATH"):  # Programs run in other folders.
        paths = kept["PYTHONPATH"].split(os.pathsep)
        kept["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    return kept | {"CUDA_VISIBLE_DEVICES": kept.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


@dataclass
class Ended:
    status: int
    stdout: str
    stderr: str
    seconds: float
    """From the start of its turn."""

    def last_words(self):
        """The signal that killed it, or else the last line of its errors."""
        if self.status < 0:
            return signal.strsignal(-self.status)
        return self.stderr.strip().rpartition("\n")[2] or f"status {self.status}"


class Runner:
    def __init__(self, seconds):
        self._deadline = time.monotonic() + seconds
        self._gpu = threading.Lock()

    def stop(self):
        """Ends the programs that are running, and starts no more."""
        self._deadline = 0

    def has_time(self):
        return time.monotonic() < self._deadline

    def run(self, command, log, limit, env=None, needs_gpu=True):
        """Runs a command in the folder of `log`, and adds its output to that file.

        Raises OutOfTime at the deadline, or once its turn has lasted `limit` seconds.
        """
        if not self.has_time():
            raise OutOfTime
        command = [str(word) for word in command]
        stdout, stderr = log.with_suffix(".stdout"), log.with_suffix(".stderr")
        with stdout.open("w") as out, stderr.open("w") as errors:
            process = subprocess.Popen(
                command,
                cwd=log.parent,
                env=env or default_environment(),
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=errors,
                start_new_session=True,
            )
        with self._gpu if needs_gpu else contextlib.nullcontext():
            began = time.monotonic()
            try:
                has_ended = self._give_turn(process, until=began + limit)
            finally:
                _end_with_its_children(process)
            seconds = time.monotonic() - began
        ended = Ended(process.returncode, _take(stdout), _take(stderr), seconds)
        with log.open("a", encoding="utf-8") as file:
            heading = f"$ {shlex.join(command)}\nstatus {ended.status} after {seconds:.1f} s"
            print(heading, ended.stdout, ended.stderr, sep="\n", file=file)
        if not has_ended:
            raise OutOfTime
        return ended

    def _give_turn(self, process, until):
        """Returns whether the process ended in time."""
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(b"\n")
        while process.poll() is None and self.has_time() and time.monotonic() < until:
            time.sleep(POLL_SECONDS)
        return process.returncode is not None


def _end_with_its_children(process):
    """A child that lived on, such as a neighbour, would hold GPU memory during the next turn."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for _ in range(int(DYING_SECONDS / POLL_SECONDS)):
            os.killpg(process.pid, 0)  # Raises once the last of them has gone.
            time.sleep(POLL_SECONDS)


def _take(file):
    text = file.read_text(encoding="utf-8", errors="replace")
    file.unlink()
    return text
