"""Which edits the source proves safe. The findings are written out here, so nothing is recorded."""

import json
import textwrap

import pytest
from edit_cases.programs import INFERENCE, LOADED, SUM, TWO_HOLDERS, TWO_MODELS
from edit_cases.safe import SAFE
from edit_cases.unsafe import NO_EDIT, UNSAFE
from whyoom._source.checksum import of_lines
from whyoom._source.edits import engine

START = """\
import torch
from torch import nn
model, criterion = nn.Linear(4, 4), nn.MSELoss()
"""


@pytest.fixture
def edit_for(tmp_path, monkeypatch):
    """Comments mark lines: `here` is the finding's, `caller` called it, `trained` was in a graph
    that backward ran, and `peak` was running at the peak. `holder` is such as `log * 'aux'`."""
    monkeypatch.chdir(tmp_path)

    def edit_for(kind, holder, source, through_graph=False, backward_sites=1, **other_files):
        lines = (START + textwrap.dedent(source)).splitlines(keepends=True)
        (tmp_path / "train.py").write_text("".join(lines))
        for name, text in other_files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))

        def marked(word):
            found = (
                number for number, line in enumerate(lines, 1) if word in line.partition("#")[2]
            )
            return [("train.py", number) for number in found]

        def frames(places):
            return [{"file": file, "line": line, "source": ""} for file, line in places]

        def part(index, name):
            link = (
                "Items"
                if name == "*"
                else "Key"
                if name[0] == "'"
                else "Attribute"
                if index
                else "Root"
            )
            return {"link": link, "name": name.strip("'*")}

        finding = {
            "edit": kind,
            "path": [part(*one) for one in enumerate(holder.split())],
            "is_measured": True,
            "through_graph": through_graph,
            "lines": frames(marked("here")),
            "callers": frames(marked("here") + marked("caller")),
            "peak": marked("peak"),
        }
        request = {
            "only_reads": False,
            "script": "train.py",
            "checksums": {"train.py": of_lines(lines)},
            "findings": [finding],
            "backward_sites": backward_sites,
            "trained_lines": marked("trained"),
            "graph_stacks": [[one] for one in marked("trained")],
        }
        return json.loads(engine.propose(json.dumps(request)))["Ok"]["edits"][0]

    return edit_for


@pytest.mark.parametrize("name", SAFE)
def test_an_edit_that_cannot_change_results_is_safe(name, edit_for):
    *question, added = SAFE[name]
    edit = edit_for(*question)
    assert edit["risk"] == "" and added in "\n".join(edit["after"])


@pytest.mark.parametrize("name", UNSAFE)
def test_an_edit_that_may_change_results_is_not(name, edit_for):
    assert edit_for(*UNSAFE[name])["risk"]


@pytest.mark.parametrize("name", NO_EDIT)
def test_an_edit_that_would_harm_or_do_nothing_is_not_offered(name, edit_for):
    assert edit_for(*NO_EDIT[name]) is None


@pytest.mark.parametrize(
    ("more", "is_safe"),
    [
        ("", True),
        ("import learn2learn", False),
        ("import importlib", False),
        ("from transformers import Seq2SeqTrainer as Loop\nLoop()", False),
        ("torch.func.vjp(model, x)", False),
        ("def later(a):\n    a.backward()", False),
        ("print(x.requires_grad)", False),
        ("exec(code)", False),
    ],
)
def test_a_result_may_go_anywhere_if_nothing_can_use_gradients(more, is_safe, edit_for):
    source = INFERENCE + textwrap.indent(more, "    ")
    assert (edit_for("NoGrad", "", source, backward_sites=0)["risk"] == "") == is_safe


def test_an_edit_leaves_out_what_a_backward_call_uses(edit_for):
    edit = edit_for("Detach", "total", TWO_HOLDERS + "    sum(spreads).backward()")
    assert (edit["after"], edit["risk"]) == (["total += aux.detach()  # here"], "")
    edit = edit_for(
        "NoGrad", "", TWO_MODELS.replace("decoder(code)", "decoder(x)\n        out.backward()")
    )
    assert edit["after"] == ["with torch.no_grad():", "    code = model(x)  # here"]


def test_a_del_goes_after_the_last_use(edit_for):
    edit = edit_for("Delete", "saved 'model' *", LOADED + "    train()  # peak")
    assert (edit["after"], edit["risk"]) == (['first = saved["step"]', "del saved"], "")


def test_a_file_that_never_ran_counts_too(edit_for):
    source = SUM + "    from later import report as finish\n    finish(total)"
    printing, training = (
        f"def report(value):\n    {body}" for body in ("print(value)", "value.backward()")
    )
    assert edit_for("Detach", "total", source, later=printing)["risk"] == ""
    assert "later.py:2" in edit_for("Detach", "total", source, later=training)["risk"]


def test_the_work_does_not_double_with_each_module_or_term(edit_for):
    modules = "".join(
        f"    class Layer{n}(nn.Module):\n        def forward(self, x):\n            return self.inner(x)\n"
        for n in range(30)
    )
    terms = "        if weight:\n            aux = aux + model(x).mean()\n" * 30
    source = (
        SUM.replace("        total +=", terms + "        total +=")
        + modules
        + "    self.inner = nn.ReLU()"
    )
    assert edit_for("Detach", "total", source)["risk"] == ""


def test_no_line_of_a_long_string_is_given_to_the_report(edit_for):
    source = SUM.replace(
        "aux  # here", "1 - model(  # here\n'''\n    secret\n    ''')".replace("\n'''", "\n    '''")
    )
    edit = edit_for("Detach", "total", source)
    assert edit["before"] == edit["after"] == []
