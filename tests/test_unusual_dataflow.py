"""Where a program's dataflow is unusual, an estimate is right, gives no verdict, or is refused."""

import re

import pytest
from harness import PROGRAMS, ask, whyoom
from projections import true_peak

pytestmark = pytest.mark.cuda

UNUSUAL = PROGRAMS / "unusual.py"


@pytest.mark.parametrize(
    ("arguments", "change"),
    [
        ("spectrogram", "--input-scale 3"),
        ("triplets", "--batch-size 450"),
        ("logits", "--mixed-precision"),
        ("gram", "--input-scale 0.25"),
        ("regression", "--mixed-precision"),
        ("logits --evaluate 3 --evaluation-batch 3", "--batch-size 2"),
        ("logits --evaluate 29", "--batch-size 2"),
    ],
)
def test_the_estimate_follows_the_dataflow(arguments, change, trace):
    program = UNUSUAL, *arguments.split()
    true_peak(program, trace=trace)
    real, answer = true_peak(program, change), ask("whatif", trace, *change.split())
    low, high = answer["peak_allocated_range"]
    assert low <= real <= high
    assert answer["peak_allocated"] == pytest.approx(real, rel=0.02)


def test_a_plan_counts_in_the_batch_size_that_the_user_gives(trace):
    peak = true_peak((UNUSUAL, "gram"), trace=trace)
    answer = ask("whatif", trace, "--recorded-batch-size", 50, "--capacity", peak // 2)
    said = " ".join(change["instruction"] for change in answer["plan"]["changes"])
    batch, steps = re.search(r"batch size of (\d+), divide the loss by (\d+)", said).groups()
    assert int(batch) * int(steps) == 50 and "takes the batch size to be" not in said


@pytest.mark.parametrize(
    ("model", "reason"), [("cell-loop", "loops over the positions"), ("resizing", "a fixed size")]
)
def test_another_length_is_refused_where_tensors_would_not_follow_it(model, reason, trace):
    true_peak((UNUSUAL, model), trace=trace)
    assert reason in whyoom("whatif", trace, "--input-scale", 2, status=2).stderr


def test_a_gradient_in_the_loss_leaves_mixed_precision_without_a_verdict(trace):
    true_peak((UNUSUAL, "penalty"), trace=trace)
    answer = ask("whatif", trace, "--mixed-precision")
    assert answer["verdict"] == "unknown"
    assert any("create_graph=True" in sentence for sentence in answer["assumptions"])
