"""Writes each fuzz target's first inputs, from small real runs: `python fuzz/seed.py FOLDER`."""

import base64
import gzip
import json
import os
import pickle
import struct
import sys
import tempfile
import zipfile
from pathlib import Path

import trace_file
from harness import PORTABLE, TESTS, WHYOOM, call, rehearse, run, whyoom
from zstandard import ZstdDecompressor

CORPUS = Path(sys.argv[1]).absolute()
PROGRAM = """
import sys, torch
torch.cuda.memory._record_memory_history(stacks="python")
model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.ReLU()).cuda()
optimizer, kept = torch.optim.SGD(model.parameters(), 0.1, 0.9), []
with torch.profiler.profile(profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
    model(torch.randn(4, 300).cuda()).sum().backward()
profiler.export_chrome_trace(sys.argv[1] + "/profile.json")
for step in range(7):
    output = model(torch.randn(4000 if step == 5 else 400, 300, device="cuda"))
    output.sum().backward()
    optimizer.step()
    kept.append(output.exp())
torch.cuda.memory._dump_snapshot(sys.argv[1] + "/snapshot.pickle")
torch.empty(1 << 40, device="cuda")
"""
REHEARSED = """
import torch
model = torch.nn.Conv1d(64, 64, 3).cuda()
rows = [torch.ones(64, 1 << 22 if row == 30 else 9 + row % 3) for row in range(40)]
for batch in torch.utils.data.DataLoader(rows):
    model(batch.cuda()).sum().backward()
    torch.optim.SGD(model.parameters()).step()
"""


def seed(target: str, *inputs: bytes) -> None:
    folder = Path(CORPUS, target)
    folder.mkdir(parents=True, exist_ok=True)
    for index, content in enumerate(inputs):
        (folder / f"seed-{index}").write_bytes(content)


def sections(file: bytes) -> bytes:
    """The `trace` target's own form of a recording that has one span."""
    events, facts, span = 0, b"", b""
    for tag, payload in trace_file.chunks(file):
        if tag == trace_file.FACTS_ZSTD:
            facts += payload
        else:
            count, start = trace_file.read_varint(payload, trace_file.read_varint(payload, 0)[1])
            events, span = events + count, span + payload[start:]
    facts, span = (ZstdDecompressor().decompressobj().decompress(one) for one in (facts, span))
    return struct.pack("<BHH", file[8], events, len(facts)) + facts + span


with tempfile.TemporaryDirectory() as name:
    os.chdir(name)
    Path("train.py").write_text(PROGRAM)
    done = run(Path(name, "train.py"), name, trace=Path(name, "run.whyoom"), cuda={})
    whyoom("share", done.trace, "-o", "post.md")
    recorded, post = done.trace.read_bytes(), Path("post.md").read_bytes()
    released_thinned = (TESTS / "fixtures/v1/thinned.whyoom").read_bytes()
    thinned = trace_file.facts((TESTS / "fixtures/v2/thinned.whyoom").read_bytes())
    snapshot = pickle.loads(Path("snapshot.pickle").read_bytes())
    profile = json.loads(Path("profile.json").read_text())
    with zipfile.ZipFile("post.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("post.md")
    page = b'<script type="application/x-whyoom">%s</script>' % base64.b64encode(recorded)

    Path("rehearsed.py").write_text(REHEARSED)
    rehearse(Path("rehearsed.whyoom"), "--capacity", "2GiB", "rehearsed.py", status=1)
    rehearsed = Path("rehearsed.whyoom").read_bytes()
    call(*WHYOOM, "solve", "--capacity", "2GiB", "--with", "checkpoint", "rehearsed.py")
    solved = Path("rehearsed.solved.whyoom").read_bytes()

    script, pool = Path(name, "rehearsed.py"), "backend:cudaMallocAsync"
    run(script, trace=Path(name, "pool.whyoom"), cuda={"mb": 2048}, allocator=pool)
    run(script, trace=Path(name, "operators.whyoom"), cuda={"mb": 2048}, env=PORTABLE)
    other_routes = [sections(Path(f"{it}.whyoom").read_bytes()) for it in ("pool", "operators")]

    released = (TESTS / "fixtures/v1/recorded.whyoom").read_bytes()
    own = recorded, sections(recorded), rehearsed, solved, *other_routes
    seed("trace", *own, released, released_thinned)
    seed("digest", thinned[thinned.index(b'{"') : thinned.rindex(b"}") + 1])
    seed("projection", b"\0\x07\x01")
    seed("capsule", post, page, gzip.compress(recorded), Path("post.zip").read_bytes())
    seed("pickle", *(pickle.dumps(snapshot, protocol)[2:] for protocol in (2, 5)))
    seed("profiler", json.dumps(profile, separators=(",", ":"))[1:].encode())
    seed("message", done.output.encode(), done.output.encode("utf-16"))
    seed("source", b'x = f(rf"{d["a"]}", b\'b\')  # c', b'log["val"].append(x)')
    seed("size", b"12GiB", b"1.5 g", b"4096")
