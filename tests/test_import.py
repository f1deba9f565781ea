"""Files that people already have: snapshots, profiles and pasted errors."""

import gzip
import html
import io
import json
import pickle
import textwrap
import zipfile

import pytest
from harness import TESTS, ask, device, problems, run, whyoom

REAL = TESTS.parents[1] / "shared/real-traces"
needs_real_traces = pytest.mark.skipif(
    not REAL.exists(), reason="needs traces from real GPUs, which are not ours to commit"
)
TOTALS = ["peak_requested", "peak_reserved", "allocated_at_end", "reserved_at_end"]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """A folder with one run as whyoom's trace, and in PyTorch's own forms."""
    folder = tmp_path_factory.mktemp("both")
    script = TESTS / "programs/exports.py"
    run(script, folder, trace=folder / "run.whyoom", cuda={})
    return folder


def totals(path):
    gpu = device(ask("report", path), "cuda:0")
    return {key: gpu[key] for key in TOTALS}


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["snapshot.pickle", "memory_viz.html"])
def test_a_snapshot_has_the_totals_of_whyooms_own_trace(name, both):
    assert totals(both / name) == totals(both / "run.whyoom")


@pytest.mark.cuda
def test_a_snapshot_that_begins_mid_run_ends_the_same(both):
    late, whole = totals(both / "late.pickle"), totals(both / "run.whyoom")
    assert (
        ask("report", both / "late.pickle")["events"]
        < ask("report", both / "snapshot.pickle")["events"]
    )
    assert late == whole


@pytest.mark.cuda
def test_a_snapshot_shows_the_leaking_line_and_says_what_it_lacks(both):
    (finding,) = problems(ask("report", both / "snapshot.pickle"))
    assert (finding["holder"], finding["bytes_per_step"]) == (None, 1 << 20)
    assert finding["locations"][0]["file"].endswith("exports.py")
    assert "Recording with `whyoom run` would add" in " ".join(
        whyoom("report", both / "snapshot.pickle").stdout.split()
    )
    doubled = ask(
        "whatif", both / "snapshot.pickle", "--recorded-batch-size", 256, "--batch-size", 512
    )
    low, high = doubled["peak_allocated_range"]
    assert low <= ask("whatif", both / "run.whyoom", "--batch-size", 512)["peak_allocated"] <= high


@pytest.mark.cuda
def test_a_snapshot_of_two_gpus_shows_the_leak_on_the_first(write, trace):
    script = write("""
        import sys
        torch.cuda.memory._record_memory_history(stacks="python")
        kept = []
        for _ in range(30):
            kept.append(torch.empty(1 << 18, device="cuda:0"))
            first = torch.empty(9, device="cuda:1")
            second = torch.empty(9, device="cuda:1")
        torch.cuda.memory._dump_snapshot(sys.argv[1])
    """)
    run(script, trace, cuda={"devices": 2})
    report = ask("report", trace)
    (finding,) = report["findings"]
    assert (report["steps"], finding["device"]) == (30, "cuda:0")
    # With no model and no holder, the loop might as well be building something.
    assert (finding["severity"], finding["evidence_level"]) == ("advice", "inferred")


def zipped(content):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as members:
        members.writestr("notes.txt", "see the other file")
        members.writestr("folder/data.bin", content)
    return archive.getvalue()


@pytest.mark.cuda
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("wrap", [bytes, gzip.compress, zipped])
def test_protocols_wrappers_and_names_change_nothing(protocol, wrap, both, tmp_path):
    snapshot = pickle.loads((both / "snapshot.pickle").read_bytes())
    (tmp_path / "renamed.txt").write_bytes(wrap(pickle.dumps(snapshot, protocol)))
    whyoom("convert", tmp_path / "renamed.txt", "-o", tmp_path / "converted")
    assert ask("report", tmp_path / "converted") == ask("report", both / "snapshot.pickle")


def test_a_pickle_that_would_run_code_is_refused_by_its_opcode(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "file").write_bytes(pickle.dumps({"segments": [Payload()]}))
    assert "STACK_GLOBAL" in whyoom("report", tmp_path / "file", status=2).stderr
    assert not (tmp_path / "ran").exists()


def test_checkpoints_and_profiles(write, tmp_path):
    script = write("""
        import os, sys
        os.chdir(sys.argv[1])
        torch.save({"weight": torch.ones(3)}, "new.pt")
        torch.save({"weight": torch.ones(3)}, "old.pt", _use_new_zipfile_serialization=False)
        for memory in (False, True):
            with torch.profiler.profile(profile_memory=memory) as profiler:
                first, second = torch.empty(1000), torch.empty(500)
                del first, second
            profiler.export_chrome_trace(f"{memory}.json")
    """)
    run(script, tmp_path)
    for name, words in [
        ("new.pt", "model checkpoint"),
        ("old.pt", "model checkpoint"),
        ("False.json", "profile_memory=True"),
    ]:
        assert words in whyoom("report", tmp_path / name, status=2).stderr
    cpu = device(ask("report", tmp_path / "True.json"), "cpu")
    assert (cpu["peak_allocated"], cpu["allocated_at_end"]) == (6000, 0)


@needs_real_traces
def test_real_profiles_have_their_batch_and_no_made_up_reserve():
    assert ask("report", REAL / "a100-conv1x1-batch32.json.gz")["batch_size"] == 32
    old = ask("report", REAL / "profiler-2021.pt.trace.json.gz")
    assert device(old, "cuda:0")["peak_reserved"] is None


@needs_real_traces
def test_a_real_profile_peaks_where_its_own_counter_does():
    path = REAL / "profiler-2022.pt.trace.json.gz"
    events = [
        event["args"]
        for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        if event.get("name") == "[memory]"
    ]
    on_gpu = [event for event in events if event["Device Type"] == 1]
    gpu = device(ask("report", path), f"cuda:{on_gpu[0]['Device Id']}")
    assert gpu["peak_allocated"] == max(event["Total Allocated"] for event in on_gpu)
    assert gpu["peak_reserved"] == max(event["Total Reserved"] for event in on_gpu)


def message(requested, free, allocated, cached):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {requested} GiB. GPU 0 has a "
        f"total capacity of 16.00 GiB of which {free} GiB is free. Of the allocated memory "
        f"{allocated} GiB is allocated by PyTorch, and {cached} GiB is reserved by PyTorch but unallocated."
    )


@pytest.mark.parametrize(
    ("numbers", "cause"),
    [
        ((40, 14, 1, 0.1), "request-too-large"),
        ((2, 0.5, 9, 6), "fragmentation"),
        ((2, 0.5, 3, 0.1), "outside-pytorch"),
        ((2, 0.5, 15, 0.1), "full"),
        ((2, 12, 3, 0.1), "unknown"),
    ],
)
def test_a_message_is_judged_by_its_numbers(numbers, cause):
    assert ask("explain", message(*numbers))["cause"] == cause


def test_an_mps_message_counts_its_other_allocations():
    text = "MPS backend out of memory (MPS allocated: 5.05 GB, other allocations: 2.43 GB, max allowed: 6.77 GB). Tried to allocate 1024.00 KB"
    assert ask("explain", text)["cause"] == "outside-pytorch"


def quoted(text):
    return "".join(f"> {line}\n" for line in text.splitlines())


PASTES = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "wrapped": lambda text: textwrap.fill(text, 37).encode(),
    "quoted": lambda text: quoted(quoted(textwrap.fill(text, 60))).encode(),
    "escaped": lambda text: html.escape(quoted(text)).replace("\n", "<br>\n").encode(),
}


@pytest.mark.cuda
def test_the_real_error_is_read_however_it_is_pasted(write):
    script = write(
        'kept = [torch.empty(300 << 20, dtype=torch.uint8, device="cuda") for _ in range(9)]'
    )
    traceback = run(script, cuda={"mb": 1024}).output
    for name, paste in PASTES.items():
        answer = ask("explain", "-", input=paste(traceback), text=False)
        assert [
            answer[key] >> 20 for key in ("requested", "capacity", "allocated", "reserved")
        ] == [300, 1024, 900, 900], name


@pytest.mark.parametrize("paste", PASTES)
def test_a_post_is_read_however_it_is_pasted(paste, leaky, tmp_path):
    whyoom("share", leaky, "-o", tmp_path / "post.md")
    post = "Can anyone help?\n\n" + (tmp_path / "post.md").read_text() + "\nThanks!"
    (tmp_path / "pasted").write_bytes(PASTES[paste](post))
    assert ask("report", tmp_path / "pasted") == ask("report", tmp_path / "post.md")


@pytest.mark.cuda
def test_skipped_actions_and_an_end_state_mislead_nobody(write, tmp_path):
    script = write(f"""
        def snapshot(name, skipped):
            torch.cuda.memory._record_memory_history(skip_actions=skipped, stacks="python", clear_history=True)
            torch.cuda.reset_peak_memory_stats()
            for step in range(12):
                (torch.ones(1 << 20, 1 + step % 3, device="cuda") * 2).sum()
            torch.cuda.memory._dump_snapshot({str(tmp_path)!r} + "/" + name)
        torch.empty(1 << 29, device="cuda")
        kept = torch.empty(1 << 20, device="cuda")
        torch.cuda.memory._dump_snapshot({str(tmp_path / "end")!r})
        snapshot("no frees", ["free_requested", "free_completed"])
        snapshot("no requests", ["free_requested"])
        print(torch.cuda.max_memory_allocated())
    """)
    peak = run(script, cuda={}).printed()
    assert device(ask("report", tmp_path / "no requests"), "cuda:0")["peak_allocated"] == peak
    assert device(ask("report", tmp_path / "no frees"), "cuda:0")["peak_allocated"] == 4 << 20
    assert "only its last moment" in " ".join(
        whyoom("report", tmp_path / "no frees").stdout.split()
    )
    assert ask("report", tmp_path / "end")["findings"] == []


@pytest.mark.cuda
def test_state_that_an_optimizer_replaces_is_no_gradient(write, tmp_path):
    script = write(f"""
        class Averaging(torch.optim.SGD):
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    state = self.state[weight]
                    state["mean"] = state.get("mean", 0) + weight.grad
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, False) for _ in range(4))).cuda()
        optimizer = Averaging(model.parameters())
        for step in range(2):
            if step == 1:
                torch.cuda.memory._record_memory_history(stacks="python")
            model(torch.ones(8, 1024, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.memory._dump_snapshot({str(tmp_path / "snapshot")!r})
    """)
    run(script, cuda={})
    parts = device(ask("report", tmp_path / "snapshot"), "cuda:0")["peak_breakdown"]
    assert [parts[role] >> 20 for role in ("parameters", "gradients", "optimizer_state")] == [
        16,
        16,
        16,
    ]
