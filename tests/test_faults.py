"""However the program or the recorder fails, the one does not harm the other."""

import os
import signal
import subprocess
import time

import pytest
import virtual_gpu
from harness import CPU, MIB, WHYOOM, ask, call, device, problems, run, whyoom

LEAK = """
    import ctypes, os, sys, time
    kept = []
    for _ in range(30):
        kept.append(torch.ones(1 << 18))
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL),
        ("os._exit(3)", 3),
        ("ctypes.string_at(0)", -signal.SIGSEGV),
    ],
)
def test_a_sudden_death_loses_at_most_the_last_second(ending, status, write, trace):
    script = write(f"{LEAK}    time.sleep(1)\n    {ending}")
    done = whyoom("run", "-o", trace, script, env=CPU, status=status)
    report = ask("report", trace)
    assert "incomplete" in done.stderr and not report["complete"]
    assert device(report, "cpu")["allocated_at_end"] == 30 * MIB
    assert problems(report)[0]["holder"] == "kept[*]"


@pytest.mark.parametrize(
    ("number", "send"), [(signal.SIGTERM, os.kill), (signal.SIGINT, os.killpg)]
)
def test_a_running_trace_can_be_read_and_a_signal_ends_it(number, send, write, trace):
    script = write(f"{LEAK}    print('ready', flush=True)\n    time.sleep(200)")
    process = subprocess.Popen(
        [*WHYOOM, "run", "-o", trace, script],
        env=os.environ | CPU,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        assert process.stdout.readline() == "ready\n"
        time.sleep(1)
        running = ask("report", trace)
    finally:
        send(process.pid, number)
    assert "The run was ended with" in process.communicate()[1]
    assert process.returncode == -number
    for report in (running, ask("report", trace)):
        assert (report["complete"], device(report, "cpu")["peak_allocated"]) == (False, 30 * MIB)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))", "could not be written"),
        ("sys.modules['whyoom._search.attribution'].fill = None", "a bug of its own"),
    ],
)
def test_a_failing_recorder_says_so_once_and_training_goes_on(fault, words, write, trace):
    script = write(f"""
        import resource, sys, time
        weight = torch.ones(1000, requires_grad=True)
        time.sleep(0.7)
        {fault}
        for _ in range(100):
            (weight * 2).sum().backward()
            time.sleep(0.01)
        print(weight.grad[0].item())
    """)
    done = whyoom("run", "-o", trace, script, env=CPU)
    assert done.stdout == "200.0\n"
    assert done.stderr.count("recording stopped") == 1 and words in done.stderr
    assert not ask("report", trace)["complete"]


def test_a_full_disk_stops_only_the_recording(write):
    done = whyoom("run", "-o", "/dev/full", write("print(torch.ones(3).sum().item())"), env=CPU)
    assert done.stdout == "3.0\n"
    assert done.stderr.count("No space left") == 1


def test_a_stalled_disk_holds_up_nothing(write, trace):
    script = write("""
        import fcntl, os, random, sys, threading, time, whyoom
        pipe = sys.argv[1] + ".pipe"
        os.mkfifo(pipe)
        reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
        fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, 4096)
        whyoom.start(pipe)
        for _ in range(3):
            for _ in range(20_000):
                torch.empty(random.randrange(1, 9999))
            time.sleep(0.6)
        # Nothing has been read so far, so a recorder that waited for its disk would not get here.
        os.set_blocking(reader, True)
        drain = threading.Thread(target=lambda: open(sys.argv[1], "wb").write(open(reader, "rb").read()))
        drain.start()
        whyoom.stop()
        drain.join()
    """)
    run(script, trace)
    report = ask("report", trace)
    assert trace.stat().st_size > 10 * 4096
    assert (report["complete"], report["events"]) == (True, 120_000)


def test_the_recorders_memory_is_bounded(write, trace):
    live = 200_000
    script = write(f"""
        import re
        kept = [torch.empty(1) for _ in range({live})]
        for index in range(1_500_000):
            torch.empty(1 + index % 700, 1 + index % 499, dtype=torch.uint8)
        print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024)
    """)
    assert run(script, trace=trace).printed() - run(script).printed() < 100e6 + 100 * live
    assert ask("report", trace)["events"] == 3_000_000 + live


HOARD = """
    hoard = []
    while True:
        hoard.append(torch.empty(1 << 24, device="cuda"))
"""


@pytest.mark.cuda
@pytest.mark.parametrize("api", [False, True])
def test_an_uncaught_oom_prints_the_report_under_the_traceback(api, write, trace):
    script = write(f"    import whyoom; whyoom.start({str(trace)!r})" * api + HOARD)
    command = WHYOOM[:1] if api else [*WHYOOM, "run", "-o", trace]
    done = call(*command, script, env=virtual_gpu.environment(mb=1024))
    _, report = done.stderr.split("OutOfMemoryError: CUDA out of memory")
    assert done.returncode == 1
    assert "\nProblem: Tensors pile up" in report and "`hoard[*]`" in report
    assert device(ask("report", trace), "cuda:0")["oom"]["fatal"]


@pytest.mark.cuda
@pytest.mark.parametrize(("handling", "severity"), [("break", "problem"), ("continue", "advice")])
def test_a_caught_oom_is_never_healthy(handling, severity, write, trace):
    script = write(f"""
        weight = torch.ones(1 << 20, device="cuda", requires_grad=True)
        for step in range(20):
            try:
                (weight * 2).sum().backward()
                if step == 10:
                    hog = torch.empty(1 << 17, device="cuda").repeat(4096)
            except torch.cuda.OutOfMemoryError:
                {handling}
    """)
    report = run(script, trace=trace, cuda={"mb": 1024}).report()
    assert (report["verdict"], report["findings"][0]["severity"]) == ("problem", severity)
