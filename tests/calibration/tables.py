"""What `gpu_errors.py` prints. An error is the virtual figure minus the real one."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from harness import MIB

CLOSE_SHARE, CLOSE_BYTES = 0.05, MIB
"""A size is close within either. The share is what a rehearsal's range allows for its peak."""
WORST_LISTED = 5


@dataclass
class Size:
    """One figure of one call, on both GPUs."""

    row: dict
    what: str
    real: int
    virtual: int

    @property
    def error(self):
        return self.virtual - self.real

    @property
    def is_close(self):
        return abs(self.error) <= max(CLOSE_SHARE * self.real, CLOSE_BYTES)


def mib(size, sign=""):
    return f"{size / MIB:{sign},.1f}"


def table(heading, rows, left=(0,)):
    """Lines of columns. Those in `left` are text, and the others numbers."""
    cells = [[str(cell) for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        aligned = (
            cell.ljust(widths[at]) if at in left else cell.rjust(widths[at])
            for at, cell in enumerate(row)
        )
        yield "  " + "  ".join(aligned).rstrip()
    yield ""


def title(text):
    yield from (text, "-" * len(text))


def introduction(results, twin, local_torch):
    machine = results["machine"]
    yield (
        f"Measured on {machine['gpu']} ({mib(machine['capacity'])} MiB) with torch "
        f"{machine['torch']}, in {results['seconds']} s."
    )
    yield f"Compared with a virtual {twin.card['name']} of that size, with torch {local_torch}."
    yield "Sizes are in MiB. An error is the virtual figure minus the real one."
    if machine["is_virtual"]:
        yield 'The archive was made on a virtual GPU, so its "real" figures are not real.'
    if twin.card["model"] != machine["gpu"]:
        yield "The table of GPUs lacks this card, so the twin is only the most similar one."
    if local_torch != machine["torch"]:
        yield "The versions of torch differ, so some errors may be differences between them."
    yield ""


def sizes(real, virtual):
    """Each call's workspace, and what it keeps if it keeps anything on either GPU."""
    for name, ours in virtual["calls"].items():
        if theirs := real["calls"].get(name):
            yield Size(real, f"{name}, workspace", theirs["workspace"], ours["workspace"])
            if theirs["kept"] or ours["kept"]:
                yield Size(real, f"{name}, kept", theirs["kept"], ours["kept"])


def describe(row):
    """Such as `input [8, 64], dtype float16, transposed`."""
    return ", ".join(
        name if value is True else f"{name} {value}"
        for name, value in row["arguments"].items()
        if value
    )


def family(name, pairs):
    """`pairs` has each case's real row and its virtual one."""
    yield from title(name)
    found = [size for pair in pairs for size in sizes(*pair)]
    groups = defaultdict(list)
    for size in found:
        groups[size.row["group"]].append(size)
    if found:
        heading = "Group", "Sizes", "Close", "Real sum", "Virtual sum", "Most under", "Most over"
        rows = [_totals(group, groups[group]) for group in sorted(groups)]
        yield from table(heading, [*rows, _totals("All", found)])
    far = sorted((size for size in found if not size.is_close), key=lambda it: -abs(it.error))
    if far:
        rows = [
            (mib(it.error, "+"), mib(it.real), mib(it.virtual), it.what, describe(it.row))
            for it in far[:WORST_LISTED]
        ]
        yield from table(("Error", "Real", "Virtual", "Of", "Worst cases"), rows, left=(3, 4))
    yield from _unmeasured(pairs)


def _totals(group, found):
    errors = [0, *(size.error for size in found)]
    return (
        group,
        len(found),
        sum(size.is_close for size in found),
        mib(sum(size.real for size in found)),
        mib(sum(size.virtual for size in found)),
        mib(min(errors), "+"),
        mib(max(errors), "+"),
    )


def _unmeasured(pairs):
    """The cases that either GPU did not finish, and those where the real one was short of room."""
    endings = defaultdict(list)
    for real, virtual in pairs:
        outcomes = real["outcome"], virtual["outcome"]
        if outcomes != ("measured", "measured"):
            failed = virtual if real["outcome"] == "measured" else real
            endings[outcomes].append(f"{describe(real)}. {failed['detail'][:80]}")
        elif any(call["refused"] for call in real["calls"].values()):
            endings["refused a workspace", "measured"].append(describe(real))
    if endings:
        rows = [(len(cases), *outcomes, cases[0]) for outcomes, cases in endings.items()]
        yield from table(("Cases", "Real", "Virtual", "The first"), rows, left=(1, 2, 3))


def context(pairs, held_by_others):
    yield from title("Memory outside PyTorch, after each library's first call")
    rows, before = [], 0
    for real, virtual in pairs:
        problems = "; ".join(
            f"{gpu}: {row['outcome']}"
            for gpu, row in (("real", real), ("virtual", virtual))
            if row["outcome"] != "measured"
        )
        if real["outside"] is None or virtual["outside"] is None:
            rows.append((real["group"], "", "", "", "", problems))
            before = 0  # A new process takes the next call, with a new context.
            continue
        theirs, ours = real["outside"] - (held_by_others or 0), virtual["outside"]
        figures = mib(theirs), mib(theirs - before, "+"), mib(ours), mib(ours - theirs, "+")
        rows.append((real["group"], *figures, problems))
        before = theirs
    yield from table(("After", "Real", "Added", "Virtual", "Error", ""), rows, left=(0, 5))
    if held_by_others is None:
        yield "  nvidia-smi did not say what other processes held, so the real figures include it."
    else:
        yield f"  The real figures leave out {mib(held_by_others)} MiB that other processes held."
    yield ""


def models(peaks):
    """`peaks` has each model's real peak, and its rehearsal's peak or the reason that it has none."""
    yield from title("Peaks of whole models, rehearsed again")
    rows = [
        (name, mib(real), mib(virtual), f"{virtual / real - 1:+.1%}", "")
        if isinstance(virtual, int)
        else (name, mib(real), "", "", virtual)
        for name, (real, virtual) in peaks.items()
    ]
    yield from table(("Model", "Real", "Virtual", "Error", ""), rows, left=(0, 4))


def tally(results):
    counts = Counter(result["outcome"] for result in results.values())
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())


def checks(results):
    yield from title(f"Checks on that machine: {tally(results)}")
    rows = [(name, result["outcome"], result["note"]) for name, result in results.items()]
    yield from table(("Check", "Outcome", ""), rows, left=(0, 1, 2))
