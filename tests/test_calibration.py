"""The GPU check and its comparison. A virtual GPU with known differences stands for the real one."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import virtual_gpu
from calibration import archive, cases, checks
from calibration.runner import OutOfTime, Runner, default_environment
from calibration.sweep import sweep
from calibration.twin import Twin
from gpu_cases import CASES
from harness import CPU, MIB, TESTS, ask, call

CHECK = [sys.executable, TESTS / "gpu_check.py"]
ERRORS = [sys.executable, TESTS / "gpu_errors.py"]
WITHOUT_SANDBOX = [sys.executable, TESTS / "machines.py", "no-namespaces,no-landlock"]
WORKSPACE_MB, CONTEXT_MB = 500, 123
MACHINE = {
    "gpu": "NVIDIA A100 of another kind",
    "capability": "8.0",
    "multiprocessors": 108,
    "capacity": 80_000 * MIB,
    "held_by_others": None,
    "is_virtual": False,
    "torch": "2.11.0",
}
EMPTY_RESULTS = {"machine": MACHINE, "seconds": 1, "checks": {}, "sweeps": {}}


def script(folder, source):
    """Unlike the fixture `write`, it does not import torch."""
    (folder / "script.py").write_text(source)
    return folder / "script.py"


def columns(printed, start):
    """Of the first line of a table that starts so."""
    line = next(line for line in printed.splitlines() if line.startswith(f"  {start}"))
    return re.split(r"\s{2,}", line.strip())


@pytest.mark.cuda
def test_the_errors_are_the_differences_between_the_measured_gpu_and_its_twin(tmp_path):
    names = "sweep-context", "sweep-convolution", "rehearsal-unet3d"
    env = virtual_gpu.environment(mb=8192, workspace_mb=WORKSPACE_MB, context_mb=CONTEXT_MB)
    checked = call(*WITHOUT_SANDBOX, *CHECK, tmp_path, *names, env=env)
    assert checked.returncode == 1 and "2 passed, 1 failed" in checked.stdout, checked
    assert [file.name for file in tmp_path.iterdir()] == [archive.NAME]
    assert "rehearsal-unet3d/virtual.whyoom" in zipfile.ZipFile(tmp_path / archive.NAME).namelist()
    rows = archive.read(tmp_path / archive.NAME)["sweeps"]["sweep-convolution"]
    assert {row["outcome"] for row in rows} == {"measured", "out of memory"}

    compared = call(*ERRORS, tmp_path / archive.NAME, env=CPU)
    assert compared.returncode == 0, compared.stderr
    printed = compared.stdout
    assert "made on a virtual GPU" in printed
    _, sizes, close, real, virtual, under, over = columns(printed, "3x3, half, channels first")
    assert (close, under, over) == ("0", f"-{WORKSPACE_MB}.0", "+0.0")
    real, virtual = (float(total.replace(",", "")) for total in (real, virtual))
    assert real - virtual == pytest.approx(int(sizes) * WORKSPACE_MB, abs=1)
    assert re.search(rf"Worst cases\n +-{WORKSPACE_MB}\.0 .*workspace +input \[", printed)
    assert re.search(r"\d  out of memory +out of memory +input \[", printed)
    assumed = next(card["context"] for card in ask("gpus") if card["name"] == "H100") / MIB
    assert columns(printed, "cuFFT")[1::3] == [f"{CONTEXT_MB}.0", f"{assumed - CONTEXT_MB:+,.1f}"]
    error = columns(printed, "unet3d")[3]
    assert float(error.removesuffix("%")) < -5
    _, outcome, note = columns(printed, "rehearsal-unet3d")
    assert outcome == "failed" and note.startswith(error)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_check_that_is_ended_leaves_an_archive_of_what_it_has(ending, tmp_path):
    source = f"""
import gpu_check
gpu_check.describe_machine = lambda runner, log: log.touch() or {MACHINE}
gpu_check.all_checks = lambda: [
    ("quick", lambda job: gpu_check.Result("passed", ""), 1),
    ("slow", lambda job: job.run("sleep", 30), 1),
]
gpu_check.main()
"""
    command = [sys.executable, script(tmp_path, source), tmp_path]
    env = os.environ | {"PYTHONPATH": str(TESTS), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as check:
        assert "quick: passed" in check.stdout.readline()
        check.send_signal(ending)
        assert ("Wrote" in check.stdout.read()) == (ending == signal.SIGTERM)
    results = archive.read(tmp_path / archive.NAME)["checks"]
    assert [result["outcome"] for result in results.values()] == ["passed", "out of time"]


def test_programs_start_together_and_take_turns(tmp_path):
    source = "import time; print(time.time()); input(); print(time.time()); time.sleep(0.4); print(time.time())"
    command, runner = [sys.executable, script(tmp_path, source)], Runner(60)
    with ThreadPoolExecutor(3) as pool:
        ended = pool.map(lambda name: runner.run(command, tmp_path / f"{name}.log", 60), "abc")
    times = [[float(word) for word in one.stdout.split()] for one in ended]
    started, began, finished = zip(*sorted(times, key=lambda one: one[1]), strict=True)
    assert finished[0] <= began[1] and finished[1] <= began[2]
    assert started[2] < finished[1]


def test_the_deadline_ends_a_program_and_its_children(tmp_path):
    beat = tmp_path / "beat"
    command = ["sh", "-c", f"echo said; while true; do echo >>{beat}; sleep 0.02; done & wait"]
    with pytest.raises(OutOfTime):
        Runner(0.5).run(command, tmp_path / "output.log", limit=60)
    beats = beat.read_text()
    time.sleep(0.1)
    assert beat.read_text() == beats
    assert "\nsaid\n" in (tmp_path / "output.log").read_text()


def test_a_sweep_outlives_a_crash_and_keeps_its_rows_when_time_runs_out(tmp_path):
    source = """
import json, os, sys, time
for case in json.load(open(sys.argv[1])):
    {"crashes": os.abort, "hangs": lambda: time.sleep(60)}.get(case["group"], int)()
    print(json.dumps(case | {"outcome": "measured"}), file=open(sys.argv[2], "a"), flush=True)
"""
    groups = ["fine", "crashes", "fine", "hangs", "fine"]
    listed, program = [cases.case("fft", group) for group in groups], script(tmp_path, source)
    rows = sweep(listed, Runner(60), tmp_path, 2, default_environment(), program)
    assert [row["group"] for row in rows] == groups
    outcomes = ["measured", "crashed", "measured", "not run", "not run"]
    assert [row["outcome"] for row in rows] == outcomes


@pytest.mark.cuda
def test_each_other_family_is_measured(tmp_path):
    lstm = cases.rnns()[0]
    length, batch, _ = lstm["arguments"]["input"]
    output_bytes = 4 * length * batch * lstm["arguments"]["hidden"]
    inverse = next(case for case in cases.ffts() if case["group"].startswith("irfft"))
    listed = [lstm, inverse, cases.attentions()[0], cases.solvers()[0]]
    rows = sweep(listed, Runner(120), tmp_path, 120, os.environ | virtual_gpu.environment())
    assert [(row["outcome"], row["detail"]) for row in rows] == [("measured", "")] * len(listed)
    calls = rows[0]["calls"]
    assert calls["inference"]["kept"] == 0 and calls["forward"]["kept"] > output_bytes
    assert calls["forward"]["allocations"].count(output_bytes) >= 1
    # torch copies the input of an inverse real transform, since cuFFT overwrites it.
    signals, length = inverse["arguments"]["input"]
    assert rows[1]["calls"]["forward"]["workspace"] >= 8 * signals * length


def test_a_behaviour_that_did_not_happen_does_not_pass():
    def passes(name, ending, refused):
        gpu = {"workspaces_refused": refused, "peak_allocated": 1, "peak_reserved": 2}
        report = {"ending": ending, "findings": []}
        return CASES[name].is_right(report, gpu, gpu | {"num_ooms": refused})

    assert passes("refused_workspace", "finished", 1)
    assert not passes("refused_workspace", "finished", 0)
    assert passes("benchmark", "finished", 0) and not passes("benchmark", "exception", 0)


def test_a_healthy_exam_script_that_crashes_does_not_pass():
    class Crashing(checks.Job):
        def record(self, *_, **__):
            return {"ending": "exception", "findings": []}, ""

    job = Crashing(runner=None, machine=MACHINE, folder=None, limit=0)
    assert checks.exam({"name": "ok_bounded_replay", "kinds": []}, job).outcome == "failed"


def test_a_card_that_the_table_lacks_gets_the_most_similar_twin():
    twin = Twin.of(MACHINE)
    assert (twin.card["name"], twin.capacity) == ("A100-80GB", MACHINE["capacity"])


def test_the_archive_leaves_out_the_largest_files_to_stay_small(tmp_path):
    files = {name: tmp_path / name for name in ("large", "medium", "small")}
    for file, size in zip(files.values(), (9 * MIB, 8 * MIB, 10), strict=True):
        file.write_bytes(random.randbytes(size))
    archive.write(tmp_path / "a.zip", EMPTY_RESULTS, files)
    packed = zipfile.ZipFile(tmp_path / "a.zip")
    assert packed.namelist() == ["results.json", "small", "medium", "left-out.txt"]
    assert packed.read("left-out.txt") == b"large"


def results_with(**changes):
    header = {"format": archive.FORMAT, "version": archive.VERSION}
    return {"results.json": json.dumps(header | EMPTY_RESULTS | changes)}


@pytest.mark.parametrize(
    ("members", "complaint"),
    [
        ({"other.txt": ""}, "it has no results.json"),
        ({"results.json": "{"}, "or it is damaged"),
        ({"results.json": "[1]"}, "is another program's"),
        (results_with(version=2), "has version 2"),
        (results_with(machine=MACHINE | {"capability": "new"}), "`machine` in its"),
        (results_with(sweeps={"sweep-fft": [{"family": "fft"}]}), "`sweeps` in its"),
    ],
)
def test_a_foreign_or_damaged_archive_is_refused(members, complaint, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as packed:
        for name, text in members.items():
            packed.writestr(name, text)
    with pytest.raises(archive.BadArchive, match=complaint):
        archive.read(tmp_path / "a.zip")


def test_the_commands_say_what_is_wrong_with_their_arguments(tmp_path):
    archive.write(tmp_path / "cut.zip", EMPTY_RESULTS, {})
    os.truncate(tmp_path / "cut.zip", 100)
    for command, complaint in [
        ([*ERRORS, tmp_path / "cut.zip"], "or it is damaged"),
        ([*ERRORS, tmp_path / "absent.zip"], "No such file"),
        ([*CHECK, tmp_path, "swep"], "no check starts with swep"),
        ([*CHECK, tmp_path / "cut.zip"], "cannot write in"),
    ]:
        done = call(*command)
        assert done.returncode != 0 and complaint in done.stderr and "Traceback" not in done.stderr
