"""Projections against real reruns of the changed script."""

import re

import pytest
from harness import ask, device, run, whyoom
from projections import BATCHES, COMBINED, FIXES, MODELS, ROOMY, TIGHT, changes, true_peak


def error(answer, real):
    """The relative error, once the truth has been found inside the range."""
    low, high = answer["peak_allocated_range"]
    assert low <= real <= high
    return abs(answer["peak_allocated"] / real - 1)


@pytest.mark.cuda
@pytest.mark.parametrize("model", BATCHES)
def test_eight_times_the_batch_and_the_largest_that_fits(model, trace):
    batch = BATCHES[model]
    run(MODELS, model, batch, trace=trace, cuda=ROOMY)
    answer = ask("whatif", trace, "--batch-size", 8 * batch, "--capacity", "4GiB")
    real = run(MODELS, model, 8 * batch, cuda=ROOMY).printed()["max_memory_allocated"]
    assert answer["recorded_batch_size"] == batch
    assert error(answer, real) <= 0.002
    largest = answer["largest_batch_size"]
    assert run(MODELS, model, largest, cuda=TIGHT).error is None
    # Past that, cuDNN may still get by with slower algorithms.
    larger = run(MODELS, model, int(1.05 * largest) + 2, trace=trace, cuda=TIGHT)
    assert larger.error or device(larger.report(), "cuda:0")["workspaces_refused"]


@pytest.mark.cuda
def test_a_second_trace_settles_what_one_cannot(tmp_path):
    first, second = (
        run(MODELS, "contrastive", size, trace=tmp_path / f"{size}", cuda=ROOMY).trace
        for size in (512, 1024)
    )
    real = run(MODELS, "contrastive", 4096, cuda=ROOMY).printed()["max_memory_allocated"]
    alone = ask("whatif", first, "--batch-size", 4096)
    assert error(alone, real) > 0.02
    assert any("second run at batch size 521" in text for text in alone["assumptions"])
    assert error(ask("whatif", first, second, "--batch-size", 4096), real) <= 0.02


@pytest.mark.cuda
def test_a_short_last_batch_settles_it_too(write, trace):
    script = write("""
        import json, sys
        size = int(sys.argv[1])
        tower = torch.nn.Linear(64, 512).cuda()
        for batch in torch.utils.data.DataLoader(torch.randn(5 * size + 100, 64), batch_size=size):
            features = tower(batch.cuda())
            (features @ features.T).log_softmax(1).mean().backward()
        print(json.dumps(torch.cuda.max_memory_allocated()))
    """)
    run(script, 512, trace=trace, cuda=ROOMY)
    assert (
        error(ask("whatif", trace, "--batch-size", 8192), run(script, 8192, cuda=ROOMY).printed())
        <= 0.02
    )


@pytest.mark.parametrize(
    ("model", "batch"), [("resnet18", 3), ("gpt", 1), ("lstm", 24), ("wgan_gp", 16)]
)
def test_a_cpu_trace_projects_to_four_times(model, batch, tmp_path):
    small = run(MODELS, model, batch, trace=tmp_path / "small").trace
    real = device(run(MODELS, model, 4 * batch, trace=tmp_path / "large").report(), "cpu")[
        "peak_allocated"
    ]
    assert error(ask("whatif", small, "--batch-size", 4 * batch), real) <= 0.05


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_each_remedy_and_each_pair_against_the_changed_script(name, trace):
    program = COMBINED[name][0]
    true_peak(program, trace=trace)
    errors = {
        change: error(ask("whatif", trace, *change.split()), true_peak(program, change))
        for change in changes(name)
    }
    assert {change: off for change, off in errors.items() if off > 0.015} == {}


@pytest.mark.cuda
@pytest.mark.parametrize(("script", "arguments", "changed", "lever"), FIXES)
def test_a_fix_against_the_fixed_script(script, arguments, changed, lever, tmp_path):
    trace = run(script, *arguments, trace=tmp_path / "before", cuda=ROOMY).trace
    real = device(
        run(script, *arguments, *changed, trace=tmp_path / "after", cuda=ROOMY).report(), "cuda:0"
    )
    assert error(ask("whatif", trace, *lever), real["peak_allocated"]) <= 0.02


@pytest.mark.cuda
def test_another_allocator_setting_is_projected_exactly(trace):
    run(MODELS, "gpt", 8, trace=trace, cuda=ROOMY)
    real = run(MODELS, "gpt", 8, cuda=ROOMY, allocator="expandable_segments:True").printed()
    assert (
        ask("whatif", trace, "--allocator", "expandable_segments:True")["peak_reserved"]
        == real["max_memory_reserved"]
    )


@pytest.mark.cuda
def test_the_answer_counts_outside_memory_and_suggests_accumulation(trace):
    run(MODELS, "unet3d", 12, trace=trace, cuda={"gpu": "A100-40GB", "others_mb": 1000})
    answer = ask("whatif", trace, "--capacity", "2400MiB")
    assert (answer["fits"], answer["outside"], answer["accumulation"]) == (
        False,
        1000 << 20,
        {"batch_size": 4, "steps": 3},
    )
    assert ask("whatif", trace, "--gpu", "t4")["outside"] == 240 << 20
    assert "it may choose another algorithm" in " ".join(whyoom("whatif", trace).stdout.split())


GROWING = """
    model = torch.nn.Sequential(torch.nn.Linear(1000, 3000), torch.nn.Tanh(), torch.nn.Linear(3000, 1)).cuda()
    def train(batch):
        model(torch.randn(batch, 1000, device="cuda")).sum().backward()
"""


@pytest.mark.cuda
def test_a_batch_that_grows_is_judged_at_its_largest(write, trace):
    script = GROWING + "    for times in range(1, 9): train(times * 4096)\n"
    script += "    print(torch.cuda.max_memory_allocated())"
    real = run(write(script), trace=trace, cuda=ROOMY).printed()
    answer = ask("whatif", trace, "--capacity", real // 2)
    assert (answer["batch_size"], answer["fits"]) == (8 * 4096, False)
    assert error(answer, real) <= 0.02


@pytest.mark.cuda
def test_a_search_that_catches_the_error_is_judged_at_the_batch_it_keeps(write, trace):
    script = (
        GROWING
        + """
    for batch in [4096, 4096, 4096, 8192, 1 << 17, 4096, 4096, 4096]:
        try:
            train(batch)
        except torch.OutOfMemoryError:
            pass
    """
    )
    run(write(script), trace=trace, cuda={"mb": 3072})
    answer = ask("whatif", trace)
    assert (answer["batch_size"], answer["fits"]) == (4096, True)


@pytest.mark.cuda
def test_variable_lengths_project_from_the_worst_step(write, trace):
    script = write("""
        import sys
        model = torch.nn.Sequential(torch.nn.Linear(100, 900), torch.nn.Tanh(), torch.nn.Linear(900, 1)).cuda()
        for step in range(3000):
            length = 401 if step == 2222 else 101 + step % 50
            model(torch.randn(int(sys.argv[1]), length, 100, device="cuda")).sum().backward()
        print(torch.cuda.max_memory_allocated())
    """)
    run(script, 7, trace=trace, cuda=ROOMY)
    answer = ask("whatif", trace, "--batch-size", 56)
    assert error(answer, run(script, 56, cuda=ROOMY).printed()) <= 0.02
    assert any("worst recorded step" in text for text in answer["assumptions"])


@pytest.mark.cuda
def test_with_a_leak_a_smaller_batch_only_delays_the_oom(write, tmp_path):
    script = write("""
        import sys
        model, kept = torch.nn.Linear(100, 30000).cuda(), []
        for _ in range(int(sys.argv[2])):
            output = model(torch.randn(int(sys.argv[1]), 100, device="cuda"))
            output.sum().backward()
            kept.append(output.detach())
    """)
    trace = run(script, 256, 20, trace=tmp_path / "short", cuda=TIGHT).trace
    assumptions = " ".join(ask("whatif", trace, "--batch-size", 128)["assumptions"])
    step = int(re.search(r"only delays the OOM, until about step (\d+)", assumptions)[1])
    died = device(run(script, 128, 999, trace=tmp_path / "long", cuda=TIGHT).report(), "cuda:0")
    assert step == pytest.approx(died["oom"]["step"], rel=0.1)


def test_a_leak_over_a_loader_has_the_size_of_the_dataset(write, tmp_path):
    script = write("""
        import sys
        def loader(count): return torch.utils.data.DataLoader(torch.randn(count, 3, 20, 20), int(sys.argv[1]), shuffle=True)
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(1200, 50), torch.nn.Linear(50, 9000), torch.nn.Tanh())
        training, validation = loader(288), loader(192)
        for _ in range(2):
            for batch in training:
                model(batch).sum().backward()
            total = 0
            for batch in validation:
                total += model(batch).sum()
    """)
    large, small = (run(script, size, trace=tmp_path / str(size)) for size in (24, 6))
    answer = ask("whatif", large.trace, "--batch-size", 6, "--capacity", "1GiB")
    assert error(answer, device(small.report(), "cpu")["peak_allocated"]) <= 0.05
    assert not any("delays" in text or "vary" in text for text in answer["assumptions"])
    assert large.report()["axes"]["length_varies"] is False
    assert "`model.1`" in whyoom("whatif", large.trace, "--checkpoint", "nope", status=2).stderr
