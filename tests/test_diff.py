"""`whyoom diff`, and its gate."""

import json

import pytest
from harness import MIB, ask, rehearse, run, unwrapped, whyoom

PROGRAM = """
    import sys

    layers, batch, fault, library = sys.argv[1:]
    sys.path.insert(0, library)
    import blocks

    model = torch.nn.Sequential(*(blocks.Block() for _ in range(int(layers)))).cuda()
    optimizer, log = torch.optim.SGD(model.parameters()), {"losses": []}
    for step in range(8):
        output = model(torch.randn(int(batch), 256, device="cuda"))
        assert fault != "crash"
        output.sum().backward()
        optimizer.step()
        if fault == "leak":
            log["losses"].append(output.detach())
"""
LIBRARY = """
    __version__ = "{}"

    class Block(torch.nn.Linear):
        def __init__(self):
            super().__init__(256, 256)

        def forward(self, x):
            return super().forward(x).tanh()
"""


@pytest.fixture
def record(write, tmp_path):
    def record(name, layers=24, batch=8192, fault="", version="1.0", mb=8192):
        library = write(LIBRARY.format(version), f"{name}/site-packages/blocks.py").parent
        arguments, errors = (layers, batch, fault, library), ("AssertionError", "OutOfMemoryError")
        trace = tmp_path / f"{name}.whyoom"
        return run(write(PROGRAM), *arguments, trace=trace, cuda={"mb": mb}, errors=errors).trace

    return record


@pytest.fixture
def baseline(record, tmp_path):
    small = tmp_path / "baseline.whyoom"
    whyoom("share", record("before"), "-o", small, "--max-size", "100KB")
    assert str(tmp_path) not in whyoom("share", small, "--preview").stdout
    return small


def gate(before, after, status, limit="5%", *options):
    return whyoom("diff", before, after, "--fail-over", limit, *options, status=status).stdout


def test_a_line_that_moved_and_one_that_was_edited_are_followed(write):
    moved = "moved = torch.ones(1 << 18)"
    before = write(f"edited = torch.empty(1 << 20)\n{moved}", "before/train.py")
    after = write(f"edited = torch.empty(1 << 19)\n\n{moved}", "after/train.py")
    traces = [run(one, trace=one.with_suffix(".whyoom")).trace for one in (before, after)]
    assert ask("diff", *traces)["sites"] == [
        {"name": "train.py:2 empty", "before": 4 * MIB, "after": 2 * MIB}
    ]


@pytest.mark.cuda
def test_the_gate_fails_only_past_its_limit(baseline, record):
    same = json.loads(gate(baseline, record("same"), 0, "0%", "--format", "json"))
    assert (same["sites"], same["versions"]) == ([], [])
    assert same["findings"] == {"new": [], "gone": []}
    larger = record("larger", batch=9216)
    peaks = [ask("report", it)["devices"][0]["peak_allocated"] for it in (baseline, larger)]
    growth = 100 * (peaks[1] / peaks[0] - 1)
    assert f"grew by {growth:.1f}%" in gate(baseline, larger, 1)
    gate(baseline, larger, 1, f"{growth - 0.01}%")
    gate(baseline, larger, 0, f"{growth + 0.01}%")
    assert "fell by" in gate(larger, baseline, 0)
    assert "such as 5%" in whyoom("diff", baseline, larger, "--fail-over", "5", status=2).stderr


@pytest.mark.cuda
def test_markdown_folds_layers_and_names_what_is_new(baseline, record):
    after = record("after", layers=32, fault="leak", version="2.0")
    text = gate(baseline, after, 1, "5%", "--format", "markdown")
    assert text.startswith("### Memory check failed")
    assert "- **New:** Problem: Tensors pile up" in text and "| `blocks` | `1.0` | `2.0` |" in text
    assert text.count(" tanh`") == 1 and "model.* tanh` × 24, then 32 | 192 MiB | 312 MiB |" in text
    assert "Gone Problem: Tensors pile up" in unwrapped(whyoom("diff", after, baseline).stdout)


@pytest.mark.cuda
def test_a_low_peak_does_not_pass_a_run_that_ended_early(baseline, record, leaky):
    assert "did not finish" in gate(baseline, record("crashed", fault="crash"), 1)
    assert "does not fit" in gate(baseline, record("full", mb=128), 1)
    done = whyoom("diff", baseline, leaky, "--fail-over", "5%", status=2)
    assert "cannot be compared" in done.stderr


TWO_DEVICES = """
    import sys

    steps, second = map(int, sys.argv[1:])
    model = torch.nn.Linear(256, 256).cuda()
    other = torch.empty(second << 18, device="cuda:1")
    for step in range(steps):
        model(torch.randn(50_000 if step == 7 else 1000, 256, device="cuda")).sum().backward()
"""


@pytest.mark.cuda
def test_each_device_counts_and_the_step_of_the_peak_must_be_reached(write, tmp_path):
    def record(*arguments):
        trace = tmp_path / f"{arguments}.whyoom"
        return run(write(TWO_DEVICES), *arguments, trace=trace, cuda={"devices": 2}).trace

    before = record(12, 20)
    assert "on cuda:1 grew by 100.0%" in gate(before, record(12, 40), 1)
    assert "its peak in step 8" in unwrapped(gate(before, record(6, 20), 1))
    gate(before, record(9, 20), 0)


@pytest.mark.cuda
def test_rehearsals_are_gated_as_the_manual_says(write, tmp_path):
    script = write("""
        import sys

        model = torch.nn.Linear(256, 256).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(100):
            model(torch.randn(1000, 256, device="cuda")).sum().backward()
            optimizer.step()
        with torch.no_grad():
            model(torch.randn(int(sys.argv[1]), 256, device="cuda"))
    """)
    first, baseline, whole, short = (tmp_path / f"{name}.whyoom" for name in "abcd")
    rehearse(first, "--steps", "all", script, 50_000, gpu="T4")
    whyoom("share", first, "-o", baseline, "--max-size", "200KB")
    rehearse(whole, "--steps", "all", script, 100_000, gpu="T4")
    assert "grew by" in gate(baseline, whole, 1, "5%", "--format", "markdown")
    rehearse(short, script, 100_000, gpu="T4")
    assert "was not compared" in unwrapped(gate(baseline, short, 0))
