"""`whyoom fix`: every kind of edit is applied, and the program then reruns."""

import shutil
import subprocess
import sys

import pytest
from harness import CPU, TESTS, ask, call, problems, run, whyoom

RECORD = """\
import torch
model = torch.nn.Linear(64, 4096)
log = []
for i in range(20):
    out = model(torch.randn(64, 64))
    out.exp().mean().backward()
    log.append(dict(step=i, aux=(out * 2).softmax(1).mean()))  # é
print(len(log))
"""
# A script of the exam, what its patch adds, and whether that is safe.
EDITS = [
    ("running_loss_sum", "running_loss += loss.detach()", True),
    ("replay_buffer_graphs", "action.detach()", True),
    ("rnn_hidden_stream", "with torch.no_grad():", True),
    ("validation_without_no_grad", "with torch.no_grad():", True),
    ("cls_view_pins_storage", ".clone()", True),
    ("needless_retain_graph", "loss_g.backward()", True),
    ("checkpoint_kept", "del checkpoint", True),
    ("recursive_closure_cycle", "del visit", True),
    ("reference_model_grad", "self.anchor.requires_grad_(False)", True),
    ("attention_weights_discarded", "need_weights=False", False),
]


def fix(folder, *flags, status=0, **options):
    return whyoom("fix", "t.whyoom", *flags, cwd=folder, env=CPU, status=status, **options)


def recorded(folder, source=RECORD, encoding="utf-8", cuda=None):
    script = folder / "train.py"
    script.write_bytes(source.encode(encoding))
    whyoom("run", "-o", "t.whyoom", "train.py", cwd=folder, env=cuda or CPU)
    return script


@pytest.mark.parametrize(("name", "added", "is_safe"), EDITS, ids=[row[0] for row in EDITS])
def test_an_edit_cures_its_finding(name, added, is_safe, tmp_path):
    script = shutil.copy(TESTS / f"exam/scripts/{name}.py", tmp_path / "train.py")
    before = run(script, trace=tmp_path / "t.whyoom")
    if not is_safe:
        assert "unsafe" in fix(tmp_path, "--apply", status=1).stderr
    assert added in fix(tmp_path, "--apply", *["--unsafe"][is_safe:]).stdout
    after = run(script, trace=tmp_path / "after.whyoom")
    assert before.report()["findings"][0]["kind"] not in [
        one["kind"] for one in after.report()["findings"]
    ]
    assert after.output == before.output or not is_safe


def test_a_script_whose_name_is_in_capitals_gets_its_edit(tmp_path):
    (tmp_path / "TRAIN.PY").write_text(RECORD, encoding="utf-8")
    whyoom("run", "-o", "t.whyoom", "TRAIN.PY", cwd=tmp_path, env=CPU)
    assert ".detach()" in fix(tmp_path).stdout


def test_a_patch_that_cannot_be_written_is_an_error(tmp_path):
    recorded(tmp_path)
    with open("/dev/full", "w") as full:
        done = fix(tmp_path, status=2, capture_output=False, stdout=full, stderr=subprocess.PIPE)
    assert "No space left" in done.stderr


@pytest.mark.cuda
def test_moving_results_to_the_host_is_unsafe_and_works(write, tmp_path):
    script = write("""
        kept = []
        for step in range(20):
            kept.append(torch.ones(1 << 20, device="cuda") * step)
    """)
    run(script, trace=tmp_path / "t.whyoom", cuda={})
    assert "* step).detach().cpu())" in fix(tmp_path, "--apply", "--unsafe").stdout
    report = run(script, trace=tmp_path / "after.whyoom", cuda={}).report()
    assert all(one["device"] == "cpu" for one in problems(report))


@pytest.mark.parametrize(
    ("source", "encoding"),
    [
        (RECORD.replace("\n", "\r\n").replace("    ", "\t"), "utf-8-sig"),
        ("# coding: latin-1\n" + RECORD.rstrip(), "latin-1"),
    ],
    ids=["windows", "latin-1"],
)
def test_git_takes_the_patch_and_only_the_edit_changes(source, encoding, tmp_path):
    script = recorded(tmp_path, source, encoding)
    edited = source.replace(".softmax(1).mean()", ".softmax(1).mean().detach()").encode(encoding)
    subprocess.run(
        ["git", "apply"], input=fix(tmp_path, text=False).stdout, cwd=tmp_path, check=True
    )
    assert script.read_bytes() == edited
    script.write_bytes(source.encode(encoding))
    fix(tmp_path, "--apply", text=False)
    assert script.read_bytes() == edited and call(sys.executable, script).stdout == "20\n"
    assert (
        ".mean().detach()" in whyoom("report", tmp_path / "t.whyoom").stdout.partition("+ log")[2]
    )


def test_nothing_is_written_or_run_on_a_traces_word(tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    script = recorded(theirs, RECORD + "open('ran', 'a').write('x')\n")
    source = script.read_text()
    (ours := tmp_path / "ours").mkdir()
    shutil.copy(theirs / "t.whyoom", ours)
    (ours / "train.py").symlink_to(script)
    assert "no edit to offer" in fix(ours, "--apply", status=1).stderr
    asked = fix(theirs, "--verify", "--apply", input="\n", status=2).stderr
    assert "python ./train.py" in asked and "nothing was run" in asked
    assert script.read_text() == source and (theirs / "ran").read_text() == "x"
    script.write_text(source + "# later\n")
    assert "has changed since the recording" in fix(theirs, "--apply", status=2).stderr


def test_verifying_measures_the_saving_and_leaves_the_files_alone(tmp_path):
    script = recorded(tmp_path, RECORD + "open('ran', 'a').write('x')\n")
    source = script.read_text()
    said = fix(tmp_path, "--verify", "--steps", 50, input="y\n").stderr
    assert "passed. The finding is gone" in said
    assert "20 loss values and 2 weight tensors" in said
    assert float(said.partition("a saving of ")[2].split()[0]) > 15
    assert script.read_text() == source and (tmp_path / "ran").read_text() == "x"


def test_verifying_keeps_only_the_edits_that_pass(tmp_path):
    source = RECORD.replace("log = []", "log, rows = [], []").replace("print(len(log))\n", "")
    source += """\
    buffer = torch.zeros(1024, 512)
    rows.append(buffer[0])
    buffer += 1
print(torch.stack(rows).sum().item())
"""
    script = recorded(tmp_path, source)
    assert "+ rows" not in whyoom("report", tmp_path / "t.whyoom").stdout
    done = fix(tmp_path, "--verify", "--unsafe", "--apply", "--yes", "--steps", 50)
    failure = next(line for line in done.stderr.splitlines() if "not verified" in line)
    assert (
        ".clone()" in failure and "prints `0.0` in place of" in failure and "saving" not in failure
    )
    assert ".detach()" in script.read_text() and ".clone()" not in script.read_text() + done.stdout


def test_an_epoch_that_also_trains_is_edited_at_its_caller_in_the_report_too(tmp_path):
    source = """\
import torch
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
def run_epoch(train):
    for _ in range(6):
        loss = model(torch.ones(2048, 256)).mean()
        if train:
            loss.backward()
for _ in range(3):
    run_epoch(True)
    run_epoch(False)
"""
    recorded(tmp_path, source)
    finding = next(
        one
        for one in ask("report", tmp_path / "t.whyoom")["findings"]
        if one["kind"] == "grad-in-eval"
    )
    assert finding["locations"][0]["line"] == 10
    assert finding["edit"]["after"] == "with torch.no_grad():\n    run_epoch(False)"
    assert "+        run_epoch(False)" in fix(tmp_path).stdout
