"""The report's first line, and the gate, say how a run ended."""

import signal

import pytest
from harness import CPU, ask, run, whyoom

TRAIN = """
    import os, signal, sys, time
    model = torch.nn.Linear(64, 64)
    for _ in range(12):
        model(torch.ones(8, 64)).sum().backward()
"""


@pytest.mark.parametrize(
    ("ending", "status", "first_line", "is_healthy"),
    [
        ("{}['a']", 1, "The program crashed with KeyError", False),
        ("raise SystemExit(3)", 3, "The program exited with an error", False),
        (
            "time.sleep(1); os.kill(os.getpid(), 9)",
            -signal.SIGKILL,
            "The recording was cut off",
            False,
        ),
        (
            "os.kill(os.getpid(), 15); time.sleep(9)",
            -signal.SIGTERM,
            "No memory problem found",
            True,
        ),
        ("raise KeyboardInterrupt", -signal.SIGINT, "No memory problem found", True),
        (
            "try: os.kill(os.getpid(), 2); time.sleep(9)\n    except KeyboardInterrupt: sys.exit(1)",
            1,
            "No memory problem found",
            True,
        ),
        ("sys.exit(0)", 0, "No memory problem found", True),
    ],
)
def test_a_crash_is_not_healthy_and_a_signal_is_no_damage(
    ending, status, first_line, is_healthy, write, trace
):
    said = whyoom(
        "run",
        "-o",
        trace,
        write(f"{TRAIN}    {ending}"),
        env=CPU,
        status=status,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ).stderr
    report = whyoom("report", trace, "--fail-on", "problem", status=int(not is_healthy)).stdout
    assert report.lstrip().startswith(first_line) and said.count(f"{first_line}") >= 1
    assert (
        (ask("report", trace)["verdict"] == "healthy")
        == is_healthy
        == ("No memory problem" in said)
    )
    assert not is_healthy or not any(
        word in report for word in ("incomplete", "damaged", "cut off")
    )


@pytest.mark.cuda
def test_a_run_that_cut_its_own_batch_says_so(write, trace):
    script = write("""
        model, batch = torch.nn.Linear(1024, 8192).cuda(), 16384
        for _ in range(14):
            try:
                model(torch.ones(batch, 1024, device="cuda")).relu().sum().backward()
            except torch.OutOfMemoryError:
                batch //= 2
    """)
    run(script, trace=trace, cuda={"mb": 500})
    report = whyoom("report", trace, "--fail-on", "problem", status=1).stdout
    assert report.lstrip().startswith("The program ran out of memory twice, and went on")
