"""After a fatal OOM, a second rehearsal with no limit shows the whole demand."""

import pytest
from harness import MIB, ask, device, problems, rehearse, run, unwrapped, whyoom

pytestmark = pytest.mark.cuda

TRAINING = """
    import json, sys
    print("started")
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(12))).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(8):
        model(torch.randn(int(sys.argv[1]), 4096, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    print(json.dumps(torch.cuda.max_memory_allocated()))
"""


def test_the_report_the_post_and_what_if_work_from_the_whole_step(write, trace, tmp_path):
    script = write(TRAINING)
    truth, at_half = (
        run(script, batch, cuda={"mb": 80_000}).printed() for batch in (40_000, 20_000)
    )
    done = rehearse(trace, script, 40_000, gpu="RTX-4060", status=1)
    assert done.stdout == "started\n" and done.stderr.count("torch.OutOfMemoryError") == 1
    assert "whyoom/_virtual" not in done.stderr

    report = ask("report", trace)
    gpu = device(report, "cuda:0")
    assert gpu["demand"] == pytest.approx(truth, rel=0.005) and gpu["capacity"] == 7782 * MIB
    assert (report["ending"], gpu["oom"]["step"], gpu["oom"]["fatal"]) == ("out-of-memory", 1, True)
    assert [one["kind"] for one in problems(report)] == ["does-not-fit"]
    assert not report["plan"]["is_guessed"]

    whyoom("share", trace, "-o", tmp_path / "post.md")
    for text in (done.stderr, (tmp_path / "post.md").read_text()):
        needs = f"needs {truth / 2**30:.1f} GiB on cuda:0, in the backward pass of step 2"
        assert needs in unwrapped(text)
    projected = ask("whatif", trace, "--batch-size", 20_000)["peak_allocated"]
    assert projected == pytest.approx(at_half, rel=0.02)


def test_a_real_run_gives_the_command_that_finds_the_demand(write, trace):
    done = run(write(TRAINING), 40_000, trace=trace, cuda={"mb": 4096})
    assert device(done.report(), "cuda:0")["demand"] is None
    said = unwrapped(whyoom("report", trace).stdout)
    assert "finds that out, with no GPU: `whyoom rehearse --gpu H100 --capacity 4096MiB" in said


def test_a_program_that_sizes_itself_by_the_card_sees_the_same_card_again(write, trace):
    script = write("""
        size = torch.cuda.mem_get_info()[1] // 2
        kept = [torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(3)]
        cache = torch.empty(torch.cuda.mem_get_info()[0] // 2, dtype=torch.uint8, device="cuda")
    """)
    rehearse(trace, "--capacity", "4GiB", script, status=1)
    assert device(ask("report", trace), "cuda:0")["demand"] == 6144 * MIB


def test_fragmentation_keeps_the_run_that_failed(write, trace):
    script = write("""
        def block(megabytes):
            return torch.empty(megabytes << 20, dtype=torch.uint8, device="cuda")
        block(3000)
        pin = block(100)
        wanted = block(3100)
        more = block(100)
    """)
    rehearse(trace, "--capacity", "4GiB", script, status=1)
    report = ask("report", trace)
    assert [one["kind"] for one in problems(report)] == ["fragmentation"]
    assert device(report, "cuda:0")["demand"] == 3300 * MIB
    answer = ask("whatif", trace)
    assert (answer["peak_allocated"], answer["lower_bound"]) == (3300 * MIB, False)


def test_the_card_grows_only_as_far_as_the_tensors_need(write, trace):
    script = write("""
        for megabytes in range(1000, 6001, 500):
            torch.empty(megabytes << 20, dtype=torch.uint8, device="cuda")
        with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
            torch.empty(7000 << 20, dtype=torch.uint8, device="cuda")
    """)
    rehearse(trace, "--capacity", "4GiB", script, status=1)
    gpu = device(ask("report", trace), "cuda:0")
    assert gpu["demand"] == 7000 * MIB and gpu["peak_reserved"] <= 13_000 * MIB


def test_errors_with_no_work_between_get_a_second_rehearsal_but_only_in_a_sandbox(write, trace):
    """The threads that load a model each run out."""
    script = write("""
        import threading
        first = torch.empty(3 << 28, device="cuda")
        other = threading.Thread(target=lambda: torch.empty(1 << 28, device="cuda"))
        other.start(), other.join()
        last = torch.empty(3 << 28, device="cuda")
    """)
    for options, demand in [([], 6144 * MIB), (["--no-sandbox"], None)]:
        rehearse(trace, *options, "--capacity", "4GiB", script, status=1)
        assert device(ask("report", trace), "cuda:0")["demand"] == demand


def test_a_leak_has_no_demand_and_no_second_rehearsal(write, trace):
    script = write("""
        model, losses = torch.nn.Linear(4096, 4096).cuda(), []
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(100):
            output = model(torch.randn(8192, 4096, device="cuda"))
            output.sum().backward()
            optimizer.step()
            losses.append(output.detach())
    """)
    assert "no limit" not in rehearse(trace, "--capacity", "3GiB", script, status=1).stderr
    report = ask("report", trace)
    assert problems(report)[0]["kind"] == "tensors-accumulated"
    assert device(report, "cuda:0")["demand"] is None
