"""Scripts with a known cause, each with its fixed twin, and healthy look-alikes.

The expected causes are model-labelled. In `cases/`, lines to change end in `# cause`.
"""

import json
import multiprocessing
import platform
import re
import sys
from importlib.util import find_spec

import agreement
import pytest
from harness import ONLY_OPERATORS, TESTS, device, marked_lines, problems, run
from whyoom._search.tensor_info import READS_SAVED

CASES = {
    "history_dict": ("graph-retained", "self.history['val'][*]"),
    "running_statistic": ("graph-retained", "average"),
    "comprehension": ("graph-retained", "predict(): scores[*]"),
    "meter": ("graph-retained", "losses.sum"),
    "retained_hidden_state": ("graph-retained", "hidden"),
    "hook_features": ("tensors-accumulated", "captured[*]"),
    "cached_method": ("tensors-accumulated", "encode"),
    "kept_exceptions": ("tensors-accumulated", "failures[*]"),
    "slice_of_logits": ("tensors-accumulated", "finals[*]"),
    "tables_per_fold": ("tensors-accumulated", "results[*]"),
    "parent_link": ("reference-cycle", "Result"),
    "inference_with_grad": ("grad-in-eval", "prediction"),
    "smoothed_features": ("graph-retained", "smooth"),
    "hook_on_output": ("reference-cycle", "hook(<lambda>)"),
    "lingering_output": ("carry-over", "logits"),
    "resumed_with_adam": ("carry-over", "weights"),
    "crowded_scene": ("spike", ""),
}
HEALTHY = sorted(path.stem for path in (TESTS / "cases").glob("ok_*.py"))
EXAM = json.loads((TESTS / "exam/cases.json").read_text())


def kinds(report):
    return {finding["kind"] for finding in problems(report)}


@pytest.mark.parametrize("name", CASES)
def test_the_first_finding_has_the_cause_the_holder_and_the_line(name, trace):
    script, (kind, holder) = TESTS / "cases" / f"{name}.py", CASES[name]
    first = problems(run(script, trace=trace).report())[0]
    assert first["kind"] == kind
    assert holder in (first["holder"] or "")
    assert first["locations"][0]["line"] in marked_lines(script)


@pytest.mark.parametrize("name", CASES)
def test_the_fixed_twin_is_quiet(name, trace):
    report = run(TESTS / "cases" / f"{name}.py", "--fixed", trace=trace).report()
    # Predictions that are kept on purpose still grow, at a fraction of the rate.
    assert kinds(report) <= ({"tensors-accumulated"} if name == "slice_of_logits" else set())


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_look_alike_is_told_so(name, trace):
    report = run(TESTS / "cases" / f"{name}.py", trace=trace).report()
    assert (problems(report), report["verdict"]) == ([], "healthy")


def exam_script(name):
    """`./run matrix` installs torch alone."""
    script = TESTS / "exam/scripts" / f"{name}.py"
    source = script.read_text()
    for library in re.findall(r"^(?:from|import) (\w+)", source, re.MULTILINE):
        if find_spec(library) is None:
            pytest.skip(f"needs {library}")
    if name == "worker_copy_on_read" and multiprocessing.get_start_method() != "fork":
        pytest.skip("only a forked worker shares its parent's pages")
    if name == "ok_lightning_epoch_metrics" and platform.machine() == "aarch64":
        pytest.xfail("ARM's convolutions need less, so that the epoch's metric counts as a spike")
    return script


# The cases whose saving is compared with what the fixed script saves.
PRICED = {
    "reference_model_grad",
    "checkpointing_inactive",
    "prefill_all_logits",
    "attention_weights_discarded",
    "console_rerun_traceback",
    "broadcast_square_loss",
    "dataset_on_device",
    "encoders_outlive_helper",
    "fsdp_deferred_sync",
}


@pytest.mark.parametrize("case", EXAM, ids=lambda case: case["name"])
def test_the_exam(case, trace):
    if "host-leak" in case["kinds"] and sys.platform == "darwin":
        pytest.skip("a Mac's own memory is not read")
    script = exam_script(case["name"])
    capacity = ["--capacity", case["capacity"]] if "capacity" in case else []
    report = run(script, trace=trace).report(*capacity)
    agreement.check(trace, *capacity)
    found = problems(report)
    if not case["kinds"]:
        assert found == []
        return
    assert found[0]["kind"] in case["kinds"]
    if not READS_SAVED:  # Such a torch cannot say whose graph has saved a block.
        return
    assert len(found) <= 2
    assert not case.get("all") or {one["kind"] for one in found} == set(case["kinds"])
    assert found[0]["locations"][0]["line"] in case["lines"]
    names = re.findall(r"\w+", found[0]["holder"] or "")
    assert case["holder"] is None or set(case["holder"].split("|")) & set(names)
    fixed = run(script, "--fixed", trace=trace).report(*capacity)
    assert kinds(fixed) <= set(case.get("fixed_may_have", []))
    if case["name"] in PRICED:
        saved = device(report, "cpu")["peak_allocated"] - device(fixed, "cpu")["peak_allocated"]
        assert max(one["saves"] or 0 for one in report["findings"]) == pytest.approx(
            saved, rel=0.15
        )


@pytest.mark.parametrize(
    ("script", "steps", "training", "epochs"),
    [
        ("exam/scripts/vae_validation_sum.py", 90, 60, 10),
        ("exam/scripts/validation_without_no_grad.py", 35, 20, 5),
        ("exam/scripts/ok_gradient_accumulation.py", 68, 68, 1),
        ("exam/scripts/rnn_hidden_stream.py", 100, 0, 0),
        ("cases/ok_two_optimizers.py", 45, 45, None),
        ("cases/ok_policy_gradient.py", 10, 10, 1),
        ("cases/ok_epoch_metric.py", 80, 40, 4),
    ],
)
def test_steps_and_epochs_are_found_unaided(script, steps, training, epochs, trace):
    report = run(TESTS / script, trace=trace).report()
    assert (report["steps"], report["training_steps"]) == (steps, training)
    assert epochs in (None, report["epochs"])


@pytest.mark.parametrize(("keeps", "verdict"), [(True, "unknown"), (False, "healthy")])
def test_two_steps_are_healthy_only_if_they_leave_nothing(keeps, verdict, write, trace):
    script = write(f"""
        model, kept = torch.nn.Linear(8, 8), []
        for _ in range(2):
            model(torch.randn(400, 8)).sum().backward()
            kept += [torch.ones(1000)] * {keeps}
    """)
    assert run(script, trace=trace).report()["verdict"] == verdict


def test_a_loop_of_one_allocation_has_steps_too(write, trace):
    script = write("""
        kept = []
        for _ in range(20):
            kept.append(torch.empty(1 << 18))
    """)
    (finding,) = problems(run(script, trace=trace).report())
    assert (finding["holder"], finding["bytes_per_step"]) == ("kept[*]", 1 << 20)


def test_a_detached_copy_of_a_slice_is_no_unused_graph(write, trace):
    script = write("""
        model, kept = torch.nn.Linear(16, 4096), []
        for _ in range(60):
            output = model(torch.randn(32, 16))
            output.sum().backward()
            kept.append(output[:16].detach().clone())
    """)
    found = run(script, trace=trace).report()["findings"]
    assert [finding["kind"] for finding in found] == ["tensors-accumulated"]


@pytest.mark.cuda
@pytest.mark.parametrize(("has_grad", "expected"), [(False, []), (True, ["grad-in-eval"])])
def test_the_weights_that_autocast_casts_are_no_unused_graph(has_grad, expected, write, trace):
    script = write(f"""
        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(12))).cuda()
        for step in range(6):
            with torch.autocast("cuda"):
                model(torch.randn(8, 4096, device="cuda")).sum().backward()
        for step in range(6):
            with torch.set_grad_enabled({has_grad}), torch.autocast("cuda"):
                model(torch.randn(8, 4096, device="cuda"))
    """)
    found = run(script, trace=trace, cuda={}).report()["findings"]
    assert [one["kind"] for one in found if one["kind"] == "grad-in-eval"] == expected


def test_a_spike_does_not_hide_a_slow_leak(write, trace):
    script = write("""
        weight, kept = torch.ones(1 << 18, requires_grad=True), []
        for step in range(200):
            (weight * torch.ones(40 if step == 150 else 1, 1 << 18)).sum().backward()
            kept.append(torch.ones(1 << 11))
    """)
    assert kinds(run(script, trace=trace).report()) == {"spike", "tensors-accumulated"}


@pytest.mark.skipif(ONLY_OPERATORS, reason="an error that the program catches is not seen")
def test_the_request_that_killed_the_run_comes_before_a_small_leak(write, trace):
    script = write("""
        weight, kept = torch.ones(1 << 17, requires_grad=True), []
        for _ in range(20):
            weight.sum().backward()
            kept.append(weight.detach() * 2)
        try:
            torch.empty(10**14)  # cause
        except RuntimeError:
            pass
    """)
    first, second = problems(run(script, trace=trace).report())
    assert (first["kind"], second["kind"]) == ("does-not-fit", "tensors-accumulated")
    assert first["locations"][0]["line"] in marked_lines(script)
