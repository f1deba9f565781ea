"""Errors of each remedy and each pair of them, against runs of the changed program."""

from harness import ask
from projections import COMBINED, LANGUAGE, changes, true_peak

from bench import FOLDER, row

# A program, and changes that are measured only alone.
ALONE = [
    ([LANGUAGE, model, *base.split()], flags)
    for model in ("llama", "gpt_neox", "opt")
    for base, flags in {
        "": ["--optimizer adafactor", "--gpus 8 --zero 2", "--gpus 8 --zero 1"],
        "--weights bf16": ["--lora 16", "--lora 16 --weights nf4"],
        "--infer --weights bf16": ["--weights int8", "--weights nf4", "--seq-len 4096"],
    }.items()
]


def measure(program, all_changes):
    """By change: the error, and whether the truth is in the range."""
    trace, found = FOLDER / "remedies.whyoom", {}
    true_peak(program, trace=trace)
    for change in all_changes:
        real, answer = true_peak(program, change), ask("whatif", trace, *change.split())
        low, high = answer["peak_allocated_range"]
        found[change] = answer["peak_allocated"] / real - 1, low <= real <= high
    return found


def main():
    row("program", "changes", "in the range", "within 5%", "worst")
    for name, (program, _) in COMBINED.items():
        found = measure(program, changes(name))
        worst = max(found, key=lambda change: abs(found[change][0]))
        near = sum(abs(error) <= 0.05 for error, _ in found.values())
        inside = sum(holds for _, holds in found.values())
        row(name, len(found), inside, near, f"{found[worst][0]:+.1%}, {worst}")
    row("program", "change", "error")
    for program, flags in ALONE:
        for change, (error, holds) in measure(program, flags).items():
            row(" ".join(program[1:]), change, f"{error:+.1%}{'' if holds else ', outside'}")
