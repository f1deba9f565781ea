"""A rehearsal's time and host memory, beside the same program on the CPU."""

import sys

from harness import WHYOOM

from bench import FOLDER, HERE, cost, row


def main():
    rehearse = *WHYOOM, "rehearse", "--gpu", "T4", "--steps", "all", "-o", FOLDER / "few.whyoom"
    row("run", "seconds", "MB")
    for name, command in [("rehearsed", rehearse), ("on the CPU", [sys.executable])]:
        spent = cost(*command, HERE / "few_steps.py", "resnet50", "--batch-size", 32, rounds=1)
        row(name, spent.seconds, spent.megabytes)
