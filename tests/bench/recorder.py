"""Time over a bare run: the median, least and greatest ratio of interleaved rounds."""

from statistics import median

from harness import run

from bench import FOLDER, HERE, row

ROUNDS = 9
WORKLOADS = [
    ("tiny", 12_000, {}, ["bare", "whyoom", "history"]),
    # The profiler keeps everything in memory, so it gets a shorter run.
    ("tiny", 1500, {}, ["profiler"]),
    ("resnet18", 30, None, ["bare", "whyoom", "profiler"]),
]


def main():
    row("workload", "observer", "wall", "least", "greatest", "CPU")
    for name, steps, cuda, observers in WORKLOADS:
        ratios = {observer: [] for observer in observers}
        for _ in range(ROUNDS):
            base, *others = (
                run(HERE / "workloads.py", name, steps, observer, FOLDER, cuda=cuda).printed()
                for observer in ["bare", *observers]
            )
            for observer, (wall, cpu) in zip(observers, others, strict=True):
                ratios[observer].append((wall / base[0], cpu / base[1]))
        for observer, pairs in ratios.items():
            walls, cpus = zip(*pairs, strict=True)
            row(name, observer, median(walls), min(walls), max(walls), median(cpus))
