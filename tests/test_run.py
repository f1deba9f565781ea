"""`whyoom run` against plain `python`, and the command's errors."""

import json
import os
import sys
import sysconfig
import venv
from pathlib import Path
from subprocess import PIPE

import pytest
import whyoom as package
from harness import CPU, WHYOOM, ask, call, problems, whyoom

MIRROR = """
    import json, sys
    ballast = torch.ones(1000)
    main = sys.modules["__main__"]
    print(json.dumps([sys.argv, __name__, sys.path, main.__file__, sys.stdin.read()]))
    def fail():
        (torch.ones(3, requires_grad=True) * 2).backward(torch.ones(3), inputs=[ballast])
    fail() if "fail" in sys.argv else sys.exit(7)
"""


@pytest.mark.parametrize(
    "program", [["app/train.py", "fail", "-o", "--help", "a b"], ["-m", "app.train", "--capacity"]]
)
def test_a_program_sees_and_does_what_it_would_under_python(program, write, tmp_path):
    write(MIRROR, "app/train.py")
    options = {"cwd": tmp_path, "env": CPU, "input": "typed"}
    plain = call(sys.executable, *program, **options)
    recorded = whyoom("run", *program, status=plain.returncode, **options)
    assert plain.returncode == (1 if "fail" in program else 7)
    assert recorded.stdout == plain.stdout
    assert recorded.stderr.startswith(plain.stderr)
    assert ask("report", tmp_path / "train.whyoom")["complete"]


def test_nothing_is_overwritten_and_a_sitecustomize_still_runs(write, tmp_path):
    script = write("import builtins; print(builtins.customized); torch.ones(9)")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import builtins; builtins.customized = 42")
    (tmp_path / "train.whyoom").write_text("precious")
    done = whyoom("run", script, cwd=tmp_path, env=CPU | {"PYTHONPATH": str(tmp_path / "site")})
    assert done.stdout == "42\n"
    assert "train-2.whyoom" in done.stderr
    assert (tmp_path / "train.whyoom").read_text() == "precious"


def test_a_program_without_torch_leaves_no_file(tmp_path):
    (tmp_path / "plain.py").write_text("print('hello')")
    done = whyoom("run", "plain.py", cwd=tmp_path)
    assert (done.stdout, os.listdir(tmp_path)) == ("hello\n", ["plain.py"])
    assert "import torch" in done.stderr


def one_line(done):
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    return line


@pytest.mark.parametrize("command", ["report", "whatif", "view"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "no such file"),
        (b"", "is empty"),
        (b"name,size\nweights,12\n", "not a whyoom trace"),
        (b"\x89PNG\r\n\x1a\n" + bytes(40), "not a whyoom trace"),
        (b"\x89WHYOOM\n\x03\x00" + bytes(40), "upgrade whyoom"),
        (b"CUDA out of memory. Tried to allocate 2.00 GiB", "whyoom explain"),
    ],
)
def test_a_file_that_cannot_be_read_gets_one_line(command, content, words, trace):
    if content is not None:
        trace.write_bytes(content)
    line = one_line(call(*WHYOOM, command, trace))
    assert words in line and trace.name in line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "absent.py"], "no such script"),
        (["explain", "absent.log"], "no such file"),
        (["run", "-o", "train.py", "train.py"], "would be replaced"),
        (["run", "-o", "absent/run.whyoom", "train.py"], "cannot be written"),
        (["report", "train.py", "--capacity", "lots"], "12GiB"),
        (["report", "train.py", "--capacity", "12"], "add a unit"),
        (["train.py"], "whyoom run SCRIPT"),
        (["convert", "absent.pickle", "-o", "train.py"], "would be replaced"),
        (["whatif", "train.py", "--gpu", "abacus"], "T4"),
        (["explain", "all is well"], "no out-of-memory error"),
    ],
)
def test_a_wrong_command_gets_one_line(arguments, words, write, tmp_path):
    script = write("")
    assert words in one_line(call(*WHYOOM, *arguments, cwd=tmp_path))
    assert script.read_text() == "import torch\n"


def test_a_failed_write_to_stdout_is_an_error(leaky):
    with open("/dev/full", "w") as full:
        done = call(*WHYOOM, "report", leaky, capture_output=False, stdout=full, stderr=PIPE)
    assert done.returncode == 2 and "No space left" in done.stderr


def test_a_dash_is_standard_input(leaky):
    with leaky.open("rb") as source:
        assert ask("report", "-", stdin=source) == ask("report", leaky)


def test_explain_takes_a_file(tmp_path):
    message = "CUDA out of memory. Tried to allocate 2.00 GiB"
    (tmp_path / "my job.log").write_text(f"Traceback\r\n{message}\r\n", encoding="utf-16")
    assert ask("explain", tmp_path / "my job.log") == ask("explain", message)


def test_a_capacity_with_no_unit_gets_a_warning(leaky):
    assert "write 24576MiB" in whyoom("report", leaky, "--capacity", 24576).stderr
    assert whyoom("report", leaky, "--capacity", 1 << 30).stderr == ""


def test_an_absent_device_is_named(leaky):
    line = one_line(call(*WHYOOM, "whatif", leaky, "--device", "cuda:3"))
    assert "nothing on cuda:3; it has cpu" in line


def test_convert_and_diff_drop_no_trace_of_several(leaky, hostile, tmp_path):
    whyoom("share", leaky, hostile, "-o", page := tmp_path / "job.html")
    assert "holds 2 traces" in one_line(call(*WHYOOM, "diff", page, leaky))
    whyoom("convert", page, "-o", tmp_path / "job.whyoom")
    events = [ask("report", path)["events"] for path in sorted(tmp_path.glob("*.whyoom"))]
    assert events == [ask("report", path)["events"] for path in (leaky, hostile)]


def test_site_replaces_only_its_own_files(tmp_path):
    whyoom("site", tmp_path)
    whyoom("site", tmp_path)
    (tmp_path / "index.html").write_text("my home page")
    assert "did not write this" in one_line(call(*WHYOOM, "site", tmp_path))
    assert (tmp_path / "index.html").read_text() == "my home page"


def test_without_torch_traces_open_and_recording_says_why_not(write, leaky, tmp_path):
    venv.create(tmp_path / "bare")
    packages = sysconfig.get_path("purelib", vars={"base": tmp_path / "bare"})
    Path(packages, "whyoom").symlink_to(Path(package.__file__).parent)
    bare = [tmp_path / "bare/bin/python", "-m", "whyoom"]
    assert "torch is not installed" in one_line(call(*bare, "run", write("")))
    assert "not installed" in call(*bare, "doctor").stdout
    assert problems(json.loads(call(*bare, "report", leaky, "--format", "json").stdout))


def test_doctor_says_which_recorder_applies_and_why():
    assert "native hooks" in whyoom("doctor", env=CPU).stdout
    forced = whyoom("doctor", env=CPU | {"WHYOOM_FALLBACK": "1"}).stdout
    assert "memory history, because WHYOOM_FALLBACK is set" in forced


def test_the_demo_reports_its_leak_and_writes_a_page(tmp_path):
    report = whyoom("demo", "-o", tmp_path, env=CPU | {"DISPLAY": "", "BROWSER": ""}).stdout
    assert "confidences.append(confidence.detach())" in report
    assert ask("report", tmp_path / "demo.html") == ask("report", tmp_path / "demo.whyoom")


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completions_know_the_flags(shell):
    assert "recorded-batch-size" in whyoom("completions", shell).stdout
