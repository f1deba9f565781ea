"""`whyoom now PID`. Before Python 3.14 these go through gdb, and from then on through
`sys.remote_exec` with no gdb in sight. `./run matrix` has such a Python."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import virtual_gpu
from harness import CPU, MIB, TESTS, WHYOOM, call, unwrapped
from jobs import get, on_virtual_gpu, started, train

HAS_REMOTE_EXEC = hasattr(sys, "remote_exec")
ROUTE = {"PATH": ""} if HAS_REMOTE_EXEC else {}
SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
pytestmark = [
    pytest.mark.linux,
    pytest.mark.skipif(not (HAS_REMOTE_EXEC or shutil.which("gdb")), reason="it needs gdb"),
    pytest.mark.skipif(
        SCOPE.exists() and int(SCOPE.read_text()) > (2 if os.geteuid() == 0 else 0),
        reason="this system forbids attaching",
    ),
]


@pytest.fixture
def now(tmp_path):
    def now(process, *options, status=0, env=ROUTE):
        done = call(*WHYOOM, "now", process, *options, cwd=tmp_path, env=env)
        assert done.returncode == status, done.stderr
        return unwrapped(done.stderr if status else done.stdout)

    return now


def test_a_training_loop_goes_on_with_the_same_results(write, now, tmp_path):
    script = write("""
        import os, signal, sys, threading

        def train(is_enough):
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout())
            model[0].weight.register_hook(lambda gradient: sum(range(20_000)) and gradient)
            optimizer, table, losses = torch.optim.Adam(model.parameters()), torch.ones(1 << 22), []
            while not is_enough(len(losses)):
                loss = model(torch.randn(8, 64)).square().mean()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
                if len(losses) == 1:
                    print("training", flush=True)
            return losses

        def surroundings():
            return list(globals()), sys.path[:], signal.getsignal(signal.SIGINT), threading.active_count()

        def main():
            train(lambda steps: steps == 1)
            before = surroundings()
            losses = train(lambda _: os.path.exists(sys.argv[1]))
            assert surroundings() == before
            assert losses == train(lambda steps: steps == len(losses))

        main()
    """)
    with started(sys.executable, script, tmp_path / "stop", env=CPU) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["training\n"] * 2
        for _ in range(2):
            assert "`train(): table` tensors 16.0 MiB" in now(job.pid)
        (tmp_path / "stop").touch()
        assert (job.communicate()[1], job.returncode) == ("", 0)
    assert sorted(path.name for path in tmp_path.glob("*.whyoom")) == ["now-2.whyoom", "now.whyoom"]


@pytest.mark.cuda
def test_an_idle_server_answers_and_allocates_nothing(now):
    with on_virtual_gpu("server.py") as job:
        address = f"http://127.0.0.1:{job.stdout.readline().strip()}"
        allocations = [get(f"{address}/embed/{key}") for key in range(30)][-1]
        first = json.loads(now(job.pid, "--format", "json"))["findings"][0]
        assert first["holder"].startswith("cache") and first["bytes"] // MIB == 120
        assert get(f"{address}/allocations") == allocations
        job.terminate()
        assert job.communicate()[1] == ""


@pytest.mark.cuda
def test_a_notebooks_idle_kernel_answers_and_goes_on(now):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(env=os.environ | virtual_gpu.environment())

    def execute(code):
        outputs = []
        reply = client.execute_interactive(code, output_hook=outputs.append, timeout=120)
        assert reply["content"]["status"] == "ok"
        return "".join(one["content"].get("text", "") for one in outputs)

    try:
        execute("import torch; images = torch.empty(1 << 26, device='cuda')")
        assert "`images` tensors 256 MiB" in now(manager.provisioner.pid)
        assert execute("del images; print(torch.cuda.memory_allocated())") == "0\n"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.cuda
def test_one_that_waits_for_input_is_woken_by_gdb_and_refusals_change_nothing(now):
    with on_virtual_gpu("leaking.py") as job:
        train(job, 20)
        job.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, job.pid, os.WSTOPPED)
        assert "it is stopped" in now(job.pid, status=2)
        job.send_signal(signal.SIGCONT)
        if not HAS_REMOTE_EXEC:
            assert "Install gdb" in now(job.pid, status=2, env={"PATH": ""})
        if shutil.which("gdb"):
            assert "`outputs` tensors 76.0 MiB" in now(job.pid, env={})
        assert job.communicate("5\n") == ("25\n", "")


def test_one_that_is_stuck_in_a_call_is_left_as_it_was(write, now):
    script = write("""
        import re, signal, sys

        def wake(*_):
            raise TimeoutError

        signal.signal(signal.SIGUSR1, wake)
        print("stuck", flush=True)
        try:
            re.match("(a*)*b", "a" * 100)
        except TimeoutError:
            sum(number for number in range(10_000_000))
        print("whyoom" in sys.modules)
    """)
    if HAS_REMOTE_EXEC:
        pytest.skip("a regular expression looks for signals, and so for remote scripts")
    with started(sys.executable, script, env=CPU) as job:
        job.stdout.readline()
        assert "did not answer in 15 seconds" in now(job.pid, status=2)
        job.send_signal(signal.SIGUSR1)
        assert job.communicate() == ("False\n", "")


WAITING = """
    import signal, sys, time

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("saved"))
    table = torch.ones(1 << 22)
    print("waiting", flush=True)
    {}
"""
needs_gdb = pytest.mark.skipif(not shutil.which("gdb"), reason="it needs gdb")


@needs_gdb
def test_one_that_waits_for_a_signal_goes_on_waiting(write, now):
    with started(sys.executable, write(WAITING.format("signal.pause()")), env=CPU) as job:
        job.stdout.readline()
        assert "`table` tensors 16.0 MiB" in now(job.pid, env={})
        job.terminate()
        assert job.communicate()[1] == "saved\n"


@needs_gdb
@pytest.mark.parametrize("signalled", ["job", "whyoom"])
def test_a_signal_while_gdb_is_attached_is_not_lost(signalled, write, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    with started(sys.executable, write(WAITING.format("input()")), env=CPU) as job:
        job.stdout.readline()
        threads, env = (
            list(Path(f"/proc/{job.pid}/task").glob("*/status")),
            {"TMPDIR": str(temporary)},
        )
        with started(*WHYOOM, "now", job.pid, cwd=tmp_path, env=env) as asker:
            while any("TracerPid:\t0" in thread.read_text() for thread in threads):
                assert asker.poll() is None
            (job if signalled == "job" else asker).terminate()
            said = asker.communicate()[1]
        if signalled == "whyoom":
            assert "interrupted" in said and not list(temporary.glob("*/request"))
            job.terminate()
        assert (job.wait(30), job.stderr.read()) == (1, "saved\n")


def test_what_is_no_program_of_torchs_is_refused(now):
    with started("sleep", "100") as other:
        assert "no Python that has imported torch" in now(other.pid, status=2)
    assert "no such process" in now(other.pid, status=2)


def test_where_attaching_is_not_permitted_it_says_so(tmp_path):
    """A process that is not dumpable is closed even to its own user."""
    script = """if True:
        import ctypes, os, subprocess, sys
        ctypes.CDLL(None).prctl(4, 0)
        sys.exit(subprocess.call([sys.executable, "-m", "whyoom", "now", str(os.getpid())]))
    """
    done = call(sys.executable, TESTS / "machines.py", "user", sys.executable, "-c", script)
    assert done.returncode == 2 and "does not permit attaching" in done.stderr
