"""Which edits the source proves safe. The findings are written out here, so nothing is recorded."""

import json
import textwrap

import pytest
from whyoom._source.checksum import of_lines
from whyoom._source.edits import engine

START = """\
import torch
from torch import nn
model, criterion = nn.Linear(4, 4), nn.MSELoss()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
"""


@pytest.fixture
def edit_for(tmp_path, monkeypatch):
    """Comments mark lines: `here` is the finding's, `caller` called it, `trained` was in a graph
    that backward ran, and `peak` was running at the peak. `holder` is such as `log * 'aux'`."""
    monkeypatch.chdir(tmp_path)

    def edit_for(kind, holder, source, through_graph=False, **other_files):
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
            "backward_sites": 1,
            "trained_lines": marked("trained"),
            "graph_stacks": [[one] for one in marked("trained")],
        }
        return json.loads(engine.propose(json.dumps(request)))["Ok"]["edits"][0]

    return edit_for


SUM = """
    total = 0
    for x in data:
        loss = criterion(model(x), x)  # trained
        loss.backward()
        aux = model(2 * x).mean()
        total += aux  # here
"""
EPOCH = """
    def run_epoch(train):
        total = 0
        for x in data:
            loss = criterion(model(x), x)  # here, trained
            if train:
                loss.backward()
            total += loss.item()
        return total
    run_epoch(True)  # trained
"""
VALIDATION = """
    for x in data:
        out = model(x)  # trained
        criterion(out, x).backward()
    for x in data:
        out = model(x)  # here
        print(criterion(out, x).item())
"""
VIEW = """
    rows = []
    for x in data:
        out = model(x)
        rows.append(out[0])  # here
"""
RETAINING = """
    for x in data:
        out = model(x)  # trained
        loss = criterion(out, x)
        loss.backward(retain_graph=True)  # here
"""
FROZEN = """
    teacher = nn.Linear(4, 4)  # here
    teacher.eval()
    criterion(model(x), teacher(x)).backward()
"""
SAFE = {
    "a sum that is printed": (
        "Detach",
        "total",
        SUM + "    print(f'{total / 3:.2f}')",
        "aux.detach()",
    ),
    "a sum that is returned and logged": (
        "Detach",
        "total",
        "\n    def epoch():"
        + textwrap.indent(SUM, "    ")
        + "        return total\n    writer.add_scalar('a', epoch())",
        "aux.detach()",
    ),
    "a value that may be a number": (
        "Detach",
        "total",
        SUM.replace("aux  #", "score(x)  #")
        + "    def score(x):\n        return model(x).mean() if x.any() else 0.0",
        "no_grad",
    ),
    "a shared epoch, at its caller": (
        "NoGrad",
        "",
        EPOCH + "    print(run_epoch(False))  # caller",
        "    print(run_epoch(False))",
    ),
    "a name that training uses too": ("NoGrad", "", VALIDATION, "no_grad"),
    "a view that is only read": (
        "Clone",
        "rows *",
        VIEW + "    print(torch.stack(rows).sum())",
        "out[0].clone()",
    ),
    "a graph of one round": ("NoRetainedGraph", "loss", RETAINING, "loss.backward()"),
    "a model that is only called": ("Freeze", "teacher", FROZEN, "requires_grad_(False)"),
}
LATER_BACKWARD = {
    "directly": "total.backward()",
    "through a sum": "(loss + total / 2).backward()",
    "through a list": "parts = []\nparts.append(total)\ntorch.stack(parts).sum().backward()",
    "through a function": "def finish(a, b):\n    (a + b).backward()\nfinish(1, b=total)",
    "through a global": "def finish():\n    total.backward()",
    "through an attribute": "state.kept = total\nother.kept.backward()",
    "through a module": "criterion(total, x).backward()",
    "through a library": "learner.adapt(total)",
    "through autograd": "torch.autograd.grad(total, x)",
    "through a hook's result": "def training_step(self):\n    return total",
    "through globals()": "run(globals())",
}
UNSAFE = {
    "a backward call behind partial": (
        "Detach",
        "total",
        SUM
        + "    def finish(a, b):\n        b.backward()\n    later = partial(finish, 1)\n    later(total)",
    ),
    "a loss that may be skipped as a number": (
        "Detach",
        "log *",
        "log = []\nfor x in data:\n    loss = model(x) if x.any() else 0\n    log.append(loss)  # here\n    if not loss:\n        continue\n    loss.backward()",
    ),
    "a state that may be a tuple": (
        "Detach",
        "log *",
        "log = []\nout, state = model(x)\nlog.append(state)  # here",
    ),
    "a hook on an activation": (
        "NoGrad",
        "",
        VALIDATION
        + "    class Net:\n        def forward(self, x):\n            x.register_hook(print)",
    ),
    "an encoder with a fast path": (
        "NoGrad",
        "",
        VALIDATION + "    other = nn.TransformerEncoder(layer, 2)",
    ),
    "a tensor that a library writes to": (
        "Clone",
        "rows *",
        VIEW + "        torch.optim.SGD([out], 1)",
    ),
    "a graph that only some rounds make": (
        "NoRetainedGraph",
        "loss",
        RETAINING.replace("out = model", "if first:\n            out = model"),
    ),
    "a model with another's weights": (
        "Freeze",
        "teacher",
        FROZEN.replace("nn.Linear(4, 4)", "nn.Sequential(model[0])"),
    ),
    "a model before a checkpoint": (
        "Freeze",
        "teacher",
        FROZEN + "    checkpoint(model, teacher(x))",
    ),
    "an object with a finalizer": (
        "Delete",
        "hook out",
        "class Hook:\n    def __del__(self): ...\nhook = Hook()  # here\ntrain()  # peak",
    ),
    **{
        f"a backward call {name}": ("Detach", "total", SUM + textwrap.indent(later, "    "))
        for name, later in LATER_BACKWARD.items()
    },
    "a list with another name": (
        "Detach",
        "log *",
        "def step(log, x):\n    log.append(model(x))  # here",
    ),
    "a stored value that may be a number": (
        "Detach",
        "log *",
        "log = []\nvalue = model(x) if x.any() else 0\nlog.append(value)  # here",
    ),
    "a caller that may train": ("NoGrad", "", EPOCH + "    run_epoch(epoch > 5)  # caller"),
    "a caller that trains by default": (
        "NoGrad",
        "",
        EPOCH.replace("(train):", "(train=True):") + "    run_epoch()  # caller",
    ),
    "a result that a later backward call uses": (
        "NoGrad",
        "",
        VALIDATION + "    out.sum().backward()",
    ),
    "a forward pass that takes gradients": (
        "NoGrad",
        "",
        VALIDATION
        + "    class Net:\n        def forward(self, x):\n            return torch.autograd.grad(x, x)",
    ),
    "a state that training carries on": (
        "NoGrad",
        "",
        VALIDATION
        + "    class Net:\n        def forward(self, x):\n            self.h = self.h + x\n            return self.h",
    ),
    "under autocast": (
        "NoGrad",
        "",
        "ctx = torch.autocast('cuda')\nwith ctx:\n    out = model(x)  # here\n    train()",
    ),
    "a library's loop": ("NoGrad", "", "trainer = Trainer()\ntrainer.train()  # here"),
    "a tensor that is filled later": ("Clone", "rows *", VIEW + "        out[:] = 1"),
    "a tensor that is filled under another name": (
        "Clone",
        "rows *",
        VIEW + "        flat = out.view(-1)\n        flat.add_(1)",
    ),
    "a view that is written through": ("Clone", "rows *", VIEW + "    rows[0] += 1"),
    "a view of an argument": (
        "Clone",
        "rows *",
        "rows = []\ndef keep(x):\n    rows.append(x[0])  # here",
    ),
    "a second backward call": (
        "NoRetainedGraph",
        "loss",
        RETAINING + "    def later(a):\n        torch.autograd.grad(a, x)",
    ),
    "a graph from before the loop": (
        "NoRetainedGraph",
        "loss",
        "\n    target = model(y)" + RETAINING.replace("out, x", "out, target if late else x"),
    ),
    "a state from the last round": (
        "NoRetainedGraph",
        "loss",
        "\n    out = 0" + RETAINING.replace("model(x)", "model(x + out)"),
    ),
    "a model that an optimizer gets later": (
        "Freeze",
        "teacher",
        FROZEN + "    optimizer.add_param_group({'params': teacher.parameters()})",
    ),
    "a model inside another": (
        "Freeze",
        "net teacher",
        "class Net(nn.Module):\n    def __init__(self):\n        self.teacher = nn.Linear(4, 4)  # here",
    ),
}
LOADED = """
    saved = torch.load(path)  # here
    model.load_state_dict(saved["model"])
    first = saved["step"]
"""
NO_EDIT = {
    "a del of what an object keeps": (
        "Delete",
        "saved 'model' *",
        LOADED + "    resumer = Resumer(saved)\n    train()  # peak",
    ),
    "a line that trains, with no caller": ("NoGrad", "", EPOCH),
    "a del after the peak": (
        "Delete",
        "saved 'model' *",
        LOADED + "    train()  # peak\n    print(saved['step'])",
    ),
    "a del with no known peak": ("Delete", "saved 'model' *", LOADED),
    "a del that leaves another name": (
        "Delete",
        "saved 'model' *",
        LOADED + "    weights = saved['model']\n    train()  # peak",
    ),
    "a del of the other name": (
        "Delete",
        "weights *",
        "weights = saved['model']  # here\ntrain()  # peak",
    ),
    "a del of a function": (
        "Delete",
        "main x",
        "def main():\n    x, y = load()  # here\n    train()  # peak\nmain()",
    ),
    "a del before a deferred use": (
        "Delete",
        "saved *",
        LOADED + "    later = lambda: saved\n    train()  # peak",
    ),
}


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
