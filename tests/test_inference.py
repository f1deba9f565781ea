"""Causes outside a plain training loop, on the virtual GPU. Advice is followed, and rerun."""

import re

import agreement
import pytest
from harness import MIB, device, problems, run, unwrapped, whyoom

pytestmark = pytest.mark.cuda

MODELS = """
from torch import nn
def big(layers):
    return nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(layers))).cuda()
def rows(count):
    return torch.randn(count, 2048, device="cuda")
"""


def peak(report):
    return device(report, "cuda:0")["peak_allocated"]


def test_the_del_line_of_an_idle_model_saves_what_it_says(write, trace):
    source = (
        MODELS
        + """
class Pipeline: pass
encoder, pipe = big(8), Pipeline()
pipe.text, everything = encoder, [encoder]
with torch.no_grad():
    prompts = encoder(rows(8))
pass  # here
head = big(2)
for _ in range(6):
    head(rows(4096) + prompts[0]).sum().backward()
"""
    )
    before = run(write(source), trace=trace, cuda={}).report("--capacity", "250MiB")
    [found] = problems(before)
    line = re.search(r"`(del .*?)`", found["fix"])[1]
    assert (found["kind"], found["holder"]) == ("idle-model", "encoder")
    assert set(line[4:].split(", ")) == {"encoder", "pipe.text", "everything"}
    after = run(write(source.replace("pass  # here", line)), trace=trace, cuda={}).report()
    assert peak(before) - peak(after) == found["saves"] == 128 * MIB


def test_an_optimizer_that_still_trains_is_never_to_be_deleted(write, trace):
    source = (
        MODELS
        + """
encoder, head = big(8), big(2)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()])
with torch.no_grad():
    prompts = encoder(rows(8))
pass  # here
for _ in range(6):
    head(rows(4096) + prompts[0]).sum().backward()
    optimizer.step()
"""
    )
    before = run(write(source), trace=trace, cuda={}).report("--capacity", "280MiB")
    found = problems(before)[0]
    assert "`encoder.cpu()`" in found["fix"] and "`train.py:12`" in found["fix"]
    after = run(
        write(source.replace("pass  # here", "encoder.cpu()")), trace=trace, cuda={}
    ).report()
    assert peak(before) - peak(after) == found["saves"]


def test_a_model_that_waits_its_turn_explains_an_oom(write, trace):
    script = write(
        MODELS
        + """
first, second = big(12), big(2)
with torch.no_grad():
    for _ in range(4):
        latents = first(rows(1))
    second(latents.expand(1, 8192, 2048))
"""
    )
    found = problems(run(script, trace=trace, cuda={"mb": 340}).report())[0]
    assert (found["kind"], found["holder"]) == ("idle-model", "first")
    assert "while another model runs" in found["summary"]
    agreement.check(trace)


def test_a_teacher_and_an_average_that_each_step_uses_are_not_idle(write, trace):
    script = write(
        MODELS
        + """
student, teacher, average = big(2), big(8).requires_grad_(False), big(2).requires_grad_(False)
optimizer = torch.optim.Adam(student.parameters())
for step in range(12):
    batch = rows(1024)
    (student(batch) - teacher(batch)).square().mean().backward()
    if step % 3 == 2:
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        torch._foreach_lerp_(list(average.parameters()), list(student.parameters()), 0.1)
"""
    )
    found = run(script, trace=trace, cuda={}).report("--capacity", "200MiB")["findings"]
    assert [one["kind"] for one in found if one["kind"] != "carry-over"] == ["does-not-fit"]


def test_a_server_counts_in_requests(write, trace):
    script = write("""
        import threading
        from http.client import HTTPConnection
        from http.server import BaseHTTPRequestHandler, HTTPServer
        model, cache = torch.nn.Linear(512, 512).requires_grad_(False), {}
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                cache[self.path] = model(torch.randn(512, 512))
                self.send_error(404)
        def ask():
            for key in range(20):
                connection = HTTPConnection(*server.server_address)
                connection.request("GET", f"/{key}")
                connection.getresponse().read()
        server = HTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=ask).start()
        for _ in range(20):
            server.handle_request()
    """)
    [found] = problems(run(script, trace=trace).report())
    assert "1.00 MiB a request over 19 requests" in found["summary"]


def test_masks_that_are_enlarged_at_once_fit_in_pieces(write, trace):
    source = """
        def count(masks):
            return (torch.nn.functional.interpolate(masks, scale_factor=8).sigmoid() > 0.5).any(3)
        for _ in range(3):
            areas = count(torch.randn(64, 1, 128, 128, device="cuda"))
    """
    [found] = problems(run(write(source), trace=trace, cuda={"mb": 400}).report())
    assert (found["kind"], found["locations"][0]["line"]) == ("all-at-once", 4)
    pieces = re.search(r"`(torch.cat.*?)`", found["fix"])[1]
    followed = source.replace("areas = count(", "f, x = count, (") + f"        {pieces}"
    assert run(write(followed), trace=trace, cuda={"mb": 400}).error is None


ATTENTION = {
    "too old to run them in bfloat16": ("T4", "(1, 8, 4096, 64), dtype=torch.bfloat16", ""),
    "float64": ("H100", "(1, 8, 2048, 64), dtype=torch.float64", ""),
    "four dimensions": ("H100", "(1, 2, 4, 4096, 64), dtype=torch.float16", ""),
    "head size": ("H100", "(1, 8, 4096, 62)", ""),
    "the mask or an input": (
        "H100",
        "(1, 8, 4096, 64)",
        ", attn_mask=torch.zeros(4096, 4096, device='cuda').T",
    ),
}


@pytest.mark.parametrize("reason", ATTENTION)
def test_attention_says_why_it_fell_back(reason, write, trace):
    gpu, tensor, more = ATTENTION[reason]
    script = write(f"""
        q = torch.ones({tensor}, device="cuda")
        torch.nn.functional.scaled_dot_product_attention(q, q, q{more})
    """)
    found = problems(run(script, trace=trace, cuda={"mb": 400, "gpu": gpu}).report())[0]
    assert found["kind"] == "eager-attention" and reason in found["summary"]


def test_a_healthy_loop_under_data_parallel_has_no_finding(write, trace):
    script = write("""
        layers = (one for _ in range(4) for one in (torch.nn.Linear(1024, 1024), torch.nn.ReLU()))
        model = torch.nn.DataParallel(torch.nn.Sequential(*layers).cuda())
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(20):
            model(torch.randn(16384, 1024, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    assert run(script, trace=trace, cuda={"count": 2}).report()["findings"] == []


def test_the_last_steps_small_output_explains_an_oom_in_the_second(write, trace):
    script = write(
        MODELS
        + """
model = big(2)
with torch.no_grad():
    for _ in range(4):
        output = model(rows(16384)).chunk(4)[0] * 2
"""
    )
    done = run(script, trace=trace, cuda={"mb": 476})
    found = problems(done.report())
    assert done.error and [(one["kind"], one["holder"]) for one in found] == [
        ("carry-over", "output")
    ]


BATCHES = {
    "pairs": (
        "loader = DataLoader(range(48), batch_size=8)",
        "for _ in loader: train(rows(16))",
        8,
        "as 16 rows",
    ),
    "boxes first": (
        "loader, other = (DataLoader(range(96), batch_size=size) for size in (16, 32))",
        "for _ in loader: train({'boxes': rows(94), 'images': rows(16)})",
        16,
        "Size 16.",
    ),
    "guidance": ("batch_size = 1", "for _ in range(6): train(rows(2))", 1, "as 2 rows"),
    "a counter": ("", "for batch in range(40): train(rows(64))", 64, "a guess"),
}


@pytest.mark.parametrize("name", BATCHES)
def test_the_batch_size_is_the_programs_own_or_is_called_a_guess(name, write, trace):
    setting, loop, size, words = BATCHES[name]
    script = write(
        MODELS
        + f"""
from torch.utils.data import DataLoader
class Model(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["images"] if type(batch) is dict else batch)
model = Model(2048, 8).cuda()
def train(batch):
    model(batch).sum().backward()
{setting}
{loop}
"""
    )
    assert run(script, trace=trace, cuda={}).report()["batch_size"] == size
    assert words in unwrapped(whyoom("report", trace).stdout)
