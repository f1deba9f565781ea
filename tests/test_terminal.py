"""What the commands print, beyond the verdict."""

import contextlib
import os
import pty
import subprocess

from harness import WHYOOM, run, whyoom


def test_a_long_trace_shows_progress_on_a_terminal_alone(write, trace):
    run(write("for _ in range(5_000_100): torch.empty(1)"), trace=trace)
    screen, terminal = pty.openpty()
    options = {"stdout": subprocess.DEVNULL, "env": os.environ | {"TERM": "xterm"}}
    shown = b""
    with subprocess.Popen([*WHYOOM, "report", trace], stderr=terminal, **options):
        os.close(terminal)
        with contextlib.suppress(OSError):  # Linux's way to say that the other end has closed.
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert b"Reading" in shown and b"%" in shown
    assert whyoom("report", trace).stderr == ""
