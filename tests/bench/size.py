"""Bytes per event, beside the same run's snapshot under xz."""

import lzma
import sys

import virtual_gpu
from harness import ask, call

from bench import FOLDER, HERE, row


def main():
    row("workload", "events", "whyoom", "snapshot under xz")
    for name, steps in [("resnet18", 1000), ("resnet18", 10_000), ("transformer", 2000)]:
        command = [sys.executable, HERE / "workloads.py", name, "both", FOLDER, steps, 1]
        call(*command, input="\n", env=virtual_gpu.environment(), check=True, timeout=None)
        trace, snapshot = FOLDER / f"{name}.whyoom", FOLDER / f"{name}.pickle"
        events = ask("report", trace)["events"]
        packed = len(lzma.compress(snapshot.read_bytes()))
        row(name, events, trace.stat().st_size / events, packed / ask("report", snapshot)["events"])
