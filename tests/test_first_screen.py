"""A report's figures agree, whatever capacity it is judged against. `test_diagnosis.py` and
`test_stories.py` check the same of their traces."""

import random

import agreement
import pytest
from harness import TESTS, ask, run, unwrapped, whyoom

FIXTURES = sorted(TESTS.glob("fixtures/v*/*.*"))


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_fixtures_figures_agree_at_any_capacity(path):
    agreement.check(path)
    peak, seeded = ask("report", path)["devices"][0]["peak_allocated"], random.Random(path.name)
    for share in (seeded.uniform(0.1, 0.99), seeded.uniform(1.01, 3)):
        agreement.check(path, "--capacity", int(share * peak))


@pytest.mark.parametrize(
    "sentence",
    [
        "Its tensors took 11.3 GiB and it asked for 2.38 GiB more, which makes 14.7 GiB.",
        "The device has 14.6 GiB, less 240 MiB outside PyTorch, which leaves 13.1 GiB.",
        "The program needs 13.7 GiB on cuda:0. The device has 14.4 GiB.",
        "1.00 MiB a step over 10 steps, 9.00 MiB in all",
        "line\n" * 25,
    ],
)
def test_the_check_finds_a_disagreement(sentence):
    assert len(list(agreement.disagreements(sentence))) == 1


@pytest.mark.cuda
def test_an_oom_counts_the_gaps_and_the_programs_own_limit(write, trace):
    script = write("""
        torch.cuda.set_per_process_memory_fraction(0.5)
        whole = torch.empty(400 << 20, dtype=torch.uint8, device="cuda")
        del whole
        kept = torch.empty(300 << 20, dtype=torch.uint8, device="cuda")
        torch.empty(150 << 20, dtype=torch.uint8, device="cuda")
    """)
    run(script, trace=trace, cuda={"mb": 1000})
    agreement.check(trace)
    screen = unwrapped(agreement.first_screen(whyoom("report", trace).stdout))
    assert "took 300 MiB and it asked for 150 MiB more, which makes 450 MiB" in screen
    assert "allows 500 MiB, less 100 MiB in gaps between tensors, which leaves 400 MiB" in screen
