"""The longest search beside a large heap, a job of 1,024 ranks, and traces of very many sites."""

import sys

from harness import CPU, PROGRAMS, WHYOOM, call, run
from trace_file import FACTS_DEFLATE, chunk, deflate, section, varint

from bench import FOLDER, cost, row

HEAP = f"""
import gc, resource, sys, time, torch, whyoom
from whyoom._record.probe import Probe
gc.disable()
index = [{{"box": [number]}} for number in range(int(sys.argv[1]) // 2)]
class Batch: pass
model, pauses, search = torch.nn.Linear(256, 256), [], Probe.__call__
def timed(*arguments):
    start = time.perf_counter()
    search(*arguments)
    pauses.append(time.perf_counter() - start)
Probe.__call__, before = timed, resource.getrusage(0).ru_maxrss
with whyoom.record("{FOLDER}/heap.whyoom"):
    for step in range(40):
        batch = Batch()
        batch.me, batch.x = batch, torch.ones(512, 256)
        model(batch.x).sum().backward()
        if step % 10 == 9:
            start = time.perf_counter(); gc.collect(); collection = time.perf_counter() - start
print(max(pauses[:-1]), collection, (resource.getrusage(0).ru_maxrss - before) / 1000)
"""
SITES = """
import sys, torch, whyoom
kept, weight = [], torch.ones(4, requires_grad=True)
body = "    kept.append(torch.empty(5))\\n    torch.empty(3)\\n" * 500
with whyoom.record(sys.argv[2]):
    for part in range(int(sys.argv[1]) // 1000):
        exec(compile(f"def f():\\n{body}f()", f"part{part}.py", "exec"))
        (weight * 2).sum().backward()
"""
RANKS = 1024
MEMBERSHIP = 13


def job():
    """One run of resnet18, with each rank's number appended."""
    trace = run(PROGRAMS / "models.py", "resnet18", 32, trace=FOLDER / "rank.whyoom", cuda={}).trace
    paths = [FOLDER / f"job.rank{rank}.whyoom" for rank in range(RANKS)]
    for rank, path in enumerate(paths):
        fact = varint(MEMBERSHIP) + b"\0" + varint(rank) + b"\1" + varint(RANKS) + b"\0\0"
        path.write_bytes(trace.read_bytes() + chunk(FACTS_DEFLATE, deflate(section(fact))))
    return paths


def report_and_share(name, *paths):
    report = cost(*WHYOOM, "report", *paths, rounds=1)
    share = cost(*WHYOOM, "share", *paths, "-o", FOLDER / "post.md", rounds=1)
    row(name, report.seconds, report.megabytes, share.seconds, share.megabytes)


def main():
    row("objects", "longest search, s", "gc.collect(), s", "more MB, with 5 of tensors")
    for objects in (5_000_000, 20_000_000):
        row(objects, *map(float, call(sys.executable, "-c", HEAP, objects, env=CPU).stdout.split()))
    row("input", "report, s", "MB", "share, s", "MB")
    report_and_share(f"{RANKS} ranks", *job())
    for sites in (84_000, 337_000):
        call(sys.executable, "-c", SITES, sites, FOLDER / "sites.whyoom", env=CPU)
        report_and_share(f"{sites} sites", FOLDER / "sites.whyoom")
