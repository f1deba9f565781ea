"""What the commands print, beyond the verdict."""

import contextlib
import os
import pty
import subprocess

from harness import MIB, WHYOOM, ask, run, whyoom


def test_diff_follows_a_line_that_moved_and_one_that_was_edited(write):
    moved = "moved = torch.ones(1 << 18)"
    before = write(f"edited = torch.empty(1 << 20)\n{moved}", "before/train.py")
    after = write(f"edited = torch.empty(1 << 19)\n\n{moved}", "after/train.py")
    traces = [run(one, trace=one.with_suffix(".whyoom")).trace for one in (before, after)]
    assert ask("diff", *traces)["sites"] == [
        {"name": "train.py:2 empty", "before": 4 * MIB, "after": 2 * MIB}
    ]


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
