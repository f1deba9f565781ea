"""At the recorded size, the allocator's model gives the real allocator's peaks to the byte."""

import pytest
from harness import PROGRAMS, ask, run

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "settings",
    ["", "expandable_segments:True", "max_split_size_mb:32", "roundup_power2_divisions:4"],
)
def test_random_allocations(settings, seed, trace):
    done = run(
        PROGRAMS / "random_allocations.py",
        seed,
        trace=trace,
        cuda={"mb": 100_000},
        allocator=settings,
    )
    projected = ask("whatif", trace)
    assert {key: projected[key] for key in done.printed()} == done.printed()
