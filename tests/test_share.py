"""What is shared has the same findings, fits its limit, and holds nothing private."""

import base64
import os
import pickle
import re

import pytest
import stories
import trace_file
from harness import CPU, ask, problems, run, whyoom

PRIVATE = [
    "zebulon",
    "gpu-box-17",
    "hunter2",
    "patients",
    "clinic",
    "verbatim",
    "Roe_Jane",
    "10.2.3.4",
    "inside",
]


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    script = tmp_path_factory.mktemp("private") / "home/zebulon/clinic/tumour_net.py"
    script.parent.mkdir(parents=True)
    script.write_text(
        "import platform\n"
        "platform.node = lambda: 'gpu-box-17.example.org'\n"
        "import torch, whyoom\n"
        "whyoom.mark('zebulon on gpu-box-17')\n"
        "def load(*where): return torch.ones(1 << 18)\n"
        "scans = {'val': [], 'Roe_' + 'Jane': [torch.ones(1 << 19)]}\n"
        "for _ in range(20):\n"
        "    scans['val'].append(load('/data/patients/a.npy', 'verbatim'))  # at 10.2.3.4\n"
        "print(f'''\n"
        "key=inside, n={len(load())}\n"
        "''')\n"
    )
    trace = script.with_name("run.whyoom")
    whyoom("run", "-o", trace, script, "--token", "hunter2", env=CPU | {"LOGNAME": "zebulon"})
    return trace


def unpacked(path):
    """All the text of a shared file: what a reader sees, and what is inside its trace."""
    content = path.read_bytes()
    if path.suffix == ".whyoom":
        return trace_file.facts(content)
    if path.suffix == ".html":
        inside = re.search(rb'<script type="application/x-whyoom">([^<]*)', content)[1]
        return trace_file.facts(base64.b64decode(inside))
    inside = re.search(rb"whyoom1\.([^.]*)\.", content)[1].replace(b"\n", b"")
    return content.partition(b"whyoom1.")[0] + trace_file.facts(
        base64.urlsafe_b64decode(inside + b"==")
    )


def test_an_unshared_trace_does_hold_the_private_words(private, tmp_path):
    whyoom("convert", private, "-o", tmp_path / "plain.whyoom")
    assert all(word.encode() in unpacked(tmp_path / "plain.whyoom") for word in PRIVATE)


@pytest.mark.parametrize("name", ["out.md", "out.html", "out.whyoom"])
@pytest.mark.parametrize(
    ("options", "left"),
    [
        ([], ["tumour_net", "scans", "append"]),
        (["--no-source"], ["tumour_net", "scans"]),
        (["--anonymize"], []),
    ],
)
def test_redaction(name, options, left, private, tmp_path):
    assert "Not shared" in whyoom("share", private, "-o", tmp_path / name, *options).stderr
    text = unpacked(tmp_path / name)
    words = [*PRIVATE, "pytest-of", "tumour_net", "scans", "append"]
    assert [word for word in words if word.encode() in text] == left
    (finding,) = problems(ask("report", tmp_path / name))
    assert (finding["kind"], finding["locations"][0]["line"]) == ("tensors-accumulated", 8)
    assert (finding["holder"] == "scans['val'][*]") == bool(left)


def test_a_key_that_serves_as_a_name_is_shared_only_if_the_source_spells_it(write, trace, tmp_path):
    script = write("""
        import types
        names = ["Roe_" + "Jane", "shared"]
        heads = torch.nn.ModuleDict({name: torch.nn.Linear(512, 512) for name in names})
        logs = types.SimpleNamespace(**{"Doe_" + "John": []})
        for _ in range(12):
            sum(head(heads.shared(torch.ones(512))) for head in heads.values()).sum().backward()
            next(iter(vars(logs).values())).append(torch.ones(1 << 18))
    """)
    run(script, trace=trace)
    whyoom("convert", trace, "-o", tmp_path / "plain.whyoom")
    whyoom("share", trace, "-o", tmp_path / "out.whyoom", "--no-source")
    words = [b"Roe_Jane", b"Doe_John", b"heads.shared"]
    assert [word in unpacked(tmp_path / "plain.whyoom") for word in words] == [True, True, True]
    assert [word in unpacked(tmp_path / "out.whyoom") for word in words] == [False, False, True]


@pytest.mark.cuda
def test_a_thinned_trace_can_be_redacted_further(story, tmp_path):
    whyoom("share", story("tagger"), "-o", tmp_path / "thin.whyoom", "--max-size", "6k")
    whyoom("share", tmp_path / "thin.whyoom", "-o", tmp_path / "bare.whyoom", "--anonymize")
    for word in (b"total_entropy", b"tagger"):
        assert word in unpacked(tmp_path / "thin.whyoom") and word not in unpacked(
            tmp_path / "bare.whyoom"
        )


def without_plan(report):
    """And without the Fix line that is taken from it."""
    findings = [
        one | {"fix": None} if one["kind"] == "does-not-fit" else one for one in report["findings"]
    ]
    return report | {"plan": None, "findings": findings}


@pytest.mark.cuda
@pytest.mark.parametrize("name", stories.SETTINGS)
def test_thinning_keeps_the_report(name, story, tmp_path):
    whyoom("share", story(name), "-o", tmp_path / "whole.whyoom")
    whole = ask("report", tmp_path / "whole.whyoom")
    whyoom("share", story(name), "-o", tmp_path / "whole.html")
    viewer = (tmp_path / "whole.html").stat().st_size - (
        tmp_path / "whole.whyoom"
    ).stat().st_size * 4 // 3
    for out, limit in [("post.md", None), ("thin.whyoom", 8500), ("page.html", viewer + 12_000)]:
        size = ["--max-size", limit] if limit else []
        said = whyoom("share", story(name), "-o", tmp_path / out, *size).stderr
        assert (tmp_path / out).stat().st_size <= (limit or 29_999)
        report = ask("report", tmp_path / out)
        assert without_plan(report) == without_plan(whole)
        assert report == whole or (limit and "wider ranges" in said)
    assert whole["findings"][0]["summary"] in (tmp_path / "post.md").read_text()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["share", "in.whyoom", "-o", "link.whyoom"], "would be replaced"),
        (["convert", "in.whyoom", "-o", "./in.whyoom"], "would be replaced"),
        (["view", "in.whyoom", "-o", "in.whyoom"], "would be replaced"),
        (["share", "in.whyoom", "-o", "old.html", "--max-size", "100k"], "allow a larger size"),
        (["convert", "in.whyoom", "-o", "old.html"], "ends in .whyoom"),
        (["share", "in.whyoom", "-o", "out.pdf"], ".md, .html or .whyoom"),
    ],
)
def test_a_refusal_changes_no_file(command, words, leaky, tmp_path):
    (tmp_path / "in.whyoom").write_bytes(leaky.read_bytes())
    (tmp_path / "old.html").write_text("precious")
    os.link(tmp_path / "in.whyoom", tmp_path / "link.whyoom")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert words in whyoom(*command, cwd=tmp_path, status=2).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_strangers_text_stays_text(hostile):
    assert "\x1b" not in whyoom("report", hostile).stdout
    markdown = whyoom("report", hostile, "--format", "markdown").stdout
    outside_code = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", markdown)
    assert "<img" in markdown and "<" not in outside_code and "](" not in outside_code


def test_an_output_that_is_a_link_or_a_pipe_is_written_through(leaky, tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "link").symlink_to("real")
    whyoom("convert", leaky, "-o", tmp_path / "link")
    piped = whyoom("convert", leaky, "-o", "/dev/stdout", text=False).stdout
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_bytes() == piped


@pytest.mark.cuda
def test_a_thinned_trace_still_knows_its_leak_and_its_oom(story, tmp_path):
    whyoom("share", story("tagger"), "-o", tmp_path / "thin.whyoom", "--max-size", "48k")
    thin, whole = ask("whatif", tmp_path / "thin.whyoom"), ask("whatif", story("tagger"))
    assert thin["fits"] is whole["fits"] is False
    assert thin["levers"][0]["lever"] == whole["levers"][0]["lever"] == "fix=graph-retained"
    before, after = ask("diff", tmp_path / "thin.whyoom", story("tagger"))["verdicts"]
    assert before == after


@pytest.mark.cuda
@pytest.mark.parametrize("name", stories.SETTINGS)
def test_what_if_from_a_post_is_the_whole_traces(name, story, tmp_path):
    said = whyoom("share", story(name), "-o", tmp_path / "post.md").stderr
    assert "What if gives the same answers" in said
    remedy = [] if name == "diffusion" else ["--optimizer", "sgd"]  # It does not train.
    for question in ([], ["--batch-size", 3, "--gpu", "A100-40GB", *remedy]):
        post, whole = (
            ask("whatif", file, *question) for file in (tmp_path / "post.md", story(name))
        )
        assert post == whole


def test_paths_addresses_tokens_and_arguments_leave_lines_marks_and_keys(write, tmp_path):
    script = write("""
        import sys, whyoom
        def load(*where): return torch.ones(1 << 18)
        client = sys.argv[2]
        whyoom.mark(f"data:/srv/oncology/a [/srv/radiology/b] for {client}")
        kept = {client: []}
        for _ in range(20):
            kept[client].append(load("s3://wards/x", "cohorts/a.csv", "hf_qW3rT7yU1iO9pA5sD2fG8h"))
    """)
    trace = run(script, "--client", "zetacorp", trace=tmp_path / "run.whyoom").trace
    whyoom("convert", trace, "-o", tmp_path / "plain.whyoom")
    preview = whyoom("share", trace, "--preview").stdout
    whyoom("share", trace, "-o", tmp_path / "post.md")
    for word in ("oncology", "radiology", "zetacorp", "wards", "cohorts", "qW3rT7"):
        assert word.encode() in unpacked(tmp_path / "plain.whyoom")
        assert word.encode() not in unpacked(tmp_path / "post.md") and word not in preview
    assert "kept[client].append(load(" in preview


def test_a_user_called_adam_or_max_leaves_torch_its_names(write, tmp_path):
    script = write("""
        weight = torch.nn.Parameter(torch.ones(512, 512))
        optimizer, kept = torch.optim.Adam([weight]), []
        for _ in range(20):
            weight.sum().backward()
            optimizer.step()
            kept.append(torch.max(weight.detach(), weight.grad))
    """)
    for user in ("adam", "max"):
        trace = tmp_path / f"{user}.whyoom"
        whyoom("run", "-o", trace, script, env=CPU | {"LOGNAME": user})
        preview = whyoom("share", trace, "--preview").stdout
        assert "torch.max(" in preview and "torch/optim/adam.py" in preview


def test_anonymizing_replaces_a_private_packages_names(tmp_path):
    packages = "/opt/env/lib/python3.11/site-packages"
    frames = [
        {"filename": f"{packages}/torch/nn/modules/linear.py", "name": "forward", "line": 9},
        {"filename": f"{packages}/acme_ranker/tower.py", "name": "secret_score", "line": 3},
    ]
    events = [
        {"action": action, "addr": 1 << 30, "size": 1 << 22, "stream": 0, "frames": frames}
        for action in ("segment_alloc", "alloc")
    ]
    snapshot = tmp_path / "snapshot.pickle"
    snapshot.write_bytes(pickle.dumps({"segments": [], "device_traces": [events]}))
    whyoom("share", snapshot, "--anonymize", "-o", tmp_path / "out.whyoom")
    words = [b"acme", b"tower", b"secret", b"linear.py"]
    assert [word for word in words if word in unpacked(tmp_path / "out.whyoom")] == [b"linear.py"]


def test_anonymizing_keeps_a_finding_that_rests_on_a_functions_name(write, trace, tmp_path):
    script = write("""
        model = torch.nn.Linear(900, 900)
        torch.save(model.state_dict(), __file__ + ".pt")
        def _load(path): return torch.load(path, weights_only=True)
        weights = _load(__file__ + ".pt")
        model.load_state_dict(weights)
        for _ in range(10):
            model(torch.randn(8, 900)).sum().backward()
    """)
    run(script, trace=trace)
    whyoom("share", trace, "--anonymize", "-o", tmp_path / "out.whyoom")
    before, after = (
        [(one["kind"], one["severity"]) for one in ask("report", file)["findings"]]
        for file in (trace, tmp_path / "out.whyoom")
    )
    assert before == after != []
