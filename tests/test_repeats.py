"""Once steps repeat, the recorder watches less, and the trace says the same."""

import pytest
from harness import MIB, device, problems, run

PROGRAM = """
    import json, sys

    kind, change = sys.argv[1:]
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(6))).to(kind)
    optimizer, kept, scale = torch.optim.SGD(model.parameters()), [], [1]

    class Wide(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())

        @staticmethod
        def backward(_, gradient):
            return gradient + torch.zeros(scale[0] * 1024, device=kind).sum()

    for step in range(2000):
        is_late = step >= 1900
        scale[0] = 1 << 14 if change == "spike" and step == 1900 else 1
        output = Wide.apply(model(torch.randn(1024, 64, device=kind)))
        optimizer.zero_grad()
        output.square().mean().backward()
        optimizer.step()
        if change == "leak" and is_late:
            kept.append(model[0].weight.grad.repeat(16, 1))
    print(json.dumps(torch.cuda.max_memory_allocated() if kind == "cuda" else 0))
"""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def record(request, write, trace):
    def record(change):
        kind = request.param
        done = run(write(PROGRAM), kind, change, trace=trace, cuda={} if kind == "cuda" else None)
        report = done.report()
        main = device(report, "cuda:0" if kind == "cuda" else "cpu")
        assert done.printed() in (0, main["peak_allocated"])
        return report, main

    return record


def test_a_late_change_inside_backward_is_put_down_to_its_line(record):
    report, main = record("spike")
    largest = main["peak_sites"][0]
    assert largest["bytes"] == 64 * MIB and largest["line"] == 14
    assert not largest["op"], "the call was spared, so its node is unknown"
    summary = report["findings"][0]["summary"]
    assert "Step 1,901 needs" in summary and "no other like it" in summary


def test_a_late_leak_has_its_holder_and_graphs_still_count_as_run(record):
    report, _ = record("leak")
    assert [(it["kind"], it["holder"]) for it in problems(report)] == [
        ("tensors-accumulated", "kept[*]")
    ]


@pytest.mark.cuda
@pytest.mark.parametrize(
    "keep", ["kept.append(output.detach())", "bank = torch.cat([bank, output.detach()])"]
)
def test_a_late_leak_below_an_early_oom_is_named_and_forecast(keep, write, trace):
    script = write(f"""
        import contextlib, sys

        def train(steps):
            model, kept = torch.nn.Linear(256, 256).cuda(), []
            bank = torch.empty(0, 256, device="cuda")
            for size in (2000, 400):
                with contextlib.suppress(torch.OutOfMemoryError):
                    torch.empty(size << 18, device="cuda")
            torch.cuda.empty_cache()
            with contextlib.suppress(torch.OutOfMemoryError):
                for step in range(steps):
                    output = model(torch.randn(1024, 256, device="cuda"))
                    output.sum().backward()
                    if step >= 3000:
                        {keep}
            print(step)

        train(int(sys.argv[1]))
    """)
    last = run(script, 9999, cuda={"mb": 1024}).printed()
    report = run(script, 3100, trace=trace, cuda={"mb": 1024}).report()
    leak = next(it for it in report["findings"] if it["kind"] == "tensors-accumulated")
    assert leak["holder"] in ("train(): kept[*]", "train(): bank")
    assert leak["full_at"]["step"] - 3000 == pytest.approx(last - 3000, rel=0.15)
