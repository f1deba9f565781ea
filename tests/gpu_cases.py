"""What whyoom must say of each program in programs/gpu_behaviours.py, on the virtual GPU and on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass, field

from harness import MIB, PROGRAMS, problems

PROGRAM = PROGRAMS / "gpu_behaviours.py"


@dataclass
class Case:
    is_right: Callable[[dict, dict, dict], bool]
    """Of the report, its first device, and torch's counters."""
    settings: dict = field(default_factory=dict)
    """The settings that make the virtual GPU behave so."""
    on_gpu: tuple = ()
    """The arguments that make a real GPU behave so."""


def kinds(report):
    return [finding["kind"] for finding in problems(report)]


def ends_exact(report, gpu, counters):
    """A program that crashed prints its counters too, so it must also have finished."""
    is_exact = all(gpu[key] == counters[key] for key in ("peak_allocated", "peak_reserved"))
    return is_exact and report["ending"] == "finished"


CASES = {
    "refused_workspace": Case(
        lambda report, gpu, counters: (
            report["ending"] == "finished"
            and not kinds(report)
            and gpu["workspaces_refused"] == counters["num_ooms"] > 0
        ),
        {"workspace_mb": 16, "fastest_mb": 9000},
    ),
    "benchmark": Case(
        lambda report, *rest: not kinds(report) and ends_exact(report, *rest),
        {"workspace_mb": 16, "fastest_mb": 3000},
    ),
    "full_before_cublas": Case(
        lambda report, gpu, _: (
            kinds(report) == ["does-not-fit"] and report["ending"] == "out-of-memory"
        ),
        {"cublas_mb": 10},
    ),
    "no_room_for_a_context": Case(
        lambda report, *_: kinds(report) == ["outside-pytorch"],
        {"context_mb": 300, "others_mb": 8100},
        ("--neighbour-leaves", 50),
    ),
    "beside_a_neighbour": Case(
        lambda report, gpu, _: (
            kinds(report) == ["outside-pytorch"]
            and problems(report)[0]["holder"] != "this process, outside PyTorch"
        ),
        {"context_mb": 300, "others_mb": 7000, "namespace": 1},
        ("--neighbour-leaves", 1500),
    ),
    "private_pool": Case(lambda report, *_: kinds(report) == ["private-pools"]),
    "fraction": Case(
        lambda report, gpu, _: (
            kinds(report) == ["does-not-fit"]
            and abs(gpu["allowance"] - 512 * MIB) < MIB
            and "allows 512 MiB" in report["happened"]
        )
    ),
    "late_settings": Case(
        lambda report, *_: (
            report["ending"] == "finished"
            and "expandable_segments:True" in (report["environment"]["allocator"] or "")
        )
    ),
    "side_stream": Case(ends_exact, {"busy": 1}),
    "graph_capture": Case(ends_exact),
}
