"""An update of a followed trace, beside reading it afresh: in the model, the terminal and the page."""

import fcntl
import re
import subprocess
import time
from statistics import median

import browsers
import trace_file
from harness import TESTS, WHYOOM, call
from jobs import started
from terminal import Terminal

from bench import FOLDER, long_run, row

UPDATES = 7
SPAN_TAGS = (2, 3)
BYTES_PER_UPDATE = 1200
"""The model's updates have about as many bytes as the recorder writes at a time."""


def in_the_model(trace):
    """The median of the new events and of the seconds, and the seconds to read it afresh."""
    follow = TESTS.parent / "target/release/examples/follow"
    *lines, last = call(follow, trace, BYTES_PER_UPDATE, UPDATES, check=True).stdout.splitlines()
    is_same, afresh = last.split()
    assert is_same == "true"
    events, _, seconds = zip(*(map(float, line.split()) for line in lines[1:]), strict=True)
    return int(median(events)), median(seconds), float(afresh)


def until_shown(trace, shown):
    """Writes a trace again, its last chunks one by one. `shown(file)` gives a function that reads the
    screen. Returns the median and the longest wait for that to change."""
    pieces = [trace_file.HEADER]
    for tag, payload in trace_file.chunks(trace.read_bytes()):
        pieces[-1] += trace_file.chunk(tag, payload)
        pieces += [b""] * (tag in SPAN_TAGS)
    growing, waits = FOLDER / "growing.whyoom", []
    growing.write_bytes(b"".join(pieces[: -UPDATES - 1]))
    with growing.open("ab", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # As the recorder does.
        for read in shown(growing):
            while not read():
                time.sleep(0.1)
            for piece in pieces[-UPDATES - 1 : -1]:
                time.sleep(1.1)
                before, began = read(), time.perf_counter()
                file.write(piece)
                while read() in (before, None):
                    time.sleep(0.005)
                waits.append(time.perf_counter() - began)
    return median(waits), max(waits)


def on_the_terminal(trace):
    terminal = Terminal(120, 40)
    with terminal.watching(trace):
        yield lambda: (found := re.search(r"running, ([\d,]+) steps", terminal.text())) and found[1]


def on_the_page(trace):
    command = *WHYOOM, "view", "--follow", trace
    with (
        started(*command, env={"DISPLAY": "", "BROWSER": ""}) as server,
        browsers.chromium() as browser,
    ):
        page = browser.new_page()
        page.goto(re.search(r"http://\S+/", server.stderr.readline())[0])
        yield lambda: page.evaluate("document.getElementById('timeline')?.dataset.drawn")


def main():
    subprocess.run(["cargo", "build", "--quiet", "--release", "--example", "follow"], check=True)
    row(
        "million events",
        "new events",
        "update, s",
        "afresh, s",
        "terminal, s",
        "longest",
        "page, s",
        "longest",
    )
    for millions in (1, 100):
        trace = long_run(millions)
        row(
            millions,
            *in_the_model(trace),
            *until_shown(trace, on_the_terminal),
            *until_shown(trace, on_the_page),
        )
