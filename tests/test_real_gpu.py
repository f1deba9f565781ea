"""Traces from a real GPU, an H200 under torch 2.11, as `whyoom share` has redacted them.

The expected figures are torch's own counters in those runs.
"""

import pytest
from harness import MIB, PROGRAMS, TESTS, ask, device, problems, run

H200 = TESTS / "fixtures/h200"
TWIN = {"gpu": "H200", "mb": 20_000}
WGAN_AT_512 = 2_138_087_424
TOTALS = ["peak_allocated", "peak_requested", "peak_reserved", "allocated_at_end"]


def report(name):
    return ask("report", H200 / f"{name}.whyoom")


@pytest.mark.parametrize(
    ("name", "counters"),
    [
        ("oom", [135_193_853_952, 135_190_016_868, 135_622_819_840, 15_102_541_824]),
        ("expandable", [339_670_016, 339_666_376, 362_807_296, 91_127_808]),
    ],
)
def test_the_totals_are_torchs(name, counters):
    assert [device(report(name), "cuda:0")[key] for key in TOTALS] == counters


@pytest.mark.parametrize(
    ("name", "kinds"),
    [("neighbour", ["outside-pytorch"]), ("refused_workspaces", []), ("large_workspace", [])],
)
def test_the_problems_are_those_that_were_provoked(name, kinds):
    assert [finding["kind"] for finding in problems(report(name))] == kinds


def test_refused_workspaces_are_counted():
    assert device(report("refused_workspaces"), "cuda:0")["workspaces_refused"] == 28


def test_refused_workspaces_start_no_steps():
    """It kept a batch of 294 MiB in each of 442 steps, and cuDNN was short of room in the last ones."""
    leak = problems(report("leak"))[0]
    assert (leak["holder"], leak["bytes_per_step"]) == ("history[*]", 294 * MIB)


def test_eight_times_the_batch_is_projected():
    answer = ask("whatif", H200 / "wgan_gp_64.whyoom", "--batch-size", 512)
    assert answer["peak_allocated"] == pytest.approx(WGAN_AT_512, rel=0.02)


@pytest.mark.cuda
def test_the_virtual_twin_has_the_same_peak():
    counters = run(PROGRAMS / "models.py", "wgan_gp", 512, cuda=TWIN).printed()
    assert counters["max_memory_allocated"] == pytest.approx(WGAN_AT_512, rel=0.01)


@pytest.mark.cuda
@pytest.mark.parametrize(("allows_tf32", "real_mib"), [(True, 8194), (False, 0)])
def test_only_tf32_has_a_workspace_in_a_large_forward_convolution(allows_tf32, real_mib, write):
    script = write(f"""
        torch.backends.cudnn.allow_tf32 = {allows_tf32}
        images = torch.empty(4, 256, 1024, 1024, device="cuda")
        result = torch.conv2d(images, images.new_empty(256, 256, 3, 3), padding=1)
        print(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
    """)
    assert run(script, cuda=TWIN).printed() / MIB == pytest.approx(real_mib, abs=20)
