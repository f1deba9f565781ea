"""Loops over samples or pieces make more tensors, and not larger ones."""

import pytest
from harness import ask, run, whyoom

pytestmark = pytest.mark.cuda

SCRIPT = """
    import sys
    batch, length = map(int, sys.argv[1:])
    embed, head = torch.nn.Embedding(5000, 64).cuda(), torch.nn.Linear(64, 5000).cuda()
    for _ in range(6):
        hidden = embed(torch.zeros(batch, length, dtype=torch.long, device="cuda"))
        sum(head(part).log_softmax(-1).sum() for part in {}).backward()
    print(torch.cuda.max_memory_allocated())
"""


def test_the_range_allows_for_a_loop_over_samples(write, trace):
    script = write(SCRIPT.format("hidden"))
    run(script, 7, 500, trace=trace, cuda={})
    low, high = ask("whatif", trace, "--batch-size", 70)["peak_allocated_range"]
    assert low <= run(script, 70, 500, cuda={}).printed() <= high


def test_another_length_is_refused_for_a_loop_over_pieces(write, trace):
    run(write(SCRIPT.format("hidden.split(128, 1)")), 7, 512, trace=trace, cuda={})
    assert "loops over the positions" in whyoom("whatif", trace, "--seq-len", 256, status=2).stderr
