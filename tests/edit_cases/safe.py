"""Each case has a kind of edit, a holder, a program, and text that its safe edit must have."""

import textwrap

from edit_cases.programs import (
    AVERAGED,
    BANK,
    CAUGHT,
    EPOCH,
    FROZEN,
    GAN,
    METER,
    OWNED,
    PASSED_LIST,
    PENALTY,
    RECORDS,
    RETAINING,
    RETURNED,
    ROLLOUT,
    SUM,
    TWO_HOLDERS,
    TWO_MODELS,
    VALIDATION,
    VIEW,
)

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
    "a loss that may be skipped as a number": (
        "Detach",
        "log *",
        "log = []\nfor x in data:\n    loss = model(x) if x.any() else 0\n    log.append(loss)  # here, trained\n    if not loss:\n        continue\n    loss.backward()",
        "log.append(loss.detach() if torch.is_tensor(loss) else loss)",
    ),
    "a state that may be a tuple": (
        "Detach",
        "log *",
        "log = []\nout, state = model(x)  # trained\nlog.append(state)  # here",
        "state.detach() if torch.is_tensor(state) else state",
    ),
    "each graph in a tuple": ("Detach", "log * *", RECORDS, "(x, loss.detach(), spread.detach())"),
    "a field that may be a tuple": (
        "Detach",
        "log * *",
        RECORDS.replace("spread))", "out))"),
        "out.detach() if torch.is_tensor(out) else out",
    ),
    "a field that is a tuple": (
        "Detach",
        "log * *",
        RECORDS.replace("spread))", "out.max(1)))"),
        "(x, loss.detach(), out.max(1))",
    ),
    "a field that NumPy computes": (
        "Detach",
        "log * *",
        "\n    import scipy\n    curve = scipy.interpolate.interp1d(a, b)"
        + RECORDS.replace("spread))", "curve(x).mean()))"),
        "(x, loss.detach(), curve(x).mean())",
    ),
    "a row of a tensor": ("Detach", "bank", BANK, "bank[index] = model(x).detach()"),
    "a list in a dataclass": ("Detach", "rollout scores *", ROLLOUT, "model(x).detach()"),
    "a view that becomes an array": (
        "Clone",
        "rows *",
        VIEW.replace("out[0]", "out[0].numpy()"),
        "out[0].clone().numpy()",
    ),
    "an owner that is made in a pair": (
        "Freeze",
        "pair teacher",
        OWNED.replace("pair = Pair().cuda()", "pair, n = Pair(), 1"),
        "requires_grad_(False)",
    ),
    "two losses with separate graphs": ("NoRetainedGraph", "", GAN, "critic_loss.backward()"),
    "an input that is marked on its own line": (
        "ResetGradient",
        "",
        PENALTY.replace(").requires", ")\n        mixed.requires"),
        "mixed.grad = None",
    ),
    "a checkpoint under two names": (
        "Delete",
        "weights *",
        "saved = torch.load(path)\nweights = {k[7:]: v for k, v in saved.items()}  # here\nmodel.load_state_dict(weights)\ntrain()  # peak",
        "del saved\nmodel.load_state_dict(weights)\ndel weights",
    ),
    "one branch": (
        "Detach",
        "total",
        SUM.replace("aux  #", "aux.item() if plain else aux  #"),
        "aux.item() if plain else aux.detach()",
    ),
    "a second holder": (
        "Detach",
        "total",
        TWO_HOLDERS,
        "aux.detach()  # here\nspreads.append(model(x).std().detach())",
    ),
    "a record that a helper returns": (
        "Detach",
        "log * 'spread'",
        RETURNED,
        'out.std().detach(), "count": len(x)}',
    ),
    "a list that a helper fills": (
        "Detach",
        "log *",
        PASSED_LIST,
        "rows.append(model(x).detach())",
    ),
    "a meter with a property": (
        "Detach",
        "meter sum",
        METER + "    print(meter.mean)",
        "self.sum += value.detach()",
    ),
    "two models in one loop": (
        "NoGrad",
        "",
        TWO_MODELS,
        "    code = model(x)  # here\n\n    out = decoder(code)",
    ),
    "an evaluation that keeps its results": (
        "Detach",
        "log *",
        "log = []\nfor x in data:\n    log.append(model(x))  # here",
        "with torch.no_grad():",
    ),
    "graphs that only seem to be in use": ("NoGradIfSafe", "", VALIDATION, "no_grad"),
    "a view in a dictionary": (
        "Clone",
        "rows *",
        VIEW.replace("[]", "{}").replace("rows.append(out[0])", "rows[x] = out.logits[0].cpu()"),
        "out.logits[0].cpu().clone()",
    ),
    "a part of a module that trains its other part": (
        "Freeze",
        "pair teacher",
        OWNED,
        "self.teacher.requires_grad_(False)",
    ),
    "a moving average": ("Freeze", "teacher", AVERAGED, "teacher.requires_grad_(False)"),
    "a retry in the handler": (
        "ClearFrames",
        "",
        CAUGHT,
        "import traceback\n    traceback.clear_frames(error.__traceback__)",
    ),
    "a gradient that holds a graph": (
        "ResetGradient",
        "",
        PENALTY,
        "slope = mixed.grad\nmixed.grad = None",
    ),
}
