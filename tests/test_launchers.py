"""Any command under `whyoom run`, and the files that its processes write."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from harness import CPU, MIB, PROGRAMS, WHYOOM, ask, call, device, whyoom

BY_RANK = """
    import os
    names = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
    rank = int(next(filter(None, map(os.environ.get, names)), 0))
    kept = torch.ones((1 + rank) << 18)
"""
COUNTS_SIGNALS = """
import os, signal, sys, time
received = []
signal.signal(signal.Signals[sys.argv[1]], lambda *_: (received.append(1), time.sleep(0.1)))
print(os.getpid(), flush=True)
sys.stdin.read()
time.sleep(0.3)
print(len(received))
"""


def start(*command, env=None, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    variables = os.environ | CPU | (env or {})
    return subprocess.Popen(map(str, command), env=variables, text=True, **pipes, **options)


def traces(folder):
    return sorted(path.name for path in folder.glob("*.whyoom"))


def peak(trace):
    return device(ask("report", trace), "cpu")["peak_allocated"]


@pytest.mark.parametrize(
    ("how", "name"),
    [("group", "SIGTERM"), ("each", "SIGUSR1"), ("one", "SIGINT"), ("one", "SIGXCPU")],
)
def test_a_signal_arrives_once_however_it_is_sent(how, name, tmp_path):
    (tmp_path / "count.py").write_text(COUNTS_SIGNALS)
    process = start(*WHYOOM, "run", "count.py", name, cwd=tmp_path, start_new_session=True)
    targets = {"group": {-process.pid}, "each": {process.pid, int(process.stdout.readline())}}
    for target in targets.get(how, {process.pid}):
        os.kill(target, signal.Signals[name])
    assert (process.communicate()[0], process.returncode) == ("1\n", 0)


def test_sigkill_leaves_no_orphan(tmp_path):
    (tmp_path / "count.py").write_text(COUNTS_SIGNALS)
    process = start(*WHYOOM, "run", "count.py", "SIGUSR1", cwd=tmp_path)
    process.stdout.readline()
    process.kill()
    assert (process.communicate()[0], process.returncode) == ("", -signal.SIGKILL)


def test_a_command_inherits_the_signals_and_files_that_it_would_without(tmp_path):
    command = ["sh", "-c", "ls /proc/self/fd; exec grep -E 'SigIgn|SigBlk' /proc/self/status"]
    options = {"cwd": tmp_path, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_IGN)}
    done = whyoom("run", *command, **options)
    assert done.stdout == call(*command, **options).stdout
    assert "no process recorded" in done.stderr and os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    "command",
    [["python", "-u", "train.py"], ["bash", "train.sh"], ["train"], ["python", "-I", "train.py"]],
)
def test_any_command_records(command, write, tmp_path):
    script = write(BY_RANK)
    (tmp_path / "train.sh").write_text(
        f"export PYTHONPATH=.\n{sys.executable} train.py\necho after >&2"
    )
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/train").write_text(f"#!{sys.executable}\n{script.read_text()}")
    (tmp_path / "bin/train").chmod(0o755)
    path = os.pathsep.join([str(tmp_path / "bin"), os.path.dirname(sys.executable), os.defpath])
    done = whyoom("run", *command, cwd=tmp_path, env=CPU | {"PATH": path})
    assert done.stderr.split("after")[0].count("wrote train.whyoom") == 1
    assert traces(tmp_path) == ["train.whyoom"] and peak(tmp_path / "train.whyoom") == MIB


def test_the_report_stays_out_of_output_that_a_script_captures(write, tmp_path):
    script = write("print(torch.ones(3).sum().item())")
    command = f'echo "[$({sys.executable} {script} 2>&1)]"'
    done = whyoom("run", "sh", "-c", command, cwd=tmp_path, env=CPU)
    assert done.stdout == "[3.0]\n" and "whyoom: wrote" in done.stderr


@pytest.mark.parametrize(
    ("rank", "size"), [("SLURM_PROCID", "SLURM_NTASKS"), ("PMI_RANK", "PMI_SIZE")]
)
def test_a_launcher_for_each_rank_writes_a_file_for_each_and_none_of_the_last_runs(
    rank, size, write, tmp_path
):
    for stale in ("job.whyoom", "job.rank1.whyoom", "job.rank2.whyoom", "job.process7.whyoom"):
        (tmp_path / stale).write_text("of an earlier run")
    command = [*WHYOOM, "run", "-o", "job.whyoom", write(BY_RANK)]
    ranks = [start(*command, cwd=tmp_path, env={rank: str(n), size: "2"}) for n in range(2)]
    assert all("wrote job.rank" in one.communicate()[1] for one in ranks)
    assert traces(tmp_path) == ["job.rank0.whyoom", "job.rank1.whyoom"]
    assert [peak(tmp_path / name) for name in traces(tmp_path)] == [MIB, 2 * MIB]


@pytest.mark.parametrize(
    "variables", [{"SLURM_NTASKS": "1"}, {"SLURM_NTASKS": "4", "SLURM_TASK_PID": "1"}]
)
def test_a_lone_task_or_a_batch_script_is_no_rank(variables, write, tmp_path):
    env = CPU | variables | {"SLURM_PROCID": "0"}
    whyoom("run", "-o", "job.whyoom", write(BY_RANK), cwd=tmp_path, env=env)
    assert traces(tmp_path) == ["job.whyoom"]


def test_without_a_name_a_rerun_gets_one_that_no_rank_has(write, tmp_path):
    (tmp_path / "train.rank5.whyoom").write_text("of an earlier run")
    whyoom("run", write(BY_RANK), cwd=tmp_path, env=CPU | {"RANK": "0"})
    assert traces(tmp_path) == ["train-2.rank0.whyoom", "train.rank5.whyoom"]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
@pytest.mark.parametrize("is_outside", [False, True])
def test_mpirun_inside_or_outside(is_outside, write, tmp_path):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2]
    record = [*WHYOOM, "run", "-o", "job.whyoom"]
    launchers = [*mpirun, *record] if is_outside else [*record, *mpirun]
    done = call(*launchers, sys.executable, write(BY_RANK), cwd=tmp_path, env=CPU)
    assert done.returncode == 0, done.stderr
    assert traces(tmp_path) == ["job.rank0.whyoom", "job.rank1.whyoom"]
    assert [peak(tmp_path / name) for name in traces(tmp_path)] == [MIB, 2 * MIB]


def test_two_torchrun_agents_are_two_nodes_of_one_job(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = [
            "--nnodes=2",
            "--master-addr=127.0.0.1",
            f"--master-port={free.getsockname()[1]}",
        ]

    def node(number):
        slurm = {"SLURM_PROCID": str(number), "SLURM_NTASKS": "2", "GLOO_SOCKET_IFNAME": "lo"}
        torchrun = ["torchrun", *meeting, f"--node-rank={number}", PROGRAMS / "two_ranks.py"]
        return start(*WHYOOM, "run", "-o", "job.whyoom", *torchrun, cwd=tmp_path, env=slurm)

    for agent in [node(0), node(1)]:
        assert "wrote job.rank" in agent.communicate(timeout=200)[1] and agent.returncode == 0
    assert traces(tmp_path) == ["job.rank0.whyoom", "job.rank1.whyoom"]
    assert ask("report", *traces(tmp_path), cwd=tmp_path)["differing_rank"] == 1


def test_accelerate_launch_leaves_one_trace(write, tmp_path):
    (tmp_path / "accelerate").mkdir()
    whyoom("run", "accelerate", "launch", "--cpu", write(BY_RANK), cwd=tmp_path, env=CPU)
    assert traces(tmp_path) == ["train.whyoom"] and peak(tmp_path / "train.whyoom") == MIB


def test_two_processes_never_share_a_file(write, trace):
    script = write(
        "import sys; kept = torch.ones(int(sys.argv[1]) << 18); print(flush=True); input()"
    )
    first = start(*WHYOOM, "run", "-o", trace, script, 1)
    first.stdout.readline()
    second = whyoom("run", "-o", trace, script, 2, input="\n", env=CPU)
    first.communicate("\n")
    assert "another process is recording" in second.stderr
    assert [peak(trace.with_name(name)) for name in traces(trace.parent)] == [2 * MIB, MIB]


def test_a_spawned_worker_leaves_its_parents_trace_alone(write, tmp_path):
    script = write("""
        import whyoom
        whyoom.start("spawn.whyoom")
        if __name__ == "__main__":
            loader = torch.utils.data.DataLoader(
                torch.ones(64, 8), 8, num_workers=1, multiprocessing_context="spawn")
            model = torch.nn.Linear(8, 1)
            for batch in loader:
                model(batch).sum().backward()
    """)
    assert call(sys.executable, script, cwd=tmp_path, env=CPU).returncode == 0
    assert traces(tmp_path) == ["spawn.whyoom"]
    assert ask("report", tmp_path / "spawn.whyoom")["steps"] == 8


@pytest.mark.parametrize(
    "step",
    [
        "a(x).sum().backward(); first.step(); b(x).sum().backward(); second.step()",
        "sum(a(x).sum() for _ in range(9)).backward(); first.step()",
        "with torch.no_grad(): a(x)",
    ],
)
def test_steps_ends_the_program_after_that_many(step, write, trace):
    script = write(f"""
        a, b = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        first, second = (torch.optim.SGD(one.parameters(), lr=0) for one in (a, b))
        try:
            while True:
                x = torch.randn(4, 8)
                {step}
                print("step")
        finally:
            print("finally")
    """)
    done = whyoom("run", "--steps", 5, "-o", trace, script, env=CPU)
    assert done.stdout.split() == ["step"] * 5 + ["finally"]
    report = ask("report", trace)
    assert (report["steps"], report["complete"]) == (5, True)
