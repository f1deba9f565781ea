"""What findings say on programs that run out on the virtual GPU. The answers are model-labelled."""

import pytest
from harness import MIB, device, marked_lines, problems, run

pytestmark = pytest.mark.cuda

LLAMA = """
    import transformers
    config = transformers.LlamaConfig(
        vocab_size=32000, hidden_size=512, intermediate_size=1024, num_hidden_layers=8, num_attention_heads=8
    )
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config)
"""


@pytest.fixture
def dies(write, trace):
    """The report of a script on a card of `mb`, whose first finding has a marked line first."""

    def dies(source, mb):
        script = write(source)
        done = run(script, trace=trace, cuda={"mb": mb})
        report = done.report()
        assert done.error == "OutOfMemoryError"
        assert report["findings"][0]["locations"][0]["line"] in marked_lines(script)
        return report

    return dies


def test_a_retry_inside_the_except_block_is_blamed_on_the_traceback(dies):
    report = dies(
        """
        def keep(count):
            held = torch.empty(700 << 20, dtype=torch.uint8, device="cuda")
            return held, torch.empty(count << 20, dtype=torch.uint8, device="cuda")
        try:
            keep(900)
        except torch.cuda.OutOfMemoryError:
            keep(100)  # cause
    """,
        mb=1000,
    )
    (finding,) = problems(report)
    assert (finding["kind"], finding["saves"]) == ("carry-over", 700 * MIB)
    assert finding["holder"] == "sys.exception().__traceback__ → keep(): held"


def test_graphs_that_a_later_backward_needs_are_not_to_be_detached(dies):
    report = dies(
        """
        model, total = torch.nn.Sequential(torch.nn.Linear(64, 4096), torch.nn.Tanh()).cuda(), 0
        for _ in range(200):
            total += model(torch.randn(1024, 64, device="cuda")).mean()  # cause
        total.backward()
    """,
        mb=1000,
    )
    (finding,) = report["findings"]
    assert (finding["kind"], finding["edit"]) == ("graph-retained", None)
    assert "detach" not in finding["fix"] and "no_grad" not in finding["fix"]


def test_the_last_output_is_blamed_for_an_oom_in_the_second_step(dies):
    report = dies(
        """
        model = torch.nn.Linear(64, 40000).cuda().requires_grad_(False)
        for _ in range(5):
            output = model(torch.randn(4096, 64, device="cuda"))  # cause
            output.sum().item()
    """,
        mb=1000,
    )
    assert [(one["kind"], one["holder"]) for one in problems(report)][0] == ("carry-over", "output")


def test_a_broadcast_that_fails_at_once_is_named(dies):
    report = dies(
        """
        model, targets = torch.nn.Linear(8, 1).cuda(), torch.randn(10**6, device="cuda")
        prediction = model(torch.randn(50000, 8, device="cuda"))
        torch.nn.functional.mse_loss(prediction, targets[:50000]).backward()  # cause
    """,
        mb=1000,
    )
    (finding,) = problems(report)
    assert finding["kind"] == "accidental-broadcast" and "[50000, 50000]" in finding["summary"]


@pytest.mark.parametrize(
    ("error", "kinds"),
    [("output.squeeze() - targets", ["accidental-broadcast"]), ("output - targets.T", [])],
)
def test_a_broadcast_is_a_slip_unless_the_program_arranges_it(error, kinds, write, trace):
    script = write(f"""
        model = torch.nn.Linear(8, 1).cuda()
        for _ in range(6):
            output, targets = model(torch.randn(4000, 8).cuda()), torch.randn(4000, 1).cuda()
            ({error}).square().mean().backward()
    """)
    assert [one["kind"] for one in problems(run(script, trace=trace, cuda={}).report())] == kinds


def test_state_that_is_still_to_come_rules_out_any_batch(dies, write, trace):
    source = """
        model = torch.nn.Sequential(*[torch.nn.Linear(4096, 4096, bias=False) for _ in range(5)]).cuda()  # cause
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        model(torch.randn({}, 4096, device="cuda")).sum().backward()
        optimizer.step()
    """
    (finding,) = problems(dies(source.format(12000), mb=1000))
    assert "no batch size fits." in finding["summary"] and "adam8bit" in finding["fix"]
    rerun = run(write(source.format(1)), trace=trace, cuda={}).report()
    assert finding["bytes"] == pytest.approx(device(rerun, "cuda:0")["peak_allocated"], rel=0.01)


def test_a_cache_fills_the_card_at_the_context_that_a_short_run_gives(dies, write, trace):
    source = """
        class Layer(torch.nn.Module):
            cache = torch.zeros(64, 0, 1024, device="cuda")
            def forward(self, token):
                self.cache = torch.cat([self.cache, token * 2], 1)  # cause
                return token + self.cache.mean(1, keepdim=True)
        model, token = torch.nn.Sequential(*[Layer() for _ in range(8)]), torch.ones(64, 1, 1024, device="cuda")
        for _ in range({}):
            token = model(token)
    """
    report = dies(source.format(4000), mb=1000)
    (finding,) = problems(report)
    assert "accumulation" not in finding["fix"]
    short = run(write(source.format(30)), trace=trace, cuda={"mb": 1000})
    assert device(short.report(), "cuda:0")["kv_cache_per_token"] == pytest.approx(
        2 * MIB, rel=0.05
    )
    assert report["steps"] == pytest.approx(1000 / 2.25, rel=0.1)


def test_the_trainers_predictions_get_the_trainers_setting(dies, tmp_path):
    report = dies(
        LLAMA
        + f"""
    rows = [{{"input_ids": torch.ones(256, dtype=torch.long), "labels": torch.ones(256, dtype=torch.long)}}] * 400
    arguments = transformers.TrainingArguments({str(tmp_path)!r}, per_device_eval_batch_size=2, report_to=[])
    trainer = transformers.Trainer(model, arguments, eval_dataset=rows, compute_metrics=dict)
    trainer.accelerator.pad_across_processes = lambda tensor, **_: tensor  # It reads sizes from the device.
    trainer.evaluate()  # cause
    """,
        mb=4000,
    )
    (finding,) = problems(report)
    assert (
        finding["kind"] == "tensors-accumulated" and "`eval_accumulation_steps=1`" in finding["fix"]
    )


def test_a_record_in_a_list_is_one_finding_that_names_the_key_with_the_bytes(write, trace):
    script = write("""
        class Learner(torch.nn.Linear):
            def step(self, batch):
                loss = self(batch).sum()
                self.seen.append({"loss": loss, "batch": batch})  # cause
                loss.backward()
        def fit(owner):
            for _ in range(20):
                owner["model"].step(torch.randn(4096, 512, device="cuda"))
        learner = Learner(512, 8).cuda(); learner.seen = []
        fit({"model": learner})
    """)
    (finding,) = problems(run(script, trace=trace, cuda={}).report())
    assert (finding["kind"], finding["holder"]) == (
        "tensors-accumulated",
        "learner.seen[*]['batch']",
    )


def test_a_late_leak_is_measured_from_its_start(write, trace):
    source = """
        model, kept = torch.nn.Linear(512, 512).cuda(), []
        for step in range({}):
            output = model(torch.randn(2048, 512, device="cuda"))
            output.sum().backward()
            if step >= 30:
                kept.append(output.detach())
    """
    (finding,) = problems(run(write(source.format(40)), trace=trace, cuda={"mb": 1000}).report())
    died = device(run(write(source.format(900)), trace=trace, cuda={"mb": 1000}).report(), "cuda:0")
    assert finding["bytes_per_step"] == 4 * MIB
    assert finding["full_at"]["step"] == pytest.approx(died["oom"]["step"], rel=0.1)


def test_a_librarys_call_of_empty_cache_is_not_the_users_to_remove(write, trace):
    script = write("""
        from accelerate.utils import release_memory
        model = torch.nn.Linear(512, 512).cuda()
        for _ in range(8):
            model(torch.randn(8192, 512, device="cuda")).sum().backward()
            release_memory()
    """)
    assert run(script, trace=trace, cuda={}).report()["findings"] == []
