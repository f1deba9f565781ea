"""Where a program's dataflow is unusual, an estimate is right, gives no verdict, or is refused."""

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
        ("logits --evaluate", "--batch-size 2"),
    ],
)
def test_the_estimate_follows_the_dataflow(arguments, change, trace):
    program = UNUSUAL, *arguments.split()
    true_peak(program, trace=trace)
    real, answer = true_peak(program, change), ask("whatif", trace, *change.split())
    low, high = answer["peak_allocated_range"]
    assert low <= real <= high
    assert answer["peak_allocated"] == pytest.approx(real, rel=0.01)


def test_a_loop_over_the_positions_is_not_resized(trace):
    true_peak((UNUSUAL, "cell-loop"), trace=trace)
    refusal = whyoom("whatif", trace, "--input-scale", 2, status=2).stderr
    assert "loops over the positions" in refusal


def test_a_gradient_in_the_loss_leaves_mixed_precision_without_a_verdict(trace):
    true_peak((UNUSUAL, "penalty"), trace=trace)
    answer = ask("whatif", trace, "--mixed-precision")
    assert answer["verdict"] == "unknown"
    assert any("create_graph=True" in sentence for sentence in answer["assumptions"])
