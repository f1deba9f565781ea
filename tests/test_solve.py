"""`whyoom solve` from end to end. analysis/solver tests the search's logic."""

import json
import shlex
import signal
import subprocess
import sys

import pytest
from harness import CPU, MIB, WHYOOM, ask, call, printed, rehearse, unwrapped, whyoom

pytestmark = pytest.mark.cuda
CARD = "--gpu", "T4", "--capacity", "200MiB", "--context", 0

TRAINING = """
    import argparse, json
    from torch import nn
    parser = argparse.ArgumentParser()
    parser.add_argument("--note")
    parser.add_argument("-b", "--batch-size", type=int)
    parser.add_argument("--accumulate", type=int, default=1)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8)) for _ in range(12)]
    model = nn.Sequential(*blocks).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for index, batch in enumerate(torch.randn(32, 1024, 8).split(options.batch_size), 1):
        result = model(batch.to(device)).mean(1)
        (LOSS).backward()
        if index % options.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    print(json.dumps(model[-1][-1].bias.tolist()))
"""
MEAN = "result.square().mean() / options.accumulate"
LEAK = """
    model, total = torch.nn.Linear(1024, 1024).cuda(), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(10_000):
        result = model(torch.ones(2048, 1024).cuda())
        result.square().mean().backward()
        optimizer.step()
        total += result.tanh().mean()
    print(total.item())
"""


def solve(script, *words, options=(), **more):
    return whyoom("solve", *CARD, *options, script.name, *words, env=CPU, cwd=script.parent, **more)


def test_the_answer_is_in_the_programs_own_flags_and_gives_its_results(write):
    script = write(TRAINING.replace("LOSS", MEAN))
    done = solve(script, "--note", "it's mine", "-b", 16)
    (line,) = (it.strip() for it in done.stdout.splitlines() if it.startswith("    python"))
    words = shlex.split(line)
    assert words[1:] == ["train.py", "--note", "it's mine", "-b", "4", "--accumulate", "4"]
    before, after = (
        printed(call(sys.executable, *command, env=CPU, cwd=script.parent))
        for command in (["train.py", "-b", 16], words[1:])
    )
    assert after == pytest.approx(before, abs=1e-6)

    trace, post = script.with_name("train.solved.whyoom"), script.with_name("post.md")
    whyoom("share", trace, "-o", post)
    assert "What whyoom solve tried" in post.read_text() and "mine" not in post.read_text()
    attempts = ask("report", post)["attempts"]
    assert [(it["outcome"], it["is_this_run"]) for it in attempts] == [
        ("too-large", False),
        ("fits", True),
    ]


def test_flags_that_change_the_gradient_give_way_to_an_exact_remedy(write):
    loss = "(result @ result.T).logsumexp(1).mean() / options.accumulate"
    script = write(TRAINING.replace("LOSS", loss))
    answer = json.loads(solve(script, "-b", 16, options=["--format", "json"]).stdout)
    assert [it["outcome"] for it in answer["attempts"]] == ["too-large", "changes-results", "fits"]
    assert (answer["with"], answer["command"]) == (["checkpoint"], ["train.py", "-b", "16"])
    assert 0.1 < answer["costs"]["more_arithmetic"] < 0.34
    assert answer["peak_allocated"] < 190 * MIB < answer["demand"]


def test_the_survey_sees_what_accumulation_would_change(write, trace, tmp_path):
    script = write("""
        import pathlib, numpy
        from whyoom._survey import start
        start.install(pathlib.Path("."))
        from whyoom._record.session import Session
        model = torch.nn.Linear(512, 512).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=numpy.float64(0.5))
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
        labels = torch.tensor([1, 2, -100, 3]).cuda()
        loss = lambda: torch.nn.functional.cross_entropy(model(torch.ones(4, 512).cuda()), labels)
        for _ in range(2):
            optimizer.zero_grad()
            torch.autograd.backward(tensors=loss() / 2)
        optimizer.step()
        schedule.step()
        optimizer.step(lambda: loss().sqrt().backward())
        Session.current.before_stopping[-1](False)
        print(open("observations").read(), end="")
    """)
    first, second = printed(rehearse(trace, script, cwd=tmp_path))["updates"]
    assert first["weights"] == [{"OfElement": pytest.approx(1 / 6)}] * 2
    assert (first["drops_gradients"], first["rates"], first["work"]["rows"]) == (True, [0, 0.5], 8)
    assert (second["weights"], second["rates"]) == (["FromValues"], [1, 0.5])


def test_a_recorded_oom_leads_to_solve_which_asks_and_then_mends_the_leak(write):
    script = write(LEAK)
    here = {"env": CPU, "cwd": script.parent}
    recorded = whyoom("rehearse", *CARD, script.name, status=1, **here)
    assert recorded.stderr.endswith("whyoom solve train.virtual.whyoom\n")
    refused = whyoom("solve", "train.virtual.whyoom", input="\n", status=2, **here)
    assert "python ./train.py" in refused.stderr and "run 1" not in refused.stderr
    whyoom("share", "train.virtual.whyoom", "-o", "shared.whyoom", **here)
    shared = whyoom("solve", "--yes", "shared.whyoom", status=2, **here)
    assert "does not hold the program's command" in shared.stderr

    source = script.read_text()
    done = whyoom("solve", "train.virtual.whyoom", input="y\n", **here)
    assert "It leaks" in done.stdout and script.read_text() == source
    (fix,) = (it for it in done.stdout.splitlines() if it.startswith("    whyoom fix"))
    whyoom(*shlex.split(fix)[1:], **here)
    assert ".detach()" in script.read_text()
    whyoom("rehearse", *CARD, script.name, **here)


def test_when_nothing_fits_it_names_a_card_that_was_seen_to_do(write):
    done = solve(write("torch.ones(5 << 30, dtype=torch.uint8, device='cuda')"), status=1)
    said = unwrapped(done.stdout)
    assert "It needs 5.00 GiB, and the card has 200 MiB. Nothing that was tried fits." in said
    assert "The smallest card that was seen to do is the" in said


def test_ctrl_c_gives_what_is_known_so_far(write):
    script = write(
        TRAINING.replace("LOSS", MEAN)
        + "    if options.accumulate > 1: __import__('time').sleep(200)"
    )
    command = [*WHYOOM, "solve", *map(str, CARD), "--format", "json", script.name, "-b", "16"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=script.parent, **pipes) as process:
        next(line for line in process.stderr if "run 1" in line)
        process.send_signal(signal.SIGINT)
        answer = json.loads(process.stdout.read())
    assert (process.returncode, answer["interrupted"], answer["rehearsals"]) == (1, True, 1)


PARSERS = {
    "click": """
        import click
        options = click.option("--batch", "-b", default=8), click.option("--amp", is_flag=True)
        click.command()(options[0](options[1](lambda **_: None)))(standalone_mode=False)
    """,
    "absl": """
        from absl import flags
        flags.DEFINE_integer("batch", 8, ""), flags.DEFINE_bool("amp", False, "")
        flags.FLAGS(sys.argv)
    """,
    "globals": "batch, amp, CONSTANT = 8, False, 3",
}


@pytest.mark.parametrize(
    ("parser", "forms"),
    [("click", "Separate Switch"), ("absl", "Joined Switch"), ("globals", "Guessed Guessed")],
)
def test_options_are_learnt_from_each_parser(parser, forms, tmp_path):
    lines = [line.strip() for line in PARSERS[parser].splitlines()]
    start = "import json, sys; from whyoom._survey import options as survey; survey.install()"
    source = "\n".join([start, *lines, "print(json.dumps(survey.found(['data.size=3'])))"])
    found = {it["spellings"][0]: it for it in printed(call(sys.executable, "-c", source))}
    assert [found[name]["form"] for name in ("--batch", "--amp")] == forms.split()
    assert [found[name]["value"] for name in ("--batch", "--amp", "data.size")] == [8, False, 3]
    assert "--CONSTANT" not in found


def test_options_are_learnt_from_hydra(tmp_path):
    (tmp_path / "config.yaml").write_text("data:\n  batch: 8\n  workers: 2\n")
    (tmp_path / "app.py").write_text(
        "import json; from whyoom._survey import options; options.install(); import hydra\n"
        "hydra.main('.', 'config', None)(lambda _: print(json.dumps(options.found([]))))()"
    )
    found = printed(call(sys.executable, "app.py", "data.batch=4", cwd=tmp_path))
    assert [(*it["spellings"], it["value"]) for it in found if it["form"] == "Joined"] == [
        ("data.batch", 4),
        ("data.workers", 2),
    ]


def test_fit_goes_on_when_a_batch_of_one_is_refused(write):
    script = write("""
        import sys
        batch = int(sys.argv[1])
        torch.nn.BatchNorm1d(4).cuda()(torch.ones(batch, 4).cuda())
        torch.ones(batch, 70 << 20, dtype=torch.uint8, device="cuda")
    """)
    done = whyoom("fit", *CARD, "--from", 1, script, "{batch}", env=CPU)
    assert done.stdout.startswith("2 fits") and "the program refuses that number" in done.stderr
