"""`whyoom.now()` and its report beside a million objects, and a full garbage collection there."""

import sys

from harness import CPU, call

from bench import FOLDER, row

PROGRAM = f"""
import gc, timeit, torch, whyoom
class Row:
    def __init__(self): self.values = [1]
rows, table = [[Row() for _ in range(500)] for _ in range(1000)], torch.ones(1 << 22)
print(timeit.timeit(lambda: whyoom.now("{FOLDER}/now.whyoom").text(), number=1), timeit.timeit(gc.collect, number=1))
"""


def main():
    row("now, s", "gc.collect(), s")
    for _ in range(3):
        row(*map(float, call(sys.executable, "-c", PROGRAM, env=CPU).stdout.split()))
