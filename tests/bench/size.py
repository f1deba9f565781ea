"""Bytes per event, beside the same run's snapshot under xz."""

import lzma

from harness import ask, run

from bench import FOLDER, HERE, row


def main():
    row("workload", "events", "whyoom", "snapshot under xz")
    for name, steps in [("resnet18", 2000), ("transformer", 2000)]:
        run(HERE / "workloads.py", name, steps, "both", FOLDER, cuda={})
        trace, snapshot = FOLDER / f"{name}.whyoom", FOLDER / f"{name}.pickle"
        events = ask("report", trace)["events"]
        packed = len(lzma.compress(snapshot.read_bytes()))
        row(name, events, trace.stat().st_size / events, packed / ask("report", snapshot)["events"])
