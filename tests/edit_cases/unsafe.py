"""Programs that an edit would harm. Each case has a kind of edit, a holder and a program."""

import textwrap

from edit_cases.programs import (
    AVERAGED,
    BANK,
    CAUGHT,
    EPOCH,
    FROZEN,
    GAN,
    LOADED,
    METER,
    OWNED,
    PASSED_LIST,
    PENALTY,
    RECORDS,
    RETAINING,
    RETURNED,
    ROLLOUT,
    SUM,
    VALIDATION,
    VIEW,
)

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
        RETAINING + "    def later(a):\n        torch.autograd.grad(a, x)\n    later(out)",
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
    "a tuple that a backward call uses": (
        "Detach",
        "log * *",
        RECORDS + "    sum(it[2] for it in log).backward()",
    ),
    "a backward call in a callback": (
        "Detach",
        "log * *",
        RECORDS + "    list(map(lambda it: it[2].backward(), log))",
    ),
    "a returned record that a backward call uses": (
        "Detach",
        "log * 'spread'",
        RETURNED + "    step(x)['spread'].backward()",
    ),
    "a list that its maker trains on": ("Detach", "log *", PASSED_LIST + "    sum(log).backward()"),
    "a list with two names from the start": (
        "Detach",
        "log *",
        PASSED_LIST.replace("log = []", "log = other = []")
        .replace("model(x))", "model(x))  # here")
        .replace("note(rows,", "note(log,")
        .replace("rows.", "log.")
        + "    sum(other).backward()",
    ),
    "a list that is a default": (
        "Detach",
        "log *",
        "kept = []\ndef note(log=kept):\n    log.append(model(x))  # here\nnote()\nsum(kept).backward()",
    ),
    "a list inside another": (
        "Detach",
        "log 'a' *",
        "log, other = {}, []\nlog['a'] = other\nlog['a'].append(model(x))  # here\nsum(other).backward()",
    ),
    "a list that is self": (
        "Detach",
        "self *",
        "class Log(list):\n    def note(self):\n        self.append(model(x))  # here\nlog = Log()\nlog.note()\nsum(log).backward()",
    ),
    "a list among keywords": (
        "Detach",
        "log *",
        "kept = []\ndef note(log):\n    log.append(model(x))  # here\nnote(**{'log': kept})\nsum(kept).backward()",
    ),
    "a module's result that a trainer uses": (
        "Detach",
        "self out",
        "class Net:\n    def forward(self, x):\n        self.out = model(x)  # here\n        return self.out\nTrainer(Net()).train()\nother.backward()",
    ),
    "a tensor that is unpacked": (
        "NoGrad",
        "",
        "out = model(x)\nfirst, second = out  # here\nfirst.backward()",
    ),
    "a view of a module's buffer": (
        "Clone",
        "rows *",
        VIEW
        + "    class Net:\n        def forward(self, x):\n            out = self.buffer.copy_(x)\n            return out",
    ),
    "a row that a backward call uses": ("Detach", "bank", BANK + "    bank.sum().backward()"),
    "a list that a dataclass is given": (
        "Detach",
        "rollout scores *",
        ROLLOUT.replace("Rollout()", "Rollout(kept)") + "    sum(kept).backward()",
    ),
    "an array that is written through": (
        "Clone",
        "rows *",
        VIEW.replace("out[0]", "out[0].numpy()") + "    rows[0].fill(1)",
    ),
    **{
        f"two losses that share {name}": (
            "NoRetainedGraph",
            "",
            GAN.replace("model(torch.randn(4))", shared).replace(".detach()", "")
            + "    scale = nn.Parameter(x)",
        )
        for name, shared in {
            "a result": "model(x)",
            "a method's result": "model.encode(x)",
            "a checkpoint": "torch.utils.checkpoint.checkpoint(model, x)",
            "a weight": "model.weight.exp()",
            "a parameter": "scale.exp()",
            "an input": "torch.randn(4, requires_grad=True).exp()",
        }.items()
    },
    "a property that a backward call uses": (
        "Detach",
        "meter sum",
        METER + "    meter.mean.backward()",
    ),
    "a tensor that an optimizer gets": ("Detach", "total", SUM + "    torch.optim.SGD([total], 1)"),
    "a slice that a backward call uses": (
        "NoGrad",
        "",
        "out = model(x)\nfirst = out[0]  # here\nfirst.backward()",
    ),
    "a tensor that is added to in place": (
        "NoGrad",
        "",
        "total = torch.zeros(1)\ntotal.add_(model(x))  # here\ntotal.backward()",
    ),
    "a trainer's method": (
        "NoGrad",
        "",
        "import transformers\nloop = transformers.Trainer()\nloop.train()  # here",
    ),
    "a view that is changed in its dictionary": (
        "Clone",
        "rows *",
        VIEW.replace("[]", "{}").replace("rows.append(out[0])", "rows[x] = out[0]")
        + "        rows[x] += 1",
    ),
    "a view of a model's weight": ("Clone", "rows *", VIEW.replace("out[0]", "model(x).weight[0]")),
    "a view of what a helper changes": (
        "Clone",
        "rows *",
        "def make(x):\n    out = model(x)\n    kept.last = out\n    return out"
        + textwrap.dedent(VIEW).replace("model(x)", "make(x)")
        + "    kept.last.zero_()",
    ),
    **{
        f"a model whose owner is {name}": (
            "Freeze",
            "pair teacher",
            OWNED + textwrap.indent(use, "    "),
        )
        for name, use in {
            "trained later": "torch.optim.SGD(pair.parameters(), 1)",
            "clipped as a whole": "nn.utils.clip_grad_norm_(pair.parameters(), 1)",
            "given to a library": "learner.fit(pair)",
            "inside another": "both = nn.Sequential(pair)",
            "a base class": "class More(Pair):\n    def all(self):\n        return self.parameters()",
        }.items()
    },
    "a model whose owner lists its weights": (
        "Freeze",
        "pair teacher",
        OWNED.replace(
            "        def forward",
            "        def weights(self):\n            return self.parameters()\n        def forward",
        ),
    ),
    "a loop that collects the weights": (
        "Freeze",
        "teacher",
        AVERAGED + "        trained.append(ours)",
    ),
    "a loop that steps by hand": (
        "Freeze",
        "teacher",
        AVERAGED.replace("theirs.data", "ours.data - ours.grad"),
    ),
    "a frozen encoder with a fast path": (
        "Freeze",
        "teacher",
        FROZEN.replace("nn.Linear(4, 4)", "nn.TransformerEncoder(nn.Linear(4, 4), 2)"),
    ),
    "a debugger that reads the frames": ("ClearFrames", "", CAUGHT + "        pdb.post_mortem()"),
    "frames with a temporary file": ("ClearFrames", "", CAUGHT + "    import tempfile"),
    "a generator that handed the error on": (
        "ClearFrames",
        "",
        CAUGHT
        + "    def jobs():\n        try:\n            work()\n        except Exception as error:\n            yield error",
    ),
    "a gradient of the caller's input": (
        "ResetGradient",
        "",
        PENALTY.replace("(real + fake)", "real"),
    ),
    "a gradient that is returned": ("ResetGradient", "", PENALTY.replace(".norm()", "")),
    "an input that is returned": ("ResetGradient", "", PENALTY.replace("return", "return mixed,")),
    "a gradient that is read after the next backward call": (
        "ResetGradient",
        "",
        PENALTY.replace("return", "slope.norm().backward()\n        return"),
    ),
    "a gradient that adds up": (
        "ResetGradient",
        "",
        "mixed = torch.randn(4)\nfor x in data:\n    model(mixed).backward(create_graph=True)  # here\n    print(mixed.grad.norm())",
    ),
}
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
        LOADED + "    weights = saved['model']\n    train()  # peak\n    print(weights)",
    ),
    "a del of the other name": (
        "Delete",
        "weights *",
        "weights = saved['model']  # here\ntrain()  # peak",
    ),
    "a del of an argument's part": (
        "Delete",
        "weights *",
        "def run(saved):\n    weights = saved['model']  # here\n    train()  # peak",
    ),
    "a del of a name that is assigned twice": (
        "Delete",
        "saved 'model' *",
        LOADED + "    saved = saved['model']\n    train()  # peak",
    ),
    "a del of an open file": (
        "Delete",
        "weights *",
        "file = h5py.File(path)\nweights = file['model']  # here\ntrain()  # peak",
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
    "graphs that are in use": ("NoGradIfSafe", "", VALIDATION + "    out.sum().backward()"),
    "a handler where the module's name is taken": ("ClearFrames", "", CAUGHT + "    traceback = 1"),
}
