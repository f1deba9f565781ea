"""What is shared has the same findings, fits its limit, and holds nothing private."""

import base64
import os
import re

import pytest
import stories
import trace_file
from harness import CPU, ask, problems, whyoom

PRIVATE = ["zebulon", "gpu-box-17", "hunter2", "patients", "clinic"]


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
        "scans = []\n"
        "for _ in range(20):\n"
        "    scans.append(load('/data/patients/a.npy', r'C:\\Users\\zebulon\\patients', 'verbatim'))\n"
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
    inside = re.search(rb"whyoom1\.([^.]*)\.end", content)[1].replace(b"\n", b"")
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
        ([], ["tumour_net", "scans", "verbatim"]),
        (["--no-source"], ["tumour_net", "scans"]),
        (["--anonymize"], []),
    ],
)
def test_redaction(name, options, left, private, tmp_path):
    assert "Not shared" in whyoom("share", private, "-o", tmp_path / name, *options).stderr
    text = unpacked(tmp_path / name)
    words = [*PRIVATE, "pytest-of", "tumour_net", "scans", "verbatim"]
    assert [word for word in words if word.encode() in text] == left
    (finding,) = problems(ask("report", tmp_path / name))
    assert (finding["kind"], finding["locations"][0]["line"]) == ("tensors-accumulated", 8)


@pytest.mark.cuda
def test_a_thinned_trace_can_be_redacted_further(story, tmp_path):
    whyoom("share", story("tagger"), "-o", tmp_path / "thin.whyoom", "--max-size", "6k")
    whyoom("share", tmp_path / "thin.whyoom", "-o", tmp_path / "bare.whyoom", "--anonymize")
    for word in (b"total_entropy", b"tagger"):
        assert word in unpacked(tmp_path / "thin.whyoom") and word not in unpacked(
            tmp_path / "bare.whyoom"
        )


@pytest.mark.cuda
@pytest.mark.parametrize("name", stories.SETTINGS)
def test_thinning_keeps_the_report(name, story, tmp_path):
    whyoom("share", story(name), "-o", tmp_path / "whole.whyoom")
    whole = ask("report", tmp_path / "whole.whyoom")
    whyoom("site", tmp_path)
    viewer = (tmp_path / "index.html").stat().st_size
    for out, limit in [("post.md", None), ("thin.whyoom", 8000), ("page.html", viewer + 12_000)]:
        whyoom(
            "share", story(name), "-o", tmp_path / out, *(["--max-size", limit] if limit else [])
        )
        assert (tmp_path / out).stat().st_size <= (limit or 29_999)
        assert ask("report", tmp_path / out) == whole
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
    assert thin["levers"][0]["lever"] == whole["levers"][0]["lever"] == "fix graph-retained"
    before, after = ask("diff", tmp_path / "thin.whyoom", story("tagger"))["verdicts"]
    assert before == after
