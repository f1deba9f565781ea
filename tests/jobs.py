"""Processes that go on while a test looks at them."""

import contextlib
import os
import subprocess
import sys
import time
import urllib.request

import virtual_gpu
from harness import PROGRAMS, WHYOOM

PATIENCE = 120
"""Seconds after which something that a test waits for counts as never coming."""


@contextlib.contextmanager
def started(*command, env=None, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | {"text": True}
    command, env = [str(word) for word in command], os.environ | (env or {})
    with subprocess.Popen(command, env=env, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def on_virtual_gpu(script, *launcher, mb=1024, env=None):
    """`launcher` is what comes between `whyoom` and the script. With none, it is not recorded."""
    command = [*WHYOOM, *launcher] if launcher else [sys.executable]
    return started(*command, PROGRAMS / script, env=virtual_gpu.environment(mb=mb) | (env or {}))


def train(job, steps):
    """For `leaking.py`."""
    print(steps, file=job.stdin, flush=True)
    assert job.stdout.readline(), job.stderr.read()


def get(address):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as answer:
        return answer.read()


def read_until(stream, text):
    """All up to the first line that has the text."""
    lines = []
    while text not in (line := stream.readline()):
        assert line, "".join(lines)
        lines.append(line)
    return "".join([*lines, line])


def wait_until(is_so, describe=str):
    deadline = time.monotonic() + PATIENCE
    while not is_so():
        assert time.monotonic() < deadline, describe()
        time.sleep(0.05)
