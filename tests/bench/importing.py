"""Converting a snapshot of a million events, beside only reading it in Python."""

import sys

from harness import WHYOOM

from bench import FOLDER, cost, long_snapshot, row

LOAD = "import os, pickle, sys; kept = pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"


def main():
    snapshot = long_snapshot()
    ours = cost(*WHYOOM, "convert", snapshot, "-o", FOLDER / "converted.whyoom")
    theirs = cost(sys.executable, "-c", LOAD, snapshot)
    row("snapshot, MB", "convert, s", "MB", "pickle.load, s", "MB", "ratio")
    row(
        snapshot.stat().st_size // 10**6,
        ours.seconds,
        ours.megabytes,
        theirs.seconds,
        theirs.megabytes,
        ours.seconds / theirs.seconds,
    )
