"""The remedies for language models, the honesty of answers, and the plan, against reruns."""

import pytest
from harness import CPU, MIB, PROGRAMS, ask, run, whyoom
from projections import LANGUAGE, MODELS, ROOMY, WITH_LEVERS, true_peak

pytestmark = pytest.mark.cuda

LOOP = """
    import sys
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(6))).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for size in map(int, sys.argv[1:]):
        model(torch.randn(size, 4096, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    print(torch.cuda.max_memory_allocated())
"""


@pytest.mark.parametrize(
    ("base", "errors"),
    [
        (
            "--eager",
            {
                "--fused-attention --chunked-loss --optimizer adam8bit": 0.04,
                "--seq-len 1500 --gpus 8": 0,
                "--checkpoint --mixed-precision": 0,
            },
        ),
        ("--weights bf16", {"--lora 16": 0}),
        (
            "--infer --weights bf16",
            {"--seq-len 4096 --batch-size 16": 0, "--weights nf4": 0, "--weights int8": 0},
        ),
    ],
)
def test_remedies_on_a_language_model_have_their_measured_errors(base, errors, trace):
    program = LANGUAGE, "llama", *base.split()
    true_peak(program, trace=trace)
    for change, measured in errors.items():
        real, answer = true_peak(program, change), ask("whatif", trace, *change.split())
        low, high = answer["peak_allocated_range"]
        assert low <= real <= high
        assert answer["peak_allocated"] / real - 1 == pytest.approx(measured, abs=0.01), change
    assert bool(answer["contexts"]) == ("--infer" in base)


def test_a_question_that_the_trace_cannot_answer_is_refused_or_said_to_change_nothing(write, trace):
    run(write(LOOP), *[8] * 6, trace=trace, cuda=ROOMY)
    for flags, reason in [
        (["--input-scale", 2], "an input with a length"),
        (["--weights", "nf4"], "add LoRA"),
        (["--allocator", "expandable_segments:true"], "would refuse"),
        (["--allocator", "max_split_size:128"], "knows no allocator setting"),
    ]:
        assert reason in whyoom("whatif", trace, *flags, status=2).stderr
    idle = ask("whatif", trace, "--fix", "graph-retained")
    assert "changes nothing here" in idle["assumptions"][0]
    assert idle["peak_allocated_range"] == [idle["peak_allocated"]] * 2


def test_fixing_one_kind_leaves_the_other(write, trace):
    script = write("""
        model, graphs, copies = torch.nn.Linear(64, 30000).cuda(), [], []
        for _ in range(30):
            out = model(torch.randn(64, 64, device="cuda"))
            out.sum().backward()
            graphs.append(out.tanh().sum())
            copies.append(torch.ones(1 << 22, device="cuda"))
    """)
    run(script, trace=trace, cuda=ROOMY)
    leaked = {
        kind: ask("whatif", trace, "--fix", kind)["peak_breakdown"]["leaked"]
        for kind in ("graph-retained", "tensors-accumulated")
    }
    assert leaked["graph-retained"] == pytest.approx(30 * 16 * MIB, rel=0.1)
    assert leaked["tensors-accumulated"] == pytest.approx(30 * 8 * MIB, rel=0.15)


def test_checkpointing_takes_a_class(trace):
    run(WITH_LEVERS, "transformer", trace=trace, cuda=ROOMY)
    by_class, by_default = (
        ask("whatif", trace, "--checkpoint", *names) for names in (["Block"], [])
    )
    assert (
        by_class["peak_allocated"]
        == by_default["peak_allocated"]
        < ask("whatif", trace)["peak_allocated"]
    )


def test_a_run_that_died_before_its_optimizers_state_is_projected_with_it(write, trace):
    script = write(LOOP)
    assert run(script, 40_000, trace=trace, cuda={"mb": 4096}).error
    real = run(script, *[64] * 3, cuda=ROOMY).printed()
    assert ask("whatif", trace, "--batch-size", 64)["peak_allocated"] == pytest.approx(
        real, rel=0.05
    )


def test_a_batch_size_that_ran_is_never_said_not_to_fit(write, trace):
    sizes = [500, 500, 500, 2000, 8000, 16_000, 64_000]
    assert run(write(LOOP), *sizes, trace=trace, cuda={"mb": 4096}).error
    answers = {size: ask("whatif", trace, "--batch-size", size) for size in sizes}
    assert [answers[size]["fits"] for size in sizes] == [True] * 6 + [False]
    largest = answers[500]["largest_batch_size"]
    assert 16_000 <= largest < 64_000
    assert ask("whatif", trace, "--batch-size", largest)["fits"] is not False


def test_a_peak_under_the_capacity_that_does_not_fit_says_why(trace):
    run(MODELS, "unet3d", 4, trace=trace, cuda={"others_mb": 1000})
    capacity = ask("whatif", trace)["peak_allocated"] + 500 * MIB
    answer = ask("whatif", trace, "--capacity", capacity)
    assert answer["fits"] is False and "outside PyTorch" in answer["why_not"]


def test_pairs_with_some_left_out_are_within_the_range(write, trace):
    script = write("""
        import sys
        size, tower = int(sys.argv[1]), torch.nn.Linear(100, 60).cuda()
        for _ in range(4):
            features = tower(torch.randn(size, 100, device="cuda"))
            others = torch.cat([features, features])[2:]
            (features @ others.T).log_softmax(1).sum().backward()
        print(torch.cuda.max_memory_allocated())
    """)
    run(script, 1000, trace=trace, cuda=ROOMY)
    low, high = ask("whatif", trace, "--batch-size", 8000)["peak_allocated_range"]
    assert low <= run(script, 8000, cuda=ROOMY).printed() <= high


@pytest.mark.parametrize("mb", [2500, 7000])
def test_the_plan_fits_when_it_is_rehearsed(mb, trace, tmp_path):
    program = PROGRAMS / "language.py", "opt", "--batch-size", 24
    card = "rehearse", "--gpu", "RTX-4090", "--capacity", f"{mb}MiB", "--steps", "all", "-o"
    assert "A plan" in whyoom(*card, trace, *program, env=CPU, status=1).stderr
    plan = ask("report", trace)["plan"]
    levers = [change["lever"] for change in plan["changes"]]
    changes = [f"--{lever}" for lever in levers if not lever.startswith("allocator=")]
    settings = [lever.partition("=")[2] for lever in levers if lever.startswith("allocator=")]
    assert any(change["changes_results"] for change in plan["changes"]) == (mb == 2500)
    whyoom(
        *card,
        tmp_path / "again.whyoom",
        *program,
        *changes,
        "--batch-size",
        plan["batch_size"],
        env=CPU | {"PYTORCH_CUDA_ALLOC_CONF": ",".join(settings)},
    )


def test_if_nothing_fits_the_smallest_gpu_is_named(write, trace):
    script = write("""
        model = torch.nn.Sequential(*(torch.nn.Conv1d(8192, 8192, 9, device="cuda") for _ in range(3)))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(4):
            model(torch.ones(1, 8192, 30, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    plan = run(script, trace=trace, cuda=ROOMY).report("--capacity", "4GiB")["plan"]
    assert not plan["fits"] and f"--gpu {plan['smallest_gpu']} " in plan["command"]


def test_a_plan_allows_for_the_layers_that_a_first_step_did_not_reach(write, trace):
    script = write("""
        import sys
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.ModuleList(torch.nn.Linear(300, 300) for _ in range(24))
            def forward(self, x):
                for layer in self.layers:
                    x = layer(x).sin()
                return x
        model = Net().cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model(torch.randn(int(sys.argv[1]), 1000, 300, device="cuda")).sum().backward()
            optimizer.step()
    """)
    plan = run(script, 128, trace=trace, cuda={"mb": 2000}).report()["plan"]
    assert plan["is_guessed"] and plan["batch_size"] < 128
    assert run(script, plan["batch_size"], cuda={"mb": 2000}).error is None


def test_windows_folded_into_the_batch_grow_with_the_image(write, trace):
    script = write("""
        import sys, torchvision
        model = torchvision.models.swin_t().cuda()
        for _ in range(3):
            model(torch.randn(10, 3, *[int(sys.argv[1])] * 2, device="cuda")).sum().backward()
        print(torch.cuda.max_memory_allocated())
    """)
    run(script, 224, trace=trace, cuda=ROOMY)
    real, answer = run(script, 448, cuda=ROOMY).printed(), ask("whatif", trace, "--image-side", 448)
    assert answer["peak_allocated"] == pytest.approx(real, rel=0.01)


def test_an_image_that_a_linear_layer_takes_in_whole_is_not_resized(write, trace):
    script = write("""
        from torch import nn
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8 * 30 * 30, 5)).cuda()
        for _ in range(3):
            model(torch.randn(10, 3, 32, 32, device="cuda")).sum().backward()
    """)
    run(script, trace=trace, cuda=ROOMY)
    assert (
        "its weights might change" in whyoom("whatif", trace, "--image-side", 64, status=2).stderr
    )
