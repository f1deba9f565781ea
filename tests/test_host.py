"""The host's memory: what grows there, and the ways in which it runs out."""

import pytest
from harness import CPU, MIB, WHYOOM, ask, call, marked_lines, problems, run

TRAINING = """
    import numpy, time
    model, kept = torch.nn.Linear(8, 8), []
    for step in range(40):
        model(torch.randn(4, 8)).sum().backward()
        {keep}  # cause
        time.sleep(0.02)
"""
LOADING = """
    import os, signal, time
    class Clips(torch.utils.data.Dataset):
        known = None
        def __init__(self): self.known = dict()
        def __len__(self): return 10**5
        def __getitem__(self, index):
            {load}  # cause
            return torch.ones(8)
    model = torch.nn.Linear(8, 8)
    for _, batch in zip(range(60), torch.utils.data.DataLoader(Clips(), 4, num_workers=2)):
        model(batch).sum().backward()
        time.sleep(0.03)
"""


def recorded(script, trace):
    call(*WHYOOM, "run", "-o", trace, script, env=CPU)
    return ask("report", trace)


@pytest.mark.parametrize(
    "item",
    ["b'x' * (8 << 20)", "{'frame': numpy.ones(1 << 20)}", "torch.from_numpy(numpy.ones(1 << 20))"],
)
def test_a_growing_container_is_named_with_its_rate(item, write, trace):
    script = write(TRAINING.format(keep=f"kept.append({item})"))
    (finding,) = problems(run(script, trace=trace).report())
    assert (finding["kind"], finding["holder"]) == ("host-leak", "kept[*]")
    assert finding["locations"][0]["line"] in marked_lines(script)
    assert finding["bytes_per_step"] == pytest.approx(8 * MIB, rel=0.1)


def test_items_that_share_one_array_do_not_grow(write, trace):
    keep = "kept.append({'data': kept[0]['data'] if kept else numpy.ones(1 << 24)})"
    assert run(write(TRAINING.format(keep=keep)), trace=trace).report()["verdict"] == "healthy"


def test_tensors_over_the_rows_of_a_loaded_array_do_not_grow(write, trace):
    script = "\n    import numpy; data = numpy.ones((40, 1 << 20))" + TRAINING
    script = write(script.format(keep="kept.append(torch.from_numpy(data[step]))"))
    assert run(script, trace=trace).report()["verdict"] == "healthy"


def test_a_climb_that_no_container_shows_is_not_healthy(write, trace):
    keep = "import ctypes; c = ctypes.CDLL(None); c.malloc.restype = ctypes.c_void_p; ctypes.memset(c.malloc(8 << 20), 1, 8 << 20)"
    report = run(write(TRAINING.format(keep=keep)), trace=trace).report()
    assert (report["verdict"], report["findings"][0]["kind"]) == ("unknown", "host-leak")


def test_a_cache_in_the_workers_is_named_and_their_memory_counts(write, trace):
    script = write(LOADING.format(load="self.known[index] = torch.ones(1 << 18)"))
    report = run(script, trace=trace).report()
    (finding,) = problems(report)
    assert (finding["kind"], finding["holder"]) == ("host-leak", "dataset.known[*]")
    assert finding["locations"][0]["line"] in marked_lines(script)
    assert report["host"]["by_workers"] > 150 * MIB


@pytest.mark.parametrize(
    ("script", "ending"),
    [
        (TRAINING.format(keep="bytearray(1 << 50 if step == 9 else 1)"), "host-out-of-memory"),
        (
            LOADING.format(load="index < 50 or os.kill(os.getpid(), signal.SIGBUS)"),
            "shared-memory-full",
        ),
        (
            LOADING.format(load="index < 50 or os.kill(os.getpid(), signal.SIGKILL)"),
            "worker-killed",
        ),
    ],
    ids=["MemoryError", "bus error", "killed worker"],
)
def test_each_way_to_run_out_is_an_oom(script, ending, write, trace):
    report = recorded(write(script), trace)
    (finding,) = problems(report)
    assert (report["ending"], finding["kind"], finding["device"]) == (ending, "does-not-fit", "cpu")


@pytest.mark.cuda
def test_pinned_tensors_count(write, trace):
    keep = "kept.append(torch.zeros(1 << 21, pin_memory=True)); kept[-1].cuda()"
    report = run(write(TRAINING.format(keep=keep)), trace=trace, cuda={}).report()
    assert (problems(report)[0]["holder"], report["host"]["pinned"]) == ("kept[*]", 320 * MIB)


def test_of_two_kinds_of_cycle_the_one_with_the_bytes_is_named(write, trace):
    script = write("""
        import gc
        class Odd(type):
            __eq__ = __hash__ = None
        class Small(metaclass=Odd): pass
        class Big: pass
        gc.disable()
        model, shared = torch.nn.Linear(8, 8), [bytes([1]) * (4 << 20) for _ in range(30)]
        for step in range(30):
            for one in (Small(), Small(), Big()):
                one.me = one
                one.data = bytes([2]) * (8 << 20) if type(one) is Big else shared[step]
            model(torch.ones(8)).sum().backward()
    """)
    [found] = problems(run(script, trace=trace).report())
    assert (found["kind"], found["holder"]) == ("reference-cycle", "Big (cycle: me)")
    assert 150 * MIB < found["bytes"] <= 241 * MIB
