"""`whyoom watch`, and the early warning of `whyoom run`."""

import os
import re
import signal
import time

import pytest
from harness import MIB, TESTS, WHYOOM, ask, call, problems, run, unwrapped, whyoom
from jobs import get, on_virtual_gpu, read_until, started, train, wait_until
from terminal import Terminal

pytestmark = pytest.mark.linux


@pytest.mark.cuda
def test_a_leak_is_told_once_in_time_and_a_log_ends_with_the_report(trace):
    with (
        on_virtual_gpu("leaking.py", "run", "-o", trace) as job,
        started(*WHYOOM, "watch", trace) as watch,
    ):
        train(job, 120)
        warning = read_until(job.stderr, "warning:")
        assert "`outputs[*]` keeps 4.00 MiB more in each step, at `leaking.py:18`" in warning
        forecast = re.search(r"cuda:0 is full in about \d+ \w+, at step (\d+)", warning)
        log = read_until(watch.stdout, "If it goes on like this")
        assert "running, peak" in log and "(tensors-accumulated), held by `outputs[*]`" in log
        _, rest = job.communicate("1000\n")
        log += watch.stdout.read()
        assert "warning:" not in rest and watch.wait() == 0
    report = ask("report", trace)
    assert int(forecast[1]) == pytest.approx(report["steps"], rel=0.15)
    assert "ran out of memory, peak" in log and log.endswith(whyoom("report", trace).stdout)


@pytest.mark.cuda
def test_the_screen_shows_each_rank_and_gives_the_terminal_back(tmp_path):
    name, terminal = tmp_path / "job.whyoom", Terminal(120, 40)
    ranks = [{"RANK": str(rank), "WORLD_SIZE": "2"} for rank in (0, 1)]
    with (
        on_virtual_gpu("leaking.py", "run", "-o", name, env=ranks[0]) as first,
        on_virtual_gpu("leaking.py", "run", "-o", name, env=ranks[1]) as second,
        terminal.watching(name) as watch,
    ):
        train(first, 1)
        train(second, 90)
        terminal.wait_for(r"rank 1  running, 90 steps")
        for part in (
            r"cuda:0 is full in about \d+ \w+, at step",
            r"rank 0 +running +\d+.* MiB +Unknown",
            r"> rank 1 +running +\d+ MiB +\d+ \w+ +Tensors pile up",
            r"■ parameters +■ optimizer state .*■ leaked",
            r"3\d\d MiB outputs\[\*\]",
            r"Line: `leaking.py:18`",
        ):
            terminal.wait_for(part)
        rows = terminal.screen.buffer.values()
        leaked = [
            sum(row[x].fg == "d75f00" and row[x].data == "█" for row in rows) for x in (40, 75, 115)
        ]
        assert leaked[0] < leaked[1] < leaked[2]
        os.write(terminal.outer, b"\x1b[A")
        terminal.wait_for("rank 0  running, 1 step")
        for size in [(1, 1), (12, 5), (80, 24)]:
            terminal.resize(*size)
            time.sleep(0.2)
        terminal.wait_for("Largest holders")
        assert terminal.is_raw()
        os.write(terminal.outer, b"q")
        wait_until(lambda: terminal.text() and watch.poll() is not None)
        assert watch.returncode == 0 and not terminal.is_raw()
        train(first, 1)


def test_names_stay_text_on_the_screen_and_a_signal_gives_the_terminal_back(hostile, trace):
    trace.write_bytes(hostile.read_bytes()[:-1])  # It has no ending, and has just been written.
    terminal = Terminal(200, 50)
    with terminal.watching(trace) as watch:
        terminal.wait_for("running.*(.*\n)*.*Largest holders")
        watch.send_signal(signal.SIGTERM)
        wait_until(lambda: terminal.text() and watch.poll() is not None)
    assert watch.returncode == 143 and not terminal.is_raw()
    assert b"onerror" in terminal.output and b"\x1b[2J|" not in terminal.output


@pytest.mark.cuda
def test_a_servers_growth_is_given_by_the_request_and_by_the_hour(trace):
    with on_virtual_gpu("server.py", "run", "-o", trace) as job:
        address = f"http://127.0.0.1:{job.stdout.readline().strip()}/embed"
        get(f"{address}/0")
        start = time.monotonic()
        for key in range(1, 61):
            time.sleep(0.05)
            get(f"{address}/{key}")
        hourly = 60 * 3600 / (time.monotonic() - start)
        warning = read_until(job.stderr, "warning:")
        job.terminate()
        report = unwrapped(job.stderr.read())
    sentence = (
        r"That is 4.00 MiB a request, and \d+ GiB an hour at the recorded [\d,]+ requests an hour"
    )
    assert "`cache[*]`" in warning and re.search(sentence, warning) and re.search(sentence, report)
    leak = problems(ask("report", trace))[0]
    assert leak["bytes_per_hour"] == pytest.approx(4 * MIB * hourly, rel=0.5)


@pytest.mark.parametrize("name", ["v1/recorded", "v2/recorded", "v2/thinned"])
def test_a_trace_that_has_ended_gets_its_report(name):
    path = TESTS / f"fixtures/{name}.whyoom"
    assert whyoom("watch", path).stdout.endswith(whyoom("report", path).stdout)


def test_a_rank_that_never_recorded_is_not_waited_for(tmp_path):
    (tmp_path / "job.rank0.whyoom").write_bytes(
        (TESTS / "fixtures/v2/recorded.whyoom").read_bytes()
    )
    (tmp_path / "job.rank1.whyoom").touch()
    assert "What a helper will ask" in whyoom("watch", tmp_path / "job.whyoom").stdout


def test_a_new_run_does_not_leave_the_earlier_one_to_be_watched(trace):
    trace.write_bytes((TESTS / "fixtures/v2/recorded.whyoom").read_bytes())
    assert whyoom("run", "-o", trace, "wc", "-c", trace).stdout.split()[0] == "0"


@pytest.mark.parametrize("command", [["watch"], ["view", "--follow"]], ids=" ".join)
def test_what_cannot_be_followed_is_refused(command, tmp_path):
    os.mkfifo(tmp_path / "pipe.whyoom")
    for path, cause in [
        (TESTS / "fixtures/v2/post.md", "only a .whyoom file"),
        (tmp_path / "pipe.whyoom", "only a .whyoom file"),
        (tmp_path, "this is a folder"),
    ]:
        done = call(*WHYOOM, *command, path)
        assert done.returncode == 2 and cause in done.stderr


SERVING = """
    import contextlib, http.server, socket, sys

    calls, requests = map(int, sys.argv[1:])
    model, seen = torch.nn.Linear(1024, 1024).cuda().requires_grad_(False), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            image = torch.empty(1024, 1024, device="cuda")
            for _ in range(calls):
                model(image)
            seen.append(image)

    for _ in range(requests):
        ours, theirs = socket.socketpair()
        theirs.send(b"GET / HTTP/1.0\\n\\n")
        with contextlib.suppress(torch.OutOfMemoryError):
            Handler(ours, None, None)
"""


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("calls", "requests", "rate"),
    [(1, 70, "4.00 MiB a request"), (4, 20, "1.0\\d MiB a step")],
    ids=["out of memory", "several calls"],
)
def test_steps_are_called_requests_only_if_each_is_one(calls, requests, rate, write, trace):
    report = run(write(SERVING), calls, requests, trace=trace, cuda={"mb": 256}).report()
    leak = problems(report)[0]
    assert leak["holder"] == "seen[*]" and re.search(rate, leak["summary"])


@pytest.mark.cuda
@pytest.mark.parametrize(("limit", "count"), [(100, 0), (100_000, 1)])
def test_a_bounded_buffer_is_a_problem_only_if_it_will_not_fit(limit, count, write, trace):
    script = write(f"""
        import collections
        model, memory = torch.nn.Linear(1024, 1024).cuda(), collections.deque(maxlen={limit})
        for _ in range(40):
            memory.append(torch.randn(1024, 1024, device="cuda"))
            model(memory[len(memory) // 2]).sum().backward()
    """)
    found = problems(run(script, trace=trace, cuda={"mb": 1024}).report())
    assert ["Lower its `maxlen`" in it["fix"] for it in found] == [True] * count
